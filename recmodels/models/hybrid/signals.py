"""Everything that the hybrid knows of items, and what it says about any history."""

from typing import ClassVar, cast

import torch
from torch import Tensor, nn

from recmodels.data.histories import Histories
from recmodels.data.indexed import Content, Sizes
from recmodels.models.change import Change
from recmodels.models.hybrid.activity import Activity, signalled_kinds, weighting_names
from recmodels.models.hybrid.content import Likeness
from recmodels.models.hybrid.eras import Eras
from recmodels.models.hybrid.item_signals import item_signal_names, item_signals
from recmodels.models.hybrid.links import (
    FAINT_GAIN,
    GAIN,
    Links,
    count_neighbours,
    count_sequences,
    follow_ease,
    link_layout,
    solve_ease,
)
from recmodels.models.hybrid.own_items import OwnItems
from recmodels.models.hybrid.settings import HybridSettings
from recmodels.models.hybrid.taste import Taste, TasteStart
from recmodels.models.hybrid.timeline import Timeline
from recmodels.models.hybrid.weightings import SUMMARIES, WEIGHTINGS
from recmodels.ops.host_copies import host_copy
from recmodels.ops.links import LinkFeatures
from recmodels.ops.memory import release_free_memory
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import VaryingDims, buffer, store, zeros
from recmodels.ranking.features import Features, ItemFeatures, QueryFeatures

# An item is frequent if it has this many users, or is among this many of the most popular.
_FREQUENT_USERS = 5
_FREQUENT_ITEMS = 20_000


def frequent_items(counts: Tensor) -> Tensor:
    """A mask of the items that are worth factors, a place in EASE, and a full row of links."""
    if len(counts) <= _FREQUENT_ITEMS:
        return torch.ones_like(counts, dtype=torch.bool)
    popular = counts.argsort(descending=True, stable=True)[:_FREQUENT_ITEMS]
    return (counts >= _FREQUENT_USERS).index_fill_(0, popular, True)


