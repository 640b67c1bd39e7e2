"""Whether one model's metric really differs from another's: a paired bootstrap over the test users."""

import numpy as np
import pandas as pd

from recmodels.evaluation.pooling import pooled

_RESAMPLES, _CELLS = 2000, 10**7


def paired_interval(
    first: pd.DataFrame, second: pd.DataFrame, metric: str, alpha: float = 0.05
) -> tuple[float, float]:
    """A 1 - `alpha` interval for `first`'s metric less `second`'s. Each is a report's row per user.

    Users are resampled whole, since one user's rows are not independent.
    """
    ours, theirs = (users.astype({"user": str}).set_index("user") for users in (first, second))
    ours, theirs = ours.dropna(subset=metric).align(theirs, join="inner", axis=0)
    random = np.random.default_rng(0)
    at_once = max(1, min(_RESAMPLES, _CELLS // len(ours)))
    differences = []
    for _ in range(_RESAMPLES // at_once):
        # Exponential weights are Rubin's Bayesian bootstrap, which never draws an empty sample.
        total = random.standard_exponential((at_once, len(ours))).dot
        differences.append(pooled(ours, metric, total) - pooled(theirs, metric, total))
    low, high = np.quantile(differences, [alpha / 2, 1 - alpha / 2])
    return float(low), float(high)
