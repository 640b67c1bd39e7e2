"""Sets the factors from which a Tucker factorization starts."""

import math
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from recmodels.models.tucker.factors import TensorCells, TuckerFactors, table_rows
from recmodels.ops import random
from recmodels.ops.hosvd import hosvd
from recmodels.ops.state import store

StartMethod = Literal["hosvd", "random", "warm"]

# Both constants are empirical.
_BIAS_DAMPING = 5  # A bias is shrunk as if it had this many more values of 0.
_INITIAL_STD = 0.7  # The core is scaled so that its part of the predictions has this standard deviation.


def initialize(factors: TuckerFactors, cells: TensorCells, method: StartMethod) -> None:
    """Start the biases at damped means, and the rest at the HOSVD of the residuals or at random.

    The method "warm" keeps what `factors` already holds.
    """
    if method == "warm":
        return
    n_users, n_items, n_periods = cells.shape
    ranks = factors.ranks_for(n_periods)
    item_biases = _damped_means(cells.items, cells.values, n_items)
    residuals = cells.values - item_biases[cells.items]
    user_biases = _damped_means(cells.users, residuals, n_users)
    residuals -= user_biases[cells.users]

    if method == "hosvd":
        indices = (cells.users, cells.items, cells.periods)
        core, (users, items, periods) = hosvd(indices, residuals, cells.shape, ranks)
    else:
        core = random.normal(*ranks, device=residuals.device)
        users, items, periods = (
            normalize(random.normal(n_rows, rank, device=core.device), dim=0)
            for n_rows, rank in zip(cells.shape, ranks, strict=True)
        )
    # The columns have unit norm, and this scaling gives their entries a mean square of 1.
    factors.users.weight.copy_(table_rows(users * math.sqrt(n_users), user_biases))
    factors.items.weight.copy_(table_rows(items * math.sqrt(n_items), item_biases))

    # The HOSVD took missing cells as zeros, so the core's scale says nothing and is set afresh.
    slices = periods @ core.flatten(0, 1).T
    slices = normalize(slices.flatten(), dim=0).view_as(slices) * _INITIAL_STD * math.sqrt(n_periods)

    # The first period factor is 1 and carries the mean over time. The others are the drift's principal axes.
    constant = slices.mean(0, keepdim=True)
    drift = slices - constant
    axes = torch.linalg.eigh(drift @ drift.T).eigenvectors.flip(1)[:, : ranks[2] - 1]
    store(factors.periods, pad(axes, (1, 0), value=1))
    core = torch.cat([constant, axes.T @ drift]).T.reshape(ranks)
    # The entries that meet the users' and the items' columns of ones start at 0.
    store(factors.core, pad(core, (0, 0, 1, 0, 1, 0)))


def _damped_means(indices: Tensor, values: Tensor, n_rows: int) -> Tensor:
    # In float64 the order in which a GPU adds does not show, so all processes start alike.
    sums = values.new_zeros(n_rows, dtype=torch.float64).index_add_(0, indices, values.double())
    return sums.float() / (torch.bincount(indices, minlength=n_rows) + _BIAS_DAMPING)