def _link_signals(sizes: Sizes) -> dict[str, dict[str, tuple[str, float]]]:
    """By matrix, the weighting and the gain of each signal."""
    neighbours = {"neighbours": ("whole", GAIN), "faint_neighbours": ("whole", FAINT_GAIN)}
    ease = {"ease": ("whole", GAIN)}
    if sizes.has_counts:
        ease["liked_ease"] = "liked", GAIN
    for kind in signalled_kinds(sizes):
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
    """The sources of the hybrid's own features. `names` has each one's features, in the order of `features`.

    A signal from links or taste is divided by its root mean square over the items of training, and squashed
    by a signed logarithm. That puts every history and data set on one scale, which added items do not move.
    """

    varying_dims: ClassVar[VaryingDims] = {"quantiles": (0,)}

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes
        self.n_fitted = buffer(torch.tensor(sizes.items))  # the size of the catalogue in training
        links = {name: Links(name, sizes.items, signals) for name, signals in _link_signals(sizes).items()}
        self.links = cast(dict[str, Links], nn.ModuleDict(links))
        self.link_layout = link_layout(links.values(), weighting_names(sizes))
        weightings = ["whole", "latest"] if sizes.has_times else ["whole"]  # for taste and content
        self.dense_weightings = [WEIGHTINGS.index(name) for name in weightings]
        self.taste = Taste(sizes.items, weightings)
        content = {name: Likeness(name, sizes.items, weightings) for name in sizes.content}
        self.content = cast(dict[str, Likeness], nn.ModuleDict(content))
        may_list_own_items = sizes.repeats or not set(sizes.trained_kinds) <= set(sizes.kinds.targets)
        self.own = OwnItems(sizes) if may_list_own_items else None
        self.eras = Eras(sizes.items) if sizes.has_clock else None
        self.item_names = item_signal_names(sizes)
        self.of_items = zeros(len(self.item_names), sizes.items)  # see `item_signals`
        self.is_new = zeros(sizes.items, dtype=torch.bool)  # has no event
        self.quantiles = zeros(0)  # see `preferences`
        self.now = zeros(dtype=torch.int64)  # the time of the latest event
        self.query_names = list(SUMMARIES if sizes.has_clock else SUMMARIES[:1])

    @property
    def names(self) -> dict[str, list[str]]:
        """By source."""
        sources = {**self.links, "taste": self.taste, **self.content, "own": self.own, "eras": self.eras}
        return {name: source.names for name, source in sources.items() if source} | {
            "query": self.query_names
        }

    @property
    def constant_names(self) -> list[str]:
        """Of the features that are the same for all items of a query."""
        return [*self.query_names, *(name for links in self.links.values() for name in links.scale_names)]

    def fit(
        self, timeline: Timeline, content: Content, settings: HybridSettings, start: TasteStart | None = None
    ) -> None:
        store(self.quantiles, timeline.quantiles)
        pairs = timeline.pairs()
        counts = self._count(timeline, pairs)
        is_frequent = frequent_items(counts)
        # On a small catalogue, getting the memory back again would take a fifth of the time.
        release = release_free_memory if len(counts) > _FREQUENT_ITEMS else lambda: None
        release()
        by_item = self._link(timeline, pairs, is_frequent, settings).transposed()
        release()
        solve_ease(self.links["ease"], by_item, is_frequent, settings)
        release()
        self.taste.fit(by_item, is_frequent, settings.rank, start)
        release()
        if self.own:
            self.own.fit(timeline)
        self._describe(content, content.features if self.content else None, counts)

    def take_in(self, change: Change, timeline: Timeline, settings: HybridSettings) -> None:
        """Follow new rows, at a small part of the cost of `fit`. `change` has the pairs of every kind."""
        pairs = timeline.pairs()
        counts = self._count(timeline, pairs)
        is_frequent = frequent_items(counts)
        follow_ease(self.links["ease"], change.histories.flags(), change.grown_items(), is_frequent, settings)
        if change.is_substantial():
            by_item = self._link(timeline, pairs, is_frequent, settings).transposed()
            self.taste.follow(by_item, is_frequent, int(self.n_fitted))
        if self.own:
            self.own.fit(timeline, keeps_period=True)
        self._describe(change.content, change.item_attributes, counts)

    def _count(self, timeline: Timeline, pairs: Timeline) -> Tensor:
        """Returns each item's number of users."""
        counts = torch.bincount(pairs.items, minlength=pairs.shape[1])
        self.of_items.copy_(item_signals(timeline, pairs))
        self.is_new.copy_(counts == 0)
        if self.eras:
            self.eras.fit(pairs)
        self.now.copy_(timeline.moments[-1])
        return counts

    def _link(
        self, timeline: Timeline, pairs: Timeline, is_frequent: Tensor, settings: HybridSettings
    ) -> SparseRows:
        """Count which items stand near each other in histories. Returns the clicks."""
        clicks = pairs.histories().flags()
        count_neighbours(self.links["neighbours"], clicks, is_frequent, settings.links_per_item)
        if self.sizes.has_times:
            events = timeline.histories() if self.sizes.repeats and pairs is not timeline else clicks
            count_sequences(self.links, events, is_frequent, settings.links_per_item)
        return clicks

    def _describe(self, content: Content, attributes: SparseRows | None, counts: Tensor) -> None:
        for name, likeness in self.content.items():
            if name in content.rows:
                likeness.keep(content.rows[name])
        if attributes is not None:
            self.taste.place(attributes, counts, int(self.n_fitted))

    def features(self, histories: Histories, is_at_present: bool) -> tuple[list[Features], Tensor]:
        """Those in `names`, and each history's number of items.

        A query is made at its own last event, or if it `is_at_present`, no earlier than the model's last.
        """
        activity = Activity.of(histories, self.sizes, self.quantiles)
        pairs = activity.pairs
        matrices = [links.matrix for links in self.links.values()]
        n_fitted = int(host_copy(self.n_fitted))
        weightings = [activity.weightings[index] for index in self.dense_weightings]
        found: list[Features] = [
            LinkFeatures(self.link_layout, pairs, activity.weightings, matrices, n_fitted),
            self.taste.features(pairs, weightings),
            *(likeness.features(pairs, weightings, self.is_new) for likeness in self.content.values()),
        ]
        if self.own:
            now = activity.last_times.maximum(self.now) if is_at_present else activity.last_times
            found.append(self.own.features(activity, now))
        if self.eras and is_at_present:
            # They would all but repeat the items' trends, and weights that play the two off do not last.
            found.append(QueryFeatures(activity.summaries.new_zeros(len(self.eras.names), pairs.n_rows)))
        elif self.eras:
            found.append(self.eras.features(activity.last_times))
        return [*found, QueryFeatures(activity.summaries[: len(self.query_names)])], pairs.degrees()

    def for_everyone(self) -> ItemFeatures:
        return ItemFeatures(self.of_items)
