"""What neighbours say about a cell: sums over the `limit` nearest of them that have a rating there.

`lists` comes from `search.nearest`, so each row has its nearest first.
"""

from typing import NamedTuple

from torch import Tensor

from recmodels.models.base import Table
from recmodels.ops.pair_sums import pair_sums
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import SparseBuffer
from recmodels.ops.terms import Terms


class Votes(NamedTuple):
    total: Tensor  # sum w r
    weight: Tensor  # sum w

    def mean(self, damping: float) -> Tensor:
        """The weighted mean, with a vote of weight `damping` for 0. It is 0 where nobody votes."""
        return self.total / (self.weight + damping).clamp_(min=1e-12)


def votes_on_pairs(
    lists: SparseRows, list_rows: Tensor, ratings: SparseRows, rating_rows: Tensor, limit: int
) -> Votes:
    """For each n, the votes of `lists[list_rows[n]]` in `ratings[rating_rows[n]]`, which has its columns."""
    return Votes(*pair_sums(lists, list_rows, ratings, rating_rows, limit))


def item_votes(lists: SparseBuffer, by_user: SparseRows, limit: int) -> Votes:
    """(users, items) votes. Each rating of a tile of users goes to the items that list its own."""
    total, weight, voters = Terms.of(by_user, lists.transposed).tallies(by_user.n_columns, by_factor=False)
    # That counts every voter, which is right in all but the few cells that have too many.
    users, items = (voters > limit).nonzero().unbind(1)
    total[users, items], weight[users, items] = votes_on_pairs(lists.matrix, items, by_user, users, limit)
    return Votes(total, weight)


def user_votes(lists: SparseRows, by_user: SparseRows, limit: int) -> Votes:
    """(users, items) votes, from a tile of users' lists and every user's ratings."""
    return Votes(*Terms.of(lists, by_user).tallies(limit, by_factor=True)[:2])


def list_table(lists: SparseRows, side: str) -> Table:
    return {side: lists.entry_rows(), f"neighbour_{side}": lists.columns.long(), "weight": lists.values}
