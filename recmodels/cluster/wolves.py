"""The wolf pack algorithm (Wu et al. 2013), hunting for the starting centres of fuzzy c-means.

A wolf is a whole set of centres. Its fitness is their J, and the wolf with the smallest leads.
"""

import math

import torch
from torch import Tensor, nn

from recmodels.arguments import checked
from recmodels.cluster.centres import centred
from recmodels.cluster.fuzzy import objectives, safe_fuzzifier
from recmodels.errors import require
from recmodels.ops import random
from recmodels.ops.precision import full_precision
from recmodels.ops.state import buffer

WOLVES, GENERATIONS, SCOUT_STEPS = 50, 12, 3  # N, k_max and T_max, by default
SCOUT_RATIO = 4  # alpha: the best N / (alpha + 1) to N / alpha wolves after the leader scout
RENEWAL_RATIO = 6  # beta: the worst N / (2 beta) to N / beta are replaced
STEPS_ACROSS = 20  # S: a scouting step is each coordinate's range over this
DIRECTIONS = 10  # h
_PATIENCE, _PROGRESS = 5, 1e-3  # stalled: that many generations in a row each gained less than this share
_JUDGES = 2048  # fitness is measured on at most this many points


@checked
@full_precision()
def wolf_pack(
    points: Tensor,
    clusters: int,
    *,
    fuzzifier: float | None = None,
    wolves: int = WOLVES,
    generations: int = GENERATIONS,
    scout_steps: int = SCOUT_STEPS,
    literal: bool = False,
) -> Tensor:
    """The leader's centres after the hunt, to pass to `fuzzy_cmeans` as `start`."""
    pack = WolfPack(points, clusters, fuzzifier, wolves=wolves, scout_steps=scout_steps, literal=literal)
    for _ in range(generations):
        pack.generation()
        if pack.stalled():
            break
    return pack.leader()


