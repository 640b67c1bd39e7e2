"""The matrix products of contrastive divergence, in a sparse layout and in a dense one.

They train a restricted Boltzmann machine. A case is one training example: a user, with a visible unit for
each item, or an item, with a visible unit for each user.

A batch is an (n_cases, n_units) matrix. Its observed cells stay the same at every step, while their values
change from the ratings to their reconstructions. So a layout is built once, and is passed the values.
"""

import math
from abc import ABC, abstractmethod
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from recmodels.ops.devices import has_bfloat16
from recmodels.ops.sparse import SparseRows, offsets_of
from recmodels.ops.tiles import tiles

# A GPU uses `DenseCells` above this density. It is a rough estimate from memory traffic, and not a measured
# one: a sparse product gathers a whole row of weights for each entry, and a dense one reads each cell once.
# On a CPU the sparse layout wins even when the matrix is half full.
_MIN_DENSITY_FOR_TILES = 0.03
# A panel of `_ColumnPanels` with this many columns reads few enough weights to fit in a CPU core's own cache.
_PANEL_WIDTH = 4096
# A further panel does not repay its overhead unless a row has this many entries in each, on average.
_MIN_ENTRIES_PER_PANEL_ROW = 8
# Tensor cores need a matrix's width to be a multiple of this.
_TENSOR_CORE_WIDTH = 8


class ObservedCells(ABC):
    """The observed cells, or entries, of an (n_cases, n_units) matrix M.

    In every method, `values` is (n_entries,) and gives M's entries in the order of `arranged`. `by_case` is
    (n_cases, width), and `by_unit` is (n_units, width).
    """

    def __init__(self, matrix: SparseRows) -> None:
        self._empty = matrix.values.new_empty(0)  # remembers the dtype and the device
        self.units = matrix.columns  # (n_entries,): the column of each entry

    def arranged(self, values: Tensor) -> Tensor:
        """Reorder `values` from the order of the original matrix to that of this layout."""
        return values

    @cached_property
    def ones(self) -> Tensor:
        """The `values` that put a 1 in every observed cell."""
        return self._empty.new_ones(len(self.units))

    @abstractmethod
    def times(self, values: Tensor, by_unit: Tensor) -> Tensor:
        """Return `M @ by_unit`, which is (n_cases, width)."""

    @abstractmethod
    def transposed_times(self, values: Tensor, by_case: Tensor) -> Tensor:
        """Return `M.T @ by_case`, which is (n_units, width)."""

    @abstractmethod
    def statistics(self, values: Tensor, by_case: Tensor) -> tuple[Tensor, Tensor]:
        """Return `M.T @ by_case`, and the (n_units,) sums of M's columns."""

    @abstractmethod
    def dots(self, by_case: Tensor, by_unit: Tensor) -> Tensor:
        """Return the (n_entries,) values of `by_case @ by_unit.T` in the observed cells."""


def training_cells(matrix: SparseRows) -> ObservedCells:
    """Return the layout that is faster for this matrix's density and device."""
    is_dense = matrix.n_entries > _MIN_DENSITY_FOR_TILES * matrix.n_rows * matrix.n_columns
    if has_bfloat16(matrix.device) and is_dense:
        # bfloat16 puts the products on tensor cores, and its rounding is far below the noise of sampling.
        return DenseCells(matrix, torch.bfloat16)
    return SparseCells(matrix)


class SparseCells(ObservedCells):
    """Multiplies by sparse products. The transpose is built when it is first needed, and then kept."""

    def __init__(self, matrix: SparseRows) -> None:
        super().__init__(matrix)
        self._matrix = _ColumnPanels(matrix.entry_rows().int(), matrix.columns, matrix.shape)
        self.units = self._matrix.stack.columns

    @cached_property
    def _transpose(self) -> "_ColumnPanels":
        matrix = self._matrix
        cases = matrix.stack.entry_rows().int() % max(1, matrix.n_rows)
        return _ColumnPanels(self.units, cases, (matrix.stack.n_columns, matrix.n_rows))

    def arranged(self, values: Tensor) -> Tensor:
        return self._matrix.arranged(values)

    def _arranged_for_transpose(self, values: Tensor) -> Tensor:
        if values is self.ones:  # they are the same in any order
            return values
        return self._transpose.arranged(values)

    def times(self, values: Tensor, by_unit: Tensor) -> Tensor:
        return self._matrix.times(values, by_unit)

    def transposed_times(self, values: Tensor, by_case: Tensor) -> Tensor:
        return self._transpose.times(self._arranged_for_transpose(values), by_case)

    def statistics(self, values: Tensor, by_case: Tensor) -> tuple[Tensor, Tensor]:
        values = self._arranged_for_transpose(values)
        return self._transpose.times(values, by_case), self._transpose.row_sums(values)

    def dots(self, by_case: Tensor, by_unit: Tensor) -> Tensor:
        by_stacked_row = by_case.repeat(self._matrix.n_panels, 1)
        return self._matrix.stack.sampled_product(by_stacked_row, by_unit)


