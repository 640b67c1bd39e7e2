"""What neighbours say about a cell: sums over the `limit` nearest of them that have a rating there.

`lists` comes from `search.nearest`, and the rows of `ratings` have the same columns as it does. For item
neighbours the ratings are by user; for user neighbours they are by item.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from recmodels.models.base import Table
from recmodels.models.neighbours.overlap import overlap
from recmodels.ops.sparse import SparseRows
from recmodels.ops.tiles import tiles


class Votes(NamedTuple):
    total: Tensor  # sum w r
    weight: Tensor  # sum w

    def mean(self, damping: float) -> Tensor:
        """The weighted mean, with a vote of weight `damping` for 0. It is 0 where nobody votes."""
        return self.total / (self.weight + damping).clamp_(min=1e-12)


def votes_on_pairs(
    lists: SparseRows, list_rows: Tensor, ratings: SparseRows, rating_rows: Tensor, limit: int
) -> Votes:
    """For each n, the votes of `lists[list_rows[n]]` in `ratings[rating_rows[n]]`."""
    votes = Votes(*lists.values.new_zeros(2, len(list_rows)))
    if not len(list_rows):
        return votes
    needed, list_rows = list_rows.unique(return_inverse=True)
    neighbours, weights = _padded(lists[needed])
    rating_rows, order = rating_rows.sort(stable=True)
    distinct, rating_rows = rating_rows.unique_consecutive(return_inverse=True)
    width = ratings.n_columns + 1  # the padding points at a column that nobody rated
    for tile in tiles(len(distinct), 16 * width, ratings.device):
        rows = ratings[distinct[tile]]
        cells = rows.values.new_full((rows.n_rows * width,), torch.nan)
        cells[rows.entry_rows() * width + rows.columns] = rows.values
        first, last = torch.searchsorted(
            rating_rows, rating_rows.new_tensor([tile.start, tile.stop])
        ).tolist()
        starts, pairs = ((rating_rows[first:last] - tile.start) * width).int(), order[first:last]
        for part in tiles(len(pairs), 512 * neighbours.shape[1], ratings.device):
            chosen = list_rows[pairs[part]]
            places = neighbours.index_select(0, chosen).add_(starts[part, None])
            said = cells.index_select(0, places.flatten()).view_as(places)
            voting = torch.eq(said, said, out=torch.empty_like(said))
            weight = weights.index_select(0, chosen).mul_(voting)
            if limit < neighbours.shape[1]:
                weight.mul_(voting.cumsum_(1).le_(limit))
            votes.weight[pairs[part]] = weight.sum(1)
            votes.total[pairs[part]] = weight.mul_(said.nan_to_num_()).sum(1)
    return votes


def item_votes(lists: SparseRows, by_user: SparseRows, limit: int) -> Votes:
    """(users, items) votes, from every item's list and a tile of users' ratings."""
    items, weights, values, flags = overlap(lists, by_user)
    votes = Votes(weights @ values, weights @ flags)
    if (lists.degrees() > limit).any():
        places, users = ((weights.flags() @ flags) > limit).nonzero().unbind(1)
        _recount(votes, places, users, votes_on_pairs(lists, items[places], by_user, users, limit))
    return _spread(votes, items, lists.n_rows)


def user_votes(lists: SparseRows, by_item: SparseRows, limit: int) -> Votes:
    """(users, items) votes, from a tile of users' lists and every item's ratings."""
    items, ratings, weights, flags = overlap(by_item, lists)
    rated = ratings.flags()
    votes = Votes(ratings @ weights, rated @ weights)
    if (lists.degrees() > limit).any():
        places, users = ((rated @ flags) > limit).nonzero().unbind(1)
        _recount(votes, places, users, votes_on_pairs(lists, users, by_item, items[places], limit))
    return _spread(votes, items, by_item.n_rows)


def list_table(lists: SparseRows, side: str) -> Table:
    return {side: lists.entry_rows(), f"neighbour_{side}": lists.columns.long(), "weight": lists.values}


def _recount(votes: Votes, places: Tensor, users: Tensor, limited: Votes) -> None:
    """A product counts every voter, which is right in all but the few cells that have too many."""
    votes.total[places, users], votes.weight[places, users] = limited


def _spread(votes: Votes, items: Tensor, n_items: int) -> Votes:
    return Votes(*(part.new_zeros(n_items, part.shape[1]).index_copy_(0, items, part).T for part in votes))


def _padded(lists: SparseRows) -> tuple[Tensor, Tensor]:
    degrees = lists.degrees()
    filled = torch.arange(int(degrees.max()), device=lists.device) < degrees[:, None]
    neighbours = lists.columns.new_full(filled.shape, lists.n_columns).masked_scatter_(filled, lists.columns)
    return neighbours, lists.values.new_zeros(filled.shape).masked_scatter_(filled, lists.values)
