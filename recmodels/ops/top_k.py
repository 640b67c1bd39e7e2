"""The best columns of each row."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from recmodels.ops import compiled
from recmodels.ops.sparse import SparseRows, offsets_of
from recmodels.ops.tiles import tiles

NONE = -1  # fills the places of a row that has fewer than k candidates
# Below any of these sizes, one selection is quicker than two.
_MIN_GROUP = 5
_MIN_COLUMNS = 2000
_MIN_CELLS = 40_000
_LONGEST_KEPT = 200  # of the lists that are kept in order while the products go by


def ban(scores: Tensor, banned: SparseRows) -> Tensor:
    """Rule out, in place, the cells in which `banned` has an entry."""
    # A plain number would be copied from the host, which then waits.
    scores[banned.entry_rows(), banned.columns] = scores.new_full((), -torch.inf)
    return scores


def top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k highest scores of each row, and their columns. Banned cells come back as `NONE`."""
    best, columns = largest(scores, k)
    return best, columns.masked_fill(best.isneginf(), NONE)


def largest(scores: Tensor, k: int, in_order: bool = True) -> tuple[Tensor, Tensor]:
    """`topk` along the rows, of at most k. They are sorted only if they must be `in_order`.

    Maxima are far cheaper than a selection, so columns are grouped: the best k lie in the k groups with the
    best maxima.
    """
    n_rows, n_columns = scores.shape
    device = scores.device
    if not in_order and 0 < k < n_columns and compiled.pays(4 * scores.numel(), scores, per_request=True):
        best, columns = torch.empty(n_rows, k), torch.empty(n_rows, k, dtype=torch.int64)
        compiled.over_rows(
            "scores.largest", n_rows, scores.view(torch.int32), best.view(torch.int32), columns
        )
        return best, columns
    group = math.isqrt(n_columns // max(1, k))
    if group < _MIN_GROUP or n_columns < _MIN_COLUMNS or scores.numel() < _MIN_CELLS:
        return scores.topk(min(k, n_columns), dim=1, sorted=in_order)
    stride = n_columns // group
    maxima = scores[:, : group * stride].unflatten(1, (group, stride)).amax(1)
    groups = maxima.topk(k, dim=1, sorted=False).indices
    members = (groups[:, None] + stride * torch.arange(group, device=device)[:, None]).flatten(1)
    left_over = torch.arange(group * stride, n_columns, device=device).expand(n_rows, -1)
    candidates = torch.cat([members, left_over], dim=1)
    best, positions = scores.gather(1, candidates).topk(k, dim=1, sorted=in_order)
    return best, candidates.gather(1, positions)


def kth_largest(values: Tensor, k: int) -> Tensor:
    """Of a long vector, as a scalar. On a CPU, NumPy's selection is several times as quick as PyTorch's."""
    if values.is_cpu:
        return torch.as_tensor(np.partition(values.numpy(), -k)[-k])
    return values.sort().values[-k]


def top_products(
    left: Tensor, right: Tensor, base: Tensor, banned: Sequence[SparseRows], k: int
) -> tuple[Tensor, Tensor]:
    """`top_k` of `left @ right.T + base`, less the `banned` cells, whose columns must ascend within a row."""
    (n_rows, width), k = left.shape, min(k, len(right))
    if k <= _LONGEST_KEPT and compiled.pays(n_rows * len(right) // 8, left, right):
        spare = -len(right) % compiled.LANES
        panels = pad(right, (0, 0, 0, spare)).view(-1, compiled.LANES, width).mT
        base = pad(base, (0, spare), value=-torch.inf).view(-1, compiled.LANES)
        nothing = torch.zeros(0, dtype=torch.int32)
        offsets = offsets_of(torch.cat([nothing, *(matrix.degrees() for matrix in banned)]))
        columns = torch.cat([nothing, *(matrix.columns for matrix in banned)])
        best, found = torch.full((n_rows, k), -torch.inf), torch.full((n_rows, k), NONE)
        compiled.over_rows("scores.best_products", n_rows, left, panels, base, offsets, columns, best, found)
        return best, found
    parts = []
    for tile in tiles(n_rows, 16 * len(right), left.device):
        scores = torch.addmm(base, left[tile], right.T)
        for matrix in banned:
            ban(scores, matrix[tile])
        parts.append(top_k(scores, k))
    best, found = map(torch.cat, zip(*parts, strict=True))
    return best, found
