"""Single passes over a sparse matrix's entries, for which PyTorch sorts or lists them first."""

import numpy as np

from recmodels.ops.compiled.lanes import AHEAD, Array, dot, kernel, prefetch


@kernel
def sampled_products(
    first: int, last: int, offsets: Array, columns: Array, left: Array, right: Array, dots: Array
) -> None:
    width = left.shape[1]
    for row in range(first, last):
        for entry in range(offsets[row], offsets[row + 1]):
            prefetch(right, columns, entry + AHEAD, 0, width)
            dots[np.uintp(entry)] = dot(left, row, right, columns[np.uintp(entry)], 0, width)


@kernel
def transpose(
    _first: int,
    _last: int,
    offsets: Array,
    columns: Array,
    values: Array,
    cursors: Array,
    rows: Array,
    moved: Array,
) -> None:
    """A counting sort. `cursors` start as the result's offsets."""
    for row in range(len(offsets) - 1):
        for entry in range(offsets[row], offsets[row + 1]):
            column = np.uintp(columns[np.uintp(entry)])
            place = np.uintp(cursors[column])
            rows[place], moved[place] = row, values[np.uintp(entry)]
            cursors[column] += 1
