"""Whether one model's metric really differs from another's: a paired bootstrap over the test users."""

import numpy as np
import pandas as pd

_RESAMPLES, _CELLS = 2000, 10**7


def paired_interval(
    first: pd.DataFrame, second: pd.DataFrame, metric: str, alpha: float = 0.05
) -> tuple[float, float]:
    """A 1 - `alpha` interval for `first`'s metric less `second`'s. Each is a report's row per user.

    Users are resampled whole, since one user's rows are not independent.
    """
    both = (
        first.astype({"user": str})
        .merge(second.astype({"user": str}), on="user")
        .dropna(subset=f"{metric}_x")
    )
    power = 2 if metric == "rmse" else 1
    weights = both["rows_x"].to_numpy(float) if metric in ("rmse", "mae") else np.ones(len(both))
    sums = np.column_stack(
        [weights * both[f"{metric}_x"] ** power, weights * both[f"{metric}_y"] ** power, weights]
    )
    random, at_once = np.random.default_rng(0), max(1, min(_RESAMPLES, _CELLS // len(both)))
    # Exponential weights are Rubin's Bayesian bootstrap, which never draws an empty sample.
    totals = np.concatenate(
        [random.standard_exponential((at_once, len(both))) @ sums for _ in range(_RESAMPLES // at_once)]
    )
    ours, theirs = (totals[:, :2] / totals[:, 2:]).T ** (1 / power)
    low, high = np.quantile(ours - theirs, [alpha / 2, 1 - alpha / 2])
    return float(low), float(high)
