"""Bayesian SVD++ by blocked Gibbs sampling (after Rendle, Zhang and Koren 2019)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from recmodels.data.indexed import TrainingData
from recmodels.models.base import Metrics, Stage
from recmodels.models.svdpp.factors import (
    Factors,
    implicit_weights,
    rated_or_browsed,
    residual_targets,
    scores_at,
)
from recmodels.models.svdpp.settings import SVDppSettings
from recmodels.ops import random
from recmodels.ops.least_squares import normal_equations, solve_and_draw
from recmodels.ops.rotation import nearest_rotation
from recmodels.ops.shards import join_shares, own_share, sum_over_processes
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import buffer

CONJUGATE_GRADIENT_STEPS = 3  # warm-started, so more do no better
NOISE_PRIOR_RATINGS = 20.0  # a row's own noise level counts for half after this many ratings
FACTOR_PRIOR_SQUARES = 0.3  # small, so that a factor which the data does not need can shrink away
# Where the chain starts. Much tighter priors would flatten the factors before they have found anything.
FIRST_PRECISION, FIRST_IMPLICIT_PRECISION, FIRST_NOISE_PRECISION = 25.0, 10.0, 2.0


def draw_precision(count: Tensor | float, squares: Tensor) -> Tensor:
    """The precision of `count` zero-mean values whose squares sum to `squares`. Priors add to both."""
    return 2 * random.gamma((torch.zeros_like(squares) + count) / 2) / squares


def draw_regressions(
    targets: SparseRows,
    features: Tensor,
    confidence: Tensor,
    prior_precision: Callable[[slice], Tensor],
    prior_rhs: Tensor,
    noise: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's Bayesian regression on `features`: the posterior mean, a draw, and its squared error.

    `confidence` is the precision of a row's targets, and `prior_rhs` its prior's precision times its mean.
    """
    errors = targets.row_sums(targets.values.square())
    expected, drawn = torch.empty_like(noise), torch.empty_like(noise)
    for tile, gram, rhs in normal_equations(targets, features):
        precision = prior_precision(tile).addcmul(gram, confidence[tile, None, None])
        posterior_rhs = prior_rhs[tile].addcmul(rhs, confidence[tile, None])
        expected[tile], draw = solve_and_draw(precision, posterior_rhs, noise[tile])
        drawn[tile] = draw
        # |t - X z|^2 follows from the normal equations, with no second pass over the ratings.
        errors[tile] += (draw * (gram.mul_(draw[:, None]).sum(2) - 2 * rhs)).sum(1)
    return expected, drawn, errors.clamp_(min=0)


def best_rotation(agreement: Tensor) -> Tensor:
    """The rotation of the factors, biases aside, that brings a draw closest to the running mean (Procrustes).

    Rotating both sides alike changes no prediction, so the chain wanders in that way. Averaged as they come,
    its draws would partly cancel, and more sweeps would give a worse model.
    """
    return torch.block_diag(agreement.new_ones(1, 1), nearest_rotation(agreement[1:, 1:]))


class Side(nn.Module):
    """The chain's state for the users, or for the items: the model treats the two alike.

    vector_r ~ Normal(mean + (A Y)_r, 1 / precision), and Y ~ Normal(0, 1 / implicit_precision).
    A rating's noise has the precision noise_precision * reliability_u * reliability_i, so that erratic
    users and divisive items count for less.
    """

    def __init__(self, ratings: SparseRows, touched: SparseRows, width: int) -> None:
        super().__init__()
        (n_rows, n_columns), device = ratings.shape, ratings.device
        self.share = own_share(n_rows)
        self.weights = implicit_weights(touched[self.share])
        self.weights_transposed = self.weights.transposed()
        self.degrees = ratings.degrees()
        squared = self.weights_transposed.values.square()
        self.weights_diagonal = sum_over_processes(self.weights_transposed.row_sums(squared))[:, None]

        self.vectors = buffer(0.1 * random.normal(n_rows, width, device=device))
        self.expected = buffer(self.vectors.clone())  # the mean of the latest draw
        self.reliability = buffer(torch.ones(n_rows, device=device))
        self.mean = buffer(torch.zeros(width, device=device))
        self.precision = buffer(torch.full((width,), FIRST_PRECISION, device=device))
        self.implicit = buffer(torch.zeros(n_columns, width, device=device))
        self.implicit_precision = buffer(torch.full((width,), FIRST_IMPLICIT_PRECISION, device=device))
        self.implicit_term = buffer(torch.zeros_like(self.vectors))  # A Y

    def draw_vectors(self, ratings: SparseRows, other: "Side", noise_precision: Tensor) -> Tensor:
        """Draw every row given the other side. Returns its squared error, weighted by that side."""
        targets, features = residual_targets(ratings[self.share], other.vectors, other.reliability)
        prior_rhs = (self.precision * (self.mean + self.implicit_term))[self.share]
        confidence, noise = (
            (noise_precision * self.reliability)[self.share],
            random.normal_like(self.vectors)[self.share],
        )
        shares = draw_regressions(
            targets, features, confidence, lambda _: self.precision.diag(), prior_rhs, noise
        )
        self.expected, self.vectors, errors = (join_shares(share, len(self.vectors)) for share in shares)
        return errors

    def draw_reliability(self, scaled_errors: Tensor) -> None:
        self.reliability = draw_precision(
            self.degrees + NOISE_PRIOR_RATINGS, scaled_errors + NOISE_PRIOR_RATINGS
        )

    def draw_implicit(self) -> None:
        """Y is a ridge regression of the vectors on A; solved with noisy targets, it is a draw."""
        ratio = self.implicit_precision / self.precision
        unexplained = self.vectors - self.mean - self.implicit_term
        unexplained.addcmul_(random.normal_like(unexplained), self.precision.rsqrt())
        prior_draw = random.normal_like(self.implicit).mul_(self.implicit_precision.rsqrt())
        residual = self._back(unexplained[self.share]).addcmul_(ratio, prior_draw - self.implicit)

        preconditioner = (self.weights_diagonal + ratio).reciprocal_()
        direction = preconditioner * residual
        size = (residual * direction).sum(0)
        term = self.implicit_term[self.share]
        for remaining in reversed(range(CONJUGATE_GRADIENT_STEPS)):
            image = self.weights @ direction
            curvature = sum_over_processes(image.square().sum(0)) + ratio * direction.square().sum(0)
            step = size / curvature.clamp(min=1e-30)
            self.implicit.addcmul_(step, direction)
            term.addcmul_(step, image)
            if remaining:
                residual.addcmul_(step, self._back(image).addcmul_(ratio, direction), value=-1)
                scaled, previous = preconditioner * residual, size.clamp(min=1e-30)
                size = (residual * scaled).sum(0)
                direction = scaled.addcmul_(size / previous, direction)
        self.implicit_term = join_shares(term, len(self.vectors))

    def _back(self, rows: Tensor) -> Tensor:
        return sum_over_processes(self.weights_transposed @ rows)

    def agreement(self, running_mean: Tensor) -> Tensor:
        """The cross products that `best_rotation` needs. Rows with more ratings are surer guides."""
        return (self.expected.T * self.degrees) @ running_mean

    def draw_priors(self) -> None:
        free, count = self.vectors - self.implicit_term, len(self.vectors) + 1
        self.mean = free.sum(0) / count + random.normal_like(self.mean) * (count * self.precision).rsqrt()
        squares = (free - self.mean).square().sum(0) + self.mean.square()
        self.precision = draw_precision(count + 1, squares + FACTOR_PRIOR_SQUARES)
        self.implicit_precision = draw_precision(
            len(self.implicit) + 1, self.implicit.square().sum(0) + FACTOR_PRIOR_SQUARES
        )


