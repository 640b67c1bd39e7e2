"""The training stage that runs SVD++'s Gibbs chain, and keeps the running mean of its draws in the model.

A `Side` is the chain's state for the users or for the items. Each user and item has a vector, whose prior
mean includes SVD++'s implicit-feedback term and a regression on any side features. Each has a *reliability*
too: a rating's noise precision is the global one times the reliabilities of its user and its item.
*Time terms* are biases that depend on a rating's time.
With a `probit`, the likelihood is an ordered probit, in which a rating is a thresholded latent normal value.
"""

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
from recmodels.ops.indexing import multiply_by_taken
from recmodels.ops.shards import entries_of, join_shards, shard_rows, sum_over_processes
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import buffer, zeros

# The constants in this file were chosen empirically. They trade the number of sweeps against the error.
_MAX_SWEEPS = 120
_INITIAL_NOISE_PRECISION = 2.0
# The chain still drifts after burn-in, so the weights of this many sweeps in the mean rise linearly.
_RAMP_SWEEPS = 30
# Convergence is checked at intervals, by how far the predictions for some random pairs, the probes, move.
_SWEEPS_PER_CHECK = 10
_N_PROBES = 4000
# In a warm start, a user's or an item's earlier mean counts as the earlier model's sweeps, times this power
# of the fraction of its ratings that that model saw. The power is high, so a few new ratings outdate it.
_HEAD_START_EXPONENT = 8


class _Schedule(NamedTuple):
    """How far draws are over-relaxed, and when the chain stops.

    Attributes:
        vector_relaxation: The correlation of successive draws of the users' and the items' vectors.
        implicit_relaxation: The same for the coefficients of the implicit terms and of the features.
        max_variance: The chain stops once the variance of its mean's standardized predictions is below this.
    """

    vector_relaxation: float
    implicit_relaxation: float
    max_variance: float


# At this variance, no number of further sweeps would take more than 0.0006 off the standardized RMSE.
_USUAL_SCHEDULE = _Schedule(vector_relaxation=-0.8, implicit_relaxation=0.0, max_variance=1e-3)
# Stronger relaxation makes the mean converge sooner and the precisions later, which large data can afford.
# The limit is higher because the variance is measured as if draws were independent, which overestimates it.
_LARGE_DATA_SCHEDULE = _Schedule(vector_relaxation=-0.95, implicit_relaxation=-0.5, max_variance=1.5e-3)
_LARGE_DATA_RATINGS = 4_000_000
_PRIOR_SETTLING_SWEEPS = 15  # By then the priors' precisions are near their final values.


