"""The stage that runs SVD++'s chain, and keeps the running mean of its draws in the model."""

from operator import attrgetter

import torch
from torch import Tensor

from recmodels.data.indexed import Rows, TrainingData
from recmodels.models.base import Earlier, Metrics, Stage
from recmodels.models.svdpp.factors import Factors, scores_at
from recmodels.models.svdpp.gibbs import best_rotation, both_sides
from recmodels.models.svdpp.probit import as_ratings
from recmodels.models.svdpp.regression import draw_precision
from recmodels.models.svdpp.settings import SVDppSettings
from recmodels.models.svdpp.times import TimeChain, averaging_weights
from recmodels.models.svdpp.updating import absorb
from recmodels.ops import random
from recmodels.ops.state import buffer, zeros

FIRST_NOISE_PRECISION = 2.0
MOST_SWEEPS = 120
_RAMP = 30  # the chain is still settling, so the weights of these first sweeps in the mean rise in a line
# Sampling stops when the running mean's own variance, in standardized ratings, is so small that no number of
# further sweeps would take more than 0.0006 off the RMSE.
_SETTLED, _CHECK_EVERY, _PROBES = 1e-3, 10, 4000

# A row's earlier mean counts as the sweeps that it took, times this power of the share of old ratings.
_STRICTNESS = 8


