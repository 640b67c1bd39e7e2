"""Numba kernels for the features that come from multiplying histories by sparse item-to-item matrices.

An entry of such a matrix is a link from a source item to a target item. The helpers take one history, as its
items (`sources`) and their `source_weights`, and one CSR matrix (`link_offsets`, `targets`, `link_weights`).
A term is one link of one source. The cost follows the number of terms, and not the size of the catalogue.

Inner loops cast their indices to `np.uintp`, which spares Numba's check for a negative index.
"""

from typing import Any

import numpy as np

from recmodels.ops.compiled import LANES
from recmodels.ops.compiled.simd import Array, inlined, kernel, prefetch_line

_ONE = np.float32(1)
_LOG_2 = np.float32(np.log(2))
_N_MANTISSA_BITS = 23
_SQRT_HALF_BITS = np.float32(0.5**0.5).view(np.int32)
# These are the coefficients of 2 atanh(x) = 2 (x + x^3 / 3 + ... + x^9 / 9), highest first.
_ATANH_SERIES = tuple(np.float32(2 / odd) for odd in (9, 7, 5, 3, 1))

# These are empirical. With fewer items than this to a term, scanning all items beats revisiting the terms.
_ITEMS_PER_TERM_TO_ADD = 2  # in `add_features`
_ITEMS_PER_TERM_TO_GATHER = 8  # in `features_at`


@inlined
def _log(number: Any) -> Any:
    """Return the logarithm of a float32 of at least 1, in arithmetic that vectorizes.

    log(2^e m) = e log 2 + 2 atanh((m - 1) / (m + 1)), where e is chosen so that sqrt(1/2) <= m < sqrt(2).
    """
    bits = np.float32(number).view(np.int32)
    exponent = np.int32(bits - _SQRT_HALF_BITS) >> _N_MANTISSA_BITS
    mantissa = np.int32(bits - (exponent << _N_MANTISSA_BITS)).view(np.float32)
    ratio = (mantissa - _ONE) / (mantissa + _ONE)
    series = np.float32(0)
    for coefficient in _ATANH_SERIES:
        series = series * (ratio * ratio) + coefficient
    return series * ratio + np.float32(np.int32(exponent)) * _LOG_2


@inlined
def _count_terms(sources: Array, source_weights: Array, link_offsets: Array) -> int:
    n_terms = 0
    for entry in range(len(sources)):
        if source_weights[entry] != 0:
            n_terms += link_offsets[sources[entry] + 1] - link_offsets[sources[entry]]
    return n_terms


@inlined
def _accumulate(
    sources: Array,
    source_weights: Array,
    link_offsets: Array,
    targets: Array,
    link_weights: Array,
    sums: Array,
) -> None:
    """Add each source's row of links, times the source's weight, to the (n_items,) `sums`."""
    for entry in range(len(sources)):
        source_weight = source_weights[entry]
        if source_weight != 0:
            start = link_offsets[sources[entry]]
            stop = link_offsets[sources[entry] + 1]
            to_next_source = link_offsets[sources[min(entry + 1, len(sources) - 1)]] - start
            tail = stop - (stop - start) % LANES
            # One cache line of `LANES` links is added while the next source's matching line is fetched.
            for line in range(start, tail, LANES):
                prefetch_line(targets, line + to_next_source)
                prefetch_line(link_weights, line + to_next_source)
                for lane in range(LANES):
                    link = np.uintp(line + lane)
                    sums[np.uintp(targets[link])] += source_weight * link_weights[link]
            for rest in range(np.uintp(tail), np.uintp(stop)):
                sums[np.uintp(targets[rest])] += source_weight * link_weights[rest]


@inlined
def _extract_nonzeros(
    sources: Array,
    source_weights: Array,
    link_offsets: Array,
    targets: Array,
    sums: Array,
    items: Array,
    values: Array,
) -> Any:
    """Move the nonzero `sums` to `items` and `values`, and return their number. `sums` is left all zero.

    They are found by revisiting the terms that made them, so no other item is touched.
    """
    n_nonzeros = np.uintp(0)
    for entry in range(len(sources)):
        if source_weights[entry] != 0:
            source_targets = targets[link_offsets[sources[entry]] : link_offsets[sources[entry] + 1]]
            for term in range(np.uintp(len(source_targets))):
                item = np.uintp(source_targets[term])
                value = sums[item]
                sums[item] = 0
                items[n_nonzeros] = item
                values[n_nonzeros] = value
                n_nonzeros += np.uintp(value != 0)  # A branch would often be mispredicted.
    return n_nonzeros


