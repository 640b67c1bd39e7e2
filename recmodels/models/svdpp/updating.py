"""Updates a trained SVD++ with new ratings, by one Bayesian step for each user and item that they touch.

Each has a Gaussian posterior over its vector [bias, factors...]. A rating's noise has a precision that is the
product of its user's and its item's.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from recmodels.data.indexed import Rows
from recmodels.models.change import Change
from recmodels.models.cold_start import vectors_from_attributes
from recmodels.models.svdpp.factors import Factors, as_features, implicit_weights
from recmodels.models.svdpp.probit import FOLD_IN_ROUNDS
from recmodels.ops.least_squares import posteriors
from recmodels.ops.sparse import SparseRows


class _Posterior(NamedTuple):
    """The model's own tensors for the users, or for the items. They are changed in place."""

    means: Tensor  # (n, width)
    variances: Tensor  # (n, width)
    noise_precision: Tensor  # (n,)


def _posteriors_of(factors: Factors) -> tuple[_Posterior, _Posterior]:
    users = _Posterior(factors.users.weight, factors.user_variance, factors.user_precision)
    items = _Posterior(factors.items.weight, factors.item_variance, factors.item_precision)
    return users, items


def apply_change(factors: Factors, change: Change) -> None:
    """Update `factors` in place. It must have rows of zeros for the new users and items already.

    In `change`, `rows` are the new ratings, `histories` and `earlier` are all the ratings with and without
    them, and the counts are each user's and item's number of ratings before the update.
    """
    users, items = _posteriors_of(factors)
    _initialize_unrated(users, change.user_counts, change.user_attributes)
    _initialize_unrated(items, change.item_counts, change.item_attributes)
    if not len(change.rows):
        return

    # New ratings change a user's implicit term, |N(u)|^-1/2 sum(y_j), and with it their prior mean.
    touched = change.rows.users.unique()
    new_term = implicit_weights(change.histories[touched]) @ factors.implicit
    old_term = implicit_weights(change.earlier[touched]) @ factors.implicit
    first_time_users = touched[change.user_counts[touched] == 0]
    users.means[first_time_users] = factors.prior_mean
    absorb(factors, change.rows, change.histories, factors.prior_precision * (new_term - old_term))


def _initialize_unrated(side: _Posterior, counts: Tensor, attributes: SparseRows | None) -> None:
    """Predict the vectors that have no ratings behind them, from `attributes` or else as the average."""
    is_trained = counts > 0
    is_new = side.noise_precision == 0
    # Without attributes, a vector that an earlier update has predicted stays as it is.
    is_predicted = (counts == 0) & (is_new | (attributes is not None))
    predicted, unexplained_variance = vectors_from_attributes(attributes, side.means, counts)
    side.means[is_predicted] = predicted[is_predicted]
    side.variances[is_predicted] = unexplained_variance + side.variances[is_trained].mean(0)
    side.noise_precision[is_predicted] = side.noise_precision[is_trained].median()


def absorb(
    factors: Factors, rows: Rows, ratings: SparseRows, user_prior_gradient: Tensor | float = 0.0
) -> None:
    """Move the vectors of the users, and then of the items, that have new ratings.

    Args:
        factors: The model, which is changed in place.
        rows: The new ratings.
        ratings: (n_users, n_items), all the ratings, including the new ones.
        user_prior_gradient: (n_touched_users, width), the prior's precision times the change in its mean.
    """
    by_item = ratings.transposed()
    is_rated = by_item.degrees() > 0
    # The model keeps no prior for the items, so their overall variance stands in for it.
    item_variance = factors.items.weight[is_rated].var(0, correction=0)
    item_variance = item_variance + factors.item_variance[is_rated].mean(0)
    _newton_step(factors, rows, ratings, factors.prior_precision, user_prior_gradient, of_items=False)
    _newton_step(factors, rows, by_item, 1 / item_variance, 0.0, of_items=True)


def _newton_step(
    factors: Factors,
    rows: Rows,
    histories: SparseRows,
    prior_precision: Tensor,
    prior_gradient: Tensor | float,
    of_items: bool,
) -> None:
    """Move each touched vector by its posterior covariance times the gradient of its new log-likelihood.

    The gradient comes from the new `rows` alone. The covariance comes from all the ratings, which `histories`
    has by user, or by item if this step is `of_items`.
    """
    own, other = _posteriors_of(factors)
    own_indices = rows.users
    other_indices = rows.items
    if of_items:
        own, other = other, own
        own_indices, other_indices = other_indices, own_indices

    # `new` is (n_touched, n_others). Its values are positions in `rows`, used to sort those like its entries.
    touched, touched_indices = own_indices.unique(return_inverse=True)
    positions = torch.arange(len(rows)).to(touched_indices)
    new = SparseRows.from_pairs(touched_indices, other_indices, positions, (len(touched), len(other.means)))
    weights = (own.noise_precision[own_indices] * other.noise_precision[other_indices])[new.values]
    rows = rows[new.values]
    assert rows.ratings is not None
    ratings = new.with_values(rows.ratings)

    features = as_features(other.means)  # the regression's inputs: the vectors with 1 in place of the bias
    scaled_features = features * other.noise_precision.sqrt()[:, None]
    histories = histories[touched].binarized()
    confidence = own.noise_precision[touched]
    curvature = prior_precision + confidence[:, None] * (histories @ scaled_features.square())
    own.variances[touched] = own.variances[touched].minimum(1 / curvature)

    # With targets of 0, a posterior's mean is its covariance times the prior's precision times the prior's
    # mean. So `posteriors` multiplies any vector by the covariance, if it is passed as that mean.
    histories = histories.with_values(torch.zeros_like(histories.values))
    start = own.means[touched]
    no_draws = torch.zeros_like(start)  # `posteriors` also samples, from these standard normal numbers.
    start_scores = factors(rows.users, rows.items, rows.times)
    probit = factors.probit
    targets = ratings
    # With an ordered-probit likelihood, the targets are the expected latent values behind the ratings.
    for _ in range(FOLD_IN_ROUNDS if probit else 1):
        if probit:  # The latent values depend on the scores, so the two are updated in turn.
            targets = probit.expect(ratings, factors(rows.users, rows.items, rows.times))
        gradient = new.with_values(weights * (targets.values - start_scores)) @ features + prior_gradient
        prior_means = gradient / prior_precision
        move = posteriors(
            histories, scaled_features, confidence, prior_precision, prior_means, no_draws
        ).means
        own.means[touched] = start + move
