"""Dynamic Poisson factorization (Charlin, Ranganath, McInerney and Blei 2015)."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from recmodels.data.indexed import Scale, Sizes, TrainingData
from recmodels.models.base import Chart, Model, Stage, Table, user_and_item_tables
from recmodels.models.confidence import strengths
from recmodels.models.dpf.settings import PoissonSettings
from recmodels.models.dpf.updates import VariationalUpdates
from recmodels.models.earlier import Earlier
from recmodels.models.periods import Periods, per_period_table
from recmodels.ops.sparse import SparseRows, pair_dots

# A new user's history is folded in by this many EM steps, with a prior worth this many events of the
# average user. Both are empirical: more steps cost time, and a stronger prior is less personal.
_FOLD_IN_STEPS = 20
_PRIOR_EVENTS = 2.0
_EPSILON = 1e-20  # This keeps divisors above 0.


class DynamicPoisson(Model):
    """A Poisson model of how often each user interacts with each item in each period.

        y_uit ~ Poisson(sum_k exp(ubar_uk + u_ukt) * exp(vbar_ik + v_ikt))

    ubar and vbar are static, and u and v are Gaussian random walks. With the setting `bursts`, each user's
    and item's factors are also multiplied by a level of activity in the period. Each factor k is called a
    topic.

    The score is the expected rate in the period of the given time. Without a time, it is a weighted mean of
    the rates over all periods.

    Attributes:
        user_factors: (n_users, n_periods, rank) The posterior mean of exp(ubar + u), times the activity.
        item_factors: (n_items, n_periods, rank) The same for the items.
    """

    Settings = PoissonSettings
    learns_from = "clicks"
    shards_users = True  # It can train in several processes, each with a shard of the users.
    is_traceable = True  # `forward` can be traced for ONNX.
    architecture_settings = ("rank",)  # A warm start needs these to equal the earlier model's.
    # This tells the reader of an export how to score from the `tables`, where `f` names the factors.
    formula = (
        "the sum over periods of periods.weight * (user_periods.f . item_periods.f); "
        "users.f and items.f hold the same factors side by side, so that it is also users.f . items.f"
    )

    def __init__(self, settings: PoissonSettings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        self.periods = Periods()
        self.user_factors = nn.Parameter(torch.ones(sizes.users, 1, settings.rank or 1))
        self.item_factors = nn.Parameter(torch.ones(sizes.items, 1, settings.rank or 1))
        # The data decides the number of periods, and the rank too unless that is set.
        dims = (1,) if settings.rank else (1, 2)
        self.varying_dims = {"user_factors": dims, "item_factors": dims}

    def stages(self, data: TrainingData) -> Iterator[Stage]:
        self.periods.cut(data.events, self.settings)
        yield VariationalUpdates(self, data)

    def warm_stages(self, data: TrainingData, earlier: Earlier) -> Iterator[Stage]:
        """Go on from an earlier model, unless so much is new that its topics would hold the new ones back."""
        if earlier.is_outdated:
            yield from self.stages(data)
            self._order_topics_like(earlier)
            return
        # This keeps the earlier periods if they still suit the data, and returns each period's earlier match.
        old_periods = self.periods.cut_like(earlier.model.periods, data.events, self.settings)
        yield VariationalUpdates(self, data, earlier, old_periods)

    def _order_topics_like(self, earlier: Earlier) -> None:
        """Give each earlier topic's index to the new topic that is most similar. No score changes."""
        old = earlier.model.item_factors.mean(1)
        # Reorder the rows to this model's item indices. New items get zeros.
        old = earlier.carry(earlier.items, old, old.new_zeros(self.sizes.items, old.shape[1]))
        similarity = normalize(old, dim=0).T @ normalize(self.item_factors.mean(1), dim=0)
        # Pairs are matched greedily. New topics that stay unmatched go last.
        matches = torch.full_like(similarity[0], torch.inf)
        for _ in range(min(similarity.shape)):
            old_topic, new_topic = divmod(int(similarity.argmax()), similarity.shape[1])
            matches[new_topic] = old_topic
            similarity[old_topic] = -torch.inf
            similarity[:, new_topic] = -torch.inf
        order = matches.argsort(stable=True)
        for factors in self.user_factors, self.item_factors:
            factors.copy_(factors[..., order])

    def forward(self, users: Tensor, items: Tensor, times: Tensor | None = None) -> Tensor:
        if times is None:
            return pair_dots(self._weighted(self.user_factors), users, self.item_factors.flatten(1), items)
        return self.rates(users, items, self.periods.index_of(times, len(users)))

    def rates(self, users: Tensor, items: Tensor, periods: Tensor) -> Tensor:
        """Return the (n,) expected rates of the (n,) `users` and `items` in the (n,) `periods`."""
        n_periods = len(self.periods)
        user_rows = self.user_factors.flatten(0, 1)
        item_rows = self.item_factors.flatten(0, 1)
        return pair_dots(user_rows, users * n_periods + periods, item_rows, items * n_periods + periods)

    def score_users(self, users: Tensor) -> Tensor:
        return self.score_factors(self.user_factors[users])

    def factored(self, users: Tensor) -> tuple[Tensor, Tensor]:
        """Return user and item vectors whose dot products are the scores."""
        return self._weighted(self.user_factors[users]), self.item_factors.flatten(1)

    def _weighted(self, factors: Tensor) -> Tensor:
        """Weight (n, n_periods, rank) factors by period, and flatten them to (n, n_periods * rank)."""
        return (factors * self.period_weights()[:, None]).flatten(1)

    def score_factors(self, factors: Tensor) -> Tensor:
        """Return the (n, n_items) mean rates for any (n, n_periods, rank) user factors."""
        return self._weighted(factors) @ self.item_factors.flatten(1).T

    def score_histories(self, histories: SparseRows) -> Tensor:
        """Return the (n, n_items) scores of new users.

        A history has no times. Its user gets one mix of topics, and each topic rises and falls over time as
        it does for all users together.
        """
        counts = self.history_counts(histories)
        topics = self.item_vectors().detach()
        topic_totals = topics.sum(0).clamp(min=_EPSILON)
        topics = topics / topic_totals
        prior = _PRIOR_EVENTS * topic_totals / topic_totals.sum()
        topic_counts = prior.expand(counts.n_rows, -1)
        for _ in range(_FOLD_IN_STEPS):
            # Each count is allocated to the topics in proportion to their rates, as in training.
            rates = counts.sampled_product(topic_counts, topics).clamp_(min=_EPSILON)
            topic_counts = prior + topic_counts * (counts.with_values(counts.values / rates) @ topics)
        fractions = topic_counts / topic_totals
        return self.score_factors(fractions[:, None] * self.user_factors.sum(0))

    def history_counts(self, histories: SparseRows) -> SparseRows:
        """Turn the values of `histories` into Poisson counts, as the `counts` setting asks."""
        if self.settings.counts == "values":
            return histories.with_values(histories.values.nan_to_num(1.0))
        if self.settings.counts == "ranks":
            # Training counts a value by its rank among all values, but those are not kept. Instead this takes
            # log2(1 + value / the user's geometric mean value).
            return strengths(histories)
        return histories.binarized()

    def period_weights(self) -> Tensor:
        """Return (n_periods,) weights that sum to 1 and fall with a period's age."""
        age = torch.arange(len(self.periods) - 1, -1, -1, device=self.user_factors.device)
        weights = (1.0 - self.settings.recency) ** age
        return weights / weights.sum()

    def item_vectors(self) -> Tensor:
        """Return the (n_items, rank) numbers of events that each topic is expected to bring each item."""
        return (self.item_factors * self.user_factors.sum(0)).sum(1)

    def tables(self, scale: Scale) -> dict[str, Table]:
        users = {"f": self._weighted(self.user_factors)}
        items = {"f": self.item_factors.flatten(1)}
        return user_and_item_tables(users, items) | {
            "user_periods": per_period_table("user", self.user_factors),
            "item_periods": per_period_table("item", self.item_factors),
            "periods": self.periods.table() | {"weight": self.period_weights()},
        }

    def charts(self) -> dict[str, Chart]:
        events = self.user_factors.sum(0) * self.item_factors.sum(0)
        return {"factors over time": Chart("lines", events.T, "period", "expected events")}
