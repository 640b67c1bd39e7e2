"""Gathers the hybrid's built-in features, which are called signals: it fits, updates and computes them.

All that they store is about items. A user is known only by a history, which is given when a list is made.
The hybrid is a learned ranker. These are the sources of its signals:

    links    sparse item-item matrices: co-occurrence (neighbours), EASE, what follows an item (next), and
             what comes shortly before or after it (session)
    taste    the history's projection on the leading singular vectors, as in PureSVD
    content  the similarity of an item's text, attributes or vectors to those of the history
    own      how often and how lately the user has had the item itself
    eras     the item's popularity in the time span (era) in which the history ended

A weighting gives each item of a history a weight: 1 (whole), by its rating or count (liked), by ever steeper
recency (recent, latest, last), or by a kind of event, such as view or buy. A timeline holds the events in
order of time, and its `pairs` are one event for each user and item.
"""

from typing import ClassVar, cast

import torch
from torch import Tensor, nn

from recmodels.data.histories import Histories
from recmodels.data.indexed import Content, Sizes
from recmodels.models.change import Change
from recmodels.models.hybrid.activity import Activity, kinds_with_features, weighting_names
from recmodels.models.hybrid.content import ContentSimilarity
from recmodels.models.hybrid.eras import Eras
from recmodels.models.hybrid.item_signals import item_signal_names, item_signals
from recmodels.models.hybrid.links import (
    FAINT_GAIN,
    GAIN,
    Links,
    count_neighbours,
    count_sequences,
    link_layout,
    solve_ease,
    update_ease,
)
from recmodels.models.hybrid.own_items import OwnItems
from recmodels.models.hybrid.settings import HybridSettings
from recmodels.models.hybrid.taste import Taste, TasteStart
from recmodels.models.hybrid.timeline import Timeline
from recmodels.models.hybrid.weightings import SUMMARIES, WEIGHTINGS
from recmodels.ops.host_copies import host_copy
from recmodels.ops.link_features import LinkFeatures
from recmodels.ops.memory import release_free_memory
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import VaryingDims, buffer, store, zeros
from recmodels.ranking.features import CandidateFeatures, ItemFeatures, QueryFeatures

# An item is frequent if it has this many users, or is among this many of the most popular. Both were chosen
# empirically, and trade accuracy on rare items against the memory that a large catalogue takes.
_MIN_USERS_IF_FREQUENT = 5
_N_ALWAYS_FREQUENT = 20_000


def frequent_items(counts: Tensor) -> Tensor:
    """Return a mask of the items that get factors, EASE weights and a full row of item-item links."""
    if len(counts) <= _N_ALWAYS_FREQUENT:
        return torch.ones_like(counts, dtype=torch.bool)
    popular = counts.argsort(descending=True, stable=True)[:_N_ALWAYS_FREQUENT]
    return (counts >= _MIN_USERS_IF_FREQUENT).index_fill_(0, popular, True)


def _link_signals(sizes: Sizes) -> dict[str, dict[str, tuple[str, float]]]:
    """Return the features of each item-item matrix: their names, weightings of the history, and gains.

    A score v becomes sign(v) log(1 + gain |v|). `FAINT_GAIN` is the larger, to tell a faint score from none.
    """
    neighbours = {"neighbours": ("whole", GAIN), "faint_neighbours": ("whole", FAINT_GAIN)}
    ease = {"ease": ("whole", GAIN)}
    if sizes.has_counts:
        ease["liked_ease"] = "liked", GAIN
    for kind in kinds_with_features(sizes):
        neighbours[f"neighbours {kind}"] = f"kind {kind}", GAIN
        ease[f"ease {kind}"] = f"kind {kind}", GAIN
    if not sizes.has_times:
        return {"neighbours": neighbours, "ease": ease}
    return {
        "neighbours": neighbours | {"recent_neighbours": ("recent", GAIN)},
        "ease": ease,
        "next": {"next": ("latest", GAIN), "last_next": ("last", GAIN)},
        "session": {"session": ("whole", GAIN), "latest_session": ("latest", GAIN)},
    }


