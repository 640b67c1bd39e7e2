"""What a history says about every item."""

import math
from collections.abc import Iterator
from functools import cache
from typing import ClassVar

import torch
from torch import Tensor, nn

from recmodels.data.histories import Histories
from recmodels.models.change import Change
from recmodels.models.cold_start import from_attributes
from recmodels.models.ease import ease_columns, ease_weights, full_solve_is_quicker
from recmodels.models.hybrid.cooccurrence import Window, cooccurrences
from recmodels.models.hybrid.item_signals import ItemSignals, item_signal_names, item_signals
from recmodels.models.hybrid.links import Links
from recmodels.models.hybrid.settings import HybridSettings
from recmodels.models.hybrid.timeline import Timeline, preferences
from recmodels.ops.rotation import nearest_rotation
from recmodels.ops.sparse import SparseRows
from recmodels.ops.squash import add_squashed
from recmodels.ops.state import VaryingDims, store, zeros
from recmodels.ops.subspace import left_singular_vectors
from recmodels.ops.tiles import tiles
from recmodels.ranking.query import Query

# Each of these signals is a weighting of the history, times an items x items matrix.
_ALWAYS = {
    "faint_neighbours": ("whole", "neighbours"),
    "neighbours": ("whole", "neighbours"),
    "ease": ("whole", "ease"),
    "taste": ("whole", "taste"),
    "broad_taste": ("whole", "broad_taste"),
}
_IF_GRADED = {"liked_ease": ("liked", "ease")}
_IF_DATED = {
    "recent_neighbours": ("recent", "neighbours"),
    "next": ("latest", "next"),
    "session": ("whole", "session"),
}
_DECAYS = {"recent": (0.8, 30), "latest": (0.4, 8)}  # per step back in a history, and the steps that count
_LONGEST_REACH = max(reach for _, reach in _DECAYS.values())
_LEAST_REACH, _PAIR_BUDGET = 32, 2 * 10**8
_SEQUENCES = {"next": Window(0, 7, 0.7), "session": Window(7, 7, 0.7)}
_POPULARITY_POWER = 0.3
_SUBSPACE_ITERATIONS = 8
_WARM_ITERATIONS = 3
GAIN, FAINT_GAIN = 0.3, 4.5


@cache
def _decays(device: torch.device) -> Tensor:
    """For each of `_DECAYS`, the weight at each number of steps back."""
    steps = range(_LONGEST_REACH + 1)
    return torch.tensor(
        [[decay**step * (step < reach) for step in steps] for decay, reach in _DECAYS.values()], device=device
    )


def _ease_penalty(history_lengths: Tensor, settings: HybridSettings) -> float:
    return settings.ease_penalty * int(history_lengths.sum()) / int(history_lengths.count_nonzero())


