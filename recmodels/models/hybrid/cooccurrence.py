"""Which items stand near each other in histories, in time and memory linear in the rows."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from recmodels.ops.cooperation import map_across_processes
from recmodels.ops.sparse import SparseRows, offsets_of
from recmodels.ops.terms import Terms
from recmodels.ops.tiles import budget
from recmodels.ops.top_k import largest

_SORT_COST = 24  # sorting a term takes about as long as searching this many cells of a dense row


@dataclass(frozen=True)
class Window:
    """Pairs an entry with each one s places later in its history, -before <= s <= after, at decay^|s|."""

    before: int
    after: int
    decay: float = 1.0


def cooccurrences(
    histories: SparseRows,
    occurrences: SparseRows,
    shares: Tensor,
    window: Window,
    scale: Tensor,
    widths: Tensor,
) -> SparseRows:
    """The strongest entries of each row i, at most `widths[i]` of them, of

    W_ij = scale_j sum x_ui decay^|s|,   over the users u who have j in the window of i.

    `occurrences` is `histories.numbered().transposed()`, and `shares` has x_ui for each of its entries.
    """
    n_items, device = histories.n_columns, histories.device
    steps = torch.arange(-window.before, window.after + 1, device=device)
    profile = float(window.decay) ** steps.abs() * (steps != 0)

    def terms_of(items: Tensor) -> Terms:
        part, own = occurrences[items], occurrences.with_values(shares)[items]
        firsts, ends = (histories.offsets[shift:].index_select(0, part.columns) for shift in (0, 1))
        wanted = part.values - window.before
        starts, stops = wanted.maximum(firsts), (part.values + window.after + 1).minimum(ends)
        return Terms(own, starts, stops - starts, starts - wanted, histories.columns, profile, n_items)

    # No window is longer than its history.
    spans = histories.degrees().clamp(max=len(steps)).float().index_select(0, occurrences.columns)
    sizes = occurrences.row_sums(spans).long()
    parts = []
    for width in widths.unique().tolist():
        items = (widths == width).nonzero()[:, 0]
        own_sizes, order = sizes[items].sort(descending=True, stable=True)
        costs = own_sizes.clamp(min=1, max=n_items // _SORT_COST + 1)  # a dense row's is that of its cells
        parts += [
            (items[order[tile]], cost, width) for tile, cost in _tiles_of_descending(costs.tolist(), device)
        ]

    def strongest(part: tuple[Tensor, int, int]) -> tuple[Tensor, Tensor, Tensor]:
        """The number of links of each of some sources, and their targets and weights."""
        sources, most_terms, width = part
        if n_items <= _SORT_COST * most_terms:
            sums, columns = terms_of(sources).sums(), torch.arange(n_items, device=device)
        else:
            sums, columns = _packed_sums(terms_of(sources))
        weights, targets = sums.mul_(scale[columns]), columns.expand_as(sums)
        if sums.shape[1] > width:
            weights, slots = largest(weights, width, in_order=False)
            targets = targets.gather(1, slots)
        is_link = weights > 0
        return is_link.sum(1), targets[is_link].int(), weights[is_link]

    found = map_across_processes(strongest, parts, device)
    degrees = torch.zeros_like(widths)
    for (sources, _, _), (own_degrees, _, _) in zip(parts, found, strict=True):
        degrees[sources] = own_degrees
    offsets = offsets_of(degrees)
    links = SparseRows(
        offsets, offsets.new_empty(int(offsets[-1])), scale.new_empty(int(offsets[-1])), n_items
    )
    for sources, _, _ in reversed(parts):  # each part is freed as it moves to its rows
        _, targets, weights = found.pop()
        links.fill_rows(sources, targets, weights)
    return links


def _tiles_of_descending(sizes: list[int], device: torch.device) -> Iterator[tuple[slice, int]]:
    """Tiles of rows, which grow as the rows' numbers of terms fall; and each tile's largest number."""
    start = 0
    while start < len(sizes):
        stop = start + max(1, budget(device) // (512 * sizes[start]))
        yield slice(start, stop), sizes[start]
        start = stop


def _packed_sums(terms: Terms) -> tuple[Tensor, Tensor]:
    """The sum in each cell that has a term, and its column, in rows that are padded with 0."""
    (cells, factors, values), n_rows, n_columns = terms.listed(), terms.left.n_rows, terms.n_columns
    cells, cell_of_term = cells.unique(return_inverse=True)
    rows = cells // n_columns
    counts = torch.bincount(rows, minlength=n_rows)
    width = int(counts.max())
    slots = rows * width + torch.arange(len(cells), device=cells.device) - offsets_of(counts)[rows]
    sums = values.new_zeros(n_rows * width).index_add_(0, slots[cell_of_term], factors * values)
    columns = cells.new_zeros(n_rows * width).scatter_(0, slots, cells % n_columns)
    return sums.view(n_rows, width), columns.view(n_rows, width)
