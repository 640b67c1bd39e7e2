"""Matching a trained model to the data and the settings of a fit that starts from it."""

from dataclasses import replace

import torch
from torch import Tensor

from recmodels.data.catalogue import Catalogue, indexed_as
from recmodels.data.ids import UNKNOWN
from recmodels.data.indexed import Rows
from recmodels.data.interactions import Interactions
from recmodels.data.log import Status
from recmodels.data.preparation import Fold
from recmodels.errors import UserError, require
from recmodels.models.base import Model
from recmodels.models.capabilities import HasLeanStart, StartsWarm
from recmodels.models.earlier import Earlier
from recmodels.models.registry import FAMILIES, Recipe, family_name
from recmodels.serving.recommender import Recommender
from recmodels.timing import phase

_ERROR_COST = 2.0  # the trust that is lost for each unit of mean squared correction, in standardized ratings


def in_step_with(plan: Recipe, model: Model) -> Recipe:
    """`plan`, with the settings that shape `model`, where it has the defaults. It may not ask for others."""
    if type(model) is not plan.family:
        name = family_name(type(model)) if type(model) in FAMILIES.values() else type(model).__name__
        raise UserError(f"init is a model of {name}, so {plan.name} cannot start from it.")
    names = getattr(plan.family, "architecture_settings", ())
    architecture = {name: getattr(model.settings, name) for name in names}
    for name, value in architecture.items():
        wanted = getattr(plan.settings, name)
        require(
            wanted in (value, plan.family.Settings.model_fields[name].default),
            f"init has {name}={value}, so a fit that starts from it cannot have {name}={wanted}.",
        )
    return replace(plan, settings=plan.settings.model_copy(update=architecture))


@phase("matching warm starts")
def earlier_models(init: Recommender, fold: Fold) -> dict[str, Earlier]:
    """By role, the parts of `init` that have factors."""
    parts = {role: part for role, part in init.scorer.parts().items() if isinstance(part, StartsWarm)}
    if not parts:
        return {}
    old, new, training = init.catalogue, fold.catalogue, fold.training
    users = old.users.find(new.users)[: training.n_users]
    users = users.masked_fill(users >= init.model.sizes.users, UNKNOWN)
    items = old.items.find(new.items)
    require(
        (users != UNKNOWN).any() or (items != UNKNOWN).any(),
        "init knows none of the users and items of this data.",
    )
    rows, learned = training.rows, old.seen.to("cpu")
    then, now = _fitted_values(old, new, rows.renumbered(users, items))
    # Format 1 kept ratings standardized, so they have come back rounded.
    was_fitted = torch.isclose(then, now, atol=1e-4 * old.scale.std).float()
    # A corrected rating has pulled the earlier model the wrong way, which is worse than a missing one.
    errors = ((then - now) / new.scale.std).nan_to_num_(0) * init.model.scores_ratings
    trust = max(0.0, 1 - _ERROR_COST * float(errors.square().mean()))

    def shares(owners: Tensor, known: Tensor, counts_before: Tensor) -> Tensor:
        """Of a row's ratings then and now, those that are in both."""
        counts = torch.bincount(owners).maximum(counts_before[known] * (known != UNKNOWN))
        return torch.zeros(len(known)).index_add_(0, owners, was_fitted) * trust / counts

    familiar = shares(rows.users, users, learned.degrees()), shares(rows.items, items, old.item_counts.cpu())
    share = trust * float(was_fitted.sum()) / max(len(rows), learned.n_entries)
    is_new = was_fitted == 0
    return {
        role: Earlier(
            part.as_start() if isinstance(part, HasLeanStart) else part, users, items, familiar, share, is_new
        )
        for role, part in parts.items()
    }


def _fitted_values(old: Catalogue, new: Catalogue, pairs: Rows) -> tuple[Tensor, Tensor]:
    """For each learned pair of `new`, the value that the model of `old` was trained on, or NaN; and its own.

    `pairs` has those pairs in the numbering of `old`. What it took in through updates does not count, since
    one step is no fit.
    """
    was_updated = (old.log.status == Status.TAKEN_IN).any()
    fitted = old.log.having(Status.FITTED).histories() if was_updated else old.seen.to("cpu")
    values = replace(new.log.learned(), adds_repeats=old.log.adds_repeats).histories().values
    return fitted.values_at(pairs.users, pairs.items), values


def left_out(earlier: Catalogue, data: Interactions) -> tuple[int, int]:
    """How many of the users and of the items that an earlier model learned from have no row in `data`."""
    rows = indexed_as(data, earlier.users, earlier.items)

    def count(counts_before: Tensor, present: Tensor) -> int:
        return int((counts_before.cpu() > 0).index_fill_(0, present[present != UNKNOWN], False).sum())

    return count(earlier.seen.degrees(), rows.users), count(earlier.item_counts, rows.items)
