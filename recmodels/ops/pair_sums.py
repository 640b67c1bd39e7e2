"""Dot products of pairs of sparse rows, which stop after a given number of common columns.

The neighbourhood models use them to sum the ratings of the K nearest neighbours that have a rating.
"""

import torch
from torch import Tensor

from recmodels.ops import compiled
from recmodels.ops.sparse import SparseRows, offsets_of
from recmodels.ops.tiles import tiles

# These are generous estimates of working memory. They set how many rows or pairs are handled at once.
_BYTES_PER_CELL = 16
_BYTES_PER_NEIGHBOUR = 512


def pair_sums(
    lists: SparseRows, list_rows: Tensor, ratings: SparseRows, rating_rows: Tensor, limit: int
) -> Tensor:
    """For each pair of a neighbour list and a row of ratings, return sum w r and sum w.

    The sums run over the first `limit` entries w of the list in whose column the row has a rating r.

    Args:
        lists: (n_lists, n_columns) weights, with each row's entries in the order in which they count.
        list_rows: (n_pairs,), each pair's row of `lists`.
        ratings: (n_rows, n_columns) ratings.
        rating_rows: (n_pairs,), each pair's row of `ratings`.
        limit: The maximum number of terms in a sum.

    Returns:
        A (2, n_pairs) tensor that holds sum w r and then sum w.
    """
    sums = lists.values.new_zeros(2, len(list_rows))
    if not len(list_rows):
        return sums
    # Group the pairs by their row of ratings, so that each such row is made dense only once.
    rating_rows, order = rating_rows.sort(stable=True)
    distinct_rows, counts = rating_rows.unique_consecutive(return_counts=True)
    # An entry of `pairs` is a pair: its column is the pair's list, and its value is the pair's index.
    pairs = SparseRows(offsets_of(counts), list_rows[order].int(), order, lists.n_rows)
    work = pairs.n_entries * lists.n_entries / lists.n_rows
    # A Numba kernel is used if the work repays loading it. In a server, the work recurs with each request.
    if compiled.is_worthwhile(work, lists.values, ratings.values, per_request=True):
        csr_tensors = *pairs.parts(), *lists.parts(), *ratings.parts()
        # The kernel is named as "module.function". Threads share out the rows of `pairs` by their offsets.
        compiled.over_rows(
            "scatter.pair_sums", pairs.offsets, *csr_tensors, distinct_rows, ratings.n_columns, limit, sums
        )
    else:
        _plain_pair_sums(pairs, lists, ratings, distinct_rows, limit, sums)
    return sums


def _plain_pair_sums(
    pairs: SparseRows, lists: SparseRows, ratings: SparseRows, rating_rows: Tensor, limit: int, sums: Tensor
) -> None:
    """Fill `sums` with PyTorch's own operations. Row k of `pairs` has the pairs of `rating_rows[k]`."""
    needed_lists, list_of_entry = pairs.columns.unique(return_inverse=True)
    neighbours, weights = _padded(lists[needed_lists])
    list_length = neighbours.shape[1]
    width = ratings.n_columns + 1  # The padding points at an extra column, which has no ratings.
    numbered = pairs.numbered()  # Each value is the entry's position in `pairs`.
    for tile in tiles(len(rating_rows), _BYTES_PER_CELL * width, ratings.device):
        rows = ratings[rating_rows[tile]]
        tile_pairs = numbered[tile]
        # These are the tile's ratings, dense and flattened, with NaN where there is none.
        cells = rows.values.new_full((rows.n_rows * width,), torch.nan)
        cells[rows.entry_rows() * width + rows.columns] = rows.values
        row_starts = (tile_pairs.entry_rows() * width).int()

        for part in tiles(tile_pairs.n_entries, _BYTES_PER_NEIGHBOUR * list_length, ratings.device):
            entries = tile_pairs.values[part]
            part_lists = list_of_entry[entries]
            pair_indices = pairs.values[entries]
            cell_indices = neighbours.index_select(0, part_lists).add_(row_starts[part, None])
            neighbour_ratings = cells.index_select(0, cell_indices.flatten()).view_as(cell_indices)
            # NaN is unequal to itself, so this writes 1.0 where there is a rating and 0.0 elsewhere.
            has_rating = torch.empty_like(neighbour_ratings)
            torch.eq(neighbour_ratings, neighbour_ratings, out=has_rating)
            part_weights = weights.index_select(0, part_lists).mul_(has_rating)
            if limit < list_length:
                is_within_limit = has_rating.cumsum_(1).le_(limit)
                part_weights.mul_(is_within_limit)
            sums[1, pair_indices] = part_weights.sum(1)
            sums[0, pair_indices] = part_weights.mul_(neighbour_ratings.nan_to_num_()).sum(1)


def _padded(lists: SparseRows) -> tuple[Tensor, Tensor]:
    """Return the columns and the weights, both (n_lists, longest), padded with `n_columns` and with 0."""
    degrees = lists.degrees()
    is_entry = torch.arange(int(degrees.max()), device=lists.device) < degrees[:, None]
    columns = lists.columns.new_full(is_entry.shape, lists.n_columns).masked_scatter_(is_entry, lists.columns)
    weights = lists.values.new_zeros(is_entry.shape).masked_scatter_(is_entry, lists.values)
    return columns, weights
