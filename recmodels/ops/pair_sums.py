"""Dot products of pairs of sparse rows, which stop after a number of shared columns."""

import torch
from torch import Tensor

from recmodels.ops import compiled
from recmodels.ops.sparse import SparseRows, offsets_of
from recmodels.ops.tiles import tiles


def pair_sums(
    lists: SparseRows, list_rows: Tensor, ratings: SparseRows, rating_rows: Tensor, limit: int
) -> Tensor:
    """(2, pairs): sum w r and sum w, over the first `limit` entries w of `lists[list_rows[n]]` in whose
    column `ratings[rating_rows[n]]` has an entry r.
    """
    sums = lists.values.new_zeros(2, len(list_rows))
    if not len(list_rows):
        return sums
    rating_rows, order = rating_rows.sort(stable=True)
    distinct, counts = rating_rows.unique_consecutive(return_counts=True)
    # A row for each distinct row of the ratings, with a column for each of its lists, and the pair's number.
    pairs = SparseRows(offsets_of(counts), list_rows[order].int(), order, lists.n_rows)
    work = pairs.n_entries * lists.n_entries / lists.n_rows
    if compiled.pays(work, lists.values, ratings.values, per_request=True):
        matrices = *pairs.parts(), *lists.parts(), *ratings.parts()
        compiled.over_rows(
            "scatter.pair_sums", pairs.offsets, *matrices, distinct, ratings.n_columns, limit, sums
        )
        return sums

    needed, list_rows = pairs.columns.unique(return_inverse=True)
    neighbours, weights = _padded(lists[needed])
    width = ratings.n_columns + 1  # the padding points at a column that nobody rated
    pairs = pairs.numbered()
    for tile in tiles(len(distinct), 16 * width, ratings.device):
        rows, own = ratings[distinct[tile]], pairs[tile]
        cells = rows.values.new_full((rows.n_rows * width,), torch.nan)
        cells[rows.entry_rows() * width + rows.columns] = rows.values
        starts = (own.entry_rows() * width).int()
        for part in tiles(own.n_entries, 512 * neighbours.shape[1], ratings.device):
            chosen, numbers = list_rows[own.values[part]], order[own.values[part]]
            places = neighbours.index_select(0, chosen).add_(starts[part, None])
            said = cells.index_select(0, places.flatten()).view_as(places)
            voting = torch.eq(said, said, out=torch.empty_like(said))
            weight = weights.index_select(0, chosen).mul_(voting)
            if limit < neighbours.shape[1]:
                weight.mul_(voting.cumsum_(1).le_(limit))
            sums[1, numbers] = weight.sum(1)
            sums[0, numbers] = weight.mul_(said.nan_to_num_()).sum(1)
    return sums


def _padded(lists: SparseRows) -> tuple[Tensor, Tensor]:
    degrees = lists.degrees()
    filled = torch.arange(int(degrees.max()), device=lists.device) < degrees[:, None]
    neighbours = lists.columns.new_full(filled.shape, lists.n_columns).masked_scatter_(filled, lists.columns)
    return neighbours, lists.values.new_zeros(filled.shape).masked_scatter_(filled, lists.values)
