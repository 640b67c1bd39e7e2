"""Signals from what items are like: their text, their attributes, and any vectors that they came with."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from recmodels.data.histories import Histories
from recmodels.ops.host_copies import host_copy
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import SparseBuffer, zeros
from recmodels.ops.terms import dense_product

_MATCHED_ITEMS = 32  # the latest of a history, which are each compared with each candidate


class Likeness(nn.Module):
    """Signals from the cosines c_j between an item's row of content and those of a history's items j.

    For each weighting x of the history there are two:

        NAME        sum_j x_j c_j, over the length of the same sum of the rows: a likeness to the whole
        NAME_match  sqrt(sum_j x_j c_j^2), which is high if any one item is much alike

    Items with no events have each signal a second time, since they have nothing else to go by.
    """

    def __init__(self, name: str, n_items: int, weightings: list[str]) -> None:
        super().__init__()
        names = [name if weighting == "whole" else f"{weighting}_{name}" for weighting in weightings]
        names += [f"{own}_match" for own in names]
        self.names = [*names, *(f"{own}_if_new" for own in names)]
        self.rows = SparseBuffer(n_items, 0)  # each has the length 1, or no entry
        self.n_columns = zeros(dtype=torch.int64)

    @property
    def matrix(self) -> SparseRows:
        return SparseRows(*self.rows.matrix.parts(), int(host_copy(self.n_columns)))

    def keep(self, content: SparseRows) -> None:
        self.rows.store(content)
        self.n_columns.fill_(content.n_columns)

    def features(self, pairs: Histories, weightings: list[Tensor], is_new: Tensor) -> "_LikenessFeatures":
        content = self.matrix
        sums = torch.stack([dense_product(pairs.with_values(own), content) for own in weightings], dim=1)
        lengths = torch.linalg.vector_norm(sums, dim=2).clamp(min=1e-12)
        return _LikenessFeatures(content, pairs, torch.stack(weightings, dim=1), sums, lengths, is_new)


@dataclass(frozen=True)
class _LikenessFeatures:
    content: SparseRows
    pairs: Histories
    weightings: Tensor  # (n_pairs, n_weightings)
    sums: Tensor  # (n_queries, n_weightings, content.n_columns): of the histories' weighted rows
    lengths: Tensor  # of those
    is_new: Tensor  # of each item

    @property
    def n_features(self) -> int:
        return 4 * self.weightings.shape[1]

    def add_weighted(self, total: Tensor, weights: Tensor) -> None:
        """A match is estimated by the plain sum of the cosines, so that one product serves all signals."""
        of_likeness, of_match = weights.unflatten(1, (2, 2, -1)).unbind(2)
        lengths = self.lengths[:, None]
        factors = of_likeness / lengths + of_match / lengths.clamp(min=1).sqrt()
        of_all, of_new = (factors @ self.sums).permute(1, 2, 0)
        total += (self.content @ of_all).T
        if len(new := self.is_new.nonzero()[:, 0]):
            total.index_add_(1, new, (self.content[new] @ of_new).T)

    def at(self, items: Tensor) -> Tensor:
        n_queries, n_weightings = self.lengths.shape
        rows = self.content[items.flatten()]
        queries = torch.arange(n_queries, device=items.device)
        owners = rows.at_entries(queries.repeat_interleave(items.shape[1]))
        table, slots, weightings = self._latest_rows()
        # Each entry of a candidate's row picks its column from its own query's part of the table.
        picks = SparseRows(rows.offsets, slots[owners, rows.columns], rows.values, len(table))
        products = (picks @ table).view(*items.shape, table.shape[1])
        likeness = products[..., :n_weightings] / self.lengths[:, None]
        matches = (products[..., n_weightings:].square() @ weightings).sqrt_()
        found = torch.cat([likeness, matches], dim=2).movedim(2, 0)
        return torch.cat([found, found * self.is_new[items]])

    def _latest_rows(self) -> tuple[Tensor, Tensor, Tensor]:
        """A table with a row for each column that a query's history uses: the `sums`, then the latest items.

        Also the row of each query and column, which is 0 for one that is not used; and the items' weightings.
        """
        pairs = self.pairs
        n_queries, n_weightings = self.lengths.shape
        is_used = self.sums[:, 0] != 0
        slots = is_used.flatten().cumsum(0, dtype=torch.int32).view_as(is_used).mul_(is_used)
        places = pairs.places_back()
        is_latest = places < _MATCHED_ITEMS
        owners, places = pairs.entry_rows()[is_latest], places[is_latest]
        width = int(places.max()) + 1 if len(places) else 1
        table = self.sums.new_zeros(int(is_used.sum()) + 1, n_weightings + width)
        rows = self.content[pairs.columns[is_latest]]
        table[slots[rows.at_entries(owners), rows.columns], n_weightings + rows.at_entries(places)] = (
            rows.values
        )
        table[1:, :n_weightings] = self.sums.mT[is_used]
        table[0] = 0
        weightings = self.sums.new_zeros(n_queries, width, n_weightings)
        weightings[owners, places] = self.weightings[is_latest]
        return table, slots, weightings
