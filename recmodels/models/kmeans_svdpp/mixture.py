"""A Gibbs sampler for a mixture of SVD++ models whose item factors are shrunk toward shared ones.

    q_ci ~ Normal(q_i, 1 / tau)                    item i's vector in cluster c
    z_u  ~ Normal(m_c + (A Y)_u, Lambda_c^-1)      the vector of a user u in cluster c

A vector is a bias followed by the factors, `width` numbers in all. A Y is the implicit term of SVD++: Y has a
vector for each item, and row u of A has |N(u)|^-1/2 at the user's items N(u). The shared item vectors q_i
have a normal prior with an implicit term of their own. The precision tau, which the code calls closeness, is
learned for each coordinate. So clusters whose members agree about the items end up with nearly the same item
factors.

With one side's vectors fixed, those of the other are regression coefficients. `residual_targets` sets up that
regression: its `targets` are the ratings minus the fixed side's biases, and its `features` are the fixed
vectors with 1 for the bias. Both are scaled by the square root of the fixed side's noise precisions.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from recmodels.data.indexed import TrainingData
from recmodels.models.kmeans_svdpp.factors import (
    ClusterFactors,
    fit_users,
    with_cluster_columns,
    with_rows_at,
)
from recmodels.models.kmeans_svdpp.kmeans import nearest_labels
from recmodels.models.svdpp.factors import as_features, residual_targets, scores_at, squared_errors
from recmodels.models.svdpp.gibbs import both_sides, draw_precision, draw_regressions
from recmodels.ops import random
from recmodels.ops.least_squares import cholesky_and_inverse, posteriors, solve_and_draw
from recmodels.ops.sparse import SparseRows, pair_dots
from recmodels.ops.state import buffer
from recmodels.ops.tiles import tiles

# These constants were chosen empirically.
_INITIAL_CLOSENESS = 20.0  # This is low enough for the clusters to grow apart.
_INITIAL_NOISE_PRECISION = 2.0  # At first, half the variance of the standardized ratings counts as noise.
# The prior of tau adds this to the offsets' sum of squares. It is small, so clusters may all but coincide.
_CLOSENESS_PRIOR_SQUARES = 1e-3
# A warm start draws the priors this many times, since they start from values that ignore the fitted vectors.
_WARM_START_PRIOR_DRAWS = 3

_BYTES_PER_REGRESSOR = 64  # This generous estimate of working memory sets how many ratings go in a tile.


class _ClusterLayout(NamedTuple):
    """The ratings, arranged for the users' cluster labels. Each cluster has its own copy of every item."""

    labels: Tensor
    by_user: SparseRows  # (n_users, n_clusters * n_items)
    transposed_order: SparseRows  # the transpose, in which each value is the entry's position in `by_user`


