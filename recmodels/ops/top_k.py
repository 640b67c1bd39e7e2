"""The best columns of each row."""

import torch
from torch import Tensor

from recmodels.ops.sparse import SparseRows

NONE = -1  # fills the places of a row that has fewer than k candidates


def ban(scores: Tensor, banned: SparseRows) -> Tensor:
    """Rule out, in place, the cells in which `banned` has an entry."""
    scores[banned.entry_rows(), banned.columns] = -torch.inf
    return scores


def top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k highest scores of each row, and their columns. Banned cells come back as `NONE`."""
    best, columns = scores.topk(min(k, scores.shape[1]), dim=1)
    return best, columns.masked_fill(best.isneginf(), NONE)