class GibbsSampler(Stage):
    """Runs one sweep in each epoch. The model is the running mean of the sweeps after burn-in.

    Attributes:
        factors: The model's parameters, which hold that running mean.
        target_sweeps: The most sweeps that the model is to rest on, including inherited ones.
        inherited_sweeps: The sweeps that the earlier model of a warm start brings along.
        by_user: The ratings of this process's users, with a row for each. `by_item` is the same for items.
        head_starts: In a warm start, the (n_users, 1) and the (n_items, 1) numbers of sweeps that the
            earlier means count as. Otherwise it is empty.
        is_settled: Whether `target_sweeps` is already known to be enough for convergence.
        times: The sampler of the time terms, or None. Its `chains` has one for each time resolution in use.
        may_stop: Whether the chain stops as soon as it has converged.
        probed: (n_probes,), the probes' predicted ratings at the last check.
        variance: The variance of the running mean's predictions, if the last sweep measured it.
    """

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
        is_recent = earlier is not None and not earlier.is_outdated  # Few of the ratings are new to it.
        # If the earlier chain converged on nearly the same data, its number of sweeps is known to be enough.
        self.is_settled = bool(is_recent and old and old.is_settled and not settings.epochs)
        if old and self.is_settled:
            self.target_sweeps = int(old.sweeps)
        else:
            self.target_sweeps = settings.epochs or _MAX_SWEEPS
        self.inherited_sweeps = min(self.target_sweeps, int(old.sweeps)) if old else 0
        epochs = max(
            earlier.shortened(self.target_sweeps) if earlier else 0,  # More new ratings need more sweeps.
            self.target_sweeps - self.inherited_sweeps,  # The earlier fit may have been cut short.
            min(self.target_sweeps, 2 * settings.burn_in),
        )
        super().__init__(name, epochs, validates)
        self.factors = factors
        self.burn_in = settings.burn_in
        if factors.probit:  # A chain with latent values takes longer to reach its distribution.
            self.burn_in = max(self.burn_in, self.epochs // 5)
        self.schedule = _USUAL_SCHEDULE
        self.may_stop = settings.epochs is None and not is_recent

        rows = data.rows
        self.keeps_freed_memory = data.device.type == "cpu" and len(rows) >= _LARGE_DATA_RATINGS
        self.times = None if factors.times is None else TimeChain(factors.times, rows)
        self.by_user, self.by_item, self.users, self.items = both_sides(
            data, factors.users.embedding_dim, factors.has_features
        )
        noise_precision = _INITIAL_NOISE_PRECISION if factors.probit is None else 1.0
        self.noise_precision = buffer(torch.full((), noise_precision, device=data.device))
        if factors.probit:
            factors.probit.fit(self.by_user.values)

        # A probe is the user of one random rating and the item of another.
        positions = random.integers(len(rows), 2 * _N_PROBES, data.device).view(2, -1)
        self.probes = rows.users[positions[0]], rows.items[positions[1]]
        self.probed = zeros(_N_PROBES)
        self.variance: Tensor | None = None

        self.head_starts: list[Tensor] = []
        if earlier:
            self.head_starts = [
                self.inherited_sweeps * fraction[:, None] ** _HEAD_START_EXPONENT
                for fraction in earlier.seen_fractions
            ]
            self._start_from(earlier, rows)
        self._keep_shards()

    def _keep_shards(self) -> None:
        """Keep only the ratings that this process needs: those of its own users, and of its own items."""
        self.n_ratings = self.by_user.n_entries
        self.user_entries = entries_of(self.by_user, self.users.shard)
        self.item_entries = entries_of(self.by_item, self.items.shard)
        if self.times is not None and self.times.chains:
            # For each entry of `by_item`, this is the position of the same rating in `by_user`.
            positions_by_item = self.by_user.numbered().transposed().values
            self.times.keep_shards(self.user_entries, positions_by_item[self.item_entries])
        self.by_user = shard_rows(self.by_user, self.users.shard)
        self.by_item = shard_rows(self.by_item, self.items.shard)

    def _start_from(self, earlier: Earlier, rows: Rows) -> None:
        """Start the running mean as the earlier model, updated with the new rows, and the chain near it."""
        factors = self.factors
        old = earlier.model.factors
        for old_indices, names in (
            (earlier.users, ("users.weight", "user_variance", "user_precision")),
            (earlier.items, ("items.weight", "item_variance", "item_precision", "implicit")),
        ):
            for table_of in map(attrgetter, names):
                table_of(factors).copy_(table_of(old).mean(0))  # New users and items keep this average.
                earlier.carry(old_indices, table_of(old), table_of(factors))
        factors.prior_precision.copy_(old.prior_precision)
        if not factors.probit:
            self.noise_precision = factors.user_precision.median()
            self.users.reliability = factors.user_precision / self.noise_precision
            self.items.reliability = factors.item_precision.clone()
        if self.times is not None:
            self.times.start_from(earlier, rows, self.head_starts)
        if earlier.is_new is not None:
            self._absorb_new_rows(rows[earlier.is_new], earlier.is_new)
        self.users.start_near(factors.users.weight, factors.user_variance)
        self.items.start_near(factors.items.weight, factors.item_variance)

    def _absorb_new_rows(self, new_rows: Rows, is_new: Tensor) -> None:
        """Update the vectors, then the time terms, for `new_rows`. `is_new` is their (n_ratings,) mask."""
        if not len(new_rows):
            return
        absorb(self.factors, new_rows, self.by_user)
        if self.times is None or self.factors.probit:
            return
        ratings = self.by_user.values
        new_residuals = ratings[is_new] - self.factors(new_rows.users, new_rows.items, new_rows.times)
        residuals = torch.zeros_like(ratings).masked_scatter_(is_new, new_residuals)
        precisions = self.by_user.at_entries(self.noise_precision * self.users.reliability)
        self._scale_by_item_reliability(precisions)
        self.times.absorb(residuals, precisions)

    def step(self, epoch: int, batch: int) -> Metrics:
        n_averaged = epoch + 1 - self.burn_in  # It includes this sweep, and is 0 or less during burn-in.
        # This is the sum of the weights of the sweeps in the mean, in units of this sweep's weight.
        total_weight: float = n_averaged
        if n_averaged >= 1 and not self.head_starts:
            during_ramp = (n_averaged + 1) / 2
            after_ramp = n_averaged - (_RAMP_SWEEPS - 1) / 2
            total_weight = max(during_ramp, after_ramp)

        has_stable_priors = epoch >= (self.burn_in if self.head_starts else _PRIOR_SETTLING_SWEEPS)
        is_large = self.n_ratings >= _LARGE_DATA_RATINGS
        self.schedule = _LARGE_DATA_SCHEDULE if is_large and has_stable_priors else _USUAL_SCHEDULE

        user_targets = self._targets(of_items=False)
        self._draw_side(user_targets, self.users, self.items)
        self._draw_side(self._targets(of_items=True), self.items, self.users)
        if self.factors.probit:  # The scores have moved, so the latent values must be drawn again.
            user_targets = self._targets(of_items=False)
        metrics = self._draw_noise_and_time_terms(user_targets, total_weight)

        self._average(total_weight)
        self.factors.sweeps.fill_(min(self.target_sweeps, self.inherited_sweeps + epoch + 1))
        self.factors.is_settled.fill_(self.is_settled)
        self.variance = None
        if self.may_stop and n_averaged > 0 and n_averaged % _SWEEPS_PER_CHECK == 0:
            ratings = as_ratings(self.factors(*self.probes), self.factors.probit)
            if n_averaged >= _RAMP_SWEEPS:
                # If k of n independent draws moved their mean by d, its variance is about d^2 (n / k - 1).
                squared_move = (ratings - self.probed).square().mean()
                self.variance = squared_move * (total_weight / _SWEEPS_PER_CHECK - 1)
                self.factors.is_settled.copy_(self.variance < self.schedule.max_variance)
            self.probed = ratings
        return metrics

    def converged(self) -> bool:
        return self.variance is not None and bool(self.variance < self.schedule.max_variance)

    def _targets(self, of_items: bool) -> SparseRows:
        """Return what one side's vectors must explain: the ratings minus their time terms.

        With a probit, newly drawn latent values replace the ratings.
        """
        ratings = self.by_item if of_items else self.by_user
        time_terms = None if self.times is None else self.times.total(of_items)
        probit = self.factors.probit
        if probit:
            side = self.items if of_items else self.users
            other = self.users if of_items else self.items
            entries = self.item_entries if of_items else self.user_entries
            scores = scores_at(ratings, side.vectors[side.shard], other.vectors)
            if time_terms is not None:
                scores += time_terms
            # Every process draws for all the ratings, so that their generators stay in step.
            uniform = random.uniform_like(self.noise_precision.expand(self.n_ratings))
            ratings = probit.draw(ratings, scores, uniform[entries])
        if time_terms is None:
            return ratings
        return ratings.with_values(torch.sub(ratings.values, time_terms, out=time_terms))

    def _draw_side(self, targets: SparseRows, side: Side, other: Side) -> None:
        side.draw_vectors(targets, other, self.noise_precision, self.schedule.vector_relaxation)
        side.draw_implicit(self.schedule.implicit_relaxation)
        side.draw_priors()

    def _draw_noise_and_time_terms(self, targets: SparseRows, total_weight: float) -> Metrics:
        """Draw both from the residuals of the users' `targets`, so that those are computed only once."""
        users = self.users
        items = self.items
        learns_noise = not self.factors.probit  # A probit's noise has a fixed variance of 1.
        residuals = scores_at(targets, users.vectors[users.shard], items.vectors)
        torch.sub(targets.values, residuals, out=residuals)
        squares = residuals.square()
        if learns_noise:
            user_errors = targets.row_sums(self._scale_by_item_reliability(squares))
            user_errors = join_shards(user_errors, users.shard, len(users.vectors))
            users.draw_reliability(self.noise_precision * user_errors)
        weights = targets.at_entries(users.reliability[users.shard])
        torch.square(residuals, out=squares)  # The users' errors above may have scaled them in place.
        item_errors = sum_over_processes(targets.column_sums(squares.mul_(weights)))
        del squares  # Drawing the time terms needs this memory.
        if learns_noise:
            items.draw_reliability(self.noise_precision * item_errors)
        total_error = items.reliability @ item_errors
        if learns_noise:  # The prior counts as one rating with a squared error of 1.
            self.noise_precision = draw_precision(self.n_ratings + 1, total_error + 1)
        metrics = {"loss": total_error / self.n_ratings}
        if self.times is not None and self.times.chains:
            precisions = self._scale_by_item_reliability(weights).mul_(self.noise_precision)
            self.times.draw(residuals, precisions, total_weight)
            metrics["time_terms"] = self.times.prior_std()
        return metrics

    def _scale_by_item_reliability(self, entries: Tensor) -> Tensor:
        """Multiply a value for each entry of `by_user` by the reliability of its item, in place."""
        return multiply_by_taken(entries, self.items.reliability, self.by_user.columns)

    def _average(self, total_weight: float) -> None:
        """Add this sweep to the running means in the model, after rotating it to match them.

        It averages the vectors' conditional means, `expected`, and not their draws (Rao-Blackwellization),
        which removes most of the sampling noise. During burn-in, the model is the latest sweep, except in a
        warm start.
        """
        factors = self.factors
        users = self.users
        items = self.items
        user_means = factors.users.weight
        item_means = factors.items.weight
        weight = 1 / max(1, total_weight)
        rotation = torch.eye(len(users.mean), device=users.mean.device)
        if weight < 1 or self.head_starts:
            # Scores are invariant to rotation, so draws drift. This solves the orthogonal Procrustes problem,
            # for which an `agreement` is the cross products of a side's vectors with their running means.
            rotation = best_rotation(users.agreement(user_means) + items.agreement(item_means))

        sides = (users, user_means, factors.user_variance), (items, item_means, factors.item_variance)
        for index, (side, means, variances) in enumerate(sides):
            row_weights: Tensor | float = weight
            if self.head_starts:
                row_weights = averaging_weights(total_weight, self.head_starts[index])
            means.lerp_(side.expected @ rotation, row_weights)
            variances.lerp_((side.vectors @ rotation).sub_(means).square_(), row_weights)

        factors.user_precision.lerp_(self.noise_precision * users.reliability, weight)
        factors.item_precision.lerp_(items.reliability, weight)
        factors.implicit.lerp_(users.implicit @ rotation, weight)
        factors.prior_mean.lerp_(users.mean_with_features() @ rotation, weight)
        prior_variance = users.precision.reciprocal() @ rotation.square()
        factors.prior_precision.lerp_(1 / prior_variance, weight)
        for side, mean_coefficients in (users, factors.user_features), (items, factors.item_features):
            if mean_coefficients is not None and side.features is not None:
                mean_coefficients.lerp_(side.features.coefficients @ rotation, weight)
