"""Each kernel against its PyTorch form, on ragged and empty rows."""

from operator import matmul

import pytest
import torch

from recmodels.ops import sparse
from recmodels.ops.least_squares import _compiled_posteriors, posteriors
from recmodels.ops.sparse import SparseRows, pair_dots
from tests.support import ragged_matrix

gather = pytest.importorskip("recmodels.ops.kernels.gather")
regressions = pytest.importorskip("recmodels.ops.kernels.regressions")
CLOSE = {"atol": 2e-4, "rtol": 2e-4}


@pytest.fixture(params=[16, 1024], ids=["rows cut often", "rows cut seldom"])
def chunk(request, monkeypatch):
    monkeypatch.setattr(gather, "CHUNK", request.param)
    monkeypatch.setattr(regressions, "CHUNK", request.param)


@pytest.mark.parametrize("width", [1, 16, 17, 48, 65])
def test_regressions(with_kernels, chunk, width):
    prior = 0.5 + torch.rand(width), torch.randn(5, width)
    arguments = (
        ragged_matrix(5, 60),
        torch.randn(60, width),
        0.2 + torch.rand(5),
        *prior,
        torch.randn(5, width),
    )
    torch.testing.assert_close(with_kernels(posteriors, *arguments), posteriors(*arguments), **CLOSE)


@pytest.mark.parametrize("width", [1, 20, 33, 129, 130])
def test_sparse_product(with_kernels, chunk, width):
    rows, dense = ragged_matrix(9, 70), torch.randn(width, 70).T
    torch.testing.assert_close(with_kernels(matmul, rows, dense), rows @ dense, **CLOSE)


@pytest.mark.parametrize("width", [5, 33, 64])
def test_a_mixed_precision_product_rounds_only_the_table(with_kernels, monkeypatch, width):
    monkeypatch.setattr(sparse, "_MIN_ENTRIES_FOR_BFLOAT16", 0)
    rows, dense = ragged_matrix(9, 70), torch.randn(70, width)
    found = with_kernels(SparseRows.mixed_precision_product, rows, dense)
    torch.testing.assert_close(found, rows @ dense.bfloat16().float(), **CLOSE)
    assert not torch.allclose(found, rows @ dense, **CLOSE)


def test_rows_with_no_entries_keep_their_prior(with_kernels):
    nothing, (means, noise) = torch.zeros(0, dtype=torch.long), torch.randn(2, 3, 4)
    rows = SparseRows.from_pairs(nothing, nothing, None, (3, 5))
    found = with_kernels(
        posteriors, rows, torch.randn(5, 4), torch.ones(3), torch.full((4,), 4.0), means, noise
    )
    torch.testing.assert_close(tuple(found), (means, noise / 2, torch.zeros(3)), **CLOSE)


@pytest.mark.parametrize(("n_pairs", "width"), [(0, 4), (1, 1), (150, 45)])
def test_pair_dots(with_kernels, n_pairs, width):
    arguments = (
        torch.randn(7, width),
        torch.randint(7, (n_pairs,)),
        torch.randn(9, width),
        torch.randint(9, (n_pairs,)).int(),
    )
    torch.testing.assert_close(with_kernels(pair_dots, *arguments), pair_dots(*arguments), **CLOSE)


@pytest.mark.parametrize("twin", [1, 16], ids=["within a tile", "across tiles"])
def test_a_pivot_that_rounding_cancels_has_the_cpus_floor(with_kernels, twin):
    # Two equal features give a Gram matrix of 2 ** 24, to which float32 cannot add the prior's 1.
    features = torch.zeros(64, twin + 2)
    features[:, [0, twin]] = 512
    rows = SparseRows.from_pairs(torch.zeros(64, dtype=torch.long), torch.arange(64), None, (1, 64))
    no_jitter = 0.0
    arguments = rows, features, torch.ones(1), torch.zeros(1, twin + 2), torch.randn(1, twin + 2), no_jitter
    found = with_kernels(regressions.posteriors, *arguments)
    assert all(part.isfinite().all() for part in found)
    torch.testing.assert_close(found, _compiled_posteriors(*arguments), **CLOSE)
