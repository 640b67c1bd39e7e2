"""Content-based features: how similar a candidate's text, attributes or vector are to a history's."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from recmodels.data.histories import Histories
from recmodels.ops.host_copies import host_copy
from recmodels.ops.sparse import SparseRows
from recmodels.ops.sparse_products import dense_product
from recmodels.ops.state import SparseBuffer, zeros

# Each candidate is compared one by one with this many of a history's latest items. The number was chosen
# empirically, and bounds the time that a long history takes.
_MAX_MATCHED_ITEMS = 32
_MIN_NORM = 1e-12


class ContentSimilarity(nn.Module):
    """Features from one kind of content, in which each item is a sparse row of unit length.

    Let c_j be the cosine between the candidate and the history's item j, and x_j that item's weight. The
    history's profile is the weighted sum of its items' rows. Each weighting x gives two features:

        NAME        sum_j x_j c_j / |profile|, which is the candidate's cosine to the profile
        NAME_match  sqrt(sum_j x_j c_j^2) over the latest items, which is high if any one of them is close

    Each has a copy, NAME_if_new, that is 0 unless the candidate has no events. Such an item has nothing else
    to go by, so the ranker can give its content more weight.

    The first weighting must be "whole", which gives every item the weight 1. Any other prefixes the names.
    The one called "latest" decays quickly with each step back in the history.
    """

    def __init__(self, name: str, n_items: int, weightings: list[str]) -> None:
        super().__init__()
        names = [name if weighting == "whole" else f"{weighting}_{name}" for weighting in weightings]
        names += [f"{feature}_match" for feature in names]
        self.names = [*names, *(f"{feature}_if_new" for feature in names)]
        self.rows = SparseBuffer(n_items, 0)  # an item that has no such content has an empty row
        self.n_columns = zeros(dtype=torch.int64)

    @property
    def matrix(self) -> SparseRows:
        """The (n_items, n_columns) content."""
        return SparseRows(*self.rows.matrix.parts(), int(host_copy(self.n_columns)))

    def store(self, content: SparseRows) -> None:
        self.rows.store(content)
        self.n_columns.fill_(content.n_columns)

    def features(self, pairs: Histories, weightings: list[Tensor], is_new: Tensor) -> "_ContentFeatures":
        """Return the features of a batch of histories, each of which is a query to rank items for.

        `pairs` is the sparse (n_queries, n_items) matrix with an entry for each item of each history. Each
        weighting has one weight for each of those entries.
        """
        content = self.matrix
        profiles = torch.stack(
            [dense_product(pairs.with_values(weighting), content) for weighting in weightings], dim=1
        )
        norms = torch.linalg.vector_norm(profiles, dim=2).clamp(min=_MIN_NORM)
        return _ContentFeatures(content, pairs, torch.stack(weightings, dim=1), profiles, norms, is_new)


@dataclass(frozen=True)
class _ContentFeatures:
    content: SparseRows  # (n_items, n_columns)
    pairs: Histories
    weightings: Tensor  # (n_pairs, n_weightings)
    profiles: Tensor  # (n_queries, n_weightings, n_columns)
    norms: Tensor  # (n_queries, n_weightings): the profiles' Euclidean norms
    is_new: Tensor  # (n_items,): whether the item has no events

    @property
    def n_features(self) -> int:
        return 4 * self.weightings.shape[1]  # a cosine and a match, each with its copy for new items

    def add_weighted(self, total: Tensor, weights: Tensor) -> None:
        """Add the features, times the (n_queries, n_features) `weights`, to (n_queries, n_items) `total`.

        A match is approximated from the profile, so that one product serves all the features.
        """
        # The weights unfold to (n_queries, all or new items, cosine or match, n_weightings).
        cosine_weights, match_weights = weights.unflatten(1, (2, 2, -1)).unbind(2)
        norms = self.norms[:, None]
        coefficients = cosine_weights / norms + match_weights / norms.clamp(min=1).sqrt()
        for_all, for_new = (coefficients @ self.profiles).permute(1, 2, 0)  # each is (n_columns, n_queries)
        total += (self.content @ for_all).T
        new_items = self.is_new.nonzero()[:, 0]
        if len(new_items):
            total.index_add_(1, new_items, (self.content[new_items] @ for_new).T)

    def at(self, items: Tensor) -> Tensor:
        """Return the exact (n_features, n_queries, n_candidates) features of each query's `items`."""
        n_queries, n_weightings = self.norms.shape
        rows = self.content[items.flatten()]
        queries = torch.arange(n_queries, device=items.device)
        # `at_entries` repeats a value of each sparse row for all of that row's entries.
        entry_queries = rows.at_entries(queries.repeat_interleave(items.shape[1]))
        table, table_rows, weightings = self._history_table()
        # Renumbering a candidate's columns makes one sparse product compare it with its own query alone.
        renumbered = SparseRows(
            rows.offsets, table_rows[entry_queries, rows.columns], rows.values, len(table)
        )
        products = (renumbered @ table).view(*items.shape, table.shape[1])
        cosines = products[..., :n_weightings] / self.norms[:, None]
        matches = (products[..., n_weightings:].square() @ weightings).sqrt_()
        features = torch.cat([cosines, matches], dim=2).movedim(2, 0)
        return torch.cat([features, features * self.is_new[items]])

    def _history_table(self) -> tuple[Tensor, Tensor, Tensor]:
        """Pack what the candidates are compared with into one dense table, leaving out unused columns.

        Returns:
            table: (1 + n_used, n_weightings + n_latest). It has a row for each query and each column of
                content that the query's history uses. The row holds the profiles' values in that column,
                and then those of the history's latest items. Row 0 is all zeros.
            table_rows: (n_queries, n_columns), the row of each query and column, or 0 if it is not used.
            weightings: (n_queries, n_latest, n_weightings), the weights of the latest items.
        """
        pairs = self.pairs
        n_queries, n_weightings = self.norms.shape
        is_used = self.profiles[:, 0] != 0  # The weighting "whole" covers every item of the history.
        table_rows = is_used.flatten().cumsum(0, dtype=torch.int32).view_as(is_used).mul_(is_used)
        recency_ranks = pairs.recency_ranks()
        is_latest = recency_ranks < _MAX_MATCHED_ITEMS
        queries = pairs.entry_rows()[is_latest]
        recency_ranks = recency_ranks[is_latest]
        n_latest = int(recency_ranks.max()) + 1 if len(recency_ranks) else 1
        table = self.profiles.new_zeros(int(is_used.sum()) + 1, n_weightings + n_latest)
        latest = self.content[pairs.columns[is_latest]]
        entry_rows = table_rows[latest.at_entries(queries), latest.columns]
        table[entry_rows, n_weightings + latest.at_entries(recency_ranks)] = latest.values
        table[1:, :n_weightings] = self.profiles.mT[is_used]
        table[0] = 0
        weightings = self.profiles.new_zeros(n_queries, n_latest, n_weightings)
        weightings[queries, recency_ranks] = self.weightings[is_latest]
        return table, table_rows, weightings
