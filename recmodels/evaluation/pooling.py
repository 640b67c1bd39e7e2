"""Pools the metrics of single users into the metric of many users.

The input is an evaluation's table with a row for each user. It has a column for each metric, and the column
`rows` with the user's number of test rows.
"""

from collections.abc import Callable
from typing import Any

import pandas as pd

# An error metric is (the mean of |error|^p)^(1/p), with this power p.
_ERROR_POWERS = {"rmse": 2, "mae": 1}


def metric_names(users: pd.DataFrame) -> list[str]:
    """Return the columns that hold metrics: the errors, and ranking metrics such as ndcg@10."""
    return [name for name in users.columns if name in _ERROR_POWERS or "@" in name]


def pooled(users: pd.DataFrame, metric: str, total: Callable[[pd.Series], Any] = pd.Series.sum) -> Any:
    """Return an error over all the users' rows, or the mean of a ranking metric over the users who have it.

    `total` adds up a column. It may give several sums, such as one for each group or each resample, and the
    result then has a value for each.
    """
    power = _ERROR_POWERS.get(metric, 1)
    weights = users["rows"] if metric in _ERROR_POWERS else users[metric].notna().astype(int)
    mean = total(users[metric].fillna(0) ** power * weights) / total(weights)
    return mean ** (1 / power)
