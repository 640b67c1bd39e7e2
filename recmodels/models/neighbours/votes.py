"""Sums the neighbours' ratings for a (user, item) cell.

A neighbour that has a rating r for the cell votes for that rating, with its weight w from the neighbour list.
Only the `limit` nearest such neighbours count, so each list must have its nearest neighbour first.

A tile is a batch of users. In `ProductTerms.of(left, right).tallies(n, ...)`, each cell of left @ right gets
the sum of its first n terms, the sum of their weights, and its number of terms. `weigh_by_left` says which of
the two matrices holds the weights.
"""

from typing import NamedTuple

from torch import Tensor

from recmodels.models.base import Table
from recmodels.ops.pair_sums import pair_sums
from recmodels.ops.sparse import SparseRows
from recmodels.ops.sparse_products import ProductTerms
from recmodels.ops.state import SparseBuffer

_MIN_WEIGHT = 1e-12  # This avoids 0 / 0 where there is no vote and no damping.


class Votes(NamedTuple):
    """The two sums of a weighted mean, for any shape of cells."""

    total: Tensor  # sum w r
    weight: Tensor  # sum w

    def mean(self, damping: float) -> Tensor:
        """Return sum w r / (damping + sum w), which is 0 where nobody votes."""
        return self.total / (self.weight + damping).clamp_(min=_MIN_WEIGHT)


def votes_on_pairs(
    lists: SparseRows, list_rows: Tensor, ratings: SparseRows, rating_rows: Tensor, limit: int
) -> Votes:
    """Return (n_pairs,) votes. For pair k, the neighbours in `lists[list_rows[k]]` vote.

    Their ratings are in `ratings[rating_rows[k]]`, so `ratings` has a column for each possible neighbour.
    """
    total, weight = pair_sums(lists, list_rows, ratings, rating_rows, limit)
    return Votes(total, weight)


def item_votes(lists: SparseBuffer, by_user: SparseRows, limit: int) -> Votes:
    """Return (n_users, n_items) votes, from all items' neighbour lists and a tile of users' ratings."""
    # One sparse product sends each rating to the items that have the rated item as a neighbour.
    total, weight, n_voters = ProductTerms.of(by_user, lists.transposed).tallies(
        by_user.n_columns, weigh_by_left=False
    )
    # That counts every voter, so the few cells that have too many are summed again.
    users, items = (n_voters > limit).nonzero().unbind(1)
    limited = votes_on_pairs(lists.matrix, items, by_user, users, limit)
    total[users, items] = limited.total
    weight[users, items] = limited.weight
    return Votes(total, weight)


def user_votes(lists: SparseRows, by_user: SparseRows, limit: int) -> Votes:
    """Return (n_users, n_items) votes, from a tile of users' neighbour lists and all users' ratings."""
    total, weight, _ = ProductTerms.of(lists, by_user).tallies(limit, weigh_by_left=True)
    return Votes(total, weight)


def neighbour_table(lists: SparseRows, side: str) -> Table:
    """Turn the neighbour lists of one `side`, "user" or "item", into a table for export."""
    return {side: lists.entry_rows(), f"neighbour_{side}": lists.columns.long(), "weight": lists.values}
