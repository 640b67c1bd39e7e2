"""The best columns of each row."""

import torch
from torch import Tensor

from recmodels.ops.sparse import SparseRows

NONE = -1  # fills the places of a row that has fewer than k candidates
_GROUP = 32  # columns


def ban(scores: Tensor, banned: SparseRows) -> Tensor:
    """Rule out, in place, the cells in which `banned` has an entry."""
    # A plain number would be copied from the host, which then waits.
    scores[banned.entry_rows(), banned.columns] = scores.new_full((), -torch.inf)
    return scores


def top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k highest scores of each row, and their columns. Banned cells come back as `NONE`."""
    n_rows, n_columns = scores.shape
    if n_columns < _GROUP**2 * k // 4:
        best, columns = scores.topk(min(k, n_columns), dim=1)
    else:
        # Maxima are far cheaper than a selection, and the best k lie in the k groups with the best maxima.
        stride, device = n_columns // _GROUP, scores.device
        maxima = scores[:, : _GROUP * stride].unflatten(1, (_GROUP, stride)).amax(1)
        groups = maxima.topk(k, dim=1, sorted=False).indices
        members = (groups[:, :, None] + stride * torch.arange(_GROUP, device=device)).flatten(1)
        left_over = torch.arange(_GROUP * stride, n_columns, device=device).expand(n_rows, -1)
        candidates = torch.cat([members, left_over], dim=1)
        best, places = scores.gather(1, candidates).topk(k, dim=1)
        columns = candidates.gather(1, places)
    return best, columns.masked_fill(best.isneginf(), NONE)
