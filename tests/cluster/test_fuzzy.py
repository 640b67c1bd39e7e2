import pytest
import skfuzzy
import torch
from hypothesis import given
from hypothesis import strategies as st

from recmodels.cluster.fuzzy import (
    fuzzy_cmeans,
    fuzzy_memberships,
    fuzzy_step,
    objectives,
    partition_coefficient,
)
from recmodels.errors import UserError
from recmodels.ops.tiles import tile_budget


@pytest.mark.parametrize("m", [1.2, 2.0, 3.0])
def test_matches_scikit_fuzzy_from_the_same_start(m):
    points = torch.randn(300, 4) + 3 * torch.randn(5, 4).repeat(60, 1) + 50
    start = points[:5] + 0.5
    first = fuzzy_memberships(points.double(), start.double(), m).T.numpy()
    centres, memberships, _, distances, _, _, coefficient = skfuzzy.cmeans(
        points.double().T.numpy(), 5, m, error=0, maxiter=6, init=first
    )
    result = fuzzy_cmeans(points, 5, fuzzifier=m, start=start, iterations=6, tolerance=0)
    assert result.centres.numpy() == pytest.approx(centres, abs=1e-4)
    assert result.memberships.T.numpy() == pytest.approx(memberships, abs=1e-4)
    assert float(result.objective) == pytest.approx((memberships**m * distances**2).sum(), rel=1e-4)
    assert float(partition_coefficient(result.memberships)) == pytest.approx(coefficient, rel=1e-4)


@given(st.floats(1.01, 4), st.integers(1, 6))
def test_the_objective_never_rises(m, clusters):
    torch.manual_seed(clusters)
    points = torch.randn(40, 3, dtype=torch.float64)
    result = fuzzy_step(points, points[:clusters], m)
    for _ in range(5):
        before, result = result, fuzzy_step(points, result.centres, m)
        assert result.objective <= before.objective * (1 + 1e-9)


def test_a_batch_of_centre_sets_gets_each_ones_objective():
    points, sets = torch.randn(50, 3), torch.randn(7, 4, 3)
    squares = torch.cdist(points.double()[None], sets.double()).square()
    memberships = 1 / (squares[..., None] / squares[..., None, :]).pow(1 / 0.4).sum(-1)
    with tile_budget(30_000):
        torch.testing.assert_close(
            objectives(points, sets, 1.4), (memberships**1.4 * squares).sum((1, 2)), rtol=1e-5, atol=0
        )


@pytest.mark.parametrize("m", [1.001, 2.0, 5.0])
def test_a_point_on_a_centre_belongs_to_it(m):
    points = torch.tensor([[1.0, 2.0], [4.0, 0.0]])
    centres = torch.tensor([[1.0, 2.0], [4.0, 0.0], [4.0, 0.0]])
    torch.testing.assert_close(
        fuzzy_memberships(points, centres, m), torch.tensor([[1.0, 0, 0], [0, 0.5, 0.5]])
    )
    assert float(objectives(points, centres[None], m)) == pytest.approx(0)


def test_identical_points_have_equal_memberships():
    result = fuzzy_cmeans(torch.full((6, 2), 3.0), 2)
    torch.testing.assert_close(result.memberships, torch.full((6, 2), 0.5))
    torch.testing.assert_close(result.centres, torch.full((2, 2), 3.0))


def test_the_default_fuzzifier_avoids_the_collapse_at_two():
    points = torch.randn(500, 12)
    assert fuzzy_cmeans(points, 5, fuzzifier=2).memberships.amax(1).mean() < 0.21
    assert fuzzy_cmeans(points, 5).memberships.amax(1).mean() > 0.3


@pytest.mark.parametrize("m", [1, 0.5, float("nan")])
def test_a_fuzzifier_of_one_or_less_is_refused(m):
    with pytest.raises(UserError, match="fuzzifier must be above 1"):
        fuzzy_cmeans(torch.randn(9, 2), 2, fuzzifier=m)
