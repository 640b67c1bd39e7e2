"""Fits vectors with which an inner-product index, such as FAISS, can retrieve the candidates for a list."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from recmodels.ops.tiles import tiles
from recmodels.ops.top_k import NONE

# These are empirical. benchmarks/lists_accuracy.py measures how much of a list an index finds with them.
LIST_LENGTH = 20  # A user's vector is fitted to a list of this length.
_RIDGE_PENALTY = 0.3
_LAST_TARGET = 0.5

_BYTES_PER_VALUE = 16  # This estimates the working memory for one value of a list's vectors or Gram matrix.


def retrieval_vectors(factors: Tensor, lists: Tensor) -> tuple[Tensor, Tensor]:
    """Return vectors for users and items, whose inner products roughly reproduce the users' lists.

    An item's vector q_i is its factors, scaled to length 1. The scores that ordered the lists need not be
    linear in those, so a user's vector p is fitted to their list by ridge regression. It minimizes
    sum_k (p . q_(item k) - t_k)^2 + 0.3 |p|^2, where the target t_k falls from 1 to 1/2 down the list.

    Args:
        factors: (n_items, rank) the items' factors.
        lists: (n_users, length) each user's best items, padded with `NONE`.

    Returns:
        The users' vectors (n_users, rank), and the items' vectors (n_items, rank).
    """
    item_vectors = normalize(factors, dim=1)
    rank = item_vectors.shape[1]
    n_users, length = lists.shape
    device = lists.device
    targets = torch.linspace(1, _LAST_TARGET, length, device=device)
    user_vectors = []
    for tile in tiles(n_users, _BYTES_PER_VALUE * length * (rank + length), device):
        listed = item_vectors[lists[tile]] * (lists[tile, :, None] != NONE)  # (tile, length, rank)
        # This is the dual form, which solves a (length, length) system whatever the rank is.
        gram = listed @ listed.mT + _RIDGE_PENALTY * torch.eye(length, device=device)
        coefficients = torch.linalg.solve_ex(gram, targets.expand(len(gram), -1)[..., None]).result
        user_vectors.append((coefficients.mT @ listed)[:, 0])
    return torch.cat(user_vectors), item_vectors
