"""Measures how well the recommendations for a group serve each of its members.

Of a sparse matrix, `degrees()` is the number of entries in each row, and `entry_rows()` is each entry's row.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from recmodels.data.catalogue import indexed_as, latest_rows
from recmodels.data.indexed import Rows
from recmodels.data.interactions import Interactions
from recmodels.errors import require
from recmodels.evaluation.groupings import Grouping
from recmodels.evaluation.ranking import discounts, ndcg
from recmodels.ops.sparse import SparseRows, offsets_of
from recmodels.ops.tiles import tiles
from recmodels.ops.top_k import ban
from recmodels.ranking.strategies import GroupScores
from recmodels.serving.recommender import Recommender

# These are the group strategies that give each item one score.
Aggregation = Literal["average", "least_misery"]

# These estimate the working memory.
_BYTES_PER_USER_SCORE = 16
_BYTES_PER_GROUP_SCORE = 8
_BYTES_PER_PREDICTION = 64


@dataclass(frozen=True)
class Subgroups:
    """Sets of users whose scores are combined, and the users who receive each combination."""

    members: SparseRows  # (n_subgroups, n_users) Each row holds the users whose scores a subgroup combines.
    served: SparseRows  # (n_users, n_subgroups) Each row holds the subgroups whose scores a user receives.


def subgroups(grouping: Grouping, n_users: int, size: int | None, seed: int = 0) -> Subgroups:
    """Split each group at random into subgroups of exactly `size` members, or with None keep it whole.

    A group's last subgroup is padded with members of its first, who add their scores to it but do not
    receive its result. Groups that are smaller than `size` serve nobody.
    """
    require(size is None or size >= 1, f"A group's size must be at least 1, not {size}.")
    # A grouping lists its memberships: `users[m]` is a member of `groups[m]`.
    groups = grouping.groups.cpu()
    users = grouping.users.cpu()
    if size is None:
        return _subgroups_from(groups, users, torch.ones_like(users, dtype=torch.bool), n_users)

    # The memberships are sorted by group, and are in random order within each.
    order = torch.randperm(len(users), generator=torch.Generator().manual_seed(seed))
    order = order[groups[order].argsort(stable=True)]

    # Each group gets a multiple of `size` slots, and fills them by cycling through its members.
    group_sizes = torch.bincount(groups)
    n_slots = (group_sizes + size - 1) // size * size
    n_slots[group_sizes < size] = 0
    slot_groups = torch.repeat_interleave(n_slots)
    slots = torch.arange(len(slot_groups))
    positions = slots - offsets_of(n_slots)[slot_groups]
    memberships = offsets_of(group_sizes)[slot_groups] + positions % group_sizes[slot_groups]
    is_served = positions < group_sizes[slot_groups]
    return _subgroups_from(slots // size, users[order[memberships]], is_served, n_users)


def _subgroups_from(indices: Tensor, users: Tensor, is_served: Tensor, n_users: int) -> Subgroups:
    """Build the matrices from each membership's subgroup index, its user, and whether that user is served."""
    n_subgroups = int(indices.max()) + 1 if len(indices) else 0
    return Subgroups(
        members=SparseRows.from_pairs(indices, users, None, (n_subgroups, n_users)),
        served=SparseRows.from_pairs(users[is_served], indices[is_served], None, (n_users, n_subgroups)),
    )