class MixtureSampler(nn.Module):
    """Holds the state of the chain, and draws each part of it given the rest.

    `users` and `items` are the two sides. Each holds the latest draw of its `vectors` (z_u or q_i), the
    `expected` value of that draw, the `mean` and `precision` of their prior, and Y as `implicit`. A rating's
    noise has the precision `noise_precision` times the `reliability` of its user and of its item. With
    `factors.probit`, the likelihood is an ordered probit, and latent normal values stand in for the ratings.

    If not `moves_users`, every user keeps the cluster that they have in `factors`.
    """

    def __init__(self, data: TrainingData, factors: ClusterFactors, moves_users: bool = True) -> None:
        super().__init__()
        self.moves_users = moves_users
        self.n_clusters, _, width = factors.items.shape
        self.by_user, self.by_item, self.users, self.items = both_sides(data, width)
        ratings = self.by_user.values
        self.labels = buffer(factors.labels.clone())
        self.probit = factors.probit
        # A probit likelihood fixes the variance of the noise at 1.
        self.noise_precision = buffer(ratings.new_tensor(1.0 if self.probit else _INITIAL_NOISE_PRECISION))
        if self.probit:
            self.probit.fit(ratings)
            # Latent values will replace the ratings in both matrices, so keep the ratings, and the position
            # in `by_user` of each entry of `by_item`.
            self.observed_ratings = ratings
            self.item_order = self.by_user.numbered().transposed().values

        # These are the latest draw of q_ci and the mean of that draw, both (n_clusters, n_items, width).
        self.cluster_items = buffer(self.items.vectors.repeat(self.n_clusters, 1, 1))
        self.expected_items = buffer(self.cluster_items.clone())
        self.closeness = buffer(ratings.new_full((width,), _INITIAL_CLOSENESS))  # tau
        self.means = buffer(ratings.new_zeros(self.n_clusters, width))  # m_c
        self.precisions = buffer(self.users.precision.diag().repeat(self.n_clusters, 1, 1))  # Lambda_c
        self._cached_layout: _ClusterLayout | None = None

    def start_from(self, factors: ClusterFactors) -> None:
        """Put the chain at a fitted model. What a model does not keep is drawn given what it does keep."""
        users, items = self.users, self.items
        users.vectors = factors.users.weight.detach().clone()
        items.vectors = factors.items.mean(0)
        self.cluster_items = factors.items.detach().clone()
        self.means = factors.prior_mean.clone()
        self.precisions = factors.prior_precision.clone()
        users.implicit.copy_(factors.implicit[0])  # All clusters share one Y.
        users.implicit_term = users.rated.term()  # A Y
        for _ in range(_WARM_START_PRIOR_DRAWS):
            for side in users, items:
                side.draw_implicit()
                side.draw_priors()

    def draw_labels(self, temperature: float = 1.0) -> Tensor:
        """Draw each user's cluster in proportion to exp(-cost / temperature), and return the costs.

        The costs are (n_users, n_clusters). Each is -log p(the user's ratings) in the cluster, minus the
        lowest such value for that user. If users cannot move, it is 0 in their own cluster and 1 in others.
        """
        if self.n_clusters == 1 or not self.moves_users:
            return 1.0 - one_hot(self.labels, self.n_clusters)
        user_precision = self.noise_precision * self.users.reliability
        fits = (
            fit_users(
                self.by_user,
                self.cluster_items[cluster],
                item_precision=self.items.reliability,
                user_precision=user_precision,
                prior_mean=self.means[cluster] + self.users.implicit_term,
                prior_precision=self.precisions[cluster],
            )
            for cluster in range(self.n_clusters)
        )
        costs = torch.stack([costs for _, costs in fits], dim=1)
        costs -= costs.amin(1, keepdim=True)
        # This is the Gumbel-max trick: the log of an exponential draw is minus a Gumbel draw.
        noise = random.gamma(torch.ones_like(costs)).log_()
        self.labels = nearest_labels(costs + temperature * noise)  # an argmin that leaves no cluster empty
        return costs

    def sweep(self, draws_closeness: bool = True) -> Tensor:
        """Draw everything but the labels. Return the mean weighted squared error of the ratings."""
        _, by_user, transposed_order = self._layout()
        if self.probit:
            # The ratings' latent values stand in for them until the next sweep.
            scores = scores_at(by_user, self.users.vectors, self.cluster_items.flatten(0, 1))
            by_user = self.probit.draw(by_user.with_values(self.observed_ratings), scores)
            self.by_user = self.by_user.with_values(by_user.values)
            self.by_item = self.by_item.with_values(by_user.values[self.item_order])
        transposed_values = by_user.values.index_select(0, transposed_order.values)
        by_cluster_item = transposed_order.with_values(transposed_values)
        self._draw_users(by_user)
        self._draw_user_priors()
        squared_error = self._draw_shared_items()
        self._draw_cluster_items(by_cluster_item, draws_closeness)
        self.items.draw_implicit()
        self.items.draw_priors()
        return squared_error / self.by_user.n_entries

    def _layout(self) -> _ClusterLayout:
        """Return the layout for the current labels. It is built again only when those have been replaced."""
        if self._cached_layout is None or self._cached_layout.labels is not self.labels:
            by_user = with_cluster_columns(self.by_user, self.labels, self.n_clusters)
            self._cached_layout = _ClusterLayout(self.labels, by_user, by_user.numbered().transposed())
        return self._cached_layout

    def _draw_users(self, ratings: SparseRows) -> None:
        """Draw every z_u, from the (n_users, n_clusters * n_items) `ratings`."""
        users = self.users
        item_precision = self.items.reliability.repeat(self.n_clusters)
        targets, features = residual_targets(ratings, self.cluster_items.flatten(0, 1), item_precision)
        prior_means = self.means[self.labels] + users.implicit_term
        user_precision = self.noise_precision * users.reliability
        noise = random.normal_like(prior_means)

        # Each cluster has its own copy of the items, so each can be whitened: moved to the basis in which its
        # prior's precision is the identity. One batch of regressions then serves all the clusters.
        root, inverse_root = cholesky_and_inverse(self.precisions)
        features = (features.view_as(self.cluster_items) @ inverse_root.mT).flatten(0, 1)
        unit_precision = torch.ones_like(prior_means[0])
        expected, drawn = draw_regressions(
            targets,
            features,
            user_precision,
            unit_precision,
            self._times_by_cluster(prior_means, root),
            noise,
        )
        users.expected = self._times_by_cluster(expected, inverse_root)
        users.vectors = self._times_by_cluster(drawn, inverse_root)
        if not self.probit:
            users.draw_reliability(self.noise_precision * squared_errors(targets, drawn, features))

    def _times_by_cluster(self, vectors: Tensor, matrices: Tensor) -> Tensor:
        """Multiply each user's row of `vectors` by their cluster's (width, width) matrix."""
        products = torch.empty_like(vectors)
        for cluster, matrix in enumerate(matrices):
            products = torch.where(self.labels[:, None] == cluster, vectors @ matrix, products)
        return products

    def _draw_user_priors(self) -> None:
        """Draw the implicit factors Y, and then each cluster's m_c and Lambda_c."""
        users = self.users
        width = self.means.shape[1]
        # Y is drawn as if all clusters had one pooled, diagonal precision, which is the one inexact step of
        # the chain. For that draw, the vectors are shifted from their cluster's mean to the pooled mean.
        vectors = users.vectors
        users.vectors = vectors - self.means[self.labels] + users.mean
        users.draw_implicit()
        users.draw_priors()
        users.vectors = vectors

        # m_c and Lambda_c have a Normal-Wishart prior. It counts as one user at 0 for the mean, and as
        # `n_prior_users` users with the pooled covariance for the precision.
        n_prior_users = width
        members = one_hot(self.labels, self.n_clusters).T.double()  # (n_clusters, n_users)
        residuals = (vectors - users.implicit_term).double()
        counts = members.sum(1, keepdim=True) + 1
        means = members @ residuals / counts
        scatter = torch.stack([(residuals.T * is_member) @ residuals for is_member in members])
        prior_scatter = (n_prior_users / users.precision).diag()
        scatter += prior_scatter - counts[..., None] * means[:, None] * means[..., None]
        root = wishart_root(scatter, counts + n_prior_users + width)
        noise = random.normal_like(means) * counts.rsqrt()
        deviations = torch.linalg.solve(root.mT, noise[..., None])[..., 0]
        self.means = (means + deviations).float()
        self.precisions = (root @ root.mT).float()

    def _draw_shared_items(self) -> Tensor:
        """Draw q_i with every offset q_ci - q_i held fixed, which mixes well when tau is large.

        This also draws the precisions of the noise, and returns the sum of the weighted squared errors.
        """
        items = self.items
        by_item = self.by_item
        offsets = (self.cluster_items - items.vectors).flatten(0, 1)
        raters = by_item.columns
        flat_indices = self.labels[raters] * by_item.n_rows + by_item.entry_rows()
        from_offsets = pair_dots(offsets, flat_indices, as_features(self.users.vectors), raters)
        residuals = by_item.with_values(by_item.values - from_offsets)
        items.draw_vectors(residuals, self.users, self.noise_precision)
        targets, features = residual_targets(residuals, self.users.vectors, self.users.reliability)
        errors = squared_errors(targets, items.vectors, features)
        if self.probit:  # Its noise is fixed.
            return errors.sum()
        items.draw_reliability(self.noise_precision * errors)
        squared_error = (items.reliability * errors).sum()
        # The prior of the noise counts as one rating with a squared error of 1.
        self.noise_precision = draw_precision(by_item.n_entries + 1, squared_error + 1)
        return squared_error

    def _draw_cluster_items(self, ratings: SparseRows, draws_closeness: bool) -> None:
        """Draw every q_ci, from the (n_clusters * n_items, n_users) `ratings`.

        The offsets q_ci - q_i of the copies that have a rating are one batch of ridge regressions.
        """
        items = self.items
        n_items = len(items.vectors)
        targets, features = residual_targets(ratings, self.users.vectors, self.users.reliability)
        rated_copies = ratings.degrees().nonzero()[:, 0]  # A row's degree is its number of ratings.
        item_of_copy = rated_copies % n_items
        shared = items.vectors[item_of_copy]
        item_precision = self.noise_precision * items.reliability[item_of_copy]
        targets = targets[rated_copies]
        residuals = targets.with_values(targets.values - targets.sampled_product(shared, features))
        expected_offsets, offsets, _ = posteriors(
            residuals,
            features,
            item_precision,
            self.closeness,
            torch.zeros_like(shared),
            random.normal_like(shared),
        )
        offsets += expected_offsets  # `posteriors` returns the draws minus their means.
        shared_in_each_cluster = items.vectors.expand_as(self.cluster_items)
        self.expected_items = with_rows_at(shared_in_each_cluster, rated_copies, shared + expected_offsets)

        if draws_closeness:
            offsets *= self._draw_offset_scales(residuals, features, item_precision, offsets)
            squares = offsets.square().sum(0) + _CLOSENESS_PRIOR_SQUARES
            self.closeness = draw_precision(len(rated_copies) + 1, squares)
        self._recentre_shared_items(shared + offsets, rated_copies)

    def _draw_offset_scales(
        self, residuals: SparseRows, features: Tensor, item_precision: Tensor, offsets: Tensor
    ) -> Tensor:
        """Draw a multiplier for each coordinate of all the `offsets`, (1, width).

        Drawn given the offsets alone, tau could change only slowly. The multipliers are the coefficients of a
        regression of the ratings. They move the offsets and tau together, so tau soon becomes large when the
        clusters do not differ.
        """
        gram = self.closeness.reciprocal().diag()
        rows = residuals.entry_rows()
        weighted_offsets = offsets * item_precision.sqrt()[:, None]
        for tile in tiles(len(rows), _BYTES_PER_REGRESSOR * len(gram), rows.device):
            regressors = weighted_offsets.index_select(0, rows[tile])
            regressors.mul_(features.index_select(0, residuals.columns[tile]))
            gram.addmm_(regressors.T, regressors)
        right_side = (item_precision @ (residuals @ features * offsets))[None]
        mean, deviation, _ = solve_and_draw(gram[None], right_side, random.normal_like(right_side))
        return mean + deviation

    def _recentre_shared_items(self, rated_vectors: Tensor, rated_copies: Tensor) -> None:
        """Draw q_i with the q_ci of the `rated_copies` held fixed, which mixes well when tau is small.

        Those q_ci are set to `rated_vectors`. The copies that have no rating are drawn from their prior.
        """
        items = self.items
        n_items = len(items.vectors)
        zeros = torch.zeros_like(self.cluster_items)
        n_rated_copies = torch.bincount(rated_copies % n_items, minlength=n_items)
        precision = items.precision + n_rated_copies[:, None] * self.closeness
        right_side = items.precision * (items.mean + items.implicit_term)
        right_side += self.closeness * with_rows_at(zeros, rated_copies, rated_vectors).sum(0)
        items.vectors = right_side / precision + random.normal_like(right_side) * precision.rsqrt()
        from_prior = items.vectors + random.normal_like(zeros) * self.closeness.rsqrt()
        self.cluster_items = with_rows_at(from_prior, rated_copies, rated_vectors)


def wishart_root(scatter: Tensor, degrees_of_freedom: Tensor) -> Tensor:
    """Return R such that R R^T is a draw from Wishart(scatter^-1, degrees_of_freedom).

    This is Bartlett's decomposition. `scatter` and R are (n, width, width), and the degrees are (n, 1).
    """
    rows = torch.arange(scatter.shape[-1], device=scatter.device)
    chi_squares = 2 * random.gamma((degrees_of_freedom - rows) / 2)
    bartlett = random.normal_like(scatter).tril_(-1) + chi_squares.sqrt().diag_embed()
    return torch.linalg.solve_triangular(torch.linalg.cholesky(scatter).mT, bartlett, upper=True)