def both_sides(data: TrainingData, width: int) -> tuple[SparseRows, SparseRows, Side, Side]:
    """The ratings by user and by item, and a fresh chain for the users and for the items."""
    by_user, touched = data.matrix(), rated_or_browsed(data)
    by_item = by_user.transposed()
    users = Side(by_user, touched, width)
    return (
        by_user,
        by_item,
        users,
        Side(by_item, by_item if data.browsed is None else touched.transposed(), width),
    )


class GibbsSampler(Stage):
    """Each epoch is one sweep. The model is the running mean of the sweeps after burn-in."""

    def __init__(
        self, name: str, validates: bool, factors: Factors, data: TrainingData, settings: SVDppSettings
    ) -> None:
        super().__init__(name, settings.epochs or 150, validates)
        # A chain of latent values takes longer to settle.
        self.factors, self.burn_in = factors, max(settings.burn_in, self.epochs // 5 if factors.probit else 0)
        self.by_user, self.by_item, self.users, self.items = both_sides(data, factors.users.embedding_dim)
        first = FIRST_NOISE_PRECISION if factors.probit is None else 1.0
        self.noise_precision = buffer(torch.full((), first, device=data.device))
        if factors.probit:
            factors.probit.fit(self.by_user.values)

    def step(self, epoch: int, batch: int) -> Metrics:
        probit = self.factors.probit
        for ratings, side, other in (
            (self.by_user, self.users, self.items),
            (self.by_item, self.items, self.users),
        ):
            targets = (
                probit.draw(ratings, scores_at(ratings, side.vectors, other.vectors)) if probit else ratings
            )
            errors = side.draw_vectors(targets, other, self.noise_precision)
            if not probit:  # whose noise is 1
                side.draw_reliability(self.noise_precision * errors)
            side.draw_implicit()
            side.draw_priors()
        error = (self.items.reliability * errors).sum()
        if not probit:
            self.noise_precision = draw_precision(ratings.n_entries + 1, error + 1)
        self._average(weight=1 / max(1, epoch + 1 - self.burn_in))
        return {"loss": error / ratings.n_entries}

    def _average(self, weight: float) -> None:
        """Averaging each draw's mean, not the draw, removes most of the sampling noise."""
        factors, users, items = self.factors, self.users, self.items
        user_means, item_means = factors.users.weight, factors.items.weight
        rotation = torch.eye(len(users.mean), device=users.mean.device)
        if weight < 1:
            rotation = best_rotation(users.agreement(user_means) + items.agreement(item_means))
        user_means.lerp_(users.expected @ rotation, weight)
        item_means.lerp_(items.expected @ rotation, weight)
        factors.user_variance.lerp_((users.vectors @ rotation - user_means).square_(), weight)
        factors.item_variance.lerp_((items.vectors @ rotation - item_means).square_(), weight)
        factors.user_precision.lerp_(self.noise_precision * users.reliability, weight)
        factors.item_precision.lerp_(items.reliability, weight)
        factors.implicit.lerp_(users.implicit @ rotation, weight)
        factors.prior_mean.lerp_(users.mean @ rotation, weight)
        factors.prior_precision.lerp_(1 / (users.precision.reciprocal() @ rotation.square()), weight)
