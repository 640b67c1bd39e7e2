"""How well a group's scores serve each of its members."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from recmodels.data.indexed import Rows
from recmodels.data.interactions import Interactions
from recmodels.data.preparation import indexed_as, latest_only
from recmodels.errors import require
from recmodels.evaluation.groupings import Grouping
from recmodels.evaluation.ranking import discounts, ndcg
from recmodels.ops.sparse import SparseRows, offsets_of
from recmodels.ops.tiles import tiles
from recmodels.serving.recommender import Recommender
from recmodels.serving.strategies import GroupScores, Strategy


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
    test: Interactions,
    groups: Subgroups,
    strategy: Strategy = "average",
    k: int = 10,
) -> dict[str, Tensor]:
    """Each user's `ndcg` and, on ratings, `rmse` under their groups' mean score; NaN where there is none.

    On ratings, nDCG orders the user's own test items, with the ratings as gains. On clicks that would always
    give 1, so it is nDCG@k among all the items that the user has not seen. Unknown ids are left out.
    """
    scorer, catalogue = recommender.scorer, recommender.catalogue
    n_users, device = groups.served.n_rows, scorer.device
    rows = indexed_as(latest_only(test), catalogue.users, catalogue.items).to(device)
    rows = rows[scorer.is_modelled(rows.users, rows.items) & (rows.users < n_users)]
    rated = scorer.model.scores_ratings and rows.ratings is not None
    wanted = _matrix(rows, (n_users, scorer.n_items))
    groups = Subgroups(groups.members.to(device), groups.served.to(device))
    users = ((wanted.degrees() > 0) & (groups.served.degrees() > 0)).nonzero()[:, 0]

    names = ("ndcg", "rmse") if rated else ("ndcg",)
    results = {name: torch.full((n_users,), torch.nan, dtype=torch.float64, device=device) for name in names}
    most_groups = int(groups.served.degrees().max())
    for tile in tiles(len(users), (16 + 8 * most_groups) * scorer.n_items, device) if len(users) else ():
        part = users[tile]
        scores = _received_scores(recommender, groups, part, strategy)
        if rated:
            results["ndcg"][part], results["rmse"][part] = _on_ratings(recommender, scores, wanted[part])
        else:
            results["ndcg"][part] = _on_clicks(scores, wanted[part], catalogue.seen[part], k)
    return results


def compare_groupings(
    recommender: Recommender,
    test: Interactions,
    groupings: Mapping[str, Grouping],
    size: int | None,
    strategy: Strategy = "average",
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
    per_user = {}
    for name, grouping in groupings.items():
        deals = [subgroups(grouping, n_users, size, seed + draw) for draw in range(draws if size else 1)]
        runs = [member_metrics(recommender, test, deal, strategy) for deal in deals]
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


def _matrix(rows: Rows, shape: tuple[int, int]) -> SparseRows:
    return SparseRows.from_pairs(rows.users, rows.items, rows.ratings, shape)


def _received_scores(
    recommender: Recommender, groups: Subgroups, users: Tensor, strategy: Strategy
) -> Tensor:
    """(users, items): the mean of the scores of each user's subgroups."""
    scorer, served = recommender.scorer, groups.served[users]
    needed, places = served.columns.unique(return_inverse=True)
    members = groups.members[needed.long()]
    owners = members.entry_rows()
    combined = GroupScores(strategy, len(needed), scorer.n_items, scorer.device)
    for tile in tiles(len(owners), scorer.bytes_per_user, scorer.device):
        combined.add(owners[tile], scorer.model.score_users(members.columns[tile].long()))
    shares = 1 / served.degrees()[served.entry_rows()]
    return SparseRows(served.offsets, places.int(), shares, len(needed)) @ combined.result()


def _on_ratings(recommender: Recommender, scores: Tensor, ratings: SparseRows) -> tuple[Tensor, Tensor]:
    owners = ratings.entry_rows()
    predicted = scores[owners, ratings.columns]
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


def _on_clicks(scores: Tensor, clicks: SparseRows, seen: SparseRows, k: int) -> Tensor:
    known = seen.flags().dense() > 0
    relevant = (clicks.flags().dense() > 0) & ~known
    hits = relevant.gather(1, scores.masked_fill(known, -torch.inf).topk(min(k, scores.shape[1])).indices)
    return ndcg(hits, relevant.sum(1)).masked_fill(~relevant.any(1), torch.nan)
