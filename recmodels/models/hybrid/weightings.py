"""How much each item of a history counts: all alike, by how well it was liked, or by how lately it came."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from recmodels.data.events import UNDATED
from recmodels.data.histories import Histories
from recmodels.data.indexed import SECOND
from recmodels.models.hybrid.timeline import preferences
from recmodels.ops import compiled

# The weightings by recency: the factor for each step back in a history, and the number of steps that count.
_DECAYS = {"recent": (0.8, 30), "latest": (0.4, 8), "last": (0.0, 1)}
_MAX_STEPS = max(n_steps for _, n_steps in _DECAYS.values())
WEIGHTINGS = "whole", "liked", *_DECAYS
SUMMARIES = "length", "last_visit", "pace"
_LATEST = WEIGHTINGS.index("latest")
_HOUR = 3600 * SECOND
_KERNEL_SAVING = 25_000  # the multiplications that would take as long as the PyTorch form's many small steps


class Weighted(NamedTuple):
    """The summaries of a history are:

    length       log(1 + its number of items)
    last_visit   log(1 + its number of items within an hour of its last)
    pace         the sum of log(1 + the hours before its last item), under the weighting `latest`
    """

    weightings: Tensor  # (len(WEIGHTINGS), n_entries)
    summaries: Tensor  # (len(SUMMARIES), n_rows)
    last_times: Tensor  # (n_rows,), with `UNDATED` for an empty history


def weighted(pairs: Histories, quantiles: Tensor) -> Weighted:
    """For histories that have each item once. `quantiles` are those of the training values."""
    decays = _decay_table(pairs.device)
    if compiled.pays(_KERNEL_SAVING + 20 * pairs.n_entries, pairs.values, per_request=True):
        result = Weighted(
            torch.empty(len(WEIGHTINGS), pairs.n_entries),
            torch.empty(len(SUMMARIES), pairs.n_rows),
            torch.full((pairs.n_rows,), UNDATED),
        )
        inputs = pairs.offsets, pairs.values, pairs.times, quantiles, decays, _LATEST, _HOUR
        compiled.over_rows("histories.weightings", pairs.offsets, *inputs, *result)
        return result

    by_recency = decays.index_select(1, pairs.steps_back().clamp_(max=_MAX_STEPS))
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
    return Weighted(weightings, torch.stack(summaries), last_times)


@cache
def _decay_table(device: torch.device) -> Tensor:
    """For each of `_DECAYS`, the weight at each number of steps back. The last column is all 0."""
    steps = range(_MAX_STEPS + 1)
    weights = [[decay**step * (step < n_steps) for step in steps] for decay, n_steps in _DECAYS.values()]
    return torch.tensor(weights, device=device)
