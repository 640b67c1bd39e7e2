"""Passes over users x items scores that keep each row in the cache, or never store it."""

from typing import Any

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


@step
def _key(bits: Any) -> Any:
    """The bits of a float32, changed so that their order as integers is that of the floats."""
    return np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@step
def _kth_largest(keys: Array, k: int) -> int:
    """By bisection. Counting takes vector operations, where a partition would take unpredictable branches."""
    low, high = -(2**31), 2**31 - 1
    while low < high:
        middle = (low + high + 1) >> 1
        bound = np.int32(middle)
        count = np.int32(0)
        for position in range(np.uintp(len(keys))):
            count = np.int32(count + np.int32(keys[position] >= bound))
        if count == k:
            return middle  # it parts the keys as the k-th largest does
        low, high = (middle, high) if count > k else (low, middle - 1)
    return low


@kernel
def largest(first: int, last: int, score_bits: Array, best_bits: Array, found: Array) -> None:
    """The k largest of each row, in no order, and their columns. The floats are passed as their int32 bits.

    Columns that are equal modulo `n_groups` make a group. The best k lie in the k best groups.
    """
    n_columns, k = score_bits.shape[1], found.shape[1]
    n_groups = min(n_columns, max(4 * k, int((k * n_columns) ** 0.5)))
    maxima = np.empty(n_groups, np.int32)
    keys, columns = np.empty(n_columns + 1, np.int32), np.empty(n_columns + 1, np.int32)
    for row in range(first, last):
        bits = score_bits[row]
        maxima[:] = -(2**31)
        for start in range(0, n_columns, n_groups):
            stretch = bits[start : start + n_groups]
            for group in range(np.uintp(len(stretch))):
                maxima[group] = max(maxima[group], _key(stretch[group]))
        bound = _kth_largest(maxima, k)
        count = 0
        for group in range(n_groups):
            if maxima[group] >= bound:
                for column in range(group, n_columns, n_groups):
                    keys[count], columns[count] = _key(bits[column]), column
                    count += keys[count] >= bound
        bound = _kth_largest(keys[:count], k)
        n_ties = k - np.count_nonzero(keys[:count] > bound)  # that there is room for
        n_found = 0
        for position in range(count):
            is_tie = keys[position] == bound and n_ties > 0
            if keys[position] > bound or is_tie:
                found[row, n_found], best_bits[row, n_found] = columns[position], bits[columns[position]]
                n_found += 1
                n_ties -= is_tie
