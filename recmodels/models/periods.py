"""Cuts time into periods, for the models whose factors change over time.

Those are dynamic Poisson factorization, Tucker factorization and dynamic group discovery.
"""

from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn

from recmodels.data.indexed import DAY, Rows
from recmodels.models.base import Table
from recmodels.ops.state import VaryingDims, store, zeros
from recmodels.settings import Settings, setting

# A warm start keeps the earlier periods until one of them holds this many times the average number of rows.
_MAX_IMBALANCE = 2
_NUMPY_UNITS = {"day": "D", "week": "W", "month": "M", "quarter": "3M", "year": "Y"}
_MONDAY_TO_THURSDAY = 3  # NumPy's weeks start on Thursday, and ours on Monday.


class PeriodSettings(Settings):
    periods: int = setting(
        8, "Number of periods, with about equal numbers of rows. With 1, the data needs no times.", ge=1
    )
    period_length: Literal["year", "quarter", "month", "week", "day"] | None = setting(
        None, "Use calendar periods (UTC) of this length instead."
    )

    @property
    def needs(self) -> set[str]:
        """What the data must have."""
        return {"times"} if self.periods > 1 or self.period_length else set()


class Periods(nn.Module):
    """Consecutive periods that each hold training rows. The first and the last are open-ended.

    Attributes:
        starts: (n_periods,) The start of each period, in microseconds since 1970.
    """

    varying_dims: ClassVar[VaryingDims] = {"starts": (0,)}  # This buffer's length may change.

    def __init__(self) -> None:
        super().__init__()
        self.starts = zeros(1, dtype=torch.int64)

    def __len__(self) -> int:
        return len(self.starts)

    def cut(self, rows: Rows, settings: PeriodSettings) -> None:
        """Choose the periods from the times of `rows`. Without times, there is a single period."""
        if rows.times is None:
            return
        if settings.period_length:
            store(self.starts, _calendar_starts(rows.times, settings.period_length))
        else:
            store(self.starts, _equal_count_starts(rows.times, settings.periods))

    def cut_like(self, earlier: "Periods", rows: Rows, settings: PeriodSettings) -> Tensor:
        """Choose the periods for a warm start, and return their `best_matches` in `earlier`.

        The earlier periods are kept while they are balanced enough, so that factors keep their meaning.
        """
        self.cut(rows, settings)
        sizes = torch.bincount(earlier.index_of(rows.times, len(rows)), minlength=len(earlier))
        is_balanced = sizes.min() > 0 and sizes.max() <= _MAX_IMBALANCE * len(rows) / len(earlier)
        if is_balanced and len(self) == len(earlier) and not settings.period_length:
            store(self.starts, earlier.starts)
        return self.best_matches(earlier, rows)

    def best_matches(self, earlier: "Periods", rows: Rows) -> Tensor:
        """Return, for each period, the index of the period of `earlier` that holds most of its rows."""
        n_rows = len(rows)
        pairs = self.index_of(rows.times, n_rows) * len(earlier) + earlier.index_of(rows.times, n_rows)
        rows_in_both = torch.bincount(pairs, minlength=len(self) * len(earlier))
        return rows_in_both.view(len(self), len(earlier)).argmax(1)

    def index_of(self, times: Tensor | None, n_rows: int) -> Tensor:
        """Return the period of each of the (n_rows,) `times`. Rows without times are in the last period."""
        if times is None:
            return self.starts.new_full((n_rows,), len(self) - 1)
        return torch.bucketize(times.contiguous(), self.starts[1:], right=True)

    def table(self) -> Table:
        return {"period": torch.arange(len(self)), "start_microseconds": self.starts}


def _equal_count_starts(times: Tensor, n_periods: int) -> Tensor:
    """Return the starts of at most `n_periods` periods. Rows with the same time stay in one period."""
    distinct_times, counts = times.unique(return_counts=True)
    if len(distinct_times) <= n_periods:
        return distinct_times
    # Each time goes to the period in which the middle one of its rows falls.
    periods = (counts.cumsum(0) - (counts + 1) // 2) * n_periods // len(times)
    starts_period = periods.diff(prepend=periods[:1] - 1) > 0
    return distinct_times[starts_period]


def _calendar_starts(times: Tensor, length: str) -> Tensor:
    """Return the starts of the calendar periods that hold any of `times`."""
    shift = _MONDAY_TO_THURSDAY if length == "week" else 0
    days = (times // DAY).unique() + shift
    dates = days.cpu().numpy().astype("datetime64[D]")
    periods = np.unique(dates.astype(f"datetime64[{_NUMPY_UNITS[length]}]"))
    first_days = torch.from_numpy(periods.astype("datetime64[D]").astype(np.int64))
    return (first_days.to(times.device) - shift) * DAY


def per_period_table(side: Literal["user", "item"], factors: Tensor) -> Table:
    """Lay out (n, n_periods, rank) `factors` for export, with a row for each user or item and period.

    The export turns `f` into the columns f0, f1, ...
    """
    n_rows, n_periods, _ = factors.shape
    index = torch.arange(n_rows * n_periods)
    return {side: index // n_periods, "period": index % n_periods, "f": factors.flatten(0, 1)}
