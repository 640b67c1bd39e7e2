"""From a report's row per user to the metric of many users."""

from collections.abc import Callable
from typing import Any

import pandas as pd

_ERROR_POWERS = {"rmse": 2, "mae": 1}


def metric_names(users: pd.DataFrame) -> list[str]:
    return [name for name in users.columns if name in _ERROR_POWERS or "@" in name]


def pooled(users: pd.DataFrame, metric: str, total: Callable[[pd.Series], Any] = pd.Series.sum) -> Any:
    """Errors are means over rows, and list metrics over the users who have one.

    `total` adds up a column. It may give several sums, such as one for each group or each resample.
    """
    power = _ERROR_POWERS.get(metric, 1)
    weights = users["rows"] if metric in _ERROR_POWERS else users[metric].notna().astype(int)
    return (total(users[metric].fillna(0) ** power * weights) / total(weights)) ** (1 / power)
