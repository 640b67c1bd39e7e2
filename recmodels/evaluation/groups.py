"""How well a group's scores serve each of its members."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from recmodels.data.catalogue import indexed_as, latest_only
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

Aggregation = Literal["average", "least_misery"]  # the strategies that give each item one score


@dataclass(frozen=True)
class Subgroups:
    members: SparseRows  # subgroups x users
    served: SparseRows  # users x the subgroups whose scores they get


def subgroups(grouping: Grouping, n_users: int, size: int | None, seed: int = 0) -> Subgroups:
    """Deal each group at random into subgroups of exactly `size`, or with None keep it whole.

    A group's last subgroup is filled up with members of its first, who add their taste but do not get its
    scores. Groups smaller than `size` serve nobody.
    """
    require(size is None or size >= 1, f"A group's size must be at least 1, not {size}.")
    groups, users = grouping.groups.cpu(), grouping.users.cpu()
    owners, served = groups, slice(None)
    if size is not None:
        shuffled = torch.randperm(len(users), generator=torch.Generator().manual_seed(seed))
        shuffled = shuffled[groups[shuffled].argsort(stable=True)]
        sizes = torch.bincount(groups)
        seats = (sizes + size - 1) // size * size * (sizes >= size)
        group = torch.repeat_interleave(seats)
        seat = torch.arange(len(group)) - offsets_of(seats)[group]
        users = users[shuffled[offsets_of(sizes)[group] + seat % sizes[group]]]
        owners, served = torch.arange(len(users)) // size, seat < sizes[group]  # type: ignore[assignment]
    count = int(owners.max()) + 1 if len(owners) else 0
    return Subgroups(
        SparseRows.from_pairs(owners, users, None, (count, n_users)),
        SparseRows.from_pairs(users[served], owners[served], None, (n_users, count)),
    )


@torch.no_grad()
def member_metrics(
    recommender: Recommender,
    test: Interactions | Rows,
    groups: Subgroups,
    strategy: Aggregation = "average",
    k: int = 10,
) -> dict[str, Tensor]:
    """Each user's `ndcg` and, on ratings, `rmse` under their groups' mean score; NaN where there is none.

    On ratings, nDCG orders the user's own test items, with the ratings as gains. On clicks that would always
    give 1, so it is nDCG@k among all the items that the user has not seen. Unknown ids are left out.
    """
    scorer, catalogue = recommender.scorer, recommender.catalogue
    n_users, device = groups.served.n_rows, scorer.device
    rows = test if isinstance(test, Rows) else _known_rows(recommender, test)
    rated = scorer.model.scores_ratings and rows.ratings is not None
    wanted = _matrix(rows[rows.users < n_users], (n_users, scorer.n_items))
    groups = Subgroups(groups.members.to(device), groups.served.to(device))
    users = ((wanted.degrees() > 0) & (groups.served.degrees() > 0)).nonzero()[:, 0]

    names = ("ndcg", "rmse") if rated else ("ndcg",)
    results = {name: torch.full((n_users,), torch.nan, dtype=torch.float64, device=device) for name in names}
    if not len(users):
        return results
    if rated:
        own = wanted[users]
        predicted = _received_ratings(recommender, groups, users[own.entry_rows()], own.columns, strategy)
        results["ndcg"][users], results["rmse"][users] = _on_ratings(recommender, predicted, own)
        return results
    most_groups = int(groups.served.degrees().max())
    for tile in tiles(len(users), (16 + 8 * most_groups) * scorer.n_items, device):
        part = users[tile]
        scores = _received_scores(recommender, groups, part, strategy)
        results["ndcg"][part] = _of_lists(scores, wanted[part], catalogue.seen[part], k)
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
    """Each grouping's nDCG@k, when a member's unseen items are ranked by the other members' mean order.

    Without the member's own scores, a list is good only if the others share their taste. Someone in several
    groups gets the mean over those, and someone with no companion scores 0. Test ratings from the median
    training rating up are relevant. The mean is over those of `users` who have such a row.
    """
    scorer, catalogue, rows = recommender.scorer, recommender.catalogue, _known_rows(recommender, test)
    n_users, device = scorer.model.sizes.users, scorer.device
    if scorer.model.scores_ratings and rows.ratings is not None:
        rows = rows[catalogue.scale.is_relevant(rows.ratings)]
    if users is not None:
        rows = rows[torch.isin(rows.users, users.to(device))]
    wanted, tested = _matrix(rows, (n_users, scorer.n_items)), rows.users.unique()
    require(len(tested), "No member of a group has a relevant test row.")

    chain = scorer.chain()

    def orders(some: Tensor) -> Tensor:
        return chain.shown(chain.order(scorer.query(some)))

    # Scoring is the costly part, so one pass over the users sums every grouping's groups.
    joined = [subgroups(grouping, n_users, None).served.to(device) for grouping in groupings.values()]
    sums = [torch.zeros(own.n_columns, scorer.n_items, device=device) for own in joined]
    for tile in tiles(n_users, chain.bytes_per_query, device):
        order = orders(torch.arange(tile.start, tile.stop, device=device))
        for total, own in zip(sums, joined, strict=True):
            total += own[tile].transposed() @ order

    others = [torch.bincount(own.columns, minlength=own.n_columns) - 1 for own in joined]
    parts = []
    for tile in tiles(len(tested), 2 * chain.bytes_per_query, device):
        part, qualities = tested[tile], []
        order, relevant, seen = orders(part), wanted[part], catalogue.seen[part]
        for total, own, count in zip(sums, joined, others, strict=True):
            weights = own[part]
            weights = weights.with_values(count.reciprocal().nan_to_num(posinf=0)[weights.columns])
            own_weight = weights.row_sums()
            scores = (weights @ total).addcmul_(order, own_weight[:, None], value=-1)
            qualities.append(_of_lists(scores, relevant, seen, k) * (own_weight > 0))
        parts.append(torch.stack(qualities))
    return dict(zip(groupings, torch.cat(parts, 1).nanmean(1).tolist(), strict=True))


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
    """Each grouping's mean metrics over `draws` deals into subgroups, with `recommender` predicting for all.

    The means are over the same people: those of `users`, by default everyone, whom every grouping serves.
    `users` in the result counts them.
    """
    n_users = len(recommender.catalogue.users)
    per_user, rows = {}, _known_rows(recommender, test)
    for name, grouping in groupings.items():
        deals = [subgroups(grouping, n_users, size, seed + draw) for draw in range(draws if size else 1)]
        runs = [member_metrics(recommender, rows, deal, strategy) for deal in deals]
        per_user[name] = {
            metric: torch.stack([run[metric] for run in runs]).mean(0).cpu() for metric in runs[0]
        }
    common = torch.stack([metrics["ndcg"].isfinite() for metrics in per_user.values()]).all(0)
    if users is not None:
        common &= torch.isin(torch.arange(n_users), users.cpu())
    require(
        common.any(), f"No user with test rows is in a group of {size or 'any size'} under every grouping."
    )
    return {
        name: {metric: float(values[common].mean()) for metric, values in metrics.items()}
        | {"users": int(common.sum())}
        for name, metrics in per_user.items()
    }


def _known_rows(recommender: Recommender, test: Interactions) -> Rows:
    scorer, catalogue = recommender.scorer, recommender.catalogue
    rows = indexed_as(latest_only(test), catalogue.users, catalogue.items).to(scorer.device)
    return rows[scorer.is_modelled(rows.users, rows.items)]


def _matrix(rows: Rows, shape: tuple[int, int]) -> SparseRows:
    return SparseRows.from_pairs(rows.users, rows.items, rows.ratings, shape)


def _received_scores(
    recommender: Recommender, groups: Subgroups, users: Tensor, strategy: Aggregation
) -> Tensor:
    """(users, items): the mean of the scores of each user's subgroups."""
    scorer, served = recommender.scorer, groups.served[users]
    needed, places = served.columns.unique(return_inverse=True)
    members = groups.members[needed.long()]
    owners = members.entry_rows()
    combined = GroupScores(strategy, len(needed), scorer.n_items, scorer.device)
    for tile in tiles(len(owners), scorer.chain().bytes_per_query, scorer.device):
        combined.add(owners[tile], scorer.model.score_users(members.columns[tile].long()))
    shares = 1 / served.degrees()[served.entry_rows()]
    return SparseRows(served.offsets, places.int(), shares, len(needed)) @ combined.result()


