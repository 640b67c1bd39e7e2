"""Measures how varied lists are, whether or not they are accurate.

Each function takes `lists` (n_lists, k), which holds items' indices and is padded with `NONE`, and `counts`
(n_items,), which holds each item's number of training interactions. Each returns a float64 scalar.
"""

import torch
from torch import Tensor

from recmodels.ops.sparse import SparseRows
from recmodels.ops.tiles import tiles
from recmodels.ops.top_k import NONE

_MAX_SAMPLED_LISTS = 200  # Each list costs a pass over the training matrix, so diversity uses a sample.
_BYTES_PER_USER_OR_ITEM = 8  # For each list, diversity holds about two floats per user and per item.


def coverage(lists: Tensor, counts: Tensor) -> Tensor:
    """Return the fraction of the items with a training interaction that are in some list."""
    n_listed = len(lists[lists != NONE].unique())
    return n_listed / counts.count_nonzero().double()


def novelty(lists: Tensor, counts: Tensor, n_users: int) -> Tensor:
    """Return the mean, over the listed items, of -log2(the fraction of users who have the item)."""
    listed_counts = counts[lists[lists != NONE]].double().clamp(min=1)
    return (n_users / listed_counts).log2().mean().nan_to_num()


def diversity(lists: Tensor, counts: Tensor, seen: SparseRows) -> Tensor:
    """Return 1 minus the mean cosine between two items of a list, over an evenly spaced sample of the lists.

    An item's vector is its binary column in `seen` (n_users, n_items). That depends on the data and not on a
    model, so the figures of different models can be compared.
    """
    lists = lists.masked_fill(counts[lists] == 0, NONE)  # An item with an empty column has no cosine.
    lists = lists[(lists != NONE).sum(1) > 1]
    stride = len(lists) // _MAX_SAMPLED_LISTS + 1
    lists = lists[::stride]
    binary_seen = seen.binarized()
    lengths = (lists != NONE).sum(1)

    # For n unit vectors, the cosines of all n (n - 1) ordered pairs add up to |their sum|^2 - n.
    squared_norms = []
    for tile in tiles(len(lists), _BYTES_PER_USER_OR_ITEM * sum(seen.shape), seen.device):
        inverse_norms = counts[lists[tile]].clamp(min=1).rsqrt() * (lists[tile] != NONE)
        item_weights = inverse_norms.new_zeros(len(inverse_norms), seen.n_columns)
        item_weights.scatter_add_(1, lists[tile].clamp(min=0), inverse_norms)
        squared_norms.append((binary_seen @ item_weights.T).square().sum(0))
    mean_cosines = (torch.cat(squared_norms) - lengths) / (lengths * (lengths - 1))
    return (1 - mean_cosines).double().mean().nan_to_num()
