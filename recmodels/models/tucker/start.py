"""Where a Tucker factorization starts."""

import math
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from recmodels.models.tucker.factors import Cells, TuckerFactors, bordered
from recmodels.ops import random
from recmodels.ops.hosvd import hosvd
from recmodels.ops.state import store

Start = Literal["hosvd", "random", "warm"]  # the last keeps what the factors hold

_DAMPING = 5
_INTERACTION = 0.7  # the standard deviation that the core starts out giving F


def start(factors: TuckerFactors, cells: Cells, begin: Start) -> None:
    """Damped means for the biases, and for the rest the HOSVD of what they leave, or random numbers."""
    if begin == "warm":
        return
    ranks = factors.ranks_over(cells.shape[2])
    item_bias = _damped_means(cells.items, cells.values, cells.shape[1])
    residuals = cells.values - item_bias[cells.items]
    user_bias = _damped_means(cells.users, residuals, cells.shape[0])
    residuals -= user_bias[cells.users]
    if begin == "hosvd":
        core, (users, items, periods) = hosvd(
            (cells.users, cells.items, cells.periods), residuals, cells.shape, ranks
        )
    else:
        core = random.normal(*ranks, device=residuals.device)
        users, items, periods = (
            normalize(random.normal(*size, device=core.device), dim=0)
            for size in zip(cells.shape, ranks, strict=True)
        )
    factors.users.weight.copy_(bordered(users * math.sqrt(len(users)), user_bias))
    factors.items.weight.copy_(bordered(items * math.sqrt(len(items)), item_bias))

    # Gaps counted as zeros, so the core's scale says nothing. Reset it, and split off the mean over time.
    slices = periods @ core.flatten(0, 1).T
    slices = normalize(slices.flatten(), dim=0).view_as(slices) * _INTERACTION * math.sqrt(len(slices))
    constant = slices.mean(0, keepdim=True)
    courses = torch.linalg.eigh((slices - constant) @ (slices - constant).T).eigenvectors.flip(1)[
        :, : ranks[2] - 1
    ]
    store(factors.periods, pad(courses, (1, 0), value=1))
    core = torch.cat([constant, courses.T @ (slices - constant)]).T.reshape(ranks)
    store(factors.core, pad(core, (0, 0, 1, 0, 1, 0)))


def _damped_means(owners: Tensor, values: Tensor, count: int) -> Tensor:
    # In float64, so that the order in which a GPU adds does not show, and all processes start alike.
    sums = values.new_zeros(count, dtype=torch.float64).index_add_(0, owners, values.double())
    return sums.float() / (torch.bincount(owners, minlength=count) + _DAMPING)
