"""Generated ratings whose groups each have item factors of their own."""

import numpy as np
import pandas as pd
from sklearn.metrics import adjusted_rand_score

from recmodels.serving.recommender import Recommender

GROUPS, RANK, NOISE = 3, 3, 0.4


def planted(users: int = 600, items: int = 200, each: int = 50) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Training and test rows. User u is in group u % GROUPS; no group differs in its mean or its choices."""
    random = np.random.default_rng(0)
    user = np.repeat(np.arange(users), each)
    item = random.random((users, items)).argsort(1)[:, :each].ravel()
    item_factors = random.normal(size=(GROUPS, items, RANK)) / RANK**0.5
    taste = (item_factors[user % GROUPS, item] * random.normal(size=(users, RANK))[user]).sum(1)
    rows = pd.DataFrame({"user": user, "item": item, "rating": random.normal(taste, NOISE)})
    held_out = random.random(len(rows)) < 0.2
    return rows[~held_out], rows[held_out]


def camps(
    count: int = GROUPS,
    generosity: float = 1.0,
    taste: float = 0.6,
    each: int = 30,
    seed: int = 0,
) -> pd.DataFrame:
    """Stars. Camp u % `count` likes its own items more than the rest, and users differ more in generosity."""
    random, users, items = np.random.default_rng(seed), 240, 90
    user = np.repeat(np.arange(users), each)
    item = random.random((users, items)).argsort(1)[:, :each].ravel()
    level = 3 + random.normal(0, generosity, users)[user] + random.normal(0, 0.3, items)[item]
    rating = random.normal(level + taste * np.where(user % count == item % count, 1, -1), NOISE)
    return pd.DataFrame({"user": user, "item": item, "rating": rating.round().clip(1, 5)})


def rmse(model: Recommender, test: pd.DataFrame) -> float:
    return float(np.sqrt(np.mean((model.predict(test).score.to_numpy() - test.rating.to_numpy()) ** 2)))


def recovery(model: Recommender, count: int = GROUPS) -> float:
    """The adjusted Rand index: 1 for the planted groups, and about 0 for random ones."""
    found = model.groups()
    return adjusted_rand_score(found.user % count, found.group)
