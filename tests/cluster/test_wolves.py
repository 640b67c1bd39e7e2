import math

import numpy as np
import pytest
import torch

from recmodels.cluster.fuzzy import fuzzy_cmeans, objectives
from recmodels.cluster.wolves import (
    WolfPack,
    match_centres,
    run_toward,
    scouting_trials,
    siege_trials,
    wolf_pack,
)

STEP = torch.tensor([0.5, 2.0])


def small_pack(**options):
    points = 7 * torch.randn(120, 2) + 3
    return points, WolfPack(points, 4, 2.0, **{"wolves": 12} | options)


def test_scouts_try_each_sine_of_the_step():
    positions = torch.randn(3, 4, 2)
    sines = torch.tensor([math.sin(2 * math.pi * p / 10) for p in range(1, 11)])
    expected = (sines[:, None, None] * STEP).expand(3, 10, 4, 2)
    torch.testing.assert_close(scouting_trials(positions, STEP, diagonal=True) - positions[:, None], expected)
    moves = scouting_trials(positions, STEP, diagonal=False) - positions[:, None]
    torch.testing.assert_close(moves.abs(), expected.abs())
    assert set(moves[:, 0].sign().unique().tolist()) == {-1, 1}


def test_each_scout_takes_its_best_trial_and_the_rest_stay():
    _, pack = small_pack(literal=True, scout_steps=1)
    expected = pack.fitness.clone()
    for wolf in 1, 2, 3:
        trials = scouting_trials(pack.positions[wolf, None], pack.scout_step, diagonal=True)[0]
        expected[wolf] = (objectives(pack.points, trials, 2.0) * pack.fitness_scale).min()
    assert expected.sum() < pack.fitness.sum()
    pack.scout(3)
    torch.testing.assert_close(pack.fitness, expected.sort().values, rtol=1e-5, atol=0)


def test_scouting_stops_once_the_leader_is_beaten():
    _, pack = small_pack(scout_steps=30)
    pack.fitness[0] = pack.fitness[1]
    pack.scout(3)
    assert pack.evaluations == 12 + 3 * 10


def test_a_called_wolf_takes_one_stride_and_never_overshoots():
    moved = run_toward(torch.tensor([[3.0, -5.0], [0.2, 1.0]]), torch.zeros(2, 2), STEP)
    assert moved.tolist() == [[2.5, -3.0], [0.0, 0.0]]


def test_the_call_brings_all_but_the_scouts_within_a_stride():
    _, pack = small_pack()
    pack.fitness[0] = 0  # so that the lead cannot change hands
    pack.call(n_scouts=2)
    near = ((pack.positions - pack.positions[0]).abs() <= 2 * pack.scout_step).flatten(1).all(1)
    assert near.sum() == 12 - 2


def test_siege_moves_are_uniform_within_the_step_times_the_gap():
    positions, leader = torch.randn(2000, 3, 2), torch.randn(3, 2) + 9
    fractions = (siege_trials(positions, leader, STEP) - positions) / (STEP * (leader - positions).abs())
    quartiles = fractions.flatten().quantile(torch.linspace(0, 1, 5))
    torch.testing.assert_close(quartiles, torch.linspace(-1, 1, 5), atol=0.03, rtol=0)


def test_the_siege_keeps_only_improvements():
    _, pack = small_pack()
    before = pack.fitness.clone()
    pack.siege()
    assert (pack.fitness <= before).all()
    assert (pack.fitness < before).any()


def test_renewal_replaces_just_the_worst():
    _, pack = small_pack()
    before = pack.fitness.clone()
    pack.renew(2)
    assert torch.isin(before, pack.fitness).tolist() == [True] * 10 + [False] * 2


def test_matching_undoes_a_shuffle_of_the_centres():
    leader = torch.randn(6, 3)
    shuffled = torch.stack([leader[torch.randperm(6)] + 0.01 for _ in range(4)])
    torch.testing.assert_close(match_centres(shuffled, leader), (leader + 0.01).expand(4, 6, 3))


@pytest.mark.parametrize("literal", [False, True])
@pytest.mark.parametrize("wolves", [2, 12])
def test_the_leaders_fitness_is_its_objective_and_never_worsens(wolves, literal):
    points, pack = small_pack(wolves=wolves, literal=literal)
    history = torch.stack([pack.fitness[0].clone(), *(pack.generation() for _ in range(15))])
    assert (history.diff() <= 0).all()
    assert history[-1] < history[0]
    assert float(history[-1]) == pytest.approx(float(objectives(points, pack.leader()[None], 2.0)), rel=1e-4)


def test_a_pack_with_nothing_to_gain_stalls():
    pack = WolfPack(torch.ones(5, 2), 5)
    for _ in range(5):
        assert not pack.stalled()
        pack.generation()
    assert pack.stalled()
    assert pack.leader().tolist() == [[1, 1]] * 5


@pytest.mark.exhaustive
def test_wolves_beat_random_starts_on_d31(real_data):
    points = torch.from_numpy(np.loadtxt(real_data / "shapes/d31.data")).float()
    totals = {"wolves": 0, "random": 0}
    for seed in range(10):
        torch.manual_seed(seed)
        for name, start in ("wolves", wolf_pack(points, 31, fuzzifier=2, wolves=16)), ("random", "random"):
            totals[name] += fuzzy_cmeans(points, 31, fuzzifier=2, start=start, tolerance=1e-5).objective
    assert totals["wolves"] < totals["random"]
