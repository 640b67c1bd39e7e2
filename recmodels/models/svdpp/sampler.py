"""The stage that runs SVD++'s Gibbs chain, and keeps the running mean of its draws in the model."""

from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from recmodels.data.indexed import Rows, TrainingData
from recmodels.models.base import Metrics, Stage
from recmodels.models.earlier import Earlier
from recmodels.models.svdpp.factors import Factors, scores_at
from recmodels.models.svdpp.gibbs import Side, best_rotation, both_sides
from recmodels.models.svdpp.probit import as_ratings
from recmodels.models.svdpp.regression import draw_precision
from recmodels.models.svdpp.settings import SVDppSettings
from recmodels.models.svdpp.times import TimeChain, averaging_weights
from recmodels.models.svdpp.updating import absorb
from recmodels.ops import random
from recmodels.ops.shards import entries_of, join_shards, shard_rows, sum_over_processes
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import buffer, zeros

FIRST_NOISE_PRECISION = 2.0
MAX_SWEEPS = 120
_RAMP = 30  # the chain is still settling, so the weights of these first sweeps in the mean rise in a line
# The variance of the running mean is measured on some random pairs, the probes.
_SWEEPS_PER_CHECK = 10
_N_PROBES = 4000
# In a warm start, a row's earlier mean counts as the sweeps that it took, times this power of the fraction of
# its ratings that are old.
_STRICTNESS = 8

_MANY_RATINGS = 4_000_000
_SETTLING_SWEEPS = 15  # after which the priors' precisions are near their final values


class _Pace(NamedTuple):
    """How far draws are over-relaxed, and the variance of the running mean at which the chain stops."""

    vectors: float
    implicit: float
    settled_variance: float


