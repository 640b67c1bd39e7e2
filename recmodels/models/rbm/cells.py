"""The three products of CD training over a fixed set of cells, in a sparse and in a dense form."""

from abc import ABC, abstractmethod
from functools import cached_property

import torch
from torch import Tensor

from recmodels.ops.sparse import SparseRows
from recmodels.ops.tiles import tiles

# The share of filled cells from which dense tiles are used. A dense product does 1 / density times the
# arithmetic, which tensor cores repay far sooner than a CPU does.
_DENSE_FROM = {"cpu": 0.5, "cuda": 0.03}


class Cells(ABC):
    """The entries of a cases x units matrix. `values` have one element per entry, in its order."""

    def __init__(self, matrix: SparseRows) -> None:
        self.matrix = matrix

    def column_sums(self, values: Tensor) -> Tensor:
        return self.transposed_times(values, values.new_ones(self.matrix.n_rows, 1))[:, 0]

    @abstractmethod
    def times(self, values: Tensor, by_unit: Tensor) -> Tensor:
        """`matrix @ by_unit`."""

    @abstractmethod
    def transposed_times(self, values: Tensor, by_case: Tensor) -> Tensor:
        """`matrix.T @ by_case`."""

    @abstractmethod
    def dots(self, by_case: Tensor, by_unit: Tensor) -> Tensor:
        """`by_case @ by_unit.T` at the entries."""


def training_cells(matrix: SparseRows) -> Cells:
    """Whichever form suits the density and the device."""
    is_cuda = matrix.device.type == "cuda"
    if matrix.n_entries <= _DENSE_FROM["cuda" if is_cuda else "cpu"] * matrix.n_rows * matrix.n_columns:
        return SparseCells(matrix)
    # bfloat16 puts the products on tensor cores, and its rounding is far below the chain's own noise.
    return DenseCells(matrix, torch.bfloat16 if is_cuda else matrix.values.dtype)


class SparseCells(Cells):
    @cached_property
    def _by_unit(self) -> SparseRows:
        """The transpose, whose values are the places of its entries in `matrix`."""
        matrix = self.matrix
        places = torch.arange(matrix.n_entries, dtype=torch.int32, device=matrix.device)
        return matrix.with_values(places).transposed()

    def column_sums(self, values: Tensor) -> Tensor:
        return self._by_unit.row_sums(values.index_select(0, self._by_unit.values))

    def times(self, values: Tensor, by_unit: Tensor) -> Tensor:
        return self.matrix.with_values(values) @ by_unit

    def transposed_times(self, values: Tensor, by_case: Tensor) -> Tensor:
        return self._by_unit.with_values(values.index_select(0, self._by_unit.values)) @ by_case

    def dots(self, by_case: Tensor, by_unit: Tensor) -> Tensor:
        return self.matrix.sampled_product(by_case, by_unit)


class DenseCells(Cells):
    """Spreads the entries over one tile of cases at a time, and multiplies in `dtype`."""

    def __init__(self, matrix: SparseRows, dtype: torch.dtype) -> None:
        super().__init__(matrix)
        self.dtype = dtype
        self.width = matrix.n_columns
        self._tiles: list[tuple[slice, slice, Tensor]] = []  # cases, entries, the entries' flat places
        for cases in tiles(matrix.n_rows, 4 * self.width, matrix.device):
            part = matrix[cases]
            first = int(matrix.offsets[cases.start])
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

    def dots(self, by_case: Tensor, by_unit: Tensor) -> Tensor:
        left, right = by_case.to(self.dtype), by_unit.to(self.dtype)
        parts = [(left[cases] @ right.T).take(places) for cases, _, places in self._tiles]
        return torch.cat(parts).to(by_case.dtype)
