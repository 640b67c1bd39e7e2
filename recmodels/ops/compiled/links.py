"""Histories times an items x items matrix, at a cost that follows their terms and not the catalogue."""

from typing import Any

import numpy as np

from recmodels.ops.compiled.lanes import Array, kernel, step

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
def _accumulate(
    sources: Array, factors: Array, offsets: Array, targets: Array, weights: Array, sums: Array
) -> int:
    """Add each source's row of links, times its factor, to the dense `sums`. Returns the number of terms."""
    n_terms = 0
    for entry in range(len(sources)):
        factor = factors[entry]
        if factor != 0:
            start, stop = offsets[sources[entry]], offsets[sources[entry] + 1]
            own_targets, own_weights = targets[start:stop], weights[start:stop]
            for term in range(np.uintp(stop - start)):
                sums[np.uintp(own_targets[term])] += factor * own_weights[term]
            n_terms += stop - start
    return n_terms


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
def _inverse_rms(values: Array, counted: int, least: float) -> Any:
    squares = np.float32(0)
    for place in range(np.uintp(len(values))):
        squares += values[place] * values[place]
    return np.float32(1 / max(np.sqrt(squares / counted), least))


@step
def _inverse_rms_of_drained(items: Array, values: Array, count: int, counted: int, least: float) -> Any:
    squares = np.float32(0)
    for place in range(np.uintp(count)):
        squares += values[place] * values[place] * np.float32(items[place] < counted)
    return np.float32(1 / max(np.sqrt(squares / counted), least))


@step
def _add_logs(values: Array, scale: Any, weight: Any, out: Array) -> None:
    for place in range(np.uintp(len(values))):
        out[place] += weight * np.copysign(_log(_ONE + abs(values[place]) * scale), values[place])


@kernel
def add_squashed_products(
    first: int,
    last: int,
    row_offsets: Array,
    sources: Array,
    weightings: Array,
    offsets: Array,
    targets: Array,
    weights: Array,
    counted: int,
    least: float,
    gains: Array,
    coefficients: Array,
    total: Array,
) -> None:
    """See `LinkProducts.add_squashed`. Where terms outnumber half the items, a pass over those is quicker."""
    n_items = total.shape[1]
    sums = np.zeros(n_items, np.float32)
    items = np.empty(n_items + 1, np.int32)
    values, added = np.empty(n_items + 1, np.float32), np.empty(n_items + 1, np.float32)
    for row in range(first, last):
        start, stop = row_offsets[row], row_offsets[row + 1]
        for weighting in range(len(weightings)):
            own, factors = sources[start:stop], weightings[weighting, start:stop]
            own_coefficients = coefficients[row, weighting]
            if not own_coefficients.any():
                continue
            if 2 * _accumulate(own, factors, offsets, targets, weights, sums) > n_items:
                scale = _inverse_rms(sums[:counted], counted, least)
                for gain in range(len(gains)):
                    if own_coefficients[gain] != 0:
                        _add_logs(sums, gains[gain] * scale, own_coefficients[gain], total[row])
                sums[:] = 0
                continue
            count = np.intp(_drain(own, factors, offsets, targets, sums, items, values))
            scale = _inverse_rms_of_drained(items, values, count, counted, least)
            added[:count] = 0
            for gain in range(len(gains)):
                if own_coefficients[gain] != 0:
                    _add_logs(values[:count], gains[gain] * scale, own_coefficients[gain], added)
            cells = total[row]
            for place in range(np.uintp(count)):
                cells[np.uintp(items[place])] += added[place]


@kernel
def products_at(
    first: int,
    last: int,
    row_offsets: Array,
    sources: Array,
    weightings: Array,
    offsets: Array,
    targets: Array,
    weights: Array,
    counted: int,
    least: float,
    candidates: Array,
    out: Array,
    scales: Array,
) -> None:
    """See `LinkProducts.at`."""
    n_items = len(offsets) - 1
    sums = np.zeros(n_items, np.float32)
    items, values = np.empty(n_items + 1, np.int32), np.empty(n_items + 1, np.float32)
    for row in range(first, last):
        start, stop = row_offsets[row], row_offsets[row + 1]
        for weighting in range(len(weightings)):
            own, factors = sources[start:stop], weightings[weighting, start:stop]
            n_terms = _accumulate(own, factors, offsets, targets, weights, sums)
            found = out[weighting, row]
            for place in range(np.uintp(len(found))):
                found[place] = sums[np.uintp(candidates[row, place])]
            if 8 * n_terms > n_items:
                scale = _inverse_rms(sums[:counted], counted, least)
                sums[:] = 0
            else:
                count = np.intp(_drain(own, factors, offsets, targets, sums, items, values))
                scale = _inverse_rms_of_drained(items, values, count, counted, least)
            scales[weighting, row] = scale