class _ColumnPanels:
    """A sparse matrix that is cut into panels of columns, which are stacked one above another.

    A product with a dense table then gathers from one small part of the table at a time. That keeps the cost
    of an entry level as the table outgrows a CPU's cache. On a GPU there is only one panel.

    `stack` is (n_panels * n_rows, n_columns). Its values are each entry's position in `rows` and `columns`.
    """

    def __init__(self, rows: Tensor, columns: Tensor, shape: tuple[int, int]) -> None:
        self.n_rows, n_columns = shape
        n_panels_for_cache = math.ceil(n_columns / _PANEL_WIDTH) if rows.device.type == "cpu" else 1
        max_panels = len(rows) // max(1, _MIN_ENTRIES_PER_PANEL_ROW * self.n_rows)
        self.n_panels = max(1, min(n_panels_for_cache, max_panels))
        panel_width = max(1, math.ceil(n_columns / self.n_panels))
        stacked_rows = columns // panel_width * self.n_rows + rows
        order = stacked_rows.argsort(stable=True).int()
        offsets = offsets_of(torch.bincount(stacked_rows, minlength=self.n_panels * self.n_rows))
        self.stack = SparseRows(offsets, columns.index_select(0, order), order, n_columns)

    def arranged(self, values: Tensor) -> Tensor:
        return values.index_select(0, self.stack.values)

    def times(self, values: Tensor, table: Tensor) -> Tensor:
        return self._sum_over_panels(self.stack.with_values(values) @ table)

    def row_sums(self, values: Tensor) -> Tensor:
        return self._sum_over_panels(self.stack.row_sums(values))

    def _sum_over_panels(self, stacked: Tensor) -> Tensor:
        if self.n_panels == 1:
            return stacked
        return stacked.unflatten(0, (self.n_panels, self.n_rows)).sum(dim=0)


class DenseCells(ObservedCells):
    """Scatters the entries into one dense tile, or block of rows, at a time, and multiplies in `dtype`."""

    def __init__(self, matrix: SparseRows, dtype: torch.dtype) -> None:
        super().__init__(matrix)
        self.dtype = dtype
        self.n_units = matrix.n_columns
        # Each tile has its cases, its entries, and the entries' positions in the flattened tile.
        self._tiles: list[tuple[slice, slice, Tensor]] = []
        bytes_per_case = torch.float32.itemsize * self.n_units  # No `dtype` is wider.
        for cases in tiles(matrix.n_rows, bytes_per_case, matrix.device):
            tile = matrix[cases]
            first_entry = int(matrix.host_offsets()[cases.start])
            entries = slice(first_entry, first_entry + tile.n_entries)
            positions = tile.entry_rows() * self.n_units + tile.columns
            self._tiles.append((cases, entries, positions))

    def _dense_tile(self, values: Tensor, cases: slice, positions: Tensor) -> Tensor:
        flat = values.new_zeros((cases.stop - cases.start) * self.n_units, dtype=self.dtype)
        return flat.index_copy_(0, positions, values.to(self.dtype)).view(-1, self.n_units)

    def times(self, values: Tensor, by_unit: Tensor) -> Tensor:
        by_unit = by_unit.to(self.dtype)
        products = [
            self._dense_tile(values[entries], cases, positions) @ by_unit
            for cases, entries, positions in self._tiles
        ]
        return torch.cat(products).to(values.dtype)

    def transposed_times(self, values: Tensor, by_case: Tensor) -> Tensor:
        total = values.new_zeros(self.n_units, by_case.shape[1])
        for cases, entries, positions in self._tiles:
            total += self._dense_tile(values[entries], cases, positions).T @ by_case[cases].to(self.dtype)
        return total

    def statistics(self, values: Tensor, by_case: Tensor) -> tuple[Tensor, Tensor]:
        # A column of ones gives the sums within the same product. Adding eight keeps the width aligned.
        with_ones = pad(by_case, (0, _TENSOR_CORE_WIDTH), value=1.0)
        product = self.transposed_times(values, with_ones)
        return product[:, :-_TENSOR_CORE_WIDTH], product[:, -1]

    def dots(self, by_case: Tensor, by_unit: Tensor) -> Tensor:
        left = by_case.to(self.dtype)
        right = by_unit.to(self.dtype)
        products = [(left[cases] @ right.T).take(positions) for cases, _, positions in self._tiles]
        return torch.cat(products).to(by_case.dtype)
