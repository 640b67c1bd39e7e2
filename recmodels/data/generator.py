"""Generates ratings with planted structure, for the built-in demo and for benchmarks of any size.

Each user belongs to a taste group, and some move to a second one. Each item appeals to one group most.
Users choose items by popularity and by their groups' taste, and rate them

    r_ui = clip(round(3.1 + b_u + b_i + p_u . q_i + drift_u(t) + noise), 1, 5)

The constants here come from no paper. They set how strong each planted effect is.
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
_MEAN_RATING = 3.1
_TASTE_STRENGTH = 1.6  # It scales the effect of a group's taste on the log-probability of choosing an item.
_UNIFORM_FRACTION = 0.02  # This fraction of choices is uniform, which keeps every item within reach.
_START = 18_262 * DAY  # This is the first day of 2020.
_DURATION = 1_096 * DAY  # This is three years.
_N_TAGS = 40
_MAX_TAG_USES = 1_000_000
_TRUST_LINKS_PER_USER = 5
_CANDIDATES_PER_LINK = 16
_BATCH_SIZE = 1_000_000  # This many random draws are held at once.
_GENRES = ("Comedy", "Drama", "Thriller", "Fantasy", "Western", "Musical", "Mystery", "Romance")


@dataclass(frozen=True)
class Planted:
    """The truth behind generated data. Its rows are in the order of `data.users` and `data.items`."""

    user_groups: np.ndarray  # (users, 2): the first and the second group, which are equal for most users
    item_groups: np.ndarray  # (items,)
    centres: np.ndarray  # (groups, rank)
    user_factors: np.ndarray  # (users, rank)
    item_factors: np.ndarray  # (items, rank)
    user_bias: np.ndarray  # (users,)
    item_bias: np.ndarray  # (items,)

    @property
    def memberships(self) -> np.ndarray:
        """A (users, groups) mask of the groups that each user belongs to."""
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
    """Generate dated ratings from 1 to 5, with taste groups and long-tailed activity and popularity.

    Args:
        users: The number of users. Each has at least one rating.
        items: The number of items. Any that nobody rates are left out.
        ratings: The approximate number of ratings, from `users` to `users * items`. No pair is rated twice.
        seed: The random seed, 0 or more. The same arguments give the same data.
        groups: The number of taste groups.
        overlap: The fraction of users who belong to two groups, and move from one to the other.
        side_tables: Whether to generate tags, tag relevance scores, trust links and titles as well.

    Returns:
        The data, in the form that `recmodels.read` returns.

    Example:
        >>> import recmodels
        >>> data = recmodels.generate(users=50, items=20, ratings=400)
        >>> len(data.users), data.to_frame().columns.tolist()
        (50, ['user', 'item', 'rating', 'time'])
    """
    data, _ = generate_with_truth(
        users, items, ratings, seed, groups=groups, overlap=overlap, side_tables=side_tables
    )
    return data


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
    """Generate the same data as `generate`, and return the structure that is planted in it too.

    Args:
        users: The number of users.
        items: The number of items. Any that nobody rates are left out, of the structure too.
        ratings: The approximate number of ratings.
        seed: The random seed.
        groups: The number of taste groups.
        overlap: The fraction of users who belong to two groups.
        side_tables: Whether to generate tags, tag relevance scores, trust links and titles as well.

    Returns:
        The data, and its planted groups, factors and biases.

    Example:
        >>> data, truth = generate_with_truth(users=50, items=20, ratings=400, groups=3)
        >>> truth.memberships.shape
        (50, 3)
    """
    require(min(users, items, groups) >= 1, "Generated data needs at least one user, item and group.")
    require(0 <= overlap <= 1, f"overlap is a fraction from 0 to 1, not {overlap}.")
    require(seed >= 0, f"The seed of generated data must be 0 or more, not {seed}.")
    require(
        users <= ratings <= users * items,
        f"{users:,} users and {items:,} items can have {users:,} to {users * items:,} ratings, "
        f"not {ratings:,}.",
    )
    random = np.random.default_rng(seed)
    truth = _plant(random, users, items, groups, overlap)
    row_users, row_items = _draw_pairs(random, truth, ratings)

    is_rated = np.bincount(row_items, minlength=items) > 0
    n_items = int(is_rated.sum())
    if n_items < items:
        row_items = (is_rated.cumsum() - 1)[row_items]
        truth = replace(
            truth,
            item_groups=truth.item_groups[is_rated],
            item_factors=truth.item_factors[is_rated],
            item_bias=truth.item_bias[is_rated],
        )

    row_ratings, row_times = _draw_ratings_and_times(random, truth, row_users, row_items)
    rows = Rows(*map(torch.from_numpy, (row_users, row_items, row_ratings, row_times)))
    note = f"Generated data (seed {seed}): {len(rows):,} ratings, {users:,} users, {n_items:,} items"
    data = Interactions(_numbered_ids(users), _numbered_ids(n_items), rows, (1.0, 5.0), notes=(note,))
    if side_tables:
        data = _with_side_tables(random, truth, data)
    return data, truth


def _numbered_ids(count: int) -> Ids:
    """Return the ids 1 to `count`, sorted as text as the reader would sort them."""
    return Ids(sorted(map(str, range(1, count + 1))))


def _plant(random: np.random.Generator, n_users: int, n_items: int, n_groups: int, overlap: float) -> Planted:
    def normal(std: float, *shape: int) -> np.ndarray:
        return std * random.standard_normal(shape, dtype=np.float32)

    centres = normal(1, n_groups, _RANK)
    centres[:_RANK] = np.linalg.qr(centres[:_RANK].T)[0].T  # As many as the rank allows are orthogonal.
    centres /= np.linalg.norm(centres, axis=1, keepdims=True)
    if n_groups > 1:
        centres -= centres.mean(axis=0)
    first_groups = random.permutation(n_users) % n_groups
    offsets = random.integers(1, max(n_groups, 2), n_users)
    has_two_groups = random.random(n_users) < overlap
    second_groups = (first_groups + offsets * has_two_groups) % n_groups
    user_groups = np.stack([first_groups, second_groups], axis=1)
    item_groups = random.permutation(n_items) % n_groups
    return Planted(
        user_groups,
        item_groups,
        centres,
        user_factors=centres[user_groups].mean(axis=1) + normal(0.2, n_users, _RANK),
        item_factors=centres[item_groups] + normal(0.5, n_items, _RANK),
        user_bias=normal(0.35, n_users),
        item_bias=normal(0.4, n_items),
    )


def _draw_pairs(random: np.random.Generator, truth: Planted, n_pairs: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the users and the items of about `n_pairs` distinct pairs, in sorted order.

    Items are drawn with replacement, and often enough to make up for the repeats that are then dropped.
    """
    n_users = len(truth.user_bias)
    n_items = len(truth.item_bias)
    # `appeal` is (groups, items), and becomes the probability that a group chooses an item.
    appeal = np.exp(_TASTE_STRENGTH * truth.centres @ truth.item_factors.T + truth.item_bias)
    appeal = appeal * random.lognormal(0, 1.0, n_items)  # This gives popularity its long tail.
    appeal /= appeal.sum(axis=1, keepdims=True)
    # A profile is a pair of groups. Its users all have the same probabilities of choosing items.
    profiles, user_profiles = np.unique(np.sort(truth.user_groups, axis=1), axis=0, return_inverse=True)
    user_profiles = user_profiles.ravel()
    probabilities = (1 - _UNIFORM_FRACTION) * appeal[profiles].mean(axis=1) + _UNIFORM_FRACTION / n_items

    # Nobody rates over 60 % of the items, unless the data is so dense that they must.
    max_activity = min(n_items, max(0.6 * n_items, 1.2 * n_pairs / n_users))
    activity = _draw_activity(random, n_users, n_pairs, max_activity)
    n_draws = _draws_needed(random, activity, probabilities, user_profiles)

    # This is inverse-CDF sampling for all profiles at once: profile p owns the stretch from p to p + 1.
    cumulative = probabilities.cumsum()
    batch_ends = np.searchsorted(n_draws.cumsum(), np.arange(_BATCH_SIZE, n_draws.sum(), _BATCH_SIZE))
    batches = []
    for start, stop in pairwise(np.unique([0, *batch_ends, n_users])):
        users = np.repeat(np.arange(start, stop), n_draws[start:stop])
        uniforms = np.sort(users + random.random(len(users))) - users  # They ascend within each user.
        items = np.searchsorted(cumulative, user_profiles[users] + uniforms) - user_profiles[users] * n_items
        keys = users * n_items + items.clip(0, n_items - 1)
        batches.append(keys[np.diff(keys, prepend=-1) > 0])  # The keys are sorted, so repeats are adjacent.
    keys = np.concatenate(batches)
    batches.clear()
    return np.divmod(keys, n_items)


