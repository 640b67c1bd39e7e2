"""Numba kernels that select the top k scores of each row, of a stored matrix or of a product never stored.

A kernel handles the rows from `first_row` up to `end_row`. A SIMD vector holds `LANES` floats, and a tile is
`TILE` rows of scores, one vector each, that are held in registers at once.
"""

from typing import Any

import numpy as np

from recmodels.ops.compiled import LANES
from recmodels.ops.compiled.simd import (
    TILE,
    Array,
    any_greater,
    inlined,
    kernel,
    load,
    splat,
    store,
    tile_products,
)

_BLOCK_ROWS = 128  # This many rows are scored against a panel of columns while it is in the L1 cache.
_MIN_GROUPS_PER_RESULT = 4  # This is empirical. With fewer groups, too many of them must be searched.


@inlined
def _is_banned(offsets: Array, columns: Array, row: int, n_rows: int, column: int) -> bool:
    """Return whether any of several CSR matrices has an entry at (row, column).

    They have `n_rows` each, and are stacked vertically into one, with these row `offsets` and `columns`.
    """
    for stacked_row in range(row, len(offsets) - 1, n_rows):
        low = offsets[stacked_row]
        high = offsets[stacked_row + 1]
        while low < high:
            middle = low + (high - low) // 2
            if columns[middle] == column:
                return True
            low, high = (middle + 1, high) if columns[middle] < column else (low, middle)
    return False


@kernel
def top_products(
    first_row: int,
    end_row: int,
    left: Array,
    panels: Array,
    biases: Array,
    ban_offsets: Array,
    ban_columns: Array,
    best: Array,
    best_columns: Array,
) -> None:
    """Find the k highest scores in each row of `left @ right.T + biases`, without storing that matrix.

    Args:
        left: (n_rows, width)
        panels: (n_panels, width, LANES) `right.T`, cut into panels of `LANES` columns.
        biases: (n_panels, LANES)
        ban_offsets, ban_columns: The cells to leave out, as stacked CSR matrices of `n_rows` each.
        best: (n_rows, k) It starts as -inf, and gets the scores in descending order.
        best_columns: (n_rows, k) It gets their columns.
    """
    n_rows, width = left.shape
    k = best.shape[1]
    transposed = np.zeros((width, _BLOCK_ROWS), np.float32)
    all_factors = np.arange(width)
    thresholds = np.empty(_BLOCK_ROWS, np.float32)  # These are each row's k-th best score so far.
    scores = np.empty((1, LANES), np.float32)
    for block_top in range(first_row, end_row, _BLOCK_ROWS):
        height = min(_BLOCK_ROWS, end_row - block_top)
        thresholds[:height] = -np.inf
        thresholds[height:] = np.inf  # No score passes in the rows that pad the block.
        for row in range(height):
            for factor in range(width):
                transposed[factor, row] = left[block_top + row, factor]
        for panel in range(len(panels)):
            panel_biases = load(biases, panel, 0)
            for tile in range(0, height, TILE):
                # This scores the panel for the block's rows from `tile` on, with a vector for each row. It
                # always returns eight vectors, the largest `TILE` on any CPU, and only `TILE` are computed.
                products = tile_products(
                    panel_biases, transposed, tile, panels[panel], 0, all_factors, 0, width
                )
                for row_in_tile, vector in enumerate(products):
                    if row_in_tile >= TILE or not any_greater(vector, splat(thresholds[tile + row_in_tile])):
                        continue
                    store(scores, 0, 0, vector)
                    row = block_top + tile + row_in_tile
                    for lane in range(LANES):
                        score = scores[0, lane]
                        column = panel * LANES + lane
                        rank = k - 1
                        if score > best[row, rank] and not _is_banned(
                            ban_offsets, ban_columns, row, n_rows, column
                        ):
                            # This is a step of insertion sort.
                            while rank and score > best[row, rank - 1]:
                                best[row, rank] = best[row, rank - 1]
                                best_columns[row, rank] = best_columns[row, rank - 1]
                                rank -= 1
                            best[row, rank] = score
                            best_columns[row, rank] = column
                    thresholds[tile + row_in_tile] = best[row, k - 1]


@inlined
def _sort_key(bits: Any) -> Any:
    """Change the bits of a float32 so that their order as an int32 is the order of the floats."""
    return np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@inlined
def _top_k_threshold(keys: Array, k: int) -> int:
    """Return a value that at least k of the int32 `keys` reach, and that at most k of them exceed.

    It is found by bisection. Counting vectorizes, whereas partitioning would take unpredictable branches.
    """
    low, high = -(2**31), 2**31 - 1
    while low < high:
        middle = (low + high + 1) >> 1
        threshold = np.int32(middle)
        count = np.int32(0)
        for position in range(np.uintp(len(keys))):
            count = np.int32(count + np.int32(keys[position] >= threshold))
        if count == k:
            return middle
        low, high = (middle, high) if count > k else (low, middle - 1)
    return low


@kernel
def largest(first_row: int, end_row: int, score_bits: Array, best_bits: Array, best_columns: Array) -> None:
    """Write each row's k largest scores, in no order, to `best_bits`, and their columns to `best_columns`.

    `score_bits` is (n_rows, n_columns), and both results are (n_rows, k). Floats are passed as their int32
    bits. Columns that are equal modulo `n_groups` make a group, and the k best scores must lie in the k
    groups with the highest maxima.
    """
    n_columns = score_bits.shape[1]
    k = best_columns.shape[1]
    n_groups = min(n_columns, max(_MIN_GROUPS_PER_RESULT * k, int((k * n_columns) ** 0.5)))
    maxima = np.empty(n_groups, np.int32)
    keys = np.empty(n_columns + 1, np.int32)
    columns = np.empty(n_columns + 1, np.int32)
    for row in range(first_row, end_row):
        bits = score_bits[row]
        maxima[:] = -(2**31)
        for start in range(0, n_columns, n_groups):
            one_of_each_group = bits[start : start + n_groups]
            for group in range(np.uintp(len(one_of_each_group))):
                maxima[group] = max(maxima[group], _sort_key(one_of_each_group[group]))

        # The candidates are the scores that reach the k-th highest maximum.
        threshold = _top_k_threshold(maxima, k)
        n_candidates = 0
        for group in range(n_groups):
            if maxima[group] >= threshold:
                for column in range(group, n_columns, n_groups):
                    keys[n_candidates] = _sort_key(bits[column])
                    columns[n_candidates] = column
                    n_candidates += keys[n_candidates] >= threshold

        threshold = _top_k_threshold(keys[:n_candidates], k)
        n_ties_wanted = k - np.count_nonzero(keys[:n_candidates] > threshold)
        n_found = 0
        for position in range(n_candidates):
            is_wanted_tie = keys[position] == threshold and n_ties_wanted > 0
            if keys[position] > threshold or is_wanted_tie:
                best_columns[row, n_found] = columns[position]
                best_bits[row, n_found] = bits[columns[position]]
                n_found += 1
                n_ties_wanted -= is_wanted_tie
