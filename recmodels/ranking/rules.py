"""Rules: which items a list may hold."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from recmodels.data.indexed import UNKNOWN
from recmodels.ops.host_copies import host_copy, upload
from recmodels.ops.sparse import SparseRows
from recmodels.ops.top_k import ban
from recmodels.ranking.query import Query


@dataclass(frozen=True)
class ItemFilter:
    """Items to keep or to exclude: a row of them for each row of a query, or one for all."""

    items: SparseRows
    is_shared: bool
    keeps: bool  # whether these are the items to keep

    def apply(self, scores: Tensor, rows: slice | Tensor) -> Tensor:
        """Rule out, in place, items in `scores`, which are for these rows of the query."""
        if self.is_shared and not self.keeps:
            return scores.index_fill_(1, self.items.columns.long(), -torch.inf)
        if self.keeps:
            listed = (self.items if self.is_shared else self.items[rows]).flags().dense() > 0
            return scores.masked_fill_(~listed, -torch.inf)
        return ban(scores, self.items[rows])


@dataclass(frozen=True)
class Rules:
    seen: Sequence[SparseRows] = ()  # users x items: never listed. With any, a given history is not either
    filters: Sequence[ItemFilter] = ()
    keeps_seen: bool = False  # the reverse: only what is seen is listed

    def __getitem__(self, rows: slice | Tensor) -> "Rules":
        """For these rows of the query."""
        filters = [own if own.is_shared else replace(own, items=own.items[rows]) for own in self.filters]
        return replace(self, filters=filters)

    def apply(self, scores: Tensor, query: Query, rows: slice | Tensor) -> Tensor:
        """Give -inf to what may not be listed. `query` is these `rows` of the whole one. Spoils `scores`."""
        for item_filter in self.filters:
            item_filter.apply(scores, rows)
        if self.keeps_seen:
            return scores.masked_fill_(~seen_mask(self.seen, query), -torch.inf)
        return _ban_seen(scores, self.seen, query)


def seen_mask(seen: Sequence[SparseRows], query: Query) -> Tensor:
    """(len(query), n_items): whether each item is in the user's row of some matrix, or in their history."""
    blank = torch.zeros(len(query), seen[0].n_columns, device=query.users.device)
    return _ban_seen(blank, seen, query).isneginf()


def _ban_seen(scores: Tensor, seen: Sequence[SparseRows], query: Query) -> Tensor:
    if seen and query.histories is not None:
        ban(scores, query.histories)
    scores = scores.contiguous()
    matrices = [matrix for matrix in seen if matrix.n_entries]
    if not matrices:
        return scores
    users = query.users
    rows = None  # of the users, if some rows are strangers'
    if query.histories is not None or query.n_known < len(query):
        host_rows = (host_copy(users) != UNKNOWN).nonzero()[:, 0]
        users = upload(host_copy(users)[host_rows], scores.device)
        rows = upload(host_rows, scores.device)
    for matrix in matrices:
        own = matrix[users]
        cells = own.columns.long()
        if len(query) > 1:
            cells.add_(own.entry_rows() if rows is None else own.at_entries(rows), alpha=scores.shape[1])
        scores.view(-1).index_fill_(0, cells, -torch.inf)
    return scores
