"""Sets the factors from which a Tucker factorization of a user x item x period tensor starts.

A period is a span of time, and `cells` are the tensor's observed entries. A user's or an item's row is
(1, factors..., bias), and the core multiplies all of it but the bias. HOSVD is the higher-order SVD.
"""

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
    period_cores = periods @ core.flatten(0, 1).T  # (n_periods, user rank * item rank)
    unit_cores = normalize(period_cores.flatten(), dim=0).view_as(period_cores)
    period_cores = unit_cores * _INITIAL_STD * math.sqrt(n_periods)

    # The first period factor is 1 and carries the mean over time. The others are the principal axes of the
    # deviations from that mean.
    constant = period_cores.mean(0, keepdim=True)
    deviations = period_cores - constant
    axes = torch.linalg.eigh(deviations @ deviations.T).eigenvectors.flip(1)[:, : ranks[2] - 1]
    store(factors.periods, pad(axes, (1, 0), value=1))
    core = torch.cat([constant, axes.T @ deviations]).T.reshape(ranks)
    # The core's entries that multiply a user's or an item's leading 1 start at 0.
    store(factors.core, pad(core, (0, 0, 1, 0, 1, 0)))


def _damped_means(indices: Tensor, values: Tensor, n_rows: int) -> Tensor:
    # In float64 the order in which a GPU adds does not show, so all processes start alike.
    sums = values.new_zeros(n_rows, dtype=torch.float64).index_add_(0, indices, values.double())
    return sums.float() / (torch.bincount(indices, minlength=n_rows) + _BIAS_DAMPING)
