"""The command line and the settings' defaults, made ready for Hydra."""

import argparse
import re
from pathlib import Path

import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Quote, QuotedString

from recmodels.data.splits import Split
from recmodels.errors import require, unknown_name
from recmodels.evaluation.report import Evaluation
from recmodels.models.exposure import exposure_config, exposure_names, exposure_recipe
from recmodels.models.registry import CONF, FAMILIES, REGISTERED
from recmodels.serving.recommender import load

_GROUPS = ("model", "data", "split", "experiment")
_OVERRIDE = re.compile(r"\+{0,2}(?P<key>[\w./]+)=(?P<value>.*)", re.DOTALL)
_PATH_KEY = re.compile(r"data\.\w*path|output_dir|init")
_TEXT_KEY = re.compile(r"data\.time_format|data\.\w*(columns|types)\.\w+")
# A run has a folder and messages of its own. These also hold when a run's config.yaml is the config.
_NO_OUTPUT = (
    *("hydra.run.dir=.", "hydra.sweep.dir=runs", "hydra.sweep.subdir=.", "hydra.output_subdir=null"),
    *("hydra/job_logging=none", "hydra/hydra_logging=none"),
)


def for_hydra(arguments: list[str]) -> list[str]:
    """Hydra's parser wants its flags apart from the overrides, and its folders absolute."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-path", "-cp", type=Path, default=CONF)
    parser.add_argument("--config-dir", "-cd", type=Path)
    folders, flags = parser.parse_known_args([word for word in arguments if not _OVERRIDE.fullmatch(word)])
    flags[:0] = [
        f"--{name.replace('_', '-')}={path.resolve()}" for name, path in vars(folders).items() if path
    ]
    groups = {
        group: {
            path.stem: path
            for folder in vars(folders).values()
            if folder
            for path in folder.glob(f"{group}/*.yaml")
        }
        for group in _GROUPS
    }
    _store_defaults(groups["model"])

    given = {match["key"]: match["value"] for match in filter(None, map(_OVERRIDE.fullmatch, arguments))}
    if given.get("init", "null") != "null" and groups["model"] and "model" not in given:
        given = {
            "model": saved_name(
                Path(given["init"].strip("'\"")).expanduser(), [*groups["model"], *REGISTERED]
            )
        } | given
    overrides = [word for word in _NO_OUTPUT if word.partition("=")[0] not in given]
    for key, value in given.items():
        if key.startswith("hydra"):
            overrides += [word for word in arguments if word.lstrip("+").startswith(f"{key}=")]
        elif key == "exposure" and groups["model"]:
            overrides.append(_exposure_choice(value))
        elif key in _GROUPS:
            require(
                groups[key], f"This config has no {key} presets. Change single keys, as in {key}.KEY=VALUE."
            )
            overrides.append(_choice(key, value, [*groups[key], *(REGISTERED if key == "model" else ())]))
        else:
            overrides.append(_override(key, value, is_sweep=bool({"-m", "--multirun"} & set(flags))))
    return flags + overrides


def saved_name(folder: Path, presets: list[str]) -> str:
    """A warm start is of the same model, unless another is named."""
    name = load(folder).name
    require(name in presets, f"init is a model of your own, {name}. Name its preset with model=.")
    return name


def _store_defaults(presets: dict[str, Path]) -> None:
    """Defaults live in the Settings classes. conf/config.yaml composes them under each preset."""
    store, families = ConfigStore.instance(), FAMILIES | REGISTERED
    split = Split().model_dump(exclude={"kind"})
    store.store("run", {"split": split, "evaluation": Evaluation().model_dump()}, "defaults", "_global_")
    for name in exposure_names():
        store.store(name, exposure_config(exposure_recipe(name)), "exposure")
    for name in REGISTERED:
        store.store(name, {"name": name, "family": name}, "model")
    chosen = {name: (yaml.safe_load(path.read_bytes()) or {}).get("family") for name, path in presets.items()}
    for name, family in (chosen | {name: name for name in REGISTERED}).items():
        if family in families:
            defaults = {key: field.default for key, field in families[family].Settings.model_fields.items()}
            store.store(name, {"name": name, "family": family} | defaults, "defaults/model")


def _exposure_choice(value: str) -> str:
    for name in value.split(","):
        if re.fullmatch(r"[\w.-]*", name):
            exposure_recipe(name)  # for its error, which says what to use instead
    return f"exposure={value}"


def _choice(group: str, value: str, known: list[str]) -> str:
    for name in value.split(","):
        if name not in known and re.fullmatch(r"[\w.-]*", name) and (group, name) != ("experiment", "null"):
            raise unknown_name(group, name, known)
    return f"{group}={value}"


def _override(key: str, value: str, is_sweep: bool) -> str:
    is_text = _PATH_KEY.fullmatch(key) or (_TEXT_KEY.fullmatch(key) and not value.isdecimal())
    if is_text and value != "null" and not re.fullmatch(r"'.*'|\".*\"", value):
        # The grammar rejects most characters of a real path, splits at commas and reads 1.10 as a number.
        choices = value.split(",") if is_sweep and not Path(value).exists() else [value]
        if key != "output_dir":  # which may be built from other keys, as in runs/${seed}
            choices = [choice.replace("${", r"\${") for choice in choices]
        value = ",".join(QuotedString(choice, Quote.single).with_quotes() for choice in choices)
    # Any key may be added, so that the Settings classes refuse an unknown one, and name the nearest.
    return f"++{key}={value}"
