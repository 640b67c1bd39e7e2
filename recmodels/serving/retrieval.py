"""Vectors for an inner-product index that retrieves the candidates of a list."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from recmodels.ops.tiles import tiles
from recmodels.ops.top_k import NONE

LIST_LENGTH = 20  # of the lists that users' vectors are best fitted to
_PENALTY = 0.3


def retrieval_vectors(factors: Tensor, lists: Tensor) -> tuple[Tensor, Tensor]:
    """A vector for each of `lists` (n_users, length), which may end in `NONE`, and one for each item.

    An item's vector q_i is its factors at length 1. A score is not linear in those, so a user's vector is
    fitted to their list: p minimizes sum_k (p . q_(item k) - t_k)^2 + 0.3 |p|^2, as t falls from 1 to 1/2.
    """
    items, length, device = normalize(factors, dim=1), lists.shape[1], lists.device
    wanted = torch.linspace(1, 0.5, length, device=device)
    users = []
    for tile in tiles(len(lists), 16 * length * (items.shape[1] + length), device):
        listed = items[lists[tile]] * (lists[tile, :, None] != NONE)
        gram = listed @ listed.mT + _PENALTY * torch.eye(length, device=device)
        coefficients = torch.linalg.solve_ex(gram, wanted.expand(len(gram), -1)[..., None]).result
        users.append((coefficients.mT @ listed)[:, 0])
    return torch.cat(users), items
