"""The parameters of SVD++ by cluster, and the regressions that measure how well a cluster explains a user.

Every vector is [bias, factors...], so its width is the rank plus 1. Each cluster has its own copy of every
item. When the copies are laid out in one table, a copy has the flat index cluster * n_items + item.

A score is user @ as_features(item) + the item's bias, where `as_features` puts 1 in place of that bias.
A user's label is their cluster. For a warm start, `Earlier` gives each user's and item's index in an old
model, and `Earlier.carry(indices, old, new)` overwrites the rows of `new` that `old` has, and returns `new`.
"""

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
    """Holds a cluster and a vector for each user, and a table of item vectors for each cluster.

    It also keeps the prior that is needed to fit a new user. In cluster c, a user's vector is

        z ~ Normal(prior_mean[c] + A @ implicit[c], prior_precision[c]^-1)

    where A has |N(u)|^-1/2 at each of the items N(u) that the user rated, and `implicit` holds the item
    vectors y of SVD++. With `probit`, scores become ratings through an ordered-probit link.
    """

    # The first dimension of `implicit` is 1 or n_clusters, so loading takes its size from the saved state.
    varying_dims: ClassVar[VaryingDims] = {"implicit": (0,)}

    def __init__(self, sizes: Sizes, n_clusters: int, rank: int, probit: bool = False) -> None:
        super().__init__()
        width = rank + 1
        self.probit = Probit() if probit else None
        self.labels = zeros(sizes.users, dtype=torch.int64)
        self.users = embedding(sizes.users, width)
        self.items = nn.Parameter(torch.zeros(n_clusters, sizes.items, width))
        # All clusters use this one table. If the settings ask for an independent SVD++ in each cluster,
        # training replaces it with a table for each.
        self.implicit = zeros(1, sizes.items, width)
        self.prior_mean = zeros(n_clusters, width)
        self.prior_precision = zeros(n_clusters, width, width)
        # This is the precision of the noise in a typical user's rating of each item.
        self.rating_precision = zeros(sizes.items)

    @property
    def n_clusters(self) -> int:
        return len(self.items)

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        """Predict the (n,) ratings of pairs, each with the item's vector in the user's cluster."""
        table = self.items.flatten(0, 1)
        flat_indices = self.labels[users] * self.items.shape[1] + items
        dots = pair_dots(self.users.weight, users, as_features(table), flat_indices)
        item_biases = table[flat_indices, 0]
        return as_ratings(dots + item_biases, self.probit)

    def score_all_items(self, vectors: Tensor, labels: Tensor) -> Tensor:
        """Predict (n, n_items) ratings for users with these (n, width) `vectors` and (n,) clusters."""
        scores = vectors.new_empty(len(vectors), self.items.shape[1])
        for cluster in labels.unique().tolist():
            is_member = labels == cluster
            items = self.items[cluster]
            scores[is_member] = torch.addmm(items[:, 0], vectors[is_member], as_features(items).T)
        return as_ratings(scores, self.probit)

    def rotate_toward(self, old: "ClusterFactors", earlier: Earlier) -> None:
        """Rotate all vectors into the coordinates of `old`, as nearly as possible. No prediction changes."""
        mean_items = self.items.mean(0)
        old_mean_items = Earlier.carry(earlier.items, old.items.mean(0), torch.zeros_like(mean_items))
        rotation = best_rotation(mean_items.T @ old_mean_items)
        for table in self.users.weight, self.items, self.implicit, self.prior_mean:
            table.copy_(table @ rotation)
        self.prior_precision.copy_(rotation.T @ self.prior_precision @ rotation)

    def start_from(self, old: "ClusterFactors", earlier: Earlier, ratings: SparseRows) -> None:
        """Copy the values of `old`. New items start at the average, and new users are fitted to `ratings`."""
        for old_table, table in (old.items, self.items), (old.implicit, self.implicit):
            table.copy_(old_table.mean(1, keepdim=True))
            Earlier.carry(earlier.items, old_table.transpose(0, 1), table.transpose(0, 1))
        self.rating_precision.copy_(old.rating_precision.mean())
        Earlier.carry(earlier.items, old.rating_precision, self.rating_precision)
        self.prior_mean.copy_(old.prior_mean)
        self.prior_precision.copy_(old.prior_precision)
        if self.probit:
            self.probit.fit(ratings.values)
        vectors, labels = self.fold_in(ratings)
        self.users.weight.copy_(Earlier.carry(earlier.users, old.users.weight, vectors))
        self.labels.copy_(Earlier.carry(earlier.users, old.labels, labels))

    def fold_in(self, histories: SparseRows) -> tuple[Tensor, Tensor]:
        """Return the most probable vectors, (n, width), and clusters, (n,), of users with these ratings."""
        if self.probit is None:
            return self._fit_in_best_cluster(histories)
        # Expectation-maximization alternates between the ratings' latent values and the users' vectors.
        scores = torch.zeros_like(histories.values)
        for _ in range(FOLD_IN_ROUNDS):
            vectors, labels = self._fit_in_best_cluster(self.probit.expect(histories, scores))
            by_copy = with_cluster_columns(histories, labels, self.n_clusters)
            scores = scores_at(by_copy, vectors, self.items.flatten(0, 1))
        return vectors, labels

    def _fit_in_best_cluster(self, histories: SparseRows) -> tuple[Tensor, Tensor]:
        weights = implicit_weights(histories)  # A, in the class's docstring
        user_precision = self.items.new_ones(histories.n_rows)  # A new user counts as a typical one.
        implicit = self.implicit.expand_as(self.items)
        fits = [
            fit_users(
                histories,
                self.items[cluster],
                item_precision=self.rating_precision,
                user_precision=user_precision,
                prior_mean=self.prior_mean[cluster] + weights @ implicit[cluster],
                prior_precision=self.prior_precision[cluster],
            )
            for cluster in range(self.n_clusters)
        ]
        vectors = torch.stack([vectors for vectors, _ in fits], dim=1)  # (n, n_clusters, width)
        costs = torch.stack([costs for _, costs in fits], dim=1)  # (n, n_clusters)
        labels = costs.argmin(1)
        users = torch.arange(len(labels), device=labels.device)
        return vectors[users, labels], labels


