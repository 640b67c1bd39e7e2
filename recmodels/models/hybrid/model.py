"""The hybrid model."""

from collections.abc import Iterator
from typing import Self, cast

import torch
from torch import Tensor, nn

from recmodels.data.histories import Histories, HistoryBuffer
from recmodels.data.indexed import UNKNOWN, Scale, Sizes, TrainingData
from recmodels.models.base import Chart, Model, Stage, Table, picked_from_rows
from recmodels.models.change import Change, grown
from recmodels.models.earlier import Earlier
from recmodels.models.hybrid import export
from recmodels.models.hybrid.fixed_weights import fix_weights
from recmodels.models.hybrid.held_out import newcomer_regression, user_regression
from recmodels.models.hybrid.settings import HybridSettings
from recmodels.models.hybrid.signals import Signals
from recmodels.models.hybrid.sources import TrainedSource, resolved
from recmodels.models.hybrid.stages import FitSignals, LearnWeights
from recmodels.models.hybrid.timeline import Timeline
from recmodels.ranking.features import Features
from recmodels.ranking.query import Query
from recmodels.ranking.ranker import LinearRanker

_STILL_VALID = 0.93  # a warm start keeps the users' weights if this share of the rows is old


class Hybrid(Model):
    """s_ui = sum_k w_k(length of u's history) feature_k(u, i): up to a constant, the log-odds that u picks i.

    It is a `LinearRanker` over `Signals`, any other models as `sources`, and `item_signals`. The weights are
    learned on held-out training rows.
    """

    Settings = HybridSettings
    learns_from = "clicks"

    def __init__(self, settings: HybridSettings, sizes: Sizes) -> None:
        super().__init__(settings.model_copy(update={"sources": [*map(resolved, settings.sources)]}), sizes)
        self.history = HistoryBuffer(sizes.users, sizes.items)
        self.signals = Signals(sizes.items, sizes.has_times, sizes.has_counts)
        modules = nn.ModuleList(TrainedSource(source, sizes) for source in self.settings.sources)
        self.sources = cast(list[TrainedSource], modules)
        names = [name for some in self._features() for name in some.names]
        self.weights = LinearRanker(names, self.signals.item_names)
        self.draws_globally = any(source.model.draws_globally for source in self.sources)
        self.formula = export.formula(self.signals, self.sources)

    @property
    def liking(self) -> float:
        return self.settings.liking

    def _features(self) -> list[Features]:
        return [self.signals, *self.sources, self.signals.for_everyone()]

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        return picked_from_rows(self, users, items)

    def training_view(self, data: TrainingData) -> TrainingData:
        return data  # a source may learn from the ratings

    def stages(self, data: TrainingData, earlier: Earlier | None = None) -> Iterator[Stage]:
        settings, clicks = self.settings, data.clicks()
        timeline = Timeline.of(clicks, self.sizes)
        self.history.keep(Histories.of_clicks(clicks))
        fix_weights(self.weights, data.cut)
        yield FitSignals(self.signals, timeline, settings)
        if earlier:
            old, factors = earlier.model.signals.factors, self.signals.factors
            self.signals.align(
                earlier.carry(earlier.items, old, factors.new_zeros(len(factors), old.shape[1]))
            )
        users = newcomers = None
        if settings.held_out:
            # The newcomers' weights are cheap, and go out of date sooner.
            newcomers = newcomer_regression(timeline, self.weights.of_newcomers.clone(), settings)
            if earlier and self._may_keep_weights(earlier):
                self.weights.load_state_dict(earlier.model.weights.state_dict())
            else:
                users = yield from user_regression(data, timeline, self.sources, self.weights, settings)
        for source in self.sources:
            yield from source.stages(data, "all")
        if users or newcomers:
            yield LearnWeights(self.weights, users, newcomers)

    warm_stages = stages

    def as_start(self) -> Self:
        start = self.blank(self.settings, self.sizes).to(self.signals.factors.device)
        start.weights = self.weights
        start.signals.factors = self.signals.factors
        return start

    def _may_keep_weights(self, earlier: Earlier) -> bool:
        old, new = earlier.model.weights, self.weights
        is_alike = (
            earlier.model.settings == self.settings and old.names == new.names and bool(old.cut == new.cut)
        )
        return is_alike and earlier.share > _STILL_VALID

    def updated(self, change: Change) -> Self:
        model = grown(self, change.sizes)
        model.history.keep(change.histories)
        for links in model.signals.matrices().values():
            links.row_of_item[self.sizes.items :] = -1  # an added item is no source yet
        model.signals.take_in(
            change, Timeline.of_histories(change.histories, self.signals.quantiles, self.sizes), self.settings
        )
        for source in model.sources:
            source.has_new_rows.index_fill_(0, change.rows.users, True)
        return model

    def score_users(self, users: Tensor) -> Tensor:
        return self._score(users, self.history.histories[users])

    def score_histories(self, histories: Histories) -> Tensor:
        return self._score(torch.full_like(histories.degrees(), UNKNOWN, dtype=torch.int64), histories)

    def _score(self, users: Tensor, histories: Histories) -> Tensor:
        return self.weights(
            self._features(), Query(users, torch.ones_like(users, dtype=torch.bool), histories)
        )

    def score_newcomers(self) -> Tensor:
        return (self.weights.of_newcomers @ self.signals.of_items)[0]

    def item_vectors(self) -> Tensor:
        return self.signals.factors

    retrieval_factors = item_vectors

    def item_affinities(self, item: int) -> Tensor:
        return self.signals.affinities(item)

    def tables(self, scale: Scale) -> dict[str, Table]:
        found = export.tables(self.history.histories, self.signals, self.weights)
        for source in self.sources:
            found |= {
                f"{source.names[0]}_{name}": table for name, table in source.model.tables(scale).items()
            }
        return found

    def charts(self) -> dict[str, Chart]:
        weights, (levels, slopes) = self.weights, self.weights.of_users
        return {
            "weights": Chart("bars", levels, "", "weight", labels=weights.names),
            "weights_by_history_length": Chart("bars", slopes, "", "per log(length)", labels=weights.names),
            "newcomer_weights": Chart(
                "bars", weights.of_newcomers[0], "", "weight", labels=weights.newcomer_names
            ),
        }