class Signals(nn.Module):
    """The matrices behind the signals, and the signals of any history.

    X is users x items with degrees d_u and d_i, R = D_u^-1/2 X D_i^-1/2, and V holds R's leading right
    singular vectors. With A = D_i^0.3, which keeps popular items from saying or being told too much:

        neighbours  A^-1 R^T R A; in a long history, each item meets only those in a window around it
        ease        the weights of EASE
        taste       A^-1 V V^T A; broad_taste takes the first quarter of V
        next        0.7^s for each time that j comes s <= 7 steps after i, divided by d_i + 5
        session     the same, with j on either side of i
    """

    varying_dims: ClassVar[VaryingDims] = {"factors": (1,), "quantiles": (0,), "fitted": (0,)}

    def __init__(self, n_items: int, dated: bool, graded: bool) -> None:
        super().__init__()
        self.dated, self.graded, self.item_names = dated, graded, item_signal_names(dated, graded)
        # The weighting and the matrix of each signal of a history.
        self.recipes = _ALWAYS | (_IF_GRADED if graded else {}) | (_IF_DATED if dated else {})
        self.names = list(self.recipes)
        names = "neighbours", "ease", *(_SEQUENCES if dated else ())
        self.links = nn.ModuleDict({name: Links(n_items) for name in names})
        self.factors, self.damping = zeros(n_items, 0), zeros(n_items)  # A V, and A^-2
        self.of_items = zeros(len(self.item_names), n_items)  # see `item_signals`
        self.quantiles = zeros(0)  # see `preferences`
        self.fitted = zeros(0, dtype=torch.bool)  # as long as the catalogue was in training

    def fit(self, timeline: Timeline, settings: HybridSettings) -> None:
        self.of_items.copy_(item_signals(timeline))
        store(self.quantiles, timeline.quantiles)
        store(self.fitted, torch.ones_like(self.damping, dtype=torch.bool))
        clicks = timeline.histories().flags()
        self._count_neighbours(clicks, settings.links_per_item)
        by_item = clicks.transposed()
        del clicks
        self._solve_ease(by_item, settings)
        rank = min(settings.rank, math.ceil(min(timeline.shape) / 8))  # further vectors hold only noise
        self._factorize(by_item, rank, _SUBSPACE_ITERATIONS)

    def _solve_ease(self, by_item: SparseRows, settings: HybridSettings) -> None:
        width = math.ceil(0.6 * settings.links_per_item)
        penalty = _ease_penalty(torch.bincount(by_item.columns), settings)
        self.matrices()["ease"].assign(*ease_weights(by_item, penalty, settings.ease_sources, width))

    def _factorize(
        self, by_item: SparseRows, rank: int, iterations: int, start: Tensor | None = None
    ) -> None:
        d_u = torch.bincount(by_item.columns)
        d_i = by_item.degrees().clamp(min=1).float()
        weights = by_item.at_entries(d_i).mul_(d_u.index_select(0, by_item.columns)).rsqrt_()
        vectors = left_singular_vectors(by_item.with_values(weights), rank, iterations, start)
        store(self.factors, vectors * d_i[:, None] ** _POPULARITY_POWER)
        self.damping.copy_(d_i ** (-2 * _POPULARITY_POWER))

    def _count_neighbours(self, clicks: SparseRows, width: int) -> None:
        """The links of items that stand near each other in histories."""
        occurrences, links = clicks.numbered().transposed(), self.matrices()
        d_u, d_i = clicks.degrees(), occurrences.degrees().clamp(min=1).float()
        # Only a large catalogue needs many pairs from a history, and only few rows can afford them.
        reach = max(_LEAST_REACH, min(clicks.n_columns // 100, _PAIR_BUDGET // clicks.n_entries))
        shares = occurrences.at_entries(d_i ** (-0.5 - _POPULARITY_POWER))
        shares /= d_u.clamp(max=2 * reach + 1).index_select(0, occurrences.columns)
        scale = d_i ** (_POPULARITY_POWER - 0.5)
        links["neighbours"].assign(
            *cooccurrences(clicks, occurrences, shares, Window(reach, reach), scale, width)
        )

        shares, scale = occurrences.at_entries(1 / (d_i + 5)), torch.ones_like(d_i)
        for name, window in _SEQUENCES.items() if self.dated else ():
            links[name].assign(
                *cooccurrences(clicks, occurrences, shares, window, scale, math.ceil(0.2 * width))
            )

    def align(self, earlier: Tensor) -> None:
        """Rotate the factors to be like `earlier` ones, of the same items. No signal changes."""
        width, broad = self.factors.shape[1], self.tastes()["broad_taste"].shape[1]
        earlier = nn.functional.pad(earlier, (0, width - earlier.shape[1]))
        for part in slice(broad), slice(broad, width):
            if (own := self.factors[:, part]).numel():
                own.copy_(own @ nearest_rotation(own.T @ earlier[:, part]))

    def take_in(self, change: Change, timeline: Timeline, settings: HybridSettings) -> None:
        """Follow new rows, at a small part of the cost of `fit`. Attributes place the items with none."""
        self.of_items.copy_(item_signals(timeline))
        self.damping.masked_fill_(self.damping == 0, 1)
        counts = torch.bincount(timeline.items, minlength=timeline.shape[1])
        is_blank = counts == 0
        if len(change.rows):
            self._follow_ease(change.histories.flags(), change.grown_items(), settings)
        if change.is_substantial():
            clicks = timeline.histories().flags()
            self._count_neighbours(clicks, settings.links_per_item)
            earlier = self.factors.clone()
            start = earlier * (self.damping.sqrt() * (change.item_counts > 0))[:, None]
            self._factorize(clicks.transposed(), earlier.shape[1], _WARM_ITERATIONS, start)
            self.align(earlier)
            self.factors[is_blank] = earlier[is_blank]
        if change.item_attributes is not None:
            placed = from_attributes(change.item_attributes, self.factors, counts)[0]
            self.factors[is_blank] = placed[is_blank]

    def _follow_ease(self, clicks: SparseRows, items: Tensor, settings: HybridSettings) -> None:
        """Solve again for the weights that predict `items`; or for all, where that is quicker."""
        links = self.matrices()["ease"]
        if full_solve_is_quicker(items, len(links.targets)):
            self._solve_ease(clicks.transposed(), settings)
        elif len(items):
            penalty = _ease_penalty(clicks.degrees(), settings)
            for targets, weights in ease_columns(clicks, links.row_of_item >= 0, items, penalty):
                links.replace_targets(targets, weights)

    def matrices(self) -> dict[str, Links]:
        return {name: links for name, links in self.links.items() if isinstance(links, Links)}

    def tastes(self) -> dict[str, Tensor]:
        """A V, for each matrix of low rank."""
        return {"taste": self.factors, "broad_taste": self.factors[:, : math.ceil(self.factors.shape[1] / 4)]}

    def weightings(self, histories: Histories) -> dict[str, Tensor]:
        """Each weighting's value at each entry."""
        values = histories.values
        found = {"whole": torch.ones_like(values)}
        if self.graded:
            found["liked"] = preferences(values, self.quantiles)
        if self.dated:
            steps_back = histories.steps_back().clamp_(max=_LONGEST_REACH)
            found |= dict(zip(_DECAYS, _decays(values.device).index_select(1, steps_back), strict=True))
        return found

    def forward(self, histories: Histories) -> Tensor:
        """(len(recipes), n_users, n_items), for a tile of histories.

        A product s = x W becomes sign(s) log(1 + 0.3 |s| / rms(s)), with the root mean square taken over
        the items of training, so that adding others changes no score. That puts every signal, history and
        data set on one scale. `faint_neighbours` has 4.5 in place of 0.3, which tells a weak link from none.
        """
        signals = self.damping.new_zeros(len(self.recipes), *histories.shape)
        ones = signals.new_ones(signals.shape[1], 1)
        for places, products, gain in self._products(histories):
            for signal, product in zip(signals[places], products, strict=True):
                add_squashed(signal, product[None], gain, ones, len(self.fitted))
        return signals

    def features(self, query: Query) -> Tensor:
        return self(query.histories)

    def add_weighted(self, total: Tensor, query: Query, weights: Tensor) -> None:
        assert query.histories is not None
        for places, products, gain in self._products(query.histories):
            add_squashed(total, products, gain, weights[:, places], len(self.fitted))

    def for_everyone(self) -> ItemSignals:
        return ItemSignals(self.item_names, self.of_items)

    def _products(self, histories: Histories) -> Iterator[tuple[slice, Tensor, float]]:
        """A few recipes at a time: their places, their x W, which the next few overwrite, and the gain."""
        links, tastes = self.matrices(), self.tastes()
        picks = {name: histories.with_values(values) for name, values in self.weightings(histories).items()}
        query = histories.with_values(self.damping.index_select(0, histories.columns)) @ self.factors
        # The first two recipes differ only in their gain.
        recipes, products = list(self.recipes.values())[1:], None
        for tile in tiles(len(recipes), 16 * math.prod(histories.shape), histories.device):
            count = tile.stop - tile.start
            products = query.new_empty(count, *histories.shape) if products is None else products[:count]
            for (weighting, matrix), product in zip(recipes[tile], products, strict=True):
                if matrix in links:
                    links[matrix].product(picks[weighting], product)
                else:
                    torch.mm(query[:, : tastes[matrix].shape[1]], tastes[matrix].T, out=product)
            if not tile.start:
                yield slice(1), products[:1], FAINT_GAIN
            yield slice(tile.start + 1, tile.stop + 1), products, GAIN

    def affinities(self, item: int) -> Tensor:
        """How like `item` every item is: the neighbours, ease and taste signals of a history of it alone."""
        offsets = torch.tensor([0, 1], dtype=torch.int32, device=self.damping.device)
        history = SparseRows(offsets, offsets[1:] * item, self.damping.new_ones(1), len(self.damping))
        signals = dict(
            zip(self.recipes, self(Histories.timed(history, offsets[:1].long()))[:, 0], strict=True)
        )
        return signals["neighbours"] + signals["ease"] + signals["taste"]