def with_cluster_columns(ratings: SparseRows, labels: Tensor, n_clusters: int) -> SparseRows:
    """Move each rating to the column of its item's copy in the user's cluster.

    The result is (n_users, n_clusters * n_items), and one factorization of it fits all the clusters.
    """
    first_columns = labels.int() * ratings.n_columns
    columns = ratings.columns + first_columns[ratings.entry_rows()]
    return SparseRows(ratings.offsets, columns, ratings.values, n_clusters * ratings.n_columns)


def with_rows_at(table: Tensor, flat_indices: Tensor, rows: Tensor) -> Tensor:
    """Return a copy of a (n_clusters, n_items, width) table that has the (n, width) `rows` at the indices."""
    return table.flatten(0, 1).index_copy(0, flat_indices, rows).view(table.shape)


def fit_users(
    ratings: SparseRows,
    items: Tensor,
    item_precision: Tensor,
    user_precision: Tensor,
    prior_mean: Tensor,
    prior_precision: Tensor,
) -> tuple[Tensor, Tensor]:
    """Fit users to one cluster's items and prior, and measure how well that cluster explains them.

    Args:
        ratings: The users' ratings, (n, n_items).
        items: The cluster's item vectors, (n_items, width).
        item_precision: (n_items,). A rating's noise has the precision of its item times that of its user.
        user_precision: (n,).
        prior_mean: The prior mean of each user's vector, (n, width).
        prior_precision: The precision of that prior, (width, width).

    Returns:
        Each user's most probable vector, (n, width), and their cost, (n,). The cost is -log p(their ratings),
        with the vector integrated out, and without the terms that are the same for every cluster.
    """
    # The targets are the ratings minus the items' biases. They and the features are weighted by item.
    targets, features = residual_targets(ratings, items, item_precision)
    no_draws = torch.zeros_like(prior_mean)  # Only the posterior's mean is needed, and no sample from it.
    vectors, _, log_determinants = posteriors(
        targets, features, user_precision, prior_precision, prior_mean, no_draws
    )
    rating_errors = user_precision * squared_errors(targets, vectors, features)
    from_prior = vectors - prior_mean
    prior_errors = (from_prior @ prior_precision * from_prior).sum(1)
    return vectors, (rating_errors + prior_errors + log_determinants) / 2
