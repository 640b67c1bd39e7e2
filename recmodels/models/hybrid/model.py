"""The hybrid model."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Self, cast, get_args

import torch
from torch import Tensor, nn

from recmodels.data.histories import Histories, HistoryBuffer
from recmodels.data.indexed import UNKNOWN, Cut, Scale, Sizes, TrainingData
from recmodels.models.base import Chart, Model, Stage, Table, keyed
from recmodels.models.change import Change, grown
from recmodels.models.earlier import Earlier
from recmodels.models.hybrid.activity import keeps_events, merged_pairs
from recmodels.models.hybrid.cuts import learned_cut
from recmodels.models.hybrid.fixed_weights import fix_weights
from recmodels.models.hybrid.held_out import newcomer_regression, user_lists
from recmodels.models.hybrid.item_signals import EXPORTED
from recmodels.models.hybrid.memory import require_room
from recmodels.models.hybrid.settings import HybridSettings
from recmodels.models.hybrid.signals import Signals
from recmodels.models.hybrid.sources import TrainedSource, all_features
from recmodels.models.hybrid.stages import MIN_NETWORK_LISTS, FitSignals, LearnNetwork, LearnWeights
from recmodels.models.hybrid.taste import TasteStart
from recmodels.models.hybrid.timeline import Timeline
from recmodels.ops.host_copies import host_copy
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import zeros
from recmodels.ranking.query import Query
from recmodels.ranking.ranker import RankedScores, Ranker
from recmodels.ranking.sources import every_score, pair_scores

_CUTS = get_args(Cut)
# A warm start keeps the users' ranker if this fraction of the rows is old. Fashions change with time.
_STILL_VALID = 0.75
_STILL_VALID_BY_TIME = 0.93
_SLOPE_SHRINKAGE = 10  # times that of the weights themselves
_CONTENT_SHRINKAGE = 0.1  # cosines are small numbers, which need large weights
_PINNED = 1e9  # for a feature that orders nothing, whose weight only rounding errors would move


class Hybrid(Model):
    """s_ui = ranker(features(u, i)): up to a constant, the log-odds that u picks i.

    The features come from `Signals`, from any other models as `sources`, and from `item_signals`. The
    `Ranker` is learned on held-out training events.
    """

    Settings = HybridSettings
    learns_from = "clicks"
    takes_every_kind = True
    formula = "the model's own ranker; the retrieval_ tables find its candidates"

    def __init__(self, settings: HybridSettings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        modules = nn.ModuleList(TrainedSource(source, sizes) for source in settings.sources)
        self.sources = cast(list[TrainedSource], modules)
        self.settings = settings.model_copy(update={"sources": [own.description() for own in self.sources]})
        holds_events = keeps_events(sizes) or any(source.reads_sequences for source in self.sources)
        self.history = HistoryBuffer(sizes.users, sizes.items, holds_events)
        self.signals = Signals(sizes if settings.content else replace(sizes, content=()))
        # The names of the features, by source and in the order of `all_features`.
        self.feature_names = {
            **self.signals.names,
            **{source.name: [source.name] for source in self.sources},
            "items": self.signals.item_names,
        }
        names = [name for names in self.feature_names.values() for name in names]
        self.ranker = Ranker(names, self.signals.item_names)
        self.cut = zeros(dtype=torch.int64)  # that the ranker is for, as a place in `Cut`
        self.worth = zeros(len(self.feature_names))  # how far the held-out loss rises without each source
        self.uses_global_generator = any(source.model.uses_global_generator for source in self.sources)

    @property
    def liking(self) -> float:
        return self.settings.liking

    def training_view(self, data: TrainingData) -> TrainingData:
        return data  # a source may learn from the ratings

    def stages(self, data: TrainingData, earlier: Earlier | None = None) -> Iterator[Stage]:
        settings, ranker = self.settings, self.ranker
        require_room(data, settings)
        timeline = self._timeline(data.clicks())
        cut = learned_cut(timeline, data.cut)
        self.cut.fill_(_CUTS.index(cut))
        fix_weights(ranker, cut)

        found = users = newcomers = None
        keeps_ranker = earlier is not None and self._may_keep_ranker(earlier)
        if settings.held_out:
            # The newcomers' weights are cheap, and go out of date sooner.
            newcomers = newcomer_regression(timeline, ranker.of_newcomers.clone(), settings)
            if earlier and keeps_ranker:
                ranker.load_state_dict(earlier.model.ranker.state_dict())
                self.worth.copy_(earlier.model.worth)
            else:
                prior = ranker.of_users[:1].clone()
                found = yield from user_lists(data, timeline, cut, self.sources, prior, settings)
        start = found.start if found else None
        if earlier and not earlier.is_outdated and not start:
            start = TasteStart(earlier.model.signals.taste, earlier.items)
        yield FitSignals(self.signals, timeline, data.content, settings, start)
        del timeline
        if earlier:
            self._align_with(earlier)
        for number, source in enumerate(self.sources):
            if source.reads_sequences and earlier and keeps_ranker:
                yield from source.stages(data, "all", earlier.model.sources[number].as_start(earlier))
            elif not (
                source.reads_sequences and source.item_counts.any()
            ):  # or else it was trained for the cuts
                yield from source.stages(data, "all")

        lists, recall = found[:2] if found else (None, 0.0)
        if lists:
            logs = lists.lengths.log()
            ranker.log_lengths.copy_(torch.stack([logs.min(), logs.mean(), logs.max()]))
            penalty = settings.shrinkage * logs.new_tensor([[1], [_SLOPE_SHRINKAGE]]) * self._penalties()
            users = lists.regression(ranker.of_users.clone(), penalty, ranker.context(lists.lengths))
        if users or newcomers:
            yield LearnWeights(ranker, users, newcomers, recall)
        if users and lists:
            widths = [len(names) for names in self.feature_names.values()]
            self.worth.copy_(users.worth(ranker.of_users, widths))
            if settings.network_epochs and len(lists) >= MIN_NETWORK_LISTS and not lists.is_validated.all():
                yield LearnNetwork(ranker, lists, settings.network_epochs, is_by_time=cut == "temporal")

    warm_stages = stages

    def _penalties(self) -> Tensor:
        """Of each feature, relative to `shrinkage`."""
        signals = self.signals
        of_content = [name for likeness in signals.content.values() for name in likeness.names]
        factors = dict.fromkeys(of_content, _CONTENT_SHRINKAGE) | dict.fromkeys(
            signals.constant_names, _PINNED
        )
        return self.worth.new_tensor([factors.get(name, 1.0) for name in self.ranker.names])

    def _timeline(self, clicks: TrainingData) -> Timeline:
        """It also keeps the histories."""
        holds_events = self.history.holds_events
        events = Histories.of_events(
            clicks.all_events if holds_events else clicks.events, clicks.shape, clicks.kinds
        )
        self.history.keep(events if holds_events else Histories.of_clicks(clicks))
        return Timeline.of(events, self.signals.sizes)

    def _align_with(self, earlier: Earlier) -> None:
        taste, old_items = self.signals.taste, earlier.items[self.signals.taste.items]
        taste.align(earlier.model.signals.taste.factors_of(old_items) * (old_items != UNKNOWN)[:, None])

    def as_start(self) -> Self:
        start = self.blank(self.settings, self.sizes).to(self.cut.device)
        start.ranker = self.ranker
        start.cut = self.cut
        start.worth = self.worth
        start.signals.taste = self.signals.taste
        for kept, source in zip(start.sources, self.sources, strict=True):
            if source.reads_sequences:
                kept.model = source.model
        return start

    def _may_keep_ranker(self, earlier: Earlier) -> bool:
        old = earlier.model
        is_alike = old.settings == self.settings and old.ranker.names == self.ranker.names
        has_same_task = bool(old.cut == self.cut) and old.sizes.kinds.targets == self.sizes.kinds.targets
        return (
            is_alike
            and has_same_task
            and old.sizes.repeats == self.sizes.repeats
            and earlier.seen_fraction
            > (_STILL_VALID_BY_TIME if _CUTS[int(self.cut)] == "temporal" else _STILL_VALID)
        )

    def updated(self, change: Change) -> Self:
        model = grown(self, change.sizes)
        sizes, holds_events = model.signals.sizes, self.history.holds_events
        events = change.histories.events if holds_events else change.histories
        model.history.keep(events)
        if sizes.kinds.others:
            now, then = (merged_pairs(own.events, sizes)[0] for own in (change.histories, change.earlier))
            change = replace(change, histories=now, earlier=then)
        model.signals.take_in(change, Timeline.of(events, sizes, self.signals.quantiles), self.settings)
        for source in model.sources:
            source.has_new_rows.index_fill_(0, change.users, True)
        return model

    def rerank(self, query: Query) -> RankedScores:
        """See `Reranks`."""
        is_given = query.histories is not None
        if not is_given:
            if query.n_known == len(query):
                histories = self.history.histories[query.users]
            else:
                histories = self.history.histories[query.known_users()].spread(query.is_known)
            if self.history.holds_events and not keeps_events(self.sizes):
                histories = replace(merged_pairs(histories, self.sizes)[0], with_repeats=histories)
            query = Query(query.users, query.is_known, histories)
        features, lengths = all_features(
            self.signals, self.sources, query, _CUTS[int(host_copy(self.cut))], is_given
        )
        return self.ranker.scores(features, lengths, self.sizes.items)

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        return pair_scores(self, users, items, self.sizes.items)

    def score_users(self, users: Tensor) -> Tensor:
        return every_score(self, Query(users, torch.ones_like(users, dtype=torch.bool)), self.sizes.items)

    def score_histories(self, histories: Histories) -> Tensor:
        strangers = torch.full_like(histories.degrees(), UNKNOWN, dtype=torch.int64)
        return every_score(self, Query(strangers, strangers == UNKNOWN, histories), self.sizes.items)

    def score_newcomers(self) -> Tensor:
        return (self.ranker.of_newcomers @ self.signals.of_items)[0]

    def has_events(self, users: Tensor) -> Tensor:
        return self.history.has_entries(users)

    def _pairs(self) -> Histories:
        histories = self.history.histories
        return merged_pairs(histories, self.sizes)[0] if self.history.holds_events else histories

    def item_vectors(self) -> Tensor:
        taste = self.signals.taste
        return taste.factors if taste.is_complete else taste.every_vector(self._pairs())

    retrieval_factors = item_vectors

    def item_rows(self) -> list[Tensor | SparseRows]:
        """Its factors, who has it, and its content."""
        content = [likeness.matrix for likeness in self.signals.content.values()]
        return [self.item_vectors(), self._pairs().flags().transposed(), *content]

    def tables(self, scale: Scale) -> dict[str, Table]:
        signals = dict(zip(self.signals.item_names, self.signals.of_items, strict=True))
        of_items = {
            "newcomer_score": self.score_newcomers(),
            **{name: signals[name] for name in EXPORTED if name in signals},
            "taste": self.item_vectors(),
        }
        found = keyed({"count": self._pairs().degrees()}, of_items)
        for source in self.sources:
            found |= {f"{source.name}_{name}": table for name, table in source.model.tables(scale).items()}
        return found

    def charts(self) -> dict[str, Chart]:
        ranker, (levels, slopes) = self.ranker, self.ranker.of_users
        return {
            "worth": Chart("bars", self.worth, "", "loss without it", labels=list(self.feature_names)),
            "weights": Chart("bars", levels, "", "weight", labels=ranker.names),
            "weights_by_history_length": Chart("bars", slopes, "", "per log(length)", labels=ranker.names),
            "newcomer_weights": Chart(
                "bars", ranker.of_newcomers[0], "", "weight", labels=ranker.newcomer_names
            ),
        }
