"""Fits a Tucker factorization by stochastic gradient descent, in batches.

It follows Algorithm 1 of Wang and Xiao, "Dynamic group discovery based on density peaks clustering" (in
Chinese). The tensor is user x item x period, where a period is a span of time, and `cells` are its observed
entries. A user's or an item's row is (1, factors..., bias), and a period's row starts with a 1 too.
"""

import torch
from torch import Tensor

from recmodels.models.base import Metrics, Stage
from recmodels.models.tucker.factors import TensorCells, TuckerFactors
from recmodels.models.tucker.start import StartMethod, initialize
from recmodels.ops import random
from recmodels.ops.shards import own_shard, sum_over_processes
from recmodels.ops.tiles import tiles

# These constants are empirical.
DEFAULT_LEARNING_RATE = 0.025
DEFAULT_DECAY = 0.08
_N_BATCHES = 32  # More batches in an epoch are closer to the paper's one cell at a time, and slower.
_CORE_DECAY_FRACTION = 0.03  # A decay as strong as that of the rows would empty the core.
# A start from the higher-order SVD gives users and items with many cells so large a norm that a step would
# overshoot.
_MAX_START_NORM = 3.0
_MAX_SUMMED_STEPS = 10  # More cells' steps than this, added up in one row, would overshoot.

_BYTES_PER_PAIR = 24  # This estimates a cell's working memory per pair of an item factor and a period factor.


class TuckerSGD(Stage):
    """Gradient descent on the user, item and period factors U, I and C, and on the core S.

    With F the prediction and Y the value, the loss of one cell is

        ((F_uit - Y_uit)^2 + decay * (|U_u|^2 + |I_i|^2 + |C_t|^2 + 0.03 * |S|^2)) / 2

    The steps of a batch's cells are taken at once. The learning rate falls linearly to 0.
    `validates` says whether the model can be validated after each epoch. `start` says how the factors are
    initialized, and "warm" keeps the values that they already have.
    """

    remedy = "Lower model.learning_rate."  # This advice is shown if the loss stops being finite.

    def __init__(
        self,
        name: str,
        factors: TuckerFactors,
        cells: TensorCells,
        *,
        epochs: int,
        validates: bool,
        start: StartMethod,
        decay: float,
        learning_rate: float = DEFAULT_LEARNING_RATE,
    ) -> None:
        super().__init__(name, epochs, validates)
        self.factors = factors
        self.learning_rate = learning_rate
        self.weight_decay = decay
        initialize(factors, cells, start)
        if start != "warm":
            for table in factors.users.weight, factors.items.weight:
                table[:, 1:-1] = table[:, 1:-1].renorm(p=2, dim=0, maxnorm=_MAX_START_NORM)

        n_cells = len(cells.values)
        self.steps = min(_N_BATCHES, n_cells)
        shuffled = random.permutation(n_cells, cells.values.device).tensor_split(self.steps)
        # Each entry holds this process's shard of a batch, and the size of the whole batch.
        self.batches = [(cells[batch[own_shard(len(batch))]], len(batch)) for batch in shuffled]
        # A new user who is folded in later gets the L2 penalty of a user with the average number of cells.
        n_users = cells.shape[0]
        factors.user_penalty.fill_(decay * n_cells / n_users)

    def step(self, epoch: int, batch: int) -> Metrics:
        cells, batch_size = self.batches[batch]
        progress = (epoch + batch / self.steps) / self.epochs
        learning_rate = self.learning_rate * (1 - progress)
        gradients, counts, squared_error = _gradients(self.factors, cells)
        for part, gradient, count in zip(self.factors.parts(), gradients, counts, strict=True):
            gradient = sum_over_processes(gradient)
            count = sum_over_processes(count)
            if part is self.factors.core:
                gradient.addcmul_(count, part, value=self.weight_decay * _CORE_DECAY_FRACTION)
            else:
                gradient.addcmul_(count, part, value=self.weight_decay)
                gradient[:, 0] = 0  # The first column stays 1.
            part.addcdiv_(gradient, (count / _MAX_SUMMED_STEPS).clamp_(min=1), value=-learning_rate)
        return {"loss": sum_over_processes(squared_error) / batch_size}


def _gradients(factors: TuckerFactors, cells: TensorCells) -> tuple[list[Tensor], list[Tensor], Tensor]:
    """Differentiate half the squared error of `cells`.

    Returns:
        The gradients of U, I, C and S; for each of those, the number of cells that use each row; and the
        squared error.
    """
    users, items, periods, core = factors.parts()
    gradients = [torch.zeros_like(part) for part in factors.parts()]
    counts = [part.new_zeros(len(part), 1) for part in (users, items, periods)]
    squared_error = core.new_zeros(())
    for tile in tiles(len(cells.values), _BYTES_PER_PAIR * core[0].numel(), core.device):
        indices = (cells.users[tile], cells.items[tile], cells.periods[tile])
        user = users[indices[0]]
        item = items[indices[1]]
        period = periods[indices[2]]

        # The last column of a user's or an item's row is its bias, which the core does not multiply.
        # The shapes below are for n cells and a core of shape (a, b, c).
        item_by_period = (item[:, :-1, None] * period[:, None]).flatten(1)  # (n, b * c)
        user_times_core = (user[:, :-1] @ core.flatten(1)).unflatten(1, core.shape[1:])  # (n, b, c)
        core_times_others = item_by_period @ core.flatten(1).T  # (n, a)
        errors = (core_times_others * user[:, :-1]).sum(1, keepdim=True) + user[:, -1:] + item[:, -1:]
        errors -= cells.values[tile, None]

        ones = torch.ones_like(errors)  # The derivative with respect to a bias is 1.
        derivatives = (
            torch.cat([core_times_others, ones], 1),
            torch.cat([(user_times_core * period[:, None]).sum(2), ones], 1),
            (user_times_core * item[:, :-1, None]).sum(1),
        )
        for mode, (index, derivative) in enumerate(zip(indices, derivatives, strict=True)):
            gradients[mode].index_add_(0, index, errors * derivative)
            counts[mode].index_add_(0, index, ones)
        gradients[-1].flatten(1).addmm_((errors * user[:, :-1]).T, item_by_period)
        squared_error += errors.square().sum()
    counts.append(core.new_full((), len(cells.values)))  # Every cell uses the core.
    return gradients, counts, squared_error
