"""Products of two sparse matrices, at a cost in proportion to their number of terms.

A term of `left @ right` is one product left[r, k] * right[k, c] of two stored entries. Large jobs are
split into tiles, which are slices whose working memory fits a `budget` of bytes.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from recmodels.ops import compiled
from recmodels.ops.sparse import SparseRows, offsets_of
from recmodels.ops.tiles import budget, tiles, uneven_tiles

# These three are empirical. In a Numba kernel, one term takes as long as adding this many dense cells.
_DENSE_CELLS_PER_TERM = 5
_WORK_PER_TERM = 2  # PyTorch must list a term before it adds it, which takes this many times as long.
_MIN_USES_PER_ROW = 2  # Making a row dense pays only if it is used more often than this.
# These are generous estimates of working memory. They set the lengths of the tiles.
_BYTES_PER_TERM = 128
_BYTES_PER_CELL = 16


@dataclass(frozen=True)
class ProductTerms:
    """The terms of a sparse product, described without being listed.

    Each entry e of `left` multiplies a run of the right operand's entries. For each n < lengths[e], it adds

        left.values[e] * values[value_starts[e] + n]

    to the result, in its own row and in the column `columns[starts[e] + n]`. In an ordinary product the two
    starts are equal. They differ if the runs share one list of values, such as the weights of a sliding
    window.
    """

    left: SparseRows
    starts: Tensor  # (left.n_entries,) int32
    lengths: Tensor  # (left.n_entries,) int32
    value_starts: Tensor  # (left.n_entries,) int32
    columns: Tensor  # These are the right operand's, as int32.
    values: Tensor  # These are the right operand's too.
    n_columns: int

    @classmethod
    def of(cls, left: SparseRows, right: SparseRows) -> ProductTerms:
        """Return the terms of `left @ right`."""
        starts = right.offsets.index_select(0, left.columns)
        lengths = right.offsets[1:].index_select(0, left.columns) - starts
        return cls(left, starts, lengths, starts, right.columns, right.values, right.n_columns)

    def listed(self, entries: slice = slice(None)) -> tuple[Tensor, Tensor, Tensor]:
        """List the terms of some of `left`'s entries.

        Returns:
            Three (n_terms,) tensors: each term's cell in the flattened result, its left value and its right.
        """
        lengths = self.lengths[entries]
        entry_of_term = torch.repeat_interleave(lengths)
        first_terms = offsets_of(lengths)[:-1]
        term_indices = torch.arange(len(entry_of_term), dtype=entry_of_term.dtype, device=lengths.device)

        def read_runs(source: Tensor, starts: Tensor) -> Tensor:
            positions = (starts[entries] - first_terms).index_select(0, entry_of_term).add_(term_indices)
            return source.index_select(0, positions)

        entry_rows = self.left.cached("rows", self.left.entry_rows)[entries]
        cells = (entry_rows * self.n_columns).index_select(0, entry_of_term)
        left_values = self.left.values[entries].index_select(0, entry_of_term)
        cells.add_(read_runs(self.columns, self.starts))
        return cells, left_values, read_runs(self.values, self.value_starts)

    def sums(self) -> Tensor:
        """Return the product as a dense (n_rows, n_columns) matrix."""
        sums = self.values.new_empty(self.left.n_rows, self.n_columns)
        if self._try_kernel("term_sums", sums):
            return sums
        flat_sums = sums.zero_().view(-1)
        for cells, left_values, right_values in self._listed_in_tiles():
            flat_sums.scatter_add_(0, cells, left_values * right_values)
        return sums

    def tallies(self, limit: int, weigh_by_left: bool) -> Tensor:
        """Compute what a weighted mean of each cell's first few terms needs.

        Args:
            limit: The maximum number of terms that count in a cell, in the order of `left`'s entries.
            weigh_by_left: Whether a term's weight is its left value, and not its right.

        Returns:
            A (3, n_rows, n_columns) tensor. It holds the sum of the terms that count, the sum of their
            weights, and the number of all terms.
        """
        tallies = self.values.new_empty(3, self.left.n_rows, self.n_columns)
        if self._try_kernel("term_tallies", limit, weigh_by_left, tallies):
            return tallies
        sums, weight_sums, counts = tallies.zero_().flatten(1)
        for cells, left_values, right_values in self._listed_in_tiles():
            n_in_earlier_tiles = counts.index_select(0, cells)
            is_counted = torch.ones_like(right_values)
            counts.index_add_(0, cells, is_counted)
            # Only the terms of cells that exceed the limit have to be ranked within their cell.
            crowded_terms = (counts.index_select(0, cells) > limit).nonzero()[:, 0]
            sorted_cells, order = cells[crowded_terms].sort(stable=True)
            crowded_terms = crowded_terms[order]
            ranks = torch.arange(len(order), device=cells.device)
            ranks -= torch.searchsorted(sorted_cells, sorted_cells)
            is_counted[crowded_terms] = (ranks + n_in_earlier_tiles[crowded_terms] < limit).to(
                is_counted.dtype
            )
            sums.index_add_(0, cells, left_values * right_values * is_counted)
            weight_sums.index_add_(0, cells, (left_values if weigh_by_left else right_values) * is_counted)
        return tallies

    def _listed_in_tiles(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        return map(self.listed, uneven_tiles(self.lengths, _BYTES_PER_TERM, self.left.device))

    def _try_kernel(self, name: str, *arguments: Tensor | int) -> bool:
        """Run a Numba kernel of `compiled.scatter` if that pays, and return whether it ran."""
        left = self.left
        work = _WORK_PER_TERM * int(self.lengths.sum()) if left.values.is_cpu else 0
        # In a server this work recurs with each request, so less of it repays the time to load Numba.
        if not compiled.is_worthwhile(work, left.values, self.values, per_request=True):
            return False
        n_terms_before_row = pad(self.lengths.cumsum(0), (1, 0))[left.offsets]
        runs = self.starts, self.lengths, self.value_starts, self.columns, self.values
        compiled.over_rows(
            f"scatter.{name}", n_terms_before_row, left.offsets, left.values, *runs, *arguments
        )
        return True


def dense_product(left: SparseRows, right: SparseRows) -> Tensor:
    """Return `left @ right` as a dense matrix. If `right` is small, full and much used, it is made dense."""
    n_cells = right.n_rows * right.n_columns
    is_reused = left.n_entries > _MIN_USES_PER_ROW * right.n_rows
    is_well_filled = n_cells < _DENSE_CELLS_PER_TERM * right.n_entries
    if is_reused and is_well_filled and torch.float32.itemsize * n_cells < budget(left.device):
        return left @ right.dense()
    return ProductTerms.of(left, right).sums()


def gram(rows: SparseRows) -> Tensor:
    """Return `rows @ rows.T` as a dense (n_rows, n_rows) matrix."""
    n_terms = float(torch.bincount(rows.columns).double().square().sum())
    is_sparse_enough = _DENSE_CELLS_PER_TERM * n_terms < rows.n_entries * rows.n_rows
    if compiled.is_worthwhile(n_terms, rows.values) and is_sparse_enough:
        return ProductTerms.of(rows, rows.transposed()).sums()
    products = rows.values.new_empty(rows.n_rows, rows.n_rows)
    for tile in tiles(rows.n_rows, _BYTES_PER_CELL * rows.n_columns, rows.device):
        products[:, tile] = rows @ rows[tile].dense().T
    return products
