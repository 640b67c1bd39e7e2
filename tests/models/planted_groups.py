"""Generated data whose groups are known."""

import numpy as np
import pandas as pd

YEAR = 365 * 86_400


def table(users, items, phase, **columns):
    time = pd.to_datetime(1_600_000_000 + (phase * YEAR).astype(int), unit="s")
    return pd.DataFrame({"user": users, "item": items, **columns, "time": time})


def opposite_drifts(n_users=120, n_items=60, per_user=60, strength=0.9, seed=0):
    """Clicks on two topics. Even users move from one to the other and odd users back, in equal totals."""
    random = np.random.default_rng(seed)
    users = np.repeat(np.arange(n_users), per_user)
    phase = random.random(len(users))
    topic = random.random(len(users)) < 0.5 + strength * (phase - 0.5) * (1 - 2 * (users % 2))
    return table(users, 2 * random.integers(n_items // 2, size=len(users)) + topic, phase)


def rising_and_falling(n_users=120, n_items=60, per_user=60, seed=0):
    """One topic, which even users click more and more, and odd users less and less."""
    random = np.random.default_rng(seed)
    users = np.repeat(np.arange(n_users), per_user)
    phase = np.sqrt(random.random(len(users)))
    return table(users, random.integers(n_items, size=len(users)), np.where(users % 2, 1 - phase, phase))


def drifting_ratings(n_users=120, n_items=80, count=4000, seed=0):
    """Random pairs. Even users warm to even items and cool to the others, and odd users do the opposite."""
    random = np.random.default_rng(seed)
    users, items = np.divmod(random.choice(n_users * n_items, count, replace=False), n_items)
    phase = random.random(count)
    drift = (1 - 2 * ((users + items) % 2)) * (2 * phase - 1)
    return table(users, items, phase, rating=3 + 1.5 * drift + random.normal(0, 0.4, count))


def shared_users(n_groups=3, per_group=50, n_shared=12, per_user=60, seed=0):
    """Clicks, and users x groups: each group has its own items, and the last users are in two groups."""
    random = np.random.default_rng(seed)
    first = np.arange(n_groups * per_group + n_shared) % n_groups
    second = np.where(np.arange(len(first)) < n_groups * per_group, first, (first + 1) % n_groups)
    users = np.repeat(np.arange(len(first)), per_user)
    topic = np.where(np.arange(len(users)) % 2, first[users], second[users])
    topic = np.where(random.random(len(users)) < 0.05, random.integers(n_groups, size=len(users)), topic)
    items = 40 * topic + random.integers(40, size=len(users))
    truth = (first[:, None] == np.arange(n_groups)) | (second[:, None] == np.arange(n_groups))
    return table(users, items, random.random(len(users))), truth