def _received_ratings(
    recommender: Recommender, groups: Subgroups, users: Tensor, items: Tensor, strategy: Aggregation
) -> Tensor:
    """As `_received_scores`, at the given pairs only."""
    parts, reduction = [], "mean" if strategy == "average" else "min"
    most_members = int(groups.served.degrees().max()) * int(groups.members.degrees().max())
    for tile in tiles(len(users), 64 * most_members, users.device):
        served = groups.served[users[tile]]
        members = groups.members[served.columns.long()]
        asked = items[tile][served.entry_rows()][members.entry_rows()]
        scores = recommender.model.score_pairs(members.columns.long(), asked.long())
        by_group = torch.segment_reduce(scores, reduction, offsets=members.offsets, unsafe=True)
        parts.append(served.row_sums(by_group) / served.degrees())
    return torch.cat(parts)


def _on_ratings(recommender: Recommender, predicted: Tensor, ratings: SparseRows) -> tuple[Tensor, Tensor]:
    owners = ratings.entry_rows()
    errors = recommender.in_user_units(predicted).double() - ratings.values
    gains = (ratings.values.double() - min(recommender.catalogue.scale.low, 0)).clamp(min=0)
    places = torch.arange(len(owners), device=owners.device) - ratings.offsets[owners]
    weights = discounts(ratings.n_columns, owners.device)[places]

    def dcg(by: Tensor) -> Tensor:
        order = by.argsort(descending=True, stable=True)
        return ratings.row_sums(gains[order[owners[order].argsort(stable=True)]] * weights)

    # With one test item, every order is the best one.
    quality = (dcg(predicted) / dcg(gains)).masked_fill(ratings.degrees() < 2, torch.nan)
    return quality, (ratings.row_sums(errors.square()) / ratings.degrees()).sqrt()


def _of_lists(scores: Tensor, wanted: SparseRows, seen: SparseRows, k: int) -> Tensor:
    """nDCG@k among the unseen items. Overwrites `scores`."""
    wanted = wanted.where(~seen.has(wanted.entry_rows(), wanted.columns))
    best = ban(scores, seen).topk(min(k, scores.shape[1])).indices
    hits = wanted.has(torch.arange(len(best), device=best.device)[:, None], best)
    return ndcg(hits, wanted.degrees().long()).masked_fill(wanted.degrees() == 0, torch.nan)
