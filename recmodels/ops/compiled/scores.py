"""Passes over users x items scores that keep each row in the cache, or never store it."""

import numpy as np

from recmodels.ops.compiled import LANES
from recmodels.ops.compiled.lanes import (
    TILE,
    Array,
    exceeds,
    kernel,
    load,
    spread,
    step,
    store,
    tile_products,
)

_BLOCK = 128  # rows that meet each panel of columns while it is in the first cache


@step
def _is_banned(offsets: Array, columns: Array, row: int, n_rows: int, column: int) -> bool:
    for layer in range(row, len(offsets) - 1, n_rows):
        low, high = offsets[layer], offsets[layer + 1]
        while low < high:
            middle = low + (high - low) // 2
            if columns[middle] == column:
                return True
            low, high = (middle + 1, high) if columns[middle] < column else (low, middle)
    return False


@kernel
def best_products(
    first: int,
    last: int,
    left: Array,
    panels: Array,
    base: Array,
    ban_offsets: Array,
    ban_columns: Array,
    best: Array,
    found: Array,
) -> None:
    """Keep each row's best products in order. `panels` is the other side transposed, 16 columns each."""
    (n_rows, width), k = left.shape, best.shape[1]
    turned, counting = np.zeros((width, _BLOCK), np.float32), np.arange(width)
    least, scores = np.empty(_BLOCK, np.float32), np.empty((1, LANES), np.float32)
    for top in range(first, last, _BLOCK):
        count = min(_BLOCK, last - top)
        least[:count], least[count:] = -np.inf, np.inf
        for row in range(count):
            for factor in range(width):
                turned[factor, row] = left[top + row, factor]
        for panel in range(len(panels)):
            start = load(base, panel, 0)
            for tile in range(0, count, TILE):
                products = tile_products(start, turned, tile, panels[panel], 0, counting, 0, width)
                for place, lanes in enumerate(products):
                    if place >= TILE or not exceeds(lanes, spread(least[tile + place])):
                        continue
                    store(scores, 0, 0, lanes)
                    row = top + tile + place
                    for lane in range(LANES):
                        score, column, rank = scores[0, lane], panel * LANES + lane, k - 1
                        if score > best[row, rank] and not _is_banned(
                            ban_offsets, ban_columns, row, n_rows, column
                        ):
                            while rank and score > best[row, rank - 1]:
                                best[row, rank], found[row, rank] = best[row, rank - 1], found[row, rank - 1]
                                rank -= 1
                            best[row, rank], found[row, rank] = score, column
                    least[tile + place] = best[row, k - 1]
