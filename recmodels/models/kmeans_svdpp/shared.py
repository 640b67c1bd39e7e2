"""The stages of `item_factors=shared`, which run the Gibbs sampler.

`Annealing` lets the clusters take shape, and `Averaging` then averages the sweeps into the model.

The model is a mixture of SVD++ models, one for each cluster of users. Each cluster's item factors have a
normal prior around shared ones, and the precision of that prior, tau, is called closeness. A sweep is one
pass of the sampler, and a user's label is their cluster.
"""

import torch
from torch import Tensor

from recmodels.models.base import Metrics, Stage
from recmodels.models.kmeans_svdpp.factors import ClusterFactors
from recmodels.models.kmeans_svdpp.kmeans import MIN_MOVED_FRACTION
from recmodels.models.kmeans_svdpp.mixture import MixtureSampler
from recmodels.models.neighbours.clustering import cluster_metrics
from recmodels.models.svdpp.gibbs import best_rotation
from recmodels.ops.state import buffer

# These constants were chosen empirically.
# This many sweeps come before the first reassignment, and again before averaging starts.
_BURN_IN_SWEEPS = 5
# A higher temperature frees more users from their first cluster, and leaves fewer epochs in which to settle.
_INITIAL_TEMPERATURE = 4.0
# For this fraction of the annealing, the precision that ties the clusters' item factors together stays low.
_FIXED_CLOSENESS_FRACTION = 0.75
# After a warm start, the earlier model's item factors count as this many sweeps in the running mean.
_EARLIER_MODEL_SWEEPS = 20
# While averaging, users are not reassigned after every sweep, because that costs half a sweep per cluster.
_SWEEPS_PER_REASSIGNMENT = 3


class Annealing(Stage):
    """Draws each user's cluster again after every sweep.

    A cluster's item factors are fitted to its own members, which holds those users there. So the clusters are
    drawn at a temperature that starts high and falls to 1. The precision tau that ties the clusters' item
    factors together is learned only near the end, or it would pull the clusters together before they had
    found how they differ.
    """

    def __init__(self, mixture: MixtureSampler, rounds: int) -> None:
        super().__init__("anneal", rounds)
        self.mixture = mixture

    def step(self, epoch: int, batch: int) -> Metrics:
        mixture = self.mixture
        previous_labels = mixture.labels
        n_sweeps = _BURN_IN_SWEEPS if epoch == 0 else 1
        for _ in range(n_sweeps):
            loss = mixture.sweep(draws_closeness=epoch >= _FIXED_CLOSENESS_FRACTION * self.epochs)
        temperature = _INITIAL_TEMPERATURE + (1 - _INITIAL_TEMPERATURE) * (epoch + 1) / self.epochs
        mixture.draw_labels(temperature)
        metrics = cluster_metrics(mixture.labels, previous_labels, mixture.n_clusters)
        self.moved_fraction = metrics["moved"]
        return {"loss": loss, **metrics}

    def converged(self) -> bool:
        return bool(self.moved_fraction < MIN_MOVED_FRACTION)


class Averaging(Stage):
    """Runs one sweep in each epoch, and keeps the running mean of the sweeps in `factors`.

    After a warm start, `is_known_item`, (n_items,), marks the items whose factors came from the earlier
    model, and so are a mean of sweeps already.
    """

    def __init__(
        self,
        factors: ClusterFactors,
        mixture: MixtureSampler,
        epochs: int,
        is_known_item: Tensor | None = None,
    ) -> None:
        super().__init__("gibbs", epochs, validates=True)
        self.is_known_item = is_known_item
        self.factors = factors
        self.mixture = mixture
        # This is the running mean of -log p(a user's ratings) in each cluster, (n_users, n_clusters).
        self.costs = buffer(mixture.means.new_zeros(len(mixture.labels), mixture.n_clusters))

    def step(self, epoch: int, batch: int) -> Metrics:
        loss = self.mixture.sweep()
        if epoch % _SWEEPS_PER_REASSIGNMENT == 0:
            n_reassignments = 1 + epoch // _SWEEPS_PER_REASSIGNMENT
            drawn_costs = self.mixture.draw_labels()
            self.costs.lerp_(drawn_costs, 1 / n_reassignments)
            self.factors.labels.copy_(self.costs.argmin(1))
        self._add_to_running_mean(epoch)
        # This is the prior's standard deviation of a cluster's item factors around the shared ones.
        cluster_spread = self.mixture.closeness.reciprocal().mean().sqrt()
        return {"loss": loss, "cluster_spread": cluster_spread}

    def _add_to_running_mean(self, epoch: int) -> None:
        factors = self.factors
        mixture = self.mixture
        users, items = mixture.users, mixture.items
        weight = 1 / max(1, epoch + 1 - _BURN_IN_SWEEPS)  # During burn-in, each sweep replaces the mean.
        item_weight: Tensor | float = weight
        if self.is_known_item is not None:
            known_weight = 1 / (epoch + 1 + _EARLIER_MODEL_SWEEPS)
            item_weight = torch.where(self.is_known_item, known_weight, weight)[:, None]

        # The chain is free to rotate all factors alike, so a sweep is rotated toward the mean that it joins.
        if weight < 1 or self.is_known_item is not None:
            # These cross products of the sweep and the mean define an orthogonal Procrustes problem.
            cross_products = users.agreement(factors.users.weight) + items.agreement(factors.items.mean(0))
            rotation = best_rotation(cross_products)
        else:
            rotation = torch.eye(len(users.mean), device=users.mean.device)

        # An expected vector is the mean of the distribution that the sweep drew it from.
        factors.users.weight.lerp_(users.expected @ rotation, weight)
        factors.items.lerp_(mixture.expected_items @ rotation, item_weight)
        factors.implicit.lerp_(users.implicit @ rotation, weight)  # the implicit item factors of SVD++
        # These two define each cluster's normal prior on its users' vectors.
        factors.prior_mean.lerp_(mixture.means @ rotation, weight)
        factors.prior_precision.lerp_(rotation.T @ mixture.precisions @ rotation, weight)
        # A rating's precision is noise_precision times its user's and its item's reliability.
        typical_user_precision = mixture.noise_precision * users.reliability.median()
        factors.rating_precision.lerp_(typical_user_precision * items.reliability, weight)
