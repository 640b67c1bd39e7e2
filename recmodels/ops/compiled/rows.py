"""Each row's regression from gather to draw, with its Gram matrix never leaving the cache."""

from typing import Any

import numpy as np

from recmodels.ops.compiled import LANES
from recmodels.ops.compiled.lanes import (
    AHEAD,
    TILE,
    Array,
    add,
    add_product,
    dot,
    double_tile_products,
    kernel,
    load,
    prefetch,
    spread,
    step,
    store,
    tile_products,
)

_CHUNK = 64  # entries whose features stay in the first cache
_AFTER = np.triu(np.ones((LANES, LANES), np.float32), 1)  # row j keeps the lanes after j


@step
def _add_rows(gram: Array, top: int, lane: int, sign: int, vectors: Any) -> None:
    for i in range(TILE):
        store(gram, top + i, lane, add_product(load(gram, top + i, lane), spread(sign), vectors[i]))


@step
def _add_tile(
    gram: Array, top: int, size: int, source: Array, picks: Array, start: int, stop: int, sign: int
) -> None:
    """To a tile of rows of the upper triangle, add sign x x^T for each x = source[picks[start:stop]]."""
    lane = top - top % LANES
    while TILE == 8 and lane + LANES < size:  # only AVX-512 has the registers
        left, right = double_tile_products(source, top, lane, picks, start, stop)
        _add_rows(gram, top, lane, sign, left)
        _add_rows(gram, top, lane + LANES, sign, right)
        lane += 2 * LANES
    for rest in range(lane, size, LANES):
        _add_rows(
            gram, top, rest, sign, tile_products(spread(0), source, top, source, rest, picks, start, stop)
        )


@step
def _factorize(
    gram: Array, count: int, size: int, ridge: Any, jitter: float, diagonal: Array, counting: Array
) -> None:
    """U^T U = gram + ridge I. U's diagonal goes to `diagonal`, and what is above it stays in `gram`."""
    for top in range(0, count, TILE):
        first = top - top % LANES
        for j in range(top, min(top + TILE, count)):
            gram[j, j] = (gram[j, j] + ridge) * np.float32(1 + jitter)
        _add_tile(gram, top, size, gram, counting, 0, top, -1)
        for j in range(top, min(top + TILE, count)):
            diagonal[j] = np.sqrt(max(gram[j, j], ridge))
            scale = spread(np.float32(1) / diagonal[j])
            store(gram, j, first, add_product(spread(0), load(gram, j, first), load(_AFTER, j % LANES, 0)))
            for lane in range(first, size, LANES):
                store(gram, j, lane, add_product(spread(0), load(gram, j, lane), scale))
            for i in range(j + 1, min(top + TILE, count)):
                add(gram, i, -gram[j, i], gram, j, first, size)


@step
def _solve_lower(
    upper: Array, diagonal: Array, shift: Any, count: int, size: int, work: Array, i: int
) -> None:
    """work[i] becomes (U^T + shift I)^-1 work[i]. Row i + 2 holds it meanwhile."""
    for j in range(count):
        work[i + 2, j] = value = work[i, j] / (diagonal[j] + shift)
        add(work, i, -value, upper, j, j - j % LANES, size)
    for j in range(count):
        work[i, j] = work[i + 2, j]


@step
def _solve_upper(upper: Array, diagonal: Array, count: int, size: int, work: Array) -> None:
    """The first two rows of `work` are multiplied by U^-1."""
    for j in range(count - 1, -1, -1):
        for i in range(2):
            work[i, j] = (work[i, j] - dot(upper, j, work, i, j - j % LANES, size)) / diagonal[j]


@step
def _log_product(diagonal: Array, count: int, confidence: Any) -> Any:
    """sum log(confidence diagonal^2), with few logarithms."""
    total, product = 0.0, 1.0
    for j in range(count):
        product *= np.float64(diagonal[j]) * diagonal[j] * confidence
        if product > 1e200:
            total, product = total + np.log(product), 1.0
    return total + np.log(product)


