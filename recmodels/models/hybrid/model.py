"""The hybrid model."""

from collections.abc import Iterator
from typing import Self

import torch
from torch import Tensor

from recmodels.data.histories import Histories, HistoryBuffer
from recmodels.data.indexed import Scale, Sizes, TrainingData
from recmodels.models.base import Chart, Earlier, Model, Stage, Table, picked_from_rows
from recmodels.models.change import Change, grown
from recmodels.models.hybrid import export
from recmodels.models.hybrid.held_out import newcomer_regression, user_regression
from recmodels.models.hybrid.settings import HybridSettings
from recmodels.models.hybrid.signals import Signals
from recmodels.models.hybrid.stages import FitSignals, LearnWeights
from recmodels.models.hybrid.timeline import Timeline
from recmodels.models.hybrid.weights import Weights
from recmodels.ops.sparse import SparseRows

_STILL_VALID = 0.93  # a warm start keeps the users' weights if this share of the rows is old


class Hybrid(Model):
    """s_ui = sum_k w_k(length of u's history) signal_k(u, i): up to a constant, the log-odds that u picks i.

    The signals are in `Signals` and `item_signals`. The weights are learned on held-out training rows.
    """

    Settings = HybridSettings
    learns_from, takes_updates = "clicks", True

    def __init__(self, settings: HybridSettings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        self.history, self.signals = (
            HistoryBuffer(sizes.users, sizes.items),
            Signals(sizes.items, sizes.has_times, sizes.has_counts),
        )
        self.weights = Weights(self.signals.names, self.signals.item_names)
        self.formula = export.formula(self.signals)

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        return picked_from_rows(self, users, items)

    def stages(self, data: TrainingData, earlier: Earlier | None = None) -> Iterator[Stage]:
        settings, timeline = self.settings, Timeline.of(data, self.sizes)
        self.history.keep(Histories.of_clicks(data))
        self.weights.fix(data.cut)
        yield FitSignals(self.signals, timeline, settings)
        if earlier:
            old, factors = earlier.model.signals.factors, self.signals.factors
            self.signals.align(
                earlier.carry(earlier.items, old, factors.new_zeros(len(factors), old.shape[1]))
            )
        if settings.held_out:
            # The newcomers' weights are cheap, and go out of date sooner.
            newcomers, users = (
                newcomer_regression(timeline, self.weights.of_newcomers.clone(), settings),
                None,
            )
            if earlier and self._may_keep_weights(earlier):
                self.weights.load_state_dict(earlier.model.weights.state_dict())
            else:
                users = user_regression(timeline, data.cut, self.weights, settings)
            if users or newcomers:
                yield LearnWeights(self.weights, users, newcomers)

    warm_stages = stages

    def as_start(self) -> Self:
        start = self.blank(self.settings, self.sizes).to(self.signals.factors.device)
        start.weights, start.signals.factors = self.weights, self.signals.factors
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
        return model

    def score_users(self, users: Tensor) -> Tensor:
        return self.score_in_order(self.history.histories[users])

    def score_histories(self, histories: SparseRows) -> Tensor:
        return self.score_in_order(Histories(histories, torch.zeros_like(histories.columns).long()))

    def score_in_order(self, histories: Histories) -> Tensor:
        return self.signals.scores(histories, self.weights(histories.matrix.degrees()))

    def score_newcomers(self) -> Tensor:
        return (self.weights.of_newcomers @ self.signals.of_items)[0]

    def item_vectors(self) -> Tensor:
        return self.signals.factors

    def item_affinities(self, item: int) -> Tensor:
        return self.signals.affinities(item)

    def tables(self, scale: Scale) -> dict[str, Table]:
        return export.tables(self.history.histories, self.signals, self.weights)

    def charts(self) -> dict[str, Chart]:
        weights, (levels, slopes) = self.weights, self.weights.of_users
        return {
            "weights": Chart("bars", levels, "", "weight", labels=weights.names),
            "weights_by_history_length": Chart("bars", slopes, "", "per log(length)", labels=weights.names),
            "newcomer_weights": Chart(
                "bars", weights.of_newcomers[0], "", "weight", labels=weights.item_names
            ),
        }
