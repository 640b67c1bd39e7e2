"""The weightings of histories, without sorting them."""

import numpy as np

from recmodels.ops.compiled.lanes import Array, kernel


@kernel
def weightings(
    first: int,
    last: int,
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
    """See `models.hybrid.weightings.weighted`. Only the latest few times of a row need to be put in order."""
    max_steps = decays.shape[1] - 1
    latest = np.empty(max_steps, np.int64)  # in descending order
    for row in range(first, last):
        start, stop = offsets[row], offsets[row + 1]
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
                is_above, is_at_or_above = quantiles[quantile] < value, quantiles[quantile] <= value
                twice_rank = np.int32(twice_rank + np.int32(is_above) + np.int32(is_at_or_above))
            weights[0, entry] = 1
            weights[1, entry] = 0 if np.isnan(value) else twice_rank / len(quantiles) - 1

            steps_back = max_steps if times[entry] < latest[max_steps - 1] else 0
            while steps_back < max_steps and latest[steps_back] > times[entry]:
                steps_back += 1
            for decay in range(len(decays)):
                weights[2 + decay, entry] = decays[decay, steps_back]
            n_in_last_hour += latest[0] - times[entry] < hour
            if weights[pace_weighting, entry]:
                pace += weights[pace_weighting, entry] * np.log1p((latest[0] - times[entry]) / hour)
        summaries[0, row] = np.log1p(stop - start)
        summaries[1, row] = np.log1p(n_in_last_hour)
        summaries[2, row] = pace
        last_times[row] = latest[0]
