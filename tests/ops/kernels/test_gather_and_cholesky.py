"""Each kernel against its PyTorch form, on ragged and empty rows."""

from operator import matmul

import pytest
import torch

from recmodels.ops.least_squares import normal_equations, solve_and_draw
from recmodels.ops.sparse import SparseRows, pair_dots
from tests.support import ragged_matrix

gather = pytest.importorskip("recmodels.ops.kernels.gather")
CLOSE = {"atol": 2e-4, "rtol": 2e-4}


@pytest.fixture(params=[16, 1024], ids=["rows cut often", "rows cut seldom"])
def chunk(request, monkeypatch):
    monkeypatch.setattr(gather, "CHUNK", request.param)


def whole_equations(rows, features):
    _, grams, sides = zip(*normal_equations(rows, features), strict=True)
    return torch.cat(grams), torch.cat(sides)


@pytest.mark.parametrize("width", [1, 13, 17, 32, 33, 64, 65])
def test_normal_equations(with_kernels, chunk, width):
    rows, features = ragged_matrix(9, 90), torch.randn(90, width)
    torch.testing.assert_close(
        with_kernels(whole_equations, rows, features), whole_equations(rows, features), **CLOSE
    )


@pytest.mark.parametrize("width", [1, 20, 33, 129, 130])
def test_sparse_product(with_kernels, chunk, width):
    rows, dense = ragged_matrix(9, 70), torch.randn(width, 70).T
    torch.testing.assert_close(with_kernels(matmul, rows, dense), rows @ dense, **CLOSE)


def test_a_matrix_with_no_entries(with_kernels):
    nothing = torch.zeros(0, dtype=torch.long)
    gram, rhs = with_kernels(
        whole_equations, SparseRows.from_pairs(nothing, nothing, None, (3, 5)), torch.randn(5, 4)
    )
    assert torch.equal(gram, torch.zeros(3, 4, 4))
    assert torch.equal(rhs, torch.zeros(3, 4))


@pytest.mark.parametrize(("n_pairs", "width"), [(0, 4), (1, 1), (150, 45)])
def test_pair_dots(with_kernels, n_pairs, width):
    arguments = (
        torch.randn(7, width),
        torch.randint(7, (n_pairs,)),
        torch.randn(9, width),
        torch.randint(9, (n_pairs,)).int(),
    )
    torch.testing.assert_close(with_kernels(pair_dots, *arguments), pair_dots(*arguments), **CLOSE)


@pytest.mark.parametrize("width", [1, 5, 17, 32, 33, 42, 65])
def test_solve_and_draw(with_kernels, width):
    root = torch.randn(3, width, width)
    arguments = root @ root.mT / width + torch.eye(width), torch.randn(3, width), torch.randn(3, width)
    torch.testing.assert_close(with_kernels(solve_and_draw, *arguments), solve_and_draw(*arguments), **CLOSE)
