"""Tests whether two models' metrics really differ, by a paired bootstrap over the test users."""

import numpy as np
import pandas as pd

from recmodels.evaluation.pooling import pooled

_N_RESAMPLES = 2000  # More resamples give steadier bounds, and take longer.
_MAX_WEIGHTS = 10**7  # Drawing at most this many weights at once keeps them within 80 MB.


def paired_interval(
    first: pd.DataFrame, second: pd.DataFrame, metric: str, alpha: float = 0.05
) -> tuple[float, float]:
    """Return the bounds of a 1 - `alpha` interval for `first`'s metric minus `second`'s.

    Each table has a row for each test user, with the columns `user`, `rows` (their number of test
    interactions) and the one that `metric` names. Only the users who are in both are compared. Users are
    resampled whole, since one user's interactions are not independent.
    """
    first = _indexed_by_user(first).dropna(subset=metric)
    second = _indexed_by_user(second)
    first, second = first.align(second, join="inner", axis=0)

    n_users = len(first)
    batch_size = max(1, min(_N_RESAMPLES, _MAX_WEIGHTS // n_users))
    generator = np.random.default_rng(0)
    differences = []
    for _ in range(_N_RESAMPLES // batch_size):
        # Exponential weights are Rubin's Bayesian bootstrap, which never draws an empty sample.
        weights = generator.standard_exponential((batch_size, n_users))
        # `pooled` combines the users' values into the overall metric, once for each row of weights.
        differences.append(pooled(first, metric, weights.dot) - pooled(second, metric, weights.dot))
    low, high = np.quantile(differences, [alpha / 2, 1 - alpha / 2])
    return float(low), float(high)


def _indexed_by_user(users: pd.DataFrame) -> pd.DataFrame:
    return users.astype({"user": str}).set_index("user")
