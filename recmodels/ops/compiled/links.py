"""Histories times an items x items matrix, at a cost that follows their terms and not the catalogue."""

from typing import Any

import numpy as np

from recmodels.ops.compiled import LANES
from recmodels.ops.compiled.lanes import Array, kernel, prefetch_line, step

_ROOT_HALF = np.float32(0.5**0.5).view(np.int32)
_LOG_2 = np.float32(np.log(2))
_ONE = np.float32(1)
_SERIES = tuple(np.float32(2 / odd) for odd in (9, 7, 5, 3, 1))


@step
def _log(number: Any) -> Any:
    """Of a float32 from 1 up, in arithmetic that vectorizes: log(2^e m) = e log 2 + 2 atanh((m-1)/(m+1))."""
    bits = np.float32(number).view(np.int32)
    exponent = np.int32(bits - _ROOT_HALF) >> 23
    mantissa = np.int32(bits - (exponent << 23)).view(np.float32)
    ratio = (mantissa - _ONE) / (mantissa + _ONE)
    series = np.float32(0)
    for coefficient in _SERIES:
        series = series * (ratio * ratio) + coefficient
    return series * ratio + np.float32(np.int32(exponent)) * _LOG_2


@step
def _count_terms(sources: Array, factors: Array, offsets: Array) -> int:
    n_terms = 0
    for entry in range(len(sources)):
        if factors[entry] != 0:
            n_terms += offsets[sources[entry] + 1] - offsets[sources[entry]]
    return n_terms


@step
def _accumulate(
    sources: Array, factors: Array, offsets: Array, targets: Array, weights: Array, sums: Array
) -> None:
    """Add each source's row of links, times its factor, to the dense `sums`."""
    for entry in range(len(sources)):
        factor = factors[entry]
        if factor != 0:
            start, stop = offsets[sources[entry]], offsets[sources[entry] + 1]
            ahead = offsets[sources[min(entry + 1, len(sources) - 1)]] - start
            tail = stop - (stop - start) % LANES
            for line in range(start, tail, LANES):  # a cache line, while the next source's is fetched
                prefetch_line(targets, line + ahead)
                prefetch_line(weights, line + ahead)
                for lane in range(LANES):
                    link = np.uintp(line + lane)
                    sums[np.uintp(targets[link])] += factor * weights[link]
            for rest in range(np.uintp(tail), np.uintp(stop)):
                sums[np.uintp(targets[rest])] += factor * weights[rest]


@step
def _drain(
    sources: Array, factors: Array, offsets: Array, targets: Array, sums: Array, items: Array, values: Array
) -> Any:
    """Move the sums that are not 0 to `items` and `values`, by the terms that made them. Returns how many."""
    count = np.uintp(0)
    for entry in range(len(sources)):
        if factors[entry] != 0:
            own_targets = targets[offsets[sources[entry]] : offsets[sources[entry] + 1]]
            for term in range(np.uintp(len(own_targets))):
                item = np.uintp(own_targets[term])
                value = sums[item]
                sums[item] = 0
                items[count] = item
                values[count] = value
                count += np.uintp(value != 0)  # a branch would often be guessed wrong
    return count


@step
def _inverse_rms(values: Array, n_counted: int, min_rms: float) -> Any:
    squares = np.float32(0)
    for position in range(np.uintp(len(values))):
        squares += values[position] * values[position]
    return np.float32(1 / max(np.sqrt(squares / n_counted), min_rms))


@step
def _inverse_rms_of_drained(items: Array, values: Array, count: int, n_counted: int, min_rms: float) -> Any:
    squares = np.float32(0)
    for position in range(np.uintp(count)):
        squares += values[position] * values[position] * np.float32(items[position] < n_counted)
    return np.float32(1 / max(np.sqrt(squares / n_counted), min_rms))


@step
def _add_logs(values: Array, scale: Any, weight: Any, out: Array) -> None:
    for position in range(np.uintp(len(values))):
        out[position] += weight * np.copysign(_log(_ONE + abs(values[position]) * scale), values[position])


@kernel
def add_squashed(
    first: int, last: int, total: Array, values: Array, planes: Array, gains: Array, weights: Array
) -> None:
    """See `ops.squashing.add_squashed`."""
    for row in range(first, last):
        for term in range(len(planes)):
            _add_logs(values[row, planes[term]], gains[row, term], weights[row, term], total[row])


