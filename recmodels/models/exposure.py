"""Chooses the exposure model: a click model that is trained beside a rating model, to order its lists.

A rating model predicts how much a user would like an item. The exposure model predicts whether they will rate
it at all.

A preset is a named model with settings. A `Recipe` holds a model's name, settings and family, which is its
class. A family's `learns_from` is "ratings", "clicks" or "either", which lets the data decide.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from recmodels.data.indexed import Sizes
from recmodels.errors import require, unknown_name
from recmodels.models.base import Model
from recmodels.models.registry import Recipe, family_class, preset_names, read_preset, recipe

# This model learns to rank from collaborative and content features, and from the scores of any other models
# that its setting `sources` names.
_DEFAULT_EXPOSURE = "hybrid"
# A preset has these other defaults when it is an exposure model. They were chosen empirically.
# `liking` is the weight of the rating model's log P(liked) in the score that orders a list.
_EXPOSURE_DEFAULTS = {"hybrid": {"liking": 1.5}}


def exposure_names() -> list[str]:
    """Return `auto`, `none`, and the name of every preset or registered model that can learn from clicks."""
    names = ["auto", "none"]
    for name in preset_names():
        family_name = read_preset(name)[0]
        if family_class(family_name).learns_from != "ratings":
            names.append(name)
    return names


def exposure_recipe(choice: str | Mapping[str, Any]) -> Recipe | None:
    """Return the recipe for a name, or for settings with an optional `name`. The name `none` gives None."""
    settings = {"name": choice} if isinstance(choice, str) else dict(choice)
    name = settings.pop("name", "auto")
    if name == "none":
        if settings:
            raise unknown_name("setting of exposure=none", next(iter(settings)), ["name"])
        return None
    if name == "auto":
        name = _DEFAULT_EXPOSURE
    if name not in preset_names():
        raise unknown_name("exposure", name, exposure_names())
    settings = _EXPOSURE_DEFAULTS.get(name, {}) | settings
    model_recipe = recipe(name, **settings)
    require(
        model_recipe.family.learns_from != "ratings",
        f"{name} learns from ratings, and an exposure model from clicks. Use exposure.sources=[{name}].",
    )
    return model_recipe


def exposure_config(model_recipe: Recipe | None) -> dict[str, Any]:
    """Return the name and settings that `exposure_recipe` would turn back into `model_recipe`."""
    if model_recipe is None:
        return {"name": "none"}
    return {"name": model_recipe.name, **model_recipe.settings.model_dump()}


def exposure_sizes(family: type[Model], sizes: Sizes) -> Sizes:
    """Return the sizes to build an exposure model with. One that could learn ratings is told of none."""
    return replace(sizes, has_ratings=False) if family.learns_from == "either" else sizes