class WolfPack(nn.Module):
    """The pack, kept in order of fitness between moves. Its buffers are all that changes.

    A `literal` pack starts anywhere in the points' box, scouts along its diagonal and matches no centres.
    """

    def __init__(
        self,
        points: Tensor,
        clusters: int,
        fuzzifier: float | None = None,
        *,
        wolves: int = WOLVES,
        scout_steps: int = SCOUT_STEPS,
        literal: bool = False,
    ) -> None:
        super().__init__()
        require(wolves >= 2, f"wolves must be at least 2, not {wolves}.")
        points, self.mean = centred(points, clusters)
        self.fuzzifier = safe_fuzzifier(points) if fuzzifier is None else fuzzifier
        self.clusters, self.scout_steps, self.literal = clusters, scout_steps, literal
        # The siege multiplies two lengths, so it would depend on the points' unit if they had one.
        self.unit = float(points.square().mean().sqrt()) or 1.0
        judges = random.permutation(len(points), points.device)[: max(_JUDGES, clusters)]
        self.points = points[judges] / self.unit
        self.weight = self.unit**2 * len(points) / len(judges)
        self.low, self.high = self.points.aminmax(dim=0)
        self.step = (self.high - self.low) / STEPS_ACROSS  # step_a = step_b / 2 = 2 step_c
        self.positions = buffer(self._newborn(wolves))  # (wolves, clusters, width)
        self.fitness = buffer(self._fitness(self.positions))
        self.idle = buffer(torch.zeros((), dtype=torch.int64, device=points.device))
        self.evaluations = buffer(torch.tensor(wolves, device=points.device))
        self._rank()

    def leader(self) -> Tensor:
        return self.positions[0] * self.unit + self.mean

    def stalled(self) -> bool:
        return bool(self.idle >= _PATIENCE)

    def generation(self) -> Tensor:
        """Scout, call, besiege and renew. Returns the leader's fitness, which never rises."""
        before, wolves = self.fitness[0].clone(), len(self.fitness)
        scouts = _between(wolves / (SCOUT_RATIO + 1), wolves / SCOUT_RATIO)
        self.scout(scouts)
        self.call(scouts)
        self.siege()
        self.renew(_between(wolves / (2 * RENEWAL_RATIO), wolves / RENEWAL_RATIO))
        self.idle = (self.idle + 1) * (self.fitness[0] >= before * (1 - _PROGRESS))
        return self.fitness[0].clone()

    def scout(self, count: int) -> None:
        """The `count` wolves after the leader each take their best trial, until one beats the leader."""
        scouts, each = slice(1, 1 + count), torch.arange(count, device=self.points.device)
        for _ in range(self.scout_steps):
            trials = scouting_trials(self.positions[scouts], self.step, self.literal)
            fitness, best = self._try(trials.flatten(0, 1)).view(count, DIRECTIONS).min(1)
            self._keep_better(scouts, trials[each, best], fitness)
            if self.fitness.argmin() != 0:
                break
        self._rank()

    def call(self, scouts: int) -> None:
        """The wolves after the scouts run until within a stride of the leader. A better one leads."""
        if not self.literal:
            self.positions = matched(self.positions, self.positions[0])
        stride = 2 * self.step
        called = torch.arange(len(self.positions), device=stride.device) > scouts
        for _ in range(STEPS_ACROSS // 2):  # enough to cross the box
            leader = self.positions[self.fitness.argmin()]
            far = ((self.positions - leader).abs() > stride).flatten(1).any(1)
            runners = (called & far).nonzero()[:, 0]
            if not len(runners):
                break
            self.positions[runners] = run_toward(self.positions[runners], leader, stride)
            self.fitness[runners] = self._try(self.positions[runners])
        self._rank()

    def siege(self) -> None:
        """All but the leader try a move in proportion to their distance from it, and keep it if better."""
        trials = siege_trials(self.positions[1:], self.positions[0], self.step / 2)
        self._keep_better(slice(1, None), trials, self._try(trials))
        self._rank()

    def renew(self, count: int) -> None:
        self.positions[-count:] = self._newborn(count)
        self.fitness[-count:] = self._try(self.positions[-count:])
        self._rank()

    def _newborn(self, count: int) -> Tensor:
        if self.literal:
            shares = random.uniform_like(self.low.expand(count, self.clusters, -1))
            return self.low + shares * (self.high - self.low)
        lots = random.uniform_like(self.points[:, 0].expand(count, -1))
        return self.points[lots.topk(self.clusters).indices]

    def _fitness(self, positions: Tensor) -> Tensor:
        return objectives(self.points, positions, self.fuzzifier) * self.weight

    def _try(self, positions: Tensor) -> Tensor:
        self.evaluations += len(positions)
        return self._fitness(positions)

    def _keep_better(self, wolves: slice, trials: Tensor, fitness: Tensor) -> None:
        better = fitness < self.fitness[wolves]
        self.positions[wolves] = trials.where(better[:, None, None], self.positions[wolves])
        self.fitness[wolves] = fitness.minimum(self.fitness[wolves])

    def _rank(self) -> None:
        self.fitness, order = self.fitness.sort(stable=True)
        self.positions = self.positions[order]


def scouting_trials(positions: Tensor, step: Tensor, diagonal: bool) -> Tensor:
    """x + sin(2 pi p / h) step_a for p = 1..h, as (wolves, h, clusters, width).

    Unless `diagonal`, each trial points the step in a direction of its own, by a random sign per coordinate.
    """
    turns = torch.arange(1, DIRECTIONS + 1).to(positions) / DIRECTIONS
    moves = (torch.sin(2 * math.pi * turns)[:, None, None] * step).expand(
        len(positions), -1, *positions.shape[1:]
    )
    if not diagonal:
        moves = moves.where(random.uniform_like(moves) < 0.5, -moves)
    return positions[:, None] + moves


def run_toward(positions: Tensor, leader: Tensor, stride: Tensor) -> Tensor:
    """x + step_b sign(leader - x), stopping at the leader."""
    return positions + (leader - positions).clamp(-stride, stride)


def siege_trials(positions: Tensor, leader: Tensor, step: Tensor) -> Tensor:
    """x + uniform(-1, 1) step_c |leader - x|."""
    return positions + random.uniform_like(positions, -1, 1) * step * (leader - positions).abs()


def matched(positions: Tensor, leader: Tensor) -> Tensor:
    """Reorder each wolf's centres to face the leader's, closest pairs first. J ignores their order."""
    wolves, clusters, _ = positions.shape
    each = torch.arange(wolves, device=positions.device)
    gaps = torch.cdist(positions, leader[None], compute_mode="donot_use_mm_for_euclid_dist")
    result = torch.empty_like(positions)
    for _ in range(clusters):
        pair = gaps.flatten(1).argmin(1)
        own, faced = pair // clusters, pair % clusters
        result[each, faced] = positions[each, own]
        gaps[each, own] = torch.inf
        gaps[each, :, faced] = torch.inf
    return result


def _between(low: float, high: float) -> int:
    """A random whole number from `low` to `high`, and at least 1."""
    least = math.ceil(low)
    return least + int(random.integers(max(0, math.floor(high) - least) + 1, 1))
