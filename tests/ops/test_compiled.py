"""The CPU kernels against float64, for rows from empty to full."""

import pytest
import torch

from recmodels.ops import compiled
from recmodels.ops.least_squares import improve_weighted, posteriors
from tests.support import ragged_matrix


@pytest.fixture(params=["pytorch", "compiled", "threads"], autouse=True)
def form(request, monkeypatch):
    monkeypatch.setattr(compiled, "LEAST_WORK", 10**12 if request.param == "pytorch" else 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3 if request.param == "threads" else 1)
    monkeypatch.delenv("RECMODELS_KERNELS", raising=False)


@pytest.mark.parametrize("width", [1, 5, 16, 33, 64])
def test_each_rows_mean_and_covariance(width):
    targets, features, prior = ragged_matrix(40, 150), torch.randn(150, width), 0.5 + torch.rand(width)
    confidence, prior_rhs = 0.2 + torch.rand(40), torch.randn(40, width)
    # A draw is linear in the noise, so unit vectors give the root of its covariance.
    draws = [
        posteriors(targets, features, confidence, prior, prior_rhs, unit.repeat(40, 1))
        for unit in torch.eye(width)
    ]
    roots = torch.stack([deviation for _, deviation in draws], dim=2).double()
    for row, cells in enumerate(targets.dense().double()):
        x = features[cells != 0].double()
        covariance = (confidence[row] * x.T @ x + prior.diag()).inverse()
        mean = covariance @ (confidence[row] * x.T @ cells[cells != 0] + prior_rhs[row])
        torch.testing.assert_close(draws[0][0][row].double(), mean, atol=2e-3, rtol=2e-3)
        torch.testing.assert_close(roots[row] @ roots[row].T, covariance, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("width", [3, 20])
def test_weighted_gradients_reach_each_rows_solution(width):
    weights, features = ragged_matrix(30, 50), 0.3 * torch.randn(50, width)
    weights = weights.with_values(weights.values.abs())
    found = improve_weighted(weights, features, torch.randn(30, width), steps=25)
    for row, w in enumerate(weights.dense().double()):
        x = features.double()
        expected = torch.linalg.solve(torch.eye(width) + x.T * w @ x, x.T @ (w + (w > 0)))
        torch.testing.assert_close(found[row].double(), expected, atol=1e-3, rtol=1e-3)