def _draw_activity(random: np.random.Generator, n_users: int, total: int, max_count: float) -> np.ndarray:
    """Return a long-tailed count for each user, from 1 to `max_count`, such that they add up to `total`."""
    counts = random.lognormal(0, 0.8, n_users)
    for _ in range(30):  # Clipping changes the sum, so the two steps are repeated until both nearly hold.
        counts = (counts * total / counts.sum()).clip(1, max_count)
    return counts


def _draws_needed(
    random: np.random.Generator, activity: np.ndarray, probabilities: np.ndarray, user_profiles: np.ndarray
) -> np.ndarray:
    """Return how often each user must draw with replacement to expect `activity` distinct items.

    n draws give sum_i (1 - (1 - p_i)^n) distinct items on average. That is inverted on a logarithmic grid.
    """
    n_items = probabilities.shape[1]
    grid = np.geomspace(1, 200 * n_items, 64)
    n_draws = np.empty(len(activity), dtype=np.int64)
    for profile, item_probabilities in enumerate(probabilities):
        expected_distinct = (1 - (1 - item_probabilities) ** grid[:, None]).sum(axis=1)
        is_member = user_profiles == profile
        exact = np.exp(np.interp(np.log(activity[is_member]), np.log(expected_distinct), np.log(grid)))
        n_draws[is_member] = np.maximum(exact + random.random(len(exact)), 1)  # This rounds at random.
    return n_draws


