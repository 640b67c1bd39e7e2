"""The three products of CD training over a fixed set of cells, in a sparse and in a dense form."""

import math
from abc import ABC, abstractmethod
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from recmodels.ops.devices import has_bfloat16
from recmodels.ops.sparse import SparseRows, offsets_of
from recmodels.ops.tiles import tiles

# The share of filled cells from which a GPU gets dense tiles. A sparse product gathers 256 bytes an entry,
# mostly from cache, and a dense one moves 4 bytes a cell. On a CPU the sparse form wins even when half full.
_DENSE_FROM = 0.03
# This many rows of weights fit a CPU core's own cache. Shorter stretches of entries do not repay a panel.
_PANEL_WIDTH, _LEAST_STRETCH = 4096, 8


class Cells(ABC):
    """The entries of a cases x units matrix. `values` have one element per entry, in `arranged` order."""

    def __init__(self, matrix: SparseRows) -> None:
        self.like = matrix.values.new_empty(0)
        self.units = matrix.columns  # of each entry

    def arranged(self, values: Tensor) -> Tensor:
        """Values given in the matrix's order, in this form's order."""
        return values

    @cached_property
    def ones(self) -> Tensor:
        return self.like.new_ones(len(self.units))

    @abstractmethod
    def times(self, values: Tensor, by_unit: Tensor) -> Tensor:
        """`matrix @ by_unit`."""

    @abstractmethod
    def transposed_times(self, values: Tensor, by_case: Tensor) -> Tensor:
        """`matrix.T @ by_case`."""

    @abstractmethod
    def statistics(self, values: Tensor, by_case: Tensor) -> tuple[Tensor, Tensor]:
        """`transposed_times`, and the sum of each column."""

    @abstractmethod
    def dots(self, by_case: Tensor, by_unit: Tensor) -> Tensor:
        """`by_case @ by_unit.T` at the entries."""


def training_cells(matrix: SparseRows) -> Cells:
    """Whichever form suits the density and the device."""
    if has_bfloat16(matrix.device) and matrix.n_entries > _DENSE_FROM * matrix.n_rows * matrix.n_columns:
        # bfloat16 puts the products on tensor cores, and its rounding is far below the chain's own noise.
        return DenseCells(matrix, torch.bfloat16)
    return SparseCells(matrix)


class SparseCells(Cells):
    def __init__(self, matrix: SparseRows) -> None:
        super().__init__(matrix)
        self._by_case = _Panels(matrix.entry_rows().int(), matrix.columns, matrix.shape)
        self.units = self._by_case.stack.columns

    @cached_property
    def _by_unit(self) -> "_Panels":
        by_case = self._by_case
        cases = by_case.stack.entry_rows().int() % max(1, by_case.n_rows)
        return _Panels(self.units, cases, (by_case.stack.n_columns, by_case.n_rows))

    def arranged(self, values: Tensor) -> Tensor:
        return self._by_case.arranged(values)

    def _turned(self, values: Tensor) -> Tensor:
        return values if values is self.ones else self._by_unit.arranged(values)

    def times(self, values: Tensor, by_unit: Tensor) -> Tensor:
        return self._by_case.times(values, by_unit)

    def transposed_times(self, values: Tensor, by_case: Tensor) -> Tensor:
        return self._by_unit.times(self._turned(values), by_case)

    def statistics(self, values: Tensor, by_case: Tensor) -> tuple[Tensor, Tensor]:
        turned = self._turned(values)
        return self._by_unit.times(turned, by_case), self._by_unit.row_sums(turned)

    def dots(self, by_case: Tensor, by_unit: Tensor) -> Tensor:
        return self._by_case.stack.sampled_product(by_case.repeat(self._by_case.count, 1), by_unit)


class _Panels:
    """A sparse matrix cut into panels of columns, stacked one above another.

    A product then gathers from one small part of its table at a time, which keeps the cost of an entry level
    as the table outgrows a CPU's cache. The stack's values are the places at which the entries were given.
    """

    def __init__(self, rows: Tensor, columns: Tensor, shape: tuple[int, int]) -> None:
        self.n_rows, n_columns = shape
        wanted = math.ceil(n_columns / _PANEL_WIDTH) if rows.device.type == "cpu" else 1
        self.count = max(1, min(wanted, len(rows) // max(1, _LEAST_STRETCH * self.n_rows)))
        stacked = columns // max(1, math.ceil(n_columns / self.count)) * self.n_rows + rows
        places = stacked.argsort(stable=True).int()
        offsets = offsets_of(torch.bincount(stacked, minlength=self.count * self.n_rows))
        self.stack = SparseRows(offsets, columns.index_select(0, places), places, n_columns)

    def arranged(self, values: Tensor) -> Tensor:
        return values.index_select(0, self.stack.values)

    def times(self, values: Tensor, table: Tensor) -> Tensor:
        return self._summed(self.stack.with_values(values) @ table)

    def row_sums(self, values: Tensor) -> Tensor:
        return self._summed(self.stack.row_sums(values))

    def _summed(self, stacked: Tensor) -> Tensor:
        return stacked if self.count == 1 else stacked.unflatten(0, (self.count, self.n_rows)).sum(dim=0)


class DenseCells(Cells):
    """Spreads the entries over one tile of cases at a time, and multiplies in `dtype`."""

    def __init__(self, matrix: SparseRows, dtype: torch.dtype) -> None:
        super().__init__(matrix)
        self.dtype = dtype
        self.width = matrix.n_columns
        self._tiles: list[tuple[slice, slice, Tensor]] = []  # cases, entries, the entries' flat places
        for cases in tiles(matrix.n_rows, 4 * self.width, matrix.device):
            part = matrix[cases]
            first = int(matrix.host_offsets()[cases.start])
            places = part.entry_rows() * self.width + part.columns
            self._tiles.append((cases, slice(first, first + part.n_entries), places))

    def _spread(self, values: Tensor, cases: slice, places: Tensor) -> Tensor:
        cells = values.new_zeros((cases.stop - cases.start) * self.width, dtype=self.dtype)
        return cells.index_copy_(0, places, values.to(self.dtype)).view(-1, self.width)

    def times(self, values: Tensor, by_unit: Tensor) -> Tensor:
        right = by_unit.to(self.dtype)
        parts = [
            self._spread(values[entries], cases, places) @ right for cases, entries, places in self._tiles
        ]
        return torch.cat(parts).to(values.dtype)

    def transposed_times(self, values: Tensor, by_case: Tensor) -> Tensor:
        total = values.new_zeros(self.width, by_case.shape[1])
        for cases, entries, places in self._tiles:
            total += self._spread(values[entries], cases, places).T @ by_case[cases].to(self.dtype)
        return total

    def statistics(self, values: Tensor, by_case: Tensor) -> tuple[Tensor, Tensor]:
        # Tensor cores take widths in eights, so the column of ones comes with seven more.
        both = self.transposed_times(values, pad(by_case, (0, 8), value=1.0))
        return both[:, :-8], both[:, -1]

    def dots(self, by_case: Tensor, by_unit: Tensor) -> Tensor:
        left, right = by_case.to(self.dtype), by_unit.to(self.dtype)
        parts = [(left[cases] @ right.T).take(places) for cases, _, places in self._tiles]
        return torch.cat(parts).to(by_case.dtype)
