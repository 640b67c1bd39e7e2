"""Item-item features: a history times a sparse items x items matrix.

A link is one entry W_ij, which says how strongly the source item i speaks for the target item j. Each source
keeps only its strongest links. There are four matrices:

    neighbours  item-item similarity, from co-occurrence that is normalized by users' and items' degrees
    ease        EASE, the ridge regression of each item on the others
    next        how often j came soon after i
    session     how often j came soon before or after i

A weighting of a history gives each of its items a weight, for example by recency. `is_frequent` masks the
items that are popular enough to take part in EASE and to keep a full row of `width` links.
`clicks` is binary, with one entry for each user and item that interacted. `events` may repeat an item.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from recmodels.models.ease import ease_columns, ease_weights, full_solve_is_quicker
from recmodels.models.hybrid.cooccurrence import Window, cooccurrences
from recmodels.models.hybrid.settings import HybridSettings
from recmodels.ops.link_features import LOG_SCALE, LinkLayout
from recmodels.ops.sparse import SparseRows, offsets_of
from recmodels.ops.state import SparseBuffer

# All of these were chosen empirically.
# A normalized score v becomes the feature sign(v) log(1 + gain |v|). The small gain is nearly linear, and
# tells strong scores apart. The large one tells a weak score from none.
GAIN = 0.3
FAINT_GAIN = 4.5
# A similarity is multiplied by (degree_j / degree_i)^power. This discounts popular sources, and gives popular
# targets back some of what normalizing by their degrees took.
POPULARITY_POWER = 0.3
_SEQUENCE_WINDOWS = {
    "next": Window(before=0, after=7, decay=0.7),
    "session": Window(before=7, after=7, decay=0.7),
}
_SEQUENCE_DAMPING = 5  # a pseudo-count that shrinks the links of items with few events
# The radius of the neighbours' window grows with the catalogue, as far as the number of events allows.
_MIN_RADIUS = 32
_ITEMS_PER_RADIUS_STEP = 100
_MAX_RADIUS_TIMES_EVENTS = 2 * 10**8
# These trade accuracy against memory. Each is a fraction of the setting `links_per_item`.
_EASE_LINK_FRACTION = 0.6
_SEQUENCE_LINK_FRACTION = 0.2
_RARE_ITEM_LINK_FRACTION = 0.1


class Links(SparseBuffer):
    """A CSR matrix W (`offsets`, `columns`, `values`), and the features x W for weightings x of a history.

    Each x W is divided by its root mean square over the items, and passed through a signed logarithm. Each
    weighting also has a "scale" feature, the log of that normalizing factor, which is high if the evidence
    is weak.

    Args:
        name: The matrix's name.
        n_items: The size of the catalogue.
        signals: For each feature's name, the name of its weighting and the gain inside its logarithm.
    """

    def __init__(self, name: str, n_items: int, signals: dict[str, tuple[str, float]]) -> None:
        super().__init__(n_items, n_items)
        # In place of a gain, `LOG_SCALE` marks a feature as a scale.
        scales = {f"{name} scale {weighting}": (weighting, LOG_SCALE) for weighting, _ in signals.values()}
        self.features = signals | scales
        self.scale_names = list(scales)
        self.names = list(self.features)

    def replace_targets(self, items: Tensor, weights: Tensor) -> None:
        """Replace the links to `items` by the (n_items, len(items)) `weights`, in place.

        A row keeps its width, so the new links compete with its weakest ones. Every row that has links must
        have equally many, as those of EASE do.
        """
        sources = self.matrix.degrees().nonzero()[:, 0]
        if not len(sources):
            return
        targets = self.columns.view(len(sources), -1)
        values = self.values.view(len(sources), -1)
        is_replaced = torch.zeros_like(self.offsets, dtype=torch.bool).index_fill_(0, items, True)
        values.masked_fill_(is_replaced[targets], 0)
        rows = weights[sources].any(1).nonzero()  # (n_changed_rows, 1)
        n_slots = min(len(items), targets.shape[1])
        weakest = values[rows[:, 0]].abs().topk(n_slots, dim=1, largest=False, sorted=False).indices
        candidate_targets = torch.cat([targets[rows, weakest], items.int().expand(len(rows), -1)], dim=1)
        candidate_values = torch.cat([values[rows, weakest], weights[sources[rows[:, 0]]]], dim=1)
        kept = candidate_values.abs().topk(n_slots, dim=1, sorted=False).indices
        targets[rows, weakest] = candidate_targets.gather(1, kept)
        values[rows, weakest] = candidate_values.gather(1, kept)


def link_layout(all_links: Iterable[Links], weighting_names: list[str]) -> LinkLayout:
    """List the distinct products of a weighting and a matrix, and the features that are made from each."""
    products: dict[tuple[int, int], int] = {}
    features = []
    for matrix_index, links in enumerate(all_links):
        for weighting, gain in links.features.values():
            product = matrix_index, weighting_names.index(weighting)
            if product not in products:
                products[product] = len(products)
            features.append((products[product], gain))
    return LinkLayout(tuple(products), tuple(features))


def count_neighbours(links: Links, clicks: SparseRows, is_frequent: Tensor, width: int) -> None:
    """Store the item-item similarities A^-1 R^T R A, where R = D_u^-1/2 X D_i^-1/2 and A = D_i^0.3.

    X is the users x items `clicks`, whose rows run from old to new. D_u and D_i hold the users' and the
    items' degrees. In a long history, an item is paired only with those in a window around it.
    """
    occurrences = clicks.numbered().transposed()  # items x users, with positions in `clicks` as values
    user_degrees = clicks.degrees()
    item_degrees = occurrences.degrees().clamp(min=1).float()
    wanted_radius = clicks.n_columns // _ITEMS_PER_RADIUS_STEP
    affordable_radius = _MAX_RADIUS_TIMES_EVENTS // max(1, clicks.n_entries)
    radius = max(_MIN_RADIUS, min(wanted_radius, affordable_radius))
    weights = occurrences.at_entries(by_row=item_degrees ** (-0.5 - POPULARITY_POWER))
    weights /= user_degrees.clamp(max=2 * radius + 1).index_select(0, occurrences.columns)
    column_scales = item_degrees ** (POPULARITY_POWER - 0.5)
    widths = _widths(is_frequent, width)
    links.store(cooccurrences(clicks, occurrences, weights, Window(radius, radius), column_scales, widths))


def count_sequences(links: dict[str, Links], events: SparseRows, is_frequent: Tensor, width: int) -> None:
    """Store the links "next" and "session", from users x items `events` whose rows run from old to new.

    W_ij adds 0.7^|s| for each time that j comes s steps from i, and is divided by 5 + the events of i.
    """
    occurrences = events.numbered().transposed()  # items x users, with positions in `events` as values
    item_degrees = occurrences.degrees().float()
    weights = occurrences.at_entries(by_row=1 / (item_degrees.clamp(min=1) + _SEQUENCE_DAMPING))
    column_scales = torch.ones_like(item_degrees)
    widths = _widths(is_frequent, width).clamp(max=math.ceil(_SEQUENCE_LINK_FRACTION * width))
    for name, window in _SEQUENCE_WINDOWS.items():
        links[name].store(cooccurrences(events, occurrences, weights, window, column_scales, widths))


def _widths(is_frequent: Tensor, width: int) -> Tensor:
    """Return the number of links that each item may keep."""
    return torch.where(is_frequent, width, math.ceil(_RARE_ITEM_LINK_FRACTION * width))


def solve_ease(links: Links, by_item: SparseRows, is_frequent: Tensor, settings: HybridSettings) -> None:
    """Store the strongest weights of EASE among the frequent items. `by_item` is the items x users clicks."""
    frequent = is_frequent.nonzero()[:, 0]
    width = math.ceil(_EASE_LINK_FRACTION * settings.links_per_item)
    penalty = _ease_penalty(torch.bincount(by_item.columns), settings)
    rows = by_item if len(frequent) == by_item.n_rows else by_item[frequent]
    # Only the `ease_sources` most popular items are sources.
    sources, targets, weights = ease_weights(rows, penalty, settings.ease_sources, width)
    # Those are indices among the frequent items, and the matrix is over all items.
    sources, order = frequent[sources].sort()
    degrees = torch.zeros_like(is_frequent, dtype=torch.int64).index_fill_(0, sources, targets.shape[1])
    columns = frequent[targets[order]].int().flatten()
    links.store(SparseRows(offsets_of(degrees), columns, weights[order].flatten(), by_item.n_rows))


def update_ease(
    links: Links, clicks: SparseRows, items: Tensor, is_frequent: Tensor, settings: HybridSettings
) -> None:
    """Solve again for the weights that predict `items`, or for all the weights if that is quicker."""
    items = items[is_frequent[items]]
    is_source = links.matrix.degrees() > 0
    if full_solve_is_quicker(items, int(is_source.sum())):
        solve_ease(links, clicks.transposed(), is_frequent, settings)
    elif len(items):
        penalty = _ease_penalty(clicks.degrees(), settings)
        for targets, weights in ease_columns(clicks, is_source, items, penalty):
            links.replace_targets(targets, weights)


def _ease_penalty(history_lengths: Tensor, settings: HybridSettings) -> float:
    """Return the L2 penalty, which is the setting times the mean length of the histories that have items."""
    return settings.ease_penalty * int(history_lengths.sum()) / int(history_lengths.count_nonzero())
