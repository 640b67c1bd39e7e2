"""A study's config, checked, and the models that it asks for."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from recmodels.errors import require, unknown_name
from recmodels.models.registry import Recipe, family_class, preset_names, read_preset, recipe

VERSIONS = {"paper": "The paper's settings", "ours": "Our settings"}

# A model with no paper preset of its own takes its family's, less the settings that make it another model.
_PAPER_PRESETS = {"rbm": "tag_r_crbm_paper", "neighbours": "wpa_fcm_paper"}
_IDENTITY = ("visible", "condition", "pseudo_ratings", "trust", "method", "clustering", "by_distance")


@dataclass(frozen=True)
class Arm:
    """One model, under the paper's settings or under ours."""

    version: str
    label: str
    preset: str
    settings: Mapping[str, Any]

    def __str__(self) -> str:
        return f"{self.label} ({self.version})"

    def recipe(self, **changes: Any) -> Recipe:
        return recipe(self.preset, **{**self.settings, **changes})


def arms_of(config: Mapping[str, Any], families: tuple[str, ...], shared: Mapping[str, Any]) -> list[Arm]:
    """Each of `models` in each of `versions`. A setting goes to those of the models that have it."""
    suitable = [name for name in preset_names() if read_preset(name)[0] in families and "_paper" not in name]
    models, arms = names_in(config, "models", suitable), []
    versions = names_in(config, "versions", VERSIONS)
    for version in VERSIONS.keys() - versions:
        require(config[version] == {}, f"experiment.{version} is set, but is not in experiment.versions.")
    for version in versions:
        changes = config[version]
        require(
            isinstance(changes, Mapping),
            f"experiment.{version} holds model settings, as in experiment.{version}.epochs=10.",
        )
        known = {name: _setting_names(name) for name in models}
        for key in changes.keys() - set().union(*known.values()):
            raise unknown_name(f"setting in experiment.{version}", key, set().union(*known.values()))
        for name in models:
            preset, settings = _as_published(name) if version == "paper" else (name, {})
            settings |= {key: value for key, value in {**shared, **changes}.items() if key in known[name]}
            arms.append(Arm(version, name, preset, settings))
    return arms


def names_in(config: Mapping[str, Any], key: str, known: Collection[str]) -> list[str]:
    names = _listed(config, key)
    for name in names:
        if not isinstance(name, str) or name not in known:
            raise unknown_name(f"entry in experiment.{key}", str(name), known)
    return list(dict.fromkeys(names))


def counts_in(config: Mapping[str, Any], key: str) -> list[int]:
    counts = _listed(config, key)
    require(
        all(type(count) is int and count >= 1 for count in counts),
        f"experiment.{key} takes whole numbers from 1 up, not {config[key]!r}.",
    )
    return sorted(set(counts))


def _listed(config: Mapping[str, Any], key: str) -> list[Any]:
    require(config[key] != [], f"experiment.{key} is empty.")
    return config[key] if isinstance(config[key], list) else [config[key]]


def _setting_names(name: str) -> set[str]:
    return set(family_class(read_preset(name)[0]).Settings.model_fields)


def _as_published(name: str) -> tuple[str, dict[str, Any]]:
    if f"{name}_paper" in preset_names():
        return f"{name}_paper", {}
    settings = read_preset(_PAPER_PRESETS[read_preset(name)[0]])[1]
    return name, {key: value for key, value in settings.items() if key not in _IDENTITY}
