"""Turns the rates of a dynamic Poisson factorization into preferences, for a Tucker factorization to fit.

A cell is one entry of the user x item x period tensor, where a period is a span of time. Its rate is the dot
product of the user's and the item's factors in that period.
"""

import torch

from recmodels.data.indexed import Rows
from recmodels.models.dpf.model import DynamicPoisson
from recmodels.models.tucker.factors import TensorCells
from recmodels.ops import random

_MIN_RANDOM_CELLS_PER_USER = 20  # This empirical floor gives sparse data enough cells, at a cost in time.
_MIN_RELATIVE_STD = 1e-3  # This keeps standardization from magnifying values that are all but equal.


def preference_cells(
    poisson: DynamicPoisson, events: Rows, unobserved: float, activity: float
) -> TensorCells:
    """Return standardized preferences at the cells of the events, and at random cells.

    A preference is the item's fraction of the user's rates in the period, times the total of those rates to
    the power of `activity`. Its square root is taken, as in the Hellinger distance, so that favourites do not
    decide alone.

    Events lie where rates are high, so on their own they hide what a user has lost interest in. Therefore
    `unobserved` times as many random cells are added, with their items drawn by popularity.
    """
    n_users, n_periods, _ = poisson.user_factors.shape
    n_items = len(poisson.item_factors)
    min_random = min(unobserved, 1) * _MIN_RANDOM_CELLS_PER_USER * n_users
    n_random = round(max(unobserved * len(events), min_random))

    def draw(below: int) -> torch.Tensor:
        return random.integers(below, n_random, events.users.device)

    users = torch.cat([events.users, draw(n_users)])
    items = torch.cat([events.items, events.items[draw(len(events))]])
    periods = torch.cat([poisson.periods.index_of(events.times, len(events)), draw(n_periods)])

    # Each cell is kept once.
    flat_indices = ((users * n_items + items) * n_periods + periods).unique()
    users = flat_indices // (n_items * n_periods)
    items = flat_indices // n_periods % n_items
    periods = flat_indices % n_periods

    total_rates = torch.einsum("utk,tk->ut", poisson.user_factors, poisson.item_factors.sum(0))
    values = (poisson.rates(users, items, periods) * total_rates.pow(activity - 1)[users, periods]).sqrt()
    std = values.std(correction=0).clamp(min=_MIN_RELATIVE_STD * values.mean())
    values = (values - values.mean()) / std
    return TensorCells(users, items, periods, values, (n_users, n_items, n_periods))
