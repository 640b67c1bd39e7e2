"""New rows into a trained SVD++, by one Bayesian step for each user and item that they touch."""

import torch
from torch import Tensor

from recmodels.data.indexed import Rows
from recmodels.models.change import Change
from recmodels.models.cold_start import vectors_from_attributes
from recmodels.models.svdpp.factors import Factors, as_features, implicit_weights
from recmodels.models.svdpp.probit import FOLD_IN_ROUNDS
from recmodels.ops.least_squares import posteriors
from recmodels.ops.sparse import SparseRows


def take_in(factors: Factors, change: Change) -> None:
    """`factors` has room for the new users and items already."""
    users, items = factors.users.weight, factors.items.weight
    for means, variances, precision, counts, attributes in (
        (users, factors.user_variance, factors.user_precision, change.user_counts, change.user_attributes),
        (items, factors.item_variance, factors.item_precision, change.item_counts, change.item_attributes),
    ):
        is_trained, is_blank = counts > 0, (counts == 0) & ((precision == 0) | (attributes is not None))
        expected, spread = vectors_from_attributes(attributes, means, counts)
        means[is_blank], variances[is_blank] = expected[is_blank], spread + variances[is_trained].mean(0)
        precision[is_blank] = precision[is_trained].median()
    if not len(rows := change.rows):
        return

    # A user's prior moves with their implicit term. One who had no row starts from the prior.
    touched, histories = rows.users.unique(), change.histories
    now, before = (
        implicit_weights(part[touched]) @ factors.implicit for part in (change.histories, change.earlier)
    )
    users[touched[change.user_counts[touched] == 0]] = factors.prior_mean
    absorb(factors, rows, histories, factors.prior_precision * (now - before))


def absorb(factors: Factors, rows: Rows, ratings: SparseRows, user_prior_rhs: Tensor | float = 0.0) -> None:
    """Move the users and then the items of the new `rows`, which are among all the `ratings`."""
    by_item, items = ratings.transposed(), factors.items.weight
    is_rated = by_item.degrees() > 0
    spread = items[is_rated].var(0, correction=0) + factors.item_variance[is_rated].mean(0)
    _step(factors, rows, ratings, factors.prior_precision, user_prior_rhs, of_items=False)
    _step(factors, rows, by_item, 1 / spread, 0.0, of_items=True)


def _step(
    factors: Factors,
    rows: Rows,
    histories: SparseRows,
    prior_precision: Tensor,
    prior_rhs: Tensor | float,
    of_items: bool,
) -> None:
    """Move each touched vector by its posterior covariance times the gradient of its new rows' likelihood."""
    sides = [
        (rows.users, factors.users.weight, factors.user_precision, factors.user_variance),
        (rows.items, factors.items.weight, factors.item_precision, factors.item_variance),
    ]
    (owners, own, own_noise, variances), (partners, others, others_noise, _) = (
        sides[::-1] if of_items else sides
    )
    touched, places = owners.unique(return_inverse=True)
    features = as_features(others)
    weighted = features * others_noise.sqrt()[:, None]
    new = SparseRows.from_pairs(
        places, partners, torch.arange(len(rows)).to(places), (len(touched), len(others))
    )
    weights = own_noise[owners] * others_noise[partners]
    prior_rhs = torch.zeros_like(own[touched]) + prior_rhs
    histories, confidence = histories[touched].flags(), own_noise[touched]
    curvature = prior_precision + confidence[:, None] * (histories @ weighted.square())
    variances[touched] = variances[touched].minimum(1 / curvature)
    # With targets of 0, a posterior's mean is its covariance times the prior's precision and mean.
    histories = histories.with_values(torch.zeros_like(histories.values))
    no_noise = torch.zeros_like(prior_rhs)
    start, rows, weights = own[touched], rows[new.values], weights[new.values]
    assert rows.ratings is not None
    scores, targets = factors(rows.users, rows.items, rows.times), new.with_values(rows.ratings)
    # With a probit, the latent values follow the scores, as in `SVDpp.fold_in`.
    for _ in range(FOLD_IN_ROUNDS if (probit := factors.probit) else 1):
        wanted = probit.expect(targets, factors(rows.users, rows.items, rows.times)) if probit else targets
        rhs = new.with_values(weights * (wanted.values - scores)) @ features + prior_rhs
        own[touched] = (
            start
            + posteriors(
                histories, weighted, confidence, prior_precision, rhs / prior_precision, no_noise
            ).means
        )
