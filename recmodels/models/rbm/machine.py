"""One restricted Boltzmann machine: its parameters, its hidden features and its gradients.

A case is one example: a user with a visible unit for each item, or the reverse. The state of a visible unit
has one channel if it is real-valued, and a channel for each rating level if it is a softmax. The baseline is
a simpler predictor, whose errors the machine learns. Flags mark the units that a case has rated or tagged.

An entry is one observed unit of one case. `cells` is the pattern of the entries in an (n_cases, n_units)
matrix M. Given M's values, its `times` multiplies by M, and its `transposed_times` by M^T.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from recmodels.models.earlier import Earlier
from recmodels.models.rbm.cases import CaseBatch
from recmodels.models.rbm.units import VisibleUnits
from recmodels.ops import random
from recmodels.ops.least_squares import ridge
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import VaryingDims, store, zeros

# Random first weights make the hidden units differ. Small ones keep the first predictions near the baseline.
_INITIAL_WEIGHT_STD = 0.02


@dataclass(frozen=True)
class BatchShard:
    """Where this process's shard lies within a batch.

    Every process draws the whole batch's random numbers and keeps those of its shard. So their generators
    stay in step, though their shards differ in size.
    """

    cases: slice
    n_batch_cases: int
    entries: slice
    n_batch_entries: int


class Machine(nn.Module):
    """A conditional RBM with visible units v, binary hidden units h and flags c, which models residuals.

    With a factor s that may scale down the weights of a case with many ratings, the residuals
    x = v - E[v | baseline] of the case's observed units, and the hidden features f = s * (h - centre):

        P(h_j = 1 | v, c) = sigmoid(b_j + s * sum_i x_i W_ij + sum_i c_i D_ij)
        input to v_i      = the baseline's input + a_i + sum_j W_ij f_j

    `centre` is 1/2 or 0, and s is a batch's `weight_scale`. A flag c_i is 0 if it is not set, and otherwise
    its case's `flags.scale`, which may likewise be smaller for a case with many flags.

    Attributes:
        weights: W, (n_channels, n_units, n_hidden).
        flag_weights: D, (n_flag_kinds, n_units, n_hidden). The kinds are rated, and then tagged.
        visible_bias: a, (n_channels, n_units).
        hidden_bias: b, (n_hidden,).
        features: The mean of f for each training case, (n_cases, n_hidden).
    """

    # Loading a saved state may resize these dimensions, which are the channels.
    varying_dims: ClassVar[VaryingDims] = {"weights": (0,), "visible_bias": (0,)}

    def __init__(self, n_cases: int, n_units: int, n_flag_kinds: int, n_hidden: int, centre: float) -> None:
        super().__init__()
        self.centre = centre
        # Only the data tells the number of rating levels, so W and a get their channels in `initialize`.
        self.weights = nn.Parameter(torch.zeros(1, n_units, n_hidden))
        self.flag_weights = nn.Parameter(torch.zeros(n_flag_kinds, n_units, n_hidden))
        self.visible_bias = nn.Parameter(torch.zeros(1, n_units))
        self.hidden_bias = nn.Parameter(torch.zeros(n_hidden))
        self.features = zeros(n_cases, n_hidden)

    def initialize(self, n_channels: int) -> None:
        """Resize W and the bias a to `n_channels`. W gets small random values, and the bias zeros."""
        template = self.weights[:1].expand(n_channels, -1, -1)
        store(self.weights, _INITIAL_WEIGHT_STD * random.normal_like(template))
        store(self.visible_bias, torch.zeros_like(self.weights[..., 0]))

    def copy_parameters(self, old: "Machine", old_indices: Tensor) -> None:
        """Start from `old`. The (n_units,) `old_indices` give each unit's index there, or -1 if it is new."""
        for name in "weights", "flag_weights", "visible_bias":
            old_by_unit = getattr(old, name).transpose(0, 1)
            new_by_unit = getattr(self, name).transpose(0, 1)
            Earlier.carry(old_indices, old_by_unit, new_by_unit)
        self.hidden_bias.copy_(old.hidden_bias)

    def infer_features(self, batch: CaseBatch, units: VisibleUnits) -> Tensor:
        """Return the mean of f given each case's ratings and flags, as (n_cases, n_hidden)."""
        bias = self._conditioned_bias(batch)
        hidden = self._hidden_probabilities(batch, bias, _residuals(batch.ratings, batch.baseline, units))
        return self._features(batch, hidden)

    def fit_new_units(
        self, ratings: SparseRows, baseline: Tensor, units: VisibleUnits, weight_decay: float
    ) -> Tensor:
        """Fit the weights of visible units that the machine was not trained with.

        This is one Newton step from 0 with the features held fixed. For real units it is a ridge regression.

        Args:
            ratings: (n_new_units, n_cases), each new unit's ratings in the training cases.
            baseline: (n_entries,), the baseline's prediction of each of those ratings.
            units: The kind of visible unit.
            weight_decay: The ridge penalty.

        Returns:
            (n_channels, n_new_units, n_hidden + 1): each unit's row of W, and then a 0 for its bias a.
        """
        penalty = torch.full_like(self.hidden_bias, weight_decay)
        residuals = _residuals(ratings.values, baseline, units)
        weights = [ridge(ratings.with_values(channel), self.features, penalty) for channel in residuals]
        # A Newton step divides by the curvature, which is about 1 / n_channels for a softmax's level.
        return pad(torch.stack(weights), (0, 1)) * units.n_channels

    def contrastive_divergence(
        self, batch: CaseBatch, units: VisibleUnits, n_gibbs_steps: int, shard: BatchShard
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Estimate the gradient of the negative log-likelihood by CD-T, where T is `n_gibbs_steps`.

        Returns:
            The gradient of each parameter by name, which is <.>_T - <.>_data summed over the shard's cases.
            Then a (2,) tensor for the metrics: the sum of the first reconstruction's squared errors, and
            the sum of the hidden units' probabilities given the data.
        """
        cells = batch.cells
        hidden_bias = self._conditioned_bias(batch)
        # The tensors of visible inputs and states are all (n_channels, n_entries).
        baseline_input = units.baseline_input(batch.baseline)
        baseline_means = units.mean(baseline_input)
        fixed_input = baseline_input + torch.stack(
            [channel.index_select(0, cells.units) for channel in self.visible_bias]
        )

        # The positive phase infers the hidden units from the data.
        data_residuals = units.encode(batch.ratings) - baseline_means
        data_hidden = self._hidden_probabilities(batch, hidden_bias, data_residuals)

        # The negative phase samples the hidden units and the observed visible units in turn.
        hidden = data_hidden
        for step in range(n_gibbs_steps):
            uniforms = random.uniform_like(self.hidden_bias.expand(shard.n_batch_cases, -1))
            sampled_features = self._features(batch, (uniforms[shard.cases] < hidden).to(hidden.dtype))
            means = units.mean(fixed_input + self._input_from_hidden(batch, sampled_features))
            if step == 0:
                squared_error = (units.decode(means) - batch.ratings).square().sum()
            noise = units.noise(shard.n_batch_entries, means)[shard.entries]
            residuals = units.sample(means, noise) - baseline_means
            hidden = self._hidden_probabilities(batch, hidden_bias, residuals)

        gradients = self._gradients(batch, data_residuals, data_hidden, residuals, hidden)
        return gradients, torch.stack([squared_error, data_hidden.sum()])

    def _gradients(
        self,
        batch: CaseBatch,
        data_residuals: Tensor,
        data_hidden: Tensor,
        model_residuals: Tensor,
        model_hidden: Tensor,
    ) -> dict[str, Tensor]:
        """Subtract each parameter's statistic under the data from that at the end of the Gibbs chain."""
        model_features = self._features(batch, model_hidden)
        data_features = self._features(batch, data_hidden)
        hidden_difference = model_hidden - data_hidden
        gradients = {name: torch.empty_like(parameter) for name, parameter in self.named_parameters()}
        for channel in range(len(self.weights)):
            # For each visible unit, `statistics` sums x f and x over the cases.
            model_products, model_sums = batch.cells.statistics(model_residuals[channel], model_features)
            data_products, data_sums = batch.cells.statistics(data_residuals[channel], data_features)
            torch.sub(model_products, data_products, out=gradients["weights"][channel])
            torch.sub(model_sums, data_sums, out=gradients["visible_bias"][channel])
        for kind, flags in enumerate(batch.flags):
            by_case = flags.scale * hidden_difference
            gradients["flag_weights"][kind] = flags.cells.transposed_times(flags.cells.ones, by_case)
        gradients["hidden_bias"] = hidden_difference.sum(dim=0)
        return gradients

    def _conditioned_bias(self, batch: CaseBatch) -> Tensor:
        """Return b + c D, as (n_cases, n_hidden). Without flags it is just b."""
        bias: Tensor = self.hidden_bias
        # A new user's history has no tagged flags, so the batch may have fewer kinds than the machine.
        for flags, weights in zip(batch.flags, self.flag_weights, strict=False):
            bias = torch.addcmul(bias, flags.scale, flags.cells.times(flags.cells.ones, weights))
        return bias

    def _hidden_probabilities(self, batch: CaseBatch, bias: Tensor, residuals: Tensor) -> Tensor:
        """Return P(h = 1 | v, c), as (n_cases, n_hidden), from (n_channels, n_entries) residuals."""
        logits = bias
        for channel, weights in zip(residuals, self.weights, strict=True):
            logits = torch.addcmul(logits, batch.weight_scale, batch.cells.times(channel, weights))
        return logits.sigmoid_()

    def _input_from_hidden(self, batch: CaseBatch, features: Tensor) -> Tensor:
        """Return W f at each observed unit, as (n_channels, n_entries)."""
        return torch.stack([batch.cells.dots(features, weights) for weights in self.weights])

    def _features(self, batch: CaseBatch, hidden: Tensor) -> Tensor:
        return (hidden - self.centre).mul_(batch.weight_scale)


def _residuals(ratings: Tensor, baseline: Tensor, units: VisibleUnits) -> Tensor:
    """Return x, as (n_channels, n_entries): how each observed state differs from the baseline's mean."""
    return units.encode(ratings) - units.mean(units.baseline_input(baseline))
