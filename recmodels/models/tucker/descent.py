"""Stochastic gradient descent on U, I, C and S: Algorithm 1 of Wang and Xiao, a batch of cells at a time."""

import torch
from torch import Tensor

from recmodels.models.base import Metrics, Stage
from recmodels.models.tucker.factors import Cells, TuckerFactors
from recmodels.models.tucker.start import Start, start
from recmodels.ops import random
from recmodels.ops.shards import own_shard, sum_over_processes
from recmodels.ops.tiles import tiles

LEARNING_RATE, DECAY = 0.025, 0.08
_BATCHES, _LONGEST_START = 32, 3.0
_CORE_DECAY = 0.03  # beside that of the rows; an equal one empties the core
_MOST_CELLS = 10  # whose steps add up in one row; many steps from the same point would overshoot


class GradientDescent(Stage):
    """Each cell costs ((F_uit - Y_uit)^2 + decay (|U_u|^2 + |I_i|^2 + |C_t|^2 + 0.03 |S|^2)) / 2.

    The steps of a batch's cells are taken at once. The step size falls to 0.
    """

    remedy = "Lower model.learning_rate."

    def __init__(
        self,
        name: str,
        epochs: int,
        validates: bool,
        factors: TuckerFactors,
        cells: Cells,
        begin: Start = "hosvd",
        learning_rate: float = LEARNING_RATE,
        decay: float = DECAY,
    ) -> None:
        super().__init__(name, epochs, validates)
        self.factors, self.learning_rate, self.penalty = factors, learning_rate, decay
        start(factors, cells, begin)
        if begin != "warm":  # the HOSVD gives busy users and items rows so long that a step would overshoot
            for table in factors.users.weight, factors.items.weight:
                table[:, 1:-1] = table[:, 1:-1].renorm(2, 0, _LONGEST_START)
        count = len(cells.values)
        self.steps = min(_BATCHES, count)
        shuffled = random.permutation(count, cells.values.device).tensor_split(self.steps)
        self.batches = [(cells[chosen[own_shard(len(chosen))]], len(chosen)) for chosen in shuffled]
        factors.user_penalty.fill_(decay * count / cells.shape[0])

    def step(self, epoch: int, batch: int) -> Metrics:
        factors, (cells, n_cells) = self.factors, self.batches[batch]
        rate = self.learning_rate * (1 - (epoch + batch / self.steps) / self.epochs)
        gradients, counts, squares = cell_gradients(factors, cells)
        for part, gradient, count in zip(factors.parts(), gradients, counts, strict=True):
            gradient, count = sum_over_processes(gradient), sum_over_processes(count)
            is_core = part is factors.core
            gradient.addcmul_(count, part, value=self.penalty * (_CORE_DECAY if is_core else 1))
            if not is_core:
                gradient[:, 0] = 0  # the column of ones
            part.addcdiv_(gradient, (count / _MOST_CELLS).clamp_(min=1), value=-rate)
        return {"loss": sum_over_processes(squares) / n_cells}


def cell_gradients(factors: TuckerFactors, cells: Cells) -> tuple[list[Tensor], list[Tensor], Tensor]:
    """For each of `factors.parts()`, the gradient of half the squared error and the cells that touch a row.

    Also that squared error.
    """
    users, items, periods, core = factors.parts()
    gradients = [torch.zeros_like(part) for part in factors.parts()]
    counts = [part.new_zeros(len(part), 1) for part in (users, items, periods)]
    squares = core.new_zeros(())
    for tile in tiles(len(cells.values), 24 * core[0].numel(), core.device):
        places = [index[tile] for index in (cells.users, cells.items, cells.periods)]
        u, i, c = users[places[0]], items[places[1]], periods[places[2]]
        pairs = (i[:, :-1, None] * c[:, None]).flatten(1)
        through_user = (u[:, :-1] @ core.flatten(1)).unflatten(1, core.shape[1:])
        by_user = pairs @ core.flatten(1).T
        errors = (by_user * u[:, :-1]).sum(1, keepdim=True) + u[:, -1:] + i[:, -1:]
        errors -= cells.values[tile, None]
        ones = torch.ones_like(errors)  # the derivative by a bias
        derivatives = (
            torch.cat([by_user, ones], 1),
            torch.cat([(through_user * c[:, None]).sum(2), ones], 1),
            (through_user * i[:, :-1, None]).sum(1),
        )
        for mode, (place, derivative) in enumerate(zip(places, derivatives, strict=True)):
            gradients[mode].index_add_(0, place, errors * derivative)
            counts[mode].index_add_(0, place, ones)
        gradients[3].flatten(1).addmm_((errors * u[:, :-1]).T, pairs)
        squares += errors.square().sum()
    return gradients, [*counts, core.new_full((), len(cells.values))], squares
