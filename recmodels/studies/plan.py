"""Reads and checks a study's `experiment` config, and lists the models that it asks for.

A study repeats an experiment of the paper that introduced its models, which is "the paper" here.
A preset names a family, which is a model class, and settings for it. NAME_paper has the published settings.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from recmodels.errors import require, unknown_name
from recmodels.models.registry import Recipe, family_class, preset_names, read_preset, recipe

# These are the two versions of each model's settings, with their headings in figures.
VERSIONS = {"paper": "The paper's settings", "ours": "Our settings"}

# A model with no NAME_paper preset takes the settings of its family's, except those that define which model
# it is. For restricted Boltzmann machines that is Zhang, Wang and Hou's tag-aware one. For neighbourhood
# models it is Wang and Li's, with fuzzy c-means (FCM) that the wolf pack algorithm (WPA) starts.
_FAMILY_PAPER_PRESETS = {"rbm": "tag_r_crbm_paper", "neighbours": "wpa_fcm_paper"}
_DEFINING_SETTINGS = (
    "visible",  # an RBM's visible units: real or softmax
    "condition",  # what an RBM is conditioned on, such as which items were rated or tagged
    "pseudo_ratings",  # whether an RBM also learns from ratings that tags predict
    "trust",  # whether an RBM uses the ratings of trusted friends
    "method",  # whether the neighbours are users, items, or users with their unrated cells filled
    "clustering",  # how the search for neighbours is narrowed to clusters
    "by_distance",  # whether a similarity is divided by 1 + the distance in the space that was clustered
)


@dataclass(frozen=True)
class Arm:
    """One model of a study, under the paper's settings or under ours.

    Attributes:
        version: Either "paper" or "ours".
        label: The model's name in the results.
        preset: The preset that the model is built from.
        settings: The settings that replace the preset's.
    """

    version: str
    label: str
    preset: str
    settings: Mapping[str, Any]

    def __str__(self) -> str:
        return f"{self.label} ({self.version})"

    def recipe(self, **changes: Any) -> Recipe:
        """Return the model's family and checked settings, with `changes` on top of the arm's own."""
        return recipe(self.preset, **{**self.settings, **changes})


def read_arms(
    config: Mapping[str, Any],
    families: tuple[str, ...],
    common_settings: Mapping[str, Any],
    paper_defaults: Mapping[str, Any],
) -> list[Arm]:
    """Return an arm for each of the config's `models` in each of its `versions`.

    Each model takes those of `common_settings`, and of its version's settings in the config, that it has.
    The version "paper" also takes `paper_defaults`, unless the config changes them. Those are this study's
    departures from the published settings, such as fewer generations of the wolf pack algorithm.
    """
    suitable = [name for name in preset_names() if _family(name) in families and "_paper" not in name]
    models = read_names(config, "models", suitable)
    versions = read_names(config, "versions", VERSIONS)
    for version in VERSIONS.keys() - versions:
        require(config[version] == {}, f"experiment.{version} is set, but is not in experiment.versions.")

    setting_names = {model: _setting_names(model) for model in models}
    all_setting_names = set().union(*setting_names.values())
    arms = []
    for version in versions:
        defaults = paper_defaults if version == "paper" else {}
        changes = {
            **common_settings,
            **defaults,
            **_read_version_settings(config, version, all_setting_names),
        }
        for model in models:
            preset, settings = _as_published(model) if version == "paper" else (model, {})
            settings |= {key: value for key, value in changes.items() if key in setting_names[model]}
            arms.append(Arm(version, model, preset, settings))
    return arms


def read_names(config: Mapping[str, Any], key: str, known: Collection[str]) -> list[str]:
    """Return the distinct names under `key`, in their order. Each must be among `known`."""
    names = _read_list(config, key)
    unknown = [name for name in names if not isinstance(name, str) or name not in known]
    if unknown:
        raise unknown_name(f"entry in experiment.{key}", str(unknown[0]), known)
    return list(dict.fromkeys(names))


def read_counts(config: Mapping[str, Any], key: str) -> list[int]:
    """Return the distinct positive integers under `key`, in ascending order."""
    counts = _read_list(config, key)
    require(
        all(type(count) is int and count >= 1 for count in counts),
        f"experiment.{key} takes whole numbers from 1 up, not {config[key]!r}.",
    )
    return sorted(set(counts))


def _read_list(config: Mapping[str, Any], key: str) -> list[Any]:
    """Return the list under `key`. A single value stands for a list of one."""
    require(config[key] != [], f"experiment.{key} is empty.")
    return config[key] if isinstance(config[key], list) else [config[key]]


def _read_version_settings(config: Mapping[str, Any], version: str, known: set[str]) -> Mapping[str, Any]:
    settings = config[version]
    require(
        isinstance(settings, Mapping),
        f"experiment.{version} holds model settings, as in experiment.{version}.epochs=10.",
    )
    unknown = settings.keys() - known
    if unknown:
        raise unknown_name(f"setting in experiment.{version}", unknown.pop(), known)
    return settings


def _family(preset: str) -> str:
    family, _ = read_preset(preset)
    return family


def _setting_names(preset: str) -> set[str]:
    return set(family_class(_family(preset)).Settings.model_fields)


def _as_published(preset: str) -> tuple[str, dict[str, Any]]:
    """Return the preset, and the settings on top of it, that make a model as its paper has it."""
    if f"{preset}_paper" in preset_names():
        return f"{preset}_paper", {}
    _, settings = read_preset(_FAMILY_PAPER_PRESETS[_family(preset)])
    return preset, {key: value for key, value in settings.items() if key not in _DEFINING_SETTINGS}
