"""Cutting time into periods."""

from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn

from recmodels.data.indexed import DAY, Rows
from recmodels.models.base import Table
from recmodels.ops.state import VaryingDims, store, zeros
from recmodels.settings import Settings, setting

_UNEVEN = 2  # the largest period that a warm start keeps, over the average
_NUMPY_UNITS = {"day": "D", "week": "W", "month": "M", "quarter": "3M", "year": "Y"}


class PeriodSettings(Settings):
    periods: int = setting(
        8, "Periods with about equal numbers of rows. With 1, the data needs no times.", ge=1
    )
    period_length: Literal["year", "quarter", "month", "week", "day"] | None = setting(
        None, "Use calendar periods (UTC) of this length instead."
    )

    @property
    def needs(self) -> set[str]:
        return {"times"} if self.periods > 1 or self.period_length else set()


class Periods(nn.Module):
    """Consecutive periods that each hold training rows. The first and the last are open-ended."""

    varying_dims: ClassVar[VaryingDims] = {"starts": (0,)}

    def __init__(self) -> None:
        super().__init__()
        self.starts = zeros(1, dtype=torch.int64)

    def __len__(self) -> int:
        return len(self.starts)

    def cut(self, rows: Rows, settings: PeriodSettings) -> None:
        if rows.times is not None:
            length, count = settings.period_length, settings.periods
            store(
                self.starts,
                _calendar_starts(rows.times, length) if length else _even_starts(rows.times, count),
            )

    def follow(self, earlier: "Periods", rows: Rows, settings: PeriodSettings) -> Tensor:
        """As `cut`, for a warm start. Returns its `matches` in `earlier`.

        The earlier cuts stay while they are even enough, so that factors keep their meaning.
        """
        self.cut(rows, settings)
        sizes = torch.bincount(earlier.of(rows.times, len(rows)), minlength=len(earlier))
        is_even = sizes.min() > 0 and sizes.max() <= _UNEVEN * len(rows) / len(earlier)
        if is_even and len(self) == len(earlier) and not settings.period_length:
            store(self.starts, earlier.starts)
        return self.matches(earlier, rows)

    def matches(self, earlier: "Periods", rows: Rows) -> Tensor:
        """For each period, the one of `earlier` that holds most of its rows."""
        pairs = self.of(rows.times, len(rows)) * len(earlier) + earlier.of(rows.times, len(rows))
        return torch.bincount(pairs, minlength=len(self) * len(earlier)).view(len(self), -1).argmax(1)

    def of(self, times: Tensor | None, count: int) -> Tensor:
        """The period of each of `count` times. Without times, the last period."""
        if times is None:
            return self.starts.new_full((count,), len(self) - 1)
        return torch.bucketize(times.contiguous(), self.starts[1:], right=True)

    def table(self) -> Table:
        return {"period": torch.arange(len(self)), "start_microseconds": self.starts}


def _even_starts(times: Tensor, count: int) -> Tensor:
    """Rows with the same time stay together, so there may be fewer than `count` periods."""
    distinct, rows = times.unique(return_counts=True)
    if len(distinct) <= count:
        return distinct
    periods = (rows.cumsum(0) - (rows + 1) // 2) * count // len(times)
    return distinct[periods.diff(prepend=periods[:1] - 1) > 0]


def _calendar_starts(times: Tensor, length: str) -> Tensor:
    shift = 3 if length == "week" else 0  # NumPy's weeks start on Thursday, ours on Monday
    days = ((times // DAY).unique() + shift).cpu().numpy().astype("datetime64[D]")
    first_days = np.unique(days.astype(f"datetime64[{_NUMPY_UNITS[length]}]")).astype("datetime64[D]")
    return (torch.from_numpy(first_days.astype(np.int64)).to(times.device) - shift) * DAY


def per_period(owner: Literal["user", "item"], factors: Tensor) -> Table:
    """A row for each owner and period of (owners, periods, rank) factors."""
    n_owners, n_periods, _ = factors.shape
    row = torch.arange(n_owners * n_periods)
    return {owner: row // n_periods, "period": row % n_periods, "f": factors.flatten(0, 1)}
