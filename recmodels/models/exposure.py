"""The click model that is trained beside a rating model, to order its lists."""

from collections.abc import Mapping
from typing import Any

from recmodels.errors import unknown_name
from recmodels.models.registry import Recipe, recipe

_BESIDE_RATINGS = "hybrid", {"liking": 1.5}
# For each name, a preset and the settings that change when it serves a rating model.
EXPOSURES: dict[str, tuple[str, dict[str, Any]] | None] = {
    "auto": _BESIDE_RATINGS,
    "hybrid": _BESIDE_RATINGS,
    **{name: (name, {}) for name in ("ease", "ials", "popular", "trending")},
    "none": None,
}


def exposure_recipe(choice: str | Mapping[str, Any]) -> Recipe | None:
    """From a name, or from settings and an optional `name`."""
    settings = {"name": choice} if isinstance(choice, str) else dict(choice)
    if (name := settings.pop("name", "auto")) not in EXPOSURES:
        raise unknown_name("exposure", name, EXPOSURES)
    if (chosen := EXPOSURES[name]) is None:
        for key in settings:
            raise unknown_name("setting of exposure=none", key, ["name"])
        return None
    return recipe(chosen[0], **chosen[1] | settings)


def exposure_config(plan: Recipe | None) -> dict[str, Any]:
    """What `exposure_recipe` turns back into `plan`."""
    return {"name": plan.name, **plan.settings.model_dump()} if plan else {"name": "none"}