@inlined
def _inverse_rms(values: Array, n_counted: int, min_rms: float) -> Any:
    """Return 1 / the root mean square of the (n_counted,) `values`."""
    squares = np.float32(0)
    for position in range(np.uintp(len(values))):
        squares += values[position] * values[position]
    return np.float32(1 / max(np.sqrt(squares / n_counted), min_rms))


@inlined
def _sparse_inverse_rms(items: Array, values: Array, n_nonzeros: int, n_counted: int, min_rms: float) -> Any:
    """Return 1 / the root mean square of the first `n_counted` items of a row, given its nonzeros."""
    squares = np.float32(0)
    for position in range(np.uintp(n_nonzeros)):
        squares += values[position] * values[position] * np.float32(items[position] < n_counted)
    return np.float32(1 / max(np.sqrt(squares / n_counted), min_rms))


@inlined
def _add_signed_logs(values: Array, gain: Any, weight: Any, out: Array) -> None:
    """Add weight * sign(v) log(1 + gain |v|) to `out`, for each of the `values` v."""
    for position in range(np.uintp(len(values))):
        out[position] += weight * np.copysign(_log(_ONE + abs(values[position]) * gain), values[position])


@kernel
def add_squashed(
    first_row: int, end_row: int, total: Array, values: Array, channels: Array, gains: Array, weights: Array
) -> None:
    """Add sum_t weights[r, t] sign(v) log(1 + gains[r, t] |v|) to total[r], with v = values[r, channels[t]].

    That signed logarithm is the squashing, and each t is one feature.
    `total` is (n_rows, n_columns), `values` is (n_rows, n_channels, n_columns), and `gains` and `weights` are
    (n_rows, len(channels)).
    """
    for row in range(first_row, end_row):
        for t in range(len(channels)):
            _add_signed_logs(values[row, channels[t]], gains[row, t], weights[row, t], total[row])


@kernel
def add_features(
    first_row: int,
    end_row: int,
    row_offsets: Array,
    sources: Array,
    weightings: Array,
    link_offsets: tuple[Array, ...],
    targets: tuple[Array, ...],
    link_weights: tuple[Array, ...],
    products: Array,
    feature_products: Array,
    gains: Array,
    n_counted: int,
    min_rms: float,
    product_cache: Array,
    cache_slots: Array,
    scales: Array,
    feature_weights: Array,
    total: Array,
) -> None:
    """Add each history's features, times its `feature_weights`, to its row of `total`.

    A feature is sign(v) log(1 + gain |v|), where v is the product of a weighted history with a matrix,
    divided by its root mean square (RMS). A feature whose gain is 0 is skipped.

    Args:
        row_offsets, sources: The histories, as the offsets and columns of a CSR matrix.
        weightings: (n_weightings, n_entries) Sets of weights for the histories' entries.
        link_offsets, targets, link_weights: The CSR arrays of each (n_items, n_items) matrix.
        products: (n_products, 2) The index of each product's matrix, and of its weighting.
        feature_products, gains: (n_features,) The index of each feature's product, and its gain.
        n_counted, min_rms: The RMS is taken over the first `n_counted` items, and is at least `min_rms`.
            Items that were added after training come later, and so do not count.
        product_cache: (n_slots, n_items) It gets the products that have many terms, while there is room.
        cache_slots: (n_rows, n_products) It gets the slot of each cached product, and is -1 elsewhere.
        scales: (n_rows, n_products) It gets each product's 1 / RMS.
        feature_weights: (n_rows, n_features)
        total: (n_rows, n_items)
    """
    n_items = total.shape[1]
    scratch = np.zeros(n_items, np.float32)
    items = np.empty(n_items + 1, np.int32)
    values = np.empty(n_items + 1, np.float32)
    increments = np.empty(n_items + 1, np.float32)
    # Each range of rows has its own range of slots, so that threads never write to the same one.
    slots_per_row = len(product_cache) // max(1, len(total))
    next_slot = first_row * slots_per_row
    for row in range(first_row, end_row):
        history = sources[row_offsets[row] : row_offsets[row + 1]]
        row_total = total[row]
        for product in range(len(products)):
            matrix = products[product, 0]
            weights = weightings[products[product, 1], row_offsets[row] : row_offsets[row + 1]]
            is_dense = _ITEMS_PER_TERM_TO_ADD * _count_terms(history, weights, link_offsets[matrix]) > n_items
            is_cached = is_dense and next_slot < end_row * slots_per_row
            sums = scratch
            if is_cached:
                sums = product_cache[next_slot]
                sums[:] = 0
                cache_slots[row, product] = next_slot
                next_slot += 1
            _accumulate(history, weights, link_offsets[matrix], targets[matrix], link_weights[matrix], sums)

            # A dense product is added straight to the total. A sparse one goes through `increments`.
            n_nonzeros = np.intp(0)
            if is_dense:
                scale = _inverse_rms(sums[:n_counted], n_counted, min_rms)
                scores = sums
                out = row_total
            else:
                n_nonzeros = np.intp(
                    _extract_nonzeros(
                        history, weights, link_offsets[matrix], targets[matrix], sums, items, values
                    )
                )
                scale = _sparse_inverse_rms(items, values, n_nonzeros, n_counted, min_rms)
                scores = values[:n_nonzeros]
                out = increments
                increments[:n_nonzeros] = 0
            scales[row, product] = scale
            for feature in range(len(gains)):
                if feature_products[feature] == product and gains[feature] != 0:
                    _add_signed_logs(scores, gains[feature] * scale, feature_weights[row, feature], out)
            for position in range(np.uintp(n_nonzeros)):
                row_total[np.uintp(items[position])] += increments[position]
            if is_dense and not is_cached:
                scratch[:] = 0


