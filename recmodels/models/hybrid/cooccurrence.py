"""Counts which items occur near each other in histories, in time and memory linear in the events.

The full items x items matrix is never held. Its rows are summed in tiles, which are batches that fit a
memory budget, and each row is cut down to its strongest entries at once. The entries that are kept are called
links. A term is one occurrence of an item in the window of another.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from recmodels.ops.cooperation import map_across_processes
from recmodels.ops.sparse import SparseRows, offsets_of
from recmodels.ops.sparse_products import ProductTerms
from recmodels.ops.tiles import budget
from recmodels.ops.top_k import largest

_SORT_COST = 24  # sorting a term takes about as long as searching this many cells of a dense row
_BYTES_PER_TERM = 512  # an estimate of working memory


@dataclass(frozen=True)
class Window:
    """Pairs an entry with each one that is s steps later, for -before <= s <= after, at weight decay^|s|."""

    before: int
    after: int
    decay: float = 1.0


def cooccurrences(
    histories: SparseRows,
    occurrences: SparseRows,
    occurrence_weights: Tensor,
    window: Window,
    column_scales: Tensor,
    widths: Tensor,
) -> SparseRows:
    """Return the largest entries of each row of the items x items matrix

        W_ij = scale_j sum x_ui decay^|s|,   summed over each time that a user u has j at s steps from i.

    Args:
        histories: (n_users, n_items), with each row's entries from old to new.
        occurrences: The transpose of `histories`. For each item, it has its users as columns and the
            positions of its entries in `histories` as values.
        occurrence_weights: x_ui, for each entry of `occurrences`.
        window: The steps s that count, and their decay.
        column_scales: (n_items,), scale_j.
        widths: (n_items,), the number of entries that each row may keep.
    """
    n_items = histories.n_columns
    device = histories.device
    steps = torch.arange(-window.before, window.after + 1, device=device)
    step_weights = float(window.decay) ** steps.abs() * (steps != 0)

    def terms_of(items: Tensor) -> ProductTerms:
        """Describe the window around each occurrence of these items, clipped to its history.

        An occurrence's n-th term is its weight in `left` times values[value_starts + n]. It is added to the
        item's row, in the column columns[starts + n].
        """
        positions = occurrences[items]
        weighted = occurrences.with_values(occurrence_weights)[items]
        history_starts = histories.offsets.index_select(0, positions.columns)
        history_stops = histories.offsets[1:].index_select(0, positions.columns)
        unclipped_starts = positions.values - window.before
        starts = unclipped_starts.maximum(history_starts)
        stops = (positions.values + window.after + 1).minimum(history_stops)
        n_clipped = starts - unclipped_starts
        return ProductTerms(
            left=weighted,
            starts=starts,
            lengths=stops - starts,
            value_starts=n_clipped,
            columns=histories.columns,
            values=step_weights,
            n_columns=n_items,
        )

    # No window is longer than its history.
    window_lengths = histories.degrees().clamp(max=len(steps)).float().index_select(0, occurrences.columns)
    n_terms = occurrences.row_sums(window_lengths).long()
    # A tile holds items that keep equally many entries, and have about equally many terms.
    item_tiles = []
    for width in widths.unique().tolist():
        items = (widths == width).nonzero()[:, 0]
        descending, order = n_terms[items].sort(descending=True, stable=True)
        # A row with more terms than this is summed densely, at a cost that no longer grows.
        costs = descending.clamp(min=1, max=n_items // _SORT_COST + 1)
        for tile, max_cost in _tiles_by_descending_cost(costs.tolist(), device):
            item_tiles.append((items[order[tile]], max_cost, width))

    def strongest(item_tile: tuple[Tensor, int, int]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the number of entries that each row of a tile keeps, and their columns and values."""
        rows, max_cost, width = item_tile
        if n_items <= _SORT_COST * max_cost:
            sums = terms_of(rows).sums()
            columns = torch.arange(n_items, device=device)
        else:
            sums, columns = _packed_sums(terms_of(rows))
        weights = sums.mul_(column_scales[columns])
        targets = columns.expand_as(sums)
        if sums.shape[1] > width:
            weights, positions = largest(weights, width, in_order=False)
            targets = targets.gather(1, positions)
        is_link = weights > 0
        return is_link.sum(1), targets[is_link].int(), weights[is_link]

    found = map_across_processes(strongest, item_tiles, device)
    degrees = torch.zeros_like(widths)
    for (rows, _, _), (tile_degrees, _, _) in zip(item_tiles, found, strict=True):
        degrees[rows] = tile_degrees
    offsets = offsets_of(degrees)
    n_links = int(offsets[-1])
    links = SparseRows(offsets, offsets.new_empty(n_links), column_scales.new_empty(n_links), n_items)
    for rows, _, _ in reversed(item_tiles):  # each tile's result is freed once it is copied
        _, targets, weights = found.pop()
        links.fill_rows(rows, targets, weights)
    return links


def _tiles_by_descending_cost(costs: list[int], device: torch.device) -> Iterator[tuple[slice, int]]:
    """Yield tiles of rows, each with its first row's cost in terms. The tiles grow as the costs fall."""
    start = 0
    while start < len(costs):
        stop = start + max(1, budget(device) // (_BYTES_PER_TERM * costs[start]))
        yield slice(start, stop), costs[start]
        start = stop


def _packed_sums(terms: ProductTerms) -> tuple[Tensor, Tensor]:
    """Sum the terms by sorting them. Returns each row's sums and their columns, both padded with 0."""
    # Each term has a cell, as an index into the flattened rows, and two numbers to multiply.
    cells, occurrence_weights, step_weights = terms.listed()
    n_rows, n_columns = terms.left.n_rows, terms.n_columns
    cells, cell_of_term = cells.unique(return_inverse=True)
    rows = cells // n_columns
    counts = torch.bincount(rows, minlength=n_rows)
    longest = int(counts.max())
    positions = rows * longest + torch.arange(len(cells), device=cells.device) - offsets_of(counts)[rows]
    sums = step_weights.new_zeros(n_rows * longest)
    sums.index_add_(0, positions[cell_of_term], occurrence_weights * step_weights)
    columns = cells.new_zeros(n_rows * longest).scatter_(0, positions, cells % n_columns)
    return sums.view(n_rows, longest), columns.view(n_rows, longest)