class GibbsSampler(Stage):
    """Each epoch is one sweep. The model is the running mean of the sweeps after burn-in."""

    def __init__(
        self,
        name: str,
        validates: bool,
        factors: Factors,
        data: TrainingData,
        settings: SVDppSettings,
        earlier: Earlier | None = None,
    ) -> None:
        sweeps = settings.epochs or MOST_SWEEPS
        # An earlier model that was cut short has the rest of its sweeps still to come.
        self.inherited = min(sweeps, int(earlier.model.factors.sweeps)) if earlier else 0
        super().__init__(
            name, max(earlier.shortened(sweeps) if earlier else 0, sweeps - self.inherited), validates
        )
        # A chain of latent values takes longer to settle.
        self.factors, self.burn_in = factors, max(settings.burn_in, self.epochs // 5 if factors.probit else 0)
        self.by_user, self.by_item, self.users, self.items = both_sides(
            data, factors.users.embedding_dim, factors.has_features
        )
        first = FIRST_NOISE_PRECISION if factors.probit is None else 1.0
        self.noise_precision = buffer(torch.full((), first, device=data.device))
        if factors.probit:
            factors.probit.fit(self.by_user.values)
        self.times, rows = None, data.rows
        if factors.times is not None:  # its rows are in the order of `by_item`, whose turn comes last
            self.item_order = self.by_user.numbered().transposed().values
            self.user_order = self.item_order.argsort().int()
            self.times = TimeChain(factors.times, rows[self.item_order])
        # The sweeps that each user's and each item's mean counts as already.
        self.head_starts: list[Tensor] = []
        probes = random.integers(len(rows), 2 * _PROBES, data.device).view(2, -1)
        self.probes, self.probed = (rows.users[probes[0]], rows.items[probes[1]]), zeros(_PROBES)
        self.may_stop = settings.epochs is None and not earlier
        self.variance: Tensor | None = None
        if earlier:
            self.head_starts = [
                self.inherited * share[:, None] ** _STRICTNESS for share in earlier.familiarity
            ]
            self._start_from(earlier, rows)

    def _start_from(self, earlier: Earlier, rows: Rows) -> None:
        """The running mean starts as the earlier model with the new rows taken in, and the chain near it."""
        factors, old = self.factors, earlier.model.factors
        for places, names in (
            (earlier.users, ("users.weight", "user_variance", "user_precision")),
            (earlier.items, ("items.weight", "item_variance", "item_precision", "implicit")),
        ):
            for new_table, old_table in (map(attrgetter(name), (factors, old)) for name in names):
                earlier.carry(places, old_table, new_table.copy_(old_table.mean(0)))
        factors.prior_precision.copy_(old.prior_precision)
        if not factors.probit:
            self.noise_precision = factors.user_precision.median()
            self.users.reliability = factors.user_precision / self.noise_precision
            self.items.reliability = factors.item_precision.clone()
        if self.times is not None:
            self.times.start_from(earlier, rows[self.item_order], self.head_starts)
        if earlier.is_new is not None and earlier.is_new.any():
            absorb(factors, rows[earlier.is_new], self.by_user)
            if self.times is not None and not factors.probit:
                residuals = (
                    self.by_user.values - factors(rows.users, rows.items, rows.times)
                ) * earlier.is_new
                self.times.absorb(residuals[self.item_order], self._noise_precisions())
        self.users.start_near(factors.users.weight, factors.user_variance)
        self.items.start_near(factors.items.weight, factors.item_variance)

    def step(self, epoch: int, batch: int) -> Metrics:
        probit, times, kept = self.factors.probit, self.times, epoch + 1 - self.burn_in
        counted = kept if self.head_starts or kept < 1 else max((kept + 1) / 2, kept - (_RAMP - 1) / 2)
        by_item: Tensor | float = 0.0 if times is None else times.total  # each rating's time terms
        by_user: Tensor | float = 0.0 if times is None else times.total.index_select(0, self.user_order)
        for ratings, moments, side, other in (
            (self.by_user, by_user, self.users, self.items),
            (self.by_item, by_item, self.items, self.users),
        ):
            if probit:
                ratings = probit.draw(ratings, scores_at(ratings, side.vectors, other.vectors) + moments)
            targets = ratings if times is None else ratings.with_values(ratings.values - moments)
            errors = side.draw_vectors(targets, other, self.noise_precision, relaxed=True)
            if not probit:  # whose noise is 1
                side.draw_reliability(self.noise_precision * errors)
            side.draw_implicit()
            side.draw_priors()
        error = (self.items.reliability * errors).sum()
        if not probit:
            self.noise_precision = draw_precision(ratings.n_entries + 1, error + 1)
        metrics = {"loss": error / ratings.n_entries}
        if times is not None:
            residuals = targets.values - scores_at(targets, self.items.vectors, self.users.vectors)
            times.draw(residuals, self._noise_precisions(), counted)
            metrics["time_terms"] = times.total.square().mean().sqrt()
        self._average(counted)
        self.factors.sweeps.fill_(self.inherited + epoch + 1)
        self.variance = None
        if self.may_stop and kept > 0 and kept % _CHECK_EVERY == 0:
            scores = as_ratings(self.factors(*self.probes), probit)
            if kept >= _RAMP:  # how far the last sweeps moved the mean tells how unsure it is
                self.variance = (scores - self.probed).square().mean() * (counted / _CHECK_EVERY - 1)
                self.factors.sweeps.masked_fill_(self.variance < _SETTLED, MOST_SWEEPS)
            self.probed = scores
        return metrics

    def converged(self) -> bool:
        return self.variance is not None and bool(self.variance < _SETTLED)

    def _noise_precisions(self) -> Tensor:
        """Of each entry of `by_item`."""
        items, users = self.by_item.planned("rows", self.by_item.entry_rows), self.by_item.columns
        of_items = (self.noise_precision * self.items.reliability).index_select(0, items)
        return of_items.mul_(self.users.reliability.index_select(0, users))

    def _average(self, counted: float) -> None:
        """Averaging each draw's mean, not the draw, removes most of the sampling noise."""
        factors, users, items = self.factors, self.users, self.items
        user_means, item_means = factors.users.weight, factors.items.weight
        weight, rotation = 1 / max(1, counted), torch.eye(len(users.mean), device=users.mean.device)
        if weight < 1 or self.head_starts:
            rotation = best_rotation(users.agreement(user_means) + items.agreement(item_means))
        for place, (side, means, variances) in enumerate(
            [(users, user_means, factors.user_variance), (items, item_means, factors.item_variance)]
        ):
            own = averaging_weights(counted, self.head_starts[place]) if self.head_starts else weight
            means.lerp_(side.expected @ rotation, own)
            variances.lerp_((side.vectors @ rotation - means).square_(), own)
        factors.user_precision.lerp_(self.noise_precision * users.reliability, weight)
        factors.item_precision.lerp_(items.reliability, weight)
        factors.implicit.lerp_(users.implicit @ rotation, weight)
        factors.prior_mean.lerp_(users.mean_with_features() @ rotation, weight)
        factors.prior_precision.lerp_(1 / (users.precision.reciprocal() @ rotation.square()), weight)
        for side, kept in (users, factors.user_features), (items, factors.item_features):
            if kept is not None and side.features is not None:
                kept.lerp_(side.features.coefficients @ rotation, weight)
