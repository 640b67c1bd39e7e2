"""The hybrid model: cheap collaborative and content features, combined by learning to rank.

A fit goes through these steps:

1. It holds out some training events, fits the features without them, and lists candidates for each held-out
   query. The ranker thus learns how well each feature predicts events that the feature has never seen.
2. It fits the features again, to all events. These are the ones that serve.
3. It learns the ranker's linear weights from the lists of step 1, and then the ranker's network.

A warm start on nearly the same data keeps the earlier ranker, and so skips most of steps 1 and 3.

A cut is a way to hold out events: at random, by one time for all users ("temporal"), or each user's latest.
A newcomer is a user with an empty history. `signals.taste` is the PureSVD part of the features, and
`signals.of_items` holds the features that depend only on the item. An event's kind is, say, view or purchase,
and the target kinds are the ones to predict.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Self, cast, get_args

import torch
from torch import Tensor, nn

from recmodels.data.histories import Histories, HistoryBuffer
from recmodels.data.indexed import UNKNOWN, Cut, Scale, Sizes, TrainingData
from recmodels.models.base import Chart, Model, Stage, Table, user_and_item_tables
from recmodels.models.change import Change, grown
from recmodels.models.earlier import Earlier
from recmodels.models.hybrid.activity import merged_pairs, needs_every_event
from recmodels.models.hybrid.cuts import ranker_cut
from recmodels.models.hybrid.fixed_weights import fix_weights
from recmodels.models.hybrid.held_out import HeldOutLists, held_out_lists, newcomer_regression
from recmodels.models.hybrid.item_signals import EXPORTED_SIGNALS
from recmodels.models.hybrid.memory import require_memory_for_fit
from recmodels.models.hybrid.settings import HybridSettings
from recmodels.models.hybrid.signals import Signals
from recmodels.models.hybrid.sources import TrainedSource, all_features
from recmodels.models.hybrid.stages import MIN_NETWORK_LISTS, FitSignals, LearnNetwork, LearnWeights
from recmodels.models.hybrid.taste import TasteStart
from recmodels.models.hybrid.timeline import Timeline
from recmodels.ops.host_copies import host_copy
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import zeros
from recmodels.ranking.candidates import TrainingLists
from recmodels.ranking.query import Query
from recmodels.ranking.ranker import RankedScores, Ranker
from recmodels.ranking.softmax import ListRegression
from recmodels.ranking.sources import every_score, pair_scores

_CUTS = get_args(Cut)
# A warm start keeps the earlier ranker if that model was trained on more than this fraction of the rows. Both
# were chosen empirically, and trade a refit's time against stale weights, which come sooner under a cut by
# time.
_MIN_SEEN_FRACTION = 0.75
_MIN_SEEN_FRACTION_BY_TIME = 0.93
# These multiply the L2 penalty `shrinkage` for some of the weights. The first was chosen empirically.
_SLOPE_PENALTY_MULTIPLIER = 10  # for the weights' slopes in the log of the history's length
# A feature that is the same for all items cannot change their order, so only rounding errors would move its
# weight.
_CONSTANT_PENALTY_MULTIPLIER = 1e9


class Hybrid(Model):
    """Scores item i for user u as ranker(features(u, i)), a logit of the chance that u chooses i.

    The features are the built-in `signals`, and one more for each other model in `sources`. The `ranker` is
    learned on held-out training events. Its linear weights `of_users` have two rows: the intercepts, and the
    slopes in the log of the history's length. Newcomers have their own weights, `of_newcomers`.

    Args:
        settings: The model's settings.
        sizes: The numbers of users and items, and what the data has, which decides what features there are.

    Example:
        >>> import recmodels
        >>> model = recmodels.fit("hybrid", recmodels.generate(users=60, items=40, ratings=900)).model
        >>> model.feature_names["ease"][:2]
        ['ease', 'liked_ease']
        >>> model.score_users(torch.tensor([0, 1])).shape
        torch.Size([2, 40])
    """

    Settings = HybridSettings
    learns_from = "clicks"
    takes_every_kind = True
    # This text goes into an export, whose `retrieval_users` and `retrieval_items` tables hold vectors.
    formula = "the model's own ranker; the retrieval_ tables find its candidates"

    def __init__(self, settings: HybridSettings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        modules = nn.ModuleList(TrainedSource(source, sizes) for source in settings.sources)
        self.sources = cast(list[TrainedSource], modules)
        # Each source's settings are stored in full, so that a saved hybrid does not depend on their defaults.
        descriptions = [source.description() for source in self.sources]
        self.settings = settings.model_copy(update={"sources": descriptions})
        # Whether the stored histories have an entry for every event, instead of one for each distinct item.
        holds_events = needs_every_event(sizes) or any(source.reads_sequences for source in self.sources)
        self.history = HistoryBuffer(sizes.users, sizes.items, holds_events)
        self.signals = Signals(sizes if settings.content else replace(sizes, content=()))
        # The features' names are grouped by what computes them, in the order of `all_features`.
        self.feature_names = {
            **self.signals.names,
            **{source.name: [source.name] for source in self.sources},
            "items": self.signals.item_names,
        }
        names = [name for group in self.feature_names.values() for name in group]
        self.ranker = Ranker(names, self.signals.item_names)
        self.cut = zeros(dtype=torch.int64)  # the kind of split that the ranker is for, as an index in _CUTS
        self.worth = zeros(len(self.feature_names))  # the rise in held-out loss without each group
        self.uses_global_generator = any(source.model.uses_global_generator for source in self.sources)

    @property
    def liking(self) -> float:
        """The weight of log P(liked), which is added to this model's scores to order a rating model's lists.

        P(liked) is the rating model's chance that the user rates the item above the mean rating.
        """
        return self.settings.liking

    def training_view(self, data: TrainingData) -> TrainingData:
        return data  # a source may learn from the ratings

    def stages(self, data: TrainingData, earlier: Earlier | None = None) -> Iterator[Stage]:
        """Yield the stages of a fit. It is a warm start if there is an `earlier` model."""
        settings = self.settings
        require_memory_for_fit(data, settings)
        timeline = self._store_histories(data.clicks())  # `clicks` views the data as implicit feedback
        cut = ranker_cut(timeline, data.cut)
        self.cut.fill_(_CUTS.index(cut))
        fix_weights(self.ranker, cut)  # the default weights, which are the prior for the learned ones

        held_out = None
        for_newcomers = None
        keeps_ranker = earlier is not None and self._may_keep_ranker(earlier)
        if settings.held_out:  # the fraction of the rows to hold out
            # Newcomers' weights are learned even if the ranker is kept. They are cheap, and go stale sooner.
            for_newcomers = newcomer_regression(timeline, self.ranker.of_newcomers.clone(), settings)
            if earlier and keeps_ranker:
                self.ranker.load_state_dict(earlier.model.ranker.state_dict())
                self.worth.copy_(earlier.model.worth)
            else:
                prior = self.ranker.of_users[:1].clone()
                held_out = yield from held_out_lists(data, timeline, cut, self.sources, prior, settings)

        yield FitSignals(self.signals, timeline, data.content, settings, _taste_start(held_out, earlier))
        del timeline
        if earlier:
            self._align_with(earlier)
        yield from self._source_stages(data, earlier if keeps_ranker else None)
        yield from self._ranker_stages(held_out, for_newcomers, cut)

    warm_stages = stages

    def _source_stages(self, data: TrainingData, earlier: Earlier | None) -> Iterator[Stage]:
        """Train the other models on all events. `earlier` is the model whose ranker is kept, if any.

        "all" is only a label in the stages' names. A source's `item_counts` are 0 until it is trained.
        """
        for index, source in enumerate(self.sources):
            if not source.reads_sequences:
                yield from source.stages(data, "all")
            elif earlier:
                yield from source.stages(data, "all", earlier.model.sources[index].as_start(earlier))
            elif not source.item_counts.any():  # one that was trained for the held-out lists stays as it is
                yield from source.stages(data, "all")

    def _ranker_stages(
        self, held_out: HeldOutLists | None, for_newcomers: ListRegression | None, cut: Cut
    ) -> Iterator[Stage]:
        """Learn the linear weights and then the network, as far as there is anything to learn from."""
        if held_out is None:
            if for_newcomers:
                yield LearnWeights(self.ranker, None, for_newcomers, recall=0.0)
            return
        lists = held_out.lists
        for_users = self._user_regression(lists)
        # `recall` is that of the candidate lists, on the held-out events.
        yield LearnWeights(self.ranker, for_users, for_newcomers, held_out.recall)
        widths = [len(names) for names in self.feature_names.values()]
        self.worth.copy_(for_users.ablation_losses(self.ranker.of_users, widths))
        epochs = self.settings.network_epochs
        if epochs and len(lists) >= MIN_NETWORK_LISTS and not lists.is_for_validation.all():
            yield LearnNetwork(self.ranker, lists, epochs, is_by_time=cut == "temporal")

    def _user_regression(self, lists: TrainingLists) -> ListRegression:
        """Tell the ranker the range of the histories' lengths, and return the problem for its weights."""
        ranker = self.ranker
        log_lengths = lists.lengths.log()
        ranker.log_lengths.copy_(torch.stack([log_lengths.min(), log_lengths.mean(), log_lengths.max()]))
        by_row = log_lengths.new_tensor([[1], [_SLOPE_PENALTY_MULTIPLIER]])  # the intercepts, then the slopes
        penalty = self.settings.shrinkage * by_row * self._penalty_multipliers()
        # The `context` multiplies the two rows of weights. It is 1 and the history's centred log length.
        return lists.regression(ranker.of_users.clone(), penalty, ranker.context(lists.lengths))

    def _penalty_multipliers(self) -> Tensor:
        """Return each feature's L2 penalty, as a multiple of `shrinkage`."""
        constant_names = self.signals.constant_names
        return self.worth.new_tensor(
            [_CONSTANT_PENALTY_MULTIPLIER if name in constant_names else 1.0 for name in self.ranker.names]
        )

    def _store_histories(self, clicks: TrainingData) -> Timeline:
        """Store the users' histories for serving, and return their events in the order of time."""
        holds_events = self.history.holds_events
        # `all_events` has every kind of event, and `clicks.events` has only the target kinds.
        rows = clicks.all_events if holds_events else clicks.events
        events = Histories.of_events(rows, clicks.shape, clicks.kinds)
        self.history.keep(events if holds_events else Histories.of_clicks(clicks))
        return Timeline.of(events, self.signals.sizes)

    def _align_with(self, earlier: Earlier) -> None:
        """Rotate the item factors into the earlier model's coordinates, so that exports stay comparable."""
        taste = self.signals.taste
        old_items = earlier.items[taste.items]  # the earlier model's indices of the items that have factors
        taste.align(earlier.model.signals.taste.factors_of(old_items) * (old_items != UNKNOWN)[:, None])

    def as_start(self) -> Self:
        """Return a blank model that has only the parts of this one that a warm start reads."""
        start = self.blank(self.settings, self.sizes).to(self.cut.device)
        start.ranker = self.ranker
        start.cut = self.cut
        start.worth = self.worth
        start.signals.taste = self.signals.taste
        for blank_source, source in zip(start.sources, self.sources, strict=True):
            if source.reads_sequences:
                blank_source.model = source.model
        return start

    def _may_keep_ranker(self, earlier: Earlier) -> bool:
        """Say whether the earlier ranker was learned for the same features and task, on most of the rows."""
        old = earlier.model
        has_same_features = old.settings == self.settings and old.ranker.names == self.ranker.names
        has_same_task = (
            bool(old.cut == self.cut)
            and old.sizes.kinds.targets == self.sizes.kinds.targets
            and old.sizes.repeats == self.sizes.repeats  # whether items that a user has are predicted too
        )
        is_by_time = _CUTS[int(self.cut)] == "temporal"
        min_seen_fraction = _MIN_SEEN_FRACTION_BY_TIME if is_by_time else _MIN_SEEN_FRACTION
        return has_same_features and has_same_task and earlier.seen_fraction > min_seen_fraction

    def updated(self, change: Change) -> Self:
        """Return a copy whose histories and signals take in new rows. The ranker stays as it is."""
        model = grown(self, change.sizes)
        sizes = model.signals.sizes
        events = change.histories.events if self.history.holds_events else change.histories
        model.history.keep(events)
        if sizes.kinds.others:  # the signals count the pairs of every kind, and not only the targets
            after = merged_pairs(change.histories.events, sizes)[0]
            before = merged_pairs(change.earlier.events, sizes)[0]
            change = replace(change, histories=after, earlier=before)
        # Ratings and counts are still ranked against the `quantiles` of the training data.
        model.signals.update(change, Timeline.of(events, sizes, self.signals.quantiles), self.settings)
        for source in model.sources:  # a source that can score a history now does so for these users
            source.has_new_rows.index_fill_(0, change.users, True)
        return model

    def rerank(self, query: Query) -> RankedScores:
        """Return the query's scores, computed on demand. Without histories, it uses the stored ones.

        `query.is_known` marks the rows that have any interactions, even if their user is `UNKNOWN`.
        """
        has_given_histories = query.histories is not None
        if not has_given_histories:
            if query.n_known == len(query):
                histories = self.history.histories[query.users]
            else:  # `spread` inserts empty histories for the other rows
                histories = self.history.histories[query.known_users()].spread(query.is_known)
            if self.history.holds_events and not needs_every_event(self.sizes):
                # The events are stored only for a sequence model. The signals expect each item once, so the
                # events are merged, and the originals go along as `with_repeats`.
                histories = replace(merged_pairs(histories, self.sizes)[0], with_repeats=histories)
            query = Query(query.users, query.is_known, histories)
        cut = _CUTS[int(host_copy(self.cut))]
        features, lengths = all_features(self.signals, self.sources, query, cut, has_given_histories)
        return self.ranker.scores(features, lengths, self.sizes.items)

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        return pair_scores(self, users, items, self.sizes.items)

    def score_users(self, users: Tensor) -> Tensor:
        query = Query(users, torch.ones_like(users, dtype=torch.bool))
        return every_score(self, query, self.sizes.items)

    def score_histories(self, histories: Histories) -> Tensor:
        unknown_users = torch.full_like(histories.degrees(), UNKNOWN, dtype=torch.int64)
        query = Query(unknown_users, torch.ones_like(unknown_users, dtype=torch.bool), histories)
        return every_score(self, query, self.sizes.items)

    def score_newcomers(self) -> Tensor:
        return (self.ranker.of_newcomers @ self.signals.of_items)[0]

    def has_events(self, users: Tensor) -> Tensor:
        return self.history.has_entries(users)

    def _pairs(self) -> Histories:
        """Return the stored histories, with one entry for each pair of a user and an item."""
        histories = self.history.histories
        return merged_pairs(histories, self.sizes)[0] if self.history.holds_events else histories

    def item_vectors(self) -> Tensor:
        taste = self.signals.taste
        # Where an item has no factors, `every_vector` gives it the mean of its users' vectors.
        return taste.factors if taste.is_complete else taste.every_vector(self._pairs())

    retrieval_factors = item_vectors

    def item_rows(self) -> list[Tensor | SparseRows]:
        """Return the matrices by which items are compared: their factors, their users and their content."""
        content = [similarity.matrix for similarity in self.signals.content.values()]
        return [self.item_vectors(), self._pairs().binarized().transposed(), *content]

    def tables(self, scale: Scale) -> dict[str, Table]:
        signals = dict(zip(self.signals.item_names, self.signals.of_items, strict=True))
        item_columns = {
            "newcomer_score": self.score_newcomers(),
            **{name: signals[name] for name in EXPORTED_SIGNALS if name in signals},
            "taste": self.item_vectors(),
        }
        tables = user_and_item_tables({"count": self._pairs().degrees()}, item_columns)
        for source in self.sources:
            tables |= {f"{source.name}_{name}": table for name, table in source.model.tables(scale).items()}
        return tables

    def charts(self) -> dict[str, Chart]:
        ranker = self.ranker
        intercepts, slopes = ranker.of_users
        return {
            "worth": Chart("bars", self.worth, "", "loss without it", labels=list(self.feature_names)),
            "weights": Chart("bars", intercepts, "", "weight", labels=ranker.names),
            "weights_by_history_length": Chart("bars", slopes, "", "per log(length)", labels=ranker.names),
            "newcomer_weights": Chart(
                "bars", ranker.of_newcomers[0], "", "weight", labels=ranker.newcomer_names
            ),
        }


def _taste_start(held_out: HeldOutLists | None, earlier: Earlier | None) -> TasteStart | None:
    """Return the factors to start the final SVD from: those of step 1, or else the earlier model's.

    An earlier model `is_outdated` if it was trained on too few of the present rows to be continued.
    """
    if held_out:
        return held_out.taste_start
    if earlier and not earlier.is_outdated:
        return TasteStart(earlier.model.signals.taste, earlier.items)
    return None