@torch.no_grad()
def member_metrics(
    recommender: Recommender,
    test: Interactions | Rows,
    groups: Subgroups,
    strategy: Aggregation = "average",
    k: int = 10,
) -> dict[str, Tensor]:
    """Return each user's `ndcg`, and on ratings their `rmse`, under the mean of their subgroups' scores.

    On ratings, nDCG orders the user's own test items, with the ratings as gains. On clicks that would always
    give 1, so it is nDCG@k among all the items that the user has not seen. Unknown ids are left out.

    Each metric is an (n_users,) tensor, with NaN for the users who cannot be measured.
    """
    scorer = recommender.scorer
    device = scorer.device
    n_users = groups.served.n_rows
    rows = test if isinstance(test, Rows) else _known_rows(recommender, test)
    has_ratings = scorer.model.scores_ratings and rows.ratings is not None
    test_matrix = _to_matrix(rows[rows.users < n_users], (n_users, scorer.n_items))
    groups = Subgroups(groups.members.to(device), groups.served.to(device))
    is_measured = (test_matrix.degrees() > 0) & (groups.served.degrees() > 0)
    users = is_measured.nonzero()[:, 0]

    names = ("ndcg", "rmse") if has_ratings else ("ndcg",)
    results = {name: torch.full((n_users,), torch.nan, dtype=torch.float64, device=device) for name in names}
    if not len(users):
        return results
    if has_ratings:
        ratings = test_matrix[users]
        predicted = _received_ratings(
            recommender, groups, users[ratings.entry_rows()], ratings.columns, strategy
        )
        results["ndcg"][users], results["rmse"][users] = _rating_metrics(recommender, predicted, ratings)
        return results

    max_groups = int(groups.served.degrees().max())
    bytes_per_user = (_BYTES_PER_USER_SCORE + _BYTES_PER_GROUP_SCORE * max_groups) * scorer.n_items
    for tile in tiles(len(users), bytes_per_user, device):
        batch = users[tile]
        scores = _received_scores(recommender, groups, batch, strategy)
        results["ndcg"][batch] = _list_ndcg(scores, test_matrix[batch], recommender.catalogue.seen[batch], k)
    return results


@torch.no_grad()
def list_quality(
    recommender: Recommender,
    test: Interactions,
    groupings: Mapping[str, Grouping],
    *,
    users: Tensor | None = None,
    k: int = 10,
) -> dict[str, float]:
    """Measure each grouping by ranking a member's unseen items by the other members' mean scores.

    Without the member's own scores, a list is good only if the others have the same taste. Someone in several
    groups gets the mean over those groups, and someone who is in no group with others scores 0.

    Args:
        recommender: The trained model. Its scores are those by which it orders its own lists.
        test: The held-out rows. Ratings are relevant from the median training rating up, and all clicks are.
        groupings: The groupings to measure, by name.
        users: (n,) The indices of the users to measure. By default, everyone is.
        k: The length of a list.

    Returns:
        Each grouping's mean nDCG@k, over those of the users who have a relevant test row.

    Example:
        >>> import recmodels
        >>> from recmodels.evaluation.groupings import random_groups
        >>> rows = recmodels.generate(40, 30, 600).to_frame()
        >>> model = recmodels.fit("ease", rows[rows.index % 5 > 0])
        >>> groupings = {"fives": random_groups(40, 8), "alone": random_groups(40, 40)}
        >>> quality = list_quality(model, recmodels.read(rows[::5]), groupings)
        >>> quality["fives"] > quality["alone"] == 0
        True
    """
    scorer = recommender.scorer
    device = scorer.device
    n_users = scorer.model.sizes.users
    rows = _known_rows(recommender, test)
    if scorer.model.scores_ratings and rows.ratings is not None:
        rows = rows[recommender.catalogue.scale.is_relevant(rows.ratings)]
    if users is not None:
        rows = rows[torch.isin(rows.users, users.to(device))]
    test_matrix = _to_matrix(rows, (n_users, scorer.n_items))
    test_users = rows.users.unique()
    require(len(test_users), "No member of a group has a relevant test row.")

    chain = scorer.chain()  # the pipeline that makes the recommender's top-k lists

    def list_scores(batch: Tensor) -> Tensor:
        """Return the (n, n_items) scores that these users' own lists would show."""
        sort_keys = chain.order(scorer.query(batch))
        return chain.shown(sort_keys)

    # Each grouping has an (n_users, n_groups) matrix of memberships, and (n_groups, n_items) sums of scores.
    memberships = [subgroups(grouping, n_users, None).served.to(device) for grouping in groupings.values()]
    group_sums = [torch.zeros(matrix.n_columns, scorer.n_items, device=device) for matrix in memberships]
    # Scoring is the costly part, so one pass over the users fills the sums of every grouping.
    for tile in tiles(n_users, chain.bytes_per_query, device):
        own_scores = list_scores(torch.arange(tile.start, tile.stop, device=device))
        for sums, matrix in zip(group_sums, memberships, strict=True):
            sums += matrix[tile].transposed() @ own_scores

    group_sizes = [torch.bincount(matrix.columns, minlength=matrix.n_columns) for matrix in memberships]
    results = []
    for tile in tiles(len(test_users), 2 * chain.bytes_per_query, device):
        batch = test_users[tile]
        own_scores = list_scores(batch)
        relevant = test_matrix[batch]
        seen = recommender.catalogue.seen[batch]
        by_grouping = []
        for sums, matrix, sizes in zip(group_sums, memberships, group_sizes, strict=True):
            scores, has_others = _scores_of_others(own_scores, matrix[batch], sums, sizes)
            by_grouping.append(_list_ndcg(scores, relevant, seen, k) * has_others)
        results.append(torch.stack(by_grouping))
    means = torch.cat(results, 1).nanmean(1)
    return dict(zip(groupings, means.tolist(), strict=True))


