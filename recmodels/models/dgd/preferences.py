"""From Poisson rates to the cells that Tucker completes."""

import torch

from recmodels.data.indexed import Rows
from recmodels.models.dpf.model import DynamicPoisson
from recmodels.models.tucker.factors import Cells
from recmodels.ops import random

_LEAST_CELLS_PER_USER = 20


def preference_cells(poisson: DynamicPoisson, events: Rows, unobserved: float, activity: float) -> Cells:
    """Standardized preferences at the events' cells, and at `unobserved` times as many random ones.

    Events lie where rates are high, so on their own they hide what a user has lost interest in.
    A preference is the item's share of the user's rates in the period, times their total to the power of
    `activity`. Its root is taken, as in the Hellinger distance, so that favourites do not decide alone.
    """
    n_users, n_periods, _ = poisson.user_factors.shape
    n_items, device = len(poisson.item_factors), events.users.device
    count = round(max(unobserved * len(events), min(unobserved, 1) * _LEAST_CELLS_PER_USER * n_users))

    def draw(high: int) -> torch.Tensor:
        return random.integers(high, count, device)

    users = torch.cat([events.users, draw(n_users)])
    items = torch.cat([events.items, events.items[draw(len(events))]])
    periods = torch.cat([poisson.periods.of(events.times, len(events)), draw(n_periods)])
    keys = ((users * n_items + items) * n_periods + periods).unique()
    users, items, periods = keys // (n_items * n_periods), keys // n_periods % n_items, keys % n_periods

    totals = torch.einsum("utk,tk->ut", poisson.user_factors, poisson.item_factors.sum(0))
    values = (poisson.rates(users, items, periods) * totals.pow(activity - 1)[users, periods]).sqrt()
    values = (values - values.mean()) / values.std(correction=0).clamp(min=1e-3 * values.mean())
    return Cells(users, items, periods, values, (n_users, n_items, n_periods))
