"""Matching a trained model to the data and the settings of a fit that starts from it."""

from dataclasses import replace

import torch
from torch import Tensor

from recmodels.data.ids import UNKNOWN
from recmodels.data.preparation import Fold
from recmodels.errors import require
from recmodels.models.base import Earlier, Model
from recmodels.models.registry import Recipe, family_name
from recmodels.serving.recommender import Recommender


def starts_warm(family: type[Model]) -> bool:
    return family.warm_stages is not Model.warm_stages


def in_step_with(plan: Recipe, model: Model) -> Recipe:
    """`plan`, with the settings that shape `model`, where it has the defaults. It may not ask for others."""
    require(
        type(model) is plan.family,
        f"init is a model of {family_name(type(model))}, so {plan.name} cannot start from it.",
    )
    shaping = {name: getattr(model.settings, name) for name in plan.family.shaping}
    for name, value in shaping.items():
        wanted = getattr(plan.settings, name)
        require(
            wanted in (value, plan.family.Settings.model_fields[name].default),
            f"init has {name}={value}, so a fit that starts from it cannot have {name}={wanted}.",
        )
    return replace(plan, settings=plan.settings.model_copy(update=shaping))


def earlier_models(init: Recommender, fold: Fold) -> dict[str, Earlier]:
    """By role, the parts of `init` that have factors."""
    old, new, training = init.catalogue, fold.catalogue, fold.training
    users = old.users.find(new.users.texts[: training.n_users])
    users, items = (
        users.masked_fill(users >= init.model.sizes.users, UNKNOWN),
        old.items.find(new.items.texts),
    )
    require(
        (users != UNKNOWN).any() or (items != UNKNOWN).any(),
        "init knows none of the users and items of this data.",
    )
    rows, seen = training.rows, old.seen.to("cpu")
    was_seen = seen.has(users[rows.users], items[rows.items]).float()

    def shares(owners: Tensor, known: Tensor, counts_before: Tensor) -> Tensor:
        """Of a row's ratings then and now, those that are in both."""
        counts = torch.bincount(owners).maximum(counts_before[known] * (known != UNKNOWN))
        return torch.zeros(len(known)).index_add_(0, owners, was_seen) / counts

    familiar = shares(rows.users, users, seen.degrees()), shares(rows.items, items, old.item_counts.cpu())
    share, is_new = float(was_seen.mean()), was_seen == 0
    return {
        role: Earlier(part.as_start(), users, items, familiar, share, is_new)
        for role, part in init.scorer.parts().items()
        if starts_warm(type(part))
    }
