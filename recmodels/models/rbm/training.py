"""The stage that trains the machines of an RBM model."""

import math
from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor

from recmodels.models.base import Metrics, Stage
from recmodels.models.rbm.cases import Cases, Evidence
from recmodels.models.rbm.cells import training_cells
from recmodels.models.rbm.machine import Machine, Share
from recmodels.models.rbm.settings import Orientation, RBMSettings
from recmodels.models.rbm.units import Units
from recmodels.ops import random
from recmodels.ops.shards import join_shards, shard_by_entries, sum_over_processes
from recmodels.ops.sparse import offsets_of

# Each parameter's prior precision, relative to `weight_decay`. The baseline does the visible biases' job.
_DECAY = {"weights": 1.0, "flag_weights": 1 / 15, "visible_bias": 10.0, "hidden_bias": 1 / 30}
# Trained weights are about 0.1. Sigmoids keep runaway ones from overflowing, so their size has to tell.
_RUNAWAY_SIZE = 3.0
_WARM_RATE = 0.15  # full steps would shake trained weights loose; small ones need half the epochs


class ContrastiveDivergence(Stage):
    """Each step updates every machine from one batch of its cases."""

    remedy = "Lower model.learning_rate."

    def __init__(
        self,
        machines: Mapping[Orientation, Machine],
        units: Units,
        by_user: Evidence,
        settings: RBMSettings,
        is_warm: bool = False,
    ) -> None:
        super().__init__("cd", math.ceil(settings.epochs / (2 if is_warm else 1)), validates=True)
        self.machines, self.units, self.settings = machines, units, settings
        self.learning_rate = settings.learning_rate * (_WARM_RATE if is_warm else 1)
        self.steps = min(settings.batches, *(len(machine.features) for machine in machines.values()))
        self.shares, self.places = {}, {}
        for side, machine in machines.items():
            # The cases are shuffled once, so that each batch's transpose is built once.
            order = random.permutation(len(machine.features), machine.features.device)
            evidence = by_user if side == "user" else by_user.transposed()
            self.shares[side] = [_share(evidence, cases) for cases in order.tensor_split(self.steps)]
            self.places[side] = order.argsort()

    @cached_property
    def batches(self) -> dict[Orientation, list[tuple[Cases, Share]]]:
        """They take the place of `shares` at the first step, when those are on the device that trains."""
        return {
            side: [
                (Cases(own, self.settings.normalize, training_cells), share)
                for own, share in self.shares.pop(side)
            ]
            for side in self.machines
        }

    def optimizer(self) -> torch.optim.Optimizer:
        """Gradients are sums over a batch, which carries its share of the prior."""
        settings, is_adam = self.settings, self.settings.solver == "adam"
        decay = (
            settings.weight_decay / self.units.channels / self.steps
        )  # each level sees a part of the ratings
        groups = [
            {
                "params": [parameter],
                "lr": self.learning_rate * (1 if is_adam else self.steps / len(machine.features)),
                "weight_decay": decay * _DECAY[name],
            }
            for machine in self.machines.values()
            for name, parameter in machine.named_parameters()
        ]
        return torch.optim.Adam(groups, fused=True) if is_adam else torch.optim.SGD(groups, momentum=0.9)

    def decay(self, progress: float) -> float:
        return 1 - progress

    def step(self, epoch: int, batch: int) -> Metrics:
        metrics = {}
        for side, machine in self.machines.items():
            cases, share = self.batches[side][batch]
            gradients, sums = machine.contrastive_divergence(
                cases, self.units, self.settings.gibbs_steps, share
            )
            for name, parameter in machine.named_parameters():
                parameter.grad = sum_over_processes(gradients[name])
            error, activity = sum_over_processes(sums)
            size = torch.linalg.vector_norm(machine.weights) / machine.weights.numel() ** 0.5
            metrics[f"{side}_reconstruction_error"] = (error / share.n_entries).sqrt()
            metrics[f"{side}_hidden_activity"] = activity / (share.n_cases * self.settings.hidden)
            metrics[f"{side}_weight_size"] = size.where(size < _RUNAWAY_SIZE, torch.inf)
        return metrics

    def publish(self) -> None:
        for side, machine in self.machines.items():
            parts = [
                join_shards(machine.infer(cases, self.units), share.cases, share.n_cases)
                for cases, share in self.batches[side]
            ]
            machine.features.copy_(torch.cat(parts)[self.places[side]])


def _share(evidence: Evidence, cases: Tensor) -> tuple[Evidence, Share]:
    """This process's share of some cases."""
    offsets = offsets_of(evidence.ratings.degrees()[cases])
    own = shard_by_entries(offsets)
    first, last, total = offsets[[own.start, own.stop, -1]].tolist()
    return evidence[cases[own]], Share(own, len(cases), slice(first, last), total)
