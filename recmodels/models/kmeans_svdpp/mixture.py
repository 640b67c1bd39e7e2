"""SVD++ in clusters that share what they can, by Gibbs sampling.

    q_ci ~ Normal(q_i, 1 / tau)               q_i is as in the Bayesian SVD++, and tau is learned
    z_u  ~ Normal(m_c + (A Y)_u, Lambda_c^-1)     c is the user's cluster

So clusters whose members agree about the items end up with nearly the same item factors.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from recmodels.data.indexed import TrainingData
from recmodels.models.kmeans_svdpp.factors import ClusterFactors, by_cluster_and_item, fit_users, placed
from recmodels.models.kmeans_svdpp.rows import nearest_labels
from recmodels.models.svdpp.factors import as_features, residual_targets, scores_at
from recmodels.models.svdpp.gibbs import both_sides, draw_precision, draw_regressions
from recmodels.ops import random
from recmodels.ops.least_squares import posteriors, roots, solve_and_draw
from recmodels.ops.sparse import SparseRows, pair_dots
from recmodels.ops.state import buffer
from recmodels.ops.tiles import tiles

_FIRST_CLOSENESS = 20.0  # loose enough for clusters to grow apart
_SETTLING_DRAWS = 3
_PRIOR_SQUARES = 1e-3  # small, so that clusters may become all but identical


class Mixture(nn.Module):
    """The state of the chain."""

    def __init__(self, data: TrainingData, factors: ClusterFactors, moves_users: bool = True) -> None:
        super().__init__()
        self.moves_users = moves_users
        clusters, _, width = factors.items.shape
        self.by_user, self.by_item, self.users, self.items = both_sides(data, width)
        self.labels, self.probit = buffer(factors.labels.clone()), factors.probit
        self.noise_precision = buffer(self.by_user.values.new_tensor(1.0 if self.probit else 2.0))
        if self.probit:
            self.probit.fit(self.by_user.values)
            self.ratings, self.item_order = self.by_user.values, self.by_user.numbered().transposed().values
        self.cluster_items = buffer(self.items.vectors.repeat(clusters, 1, 1))  # q_ci
        self.expected_items = buffer(self.cluster_items.clone())
        self.closeness = buffer(self.by_user.values.new_full((width,), _FIRST_CLOSENESS))  # tau
        self.means = buffer(self.by_user.values.new_zeros(clusters, width))  # m_c
        self.precisions = buffer(self.users.precision.diag().repeat(clusters, 1, 1))  # Lambda_c
        self._layout: tuple[Tensor, SparseRows, SparseRows] | None = None

    def start_from(self, factors: ClusterFactors) -> None:
        """Put the chain at a fitted model. What a model does not keep is drawn given what it does."""
        users, items = self.users, self.items
        users.vectors, items.vectors = factors.users.weight.detach().clone(), factors.items.mean(0)
        self.cluster_items = factors.items.detach().clone()
        self.means, self.precisions = factors.prior_mean.clone(), factors.prior_precision.clone()
        users.implicit.copy_(factors.implicit[0])
        users.implicit_term = users.rated.term()
        for _ in range(_SETTLING_DRAWS):
            for side in users, items:
                side.draw_implicit()
                side.draw_priors()

    def draw_labels(self, temperature: float = 1.0) -> Tensor:
        """Returns the costs behind the draw: -log p(a user's ratings) in each cluster."""
        if len(self.means) == 1 or not self.moves_users:
            return 1.0 - one_hot(self.labels, len(self.means))
        users, reliability = self.users, self.items.reliability
        confidence = self.noise_precision * users.reliability
        fits = (
            fit_users(self.by_user, table, reliability, confidence, mean + users.implicit_term, precision)
            for table, mean, precision in zip(self.cluster_items, self.means, self.precisions, strict=True)
        )
        costs = torch.stack([costs for _, costs in fits], dim=1)
        costs -= costs.amin(1, keepdim=True)
        self.labels = nearest_labels(costs + temperature * random.gamma(torch.ones_like(costs)).log_())
        return costs

    def sweep(self, adapt: bool = True) -> Tensor:
        """Draw all but the labels, and tau only if `adapt`. Returns the mean weighted squared error."""
        if self._layout is None or self._layout[0] is not self.labels:
            separate = by_cluster_and_item(self.by_user, self.labels, len(self.means))
            self._layout = self.labels, separate, separate.numbered().transposed()
        _, by_user, places = self._layout
        if self.probit:  # the latent values stand in for the ratings until the next sweep
            scores = scores_at(by_user, self.users.vectors, self.cluster_items.flatten(0, 1))
            by_user = self.probit.draw(by_user.with_values(self.ratings), scores)
            self.by_user = self.by_user.with_values(by_user.values)
            self.by_item = self.by_item.with_values(by_user.values[self.item_order])
        by_cluster_item = places.with_values(by_user.values.index_select(0, places.values))
        self._draw_users(by_user)
        self._draw_user_priors()
        error = self._draw_shared_items()
        self._draw_cluster_items(by_cluster_item, adapt)
        self.items.draw_implicit()
        self.items.draw_priors()
        return error / self.by_user.n_entries

    def _draw_users(self, ratings: SparseRows) -> None:
        users, reliability = self.users, self.items.reliability.repeat(len(self.means))
        targets, features = residual_targets(ratings, self.cluster_items.flatten(0, 1), reliability)
        prior = self.means[self.labels] + users.implicit_term
        confidence, noise = self.noise_precision * users.reliability, random.normal_like(prior)
        # Each cluster has its own copy of the items, so each can be solved where its prior's precision is I.
        root, inverse = roots(self.precisions)
        features = (features.view_as(self.cluster_items) @ inverse.mT).flatten(0, 1)
        expected, drawn, errors = draw_regressions(
            targets, features, confidence, torch.ones_like(prior[0]), self._times_own(prior, root), noise
        )
        users.expected, users.vectors = self._times_own(expected, inverse), self._times_own(drawn, inverse)
        if not self.probit:
            users.draw_reliability(self.noise_precision * errors)

    def _times_own(self, vectors: Tensor, matrices: Tensor) -> Tensor:
        """Each user's vector times the matrix of their cluster."""
        products = torch.empty_like(vectors)
        for cluster, matrix in enumerate(matrices):
            products = torch.where(self.labels[:, None] == cluster, vectors @ matrix, products)
        return products

    def _draw_user_priors(self) -> None:
        users, (clusters, width) = self.users, self.means.shape
        # Y is drawn as if all clusters had their pooled, diagonal precision: the one inexact step.
        vectors, users.vectors = users.vectors, users.vectors - self.means[self.labels] + users.mean
        users.draw_implicit()
        users.draw_priors()
        users.vectors = vectors

        # Normal-Wishart, under a prior whose mean covariance is the pooled one, worth `strength` users.
        members, free = one_hot(self.labels, clusters).T.double(), (vectors - users.implicit_term).double()
        counts, strength = members.sum(1, keepdim=True) + 1, width
        means = members @ free / counts
        scatter = torch.stack([(free.T * member) @ free for member in members])
        scatter += (strength / users.precision).diag() - counts[..., None] * means[:, None] * means[..., None]
        root = wishart_root(scatter, counts + strength + width)
        noise = random.normal_like(means) * counts.rsqrt()
        self.means = (means + torch.linalg.solve(root.mT, noise[..., None])[..., 0]).float()
        self.precisions = (root @ root.mT).float()

    def _draw_shared_items(self) -> Tensor:
        """Move q_i with every q_ci - q_i held fixed, which mixes well when tau is large."""
        items, by_item = self.items, self.by_item
        offsets = self.cluster_items - items.vectors
        places = self.labels[by_item.columns] * by_item.n_rows + by_item.entry_rows()
        explained = pair_dots(offsets.flatten(0, 1), places, as_features(self.users.vectors), by_item.columns)
        errors = items.draw_vectors(
            by_item.with_values(by_item.values - explained), self.users, self.noise_precision
        )
        if self.probit:  # whose noise is 1
            return errors.sum()
        items.draw_reliability(self.noise_precision * errors)
        error = (items.reliability * errors).sum()
        self.noise_precision = draw_precision(by_item.n_entries + 1, error + 1)
        return error

    def _draw_cluster_items(self, ratings: SparseRows, adapt: bool) -> None:
        """Draw every offset q_ci - q_i that has a rating, as one batch of ridge regressions."""
        items, shape = self.items, self.cluster_items.shape
        targets, features = residual_targets(ratings, self.users.vectors, self.users.reliability)
        rated = ratings.degrees().nonzero()[:, 0]
        item = rated % shape[1]
        shared, confidence = items.vectors[item], self.noise_precision * items.reliability[item]
        targets = targets[rated]
        residuals = targets.with_values(targets.values - targets.sampled_product(shared, features))
        expected, offsets, _ = posteriors(
            residuals,
            features,
            confidence,
            self.closeness,
            torch.zeros_like(shared),
            random.normal_like(shared),
        )
        offsets += expected
        self.expected_items = placed(shared + expected, rated, items.vectors.expand(shape))

        if adapt:
            offsets *= self._draw_stretch(residuals, features, confidence, offsets)
            self.closeness = draw_precision(len(rated) + 1, offsets.square().sum(0) + _PRIOR_SQUARES)
        self._recentre_shared_items(shared + offsets, rated)

    def _draw_stretch(
        self, residuals: SparseRows, features: Tensor, confidence: Tensor, offsets: Tensor
    ) -> Tensor:
        """Given the offsets, tau can only creep. Regressing the ratings on a stretch of each coordinate
        moves both at once, so tau soon becomes large when the clusters do not differ.
        """
        gram, rows, scaled = (
            self.closeness.reciprocal().diag(),
            residuals.entry_rows(),
            offsets * confidence.sqrt()[:, None],
        )
        for tile in tiles(len(rows), 64 * len(gram), rows.device):
            terms = scaled.index_select(0, rows[tile]).mul_(features.index_select(0, residuals.columns[tile]))
            gram.addmm_(terms.T, terms)
        rhs = confidence @ (residuals @ features * offsets)
        mean, deviation, _ = solve_and_draw(gram[None], rhs[None], random.normal_like(rhs[None]))
        return mean + deviation

    def _recentre_shared_items(self, drawn: Tensor, rated: Tensor) -> None:
        """Move q_i with every q_ci held fixed, which mixes well when tau is small."""
        items, blank = self.items, torch.zeros_like(self.cluster_items)
        counts = torch.bincount(rated % len(items.vectors), minlength=len(items.vectors))
        precision = items.precision + counts[:, None] * self.closeness
        prior_rhs = items.precision * (items.mean + items.implicit_term)
        prior_rhs += self.closeness * placed(drawn, rated, blank).sum(0)
        items.vectors = prior_rhs / precision + random.normal_like(prior_rhs) * precision.rsqrt()
        unrated = items.vectors + random.normal_like(blank) * self.closeness.rsqrt()
        self.cluster_items = placed(drawn, rated, unrated)


def wishart_root(scatter: Tensor, freedom: Tensor) -> Tensor:
    """R such that R R^T is a draw from Wishart(scatter^-1, freedom), by Bartlett's decomposition."""
    steps = torch.arange(scatter.shape[-1], device=scatter.device)
    diagonal = (2 * random.gamma((freedom - steps) / 2)).sqrt()
    bartlett = random.normal_like(scatter).tril_(-1) + diagonal.diag_embed()
    return torch.linalg.solve_triangular(torch.linalg.cholesky(scatter).mT, bartlett, upper=True)
