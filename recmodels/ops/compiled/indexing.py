"""Numba kernels that gather from a vector by index, or sum into one.

The first two arguments of each are one thread's range of the work. Indices are cast to the unsigned
`np.uintp`, which spares Numba's check for a negative index.
"""

import numpy as np

from recmodels.ops.compiled.simd import Array, kernel


@kernel
def take(first: int, end: int, vector: Array, indices: Array, target: Array) -> None:
    for position in range(np.uintp(first), np.uintp(end)):
        target[position] = vector[np.uintp(indices[position])]


@kernel
def add_taken(first: int, end: int, vector: Array, indices: Array, target: Array) -> None:
    for position in range(np.uintp(first), np.uintp(end)):
        target[position] += vector[np.uintp(indices[position])]


@kernel
def multiply_by_taken(first: int, end: int, vector: Array, indices: Array, target: Array) -> None:
    for position in range(np.uintp(first), np.uintp(end)):
        target[position] *= vector[np.uintp(indices[position])]


@kernel
def partial_sums(first_part: int, end_part: int, values: Array, indices: Array, sums: Array) -> None:
    """Cut the (n,) `values` into equal parts, and add each by its `indices` to its own row of `sums`."""
    n_parts = len(sums)
    for part in range(first_part, end_part):
        part_sums = sums[part]
        start = part * len(values) // n_parts
        stop = (part + 1) * len(values) // n_parts
        for position in range(np.uintp(start), np.uintp(stop)):
            part_sums[np.uintp(indices[position])] += values[position]
