"""Numba kernels that solve a least-squares problem for each row of a sparse matrix, within the cache.

A kernel handles the rows from `first_row` up to `end_row`. A vector is a SIMD vector of `LANES` floats,
`width` must be a multiple of `LANES`, and products are accumulated in registers `TILE` rows at a time. `dot`
and `add_scaled` take each operand as a matrix and a row index. They and `prefetch` end with a column range.

In the helpers, `size` is the side of a row's system, and `padded_size` is that rounded up to whole vectors.
`all_rows` is `arange(width)`, for functions that select their rows through an array of indices.
"""

from typing import Any

import numpy as np

from recmodels.ops.compiled import LANES
from recmodels.ops.compiled.simd import (
    PREFETCH_DISTANCE,
    TILE,
    Array,
    add_product,
    add_scaled,
    dot,
    double_tile_products,
    inlined,
    kernel,
    load,
    prefetch,
    splat,
    store,
    tile_products,
)

_CHUNK = 64  # The features of this many entries stay in the L1 cache.
_ABOVE_DIAGONAL = np.triu(np.ones((LANES, LANES), np.float32), 1)  # Row j masks all but the lanes after j.
_MAX_PRODUCT = 1e200  # This leaves room for another factor before a float64 overflows.
_MIN_DIVISOR = 1e-30  # Conjugate gradients would divide 0 by 0 once a system is solved.


