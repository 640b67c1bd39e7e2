"""The click model that is trained beside a rating model, to order its lists."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from recmodels.data.indexed import Sizes
from recmodels.errors import require, unknown_name
from recmodels.models.base import Model
from recmodels.models.registry import Recipe, family_class, preset_names, read_preset, recipe

# The settings that change when a preset serves a rating model.
_BESIDE_RATINGS = {"hybrid": {"liking": 1.5}}


def exposure_names() -> list[str]:
    """Any preset or registered model that can learn from clicks."""
    families = {name: family_class(read_preset(name)[0]) for name in preset_names()}
    return ["auto", "none", *(name for name, family in families.items() if family.learns_from != "ratings")]


def exposure_recipe(choice: str | Mapping[str, Any]) -> Recipe | None:
    """From a name, or from settings and an optional `name`."""
    settings = {"name": choice} if isinstance(choice, str) else dict(choice)
    name = settings.pop("name", "auto")
    if name == "none":
        for key in settings:
            raise unknown_name("setting of exposure=none", key, ["name"])
        return None
    name = "hybrid" if name == "auto" else name
    if name not in preset_names():
        raise unknown_name("exposure", name, exposure_names())
    plan = recipe(name, **_BESIDE_RATINGS.get(name, {}) | settings)
    require(
        plan.family.learns_from != "ratings",
        f"{name} learns from ratings, and an exposure model from clicks. Use exposure.sources=[{name}].",
    )
    return plan


def exposure_config(plan: Recipe | None) -> dict[str, Any]:
    """What `exposure_recipe` turns back into `plan`."""
    return {"name": plan.name, **plan.settings.model_dump()} if plan else {"name": "none"}


def exposure_sizes(family: type[Model], sizes: Sizes) -> Sizes:
    """An exposure model learns from clicks, so a family that can learn from either is told of no ratings."""
    return replace(sizes, has_ratings=False) if family.learns_from == "either" else sizes