def _draw_ratings_and_times(
    random: np.random.Generator, truth: Planted, row_users: np.ndarray, row_items: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    n_users = len(truth.user_bias)
    joined_at = random.uniform(0, 0.4, n_users)  # This is a fraction of the data's duration.
    drift = random.normal(0, 0.4, n_users)  # A user's ratings shift by this much from joining to the end.
    ratings = np.empty(len(row_users), dtype=np.float32)
    times = np.empty(len(row_users), dtype=np.int64)
    for start in range(0, len(row_users), _BATCH_SIZE):
        batch = slice(start, start + _BATCH_SIZE)
        users = row_users[batch]
        items = row_items[batch]
        # `progress` runs from 0 when a user joins to 1 at the end. Users in two groups rate the first
        # group's items early and the second group's late.
        in_first_group, in_second_group = truth.item_groups[items] == truth.user_groups[users].T
        progress = random.random(len(users)) ** np.exp(in_first_group.astype(float) - in_second_group)
        taste = np.einsum("ij,ij->i", truth.user_factors.take(users, 0), truth.item_factors.take(items, 0))
        scores = _MEAN_RATING + truth.user_bias[users] + truth.item_bias[items] + taste
        scores = scores + drift[users] * (progress - 0.5)
        ratings[batch] = np.rint(scores + random.normal(0, 0.45, len(users))).clip(1, 5)
        elapsed = joined_at[users] + (1 - joined_at[users]) * progress
        times[batch] = _START + (_DURATION * elapsed).astype(np.int64)
    return ratings, times


def _with_side_tables(random: np.random.Generator, truth: Planted, data: Interactions) -> Interactions:
    n_items = len(data.items)
    n_groups = len(truth.centres)
    genres = np.array([_genre(group) for group in range(n_groups)], object)
    tag_groups = np.arange(_N_TAGS) % n_groups
    tag_names = Ids(f"{genres[group].lower()} {tag // n_groups + 1}" for tag, group in enumerate(tag_groups))
    tag_factors = truth.centres[tag_groups] + random.normal(0, 0.3, (_N_TAGS, _RANK))
    item_tag_logits = 2 * truth.item_factors @ tag_factors.T  # (items, tags)

    # A quarter of the ratings get a tag, which is drawn from a softmax of how well it suits user and item.
    n_tag_uses = min(len(data.rows) // 4 + 1, _MAX_TAG_USES)
    tagged_rows = random.choice(len(data.rows), n_tag_uses, replace=False)
    users = data.rows.users.numpy()[tagged_rows]
    items = data.rows.items.numpy()[tagged_rows]
    logits = item_tag_logits[items] + truth.user_factors[users] @ tag_factors.T
    tags = (logits + random.gumbel(size=logits.shape)).argmax(axis=1)
    tag_uses = {
        "user": _id_column(users, data.users),
        "item": _id_column(items, data.items),
        "tag": _id_column(tags, tag_names),
    }

    items, tags = np.divmod(np.arange(n_items * _N_TAGS), _N_TAGS)
    genome = {  # This scores each tag's relevance to each item, as MovieLens's tag genome does.
        "item": _id_column(items, data.items),
        "tag": _id_column(tags, tag_names),
        "relevance": (1 / (1 + np.exp(1.5 - item_tag_logits.ravel()))).astype(np.float32),
    }

    users, trusted = _draw_trust_links(random, truth.user_factors)
    trust = {
        "user": _id_column(users, data.users),
        "trusted": _id_column(trusted, data.users),
        "weight": np.ones(len(users), dtype=np.float32),
    }

    titles = {
        "item": _id_column(np.arange(n_items), data.items),
        "title": genres[truth.item_groups] + " no. " + data.items.strings.to_numpy(),
    }
    return replace(
        data,
        tags=pd.DataFrame(tag_uses),
        genome=pd.DataFrame(genome),
        trust=pd.DataFrame(trust),
        titles=pd.DataFrame(titles),
    )


def _genre(group: int) -> str:
    return _GENRES[group] if group < len(_GENRES) else f"Genre {group + 1}"


def _id_column(indices: np.ndarray, ids: Ids) -> pd.Categorical:
    return pd.Categorical.from_codes(indices, ids.strings)


def _draw_trust_links(random: np.random.Generator, factors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return distinct (user, trusted) links. Each goes to the most similar of a few random users."""
    n_users = len(factors)
    users = np.arange(n_users)
    keys = []
    for _ in range(_TRUST_LINKS_PER_USER):
        candidates = random.integers(n_users, size=(n_users, _CANDIDATES_PER_LINK))
        distances = np.linalg.norm(factors[candidates] - factors[:, None], axis=2)
        keys.append(users * n_users + candidates[users, distances.argmin(axis=1)])
    trusting, trusted = np.divmod(np.unique(keys), n_users)
    is_other_user = trusting != trusted
    return trusting[is_other_user], trusted[is_other_user]
