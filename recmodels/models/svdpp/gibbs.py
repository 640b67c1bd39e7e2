"""Bayesian SVD++ by blocked Gibbs sampling (after Rendle, Zhang and Koren 2019)."""

import torch
from torch import Tensor

from recmodels.data.indexed import Features, TrainingData
from recmodels.models.svdpp.factors import (
    implicit_weights,
    rated_or_browsed,
    residual_targets,
)
from recmodels.models.svdpp.regression import Regression, draw_precision
from recmodels.ops import random
from recmodels.ops.least_squares import posteriors
from recmodels.ops.rotation import nearest_rotation
from recmodels.ops.shards import join_shards, shard_by_entries
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import HoldsData, buffer

NOISE_PRIOR_RATINGS = 20.0  # a row's own noise level counts for half after this many ratings
FACTOR_PRIOR_SQUARES = 0.3  # small, so that a factor which the data does not need can shrink away
FEATURE_PRIOR_SQUARES = 0.003  # smaller still, since a block may have only two columns
# Where the chain starts. Much tighter priors would flatten the factors before they have found anything.
FIRST_PRECISION, FIRST_IMPLICIT_PRECISION, FIRST_FEATURE_PRECISION = 25.0, 10.0, 300.0


def draw_regressions(
    targets: SparseRows,
    features: Tensor,
    confidence: Tensor,
    prior_precision: Tensor,
    prior_means: Tensor,
    noise: Tensor,
    previous: Tensor | None = None,
    relaxation: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Each row's posterior mean, and a draw. The arguments are those of `posteriors`.

    Given the `previous` draws and a `relaxation` between -1 and 0, the new ones are over-relaxed (Adler
    1981): they land on the far side of the mean. The chain's distribution stays the same, and its running
    mean settles in fewer sweeps.
    """
    expected, deviation, _ = posteriors(targets, features, confidence, prior_precision, prior_means, noise)
    if previous is not None:
        deviation.mul_((1 - relaxation**2) ** 0.5).add_(previous - expected, alpha=relaxation)
    return expected, deviation.add_(expected)


def best_rotation(agreement: Tensor) -> Tensor:
    """The rotation of the factors, biases aside, that brings a draw closest to the running mean (Procrustes).

    Rotating both sides alike changes no prediction, so the chain wanders in that way. Averaged as they come,
    its draws would partly cancel, and more sweeps would give a worse model.
    """
    return torch.block_diag(agreement.new_ones(1, 1), nearest_rotation(agreement[1:, 1:]))


class Side(HoldsData):
    """The chain's state for the users, or for the items: the model treats the two alike.

    vector_r ~ Normal(mean + (A Y)_r + (F W)_r, 1 / precision), where A is what was rated and F the features.
    A rating's noise has the precision noise_precision * reliability_u * reliability_i, so that erratic
    users and divisive items count for less.
    """

    def __init__(
        self, ratings: SparseRows, touched: SparseRows, width: int, features: Features | None = None
    ) -> None:
        super().__init__()
        (n_rows, n_columns), device = ratings.shape, ratings.device
        self.shard, self.degrees = shard_by_entries(ratings.offsets), ratings.degrees()
        one_block = torch.zeros(n_columns, dtype=torch.int64, device=device)
        self.rated = Regression(
            implicit_weights(touched), one_block, width, FIRST_IMPLICIT_PRECISION, FACTOR_PRIOR_SQUARES
        )
        self.features: Regression | None = None
        if features:
            self.features = Regression(
                features.matrix, features.blocks, width, FIRST_FEATURE_PRECISION, FEATURE_PRIOR_SQUARES
            )
        self.regressions = [self.rated, *([self.features] if self.features else [])]

        self.vectors = buffer(0.1 * random.normal(n_rows, width, device=device))
        self.expected = buffer(self.vectors.clone())  # the mean of the latest draw
        self.reliability = buffer(torch.ones(n_rows, device=device))
        self.mean = buffer(torch.zeros(width, device=device))
        self.precision = buffer(torch.full((width,), FIRST_PRECISION, device=device))
        self.implicit_term = buffer(torch.zeros_like(self.vectors))  # the sum of the regressions' terms

    @property
    def implicit(self) -> Tensor:
        return self.rated.coefficients

    def mean_with_features(self) -> Tensor:
        """The prior mean of a row that has typical features, and has rated nothing."""
        return self.mean if self.features is None else self.mean + self.features.term().mean(0)

    def start_near(self, means: Tensor, variances: Tensor) -> None:
        """Draw the vectors from an earlier posterior. Priors that were fitted to such draws would do harm."""
        self.vectors, self.expected = (
            means.addcmul(random.normal_like(means), variances.sqrt()),
            means.clone(),
        )

    def draw_vectors(
        self, ratings: SparseRows, other: "Side", noise_precision: Tensor, relaxation: float = 0.0
    ) -> None:
        """Draw every row given the other side, from the `ratings` of this process's shard of the rows."""
        shard = self.shard
        targets, features = residual_targets(ratings, other.vectors, other.reliability)
        expected, drawn = draw_regressions(
            targets,
            features,
            confidence=noise_precision * self.reliability[shard],
            prior_precision=self.precision,
            prior_means=self.mean + self.implicit_term[shard],
            noise=random.normal_like(self.vectors)[shard],
            previous=self.vectors[shard] if relaxation else None,
            relaxation=relaxation,
        )
        self.expected = join_shards(expected, shard, len(self.vectors))
        self.vectors = join_shards(drawn, shard, len(self.vectors))

    def draw_reliability(self, scaled_errors: Tensor) -> None:
        self.reliability = draw_precision(
            self.degrees + NOISE_PRIOR_RATINGS, scaled_errors + NOISE_PRIOR_RATINGS
        )

    def draw_implicit(self, relaxation: float = 0.0) -> None:
        for regression in self.regressions:
            self.implicit_term += regression.draw(
                self.vectors - self.mean - self.implicit_term, self.precision, relaxation
            )

    def agreement(self, running_mean: Tensor) -> Tensor:
        """The cross products that `best_rotation` needs. Rows with more ratings are surer guides."""
        return (self.expected.T * self.degrees) @ running_mean

    def draw_priors(self) -> None:
        """Draw the mean and the precision of the part of the vectors that the regressions leave."""
        free = self.vectors - self.implicit_term
        count = len(free) + 1  # the prior of the mean counts as one row at 0
        self.mean = free.sum(0) / count + random.normal_like(self.mean) * (count * self.precision).rsqrt()
        squares = free.sub_(self.mean).square_().sum(0) + self.mean.square()
        self.precision = draw_precision(count + 1, squares + FACTOR_PRIOR_SQUARES)
        for regression in self.regressions:
            regression.draw_precision()


def both_sides(
    data: TrainingData, width: int, with_features: bool = False
) -> tuple[SparseRows, SparseRows, Side, Side]:
    """The ratings by user and by item, and a fresh chain for the users and for the items."""
    by_user, touched = data.matrix(), rated_or_browsed(data)
    by_item = by_user.transposed()
    touched_by = by_item if data.browsed is None else touched.transposed()
    users = Side(by_user, touched, width, data.user_features if with_features else None)
    items = Side(by_item, touched_by, width, data.item_features if with_features else None)
    return by_user, by_item, users, items
