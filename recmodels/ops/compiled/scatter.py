"""Numba kernels that multiply two sparse matrices, one row at a time, in a dense row that stays in the cache.

A term is the product of an entry of the left matrix with one of the right. A call handles the rows from
`first_row` up to `end_row`, so that threads can share the work. Offsets are CSR row pointers. Indices are
cast to `np.uintp`, which spares Numba's check for negative ones.
"""

import numpy as np

from recmodels.ops.compiled import LANES
from recmodels.ops.compiled.simd import Array, kernel, prefetch_line


@kernel
def term_sums(
    first_row: int,
    end_row: int,
    left_offsets: Array,
    left_values: Array,
    starts: Array,
    lengths: Array,
    value_starts: Array,
    columns: Array,
    values: Array,
    sums: Array,
) -> None:
    """Fill the (n_rows, n_columns) `sums` with the product of two sparse matrices.

    For each n < lengths[e], entry e of the left matrix adds `left_values[e] * values[value_starts[e] + n]`
    to its row, in the column `columns[starts[e] + n]`.
    """
    for row in range(first_row, end_row):
        cells = sums[row]
        cells[:] = 0  # Clearing the row only now also brings it into the cache.
        for entry in range(left_offsets[row], left_offsets[row + 1]):
            # This requests the first four cache lines of the columns of the entry after the next.
            # `LANES`, the number of floats in a SIMD vector, is also the number that fill a cache line.
            for position in range(0, 4 * LANES, LANES):
                prefetch_line(columns, starts[min(entry + 2, len(starts) - 1)] + position)
            left_value = left_values[entry]
            right_columns = columns[starts[entry] :]
            right_values = values[value_starts[entry] :]
            for term in range(np.uintp(lengths[entry])):
                cells[np.uintp(right_columns[term])] += left_value * right_values[term]


@kernel
def term_tallies(
    first_row: int,
    end_row: int,
    left_offsets: Array,
    left_values: Array,
    starts: Array,
    lengths: Array,
    value_starts: Array,
    columns: Array,
    values: Array,
    limit: int,
    weigh_by_left: bool,
    tallies: Array,
) -> None:
    """Fill the (3, n_rows, n_columns) `tallies`, from terms that are given as in `term_sums`.

    A cell gets the sum of its first `limit` terms, the sum of their weights, and its number of all terms.
    A term's weight is its left value if `weigh_by_left`, and otherwise its right value.
    """
    max_count = np.float32(limit)
    for row in range(first_row, end_row):
        sums = tallies[0, row]
        weight_sums = tallies[1, row]
        counts = tallies[2, row]
        sums[:] = 0
        weight_sums[:] = 0
        counts[:] = 0
        for entry in range(left_offsets[row], left_offsets[row + 1]):
            left_value = left_values[entry]
            right_columns = columns[starts[entry] :]
            right_values = values[value_starts[entry] :]
            for term in range(np.uintp(lengths[entry])):
                cell = np.uintp(right_columns[term])
                counts[cell] = count = counts[cell] + np.float32(1)
                is_counted = np.float32(count <= max_count)  # A branch would often be mispredicted.
                sums[cell] += is_counted * left_value * right_values[term]
                weight_sums[cell] += is_counted * (left_value if weigh_by_left else right_values[term])


@kernel
def pair_sums(
    first_row: int,
    end_row: int,
    pair_offsets: Array,
    list_rows: Array,
    pair_indices: Array,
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
    """For each pair of a neighbour list and a row of ratings, put sum w r and sum w in `sums`, (2, n_pairs).

    The sums run over the first `limit` entries w of the list in whose column the row has a rating r. The
    pairs, the lists and the ratings are three CSR matrices. Row k of the first holds the pairs whose row of
    ratings is `rating_rows[k]`, each with its list and with its index in `sums`. The three arguments that
    start at `pair_offsets`, at `list_offsets` and at `rating_offsets` are these matrices' arrays.
    """
    cells = np.zeros((n_columns, 2), np.float32)  # A column has its rating, and then 1 if there is one.
    for row in range(first_row, end_row):
        rating_entries = range(rating_offsets[rating_rows[row]], rating_offsets[rating_rows[row] + 1])
        for entry in rating_entries:
            cells[columns[entry], 0] = ratings[entry]
            cells[columns[entry], 1] = 1
        for pair in range(pair_offsets[row], pair_offsets[row + 1]):
            weighted_sum = weight_sum = count = np.float32(0)
            for entry in range(list_offsets[list_rows[pair]], list_offsets[list_rows[pair] + 1]):
                weight = weights[np.uintp(entry)]
                column = np.uintp(neighbours[np.uintp(entry)])
                weighted_sum = weighted_sum + weight * cells[column, 0]
                weight_sum = weight_sum + weight * cells[column, 1]
                count += cells[column, 1]
                if count >= np.float32(limit):
                    break
            sums[0, pair_indices[pair]] = weighted_sum
            sums[1, pair_indices[pair]] = weight_sum
        for entry in rating_entries:
            cells[columns[entry], 0] = cells[columns[entry], 1] = 0
