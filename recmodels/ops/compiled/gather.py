"""Numba kernels that make one pass over a CSR matrix's entries, where PyTorch would sort or list them.

Every kernel is called with one thread's range of rows as its first two arguments. Indices are cast to the
unsigned `np.uintp`, which spares Numba's check for a negative index.
"""

import numpy as np

from recmodels.ops.compiled.simd import PREFETCH_DISTANCE, Array, dot, kernel, prefetch


@kernel
def sampled_products(
    first_row: int, end_row: int, offsets: Array, columns: Array, left: Array, right: Array, dots: Array
) -> None:
    """Fill the (n_entries,) `dots` with `left @ right.T` at the entries of a CSR matrix.

    `left` is (n_rows, width) and `right` is (n_columns, width).
    """
    width = left.shape[1]
    for row in range(first_row, end_row):
        for entry in range(offsets[row], offsets[row + 1]):
            # Fetch the row of `right` that a later entry needs. Both calls cover the columns 0 to `width`.
            prefetch(right, columns, entry + PREFETCH_DISTANCE, 0, width)
            dots[np.uintp(entry)] = dot(left, row, right, columns[np.uintp(entry)], 0, width)


@kernel
def transpose(
    _first_row: int,
    _end_row: int,
    offsets: Array,
    columns: Array,
    values: Array,
    next_positions: Array,
    new_columns: Array,
    new_values: Array,
) -> None:
    """Write the entries of a CSR matrix's transpose to `new_columns` and `new_values`, both (n_entries,).

    This is a counting sort, and one thread takes all the rows. `next_positions` starts as the transpose's
    (n_columns + 1,) offsets, and is overwritten.
    """
    for row in range(len(offsets) - 1):
        for entry in range(offsets[row], offsets[row + 1]):
            column = np.uintp(columns[np.uintp(entry)])
            position = np.uintp(next_positions[column])
            new_columns[position] = row
            new_values[position] = values[np.uintp(entry)]
            next_positions[column] += 1
