"""Products of a large sparse matrix with a few sparse rows, over only the cells where they meet."""

from typing import NamedTuple

import torch
from torch import Tensor

from recmodels.ops.sparse import SparseRows


class Overlap(NamedTuple):
    """`matrix @ tile.T` is `left @ values` in the `touched` rows, and 0 in the others."""

    touched: Tensor  # the rows of the matrix that share a column with the tile
    left: SparseRows  # those rows, cut down to the tile's columns
    values: Tensor  # (the tile's columns, the tile's rows), with gaps as 0
    flags: Tensor  # the same shape; 1 where there is an entry


def overlap(matrix: SparseRows, tile: SparseRows) -> Overlap:
    used = torch.zeros(matrix.n_columns, dtype=torch.bool, device=matrix.device)
    used[tile.columns] = True
    places = used.cumsum(0, dtype=torch.int32) - 1
    width = int(used.sum())

    kept = used.index_select(0, matrix.columns).nonzero()[:, 0]
    offsets = torch.searchsorted(kept, matrix.offsets.long(), out_int32=True)
    touched = offsets.diff().nonzero()[:, 0]
    columns = places.index_select(0, matrix.columns.index_select(0, kept))
    left = SparseRows(
        torch.cat([offsets[touched], offsets[-1:]]), columns, matrix.values.index_select(0, kept), width
    )

    values, flags = matrix.values.new_zeros(2, width, tile.n_rows)
    cells = places[tile.columns], tile.entry_rows()
    values[cells], flags[cells] = tile.values, 1
    return Overlap(touched, left, values, flags)
