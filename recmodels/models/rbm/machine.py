"""One restricted Boltzmann machine, and its contrastive divergence."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from recmodels.models.earlier import Earlier
from recmodels.models.rbm.cases import Cases
from recmodels.models.rbm.units import Units
from recmodels.ops import random
from recmodels.ops.least_squares import ridge
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import VaryingDims, store, zeros

_START_SIZE = 0.02


@dataclass(frozen=True)
class Share:
    """The part of a batch that this process works on.

    Every process draws the whole batch's random numbers and keeps its part of them. So their generators stay
    in step, though their shares differ in size.
    """

    cases: slice
    n_cases: int
    entries: slice
    n_entries: int


class Machine(nn.Module):
    """With x = v - E[v | baseline], f = coupling * (h - centre) and flags c, over a case's observed units:

    P(h_j = 1 | v, c) = sigmoid(b_j + coupling * sum_i x_i W_ij + sum_i c_i D_ij)
    input to v_i      = resting input + a_i + sum_j W_ij f_j
    """

    varying_dims: ClassVar[VaryingDims] = {"weights": (0,), "visible_bias": (0,)}

    def __init__(self, n_cases: int, n_units: int, n_flags: int, hidden: int, centre: float) -> None:
        super().__init__()
        self.centre = centre
        # W and a have a channel for each rating level of a softmax unit, which `restart` gives them.
        self.weights = nn.Parameter(torch.zeros(1, n_units, hidden))
        self.flag_weights = nn.Parameter(torch.zeros(n_flags, n_units, hidden))  # D
        self.visible_bias = nn.Parameter(torch.zeros(1, n_units))
        self.hidden_bias = nn.Parameter(torch.zeros(hidden))
        self.features = zeros(n_cases, hidden)  # the mean of f for each training case

    def restart(self, channels: int) -> None:
        store(self.weights, _START_SIZE * random.normal_like(self.weights[:1].expand(channels, -1, -1)))
        store(self.visible_bias, torch.zeros_like(self.weights[..., 0]))

    def carry(self, old: "Machine", units: Tensor) -> None:
        """Take over the weights of `old`, whose row for each unit is given."""
        for name in "weights", "flag_weights", "visible_bias":
            Earlier.carry(units, getattr(old, name).transpose(0, 1), getattr(self, name).transpose(0, 1))
        self.hidden_bias.copy_(old.hidden_bias)

    def infer(self, cases: Cases, units: Units) -> Tensor:
        """The mean of f for each case."""
        hidden = self._hidden_means(
            cases, self._conditioned_bias(cases), _surprise(cases.ratings, cases.baseline, units)
        )
        return self._features(cases, hidden)

    def fit_units(self, ratings: SparseRows, baseline: Tensor, units: Units, weight_decay: float) -> Tensor:
        """[W, a] for new units, from rows of their ratings in the training cases.

        One Newton step from 0 with the features held fixed: for real units, a ridge regression.
        """
        penalty = torch.full_like(self.hidden_bias, weight_decay)
        surprises = _surprise(ratings.values, baseline, units)
        channels = [ridge(ratings.with_values(states), self.features, penalty) for states in surprises]
        # A level's curvature is about 1 / channels.
        return pad(torch.stack(channels), (0, 1)) * units.channels

    def contrastive_divergence(
        self, cases: Cases, units: Units, steps: int, share: Share
    ) -> tuple[dict[str, Tensor], Tensor]:
        """CD-`steps`: <.>_T - <.>_data for each parameter, which is the gradient of a loss to lower.

        Also the sums of the first reconstruction's squared errors and of the hidden units' activity.
        """
        cells, bias = cases.cells, self._conditioned_bias(cases)
        resting_input = units.resting_input(cases.baseline)
        resting = units.mean(resting_input)
        fixed_input = resting_input + torch.stack(
            [channel.index_select(0, cells.units) for channel in self.visible_bias]
        )

        data = units.encode(cases.ratings) - resting
        hidden = data_hidden = self._hidden_means(cases, bias, data)
        for step in range(steps):
            chance = random.uniform_like(self.hidden_bias.expand(share.n_cases, -1))
            drawn = self._features(cases, (chance[share.cases] < hidden).to(hidden.dtype))
            means = units.mean(fixed_input + torch.stack([cells.dots(drawn, w) for w in self.weights]))
            if step == 0:
                error = (units.decode(means) - cases.ratings).square().sum()
            noise = units.noise(share.n_entries, means)[share.entries]
            states = units.sample(means, noise) - resting
            hidden = self._hidden_means(cases, bias, states)

        features, data_features = self._features(cases, hidden), self._features(cases, data_hidden)
        change = hidden - data_hidden
        gradients = {name: torch.empty_like(parameter) for name, parameter in self.named_parameters()}
        for channel, (after, before) in enumerate(zip(states, data, strict=True)):
            phases = zip(
                cells.statistics(after, features), cells.statistics(before, data_features), strict=True
            )
            for name, (negative, positive) in zip(("weights", "visible_bias"), phases, strict=True):
                torch.sub(negative, positive, out=gradients[name][channel])
        for kind, flags in enumerate(cases.flags):
            gradients["flag_weights"][kind] = flags.cells.transposed_times(
                flags.cells.ones, flags.scale * change
            )
        gradients["hidden_bias"] = change.sum(dim=0)
        return gradients, torch.stack([error, data_hidden.sum()])

    def _conditioned_bias(self, cases: Cases) -> Tensor:
        bias: Tensor = self.hidden_bias
        for flags, weights in zip(cases.flags, self.flag_weights, strict=False):  # a history has no tags
            bias = torch.addcmul(bias, flags.scale, flags.cells.times(flags.cells.ones, weights))
        return bias

    def _hidden_means(self, cases: Cases, bias: Tensor, states: Tensor) -> Tensor:
        for channel, weights in zip(states, self.weights, strict=True):
            bias = torch.addcmul(bias, cases.coupling, cases.cells.times(channel, weights))
        return bias.sigmoid_()

    def _features(self, cases: Cases, hidden: Tensor) -> Tensor:
        return (hidden - self.centre).mul_(cases.coupling)


def _surprise(ratings: Tensor, baseline: Tensor, units: Units) -> Tensor:
    """x: how each observed state differs from what the baseline expects."""
    return units.encode(ratings) - units.mean(units.resting_input(baseline))
