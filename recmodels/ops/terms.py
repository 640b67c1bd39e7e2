"""Products of two sparse matrices, at a cost in proportion to the terms that are not 0."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from recmodels.ops import compiled
from recmodels.ops.sparse import SparseRows, offsets_of
from recmodels.ops.tiles import budget, tiles, uneven_tiles

_DENSE_RATIO = 5  # adding this many cells of a dense row takes as long as a kernel's scattering one
_LISTING_COST = 2  # times a kernel's, for PyTorch to list a term and then add it
_BYTES_PER_TERM = 128


@dataclass(frozen=True)
class Terms:
    """Entry e of `left` adds to its row, for each n < lengths[e], the term

    left.values[e] * values[value_starts[e] + n]   in the column   columns[starts[e] + n].
    """

    left: SparseRows
    starts: Tensor  # int32, as are the next three
    lengths: Tensor
    value_starts: Tensor
    columns: Tensor
    values: Tensor
    n_columns: int

    @classmethod
    def of(cls, left: SparseRows, right: SparseRows) -> Terms:
        """Those of `left @ right`."""
        starts = right.offsets.index_select(0, left.columns)
        lengths = right.offsets[1:].index_select(0, left.columns) - starts
        return cls(left, starts, lengths, starts, right.columns, right.values, right.n_columns)

    def listed(self, entries: slice = slice(None)) -> tuple[Tensor, Tensor, Tensor]:
        """Each term's cell in the flattened result, and its two factors."""
        lengths = self.lengths[entries]
        owners, firsts = torch.repeat_interleave(lengths), offsets_of(lengths)[:-1]
        numbers = torch.arange(len(owners), dtype=owners.dtype, device=owners.device)

        def picked(source: Tensor, starts: Tensor) -> Tensor:
            return source.index_select(0, (starts[entries] - firsts).index_select(0, owners).add_(numbers))

        rows = (self.left.planned("rows", self.left.entry_rows)[entries] * self.n_columns).index_select(
            0, owners
        )
        factors = self.left.values[entries].index_select(0, owners)
        return rows.add_(picked(self.columns, self.starts)), factors, picked(self.values, self.value_starts)

    def sums(self) -> Tensor:
        """The dense result."""
        out = self.values.new_empty(self.left.n_rows, self.n_columns)
        if not self._compiled("term_sums", out):
            flat = out.zero_().view(-1)
            for cells, factors, values in self._tiles():
                flat.scatter_add_(0, cells, factors * values)
        return out

    def tallies(self, limit: int, by_factor: bool) -> Tensor:
        """(3, rows, columns): the sum of each cell's first `limit` terms, that of their weights, and its
        count of all terms. A term's weight is its value in `left` if `by_factor`, or else its other value.
        """
        tallies = self.values.new_empty(3, self.left.n_rows, self.n_columns)
        if not self._compiled("term_tallies", limit, by_factor, tallies):
            sums, weights, counts = tallies.zero_().flatten(1)
            for cells, factors, values in self._tiles():
                before = counts.index_select(0, cells)
                counts.index_add_(0, cells, is_counted := torch.ones_like(values))
                crowded = (counts.index_select(0, cells) > limit).nonzero()[:, 0]
                in_order, order = cells[crowded].sort(stable=True)
                earlier = torch.arange(len(order), device=cells.device) - torch.searchsorted(
                    in_order, in_order
                )
                is_counted[crowded[order]] = (earlier + before[crowded[order]] < limit).to(values.dtype)
                sums.index_add_(0, cells, factors * values * is_counted)
                weights.index_add_(0, cells, (factors if by_factor else values) * is_counted)
        return tallies

    def _tiles(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        return map(self.listed, uneven_tiles(self.lengths, _BYTES_PER_TERM, self.left.device))

    def _compiled(self, name: str, *arguments: Tensor | int) -> bool:
        left = self.left
        work = _LISTING_COST * int(self.lengths.sum()) if left.values.is_cpu else 0
        if not compiled.pays(work, left.values, self.values, per_request=True):
            return False
        costs = pad(self.lengths.cumsum(0), (1, 0))[left.offsets]
        stretches = self.starts, self.lengths, self.value_starts, self.columns, self.values
        compiled.over_rows(f"scatter.{name}", costs, left.offsets, left.values, *stretches, *arguments)
        return True


def dense_product(left: SparseRows, right: SparseRows) -> Tensor:
    """`left @ right`. Where many entries pick the same few well-filled rows, those are made dense first."""
    n_cells = right.n_rows * right.n_columns
    is_reused = left.n_entries > 2 * right.n_rows and 4 * n_cells < budget(left.device)
    return (
        left @ right.dense()
        if is_reused and n_cells < _DENSE_RATIO * right.n_entries
        else Terms.of(left, right).sums()
    )


def gram(rows: SparseRows) -> Tensor:
    """`rows @ rows.T`."""
    n_terms = float(torch.bincount(rows.columns).double().square().sum())
    if compiled.pays(n_terms, rows.values) and _DENSE_RATIO * n_terms < rows.n_entries * rows.n_rows:
        return Terms.of(rows, rows.transposed()).sums()
    products = rows.values.new_empty(rows.n_rows, rows.n_rows)
    for tile in tiles(rows.n_rows, 16 * rows.n_columns, rows.device):
        products[:, tile] = rows @ rows[tile].dense().T
    return products