class Signals(nn.Module):
    """Holds every source of built-in features that data of these `sizes` allows.

    An item-item or low-rank score is divided by its root mean square over the items of training, and passed
    through a signed logarithm. That puts every history and data set on one scale, which stays the same when
    an update adds items.
    """

    varying_dims: ClassVar[VaryingDims] = {"quantiles": (0,)}  # This buffer's length may change.

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes
        self.n_fitted = buffer(torch.tensor(sizes.items))  # the size of the catalogue in training
        links = {name: Links(name, sizes.items, signals) for name, signals in _link_signals(sizes).items()}
        self.links = cast(dict[str, Links], nn.ModuleDict(links))
        self.link_layout = link_layout(links.values(), weighting_names(sizes))
        # Taste and content take a dense vector for each weighting of a history, so they use only these.
        weightings = ["whole", "latest"] if sizes.has_times else ["whole"]
        self.dense_weightings = [WEIGHTINGS.index(name) for name in weightings]
        self.taste = Taste(sizes.items, weightings)
        content = {name: ContentSimilarity(name, sizes.items, weightings) for name in sizes.content}
        self.content = cast(dict[str, ContentSimilarity], nn.ModuleDict(content))
        # An item of the history can be listed if repeats are, or if it was, say, viewed but not bought.
        has_other_kinds = not set(sizes.trained_kinds) <= set(sizes.kinds.targets)
        self.own = OwnItems(sizes) if sizes.repeats or has_other_kinds else None
        # `has_clock` means real timestamps, whereas `has_times` is also true of a mere order.
        self.eras = Eras(sizes.items) if sizes.has_clock else None
        self.item_names = item_signal_names(sizes)
        self.of_items = zeros(len(self.item_names), sizes.items)  # the features that depend on the item alone
        self.is_new = zeros(sizes.items, dtype=torch.bool)  # whether the item has no events
        self.quantiles = zeros(0)  # the quantiles of the training ratings or counts
        self.now = zeros(dtype=torch.int64)  # the time of the latest event
        # These features describe the history alone. All but its length need real times.
        self.query_names = list(SUMMARIES if sizes.has_clock else SUMMARIES[:1])

    @property
    def names(self) -> dict[str, list[str]]:
        """The features' names, grouped by their source, in the order that `features` returns them."""
        sources = {**self.links, "taste": self.taste, **self.content, "own": self.own, "eras": self.eras}
        names = {name: source.names for name, source in sources.items() if source}
        return names | {"query": self.query_names}

    @property
    def constant_names(self) -> list[str]:
        """The names of the features that are the same for all items of a query."""
        # A scale feature is log(1 / the root mean square that an item-item score was divided by).
        return [*self.query_names, *(name for links in self.links.values() for name in links.scale_names)]

    def fit(
        self, timeline: Timeline, content: Content, settings: HybridSettings, start: TasteStart | None = None
    ) -> None:
        """Fit every source to the timeline's events. The singular vectors start from `start`, if given."""
        store(self.quantiles, timeline.quantiles)
        pairs = timeline.pairs()
        counts = self._fit_item_signals(timeline, pairs)
        is_frequent = frequent_items(counts)

        def release() -> None:
            # On a small catalogue, getting the memory back again would take a fifth of the time.
            if len(counts) > _N_ALWAYS_FREQUENT:
                release_free_memory()

        release()
        by_item = self._count_links(timeline, pairs, is_frequent, settings).transposed()
        release()
        solve_ease(self.links["ease"], by_item, is_frequent, settings)
        release()
        self.taste.fit(by_item, is_frequent, settings.rank, start)
        release()
        if self.own:
            self.own.fit(timeline)
        self._store_content(content, content.features if self.content else None, counts)

    def update(self, change: Change, timeline: Timeline, settings: HybridSettings) -> None:
        """Take in new rows, far more cheaply than `fit`.

        `change.histories` must cover every kind of event, and not only the kinds to predict. EASE is solved
        again for the `grown_items`, whose number of users has grown enough, or for all if that is quicker.
        """
        pairs = timeline.pairs()
        counts = self._fit_item_signals(timeline, pairs)
        is_frequent = frequent_items(counts)
        update_ease(
            self.links["ease"], change.histories.binarized(), change.grown_items(), is_frequent, settings
        )
        if change.is_substantial():  # The log, or one item's part of it, has grown enough to count again.
            by_item = self._count_links(timeline, pairs, is_frequent, settings).transposed()
            self.taste.update(by_item, is_frequent, int(self.n_fitted))
        if self.own:
            # The ranker was fitted with times in units of a period, the median gap between repeats.
            self.own.fit(timeline, keeps_period=True)
        self._store_content(change.content, change.item_attributes, counts)

    def _fit_item_signals(self, timeline: Timeline, pairs: Timeline) -> Tensor:
        """Fit the features that depend on popularity and time, and return each item's number of users."""
        counts = torch.bincount(pairs.items, minlength=pairs.shape[1])
        self.of_items.copy_(item_signals(timeline, pairs))
        self.is_new.copy_(counts == 0)
        if self.eras:
            self.eras.fit(pairs)
        self.now.copy_(timeline.moments[-1])
        return counts

    def _count_links(
        self, timeline: Timeline, pairs: Timeline, is_frequent: Tensor, settings: HybridSettings
    ) -> SparseRows:
        """Fit the co-occurrence matrices, and return the binary users x items matrix behind them."""
        clicks = pairs.histories().binarized()
        count_neighbours(self.links["neighbours"], clicks, is_frequent, settings.links_per_item)
        if self.sizes.has_times:
            # `pairs` is the timeline itself if no user has an item twice.
            counts_repeats = self.sizes.repeats and pairs is not timeline
            events = timeline.histories() if counts_repeats else clicks
            count_sequences(self.links, events, is_frequent, settings.links_per_item)
        return clicks

    def _store_content(self, content: Content, attributes: SparseRows | None, counts: Tensor) -> None:
        """Store the items' content vectors, and predict cold-start items' factors from `attributes`."""
        for name, similarity in self.content.items():
            if name in content.rows:
                similarity.store(content.rows[name])
        if attributes is not None:
            self.taste.add_cold_items(attributes, counts, int(self.n_fitted))

    def features(self, histories: Histories, is_at_present: bool) -> tuple[list[CandidateFeatures], Tensor]:
        """Return the features in `names` for a batch of histories, and each history's number of items.

        A list is made for the time of its history's last event. If `is_at_present`, it is made for the end
        of the log instead, where that is later.
        """
        activity = Activity.of(histories, self.sizes, self.quantiles)
        pairs = activity.pairs
        matrices = [links.matrix for links in self.links.values()]
        n_fitted = int(host_copy(self.n_fitted))
        weightings = [activity.weightings[index] for index in self.dense_weightings]
        found: list[CandidateFeatures] = [
            LinkFeatures(self.link_layout, pairs, activity.weightings, matrices, n_fitted),
            self.taste.features(pairs, weightings),
            *(similarity.features(pairs, weightings, self.is_new) for similarity in self.content.values()),
        ]
        if self.own:
            now = activity.last_times.maximum(self.now) if is_at_present else activity.last_times
            found.append(self.own.features(activity, now))
        if self.eras and is_at_present:
            # Popularity in the last era nearly repeats the recent popularity in `item_features`, and weights
            # that play the two off against each other do not generalize. So these features are 0.
            found.append(QueryFeatures(activity.summaries.new_zeros(len(self.eras.names), pairs.n_rows)))
        elif self.eras:
            found.append(self.eras.features(activity.last_times))
        return [*found, QueryFeatures(activity.summaries[: len(self.query_names)])], pairs.degrees()

    def item_features(self) -> ItemFeatures:
        """Return the features in `item_names`, which are the same for every history."""
        return ItemFeatures(self.of_items)
