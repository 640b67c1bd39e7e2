"""The stage that trains the machines of an RBM model."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from recmodels.models.base import Metrics, Stage
from recmodels.models.rbm.cases import Cases, Evidence
from recmodels.models.rbm.cells import training_cells
from recmodels.models.rbm.machine import PARAMETERS, Machine, Share
from recmodels.models.rbm.settings import Orientation, RBMSettings
from recmodels.models.rbm.units import Units
from recmodels.ops.shards import join_shares, own_share, sum_over_processes

_START_SIZE = 0.02
# Each parameter's prior precision, relative to `weight_decay`. The baseline does the visible biases' job.
_DECAY = {"weights": 1.0, "flag_weights": 1 / 15, "visible_bias": 10.0, "hidden_bias": 1 / 30}
# Trained weights are about 0.1. Sigmoids keep runaway ones from overflowing, so their size has to tell.
_RUNAWAY_SIZE = 3.0


class ContrastiveDivergence(Stage):
    """Each step updates every machine from one batch of its cases."""

    name = "cd"
    validates = True
    remedy = "Lower model.learning_rate."
    optimizer: torch.optim.Optimizer
    units: Units

    def __init__(
        self,
        machines: Mapping[Orientation, Machine],
        units: Units,
        by_user: Evidence,
        settings: RBMSettings,
        after_publish: Callable[[], None],
    ) -> None:
        super().__init__()
        self.hold(units=units)
        self.machines, self.settings, self.after_publish = dict(machines), settings, after_publish
        self.epochs = settings.epochs
        n_cases = dict(zip(("user", "item"), by_user.ratings.shape, strict=True))
        self.steps = min(settings.batches, *(n_cases[side] for side in machines))
        self.learners = nn.ModuleDict()
        groups = []
        for side in machines:
            evidence = by_user if side == "user" else by_user.transposed()
            learner = self.learners[side] = _Learner(evidence, units.channels, self.steps, settings)
            groups += learner.parameter_groups(settings)
        self.optimizer = (
            torch.optim.Adam(groups, fused=True)
            if settings.solver == "adam"
            else torch.optim.SGD(groups, momentum=0.9)
        )

    def step(self, epoch: int, batch: int) -> Metrics:
        metrics = {}
        for side, machine in self.machines.items():
            learner = self._attached(side)
            cases, share = learner.batches[batch]
            gradients, sums = machine.contrastive_divergence(
                cases, self.units, self.settings.gibbs_steps, share
            )
            for name, parameter in learner.named_parameters():
                parameter.grad = sum_over_processes(gradients[name])
            error, activity = sum_over_processes(sums)
            metrics[f"{side}_reconstruction_error"] = (error / share.n_entries).sqrt()
            metrics[f"{side}_hidden_activity"] = activity / (share.n_cases * self.settings.hidden)

        left = 1 - (epoch * self.steps + batch) / (self.epochs * self.steps)
        for group in self.optimizer.param_groups:
            group["lr"] = group["first_lr"] * left
        self.optimizer.step()
        self.optimizer.zero_grad()

        for side, machine in self.machines.items():
            size = torch.linalg.vector_norm(machine.weights) / machine.weights.numel() ** 0.5
            metrics[f"{side}_weight_size"] = size.where(size < _RUNAWAY_SIZE, torch.inf)
        return metrics

    def publish(self) -> None:
        for side, machine in self.machines.items():
            learner = self._attached(side)
            features = [
                join_shares(machine.infer(cases, self.units), share.n_cases)
                for cases, share in learner.batches
            ]
            machine.features = torch.cat(features)[learner.places]
        self.after_publish()

    def _attached(self, side: Orientation) -> "_Learner":
        """Point the machine at the parameters being trained, undoing whatever `after_publish` replaced."""
        learner = self.learners[side]
        assert isinstance(learner, _Learner)
        for name, parameter in learner.named_parameters():
            setattr(self.machines[side], name, parameter.detach())
        return learner


class _Learner(nn.Module):
    """One machine's parameters, and this process's share of each batch of its cases."""

    def __init__(self, evidence: Evidence, channels: int, n_batches: int, settings: RBMSettings) -> None:
        super().__init__()
        n_cases, n_units = evidence.ratings.shape
        like = evidence.ratings.values

        def parameter(*shape: int) -> Tensor:
            return nn.Parameter(like.new_zeros(shape), requires_grad=False)

        self.weights = parameter(channels, n_units, settings.hidden).normal_(std=_START_SIZE)
        self.flag_weights = parameter(len(evidence.flags), n_units, settings.hidden)
        self.visible_bias = parameter(channels, n_units)
        self.hidden_bias = parameter(settings.hidden)

        # The cases are shuffled once, so that each batch's transpose is built once.
        order = torch.randperm(n_cases, device=like.device)
        self.places = order.argsort()
        degrees = evidence.ratings.degrees()
        self.batches: list[tuple[Cases, Share]] = []
        for members in order.tensor_split(n_batches):
            own = own_share(len(members))
            first, last, total = (int(degrees[members[:end]].sum()) for end in (own.start, own.stop, None))
            cases = Cases(evidence[members[own]], settings.normalize, training_cells)
            self.batches.append((cases, Share(own, len(members), slice(first, last), total)))

    def parameter_groups(self, settings: RBMSettings) -> list[dict[str, object]]:
        """Gradients are sums over a batch, which carries its share of the prior."""
        n_batches = len(self.batches)
        decay = settings.weight_decay / len(self.weights) / n_batches  # each level sees a part of the ratings
        rate = settings.learning_rate * (1 if settings.solver == "adam" else n_batches / len(self.places))
        return [
            {
                "params": [getattr(self, name)],
                "first_lr": rate,
                "weight_decay": decay * _DECAY[name],
            }
            for name in PARAMETERS
        ]
