"""Other models as sources of the hybrid: any preset or registered model gives it one more feature."""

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

_LEAST_LOG_RATIO = -8.0


def all_features(
    signals: Signals, sources: Sequence["TrainedSource"], query: Query, cut: Cut, has_later_events: bool
) -> tuple[JoinedFeatures, Tensor]:
    """For a query with histories; and their lengths. They may have events that the sources have not seen."""
    assert query.histories is not None
    own, lengths = signals.features(query.histories, is_at_present=cut == "temporal")
    others = [source.feature(query, has_later_events, signals.is_new) for source in sources]
    return JoinedFeatures([*own, *others, signals.for_everyone()]), lengths


class TrainedSource(nn.Module):
    """A next-item model's feature is its log-probability over the item's popularity, which goes out of date.
    Any other model's scores, less their mean over the items, are squashed as in `Signals`.

    An update leaves the model as it is. Users with new rows are then scored from their histories, and new
    items get 0.
    """

    model: Model

    def __init__(self, source: Source, sizes: Sizes) -> None:
        super().__init__()
        self.recipe = source_recipe(source)
        self.name = f"source_{self.recipe.name}"
        self.sizes = sizes.as_trained()
        self.kinds = sizes.kinds
        self._rebuild()
        # Such a model is dear to train, and makes up for the events that it missed by reading them.
        self.reads_sequences = self.model.takes_every_kind and self.model.learns_by_gradients
        self.has_new_rows = zeros(sizes.users, dtype=torch.bool)
        self.item_counts = zeros(sizes.items)  # of the events that the model was trained on
        self.scale = zeros(2, dtype=torch.float64)  # the mean and the standard deviation of the ratings

    def description(self) -> dict[str, Any]:
        """With its family and every setting, so that a saved model depends on no preset."""
        from recmodels.models.registry import family_name  # which imports the hybrid

        settings = self.model.settings.model_dump()
        return {"name": self.recipe.name, "family": family_name(self.recipe.family), **settings}

    def _rebuild(self, *seed_key: object) -> None:
        self.model = self.recipe.build(self.sizes, *seed_key).eval()
        for module in self.model.modules():
            if isinstance(module, HistoryBuffer):
                module.is_frozen = True

    def stages(self, data: TrainingData, label: str, earlier: Earlier | None = None) -> Iterator[Stage]:
        """Train a fresh model, or one that starts from an `earlier` one of this source.

        `label` tells this fit's stages from those of the others.
        """
        self._rebuild(int(random.integers(2**31, 1)))
        model, view = self.model.to(data.device).train(), self.model.training_view(data)
        self.scale.copy_(self.scale.new_tensor([data.scale.mean, data.scale.std]))
        self.item_counts.copy_(torch.bincount(data.all_events.items, minlength=data.n_items))
        warm = model.warm_stages(view, earlier) if earlier and isinstance(model, StartsWarm) else None
        for stage in warm or model.stages(view):
            stage.name = f"{self.recipe.name}_{label}_{stage.name}"
            stage.validates = False  # the hybrid cannot score yet
            yield stage
        self.model.eval()

    def as_start(self, earlier: Earlier) -> Earlier:
        """From the `earlier` hybrid that this is a source of, which updates may have given more ids."""
        users = earlier.users.where(earlier.users < self.sizes.users, UNKNOWN)
        items = earlier.items.where(earlier.items < self.sizes.items, UNKNOWN)
        return replace(earlier, model=self.model, users=users, items=items)

    def feature(self, query: Query, has_later_events: bool, is_new: Tensor) -> DenseFeature:
        scores = self._scores(query, has_later_events or self.reads_sequences)
        n_items = self.sizes.items
        if self.reads_sequences:
            counts = self.item_counts[:n_items] + 1
            values = (scores.log_softmax(1) - (counts / counts.sum()).log()).clamp(min=_LEAST_LOG_RATIO)
        else:
            values = squashed(normalized(scores - scores.mean(1, keepdim=True), n_items), GAIN)
        return DenseFeature(
            pad(values, (0, len(is_new) - n_items)).masked_fill(is_new | (self.item_counts == 0), 0)
        )

    def _scores(self, query: Query, has_later_events: bool) -> Tensor:
        """(len(query), the items that the model was trained on); 0 for a user of whom it knows nothing."""
        model, histories = self.model, query.histories
        assert histories is not None
        scores = histories.values.new_zeros(len(query), self.sizes.items)
        is_trained = query.is_known & (query.users != UNKNOWN) & (query.users < self.sizes.users)
        if isinstance(model, ScoresHistories):
            is_trained &= ~self.has_new_rows[query.users * is_trained] & (not has_later_events)
            rows = (~is_trained).nonzero()[:, 0]
            own = self._as_input(histories.events[rows])
            used = own.events if model.takes_every_kind else own
            if len(informative := (used.degrees() > 0).nonzero()[:, 0]):
                scores[rows[informative]] = model.score_histories(own[informative])
        elif (query.is_known & (query.users == UNKNOWN)).any():
            raise UserError(f"The source {self.recipe.name} cannot score a history without retraining.")
        if len(rows := is_trained.nonzero()[:, 0]):
            scores[rows] = model.score_users(query.users[rows])
        return scores

    def _as_input(self, histories: Histories) -> Histories:
        """From entries that may be events of any kind."""
        events = replace(histories.where(histories.columns < self.sizes.items), n_columns=self.sizes.items)
        targets = events.in_order().of_targets(self.kinds)
        pairs = targets.merged(self.sizes.adds_repeats)[0]
        known = replace(pairs, with_repeats=events if self.model.takes_every_kind else targets).in_order()
        if not self.model.scores_ratings:
            return known
        return known.mapped(lambda own: ((own.values - self.scale[0]) / self.scale[1]).float().nan_to_num_(0))