@kernel
def add_features(
    first: int,
    last: int,
    row_offsets: Array,
    sources: Array,
    weightings: Array,
    offsets: tuple[Array, ...],
    targets: tuple[Array, ...],
    weights: tuple[Array, ...],
    products: Array,
    feature_products: Array,
    gains: Array,
    n_counted: int,
    min_rms: float,
    kept: Array,
    kept_rows: Array,
    scales: Array,
    feature_weights: Array,
    total: Array,
) -> None:
    """See `LinkFeatures.add_weighted`.

    A product with more terms than half the items is treated as dense. While there is room it stays in a row
    of `kept`, which `kept_rows` then names, with its inverse root mean square in `scales`.
    """
    n_items = total.shape[1]
    scratch = np.zeros(n_items, np.float32)
    items = np.empty(n_items + 1, np.int32)
    values, added = np.empty(n_items + 1, np.float32), np.empty(n_items + 1, np.float32)
    kept_per_row = len(kept) // max(1, len(total))
    next_kept = first * kept_per_row
    for row in range(first, last):
        history = sources[row_offsets[row] : row_offsets[row + 1]]
        cells = total[row]
        for product in range(len(products)):
            matrix = products[product, 0]
            factors = weightings[products[product, 1], row_offsets[row] : row_offsets[row + 1]]
            is_dense = 2 * _count_terms(history, factors, offsets[matrix]) > n_items
            is_kept = is_dense and next_kept < last * kept_per_row
            sums = scratch
            if is_kept:
                sums = kept[next_kept]
                sums[:] = 0
                kept_rows[row, product] = next_kept
                next_kept += 1
            _accumulate(history, factors, offsets[matrix], targets[matrix], weights[matrix], sums)

            count = np.intp(0)
            if is_dense:
                scale = _inverse_rms(sums[:n_counted], n_counted, min_rms)
                summed, out = sums, cells
            else:
                count = np.intp(
                    _drain(history, factors, offsets[matrix], targets[matrix], sums, items, values)
                )
                scale = _inverse_rms_of_drained(items, values, count, n_counted, min_rms)
                summed, out = values[:count], added
                added[:count] = 0
            scales[row, product] = scale
            for feature in range(len(gains)):
                if feature_products[feature] == product and gains[feature] != 0:
                    _add_logs(summed, gains[feature] * scale, feature_weights[row, feature], out)
            for position in range(np.uintp(count)):
                cells[np.uintp(items[position])] += added[position]
            if is_dense and not is_kept:
                scratch[:] = 0


@kernel
def features_at(
    first: int,
    last: int,
    row_offsets: Array,
    sources: Array,
    weightings: Array,
    offsets: tuple[Array, ...],
    targets: tuple[Array, ...],
    weights: tuple[Array, ...],
    products: Array,
    feature_products: Array,
    gains: Array,
    n_counted: int,
    min_rms: float,
    kept: Array,
    kept_rows: Array,
    scales: Array,
    candidates: Array,
    features: Array,
) -> None:
    """See `LinkFeatures.at`. It computes only the products that `add_features` has not kept."""
    n_items = kept.shape[1]
    scratch = np.zeros(n_items, np.float32)
    items, values = np.empty(n_items + 1, np.int32), np.empty(n_items + 1, np.float32)
    gathered = np.empty(candidates.shape[1], np.float32)
    for row in range(first, last):
        history = sources[row_offsets[row] : row_offsets[row + 1]]
        for product in range(len(products)):
            matrix = products[product, 0]
            factors = weightings[products[product, 1], row_offsets[row] : row_offsets[row + 1]]
            is_kept = kept_rows[row, product] >= 0
            sums = kept[kept_rows[row, product]] if is_kept else scratch
            if not is_kept:
                _accumulate(history, factors, offsets[matrix], targets[matrix], weights[matrix], sums)
            for position in range(np.uintp(len(gathered))):
                gathered[position] = sums[np.uintp(candidates[row, position])]

            if is_kept:
                scale = scales[row, product]
            elif 8 * _count_terms(history, factors, offsets[matrix]) > n_items:
                scale = _inverse_rms(sums[:n_counted], n_counted, min_rms)
                sums[:] = 0
            else:
                count = np.intp(
                    _drain(history, factors, offsets[matrix], targets[matrix], sums, items, values)
                )
                scale = _inverse_rms_of_drained(items, values, count, n_counted, min_rms)
            for feature in range(len(gains)):
                if feature_products[feature] == product:
                    out = features[feature, row]
                    out[:] = np.log(scale) if gains[feature] == 0 else 0
                    _add_logs(gathered, gains[feature] * scale, _ONE, out)