@kernel
def posteriors(
    first: int,
    last: int,
    offsets: Array,
    columns: Array,
    targets: Array,
    features: Array,
    confidence: Array,
    jitter: float,
    means: Array,
    noise: Array,
    log_gains: Array,
) -> None:
    """Under the prior Normal(means[r], I), replace that by the posterior mean, and `noise` by a deviation.

    A row with fewer entries than features is solved in the dual form, whose matrix is X X^T. Its draw uses
    Andrews' square root of the covariance, I - X^T U^-1 (U^T + ridge^1/2 I)^-1 X.
    """
    width = features.shape[1]
    gram, turned = np.zeros((width, width), np.float32), np.zeros((width, width), np.float32)
    work, diagonal, counting = np.zeros((4, width), np.float32), np.zeros(width, np.float32), np.arange(width)
    for row in range(first, last):
        start, stop, ridge = offsets[row], offsets[row + 1], np.float32(1) / confidence[row]
        is_dual = 4 * (stop - start) < 3 * width
        count = stop - start if is_dual else width
        size = (count + LANES - 1) // LANES * LANES
        for lane in range(0, size, LANES):
            for j in range(size):
                store(gram, j, lane, spread(0))
            for j in range(2):
                store(work, j, lane, spread(0))
            for j in range(width if is_dual else 0):
                store(turned, j, lane, spread(0))
        if is_dual:
            for j in range(count):
                column = columns[start + j]
                prefetch(features, columns, start + j + AHEAD, 0, width)
                for k in range(width):
                    turned[k, j] = features[column, k]
                work[0, j] = targets[start + j] - dot(features, column, means, row, 0, width)
                work[1, j] = dot(features, column, noise, row, 0, width)
            for top in range(0, count, TILE):
                _add_tile(gram, top, size, turned, counting, 0, width, 1)
        else:
            add(work, 0, ridge, means, row, 0, width)
            add(work, 1, np.sqrt(ridge), noise, row, 0, width)
            for chunk in range(start, stop, _CHUNK):
                end = min(chunk + _CHUNK, stop)
                for lane in range(0, width, LANES):
                    sums = load(work, 0, lane)
                    for entry in range(np.uintp(chunk), np.uintp(end)):
                        sums = add_product(sums, spread(targets[entry]), load(features, columns[entry], lane))
                    store(work, 0, lane, sums)
                for top in range(0, width, TILE):
                    # The next chunk, which may be the next row's, arrives while this one is multiplied.
                    for entry in range(top * _CHUNK // width, (top + TILE) * _CHUNK // width):
                        prefetch(features, columns, end + entry, 0, width)
                    _add_tile(gram, top, width, features, columns, chunk, end, 1)

        _factorize(gram, count, size, ridge, jitter, diagonal, counting)
        log_gains[row] = _log_product(diagonal, count, confidence[row])
        _solve_lower(gram, diagonal, np.float32(0), count, size, work, 0)
        if is_dual:
            _solve_lower(gram, diagonal, np.sqrt(ridge), count, size, work, 1)
        _solve_upper(gram, diagonal, count, size, work)
        if is_dual:
            for j in range(count):
                add(means, row, work[0, j], features, columns[start + j], 0, width)
                add(noise, row, -work[1, j], features, columns[start + j], 0, width)
        else:
            for lane in range(0, width, LANES):
                store(means, row, lane, load(work, 0, lane))
                store(noise, row, lane, load(work, 1, lane))


@kernel
def weighted_gradients(
    first: int,
    last: int,
    offsets: Array,
    columns: Array,
    weights: Array,
    features: Array,
    solutions: Array,
    steps: int,
) -> None:
    """Conjugate gradients, in place, on each row's (I + sum w x x^T) p = sum (1 + w) x."""
    width = features.shape[1]
    work, residual, direction, image = np.zeros((3, width), np.float32), 0, 1, 2
    for row in range(first, last):
        for k in range(width):
            work[residual, k] = -solutions[row, k]
        for entry in range(offsets[row], offsets[row + 1]):
            prefetch(features, columns, entry + AHEAD, 0, width)
            fit, weight = dot(features, columns[entry], solutions, row, 0, width), weights[entry]
            add(work, residual, np.float32(1) + weight - weight * fit, features, columns[entry], 0, width)
        error, carried = dot(work, residual, work, residual, 0, width), np.float32(0)
        for _ in range(steps):
            for lane in range(0, width, LANES):
                heading = add_product(
                    load(work, residual, lane), spread(carried), load(work, direction, lane)
                )
                store(work, direction, lane, heading)
                store(work, image, lane, heading)
            for entry in range(offsets[row], offsets[row + 1]):
                fit = dot(features, columns[entry], work, direction, 0, width)
                add(work, image, weights[entry] * fit, features, columns[entry], 0, width)
            length = error / max(dot(work, direction, work, image, 0, width), np.float32(1e-30))
            add(solutions, row, length, work, direction, 0, width)
            add(work, residual, -length, work, image, 0, width)
            error, earlier = dot(work, residual, work, residual, 0, width), max(error, np.float32(1e-30))
            carried = error / earlier
