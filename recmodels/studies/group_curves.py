"""Measures how well groups serve their members, against the size of the groups.

The groups come from dgd, the model of dynamic group discovery (Wang and Xiao). A `fold` is one split of the
data, which trains models and collects results. An `arm` is one model of the study, with its settings.
`size` lists the sizes of the random subgroups that are measured, and `strategies` the ways to combine their
members' scores.
"""

from collections.abc import Mapping, Sequence
from itertools import product

import torch
from torch import Tensor

from recmodels.errors import require
from recmodels.evaluation.groupings import Grouping, discovered, lgm, orm, random_groups
from recmodels.evaluation.groups import Aggregation, compare_groupings, list_quality
from recmodels.serving.recommender import Recommender
from recmodels.studies.fold import StudyFold
from recmodels.studies.plan import Arm

_N_DRAWS = 2  # Each group is split into subgroups this many times. More draws are steadier, and slower.


def against_other_groups(
    fold: StudyFold, arm: Arm, size: Sequence[int], strategies: Sequence[Aggregation]
) -> None:
    """Compare dgd's groups with those of two other methods, and with random ones.

    The latent group model (LGM) is k-means on the user factors of a static model, one that ignores time.
    Online role mining (ORM) covers the user x item matrix with dense blocks. The other methods make as many
    groups as dgd does, and dgd predicts the scores for them all.
    """
    dgd = fold.fit(arm.recipe())
    found = discovered(dgd.model)
    interactions = dgd.catalogue.seen[: fold.data.training.n_users]
    groupings = {
        arm.label: found,
        "LGM": lgm(fold.static_factors, found.n_groups, fold.loop.seed),
        "ORM": orm(interactions, found.n_groups),
        "random": random_groups(interactions.n_rows, found.n_groups, fold.loop.seed),
    }
    _record_comparison(fold, arm, dgd, groupings, size, strategies, baseline="random")


def with_and_without_overlap(
    fold: StudyFold, arm: Arm, size: Sequence[int], strategies: Sequence[Aggregation]
) -> None:
    """For the users who are in several groups, compare all of those with their main (home) group alone."""
    dgd = fold.fit(arm.recipe())
    overlapping = discovered(dgd.model)
    groupings = {"all their groups": overlapping, "home group only": discovered(dgd.model, overlap=False)}
    groups_per_user = torch.bincount(overlapping.users)
    users = (groups_per_user > 1).nonzero()[:, 0]
    require(len(users), "No user is in more than one group. Ask for more groups with model.clusters.")
    _record_comparison(fold, arm, dgd, groupings, size, strategies, baseline="home group only", users=users)


def _record_comparison(
    fold: StudyFold,
    arm: Arm,
    predictor: Recommender,
    groupings: Mapping[str, Grouping],
    sizes: Sequence[int],
    strategies: Sequence[Aggregation],
    *,
    baseline: str,
    users: Tensor | None = None,
) -> None:
    """Record each grouping at each size and strategy. `gain` is its nDCG over the `baseline`'s in percent.

    `ndcg` orders by the group's scores, and on ratings it orders only each member's test items. `list_ndcg`
    is that of a top-10 list from all the member's unseen items, ordered by the other members' mean scores.
    """
    # For those lists, a rating model is joined by an exposure model, which predicts what a user will rate.
    list_ndcg = list_quality(fold.with_exposure(predictor), fold.test, groupings, users=users)
    for strategy, size in product(strategies, sizes):
        with fold.skipping_unsupported(arm, size=size):  # such as a size that no group reaches
            results = compare_groupings(
                predictor,
                fold.test,
                groupings,
                size,
                strategy,
                users=users,
                draws=_N_DRAWS,
                seed=fold.loop.seed,
            )
            baseline_ndcg = results[baseline]["ndcg"]
            for name, metrics in results.items():
                gain = 100 * (metrics["ndcg"] / baseline_ndcg - 1) if baseline_ndcg else torch.nan
                fold.record(
                    arm,
                    model=name,
                    strategy=strategy,
                    size=size,
                    **metrics,
                    gain=gain,
                    list_ndcg=list_ndcg[name],
                    groups=groupings[name].n_groups,
                )