# Sampling stops when the running mean's own variance, in standardized ratings, is so small that no number of
# further sweeps would take more than 0.0006 off the RMSE.
_USUAL_PACE = _Pace(-0.8, 0.0, 1e-3)
# Stronger relaxation settles the mean sooner and the precisions later, which many ratings can afford. The
# variance is then overestimated, since it is measured as if the draws were independent.
_QUICK_PACE = _Pace(-0.95, -0.5, 1.5e-3)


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
        old = earlier.model.factors if earlier else None
        is_current = earlier is not None and not earlier.is_outdated
        # Whether the earlier chain had settled, so that its number of sweeps is known to be enough.
        self.is_settled = bool(is_current and old and old.is_settled and not settings.epochs)
        self.sweeps = int(old.sweeps) if old and self.is_settled else settings.epochs or MAX_SWEEPS
        self.inherited_sweeps = min(self.sweeps, int(old.sweeps)) if old else 0
        epochs = max(
            earlier.shortened(self.sweeps) if earlier else 0,
            self.sweeps - self.inherited_sweeps,  # those of an earlier model that was cut short
            min(self.sweeps, 2 * settings.burn_in),
        )
        super().__init__(name, epochs, validates)
        self.factors = factors
        # A chain of latent values takes longer to settle.
        self.burn_in = max(settings.burn_in, self.epochs // 5 if factors.probit else 0)
        self.pace = _USUAL_PACE
        self.may_stop = settings.epochs is None and not is_current

        rows = data.rows
        self.times = None if factors.times is None else TimeChain(factors.times, rows)
        self.by_user, self.by_item, self.users, self.items = both_sides(
            data, factors.users.embedding_dim, factors.has_features
        )
        noise_precision = FIRST_NOISE_PRECISION if factors.probit is None else 1.0
        self.noise_precision = buffer(torch.full((), noise_precision, device=data.device))
        if factors.probit:
            factors.probit.fit(self.by_user.values)

        chosen = random.integers(len(rows), 2 * _N_PROBES, data.device).view(2, -1)
        self.probes = rows.users[chosen[0]], rows.items[chosen[1]]
        self.probed = zeros(_N_PROBES)  # the probes' ratings at the last check
        self.variance: Tensor | None = None  # of the running mean, if the last sweep has measured it

        # The sweeps that each user's and each item's mean counts as already.
        self.head_starts: list[Tensor] = []
        if earlier:
            self.head_starts = [
                self.inherited_sweeps * fraction[:, None] ** _STRICTNESS
                for fraction in earlier.seen_fractions
            ]
            self._start_from(earlier, rows)
        self._keep_shards()

    def _keep_shards(self) -> None:
        """Of the ratings, this process needs those of its own users and those of its own items."""
        self.n_ratings = self.by_user.n_entries
        self.user_entries = entries_of(self.by_user, self.users.shard)
        self.item_entries = entries_of(self.by_item, self.items.shard)
        if self.times is not None and self.times.chains:
            positions_by_item = self.by_user.numbered().transposed().values
            self.times.keep(self.user_entries, positions_by_item[self.item_entries])
        self.by_user = shard_rows(self.by_user, self.users.shard)
        self.by_item = shard_rows(self.by_item, self.items.shard)

    def _start_from(self, earlier: Earlier, rows: Rows) -> None:
        """The running mean starts as the earlier model with the new rows taken in, and the chain near it."""
        factors = self.factors
        old = earlier.model.factors
        for old_indices, names in (
            (earlier.users, ("users.weight", "user_variance", "user_precision")),
            (earlier.items, ("items.weight", "item_variance", "item_precision", "implicit")),
        ):
            for table_of in map(attrgetter, names):
                table_of(factors).copy_(table_of(old).mean(0))  # for the rows that are new
                earlier.carry(old_indices, table_of(old), table_of(factors))
        factors.prior_precision.copy_(old.prior_precision)
        if not factors.probit:
            self.noise_precision = factors.user_precision.median()
            self.users.reliability = factors.user_precision / self.noise_precision
            self.items.reliability = factors.item_precision.clone()
        if self.times is not None:
            self.times.start_from(earlier, rows, self.head_starts)
        if earlier.is_new is not None and len(new := rows[earlier.is_new]):
            absorb(factors, new, self.by_user)
            if self.times is not None and not factors.probit:
                new_residuals = self.by_user.values[earlier.is_new] - factors(new.users, new.items, new.times)
                residuals = torch.zeros_like(self.by_user.values).masked_scatter_(
                    earlier.is_new, new_residuals
                )
                of_users = self.by_user.at_entries(self.noise_precision * self.users.reliability)
                self.times.absorb(residuals, of_users.mul_(self._item_reliabilities()))
        self.users.start_near(factors.users.weight, factors.user_variance)
        self.items.start_near(factors.items.weight, factors.item_variance)

    def step(self, epoch: int, batch: int) -> Metrics:
        n_kept = epoch + 1 - self.burn_in
        # The sum of the weights of the sweeps in the mean, where that of this one is 1.
        n_counted: float = n_kept
        if n_kept >= 1 and not self.head_starts:
            n_counted = max((n_kept + 1) / 2, n_kept - (_RAMP - 1) / 2)

        has_settled_priors = epoch >= (self.burn_in if self.head_starts else _SETTLING_SWEEPS)
        self.pace = _QUICK_PACE if self.n_ratings >= _MANY_RATINGS and has_settled_priors else _USUAL_PACE

        user_targets = self._targets(of_items=False)
        self._draw_side(user_targets, self.users, self.items)
        self._draw_side(self._targets(of_items=True), self.items, self.users)
        if self.factors.probit:  # latent values belong to the scores that they were drawn for
            user_targets = self._targets(of_items=False)
        metrics = self._draw_noise_and_time_terms(user_targets, n_counted)

        self._average(n_counted)
        self.factors.sweeps.fill_(min(self.sweeps, self.inherited_sweeps + epoch + 1))
        self.factors.is_settled.fill_(self.is_settled)
        self.variance = None
        if self.may_stop and n_kept > 0 and n_kept % _SWEEPS_PER_CHECK == 0:
            ratings = as_ratings(self.factors(*self.probes), self.factors.probit)
            if n_kept >= _RAMP:  # how far the last sweeps moved the mean tells how unsure it is
                self.variance = (ratings - self.probed).square().mean() * (n_counted / _SWEEPS_PER_CHECK - 1)
                self.factors.is_settled.copy_(self.variance < self.pace.settled_variance)
            self.probed = ratings
        return metrics

    def converged(self) -> bool:
        return self.variance is not None and bool(self.variance < self.pace.settled_variance)

    def _targets(self, of_items: bool) -> SparseRows:
        """What one side's vectors are to explain: the ratings or their latent values, less the time terms."""
        ratings = self.by_item if of_items else self.by_user
        time_terms = None if self.times is None else self.times.total(of_items)
        if probit := self.factors.probit:
            side, other = (self.items, self.users) if of_items else (self.users, self.items)
            scores = scores_at(ratings, side.vectors[side.shard], other.vectors)
            if time_terms is not None:
                scores += time_terms
            # Every process draws for all ratings, so that their generators stay in step.
            uniform = random.uniform_like(self.noise_precision.expand(self.n_ratings))
            ratings = probit.draw(
                ratings, scores, uniform[self.item_entries if of_items else self.user_entries]
            )
        if time_terms is None:
            return ratings
        return ratings.with_values(torch.sub(ratings.values, time_terms, out=time_terms))

    def _draw_side(self, targets: SparseRows, side: Side, other: Side) -> None:
        side.draw_vectors(targets, other, self.noise_precision, self.pace.vectors)
        side.draw_implicit(self.pace.implicit)
        side.draw_priors()

    def _draw_noise_and_time_terms(self, targets: SparseRows, n_counted: float) -> Metrics:
        """Both follow from the residuals of the users' `targets`, which take one pass to find."""
        users, items = self.users, self.items
        learns_noise = not self.factors.probit  # whose noise is always 1
        residuals = scores_at(targets, users.vectors[users.shard], items.vectors)
        torch.sub(targets.values, residuals, out=residuals)
        squares = residuals.square()
        if learns_noise:
            errors = targets.row_sums(self._item_reliabilities().mul_(squares))
            users.draw_reliability(
                self.noise_precision * join_shards(errors, users.shard, len(users.vectors))
            )
        weights = targets.at_entries(users.reliability[users.shard])
        errors = sum_over_processes(targets.column_sums(squares.mul_(weights)))
        if learns_noise:
            items.draw_reliability(self.noise_precision * errors)
        total_error = items.reliability @ errors
        if learns_noise:  # its prior counts as one rating with a squared error of 1
            self.noise_precision = draw_precision(self.n_ratings + 1, total_error + 1)
        metrics = {"loss": total_error / self.n_ratings}
        if self.times is not None and self.times.chains:
            weights.mul_(self._item_reliabilities()).mul_(self.noise_precision)
            self.times.draw(residuals, weights, n_counted)
            metrics["time_terms"] = self.times.spread()
        return metrics

    def _item_reliabilities(self) -> Tensor:
        """For each entry of `by_user`."""
        return self.items.reliability.index_select(0, self.by_user.columns)

    def _average(self, n_counted: float) -> None:
        """Averaging each draw's mean, and not the draw, removes most of the sampling noise."""
        factors, users, items = self.factors, self.users, self.items
        user_means, item_means = factors.users.weight, factors.items.weight
        weight = 1 / max(1, n_counted)
        rotation = torch.eye(len(users.mean), device=users.mean.device)
        if weight < 1 or self.head_starts:
            rotation = best_rotation(users.agreement(user_means) + items.agreement(item_means))
        sides = (users, user_means, factors.user_variance), (items, item_means, factors.item_variance)
        for number, (side, means, variances) in enumerate(sides):
            row_weights = (
                averaging_weights(n_counted, self.head_starts[number]) if self.head_starts else weight
            )
            means.lerp_(side.expected @ rotation, row_weights)
            variances.lerp_((side.vectors @ rotation).sub_(means).square_(), row_weights)
        factors.user_precision.lerp_(self.noise_precision * users.reliability, weight)
        factors.item_precision.lerp_(items.reliability, weight)
        factors.implicit.lerp_(users.implicit @ rotation, weight)
        factors.prior_mean.lerp_(users.mean_with_features() @ rotation, weight)
        factors.prior_precision.lerp_(1 / (users.precision.reciprocal() @ rotation.square()), weight)
        for side, mean_coefficients in (users, factors.user_features), (items, factors.item_features):
            if mean_coefficients is not None and side.features is not None:
                mean_coefficients.lerp_(side.features.coefficients @ rotation, weight)
