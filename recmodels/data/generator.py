"""Generated ratings with planted structure: the built-in demo, and data of any size for benchmarks.

Each user belongs to a taste group, and some drift to a second one. Each item appeals to one group most.
Users choose items by popularity and by their groups' taste, and rate them

    r_ui = clip(round(3.1 + b_u + b_i + p_u . q_i + drift_u(t) + noise), 1, 5)
"""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pandas as pd
import torch

from recmodels.arguments import checked
from recmodels.data.ids import Ids
from recmodels.data.indexed import DAY, Rows
from recmodels.data.interactions import Interactions
from recmodels.errors import require

_RANK = 8
_TAGS = 40
_MOST_TAG_USES = 1_000_000
_BLOCK = 1_000_000  # draws held at once
_START, _SPAN = 18_262 * DAY, 1_096 * DAY  # 2020 to 2022
_GENRES = ("Comedy", "Drama", "Thriller", "Fantasy", "Western", "Musical", "Mystery", "Romance")


@dataclass(frozen=True)
class Planted:
    """The truth behind generated data. Rows follow `data.users` and `data.items`."""

    user_groups: np.ndarray  # users x 2: the first group and the second, equal for most users
    item_groups: np.ndarray
    centres: np.ndarray  # groups x rank
    user_factors: np.ndarray
    item_factors: np.ndarray
    user_bias: np.ndarray
    item_bias: np.ndarray

    @property
    def memberships(self) -> np.ndarray:
        """Users x groups, true where the user belongs."""
        return (self.user_groups[:, :, None] == np.arange(len(self.centres))).any(axis=1)


@checked
def generate(
    users: int = 600,
    items: int = 400,
    ratings: int = 30_000,
    seed: int = 0,
    *,
    groups: int = 6,
    overlap: float = 0.2,
    side_tables: bool = True,
) -> Interactions:
    """About `ratings` generated ratings from 1 to 5, on distinct pairs.

    `overlap` is the share of users in two groups. `side_tables` adds tags, a genome, trust links and titles.
    """
    return generate_with_truth(
        users, items, ratings, seed, groups=groups, overlap=overlap, side_tables=side_tables
    )[0]


def generate_with_truth(
    users: int = 600,
    items: int = 400,
    ratings: int = 30_000,
    seed: int = 0,
    *,
    groups: int = 6,
    overlap: float = 0.2,
    side_tables: bool = True,
) -> tuple[Interactions, Planted]:
    """What `generate` returns, and the structure planted in it."""
    require(min(users, items, groups) >= 1, "Generated data needs at least one user, item and group.")
    require(0 <= overlap <= 1, f"overlap is a share from 0 to 1, not {overlap}.")
    require(seed >= 0, f"The seed of generated data must be 0 or more, not {seed}.")
    require(
        users <= ratings <= users * items,
        f"{users:,} users and {items:,} items can have {users:,} to {users * items:,} ratings, "
        f"not {ratings:,}.",
    )
    random = np.random.default_rng(seed)
    truth = _plant(random, users, items, groups, overlap)
    user, item = _choose(random, truth, ratings)

    rated = np.bincount(item, minlength=items) > 0
    if not rated.all():
        item = (rated.cumsum() - 1)[item]
        by_item = ("item_groups", "item_factors", "item_bias")
        truth = replace(truth, **{name: getattr(truth, name)[rated] for name in by_item})

    rows = Rows(*map(torch.from_numpy, (user, item, *_rate(random, truth, user, item))))
    note = f"Generated data (seed {seed}): {len(rows):,} ratings, {users:,} users, {rated.sum():,} items"
    data = Interactions(_numbered(users), _numbered(int(rated.sum())), rows, (1.0, 5.0), notes=(note,))
    return (_with_side_tables(random, truth, data) if side_tables else data), truth


def _numbered(count: int) -> Ids:
    return Ids(sorted(map(str, range(1, count + 1))))


def _plant(random: np.random.Generator, users: int, items: int, groups: int, overlap: float) -> Planted:
    def normal(std: float, *shape: int) -> np.ndarray:
        return std * random.standard_normal(shape, dtype=np.float32)

    centres = normal(1, groups, _RANK)
    centres[:_RANK] = np.linalg.qr(centres[:_RANK].T)[0].T  # as distinct as the rank allows
    centres /= np.linalg.norm(centres, axis=1, keepdims=True)
    if groups > 1:
        centres -= centres.mean(axis=0)
    first = random.permutation(users) % groups
    step = random.integers(1, max(groups, 2), users) * (random.random(users) < overlap)
    user_groups = np.stack([first, (first + step) % groups], axis=1)
    item_groups = random.permutation(items) % groups
    return Planted(
        user_groups,
        item_groups,
        centres,
        user_factors=centres[user_groups].mean(axis=1) + normal(0.2, users, _RANK),
        item_factors=centres[item_groups] + normal(0.5, items, _RANK),
        user_bias=normal(0.35, users),
        item_bias=normal(0.4, items),
    )


