"""Finds the k highest scores in each row of a matrix, and their columns.

Large inputs on a CPU go to Numba kernels, which `compiled.over_rows` runs by name. A tile is a run of rows
that fits in the memory budget.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from recmodels.ops import compiled
from recmodels.ops.sparse import SparseRows, offsets_of
from recmodels.ops.tiles import tiles

NONE = -1  # This pads the columns of a row that has fewer than k candidates.

# The rest are empirical. Below any of these three sizes, one `topk` is quicker than grouping the columns.
_MIN_GROUP_SIZE = 5
_MIN_COLUMNS = 2000
_MIN_CELLS = 40_000
_MAX_KERNEL_K = 200  # The kernel of `top_products` sorts by insertion, which is slow for longer lists.
# These scale a count of scores, or of dot products, to the work that `compiled.is_worthwhile` weighs against
# the time to load Numba. A unit of work is nominally one multiplication.
_WORK_PER_SCORE = 4
_PRODUCTS_PER_UNIT_OF_WORK = 8
_BYTES_PER_SCORE = 16  # This estimates the working memory, for `tiles`.


def ban(scores: Tensor, banned: SparseRows) -> Tensor:
    """Set `scores` to -inf, in place, wherever `banned` has an entry. Both are (n_rows, n_columns)."""
    # A Python number would be copied from the host, which would then wait for the GPU.
    scores[banned.entry_rows(), banned.columns] = scores.new_full((), -torch.inf)
    return scores


def top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return each row's k highest scores, best first, and their columns. A score of -inf gets `NONE`.

    `scores` is (n_rows, n_columns), and both results are (n_rows, min(k, n_columns)).
    """
    best, columns = largest(scores, k)
    return best, columns.masked_fill(best.isneginf(), NONE)


def largest(scores: Tensor, k: int, in_order: bool = True) -> tuple[Tensor, Tensor]:
    """Return `scores.topk(min(k, n_columns), dim=1, sorted=in_order)`, but faster.

    A maximum is far cheaper than a selection, so the columns are put in groups. The k best scores must lie
    in the k groups with the highest maxima, and only those groups are searched.
    """
    n_rows, n_columns = scores.shape
    device = scores.device
    suits_kernel = not in_order and 0 < k < n_columns
    # `per_request` says that a served model repeats this work, which helps to repay loading Numba.
    if suits_kernel and compiled.is_worthwhile(_WORK_PER_SCORE * scores.numel(), scores, per_request=True):
        best = torch.empty(n_rows, k)
        columns = torch.empty(n_rows, k, dtype=torch.int64)
        # The kernel compares floats by their bits, so it takes them as int32.
        compiled.over_rows(
            "scores.largest", n_rows, scores.view(torch.int32), best.view(torch.int32), columns
        )
        return best, columns
    # This size makes the two selections equally large.
    group_size = math.isqrt(n_columns // max(1, k))
    if group_size < _MIN_GROUP_SIZE or n_columns < _MIN_COLUMNS or scores.numel() < _MIN_CELLS:
        return scores.topk(min(k, n_columns), dim=1, sorted=in_order)
    # Group g holds the columns g, g + n_groups, g + 2 n_groups, and so on.
    n_groups = n_columns // group_size
    n_grouped = group_size * n_groups
    maxima = scores[:, :n_grouped].unflatten(1, (group_size, n_groups)).amax(1)
    best_groups = maxima.topk(k, dim=1, sorted=False).indices
    member_offsets = n_groups * torch.arange(group_size, device=device)
    members = (best_groups[:, None] + member_offsets[:, None]).flatten(1)
    ungrouped = torch.arange(n_grouped, n_columns, device=device).expand(n_rows, -1)
    candidates = torch.cat([members, ungrouped], dim=1)
    best, positions = scores.gather(1, candidates).topk(k, dim=1, sorted=in_order)
    return best, candidates.gather(1, positions)


def kth_largest(values: Tensor, k: int) -> Tensor:
    """Return the k-th largest value of a long vector, as a scalar tensor."""
    if values.is_cpu:  # NumPy's selection is several times as quick as PyTorch's.
        return torch.as_tensor(np.partition(values.numpy(), -k)[-k])
    return values.sort().values[-k]


def top_products(
    left: Tensor, right: Tensor, biases: Tensor, banned: Sequence[SparseRows], k: int
) -> tuple[Tensor, Tensor]:
    """Return the `top_k` of `left @ right.T + biases`, without holding all of that matrix.

    Args:
        left: (n_rows, width)
        right: (n_columns, width)
        biases: (n_columns,)
        banned: (n_rows, n_columns) matrices of the cells to leave out. Columns must ascend within a row.
        k: The length of each list.

    Returns:
        The scores and their columns, both (n_rows, min(k, n_columns)).
    """
    n_rows, width = left.shape
    n_columns = len(right)
    k = min(k, n_columns)
    if k <= _MAX_KERNEL_K and compiled.is_worthwhile(
        n_rows * n_columns // _PRODUCTS_PER_UNIT_OF_WORK, left, right
    ):
        # The kernel scores a panel of `LANES` columns at a time, as many as one SIMD operation takes.
        n_padding = -n_columns % compiled.LANES
        panels = pad(right, (0, 0, 0, n_padding)).view(-1, compiled.LANES, width).mT
        biases = pad(biases, (0, n_padding), value=-torch.inf).view(-1, compiled.LANES)
        # It takes the banned matrices stacked into one. `cat` needs `empty` when there are none.
        empty = torch.zeros(0, dtype=torch.int32)
        ban_offsets = offsets_of(torch.cat([empty, *(matrix.degrees() for matrix in banned)]))
        ban_columns = torch.cat([empty, *(matrix.columns for matrix in banned)])
        best = torch.full((n_rows, k), -torch.inf)
        columns = torch.full((n_rows, k), NONE)
        compiled.over_rows(
            "scores.top_products", n_rows, left, panels, biases, ban_offsets, ban_columns, best, columns
        )
        return best, columns
    by_tile = []
    for tile in tiles(n_rows, _BYTES_PER_SCORE * n_columns, left.device):
        scores = torch.addmm(biases, left[tile], right.T)
        for matrix in banned:
            ban(scores, matrix[tile])
        by_tile.append(top_k(scores, k))
    best_by_tile, columns_by_tile = zip(*by_tile, strict=True)
    return torch.cat(best_by_tile), torch.cat(columns_by_tile)