def without_events(data: TrainingData, timeline: Timeline, is_kept: Tensor) -> TrainingData:
    """`data` with only these events of its `timeline`, and with the pairs that go hidden in its side tables.

    Every user and item must keep an event. One that would not keeps its first target, which gives nothing
    away: the ranker takes the feature only from users and items that have other events.
    """
    n_items, gone = data.n_items, timeline[~is_kept]
    every = data.all_events
    is_gone = _are_among(every, gone)
    is_target = data.kinds.is_target(every.kinds) if every.kinds is not None else torch.ones_like(is_gone)
    positions = torch.arange(len(every), device=data.device)
    for owners, count in (every.users, data.n_users), (every.items, n_items):
        firsts = positions.new_full((count,), len(every))
        firsts.scatter_reduce_(0, owners[is_target], positions[is_target], "amin")
        is_bare = (torch.bincount(owners[~is_gone], minlength=count) == 0) & (firsts < len(every))
        is_gone[firsts[is_bare]] = False
    events = every[is_target & ~is_gone]
    rows = latest_per_pair(events)
    if rows.ratings is not None:
        rows = replace(rows, ratings=data.scale.standardize(rows.ratings))
    if not data.adds_repeats:
        events = latest_per_pair(events)
    others = None if data.with_other_events is None else every[~is_gone]
    hidden = Rows(gone.users, gone.items).pair_keys(n_items)
    data = replace(data, rows=rows, events=events, with_other_events=others)

    def is_shown(part: Any) -> Tensor:
        return ~torch.isin(Rows(part.users, part.items).pair_keys(n_items), hidden)

    if data.browsed is not None:
        data = replace(data, browsed=data.browsed[is_shown(data.browsed)])
    if (tags := data.tags) is not None:
        shown = is_shown(tags)
        data = replace(
            data, tags=replace(tags, users=tags.users[shown], items=tags.items[shown], tags=tags.tags[shown])
        )
    return data


def _are_among(events: Rows, some: Timeline) -> Tensor:
    """Whether each event has the user, the item, the moment and the kind of one of `some`."""
    moments = Histories.of_events(events, some.shape).times * some.sizes.has_times
    columns = [
        torch.cat([events.pair_keys(some.shape[1]), Rows(some.users, some.items).pair_keys(some.shape[1])]),
        torch.cat([moments, some.moments]),
    ]
    if events.kinds is not None and some.kinds is not None:
        columns.append(torch.cat([events.kinds, some.kinds]))
    order = lexical_order(*columns)
    numbers = torch.empty_like(order).scatter_(
        0, order, run_starts(*(own[order] for own in columns)).cumsum(0)
    )
    return torch.isin(numbers[: len(events)], numbers[len(events) :])
