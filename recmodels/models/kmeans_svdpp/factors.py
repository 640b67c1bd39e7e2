"""SVD++ factors by cluster, and how well each cluster explains a user. Vectors are [bias, factors...]."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from recmodels.data.indexed import Sizes
from recmodels.models.base import embedding
from recmodels.models.earlier import Earlier
from recmodels.models.svdpp.factors import (
    as_features,
    implicit_weights,
    residual_targets,
    scores_at,
    squared_errors,
)
from recmodels.models.svdpp.gibbs import best_rotation
from recmodels.models.svdpp.probit import FOLD_IN_ROUNDS, Probit, as_ratings
from recmodels.ops.least_squares import posteriors
from recmodels.ops.sparse import SparseRows, pair_dots
from recmodels.ops.state import VaryingDims, zeros


class ClusterFactors(nn.Module):
    varying_dims: ClassVar[VaryingDims] = {"implicit": (0,)}

    def __init__(self, sizes: Sizes, clusters: int, rank: int, probit: bool = False) -> None:
        super().__init__()
        width, self.probit = rank + 1, Probit() if probit else None
        self.labels = zeros(sizes.users, dtype=torch.int64)
        self.users = embedding(sizes.users, width)
        self.items = nn.Parameter(torch.zeros(clusters, sizes.items, width))
        # For new users. In cluster c, z ~ Normal(prior_mean[c] + A @ implicit[c], prior_precision[c]^-1).
        self.implicit = zeros(1, sizes.items, width)  # or a table for each cluster, if they share nothing
        self.prior_mean, self.prior_precision = zeros(clusters, width), zeros(clusters, width, width)
        self.rating_precision = zeros(sizes.items)  # for a typical user

    @property
    def clusters(self) -> int:
        return len(self.items)

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        table, places = self.items.flatten(0, 1), self.labels[users] * self.items.shape[1] + items
        return as_ratings(
            pair_dots(self.users.weight, users, as_features(table), places) + table[places, 0], self.probit
        )

    def align(self, old: "ClusterFactors", earlier: Earlier) -> None:
        """Rotate all vectors toward those of `old`. No prediction changes."""
        items = self.items.mean(0)
        rotation = best_rotation(
            items.T @ Earlier.carry(earlier.items, old.items.mean(0), torch.zeros_like(items))
        )
        for table in self.users.weight, self.items, self.implicit, self.prior_mean:
            table.copy_(table @ rotation)
        self.prior_precision.copy_(rotation.T @ self.prior_precision @ rotation)

    def carry(self, old: "ClusterFactors", earlier: Earlier, ratings: SparseRows) -> None:
        """Take over `old`. New items start at the average, and new users where their `ratings` put them."""
        for before, table in (old.items, self.items), (old.implicit, self.implicit):
            table.copy_(before.mean(1, keepdim=True))
            Earlier.carry(earlier.items, before.transpose(0, 1), table.transpose(0, 1))
        Earlier.carry(
            earlier.items, old.rating_precision, self.rating_precision.copy_(old.rating_precision.mean())
        )
        self.prior_mean.copy_(old.prior_mean)
        self.prior_precision.copy_(old.prior_precision)
        if self.probit:
            self.probit.fit(ratings.values)
        vectors, labels = self.fold_in(ratings)
        self.users.weight.copy_(Earlier.carry(earlier.users, old.users.weight, vectors))
        self.labels.copy_(Earlier.carry(earlier.users, old.labels, labels))

    def score_rows(self, vectors: Tensor, labels: Tensor) -> Tensor:
        scores = vectors.new_empty(len(vectors), self.items.shape[1])
        for cluster in labels.unique().tolist():
            members, items = labels == cluster, self.items[cluster]
            scores[members] = torch.addmm(items[:, 0], vectors[members], as_features(items).T)
        return as_ratings(scores, self.probit)

    def fold_in(self, histories: SparseRows) -> tuple[Tensor, Tensor]:
        """The most probable vector and cluster of new users."""
        if self.probit is None:
            return self._regressed(histories)
        scores = torch.zeros_like(histories.values)
        for _ in range(FOLD_IN_ROUNDS):
            vectors, labels = self._regressed(self.probit.expect(histories, scores))
            scores = scores_at(
                by_cluster_and_item(histories, labels, self.clusters), vectors, self.items.flatten(0, 1)
            )
        return vectors, labels

    def _regressed(self, histories: SparseRows) -> tuple[Tensor, Tensor]:
        weights, typical = implicit_weights(histories), self.items.new_ones(histories.n_rows)
        fits = [
            fit_users(histories, items, self.rating_precision, typical, mean + weights @ implicit, precision)
            for items, implicit, mean, precision in zip(
                self.items,
                self.implicit.expand_as(self.items),
                self.prior_mean,
                self.prior_precision,
                strict=True,
            )
        ]
        vectors, costs = (torch.stack(parts, dim=1) for parts in zip(*fits, strict=True))
        labels = costs.argmin(1)
        return vectors[torch.arange(len(labels), device=labels.device), labels], labels


def by_cluster_and_item(ratings: SparseRows, labels: Tensor, clusters: int) -> SparseRows:
    """Give each cluster its own copy of the columns, which makes all clusters one factorization."""
    columns = ratings.columns + (labels.int() * ratings.n_columns)[ratings.entry_rows()]
    return SparseRows(ratings.offsets, columns, ratings.values, clusters * ratings.n_columns)


def placed(rows: Tensor, places: Tensor, table: Tensor) -> Tensor:
    """A copy of a (clusters, items, width) table, with `rows` at the given (cluster, item) places."""
    return table.flatten(0, 1).index_copy(0, places, rows).view(table.shape)


def fit_users(
    ratings: SparseRows,
    items: Tensor,
    item_precision: Tensor,
    user_precision: Tensor,
    prior_mean: Tensor,
    prior_precision: Tensor,
) -> tuple[Tensor, Tensor]:
    """Each user's most probable vector under one cluster's items and prior, and -log p(their ratings).

    The vector is integrated out of that probability. Terms that are the same for every cluster are dropped.
    """
    targets, features = residual_targets(ratings, items, item_precision)
    vectors, _, log_gains = posteriors(
        targets, features, user_precision, prior_precision, prior_mean, torch.zeros_like(prior_mean)
    )
    misfit, moved = user_precision * squared_errors(targets, vectors, features), vectors - prior_mean
    return vectors, (misfit + (moved @ prior_precision * moved).sum(1) + log_gains) / 2
