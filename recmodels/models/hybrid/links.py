"""Signals from items x items matrices that keep only each item's strongest links."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from recmodels.models.ease import ease_columns, ease_weights, full_solve_is_quicker
from recmodels.models.hybrid.cooccurrence import Window, cooccurrences
from recmodels.models.hybrid.settings import HybridSettings
from recmodels.ops.links import LOG_SCALE, LinkLayout
from recmodels.ops.sparse import SparseRows, offsets_of
from recmodels.ops.state import SparseBuffer

GAIN = 0.3
FAINT_GAIN = 4.5  # tells a weak link from none
POPULARITY_POWER = 0.3  # keeps popular items from saying or being told too much
SEQUENCES = {"next": Window(0, 7, 0.7), "session": Window(7, 7, 0.7)}
_LEAST_REACH = 32
_PAIR_BUDGET = 2 * 10**8
_RARE_FRACTION = 0.1  # of the links of a frequent item, that a rare one keeps


class Links(SparseBuffer):
    """A matrix W, and its signals: x W for some weightings x of a history, normalized and squashed.

    For each weighting, a `scale` is the log of what normalized x W. It tells how weak the evidence is.
    """

    def __init__(self, name: str, n_items: int, signals: dict[str, tuple[str, float]]) -> None:
        """`signals` has each one's weighting and gain, by name."""
        super().__init__(n_items, n_items)
        scales = {f"{name} scale {weighting}": (weighting, LOG_SCALE) for weighting, _ in signals.values()}
        self.features = signals | scales
        self.scale_names = list(scales)
        self.names = list(self.features)

    def replace_targets(self, items: Tensor, weights: Tensor) -> None:
        """`weights`, items x `items`, take the places of the links to `items`, and then of weaker ones.

        Every row that has links must have equally many, as those of EASE do.
        """
        sources = self.matrix.degrees().nonzero()[:, 0]
        if not len(sources):
            return
        targets, values = self.columns.view(len(sources), -1), self.values.view(len(sources), -1)
        is_replaced = torch.zeros_like(self.offsets, dtype=torch.bool).index_fill_(0, items, True)
        values.masked_fill_(is_replaced[targets], 0)
        rows = weights[sources].any(1).nonzero()
        count = min(len(items), targets.shape[1])
        slots = values[rows[:, 0]].abs().topk(count, dim=1, largest=False, sorted=False).indices
        rival_targets = torch.cat([targets[rows, slots], items.int().expand(len(rows), -1)], dim=1)
        rival_values = torch.cat([values[rows, slots], weights[sources[rows[:, 0]]]], dim=1)
        kept = rival_values.abs().topk(count, dim=1, sorted=False).indices
        targets[rows, slots] = rival_targets.gather(1, kept)
        values[rows, slots] = rival_values.gather(1, kept)


def link_layout(all_links: Iterable[Links], weighting_names: list[str]) -> LinkLayout:
    """The features of each of `all_links`, one after another."""
    products: dict[tuple[int, int], int] = {}
    features = []
    for matrix, links in enumerate(all_links):
        for weighting, gain in links.features.values():
            product = products.setdefault((matrix, weighting_names.index(weighting)), len(products))
            features.append((product, gain))
    return LinkLayout(tuple(products), tuple(features))


def count_neighbours(links: Links, clicks: SparseRows, is_frequent: Tensor, width: int) -> None:
    """A^-1 R^T R A, for R = D_u^-1/2 X D_i^-1/2 and A = D_i^0.3. Each row of `clicks` runs from old to new.

    In a long history, each item meets only those in a window around it.
    """
    occurrences = clicks.numbered().transposed()
    d_u, d_i = clicks.degrees(), occurrences.degrees().clamp(min=1).float()
    # Only a large catalogue needs many pairs from a history, and only few rows can afford them.
    reach = max(_LEAST_REACH, min(clicks.n_columns // 100, _PAIR_BUDGET // max(1, clicks.n_entries)))
    factors = occurrences.at_entries(d_i ** (-0.5 - POPULARITY_POWER))
    factors /= d_u.clamp(max=2 * reach + 1).index_select(0, occurrences.columns)
    scale = d_i ** (POPULARITY_POWER - 0.5)
    widths = _widths(is_frequent, width)
    links.store(cooccurrences(clicks, occurrences, factors, Window(reach, reach), scale, widths))


def count_sequences(links: dict[str, Links], events: SparseRows, is_frequent: Tensor, width: int) -> None:
    """For each of `SEQUENCES`: decay^s for each time that j comes s steps from i, divided by d_i + 5."""
    occurrences = events.numbered().transposed()
    d_i = occurrences.degrees().float()
    factors = occurrences.at_entries(1 / (d_i.clamp(min=1) + 5))
    widths = _widths(is_frequent, width).clamp(max=math.ceil(0.2 * width))
    for name, window in SEQUENCES.items():
        links[name].store(cooccurrences(events, occurrences, factors, window, torch.ones_like(d_i), widths))


def _widths(is_frequent: Tensor, width: int) -> Tensor:
    return torch.where(is_frequent, width, math.ceil(_RARE_FRACTION * width))


def solve_ease(links: Links, by_item: SparseRows, is_frequent: Tensor, settings: HybridSettings) -> None:
    """The weights of EASE among the frequent items."""
    frequent = is_frequent.nonzero()[:, 0]
    width = math.ceil(0.6 * settings.links_per_item)
    penalty = _ease_penalty(torch.bincount(by_item.columns), settings)
    rows = by_item if len(frequent) == by_item.n_rows else by_item[frequent]
    sources, targets, weights = ease_weights(rows, penalty, settings.ease_sources, width)
    sources, order = frequent[sources].sort()
    degrees = torch.zeros_like(is_frequent, dtype=torch.int64).index_fill_(0, sources, targets.shape[1])
    columns = frequent[targets[order]].int().flatten()
    links.store(SparseRows(offsets_of(degrees), columns, weights[order].flatten(), by_item.n_rows))


def follow_ease(
    links: Links, clicks: SparseRows, items: Tensor, is_frequent: Tensor, settings: HybridSettings
) -> None:
    """Solve again for the weights that predict `items`; or for all, where that is quicker."""
    items, is_source = items[is_frequent[items]], links.matrix.degrees() > 0
    if full_solve_is_quicker(items, int(is_source.sum())):
        solve_ease(links, clicks.transposed(), is_frequent, settings)
    elif len(items):
        for targets, weights in ease_columns(
            clicks, is_source, items, _ease_penalty(clicks.degrees(), settings)
        ):
            links.replace_targets(targets, weights)


def _ease_penalty(history_lengths: Tensor, settings: HybridSettings) -> float:
    return settings.ease_penalty * int(history_lengths.sum()) / int(history_lengths.count_nonzero())
