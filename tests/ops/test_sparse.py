import torch
from hypothesis import given
from hypothesis import strategies as st

from recmodels.ops import sparse
from recmodels.ops.grams import normal_equations
from recmodels.ops.least_squares import solve_and_draw
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import SparseBuffer
from recmodels.ops.tiles import tile_budget
from tests.support import ragged_matrix

matrices = st.builds(ragged_matrix, st.integers(1, 12), st.integers(1, 30), st.integers(0, 99))
CLOSE = {"atol": 1e-4, "rtol": 1e-4, "check_dtype": False}


@given(matrices, st.integers(1, 5))
def test_products_match_dense_algebra(matrix, width):
    dense = matrix.dense().double()
    left, right = torch.randn(matrix.n_rows, width), torch.randn(matrix.n_columns, width)
    torch.testing.assert_close(matrix @ right, dense @ right.double(), **CLOSE)
    torch.testing.assert_close(matrix.transposed() @ left, dense.T @ left.double(), **CLOSE)
    torch.testing.assert_close(matrix.row_sums(), dense.sum(1), **CLOSE)
    torch.testing.assert_close(matrix.column_sums(matrix.values), dense.sum(0), **CLOSE)
    torch.testing.assert_close(matrix.sampled_product(left, right), (left @ right.T)[dense != 0], **CLOSE)


@given(matrices, st.data())
def test_rows_are_taken_by_index_or_slice(matrix, data):
    chosen = torch.tensor(data.draw(st.lists(st.integers(0, matrix.n_rows - 1))), dtype=torch.long)
    assert torch.equal(matrix[chosen].dense(), matrix.dense()[chosen])
    assert torch.equal(matrix[1:5].dense(), matrix.dense()[1:5])


@given(matrices, st.booleans())
def test_cells_are_looked_up_as_in_the_dense_matrix(matrix, is_empty):
    matrix = matrix.where(torch.full((matrix.n_entries,), not is_empty))
    rows, columns = torch.cartesian_prod(
        torch.arange(-1, matrix.n_rows), torch.arange(-1, matrix.n_columns)
    ).T
    is_stored = matrix.binarized().dense()[rows, columns].bool() & (rows >= 0) & (columns >= 0)
    expected = matrix.dense()[rows, columns].where(is_stored, torch.nan)
    assert torch.equal(matrix.has(rows, columns), is_stored)
    torch.testing.assert_close(matrix.values_at(rows, columns), expected, atol=0, rtol=0, equal_nan=True)


def test_indices_past_two_to_the_31_cells():
    rows, columns = torch.tensor([69_999, 0, 69_999]), torch.tensor([79_999, 5, 1])
    matrix = SparseRows.from_pairs(rows.int(), columns.int(), torch.tensor([1.0, 2.0, 3.0]), (70_000, 80_000))
    assert matrix.entry_rows().tolist() == [0, 69_999, 69_999]
    assert matrix.columns.tolist() == [5, 1, 79_999]
    assert matrix.transposed().values.tolist() == [3.0, 2.0, 1.0]


@given(matrices, st.integers(1, 6), st.sampled_from([1, 2000, None]))
def test_normal_equations_match_a_float64_loop_at_any_tile_size(matrix, width, budget):
    features, dense = torch.randn(matrix.n_columns, width), matrix.dense().double()
    with tile_budget(budget):
        _, grams, sides = zip(*normal_equations(matrix, features), strict=True)
    for row, gram, rhs in zip(dense, torch.cat(grams), torch.cat(sides), strict=True):
        x = features[row != 0].double()
        torch.testing.assert_close(gram, x.T @ x, **CLOSE)
        torch.testing.assert_close(rhs, x.T @ row[row != 0], **CLOSE)


def test_draws_have_the_stated_mean_and_covariance():
    precision, rhs, n = torch.tensor([[4.0, 1.5], [1.5, 1.0]]), torch.tensor([1.0, -2.0]), 40_000
    mean, deviations, _ = solve_and_draw(precision.repeat(n, 1, 1), rhs.repeat(n, 1), torch.randn(n, 2))
    torch.testing.assert_close(mean[0], precision.inverse() @ rhs, atol=1e-3, rtol=0)
    torch.testing.assert_close(deviations.mean(0), torch.zeros(2), atol=0.03, rtol=0)
    torch.testing.assert_close(deviations.T.cov(), precision.inverse(), atol=0.05, rtol=0)


def test_a_mixed_precision_product_is_within_bfloat16s_rounding(monkeypatch):
    monkeypatch.setattr(sparse, "_MIN_ENTRIES_FOR_BFLOAT16", 0)
    monkeypatch.setattr(sparse, "_MIN_BYTES_FOR_BFLOAT16", 0)
    matrix, table = ragged_matrix(20, 300), torch.randn(300, 7)
    exact = matrix.dense() @ table
    assert (matrix.mixed_precision_product(table) - exact).norm() < 0.005 * exact.norm()


def test_a_buffers_transpose_follows_what_is_stored_or_loaded():
    held, other, first, second = (
        SparseBuffer(4, 6),
        SparseBuffer(4, 6),
        ragged_matrix(4, 6),
        ragged_matrix(4, 6, 1),
    )
    other.store(first)
    for matrix in first, first.binarized(), second:
        held.store(matrix)
        assert torch.equal(held.transposed.dense(), matrix.dense().T)
    held.load_state_dict(other.state_dict())
    assert torch.equal(held.transposed.dense(), first.dense().T)
