"""Weights the items of a history in several ways, each of which gives the hybrid ranker different features.

whole   1 for every item
liked   the rank of the item's rating or count among those of training, from -1 to 1
recent  0.8^k for an item that has k later ones, up to 30 items back
latest  0.4^k, up to 8 items back
last    1 for the items at the history's last time, and 0 for the others
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from recmodels.data.events import UNDATED
from recmodels.data.histories import Histories
from recmodels.data.indexed import SECOND
from recmodels.models.hybrid.timeline import preferences
from recmodels.ops import compiled

# Each weighting by recency has a factor for each step back, and a number of steps that count. They were
# chosen empirically, to give the ranker a range of time scales.
_DECAYS = {"recent": (0.8, 30), "latest": (0.4, 8), "last": (0.0, 1)}
_MAX_STEPS = max(n_steps for _, n_steps in _DECAYS.values())
WEIGHTINGS = "whole", "liked", *_DECAYS
SUMMARIES = "length", "last_visit", "pace"
_LATEST = WEIGHTINGS.index("latest")
_HOUR = 3600 * SECOND
# These estimate, in multiplications, what the compiled kernel saves over PyTorch's many small operations.
_KERNEL_SAVING_PER_CALL = 25_000
_KERNEL_SAVING_PER_ENTRY = 20


class WeightedHistories(NamedTuple):
    """The weights of a batch of histories, and these summaries of each history:

    length       log(1 + its number of items)
    last_visit   log(1 + its number of items within an hour of its last)
    pace         the sum over its items of log(1 + hours before the last), under the weighting `latest`
    """

    weightings: Tensor  # (len(WEIGHTINGS), n_entries)
    summaries: Tensor  # (len(SUMMARIES), n_rows)
    last_times: Tensor  # (n_rows,), with `UNDATED` for an empty history


def weighted(pairs: Histories, quantiles: Tensor) -> WeightedHistories:
    """Weight histories that have each item once. `quantiles` are those of the training ratings or counts.

    A Numba kernel does the work where that repays loading it. For a served model, the time saved is counted
    once for each request that is expected.
    """
    decays = _decay_table(pairs.device)
    saving = _KERNEL_SAVING_PER_CALL + _KERNEL_SAVING_PER_ENTRY * pairs.n_entries
    if compiled.is_worthwhile(saving, pairs.values, per_request=True):
        result = WeightedHistories(
            torch.empty(len(WEIGHTINGS), pairs.n_entries),
            torch.empty(len(SUMMARIES), pairs.n_rows),
            torch.full((pairs.n_rows,), UNDATED),
        )
        inputs = pairs.offsets, pairs.values, pairs.times, quantiles, decays, _LATEST, _HOUR
        compiled.over_rows("histories.weightings", pairs.offsets, *inputs, *result)
        return result

    by_recency = decays.index_select(1, pairs.n_later_entries().clamp_(max=_MAX_STEPS))
    liked = preferences(pairs.values, quantiles)[None]
    weightings = torch.cat([torch.ones_like(liked), liked, by_recency])
    rows = pairs.entry_rows()
    last_times = pairs.times.new_full((pairs.n_rows,), UNDATED).scatter_reduce_(0, rows, pairs.times, "amax")
    hours_before = (last_times[rows] - pairs.times) / _HOUR
    summaries = [
        pairs.degrees().log1p(),
        pairs.row_sums((hours_before < 1).float()).log1p(),
        pairs.row_sums(hours_before.log1p() * weightings[_LATEST]),
    ]
    return WeightedHistories(weightings, torch.stack(summaries), last_times)


@cache
def _decay_table(device: torch.device) -> Tensor:
    """Return each recency weighting's weight at each number of steps back. The last column is all 0."""
    steps = range(_MAX_STEPS + 1)
    weights = [[decay**step * (step < n_steps) for step in steps] for decay, n_steps in _DECAYS.values()]
    return torch.tensor(weights, device=device)
