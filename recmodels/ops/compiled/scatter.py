"""Products of two sparse matrices, a row at a time, in a dense row that stays in the cache."""

import numpy as np

from recmodels.ops.compiled import LANES
from recmodels.ops.compiled.lanes import Array, kernel, prefetch_line


@kernel
def term_sums(
    first: int,
    last: int,
    offsets: Array,
    factors: Array,
    starts: Array,
    lengths: Array,
    value_starts: Array,
    columns: Array,
    values: Array,
    sums: Array,
) -> None:
    """See `Terms`. A row is cleared only when its turn comes, so that it is in the cache."""
    for row in range(first, last):
        cells = sums[row]
        cells[:] = 0
        for entry in range(offsets[row], offsets[row + 1]):
            for position in range(0, 4 * LANES, LANES):
                prefetch_line(columns, starts[min(entry + 2, len(starts) - 1)] + position)
            factor, own, weights = factors[entry], columns[starts[entry] :], values[value_starts[entry] :]
            for term in range(np.uintp(lengths[entry])):
                cells[np.uintp(own[term])] += factor * weights[term]


@kernel
def term_tallies(
    first: int,
    last: int,
    offsets: Array,
    factors: Array,
    starts: Array,
    lengths: Array,
    value_starts: Array,
    columns: Array,
    values: Array,
    limit: int,
    by_factor: bool,
    tallies: Array,
) -> None:
    """See `Terms.tallies`."""
    most = np.float32(limit)
    for row in range(first, last):
        sums, weights, counts = tallies[0, row], tallies[1, row], tallies[2, row]
        sums[:], weights[:], counts[:] = 0, 0, 0
        for entry in range(offsets[row], offsets[row + 1]):
            factor, own, others = factors[entry], columns[starts[entry] :], values[value_starts[entry] :]
            for term in range(np.uintp(lengths[entry])):
                cell = np.uintp(own[term])
                counts[cell] = count = counts[cell] + np.float32(1)
                is_counted = np.float32(count <= most)  # a branch would often be guessed wrong
                sums[cell] += is_counted * factor * others[term]
                weights[cell] += is_counted * (factor if by_factor else others[term])


@kernel
def pair_sums(
    first: int,
    last: int,
    offsets: Array,
    list_rows: Array,
    numbers: Array,
    list_offsets: Array,
    neighbours: Array,
    weights: Array,
    rating_offsets: Array,
    columns: Array,
    ratings: Array,
    rating_rows: Array,
    n_columns: int,
    limit: int,
    sums: Array,
) -> None:
    cells = np.zeros((n_columns, 2), np.float32)  # a rating, and 1 if there is one
    for row in range(first, last):
        rated = range(rating_offsets[rating_rows[row]], rating_offsets[rating_rows[row] + 1])
        for entry in rated:
            cells[columns[entry], 0], cells[columns[entry], 1] = ratings[entry], 1
        for pair in range(offsets[row], offsets[row + 1]):
            total = weight = count = np.float32(0)
            for entry in range(list_offsets[list_rows[pair]], list_offsets[list_rows[pair] + 1]):
                own, column = weights[np.uintp(entry)], np.uintp(neighbours[np.uintp(entry)])
                total, weight = total + own * cells[column, 0], weight + own * cells[column, 1]
                count += cells[column, 1]
                if count >= np.float32(limit):
                    break
            sums[0, numbers[pair]], sums[1, numbers[pair]] = total, weight
        for entry in rated:
            cells[columns[entry], 0] = cells[columns[entry], 1] = 0