def _scores_of_others(
    own_scores: Tensor, memberships: SparseRows, group_sums: Tensor, group_sizes: Tensor
) -> tuple[Tensor, Tensor]:
    """Add up, over each user's groups, the mean scores of the other members.

    Args:
        own_scores: (n, n_items) The users' own scores.
        memberships: (n, n_groups) The users' groups.
        group_sums: (n_groups, n_items) The sum of the scores of each group's members.
        group_sizes: (n_groups,) The number of members of each group.

    Returns:
        The (n, n_items) scores, and (n,) flags that say whether a user's groups have any other member.
    """
    group_weights = (group_sizes - 1).reciprocal().nan_to_num(posinf=0)
    weights = memberships.with_values(group_weights[memberships.columns])
    own_weights = weights.row_sums()
    scores = (weights @ group_sums).addcmul_(own_scores, own_weights[:, None], value=-1)
    return scores, own_weights > 0


def compare_groupings(
    recommender: Recommender,
    test: Interactions,
    groupings: Mapping[str, Grouping],
    size: int | None,
    strategy: Aggregation = "average",
    *,
    users: Tensor | None = None,
    draws: int = 3,
    seed: int = 0,
) -> dict[str, dict[str, float]]:
    """Measure each grouping by its members' nDCG and RMSE, on random subgroups of one size.

    These are the metrics of Wang and Xiao, "Dynamic group discovery based on density peaks clustering".

    On ratings, nDCG orders only a member's own test items. On clicks it is nDCG@10 among all unseen items.
    Every grouping is measured on the same users: those with test rows whom all the groupings serve.

    Args:
        recommender: The trained model, which predicts for all groupings.
        test: The held-out rows.
        groupings: The groupings to measure, by name.
        size: The number of members of each subgroup. None keeps the groups whole.
        strategy: How members' scores are combined, either "average" or "least_misery".
        users: (n,) The indices of the users to measure. By default, everyone is.
        draws: The number of random splits into subgroups that the metrics are averaged over.
        seed: The seed of the first split.

    Returns:
        For each grouping, the mean `ndcg`, on ratings the mean `rmse`, and the number of `users` measured.

    Example:
        >>> import recmodels
        >>> from recmodels.evaluation.groupings import random_groups
        >>> rows = recmodels.generate(40, 30, 600).to_frame()
        >>> model = recmodels.fit("bias", rows[rows.index % 5 > 0], exposure="none")
        >>> groupings = {"random": random_groups(40, 4)}
        >>> results = compare_groupings(model, recmodels.read(rows[::5]), groupings, size=5)
        >>> list(results["random"])
        ['ndcg', 'rmse', 'users']
    """
    n_users = len(recommender.catalogue.users)
    rows = _known_rows(recommender, test)
    n_draws = draws if size else 1
    per_user = {}
    for name, grouping in groupings.items():
        splits = [subgroups(grouping, n_users, size, seed + draw) for draw in range(n_draws)]
        by_split = [member_metrics(recommender, rows, split, strategy) for split in splits]
        per_user[name] = {
            metric: torch.stack([metrics[metric] for metrics in by_split]).mean(0).cpu()
            for metric in by_split[0]
        }

    is_measured = torch.stack([metrics["ndcg"].isfinite() for metrics in per_user.values()]).all(0)
    if users is not None:
        is_measured &= torch.isin(torch.arange(n_users), users.cpu())
    require(
        is_measured.any(),
        f"No user with test rows is in a group of {size or 'any size'} under every grouping.",
    )
    results = {}
    for name, metrics in per_user.items():
        results[name] = {metric: float(values[is_measured].mean()) for metric, values in metrics.items()}
        results[name]["users"] = int(is_measured.sum())
    return results


