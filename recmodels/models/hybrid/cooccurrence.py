"""Which items stand near each other in histories, in time and memory linear in the rows."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from recmodels.ops.sparse import SparseRows, offsets_of
from recmodels.ops.terms import Terms
from recmodels.ops.threads import map_tiles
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
    histories: SparseRows, occurrences: SparseRows, shares: Tensor, window: Window, scale: Tensor, width: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The sources, and the targets and weights of each one's `width` strongest links, of

    W_ij = scale_j sum x_ui decay^|s|,   over the users u who have j != i in the window of i.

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
    sizes, sources = occurrences.row_sums(spans).long().sort(descending=True, stable=True)
    width = min(width, n_items, int(sizes[0]))
    targets = torch.empty(n_items, width, dtype=torch.int32, device=device)
    weights = torch.empty(n_items, width, device=device)

    def link(part: tuple[slice, int]) -> None:
        tile, most_terms = part
        terms = terms_of(sources[tile])
        if n_items <= _SORT_COST * most_terms:
            sums, columns = terms.sums(), torch.arange(n_items, device=device)
        else:
            sums, columns = _packed_sums(terms, width)
        strongest, slots = largest(sums.mul_(scale[columns]), width, in_order=False)
        weights[tile], targets[tile] = strongest, columns.expand_as(sums).gather(1, slots)

    costs = sizes.clamp(min=width, max=n_items // _SORT_COST + 1)  # a dense row's is that of its cells
    map_tiles(link, _tiles_of_descending(costs.tolist(), device), device)
    return sources, targets, weights


def _tiles_of_descending(sizes: list[int], device: torch.device) -> Iterator[tuple[slice, int]]:
    """Tiles of rows, which grow as the rows' numbers of terms fall; and each tile's largest number."""
    start = 0
    while start < len(sizes):
        stop = start + max(1, budget(device) // (512 * sizes[start]))
        yield slice(start, stop), sizes[start]
        start = stop


def _packed_sums(terms: Terms, width: int) -> tuple[Tensor, Tensor]:
    """The sum in each cell that has a term, and its column, in rows padded to at least `width`."""
    (cells, factors, values), n_rows, n_columns = terms.listed(), terms.left.n_rows, terms.n_columns
    cells, cell_of_term = cells.unique(return_inverse=True)
    rows = cells // n_columns
    counts = torch.bincount(rows, minlength=n_rows)
    width = max(width, int(counts.max()))
    slots = rows * width + torch.arange(len(cells), device=cells.device) - offsets_of(counts)[rows]
    sums = values.new_zeros(n_rows * width).index_add_(0, slots[cell_of_term], factors * values)
    columns = cells.new_zeros(n_rows * width).scatter_(0, slots, cells % n_columns)
    return sums.view(n_rows, width), columns.view(n_rows, width)
