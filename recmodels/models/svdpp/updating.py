"""New rows into a trained SVD++, by one Bayesian step for each user and item that they touch."""

import torch
from torch import Tensor

from recmodels.data.indexed import Rows
from recmodels.models.change import Change, from_attributes
from recmodels.models.svdpp.factors import Factors, as_features, implicit_weights
from recmodels.models.svdpp.probit import FOLD_IN_ROUNDS
from recmodels.ops.least_squares import normal_equations, solve
from recmodels.ops.sparse import SparseRows


def take_in(factors: Factors, change: Change) -> None:
    """`factors` has room for the new users and items already."""
    users, items = factors.users.weight, factors.items.weight
    for means, variances, precision, counts, attributes in (
        (users, factors.user_variance, factors.user_precision, change.user_counts, change.user_attributes),
        (items, factors.item_variance, factors.item_precision, change.item_counts, change.item_attributes),
    ):
        is_trained, is_blank = counts > 0, (counts == 0) & ((precision == 0) | (attributes is not None))
        expected, spread = from_attributes(attributes, means, counts)
        means[is_blank], variances[is_blank] = expected[is_blank], spread + variances[is_trained].mean(0)
        precision[is_blank] = precision[is_trained].median()
    if not len(rows := change.rows):
        return

    # A user's prior moves with their implicit term. One who had no row starts from the prior.
    touched, histories = rows.users.unique(), change.histories.matrix
    own = change.histories[touched]
    now, before = (
        implicit_weights(part.matrix) @ factors.implicit
        for part in (own, own.where(own.places < change.first_place))
    )
    users[touched[change.user_counts[touched] == 0]] = factors.prior_mean
    shift = factors.prior_precision * (now - before)
    noise = factors.user_precision, factors.item_precision
    _step(
        factors,
        rows,
        histories,
        (users, items),
        noise,
        factors.prior_precision,
        shift,
        factors.user_variance,
        False,
    )
    spread = items[change.item_counts > 0].var(0, correction=0) + factors.item_variance[
        change.item_counts > 0
    ].mean(0)
    _step(
        factors,
        rows,
        histories.transposed(),
        (items, users),
        noise[::-1],
        1 / spread,
        0.0,
        factors.item_variance,
        True,
    )


def _step(
    factors: Factors,
    rows: Rows,
    histories: SparseRows,
    vectors: tuple[Tensor, Tensor],
    noise_precisions: tuple[Tensor, Tensor],
    prior_precision: Tensor,
    prior_rhs: Tensor | float,
    variances: Tensor,
    of_items: bool,
) -> None:
    """Move each touched vector by its posterior covariance times the gradient of its new rows' likelihood."""
    (own, others), (own_noise, others_noise) = vectors, noise_precisions
    assert rows.ratings is not None
    owners, partners = (rows.items, rows.users) if of_items else (rows.users, rows.items)
    touched, places = owners.unique(return_inverse=True)
    features = as_features(others)
    grams = normal_equations(histories[touched].flags(), features * others_noise.sqrt()[:, None])
    precision = (
        torch.cat([gram for _, gram, _ in grams])
        .mul_(own_noise[touched, None, None])
        .add_(prior_precision.diag())
    )
    variances[touched] = variances[touched].minimum(1 / precision.diagonal(dim1=1, dim2=2))
    start, new = (
        own[touched],
        SparseRows.from_pairs(
            places, partners, torch.arange(len(rows)).to(places), (len(touched), len(others))
        ),
    )
    rows, weights = rows[new.values], (own_noise[owners] * others_noise[partners])[new.values]
    scores = factors(rows.users, rows.items, rows.times)
    targets = new.with_values(rows.ratings)  # type: ignore[arg-type]
    # With a probit, the latent values follow the scores, as in `SVDpp.fold_in`.
    latent = scores
    for _ in range(FOLD_IN_ROUNDS if factors.probit else 1):
        wanted = factors.probit.expect(targets, latent) if factors.probit else targets
        rhs = new.with_values(weights * (wanted.values - scores)) @ features + prior_rhs
        own[touched] = start + solve(precision.clone(), rhs)
        latent = factors(rows.users, rows.items, rows.times)