def _choose(random: np.random.Generator, truth: Planted, total: int) -> tuple[np.ndarray, np.ndarray]:
    """Distinct (user, item) pairs, sorted: draws with replacement, enough to make up for the repeats."""
    users, items = len(truth.user_bias), len(truth.item_bias)
    appeal = np.exp(1.6 * truth.centres @ truth.item_factors.T + truth.item_bias)
    appeal = appeal * random.lognormal(0, 1.0, items)
    appeal /= appeal.sum(axis=1, keepdims=True)
    profiles, profile = np.unique(np.sort(truth.user_groups, axis=1), axis=0, return_inverse=True)
    profile = profile.ravel()
    chances = 0.98 * appeal[profiles].mean(axis=1) + 0.02 / items  # the floor keeps every item in reach

    wanted = _activity(random, users, total, most=min(items, max(0.6 * items, 1.2 * total / users)))
    grid = np.geomspace(1, 200 * items, 64)
    draws = np.empty(users, dtype=np.int64)
    for index, chance in enumerate(chances):
        distinct = (1 - (1 - chance) ** grid[:, None]).sum(axis=1)
        members = profile == index
        exact = np.exp(np.interp(np.log(wanted[members]), np.log(distinct), np.log(grid)))
        draws[members] = np.maximum(exact + random.random(len(exact)), 1)

    cumulative = chances.cumsum()  # profile p owns the stretch from p to p + 1
    cuts = np.searchsorted(draws.cumsum(), np.arange(_BLOCK, draws.sum(), _BLOCK))
    blocks = []
    for start, stop in pairwise(np.unique([0, *cuts, users])):
        user = np.repeat(np.arange(start, stop), draws[start:stop])
        points = np.sort(user + random.random(len(user))) - user  # ascending within each user
        item = np.searchsorted(cumulative, profile[user] + points) - profile[user] * items
        keys = user * items + item.clip(0, items - 1)
        blocks.append(keys[np.diff(keys, prepend=-1) > 0])
    keys = np.concatenate(blocks)
    blocks.clear()
    return np.divmod(keys, items)


def _activity(random: np.random.Generator, users: int, total: int, most: float) -> np.ndarray:
    """Long-tailed counts from 1 to `most` that add up to `total`."""
    counts = random.lognormal(0, 0.8, users)
    for _ in range(30):
        counts = (counts * total / counts.sum()).clip(1, most)
    return counts


def _rate(
    random: np.random.Generator, truth: Planted, users: np.ndarray, items: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The rating and the time of each pair."""
    joined = random.uniform(0, 0.4, len(truth.user_bias))
    drift = random.normal(0, 0.4, len(truth.user_bias))
    ratings, times = np.empty(len(users), dtype=np.float32), np.empty(len(users), dtype=np.int64)
    for start in range(0, len(users), _BLOCK):
        block = slice(start, start + _BLOCK)
        user, item = users[block], items[block]
        # Users in two groups rate the first group's items early and the second's late.
        early, late = truth.item_groups[item] == truth.user_groups[user].T
        phase = random.random(len(user)) ** np.exp(early.astype(float) - late)
        taste = np.einsum("ij,ij->i", truth.user_factors.take(user, 0), truth.item_factors.take(item, 0))
        score = 3.1 + truth.user_bias[user] + truth.item_bias[item] + taste + drift[user] * (phase - 0.5)
        ratings[block] = np.rint(score + random.normal(0, 0.45, len(user))).clip(1, 5)
        times[block] = _START + (_SPAN * (joined[user] + (1 - joined[user]) * phase)).astype(np.int64)
    return ratings, times


def _with_side_tables(random: np.random.Generator, truth: Planted, data: Interactions) -> Interactions:
    items, groups = len(data.items), len(truth.centres)
    genres = np.array([_GENRES[g] if g < len(_GENRES) else f"Genre {g + 1}" for g in range(groups)], object)
    tag_groups = np.arange(_TAGS) % groups
    tag_names = Ids(f"{genres[group].lower()} {tag // groups + 1}" for tag, group in enumerate(tag_groups))
    tag_factors = truth.centres[tag_groups] + random.normal(0, 0.3, (_TAGS, _RANK))
    fit = 2 * truth.item_factors @ tag_factors.T  # items x tags

    def named(indices: np.ndarray, ids: Ids) -> pd.Categorical:
        return pd.Categorical.from_codes(indices, ids.texts)

    # A user tags a rated item with a tag that suits them both.
    tagged = random.choice(len(data.rows), min(len(data.rows) // 4 + 1, _MOST_TAG_USES), replace=False)
    user, item = data.rows.users.numpy()[tagged], data.rows.items.numpy()[tagged]
    suits = fit[item] + truth.user_factors[user] @ tag_factors.T
    tag = (suits + random.gumbel(size=suits.shape)).argmax(axis=1)
    tags = {"user": named(user, data.users), "item": named(item, data.items), "tag": named(tag, tag_names)}

    item, tag = np.divmod(np.arange(items * _TAGS), _TAGS)
    relevance = (1 / (1 + np.exp(1.5 - fit.ravel()))).astype(np.float32)
    genome = {"item": named(item, data.items), "tag": named(tag, tag_names), "relevance": relevance}

    user, trusted = _like_minded(random, truth.user_factors)
    weight = np.ones(len(user), dtype=np.float32)
    trust = {"user": named(user, data.users), "trusted": named(trusted, data.users), "weight": weight}

    title = genres[truth.item_groups] + " no. " + data.items.texts.to_numpy()
    titles = {"item": named(np.arange(items), data.items), "title": title}
    return replace(
        data,
        tags=pd.DataFrame(tags),
        genome=pd.DataFrame(genome),
        trust=pd.DataFrame(trust),
        titles=pd.DataFrame(titles),
    )


def _like_minded(random: np.random.Generator, tastes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Up to five distinct links from each user, each to the closest of a few strangers."""
    users = np.arange(len(tastes))
    keys = []
    for _ in range(5):
        strangers = random.integers(len(users), size=(len(users), 16))
        distances = np.linalg.norm(tastes[strangers] - tastes[:, None], axis=2)
        keys.append(users * len(users) + strangers[users, distances.argmin(axis=1)])
    user, trusted = np.divmod(np.unique(keys), len(users))
    return user[user != trusted], trusted[user != trusted]
