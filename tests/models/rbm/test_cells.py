from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recmodels.models.rbm import cells, training
from recmodels.models.rbm.cells import DenseCells, SparseCells, training_cells
from recmodels.ops.tiles import tile_budget
from tests.models.rbm.support import DEMO, rmse
from tests.support import ragged_matrix


def assert_products_match(layout, matrix, **tolerance):
    dense, values = matrix.dense(), layout.arranged(matrix.values)
    by_case, by_unit = (torch.randn(n, 5, device=matrix.device) for n in matrix.shape)
    products = (by_case @ by_unit.T)[matrix.entry_rows(), matrix.columns]
    check = partial(torch.testing.assert_close, **tolerance or {"atol": 1e-4, "rtol": 1e-4})
    check(layout.units, layout.arranged(matrix.columns))
    check(layout.times(values, by_unit), dense @ by_unit)
    check(layout.transposed_times(layout.ones, by_case), matrix.binarized().dense().T @ by_case)
    check(layout.statistics(values, by_case), (dense.T @ by_case, dense.sum(dim=0)))
    check(layout.dots(by_case, by_unit), layout.arranged(products))


@given(st.integers(0, 70), st.integers(1, 90), st.sampled_from([3, 16, 4096]), st.integers(0, 9))
def test_sparse_products_at_any_panel_width(n_rows, n_columns, width, seed):
    matrix = ragged_matrix(n_rows, n_columns, seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cells, "_PANEL_WIDTH", width)
        patch.setattr(cells, "_MIN_ENTRIES_PER_PANEL_ROW", 1)
        assert_products_match(SparseCells(matrix), matrix)


@given(st.integers(0, 30), st.integers(1, 30), st.sampled_from([1, 500, None]))
def test_dense_products_at_any_tile_size(n_rows, n_columns, budget):
    matrix = ragged_matrix(n_rows, n_columns)
    with tile_budget(budget):
        assert_products_match(DenseCells(matrix, torch.float32), matrix)


def test_panels_and_bfloat16_tiles_cost_no_accuracy(monkeypatch):
    expected = rmse("r_crbm", DEMO, epochs=10)
    monkeypatch.setattr(cells, "_PANEL_WIDTH", 64)
    assert rmse("r_crbm", DEMO, epochs=10) == pytest.approx(expected, abs=0.003)
    monkeypatch.setattr(training, "training_cells", partial(DenseCells, dtype=torch.bfloat16))
    assert rmse("r_crbm", DEMO, epochs=10) == pytest.approx(expected, abs=0.003)


@pytest.mark.cuda
def test_a_gpu_gets_dense_tiles_for_dense_data():
    matrix = ragged_matrix(50, 40).to("cuda")
    layout = training_cells(matrix)
    assert isinstance(layout, DenseCells)
    assert_products_match(layout, matrix, atol=0.2, rtol=0.02)
    assert_products_match(SparseCells(matrix), matrix)
