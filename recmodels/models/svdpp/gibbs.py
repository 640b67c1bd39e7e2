"""The conditional draws of a blocked Gibbs sampler for a Bayesian SVD++.

Koren (2008) fits SVD++ by gradient descent. Sampling it instead follows Rendle, Zhang and Koren (2019).
A user's or an item's vector is [bias, factors...], so its width is the rank plus 1.
"""

import torch
from torch import Tensor

from recmodels.data.indexed import SideFeatures, TrainingData
from recmodels.models.svdpp.factors import implicit_weights, rated_or_browsed, residual_targets
from recmodels.models.svdpp.regression import Regression, draw_precision
from recmodels.ops import random
from recmodels.ops.least_squares import posteriors
from recmodels.ops.rotation import nearest_rotation
from recmodels.ops.shards import join_shards, shard_by_entries
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import HoldsData, buffer

# The priors were chosen empirically. A row's reliability has a prior of 1 that is worth this many ratings.
_RELIABILITY_PRIOR_RATINGS = 20.0
# The prior of any other precision counts as one observation whose square is this. It is small, so that a
# factor that the data does not need can shrink away. That of side features is smaller, because each block of
# them, such as one attribute's columns, has its own precision, and may have only two columns.
_FACTOR_PRIOR_SQUARES = 0.3
_FEATURE_PRIOR_SQUARES = 0.003
# The chain starts from these. Much higher precisions would flatten the factors before they learn anything.
_INITIAL_STD = 0.1
_INITIAL_PRECISION = 25.0
_INITIAL_IMPLICIT_PRECISION = 10.0
_INITIAL_FEATURE_PRECISION = 300.0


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
    """Draw each row's coefficients from the posterior of its Bayesian linear regression.

    A draw can be over-relaxed (Adler 1981), so that it tends to land across the mean from the previous one.
    The chain's distribution stays the same, and its running mean converges in fewer sweeps.

    Args:
        targets: (n_rows, n_columns), the observations of each row.
        features: (n_columns, width), the inputs that belong to each column.
        confidence: (n_rows,), the precision of each row's observations.
        prior_precision: (width, width), or its (width,) diagonal.
        prior_means: (n_rows, width).
        noise: (n_rows, width) standard normal values.
        previous: (n_rows, width), the previous draws. None turns over-relaxation off.
        relaxation: The correlation of a draw with the previous one, from -1 to 0.

    Returns:
        The (n_rows, width) posterior means, and the (n_rows, width) draws.
    """
    expected, deviation, _ = posteriors(targets, features, confidence, prior_precision, prior_means, noise)
    if previous is not None:
        deviation.mul_((1 - relaxation**2) ** 0.5).add_(previous - expected, alpha=relaxation)
    return expected, deviation.add_(expected)


def best_rotation(agreement: Tensor) -> Tensor:
    """Return the (width, width) rotation that brings a draw closest to the running mean, and spares the bias.

    Rotating the factors of both sides alike changes no score, so the chain drifts through rotations. If its
    draws were averaged as they come, they would partly cancel, and more sweeps would give a worse model.
    This solves the orthogonal Procrustes problem for `agreement`, which is draw.T @ running_mean.
    """
    return torch.block_diag(agreement.new_ones(1, 1), nearest_rotation(agreement[1:, 1:]))


