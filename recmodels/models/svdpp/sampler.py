"""The stage that runs SVD++'s chain, and keeps the running mean of its draws in the model."""

from operator import attrgetter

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
from recmodels.ops.shards import entries_of, shard_rows
from recmodels.ops.sparse import SparseRows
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
        old = earlier.model.factors if earlier else None
        self.is_settled = bool(
            earlier and not earlier.is_outdated and old and old.is_settled and not settings.epochs
        )
        self.sweeps = int(old.sweeps) if old and self.is_settled else settings.epochs or MOST_SWEEPS
        # An earlier model that was cut short has the rest of its sweeps still to come.
        self.inherited = min(self.sweeps, int(old.sweeps)) if old else 0
        least = min(self.sweeps, 2 * settings.burn_in)
        super().__init__(
            name,
            max(earlier.shortened(self.sweeps) if earlier else 0, self.sweeps - self.inherited, least),
            validates,
        )
        # A chain of latent values takes longer to settle.
        self.factors, self.burn_in = factors, max(settings.burn_in, self.epochs // 5 if factors.probit else 0)
        rows = data.rows
        self.times = None if factors.times is None else TimeChain(factors.times, rows)
        self.by_user, self.by_item, self.users, self.items = both_sides(
            data, factors.users.embedding_dim, factors.has_features
        )
        first = FIRST_NOISE_PRECISION if factors.probit is None else 1.0
        self.noise_precision = buffer(torch.full((), first, device=data.device))
        if factors.probit:
            factors.probit.fit(self.by_user.values)
        # The sweeps that each user's and each item's mean counts as already.
        self.head_starts: list[Tensor] = []
        probes = random.integers(len(rows), 2 * _PROBES, data.device).view(2, -1)
        self.probes, self.probed = (rows.users[probes[0]], rows.items[probes[1]]), zeros(_PROBES)
        self.may_stop = settings.epochs is None and (not earlier or earlier.is_outdated)
        self.variance: Tensor | None = None
        if earlier:
            self.head_starts = [
                self.inherited * share[:, None] ** _STRICTNESS for share in earlier.seen_fractions
            ]
            self._start_from(earlier, rows)
        self._keep_share()

    def _keep_share(self) -> None:
        """Of the ratings, this process needs those of its own users and those of its own items."""
        by_user, by_item, self.n_ratings = self.by_user, self.by_item, self.by_user.n_entries
        self.entries = entries_of(by_user, self.users.share), entries_of(by_item, self.items.share)
        if self.times is not None and self.times.chains:
            self.times.keep(self.entries[0], by_user.numbered().transposed().values[self.entries[1]])
        self.by_user, self.by_item = (
            shard_rows(by_user, self.users.share),
            shard_rows(by_item, self.items.share),
        )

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
            self.times.start_from(earlier, rows, self.head_starts)
        if earlier.is_new is not None and len(new := rows[earlier.is_new]):
            absorb(factors, new, self.by_user)
            if self.times is not None and not factors.probit:
                residuals = torch.zeros_like(self.by_user.values)
                residuals[earlier.is_new] = self.by_user.values[earlier.is_new] - factors(
                    new.users, new.items, new.times
                )
                self.times.absorb(residuals, self._noise_precisions(slice(None)))
        self.users.start_near(factors.users.weight, factors.user_variance)
        self.items.start_near(factors.items.weight, factors.item_variance)

    def step(self, epoch: int, batch: int) -> Metrics:
        probit, times, kept = self.factors.probit, self.times, epoch + 1 - self.burn_in
        counted = kept if self.head_starts or kept < 1 else max((kept + 1) / 2, kept - (_RAMP - 1) / 2)
        targets = self._targets(0)
        self._draw_side(targets, self.users, self.items)
        errors = self._draw_side(self._targets(1), self.items, self.users)
        error = (self.items.reliability * errors).sum()
        if not probit:
            self.noise_precision = draw_precision(self.n_ratings + 1, error + 1)
        metrics = {"loss": error / self.n_ratings}
        if times is not None and times.chains:
            # Latent values are of the scores that they were drawn for, so the users' are out of date.
            targets, share = self._targets(0) if probit else targets, self.users.share
            residuals = (
                scores_at(targets, self.users.vectors[share], self.items.vectors).neg_().add_(targets.values)
            )
            times.draw(residuals, self._noise_precisions(share), counted)
            metrics["time_terms"] = times.spread()
        self._average(counted)
        self.factors.sweeps.fill_(min(self.sweeps, self.inherited + epoch + 1))
        self.factors.is_settled.fill_(self.is_settled)
        self.variance = None
        if self.may_stop and kept > 0 and kept % _CHECK_EVERY == 0:
            scores = as_ratings(self.factors(*self.probes), probit)
            if kept >= _RAMP:  # how far the last sweeps moved the mean tells how unsure it is
                self.variance = (scores - self.probed).square().mean() * (counted / _CHECK_EVERY - 1)
                self.factors.is_settled.copy_(self.variance < _SETTLED)
            self.probed = scores
        return metrics

    def converged(self) -> bool:
        return self.variance is not None and bool(self.variance < _SETTLED)

    def _targets(self, place: int) -> SparseRows:
        """What the users (0) or the items (1) are to explain: ratings or latent values, less time terms."""
        ratings, side, other = (
            (self.by_user, self.users, self.items),
            (self.by_item, self.items, self.users),
        )[place]
        moments = 0.0 if self.times is None else self.times.total(place)
        if probit := self.factors.probit:
            scores = scores_at(ratings, side.vectors[side.share], other.vectors).add_(moments)
            # Every process draws for all ratings, so that their generators stay in step.
            uniform = random.uniform_like(self.noise_precision.expand(self.n_ratings))[self.entries[place]]
            ratings = probit.draw(ratings, scores, uniform)
        return (
            ratings.with_values(moments.neg_().add_(ratings.values))
            if isinstance(moments, Tensor)
            else ratings
        )

    def _draw_side(self, targets: SparseRows, side: Side, other: Side) -> Tensor:
        errors = side.draw_vectors(targets, other, self.noise_precision, relaxed=True)
        if not self.factors.probit:  # whose noise is 1
            side.draw_reliability(self.noise_precision * errors)
        side.draw_implicit()
        side.draw_priors()
        return errors

    def _noise_precisions(self, users: slice) -> Tensor:
        """Of each entry of `by_user`, which holds these users."""
        of_users = self.by_user.at_entries(self.noise_precision * self.users.reliability[users])
        return of_users.mul_(self.items.reliability.index_select(0, self.by_user.columns))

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