@kernel
def features_at(
    first_row: int,
    end_row: int,
    row_offsets: Array,
    sources: Array,
    weightings: Array,
    link_offsets: tuple[Array, ...],
    targets: tuple[Array, ...],
    link_weights: tuple[Array, ...],
    products: Array,
    feature_products: Array,
    gains: Array,
    n_counted: int,
    min_rms: float,
    product_cache: Array,
    cache_slots: Array,
    scales: Array,
    candidates: Array,
    features: Array,
) -> None:
    """Fill the (n_features, n_rows, n_candidates) `features`, for the (n_rows, n_candidates) `candidates`.

    The other arguments are those of `add_features`, and the products that it has cached are only read.
    A feature whose gain is 0 gets log(1 / RMS) of its product.
    """
    n_items = product_cache.shape[1]
    scratch = np.zeros(n_items, np.float32)
    items = np.empty(n_items + 1, np.int32)
    values = np.empty(n_items + 1, np.float32)
    scores = np.empty(candidates.shape[1], np.float32)
    for row in range(first_row, end_row):
        history = sources[row_offsets[row] : row_offsets[row + 1]]
        for product in range(len(products)):
            matrix = products[product, 0]
            weights = weightings[products[product, 1], row_offsets[row] : row_offsets[row + 1]]
            is_cached = cache_slots[row, product] >= 0
            sums = product_cache[cache_slots[row, product]] if is_cached else scratch
            if not is_cached:
                _accumulate(
                    history, weights, link_offsets[matrix], targets[matrix], link_weights[matrix], sums
                )
            for position in range(np.uintp(len(scores))):
                scores[position] = sums[np.uintp(candidates[row, position])]

            # Both of the later branches also leave `scratch` all zero for the next product.
            if is_cached:
                scale = scales[row, product]
            elif _ITEMS_PER_TERM_TO_GATHER * _count_terms(history, weights, link_offsets[matrix]) > n_items:
                scale = _inverse_rms(sums[:n_counted], n_counted, min_rms)
                sums[:] = 0
            else:
                n_nonzeros = np.intp(
                    _extract_nonzeros(
                        history, weights, link_offsets[matrix], targets[matrix], sums, items, values
                    )
                )
                scale = _sparse_inverse_rms(items, values, n_nonzeros, n_counted, min_rms)
            for feature in range(len(gains)):
                if feature_products[feature] == product:
                    out = features[feature, row]
                    out[:] = np.log(scale) if gains[feature] == 0 else 0
                    _add_signed_logs(scores, gains[feature] * scale, _ONE, out)
