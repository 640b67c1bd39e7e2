"""The stages that run the chain: the clusters take shape, and then the sweeps are averaged."""

import torch
from torch import Tensor

from recmodels.models.base import Metrics, Stage
from recmodels.models.kmeans_svdpp.factors import ClusterFactors
from recmodels.models.kmeans_svdpp.mixture import Mixture
from recmodels.models.kmeans_svdpp.rows import STABLE
from recmodels.models.neighbours.clustering import cluster_metrics
from recmodels.models.svdpp.gibbs import best_rotation
from recmodels.ops.state import buffer

_WARM_UP = 5  # sweeps before the first reassignment, and before averaging
_CARRIED_SWEEPS = 20  # what an earlier model's item factors count for in the mean
_HOTTEST = 4.0
_SWEEPS_PER_REASSIGNMENT = 3  # while averaging; a reassignment costs half a sweep per cluster


class Annealing(Stage):
    """Users are reassigned after every sweep.

    A cluster's items are fitted to its own members, which holds them there. So the labels are drawn at a
    temperature that starts high and falls to 1. Until late, tau stays loose, or it would pull the clusters
    together before they had found how they differ.
    """

    def __init__(self, mixture: Mixture, rounds: int) -> None:
        super().__init__("anneal", rounds)
        self.mixture = mixture

    def step(self, epoch: int, batch: int) -> Metrics:
        mixture, before = self.mixture, self.mixture.labels
        for _ in range(1 if epoch else _WARM_UP):
            loss = mixture.sweep(adapt=epoch >= 0.75 * self.epochs)
        mixture.draw_labels(temperature=_HOTTEST + (1 - _HOTTEST) * (epoch + 1) / self.epochs)
        metrics = cluster_metrics(mixture.labels, before, len(mixture.means))
        self.moved = metrics["moved"]
        return {"loss": loss, **metrics}

    def converged(self) -> bool:
        return bool(self.moved < STABLE)


class Averaging(Stage):
    """The model is the running mean of the sweeps. `costs` is that of each user's cost in each cluster."""

    def __init__(
        self, factors: ClusterFactors, mixture: Mixture, epochs: int, carried: Tensor | None = None
    ) -> None:
        """After a warm start, `carried` marks the items whose factors are a mean of earlier sweeps."""
        super().__init__("gibbs", epochs, validates=True)
        self.carried = carried
        self.factors, self.mixture = factors, mixture
        self.costs = buffer(mixture.means.new_zeros(len(mixture.labels), len(mixture.means)))

    def step(self, epoch: int, batch: int) -> Metrics:
        factors, mixture, users, items = self.factors, self.mixture, self.mixture.users, self.mixture.items
        loss = mixture.sweep()
        if epoch % _SWEEPS_PER_REASSIGNMENT == 0:
            self.costs.lerp_(mixture.draw_labels(), 1 / (1 + epoch // _SWEEPS_PER_REASSIGNMENT))
            factors.labels.copy_(self.costs.argmin(1))
        weight, rotation = (
            1 / max(1, epoch + 1 - _WARM_UP),
            torch.eye(len(users.mean), device=users.mean.device),
        )
        if weight < 1 or self.carried is not None:
            rotation = best_rotation(
                users.agreement(factors.users.weight) + items.agreement(factors.items.mean(0))
            )
        factors.users.weight.lerp_(users.expected @ rotation, weight)
        item_weight: Tensor | float = weight
        if self.carried is not None:
            item_weight = torch.where(self.carried, 1 / (epoch + 1 + _CARRIED_SWEEPS), weight)[:, None]
        factors.items.lerp_(mixture.expected_items @ rotation, item_weight)
        factors.implicit.lerp_(users.implicit @ rotation, weight)
        factors.prior_mean.lerp_(mixture.means @ rotation, weight)
        factors.prior_precision.lerp_(rotation.T @ mixture.precisions @ rotation, weight)
        typical = mixture.noise_precision * users.reliability.median()
        factors.rating_precision.lerp_(typical * items.reliability, weight)
        return {"loss": loss, "cluster_spread": mixture.closeness.reciprocal().mean().sqrt()}