def _known_rows(recommender: Recommender, test: Interactions) -> Rows:
    """Return the latest test row of each pair whose user and item the model knows, by the model's indices."""
    scorer = recommender.scorer
    catalogue = recommender.catalogue
    rows = indexed_as(latest_rows(test), catalogue.users, catalogue.items).to(scorer.device)
    return rows[scorer.is_modelled(rows.users, rows.items)]


def _to_matrix(rows: Rows, shape: tuple[int, int]) -> SparseRows:
    return SparseRows.from_pairs(rows.users, rows.items, rows.ratings, shape)


def _received_scores(
    recommender: Recommender, groups: Subgroups, users: Tensor, strategy: Aggregation
) -> Tensor:
    """Return the (n, n_items) mean of the scores of each user's subgroups."""
    scorer = recommender.scorer
    served = groups.served[users]
    # Each subgroup is scored once, however many of these users it serves.
    needed, positions = served.columns.unique(return_inverse=True)
    members = groups.members[needed.long()]
    member_groups = members.entry_rows()
    combined = GroupScores(strategy, len(needed), scorer.n_items, scorer.device)
    bytes_per_member = scorer.chain().bytes_per_query
    for tile in tiles(len(member_groups), bytes_per_member, scorer.device):
        combined.add(member_groups[tile], scorer.model.score_users(members.columns[tile].long()))
    weights = 1 / served.degrees()[served.entry_rows()]
    return SparseRows(served.offsets, positions.int(), weights, len(needed)) @ combined.result()


def _received_ratings(
    recommender: Recommender, groups: Subgroups, users: Tensor, items: Tensor, strategy: Aggregation
) -> Tensor:
    """Return, for each of the (n,) `users` and `items`, the mean of the user's subgroups' scores for it."""
    reduction = "mean" if strategy == "average" else "min"
    max_predictions = int(groups.served.degrees().max()) * int(groups.members.degrees().max())
    results = []
    for tile in tiles(len(users), _BYTES_PER_PREDICTION * max_predictions, users.device):
        served = groups.served[users[tile]]
        members = groups.members[served.columns.long()]
        member_items = items[tile][served.entry_rows()][members.entry_rows()]
        scores = recommender.model.score_pairs(members.columns.long(), member_items.long())
        group_scores = torch.segment_reduce(scores, reduction, offsets=members.offsets, unsafe=True)
        results.append(served.row_sums(group_scores) / served.degrees())
    return torch.cat(results)


def _rating_metrics(
    recommender: Recommender, predicted: Tensor, ratings: SparseRows
) -> tuple[Tensor, Tensor]:
    """Return each user's nDCG and RMSE, from a standardized prediction for each entry of `ratings`."""
    users = ratings.entry_rows()
    predicted_ratings = recommender.on_rating_scale(predicted)
    errors = predicted_ratings.double() - ratings.values
    # A scale with negative ratings is shifted, since a gain cannot be negative.
    gains = (ratings.values.double() - min(recommender.catalogue.scale.low, 0)).clamp(min=0)
    ranks = torch.arange(len(users), device=users.device) - ratings.offsets[users]
    rank_discounts = discounts(ratings.n_columns, users.device)[ranks]

    def dcg(scores: Tensor) -> Tensor:
        """Return each user's DCG when their items are ordered by `scores`."""
        order = scores.argsort(descending=True, stable=True)
        order = order[users[order].argsort(stable=True)]
        return ratings.row_sums(gains[order] * rank_discounts)

    # With one test item every order is the best one, so such a user has no nDCG.
    user_ndcg = (dcg(predicted) / dcg(gains)).masked_fill(ratings.degrees() < 2, torch.nan)
    user_rmse = (ratings.row_sums(errors.square()) / ratings.degrees()).sqrt()
    return user_ndcg, user_rmse


def _list_ndcg(scores: Tensor, relevant: SparseRows, seen: SparseRows, k: int) -> Tensor:
    """Return each user's nDCG@k among their unseen items, or NaN if none is relevant.

    The (n, n_items) `scores` are overwritten.
    """
    relevant = relevant.where(~seen.has(relevant.entry_rows(), relevant.columns))
    # `ban` sets the scores of the seen items to -inf.
    top_items = ban(scores, seen).topk(min(k, scores.shape[1])).indices
    users = torch.arange(len(top_items), device=top_items.device)
    hits = relevant.has(users[:, None], top_items)
    n_relevant = relevant.degrees().long()
    return ndcg(hits, n_relevant).masked_fill(n_relevant == 0, torch.nan)
