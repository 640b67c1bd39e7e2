"""What lists are like, whether or not they are right. Each row of `lists` may end in `NONE`."""

import torch
from torch import Tensor

from recmodels.ops.sparse import SparseRows
from recmodels.ops.tiles import tiles
from recmodels.ops.top_k import NONE

_SAMPLED_LISTS = 200


def coverage(lists: Tensor, counts: Tensor) -> Tensor:
    """The share of the items with a training row that are in some list."""
    return len(lists[lists != NONE].unique()) / counts.count_nonzero().double()


def novelty(lists: Tensor, counts: Tensor, n_users: int) -> Tensor:
    """The mean of -log2(the share of users who have the item)."""
    return (n_users / counts[lists[lists != NONE]].double().clamp(min=1)).log2().mean().nan_to_num()


def diversity(lists: Tensor, counts: Tensor, seen: SparseRows) -> Tensor:
    """1 less the mean cosine between the audiences of two items of a list, for an even sample of the lists.

    Audiences belong to the data and not to a model, so models can be compared.
    """
    lists = lists.masked_fill(counts[lists] == 0, NONE)  # an item that was only viewed has no audience
    lists = lists[(lists != NONE).sum(1) > 1]
    lists, picks = lists[:: len(lists) // _SAMPLED_LISTS + 1], seen.flags()
    lengths, squares = (lists != NONE).sum(1), []
    for tile in tiles(len(lists), 8 * sum(seen.shape), seen.device):
        scaled = counts[lists[tile]].clamp(min=1).rsqrt() * (lists[tile] != NONE)
        chosen = scaled.new_zeros(len(scaled), seen.n_columns).scatter_add_(
            1, lists[tile].clamp(min=0), scaled
        )
        squares.append((picks @ chosen.T).square().sum(0))  # of the sum of the unit columns
    return (1 - (torch.cat(squares) - lengths) / (lengths * (lengths - 1))).double().mean().nan_to_num()
