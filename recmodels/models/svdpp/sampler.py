"""The stage that runs SVD++'s chain, and keeps the running mean of its draws in the model."""

import torch
from torch import Tensor

from recmodels.data.ids import UNKNOWN
from recmodels.data.indexed import TrainingData
from recmodels.models.base import Earlier, Metrics, Stage
from recmodels.models.svdpp.factors import Factors, scores_at
from recmodels.models.svdpp.gibbs import best_rotation, both_sides
from recmodels.models.svdpp.regression import draw_precision
from recmodels.models.svdpp.settings import SVDppSettings
from recmodels.models.svdpp.times import TimeChain
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import buffer

FIRST_NOISE_PRECISION = 2.0
_TRUST = 0.4  # in a warm start, an unchanged row's earlier mean counts as this share of a cold fit's sweeps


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
        sweeps = settings.epochs or 150
        super().__init__(name, earlier.shortened(sweeps) if earlier else sweeps, validates)
        # A chain of latent values takes longer to settle.
        self.factors, self.burn_in = factors, max(settings.burn_in, self.epochs // 5 if factors.probit else 0)
        self.by_user, self.by_item, self.users, self.items = both_sides(
            data, factors.users.embedding_dim, factors.has_features
        )
        first = FIRST_NOISE_PRECISION if factors.probit is None else 1.0
        self.noise_precision = buffer(torch.full((), first, device=data.device))
        if factors.probit:
            factors.probit.fit(self.by_user.values)
        self.times = None
        if factors.times is not None:  # its rows are in the order of `by_item`, whose turn comes last
            order = self.by_user.numbered().transposed().values
            self.times, self.user_order = TimeChain(factors.times, data.rows[order]), order.argsort().int()
        self.head_starts = None  # the sweeps that each user's and each item's mean counts as already
        if earlier:
            self._start_from(earlier)
            self.head_starts = [_TRUST * sweeps * share[:, None] ** 8 for share in earlier.familiarity]

    def _start_from(self, earlier: Earlier) -> None:
        factors, old = self.factors, earlier.model.factors
        for side, rows, means, variances, old_means, old_variances in (
            (self.users, earlier.users, factors.users, factors.user_variance, old.users, old.user_variance),
            (self.items, earlier.items, factors.items, factors.item_variance, old.items, old.item_variance),
        ):
            earlier.carry(rows, old_means.weight, means.weight.copy_(old_means.weight.mean(0)))
            earlier.carry(rows, old_variances, variances.copy_(old_variances.mean(0)))
            side.start_near(means.weight, variances)
            means.weight.mul_((rows != UNKNOWN)[:, None])  # so that it has no say in the first rotation

    def step(self, epoch: int, batch: int) -> Metrics:
        probit, weight, times = self.factors.probit, 1 / max(1, epoch + 1 - self.burn_in), self.times
        for ratings, side, other in (
            (self.by_user, self.users, self.items),
            (self.by_item, self.items, self.users),
        ):
            moments = (
                0.0
                if times is None
                else times.total
                if side is self.items
                else times.total.index_select(0, self.user_order)
            )
            if probit:
                ratings = probit.draw(ratings, scores_at(ratings, side.vectors, other.vectors) + moments)
            targets = ratings if times is None else ratings.with_values(ratings.values - moments)
            errors = side.draw_vectors(targets, other, self.noise_precision)
            if not probit:  # whose noise is 1
                side.draw_reliability(self.noise_precision * errors)
            side.draw_implicit()
            side.draw_priors()
        error = (self.items.reliability * errors).sum()
        if not probit:
            self.noise_precision = draw_precision(ratings.n_entries + 1, error + 1)
        metrics = {"loss": error / ratings.n_entries}
        if times is not None:
            self._draw_times(times, targets, weight)
            metrics["time_terms"] = times.total.square().mean().sqrt()
        self._average(weight, counted=epoch + 1 - self.burn_in)
        return metrics

    def _draw_times(self, times: TimeChain, targets: SparseRows, averaging: float) -> None:
        residuals = targets.values - scores_at(targets, self.items.vectors, self.users.vectors)
        weights = (self.noise_precision * self.items.reliability).index_select(
            0, targets.planned("rows", targets.entry_rows)
        )
        times.draw(
            residuals, weights.mul_(self.users.reliability.index_select(0, targets.columns)), averaging
        )

    def _average(self, weight: float, counted: int) -> None:
        """Averaging each draw's mean, not the draw, removes most of the sampling noise."""
        factors, users, items = self.factors, self.users, self.items
        user_means, item_means = factors.users.weight, factors.items.weight
        rotation = torch.eye(len(users.mean), device=users.mean.device)
        if weight < 1 or self.head_starts:
            rotation = best_rotation(users.agreement(user_means) + items.agreement(item_means))
        for place, (side, means, variances) in enumerate(
            [(users, user_means, factors.user_variance), (items, item_means, factors.item_variance)]
        ):
            own: Tensor | float = weight
            if self.head_starts:
                own = (
                    1 / (self.head_starts[place] + max(1, counted))
                    if counted > 0
                    else (self.head_starts[place] < 1).float()
                )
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
