"""Trains a model's restricted Boltzmann machines (RBMs) by contrastive divergence.

There is a machine for each orientation. A case is one training example: for the "user" machine, a user with a
visible unit for each item, and for the "item" machine, the reverse. A machine learns the residuals from a
baseline prediction, and is conditioned on flags that mark what a case has rated or tagged. Its `features`
hold the hidden activations of each training case, as (n_cases, n_hidden).
"""

import math
from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor

from recmodels.models.base import Metrics, Stage
from recmodels.models.rbm.cases import CaseBatch, CaseMatrices
from recmodels.models.rbm.cells import training_cells
from recmodels.models.rbm.machine import BatchShard, Machine
from recmodels.models.rbm.settings import Orientation, RBMSettings
from recmodels.models.rbm.units import VisibleUnits
from recmodels.ops import random
from recmodels.ops.shards import join_shards, shard_by_entries, sum_over_processes
from recmodels.ops.sparse import offsets_of

# Each parameter's weight decay, as a multiple of the setting `weight_decay`. They were chosen empirically.
# The visible biases are held near 0, because the baseline already does their job.
_RELATIVE_DECAY = {"weights": 1.0, "flag_weights": 1 / 15, "visible_bias": 10.0, "hidden_bias": 1 / 30}
# Trained weights have a root mean square of about 0.1. Sigmoids keep diverging weights from overflowing,
# so only their size shows that training has failed.
_MAX_WEIGHT_RMS = 3.0
# A warm start takes small steps, since full ones would undo the trained weights. Half the epochs then do.
_WARM_LEARNING_RATE_FRACTION = 0.15
_WARM_EPOCH_FRACTION = 0.5
_SGD_MOMENTUM = 0.9


class ContrastiveDivergence(Stage):
    """Each step sets the gradients of every machine from one batch of its cases, which are users or items."""

    remedy = "Lower model.learning_rate."  # the advice that is shown if training diverges

    def __init__(
        self,
        machines: Mapping[Orientation, Machine],
        units: VisibleUnits,
        user_cases: CaseMatrices,
        settings: RBMSettings,
        is_warm: bool = False,
    ) -> None:
        epochs = settings.epochs
        learning_rate = settings.learning_rate
        if is_warm:
            epochs = math.ceil(epochs * _WARM_EPOCH_FRACTION)
            learning_rate *= _WARM_LEARNING_RATE_FRACTION
        # "cd" is the prefix of its metrics. The model can be validated after each epoch.
        super().__init__("cd", epochs, validates=True)
        self.machines = machines
        self.units = units
        self.settings = settings
        self.learning_rate = learning_rate
        min_cases = min(len(machine.features) for machine in machines.values())
        self.steps = min(settings.batches, min_cases)  # the number of batches in an epoch
        self.shards = {}  # this process's shard of each batch
        self.shuffled_positions = {}  # (n_cases,): where each case is once the batches are joined
        for orientation, machine in machines.items():
            # The cases are shuffled only once, so that each batch's transpose is built only once.
            order = random.permutation(len(machine.features), machine.features.device)
            matrices = user_cases if orientation == "user" else user_cases.transposed()
            self.shards[orientation] = [_shard(matrices, cases) for cases in order.tensor_split(self.steps)]
            self.shuffled_positions[orientation] = order.argsort()

    @cached_property
    def batches(self) -> dict[Orientation, list[tuple[CaseBatch, BatchShard]]]:
        """The `shards`, converted to the sparse or dense layout that multiplies faster on their device.

        `training_cells` picks that layout, and `normalize` scales down the inputs of cases with many ratings
        or flags. The batches are built at the first step, when the device is final, and replace the `shards`.
        """
        return {
            orientation: [
                (CaseBatch(matrices, self.settings.normalize, training_cells), shard)
                for matrices, shard in self.shards.pop(orientation)
            ]
            for orientation in self.machines
        }

    def optimizer(self) -> torch.optim.Optimizer:
        is_adam = self.settings.solver == "adam"
        # A gradient is a sum over one batch, so it gets that batch's fraction of the weight decay.
        # Likewise, a softmax unit has a channel for each rating level, which sees a fraction of the ratings.
        weight_decay = self.settings.weight_decay / self.units.n_channels / self.steps
        groups = []
        for machine in self.machines.values():
            learning_rate = self.learning_rate
            if not is_adam:  # SGD follows the gradient's scale, so its step is divided by the batch size
                learning_rate *= self.steps / len(machine.features)
            for name, parameter in machine.named_parameters():
                decay = weight_decay * _RELATIVE_DECAY[name]
                groups.append({"params": [parameter], "lr": learning_rate, "weight_decay": decay})
        if is_adam:
            return torch.optim.Adam(groups, fused=True)
        return torch.optim.SGD(groups, momentum=_SGD_MOMENTUM)

    def decay(self, progress: float) -> float:
        """Return the learning rate's factor, which falls linearly to 0."""
        return 1 - progress

    def step(self, epoch: int, batch: int) -> Metrics:
        settings = self.settings
        metrics = {}
        for orientation, machine in self.machines.items():
            cases, shard = self.batches[orientation][batch]
            gradients, sums = machine.contrastive_divergence(cases, self.units, settings.gibbs_steps, shard)
            for name, parameter in machine.named_parameters():
                parameter.grad = sum_over_processes(gradients[name])
            squared_error, activity = sum_over_processes(sums)
            weight_rms = torch.linalg.vector_norm(machine.weights) / machine.weights.numel() ** 0.5
            metrics[f"{orientation}_reconstruction_error"] = (squared_error / shard.n_batch_entries).sqrt()
            metrics[f"{orientation}_hidden_activity"] = activity / (shard.n_batch_cases * settings.hidden)
            # An infinite metric makes the loop stop the run and show the remedy.
            metrics[f"{orientation}_weight_size"] = weight_rms.where(weight_rms < _MAX_WEIGHT_RMS, torch.inf)
        return metrics

    def publish(self) -> None:
        """Store the hidden features of every training case, from which the model predicts."""
        for orientation, machine in self.machines.items():
            by_batch = [
                join_shards(machine.infer_features(cases, self.units), shard.cases, shard.n_batch_cases)
                for cases, shard in self.batches[orientation]
            ]
            machine.features.copy_(torch.cat(by_batch)[self.shuffled_positions[orientation]])


def _shard(matrices: CaseMatrices, cases: Tensor) -> tuple[CaseMatrices, BatchShard]:
    """Return this process's shard of the batch that holds these `cases`, and where in the batch it lies."""
    offsets = offsets_of(matrices.ratings.degrees()[cases])
    shard = shard_by_entries(offsets)
    first_entry, stop_entry, n_entries = offsets[[shard.start, shard.stop, -1]].tolist()
    return matrices[cases[shard]], BatchShard(shard, len(cases), slice(first_entry, stop_entry), n_entries)
