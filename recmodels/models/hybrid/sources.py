"""Lets any preset or registered model be a source of the hybrid: its scores become one more feature.

The hybrid is a learned ranker, and `Signals` are its built-in features. A query is a batch of users to rank
items for. An event has a kind, such as view or buy, and a target kind is one that is predicted. An update
adds interactions to a trained hybrid without retraining it.

Training data has `all_events` of every kind, the `events` of the target kinds, and `rows`, which keep only
the latest of those for each user-item pair. A model that `takes_every_kind` learns from `all_events`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from recmodels.data.events import latest_per_pair, lexical_order, run_starts
from recmodels.data.histories import Histories, HistoryBuffer
from recmodels.data.indexed import UNKNOWN, Cut, Rows, Sizes, TrainingData
from recmodels.errors import UserError
from recmodels.models.base import Model, Stage
from recmodels.models.capabilities import StartsWarm
from recmodels.models.earlier import Earlier
from recmodels.models.hybrid.links import GAIN
from recmodels.models.hybrid.settings import Source, source_recipe
from recmodels.models.hybrid.signals import Signals
from recmodels.models.hybrid.timeline import Timeline
from recmodels.ops import random
from recmodels.ops.squashing import normalized, squashed
from recmodels.ops.state import zeros
from recmodels.ranking.features import DenseFeature, JoinedFeatures
from recmodels.ranking.query import Query
from recmodels.ranking.sources import ScoresHistories

# A sequence model's feature is clipped here, so that very unlikely items are no outliers. The value was
# chosen empirically.
_MIN_LOG_RATIO = -8.0


def all_features(
    signals: Signals, sources: Sequence["TrainedSource"], query: Query, cut: Cut, has_later_events: bool
) -> tuple[JoinedFeatures, Tensor]:
    """Return all the ranker's features for a query that has histories, and each history's number of items.

    `cut` is the type of train-test split. Under a temporal one, items are ranked as of the end of the log.
    `has_later_events` says that the histories may hold events that the sources were not trained on.
    """
    assert query.histories is not None
    built_in, lengths = signals.features(query.histories, is_at_present=cut == "temporal")
    others = [source.feature(query, has_later_events, signals.is_new) for source in sources]
    return JoinedFeatures([*built_in, *others, signals.item_features()]), lengths


class TrainedSource(nn.Module):
    """Trains another model inside the hybrid, and turns its scores into a feature.

    A sequence model's feature is log(P(item) / the item's popularity). Popularity is divided out because the
    model's own idea of it goes stale. Any other model's scores are centred, divided by their root mean
    square, and passed through a signed logarithm.

    An update leaves the model as it is. Users with new events are then scored from their histories, and new
    items get 0.
    """

    model: Model

    def __init__(self, source: Source, sizes: Sizes) -> None:
        super().__init__()
        self.recipe = source_recipe(source)  # the model's name, class (`family`) and settings
        self.name = f"source_{self.recipe.name}"
        self.sizes = sizes.as_trained()  # without the users and items that updates have added
        self.kinds = sizes.kinds
        self._rebuild()
        # A sequence model is costly, so it is trained only once. It makes up for the events that were held
        # out of its training by reading each whole history.
        self.reads_sequences = self.model.takes_every_kind and self.model.learns_by_gradients
        self.has_new_rows = zeros(sizes.users, dtype=torch.bool)  # whether updates gave the user events
        self.item_counts = zeros(sizes.items)  # each item's events in the model's training data
        self.scale = zeros(2, dtype=torch.float64)  # the mean and the standard deviation of the ratings

    def description(self) -> dict[str, Any]:
        """Return the name, the family and every setting, so that a saved hybrid depends on no preset."""
        # The registry imports this module, so it cannot be imported at the top.
        from recmodels.models.registry import family_name

        settings = self.model.settings.model_dump()
        return {"name": self.recipe.name, "family": family_name(self.recipe.family), **settings}

    def _rebuild(self, *seed_key: object) -> None:
        """Replace the model by an untrained one, whose stored histories no update will change.

        The same `seed_key` gives the same initial parameters.
        """
        self.model = self.recipe.build(self.sizes, *seed_key).eval()
        for module in self.model.modules():
            if isinstance(module, HistoryBuffer):
                module.is_frozen = True

    def stages(self, data: TrainingData, label: str, earlier: Earlier | None = None) -> Iterator[Stage]:
        """Yield the stages that train a fresh model, with a warm start if there is an `earlier` one.

        A source may be trained several times, so each stage's name gets the `label`.
        """
        self._rebuild(int(random.integers(2**31, 1)))
        model = self.model.to(data.device).train()
        view = model.training_view(data)  # An implicit-feedback model gets the data as clicks.
        self.scale.copy_(self.scale.new_tensor([data.scale.mean, data.scale.std]))
        self.item_counts.copy_(torch.bincount(data.all_events.items, minlength=data.n_items))
        stages = model.warm_stages(view, earlier) if earlier and isinstance(model, StartsWarm) else None
        if not stages:
            stages = model.stages(view)
        for stage in stages:
            stage.name = f"{self.recipe.name}_{label}_{stage.name}"
            stage.validates = False  # the hybrid cannot score yet
            yield stage
        self.model.eval()

    def as_start(self, earlier: Earlier) -> Earlier:
        """Return this source's part of a warm start from the `earlier` hybrid that it belongs to.

        The source's model does not know the users and items that updates have added to that hybrid.
        """
        users = earlier.users.where(earlier.users < self.sizes.users, UNKNOWN)
        items = earlier.items.where(earlier.items < self.sizes.items, UNKNOWN)
        return replace(earlier, model=self.model, users=users, items=items)

    def feature(self, query: Query, has_later_events: bool, is_new: Tensor) -> DenseFeature:
        """Return the feature for every item.

        It is 0 for those that have no events in the hybrid, which `is_new` marks, or in the model's data.
        """
        scores = self._scores(query, has_later_events or self.reads_sequences)
        n_items = self.sizes.items
        if self.reads_sequences:
            counts = self.item_counts[:n_items] + 1
            log_popularity = (counts / counts.sum()).log()
            values = (scores.log_softmax(1) - log_popularity).clamp(min=_MIN_LOG_RATIO)
        else:
            # `squashed` is sign(v) log(1 + GAIN |v|). The gain is small, so this is nearly linear.
            values = squashed(normalized(scores - scores.mean(1, keepdim=True), n_items), GAIN)
        is_unknown = is_new | (self.item_counts == 0)
        return DenseFeature(pad(values, (0, len(is_new) - n_items)).masked_fill(is_unknown, 0))

    def _scores(self, query: Query, has_later_events: bool) -> Tensor:
        """Return (len(query), n_trained_items) scores, with 0 for a user of whom the model knows nothing.

        A user is scored by their index if the model was trained on all their events, or if it cannot score a
        history. Any other user of the query is scored from their history.
        """
        model = self.model
        histories = query.histories
        assert histories is not None
        scores = histories.values.new_zeros(len(query), self.sizes.items)
        # `is_known` marks the query's users who have any interactions, even those with no index in the model.
        is_by_index = query.is_known & (query.users != UNKNOWN) & (query.users < self.sizes.users)
        if isinstance(model, ScoresHistories):
            is_by_index &= ~self.has_new_rows[query.users * is_by_index] & (not has_later_events)
            rows = (~is_by_index).nonzero()[:, 0]  # positions in the query
            inputs = self._as_input(histories.events[rows])
            used = inputs.events if model.takes_every_kind else inputs
            non_empty = (used.degrees() > 0).nonzero()[:, 0]
            if len(non_empty):
                scores[rows[non_empty]] = model.score_histories(inputs[non_empty])
        elif (query.is_known & (query.users == UNKNOWN)).any():
            raise UserError(f"The source {self.recipe.name} cannot score a history without retraining.")
        rows = is_by_index.nonzero()[:, 0]
        if len(rows):
            scores[rows] = model.score_users(query.users[rows])
        return scores

    def _as_input(self, histories: Histories) -> Histories:
        """Convert events of any kind into the histories that the model takes, over the items it knows."""
        events = replace(histories.where(histories.columns < self.sizes.items), n_columns=self.sizes.items)
        targets = events.in_order().of_targets(self.kinds)
        # A history has one entry for each item, and keeps the separate events as `with_repeats`.
        pairs = targets.merged(self.sizes.adds_repeats)[0]
        known = replace(pairs, with_repeats=events if self.model.takes_every_kind else targets).in_order()
        if not self.model.scores_ratings:
            return known
        return known.mapped(self._standardized)

    def _standardized(self, histories: Histories) -> Tensor:
        return ((histories.values - self.scale[0]) / self.scale[1]).float().nan_to_num_(0)


def without_events(data: TrainingData, timeline: Timeline, is_kept: Tensor) -> TrainingData:
    """Return `data` with only those events of its `timeline` that the mask `is_kept` marks.

    The browsed items and the tags lose the removed user-item pairs too, since they would give them away.

    A model needs an event for every user and item. One that would have none keeps its first target event.
    That leaks nothing, since the ranker takes the feature only for users and items that have other events.
    """
    n_items = data.n_items
    removed = timeline[~is_kept]
    all_events = data.all_events
    is_removed = _are_among(all_events, removed)
    kinds = all_events.kinds
    is_target = torch.ones_like(is_removed) if kinds is None else data.kinds.is_target(kinds)
    positions = torch.arange(len(all_events), device=data.device)
    for indices, count in (all_events.users, data.n_users), (all_events.items, n_items):
        firsts = positions.new_full((count,), len(all_events))
        firsts.scatter_reduce_(0, indices[is_target], positions[is_target], "amin")
        has_none_left = torch.bincount(indices[~is_removed], minlength=count) == 0
        has_target = firsts < len(all_events)
        is_removed[firsts[has_none_left & has_target]] = False
    events = all_events[is_target & ~is_removed]
    rows = latest_per_pair(events)
    if rows.ratings is not None:
        rows = replace(rows, ratings=data.scale.standardize(rows.ratings))
    if not data.adds_repeats:  # A pair's latest value then counts, instead of the sum of its values.
        events = latest_per_pair(events)
    # `events_of_every_kind` is the field behind `all_events`. It is None if those are just the `events`.
    of_every_kind = None if data.events_of_every_kind is None else all_events[~is_removed]
    hidden_pairs = Rows(removed.users, removed.items).pair_keys(n_items)
    data = replace(data, rows=rows, events=events, events_of_every_kind=of_every_kind)

    def is_shown(table: Any) -> Tensor:
        return ~torch.isin(Rows(table.users, table.items).pair_keys(n_items), hidden_pairs)

    if data.browsed is not None:
        data = replace(data, browsed=data.browsed[is_shown(data.browsed)])
    tags = data.tags
    if tags is not None:
        shown = is_shown(tags)
        tags = replace(tags, users=tags.users[shown], items=tags.items[shown], tags=tags.tags[shown])
        data = replace(data, tags=tags)
    return data


def _are_among(events: Rows, some: Timeline) -> Tensor:
    """Return a mask of the `events` that match one of `some` in user, item, time and kind."""
    n_items = some.shape[1]
    # A timeline's `moments` are its events' times, which are all 0 if the data has none.
    moments = Histories.of_events(events, some.shape).times * some.sizes.has_times
    columns = [
        torch.cat([events.pair_keys(n_items), Rows(some.users, some.items).pair_keys(n_items)]),
        torch.cat([moments, some.moments]),
    ]
    if events.kinds is not None and some.kinds is not None:
        columns.append(torch.cat([events.kinds, some.kinds]))
    # Sorting both sets together gives equal events the same key.
    order = lexical_order(*columns)
    starts_run = run_starts(*(column[order] for column in columns))
    keys = torch.empty_like(order).scatter_(0, order, starts_run.cumsum(0))
    return torch.isin(keys[: len(events)], keys[len(events) :])
