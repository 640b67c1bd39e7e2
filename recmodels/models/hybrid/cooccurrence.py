"""Which items stand near each other in histories, in time and memory linear in the rows."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from recmodels.ops.sparse import SparseRows, offsets_of
from recmodels.ops.tiles import budget

_SORT_COST = 8  # sorting a term takes about as long as searching this many cells of a dense row


@dataclass(frozen=True)
class Window:
    """Pairs an entry with each one s places later in its history, -before <= s <= after, at decay^|s|."""

    before: int
    after: int
    decay: float = 1.0


def cooccurrences(
    histories: SparseRows, window: Window, scale: Tensor, width: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The sources, and the targets and weights of each one's `width` strongest links, of

    W_ij = scale_j sum x_ui decay^|s|,   over the users u who have j != i in the window of i.
    """
    n_items, owners, device = histories.n_columns, histories.entry_rows(), histories.device
    places = torch.arange(histories.n_entries, dtype=torch.int32, device=device)
    starts = (places - window.before).maximum(histories.offsets[owners])
    lengths = (places + window.after + 1).minimum(histories.offsets[owners + 1]) - starts
    occurrences = histories.numbered().transposed()
    sizes = owners.new_zeros(n_items).index_add_(0, histories.columns, lengths.long())
    sizes, sources = sizes.sort(descending=True, stable=True)
    width = min(width, n_items, int(sizes[0]))

    def terms_of(part: SparseRows) -> tuple[Tensor, Tensor]:
        """The terms of these sources' rows of W, and each one's cell in those rows, flattened."""
        centres = part.values
        spans = lengths[centres]
        firsts = offsets_of(spans)[:-1] - starts[centres]  # a term's number, less its entry's
        windows = torch.repeat_interleave(spans)
        others = torch.arange(len(windows), dtype=torch.int32, device=device) - firsts.index_select(
            0, windows
        )
        terms = histories.values[centres].index_select(0, windows)
        if window.decay != 1:
            terms *= window.decay ** (others - centres.index_select(0, windows)).abs()
        terms[firsts + centres] = 0
        rows = (part.entry_rows() * n_items).index_select(0, windows)
        return terms, rows.add_(histories.columns.index_select(0, others))

    targets = torch.empty(n_items, width, dtype=torch.int32, device=device)
    weights = torch.empty(n_items, width, device=device)
    for tile, size in _tiles_of_descending(sizes.clamp(min=width).tolist(), device):
        part = occurrences[sources[tile]]
        summed = _dense_sums if n_items <= _SORT_COST * size else _packed_sums
        sums, columns = summed(*terms_of(part), (part.n_rows, n_items), width)
        strongest, slots = sums.mul_(scale[columns]).topk(width, dim=1, sorted=False)
        weights[tile], targets[tile] = strongest, columns.expand_as(sums).gather(1, slots)
    return sources, targets, weights


def _tiles_of_descending(sizes: list[int], device: torch.device) -> Iterator[tuple[slice, int]]:
    """Tiles of rows, which grow as the rows' numbers of terms fall; and each tile's largest number."""
    start = 0
    while start < len(sizes):
        stop = start + max(1, budget(device) // (256 * sizes[start]))
        yield slice(start, stop), sizes[start]
        start = stop


def _dense_sums(terms: Tensor, cells: Tensor, shape: tuple[int, int], width: int) -> tuple[Tensor, Tensor]:
    """The sum of the terms in every cell, and its column."""
    sums = terms.new_zeros(shape[0] * shape[1]).index_add_(0, cells, terms)
    return sums.view(shape), torch.arange(shape[1], device=terms.device)


def _packed_sums(terms: Tensor, cells: Tensor, shape: tuple[int, int], width: int) -> tuple[Tensor, Tensor]:
    """As `_dense_sums` for only the cells that have a term, in rows padded to at least `width`."""
    cells, cell_of_term = cells.unique(return_inverse=True)
    rows = cells // shape[1]
    counts = torch.bincount(rows, minlength=shape[0])
    width = max(width, int(counts.max()))
    slots = rows * width + torch.arange(len(cells), device=cells.device) - offsets_of(counts)[rows]
    sums = terms.new_zeros(shape[0] * width).index_add_(0, slots[cell_of_term], terms)
    columns = cells.new_zeros(shape[0] * width).scatter_(0, slots, cells % shape[1])
    return sums.view(shape[0], width), columns.view(shape[0], width)
