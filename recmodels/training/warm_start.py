"""Matches a trained model to the data and the settings of a new fit that starts from it.

`init` is the trained recommender. Its parts are the main `model` and, for ratings, perhaps an `exposure`
model, which predicts which items a user will rate at all. A row is one user-item pair with its value.
A `Fold` is the data of one fit. A `Catalogue` holds a model's ids, rating scale and log of events.
"""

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

# `reliability`, from 0 to 1, scales down the fraction of rows that the earlier model counts as trained on.
# It falls by this much for each unit of mean squared correction to that model's standardized ratings. The
# value is empirical. A higher one lowers that fraction more, so the new fit trains for more epochs.
_CORRECTION_PENALTY = 2.0

# Ratings that differ by less than this many standard deviations are the same. Models that were saved in
# version 1 of the file format hold standardized ratings, which come back with rounding errors.
_RATING_TOLERANCE = 1e-4


def with_architecture_of(plan: Recipe, model: Model) -> Recipe:
    """Return `plan`, the new fit's model class and settings, with the architecture settings of `model`.

    Those are settings such as the rank. It is an error if `plan` has another model class (its `family`), or
    has changed such a setting to a different value.
    """
    family = type(model)
    if family is not plan.family:
        name = family_name(family) if family in FAMILIES.values() else family.__name__
        raise UserError(f"init is a model of {name}, so {plan.name} cannot start from it.")
    names = getattr(family, "architecture_settings", ())
    architecture = {name: getattr(model.settings, name) for name in names}
    for name, value in architecture.items():
        requested = getattr(plan.settings, name)
        default = family.Settings.model_fields[name].default
        require(
            requested in (value, default),
            f"init has {name}={value}, so a fit that starts from it cannot have {name}={requested}.",
        )
    return replace(plan, settings=plan.settings.model_copy(update=architecture))


@phase("matching warm starts")
def earlier_models(init: Recommender, fold: Fold) -> dict[str, Earlier]:
    """Return a warm start on `fold` for each part of `init` that offers one, such as `model` and `exposure`.

    Each says which users and items the part knows, and what fraction of their rows it was trained on.
    """
    parts = {role: part for role, part in init.scorer.parts().items() if isinstance(part, StartsWarm)}
    if not parts:
        return {}
    old = init.catalogue
    new = fold.catalogue
    rows = fold.training.rows

    # These hold the old index of each new user and item, or `UNKNOWN`.
    # A catalogue lists the users with no training row last, and they have no place in its model.
    old_users = old.users.find(new.users)[: fold.training.n_users]
    old_users = old_users.masked_fill(old_users >= init.model.sizes.users, UNKNOWN)
    old_items = old.items.find(new.items)
    require(
        (old_users != UNKNOWN).any() or (old_items != UNKNOWN).any(),
        "init knows none of the users and items of this data.",
    )

    old_seen = old.seen.to("cpu")  # This is the sparse users x items matrix of the old interactions.
    old_values, new_values = _old_and_new_values(old, new, rows.renumbered(old_users, old_items))
    was_fitted = torch.isclose(old_values, new_values, atol=_RATING_TOLERANCE * old.scale.std).float()
    # A rating that has since been corrected pulled the old model the wrong way, which is worse than none.
    # `scores_ratings` is False for a model of implicit feedback, which has no ratings to correct.
    corrections = ((old_values - new_values) / new.scale.std).nan_to_num_(0) * init.model.scores_ratings
    reliability = max(0.0, 1 - _CORRECTION_PENALTY * float(corrections.square().mean()))

    def fitted_fractions(row_owners: Tensor, old_indices: Tensor, old_counts: Tensor) -> Tensor:
        """Return each user's or item's unchanged rows, as a fraction of the larger of its two row counts."""
        counts = torch.bincount(row_owners).maximum(old_counts[old_indices] * (old_indices != UNKNOWN))
        n_fitted = torch.zeros(len(old_indices)).index_add_(0, row_owners, was_fitted)
        return n_fitted * reliability / counts

    user_fractions = fitted_fractions(rows.users, old_users, old_seen.degrees())
    item_fractions = fitted_fractions(rows.items, old_items, old.item_counts.cpu())
    overall_fraction = reliability * float(was_fitted.sum()) / max(len(rows), old_seen.n_entries)
    is_new = was_fitted == 0

    starts = {}
    for role, part in parts.items():
        # A lean start keeps only what a warm start reads, so that the rest can be freed.
        model = part.as_start() if isinstance(part, HasLeanStart) else part
        starts[role] = Earlier(
            model, old_users, old_items, (user_fractions, item_fractions), overall_fraction, is_new
        )
    return starts


def _old_and_new_values(old: Catalogue, new: Catalogue, pairs: Rows) -> tuple[Tensor, Tensor]:
    """Return the value that the old model was trained on for each pair, or NaN, and the pair's value now.

    `pairs` are the training pairs of `new`, with the indices of `old`, and both results are (n_pairs,). Rows
    that the old model got through `Recommender.update`, which does not retrain, count as not trained on.
    Their status in the event log is `TAKEN_IN`, and that of the rows it was trained on is `FITTED`.
    `learned()` keeps both, and `histories()` merges events into a sparse matrix of users x items.
    """
    was_updated = (old.log.status == Status.TAKEN_IN).any()
    fitted = old.log.having(Status.FITTED).histories() if was_updated else old.seen.to("cpu")
    # The repeats of a pair must be combined as they were for the old model, or equal rows would differ.
    new_values = replace(new.log.learned(), adds_repeats=old.log.adds_repeats).histories().values
    return fitted.values_at(pairs.users, pairs.items), new_values


def count_left_out(old: Catalogue, data: Interactions) -> tuple[int, int]:
    """Return how many of the users, and of the items, that an old model learned from are not in `data`."""
    rows = indexed_as(data, old.users, old.items)

    def count(old_counts: Tensor, present: Tensor) -> int:
        is_left_out = old_counts.cpu() > 0
        is_left_out.index_fill_(0, present[present != UNKNOWN], False)
        return int(is_left_out.sum())

    return count(old.seen.degrees(), rows.users), count(old.item_counts, rows.items)
