"""Rules say which items a list may hold. They ban an item by setting its score to -inf.

A query is a batch with a row for each list of recommendations. A row has a user's index, which is `UNKNOWN`
for a user who is new to the model, and may have a history of items that came with the request.
"""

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
    """A set of items to keep or to exclude."""

    items: SparseRows  # (len(query), n_items), or (1, n_items) if the filter is shared
    is_shared: bool  # whether one set applies to every row of the query
    keeps: bool  # whether only these items may be listed; otherwise they are excluded

    def apply(self, scores: Tensor, rows: slice | Tensor) -> Tensor:
        """Ban items in place. `scores` is (n_rows, n_items), for these `rows` of the query."""
        if self.is_shared and not self.keeps:
            return scores.index_fill_(1, self.items.columns.long(), -torch.inf)
        if self.keeps:
            kept = self.items if self.is_shared else self.items[rows]
            is_kept = kept.binarized().dense() > 0
            return scores.masked_fill_(~is_kept, -torch.inf)
        return ban(scores, self.items[rows])


@dataclass(frozen=True)
class Rules:
    """The bans that apply to one query."""

    # These (n_users, n_items) matrices hold the seen items, which are not listed. If there is any matrix,
    # the items in a query's own history count as seen too.
    seen: Sequence[SparseRows] = ()
    filters: Sequence[ItemFilter] = ()
    keeps_seen: bool = False  # whether to list only the seen items instead

    def __getitem__(self, rows: slice | Tensor) -> "Rules":
        """Return the rules for these rows of the query."""
        filters = [
            item_filter if item_filter.is_shared else replace(item_filter, items=item_filter.items[rows])
            for item_filter in self.filters
        ]
        return replace(self, filters=filters)

    def apply(self, scores: Tensor, query: Query, rows: slice | Tensor) -> Tensor:
        """Return the (len(query), n_items) `scores` with -inf for each banned item. It may overwrite them.

        `query` consists of these `rows` of the whole query, which is the one that the rules are for.
        """
        for item_filter in self.filters:
            item_filter.apply(scores, rows)
        if self.keeps_seen:
            return scores.masked_fill_(~seen_mask(self.seen, query), -torch.inf)
        return _ban_seen(scores, self.seen, query)


def seen_mask(seen: Sequence[SparseRows], query: Query) -> Tensor:
    """Return a (len(query), n_items) mask of the items in each user's `seen` rows or given history."""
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
    rows = None  # the rows that have a user's index, if some may not
    # `n_known` counts the rows with interactions to go by. Unless histories were given, they have an index.
    if query.histories is not None or query.n_known < len(query):
        host_rows = (host_copy(users) != UNKNOWN).nonzero()[:, 0]
        users = upload(host_copy(users)[host_rows], scores.device)
        rows = upload(host_rows, scores.device)
    for matrix in matrices:
        seen_items = matrix[users]
        cells = seen_items.columns.long()  # indices into the flattened scores
        if len(query) > 1:
            row_of_entry = seen_items.entry_rows() if rows is None else seen_items.at_entries(rows)
            cells.add_(row_of_entry, alpha=scores.shape[1])
        scores.view(-1).index_fill_(0, cells, -torch.inf)
    return scores
