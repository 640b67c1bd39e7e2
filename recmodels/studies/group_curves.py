"""How well groups serve their members, against the size of the groups."""

from collections.abc import Mapping, Sequence
from itertools import product

import torch
from torch import Tensor

from recmodels.errors import require
from recmodels.evaluation.groupings import Grouping, discovered, lgm, orm, random_groups
from recmodels.evaluation.groups import Aggregation, compare_groupings, list_quality
from recmodels.serving.recommender import Recommender
from recmodels.studies.plan import Arm
from recmodels.studies.trial import Trial

_DRAWS = 2  # deals of each group into subgroups


def against_other_groups(
    trial: Trial, arm: Arm, size: Sequence[int], strategies: Sequence[Aggregation]
) -> None:
    """The other methods make as many groups as dgd, and dgd's predictor scores for them all."""
    dgd, seed = trial.fit(arm.recipe()), trial.loop.seed
    found, seen = discovered(dgd.model), dgd.catalogue.seen[: trial.fold.training.n_users]
    groupings = {
        arm.label: found,
        "LGM": lgm(trial.static_factors, found.n_groups, seed),
        "ORM": orm(seen, found.n_groups),
        "random": random_groups(seen.n_rows, found.n_groups, seed),
    }
    _compare(trial, arm, dgd, groupings, "random", size, strategies)


def with_and_without_overlap(
    trial: Trial, arm: Arm, size: Sequence[int], strategies: Sequence[Aggregation]
) -> None:
    """For the users who are in several groups."""
    dgd = trial.fit(arm.recipe())
    groupings = {
        "all their groups": discovered(dgd.model),
        "home group only": discovered(dgd.model, overlap=False),
    }
    shared = (torch.bincount(groupings["all their groups"].users) > 1).nonzero()[:, 0]
    require(len(shared), "No user is in more than one group. Ask for more groups with model.clusters.")
    _compare(trial, arm, dgd, groupings, "home group only", size, strategies, shared)


def _compare(
    trial: Trial,
    arm: Arm,
    predictor: Recommender,
    groupings: Mapping[str, Grouping],
    reference: str,
    sizes: Sequence[int],
    strategies: Sequence[Aggregation],
    users: Tensor | None = None,
) -> None:
    lists = list_quality(trial.with_exposure(predictor), trial.test, groupings, users=users)
    for strategy, size in product(strategies, sizes):
        with trial.skipping(arm, size=size):
            results = compare_groupings(
                predictor,
                trial.test,
                groupings,
                size,
                strategy,
                users=users,
                draws=_DRAWS,
                seed=trial.loop.seed,
            )
            base = results[reference]["ndcg"]
            for name, metrics in results.items():
                gain = 100 * (metrics["ndcg"] / base - 1) if base else torch.nan
                whole = {"list_ndcg": lists[name], "groups": groupings[name].n_groups}
                trial.record(arm, model=name, strategy=strategy, size=size, **metrics, gain=gain, **whole)