@kernel
def _aligned_zeros(height: int, width: int) -> Array:
    """Return a matrix that starts on a cache line, so that no vector of it lies across two."""
    floats = np.zeros(height * width + LANES, np.float32)
    start = -(np.intp(floats.ctypes.data) // floats.itemsize) % LANES
    return floats[start : start + height * width].reshape(height, width)


@inlined
def _add_block(gram: Array, top: int, column: int, sign: int, vectors: Any) -> None:
    """Add `sign` times `TILE` vectors to the (TILE, LANES) block of `gram` at (top, column)."""
    for i in range(TILE):
        store(gram, top + i, column, add_product(load(gram, top + i, column), splat(sign), vectors[i]))


@inlined
def _add_outer_products(
    gram: Array, top: int, padded_size: int, source: Array, indices: Array, start: int, stop: int, sign: int
) -> None:
    """Add sign x x^T, for each x in `source[indices[start:stop]]`, to `gram`'s upper triangle.

    Only the `TILE` rows from `top` on are changed.
    """
    column = top - top % LANES
    while TILE == 8 and column + LANES < padded_size:  # Only AVX-512 has the registers for two blocks.
        left, right = double_tile_products(source, top, column, indices, start, stop)
        _add_block(gram, top, column, sign, left)
        _add_block(gram, top, column + LANES, sign, right)
        column += 2 * LANES
    for rest in range(column, padded_size, LANES):
        _add_block(
            gram, top, rest, sign, tile_products(splat(0), source, top, source, rest, indices, start, stop)
        )


@inlined
def _cholesky(
    gram: Array, size: int, padded_size: int, ridge: Any, jitter: float, diagonal: Array, all_rows: Array
) -> None:
    """Factorize gram + ridge I as U^T U. U's diagonal goes to `diagonal`, and the rest overwrites `gram`.

    For numerical stability, the matrix's diagonal is first multiplied by 1 + `jitter`.
    """
    for top in range(0, size, TILE):
        first_column = top - top % LANES
        for j in range(top, min(top + TILE, size)):
            gram[j, j] = (gram[j, j] + ridge) * np.float32(1 + jitter)
        _add_outer_products(gram, top, padded_size, gram, all_rows, 0, top, -1)  # These are U's earlier rows.
        for j in range(top, min(top + TILE, size)):
            diagonal[j] = np.sqrt(max(gram[j, j], ridge))  # A pivot below `ridge` is rounding error.
            scale = splat(np.float32(1) / diagonal[j])
            # The row is cleared up to the diagonal, so that whole vectors of it can be used.
            store(
                gram,
                j,
                first_column,
                add_product(splat(0), load(gram, j, first_column), load(_ABOVE_DIAGONAL, j % LANES, 0)),
            )
            for column in range(first_column, padded_size, LANES):
                store(gram, j, column, add_product(splat(0), load(gram, j, column), scale))
            for i in range(j + 1, min(top + TILE, size)):
                add_scaled(gram, i, -gram[j, i], gram, j, first_column, padded_size)


@inlined
def _solve_lower(
    upper: Array, diagonal: Array, shift: Any, size: int, padded_size: int, rhs: Array, i: int
) -> None:
    """Replace `rhs[i]` by (U^T + shift I)^-1 rhs[i]. `rhs[i + 2]` is scratch space."""
    for j in range(size):
        # The reciprocal does not depend on the previous step, so the slow division need not wait for it.
        rhs[i + 2, j] = value = rhs[i, j] * (np.float32(1) / (diagonal[j] + shift))
        add_scaled(rhs, i, -value, upper, j, j - j % LANES, padded_size)
    for j in range(size):
        rhs[i, j] = rhs[i + 2, j]


@inlined
def _solve_upper(upper: Array, diagonal: Array, size: int, padded_size: int, rhs: Array) -> None:
    """Put U^-1 times the first two rows of `rhs` in its last two. The first two are overwritten.

    The unknowns are found `TILE` at a time, so that few of the slow dot products wait for each other.
    """
    for lane in range(0, padded_size, LANES):
        store(rhs, 2, lane, splat(0))
        store(rhs, 3, lane, splat(0))
    for top in range((size - 1) // TILE * TILE, -1, -TILE):
        bottom = min(top + TILE, size)
        first_column = bottom - bottom % LANES
        for j in range(np.uintp(top), np.uintp(bottom)):
            rhs[0, j] -= dot(upper, j, rhs, 2, first_column, padded_size)
            rhs[1, j] -= dot(upper, j, rhs, 3, first_column, padded_size)
        for j in range(bottom - 1, top - 1, -1):
            inverse = np.float32(1) / diagonal[j]
            rhs[2, j] = mean = rhs[0, j] * inverse
            rhs[3, j] = deviation = rhs[1, j] * inverse
            for i in range(np.uintp(top), np.uintp(j)):
                rhs[0, i] -= upper[i, np.uintp(j)] * mean
                rhs[1, i] -= upper[i, np.uintp(j)] * deviation


@inlined
def _log_determinant(diagonal: Array, size: int, confidence: Any) -> Any:
    """Return sum log(confidence * diagonal^2). Factors are multiplied first, since logarithms are slow."""
    total = 0.0
    product = 1.0
    for j in range(size):
        product *= np.float64(diagonal[j]) * diagonal[j] * confidence
        if product > _MAX_PRODUCT:
            total = total + np.log(product)
            product = 1.0
    return total + np.log(product)


@kernel
def posteriors(
    first_row: int,
    end_row: int,
    offsets: Array,
    columns: Array,
    targets: Array,
    features: Array,
    confidence: Array,
    jitter: float,
    means: Array,
    noise: Array,
    log_determinants: Array,
) -> None:
    """Regress row r of a CSR matrix on the (n_columns, width) `features`, with the prior Normal(means[r], I).

    `means` and the standard normal `noise` are (n_rows, width). They are overwritten by the posterior mean,
    and by a sample's deviation from it. `confidence` has the precision of each row's targets, and
    `log_determinants` gets that of its posterior precision. Both are (n_rows,).

    Let X hold the features of a row's entries, and let ridge = 1 / confidence. The primal form factorizes
    X^T X + ridge I as U^T U. A row with few entries takes the dual form, with the smaller X X^T + ridge I.
    Its sample uses a square root of the posterior covariance, in Andrews' form from Kalman filtering:
    I - X^T U^-1 (U^T + ridge^1/2 I)^-1 X.
    """
    width = features.shape[1]
    gram = _aligned_zeros(width, width)
    transposed = _aligned_zeros(width, width)  # This holds X^T in the dual form.
    rhs = _aligned_zeros(4, width)  # Rows 0 and 2 are for the mean, and rows 1 and 3 for the sample.
    diagonal = np.zeros(width, np.float32)
    all_rows = np.arange(width)
    for row in range(first_row, end_row):
        start = offsets[row]
        stop = offsets[row + 1]
        ridge = np.float32(1) / confidence[row]
        is_dual = 4 * (stop - start) < 3 * width  # The ratio at which it gets quicker is empirical.
        size = stop - start if is_dual else width
        padded_size = (size + LANES - 1) // LANES * LANES
        for lane in range(0, padded_size, LANES):
            for j in range(padded_size):
                store(gram, j, lane, splat(0))
            for j in range(2):
                store(rhs, j, lane, splat(0))
            for j in range(width if is_dual else 0):
                store(transposed, j, lane, splat(0))

        if is_dual:
            for j in range(size):
                column = columns[start + j]
                prefetch(features, columns, start + j + PREFETCH_DISTANCE, 0, width)
                for k in range(width):
                    transposed[k, j] = features[column, k]
                rhs[0, j] = targets[start + j] - dot(features, column, means, row, 0, width)
                rhs[1, j] = dot(features, column, noise, row, 0, width)
            for top in range(0, size, TILE):
                _add_outer_products(gram, top, padded_size, transposed, all_rows, 0, width, 1)
        else:
            add_scaled(rhs, 0, ridge, means, row, 0, width)
            add_scaled(rhs, 1, np.sqrt(ridge), noise, row, 0, width)
            for chunk_start in range(start, stop, _CHUNK):
                chunk_stop = min(chunk_start + _CHUNK, stop)
                for lane in range(0, width, LANES):
                    sums = load(rhs, 0, lane)
                    for entry in range(np.uintp(chunk_start), np.uintp(chunk_stop)):
                        sums = add_product(sums, splat(targets[entry]), load(features, columns[entry], lane))
                    store(rhs, 0, lane, sums)
                for top in range(0, width, TILE):
                    # The next chunk, which may be the next row's, arrives while this one is multiplied.
                    for entry in range(top * _CHUNK // width, (top + TILE) * _CHUNK // width):
                        prefetch(features, columns, chunk_stop + entry, 0, width)
                    _add_outer_products(gram, top, width, features, columns, chunk_start, chunk_stop, 1)

        _cholesky(gram, size, padded_size, ridge, jitter, diagonal, all_rows)
        log_determinants[row] = _log_determinant(diagonal, size, confidence[row])
        _solve_lower(gram, diagonal, np.float32(0), size, padded_size, rhs, 0)
        if is_dual:
            _solve_lower(gram, diagonal, np.sqrt(ridge), size, padded_size, rhs, 1)
        _solve_upper(gram, diagonal, size, padded_size, rhs)

        if is_dual:
            for j in range(size):
                add_scaled(means, row, rhs[2, j], features, columns[start + j], 0, width)
                add_scaled(noise, row, -rhs[3, j], features, columns[start + j], 0, width)
        else:
            for lane in range(0, width, LANES):
                store(means, row, lane, load(rhs, 2, lane))
                store(noise, row, lane, load(rhs, 3, lane))


@kernel
def weighted_conjugate_gradients(
    first_row: int,
    end_row: int,
    offsets: Array,
    columns: Array,
    weights: Array,
    features: Array,
    solutions: Array,
    n_steps: int,
) -> None:
    """Take steps of conjugate gradients on each row's system A p = b, updating p in place.

    A = I + sum w x x^T and b = sum (1 + w) x. The sums run over the row's entries w in a CSR matrix, and x is
    the entry's row of the (n_columns, width) `features`. `solutions` holds each p, as (n_rows, width).
    """
    width = features.shape[1]
    state = np.zeros((3, width), np.float32)
    # These name the rows of `state`. The product is A times the direction.
    residual = 0
    direction = 1
    product = 2
    for row in range(first_row, end_row):
        for k in range(width):
            state[residual, k] = -solutions[row, k]
        for entry in range(offsets[row], offsets[row + 1]):
            prefetch(features, columns, entry + PREFETCH_DISTANCE, 0, width)
            score = dot(features, columns[entry], solutions, row, 0, width)
            weight = weights[entry]
            add_scaled(
                state, residual, np.float32(1) + weight - weight * score, features, columns[entry], 0, width
            )
        squared_norm = dot(state, residual, state, residual, 0, width)
        beta = np.float32(0)
        for _ in range(n_steps):
            for lane in range(0, width, LANES):
                new_direction = add_product(
                    load(state, residual, lane), splat(beta), load(state, direction, lane)
                )
                store(state, direction, lane, new_direction)
                store(state, product, lane, new_direction)
            for entry in range(offsets[row], offsets[row + 1]):
                score = dot(features, columns[entry], state, direction, 0, width)
                add_scaled(state, product, weights[entry] * score, features, columns[entry], 0, width)
            alpha = squared_norm / max(
                dot(state, direction, state, product, 0, width), np.float32(_MIN_DIVISOR)
            )
            add_scaled(solutions, row, alpha, state, direction, 0, width)
            add_scaled(state, residual, -alpha, state, product, 0, width)
            previous_squared_norm = max(squared_norm, np.float32(_MIN_DIVISOR))
            squared_norm = dot(state, residual, state, residual, 0, width)
            beta = squared_norm / previous_squared_norm