class Side(HoldsData):
    """The chain's state for the users or for the items. The model treats both alike, and calls them rows.

        vectors[r] ~ Normal(mean + (A Y)_r + (F W)_r, 1 / precision)

    A Y is SVD++'s implicit term: A is `touched` with its rows scaled to length 1, and Y has a vector for each
    column. F holds the rows' side features, and W their coefficients. The noise of a rating has the precision
    noise_precision * reliability_u * reliability_i, so that erratic users and divisive items count for less.

    Args:
        ratings: (n_rows, n_columns), where the columns are the other side.
        touched: (n_rows, n_columns), with an entry for each pair that was rated or browsed.
        width: The rank plus 1.
        features: The rows' features, if they are to be learned from.

    Attributes:
        shard: The rows that this process draws.
        degrees: (n_rows,), each row's number of ratings.
        rated: The regression A Y.
        features: The regression F W, or None.
        vectors: (n_rows, width), the latest draw.
        expected: (n_rows, width), the mean of the distribution that it was drawn from.
        reliability: (n_rows,).
        mean: (width,).
        precision: (width,).
        implicit_term: (n_rows, width), A Y + F W.
    """

    def __init__(
        self, ratings: SparseRows, touched: SparseRows, width: int, features: SideFeatures | None = None
    ) -> None:
        super().__init__()
        n_rows, n_columns = ratings.shape
        device = ratings.device
        self.shard = shard_by_entries(ratings.offsets)
        self.degrees = ratings.degrees()

        one_block = torch.zeros(n_columns, dtype=torch.int64, device=device)
        self.rated = Regression(
            implicit_weights(touched), one_block, width, _INITIAL_IMPLICIT_PRECISION, _FACTOR_PRIOR_SQUARES
        )
        self.regressions = [self.rated]
        self.features: Regression | None = None
        if features:
            self.features = Regression(
                features.matrix, features.blocks, width, _INITIAL_FEATURE_PRECISION, _FEATURE_PRIOR_SQUARES
            )
            self.regressions.append(self.features)

        self.vectors = buffer(_INITIAL_STD * random.normal(n_rows, width, device=device))
        self.expected = buffer(self.vectors.clone())
        self.reliability = buffer(torch.ones(n_rows, device=device))
        self.mean = buffer(torch.zeros(width, device=device))
        self.precision = buffer(torch.full((width,), _INITIAL_PRECISION, device=device))
        self.implicit_term = buffer(torch.zeros_like(self.vectors))

    @property
    def implicit(self) -> Tensor:
        """The latest (n_columns, width) draw of Y."""
        return self.rated.coefficients

    def mean_with_features(self) -> Tensor:
        """Return the (width,) prior mean of a row that has average features and no ratings."""
        if self.features is None:
            return self.mean
        return self.mean + self.features.term().mean(0)

    def start_near(self, means: Tensor, variances: Tensor) -> None:
        """Draw the vectors from an earlier posterior, whose means and variances are (n_rows, width).

        The priors keep their initial values, because fitting them to these draws would do harm.
        """
        self.vectors = means.addcmul(random.normal_like(means), variances.sqrt())
        self.expected = means.clone()

    def draw_vectors(
        self, ratings: SparseRows, other: "Side", noise_precision: Tensor, relaxation: float = 0.0
    ) -> None:
        """Draw every row's vector, given the other side. `ratings` has only this process's shard of rows."""
        shard = self.shard
        # The ratings less the columns' biases are regressed on [1, factors...], weighted by reliability.
        targets, inputs = residual_targets(ratings, other.vectors, other.reliability)
        expected, drawn = draw_regressions(
            targets,
            inputs,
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
        """Draw the reliabilities from the (n_rows,) sums of squared errors.

        Each squared error must be multiplied by the noise precision and by its column's reliability.
        """
        self.reliability = draw_precision(
            self.degrees + _RELIABILITY_PRIOR_RATINGS, scaled_errors + _RELIABILITY_PRIOR_RATINGS
        )

    def draw_implicit(self, relaxation: float = 0.0) -> None:
        """Draw Y and then W, given the vectors."""
        for regression in self.regressions:
            unexplained = (self.vectors - self.mean).sub_(self.implicit_term)
            self.implicit_term += regression.draw(unexplained, self.precision, relaxation)

    def agreement(self, running_mean: Tensor) -> Tensor:
        """Return the (width, width) cross products for `best_rotation`. Rows count by their ratings."""
        return (self.expected.T * self.degrees) @ running_mean

    def draw_priors(self) -> None:
        """Draw the mean and the precision of vectors - A Y - F W, and then the precisions of Y and W."""
        residuals = self.vectors - self.implicit_term
        count = len(residuals) + 1  # The mean's prior counts as one more row, at 0.
        mean_std = (count * self.precision).rsqrt()
        self.mean = residuals.sum(0) / count + random.normal_like(self.mean) * mean_std
        squares = residuals.sub_(self.mean).square_().sum(0) + self.mean.square()
        self.precision = draw_precision(count + 1, squares + _FACTOR_PRIOR_SQUARES)
        for regression in self.regressions:
            regression.draw_precision()


def both_sides(
    data: TrainingData, width: int, with_features: bool = False
) -> tuple[SparseRows, SparseRows, Side, Side]:
    """Return the ratings by user, the ratings by item, and the initial state of the users and the items."""
    by_user = data.matrix()
    # With nothing browsed, using the same matrix saves a second copy of its columns.
    touched_by_user = by_user if data.browsed is None else rated_or_browsed(data)
    by_item = by_user.transposed()
    touched_by_item = by_item if data.browsed is None else touched_by_user.transposed()
    users = Side(by_user, touched_by_user, width, data.user_features if with_features else None)
    items = Side(by_item, touched_by_item, width, data.item_features if with_features else None)
    return by_user, by_item, users, items
