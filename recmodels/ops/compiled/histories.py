"""A Numba kernel that weights the items of each history by rating and by recency, without sorting them."""

import numpy as np

from recmodels.ops.compiled.simd import Array, kernel


@kernel
def weightings(
    first_row: int,
    end_row: int,
    offsets: Array,
    values: Array,
    times: Array,
    quantiles: Array,
    decays: Array,
    pace_weighting: int,
    hour: int,
    weights: Array,
    summaries: Array,
    last_times: Array,
) -> None:
    """Compute several weights for each entry of a history, and three summaries of the history.

    Args:
        first_row, end_row: The range of histories that this call computes. Threads take different ranges.
        offsets: (n_rows + 1,) The CSR offsets of the histories.
        values, times: (n_entries,) Each entry's rating, which may be NaN, and its time.
        quantiles: (n_quantiles,) Quantiles of the training ratings.
        decays: (n_decays, max_steps + 1) Each row is a weighting by recency: the weight of an entry that has
            0, 1, ... later entries. The last column is for `max_steps` or more.
        pace_weighting: The row of `weights` by which the third summary, the pace, is weighted.
        hour: The length of an hour, in the unit of `times`.
        weights: (2 + n_decays, n_entries) It gets ones, then each rating's mid-rank among the quantiles,
            scaled to [-1, 1], and then a row for each decay.
        summaries: (3, n_rows) It gets log(1 + the number of entries), log(1 + the number within an hour of
            the last), and the weighted sum of log(1 + the hours before the last entry).
        last_times: (n_rows,) It gets each history's last time. It must start at or before all `times`, and
            an empty history keeps that value.
    """
    max_steps = decays.shape[1] - 1
    latest = np.empty(max_steps, np.int64)  # Only these latest times are sorted, in descending order.
    for row in range(first_row, end_row):
        start = offsets[row]
        stop = offsets[row + 1]
        latest[:] = last_times[row]
        for entry in range(stop - 1, start - 1, -1):
            position = max_steps - 1
            if times[entry] > latest[position]:
                while position and times[entry] > latest[position - 1]:
                    latest[position] = latest[position - 1]
                    position -= 1
                latest[position] = times[entry]

        n_in_last_hour = 0
        pace = 0.0
        for entry in range(start, stop):
            value = values[entry]
            twice_rank = np.int32(0)
            for quantile in range(np.uintp(len(quantiles))):
                is_above = quantiles[quantile] < value
                is_at_or_above = quantiles[quantile] <= value
                twice_rank = np.int32(twice_rank + np.int32(is_above) + np.int32(is_at_or_above))
            weights[0, entry] = 1
            weights[1, entry] = 0 if np.isnan(value) else twice_rank / len(quantiles) - 1

            n_later_entries = max_steps if times[entry] < latest[max_steps - 1] else 0
            while n_later_entries < max_steps and latest[n_later_entries] > times[entry]:
                n_later_entries += 1
            for decay in range(len(decays)):
                weights[2 + decay, entry] = decays[decay, n_later_entries]
            n_in_last_hour += latest[0] - times[entry] < hour
            if weights[pace_weighting, entry]:
                pace += weights[pace_weighting, entry] * np.log1p((latest[0] - times[entry]) / hour)
        summaries[0, row] = np.log1p(stop - start)
        summaries[1, row] = np.log1p(n_in_last_hour)
        summaries[2, row] = pace
        last_times[row] = latest[0]
