"""Dynamic Poisson factorization (Charlin, Ranganath, McInerney and Blei 2015)."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from recmodels.data.indexed import Scale, Sizes, TrainingData
from recmodels.models.base import Chart, Model, Stage, Table, keyed
from recmodels.models.confidence import strengths
from recmodels.models.dpf.settings import PoissonSettings
from recmodels.models.dpf.updates import VariationalUpdates
from recmodels.models.earlier import Earlier
from recmodels.models.periods import Periods, per_period
from recmodels.ops.sparse import SparseRows, pair_dots

_FOLD_IN_ROUNDS = 20
_PRIOR_EVENTS = 2.0  # of the average user, added to a history


class DynamicPoisson(Model):
    """y_uit ~ Poisson(sum_k exp(ubar_uk + u_ukt) * exp(vbar_ik + v_ikt)).

    u and v are Gaussian random walks, and `bursts` multiplies each side by its activity in the period.
    The score is the expected rate in the period of the given time, or a mean over the periods without one.
    """

    Settings = PoissonSettings
    learns_from = "clicks"
    shards_users = True
    is_traceable = True
    architecture_settings = ("rank",)
    formula = (
        "the sum over periods of periods.weight * (user_periods.f . item_periods.f); "
        "users.f and items.f hold the same factors side by side, so that it is also users.f . items.f"
    )

    def __init__(self, settings: PoissonSettings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        self.periods = Periods()
        # (rows, periods, rank): the expectations of the exponentials. The data decides the last two sizes.
        self.user_factors = nn.Parameter(torch.ones(sizes.users, 1, settings.rank or 1))
        self.item_factors = nn.Parameter(torch.ones(sizes.items, 1, settings.rank or 1))
        self.varying_dims = dict.fromkeys(("user_factors", "item_factors"), (1,) if settings.rank else (1, 2))

    def stages(self, data: TrainingData) -> Iterator[Stage]:
        self.periods.cut(data.events, self.settings)
        yield VariationalUpdates(self, data)

    def warm_stages(self, data: TrainingData, earlier: Earlier) -> Iterator[Stage]:
        if earlier.is_outdated:  # its topics would hold the new ones back
            yield from self.stages(data)
            self._order_topics_like(earlier)
            return
        old_periods = self.periods.follow(earlier.model.periods, data.events, self.settings)
        yield VariationalUpdates(self, data, earlier, old_periods)

    def _order_topics_like(self, earlier: Earlier) -> None:
        """Give each earlier topic's number to the new one that is most like it. No score changes."""
        old = earlier.model.item_factors.mean(1)
        old = earlier.carry(earlier.items, old, old.new_zeros(self.sizes.items, old.shape[1]))
        likeness = normalize(old, dim=0).T @ normalize(self.item_factors.mean(1), dim=0)
        numbers = torch.full_like(likeness[0], torch.inf)
        for _ in range(min(likeness.shape)):
            number, topic = divmod(int(likeness.argmax()), likeness.shape[1])
            numbers[topic] = number
            likeness[number] = likeness[:, topic] = -torch.inf
        for factors in self.user_factors, self.item_factors:
            factors.copy_(factors[..., numbers.argsort(stable=True)])

    def forward(self, users: Tensor, items: Tensor, times: Tensor | None = None) -> Tensor:
        if times is None:
            return pair_dots(self._weighted(self.user_factors), users, self.item_factors.flatten(1), items)
        return self.rates(users, items, self.periods.of(times, len(users)))

    def rates(self, users: Tensor, items: Tensor, periods: Tensor) -> Tensor:
        left, right, n = self.user_factors.flatten(0, 1), self.item_factors.flatten(0, 1), len(self.periods)
        return pair_dots(left, users * n + periods, right, items * n + periods)

    def score_users(self, users: Tensor) -> Tensor:
        return self.score_factors(self.user_factors[users])

    def factored(self, users: Tensor) -> tuple[Tensor, Tensor]:
        return self._weighted(self.user_factors[users]), self.item_factors.flatten(1)

    def _weighted(self, factors: Tensor) -> Tensor:
        return (factors * self.period_weights()[:, None]).flatten(1)

    def score_factors(self, factors: Tensor) -> Tensor:
        """All items' rates for any (n, periods, rank) user factors."""
        return self._weighted(factors) @ self.item_factors.flatten(1).T

    def score_histories(self, histories: SparseRows) -> Tensor:
        """A history has no times, so its user gets one mix of factors, on everyone's course in time."""
        counts, topics = self.history_counts(histories), self.item_vectors().detach()
        totals = topics.sum(0).clamp(min=1e-20)
        topics, prior = topics / totals, _PRIOR_EVENTS * totals / totals.sum()
        events = prior.expand(counts.n_rows, -1)
        for _ in range(_FOLD_IN_ROUNDS):  # share each event among the factors, as training does
            rates = counts.sampled_product(events, topics).clamp_(min=1e-20)
            events = prior + events * (counts.with_values(counts.values / rates) @ topics)
        return self.score_factors((events / totals)[:, None] * self.user_factors.sum(0))

    def history_counts(self, histories: SparseRows) -> SparseRows:
        """What each entry counts for. The training values' ranks are not kept, so its strength stands in."""
        if self.settings.counts == "values":
            return histories.with_values(histories.values.nan_to_num(1.0))
        return strengths(histories) if self.settings.counts == "ranks" else histories.flags()

    def period_weights(self) -> Tensor:
        age = torch.arange(len(self.periods) - 1, -1, -1, device=self.user_factors.device)
        weights = (1.0 - self.settings.recency) ** age
        return weights / weights.sum()

    def item_vectors(self) -> Tensor:
        """The events that each factor is expected to bring an item."""
        return (self.item_factors * self.user_factors.sum(0)).sum(1)

    def tables(self, scale: Scale) -> dict[str, Table]:
        weights = self.period_weights()
        users, items = self.user_factors * weights[:, None], self.item_factors
        return keyed({"f": users.flatten(1)}, {"f": items.flatten(1)}) | {
            "user_periods": per_period("user", self.user_factors),
            "item_periods": per_period("item", self.item_factors),
            "periods": self.periods.table() | {"weight": weights},
        }

    def charts(self) -> dict[str, Chart]:
        events = self.user_factors.sum(0) * self.item_factors.sum(0)
        return {"factors over time": Chart("lines", events.T, "period", "expected events")}
