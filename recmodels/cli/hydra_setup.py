"""Translates the command line into what Hydra's grammar accepts, and tells Hydra the settings' defaults.

A preset is an option of a Hydra config group. A model's preset names its family, which is its class, and
`REGISTERED` holds the classes that users have added. `init=` is the folder of a saved model to warm-start
from. `exposure=` chooses the implicit-feedback model that is trained beside a model of explicit ratings, to
rank its recommendations. A recipe is a model's name, class and settings.
"""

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

_PRESET_GROUPS = ("model", "data", "split", "experiment")  # Each has a folder of YAML files.

_OVERRIDE = re.compile(r"\+{0,2}(?P<key>[\w./]+)=(?P<value>.*)", re.DOTALL)
_PLAIN_NAME = re.compile(r"[\w.-]*")  # Anything else, such as glob(*), is left for Hydra to interpret.
_QUOTED = re.compile(r"'.*'|\".*\"")

# The values of these keys may hold any character.
_PATH_KEY = re.compile(r"data\.\w*path|output_dir|init")
_TEXT_KEY = re.compile(r"data\.time_format|data\.\w*(columns|types)\.\w+")

# A run has its own folder and messages, so Hydra is told to make neither. These are overrides, and not part
# of conf/config.yaml, so that they also apply when the config is a run's saved config.yaml.
_NO_HYDRA_OUTPUT = {
    "hydra.run.dir": ".",
    "hydra.sweep.dir": "runs",
    "hydra.sweep.subdir": ".",
    "hydra.output_subdir": "null",
    "hydra/job_logging": "none",
    "hydra/hydra_logging": "none",
}


def hydra_arguments(arguments: list[str]) -> list[str]:
    """Return the arguments as Hydra needs them: flags first, folders absolute, and paths quoted."""
    flags, config_folders = _parse_flags([word for word in arguments if not _OVERRIDE.fullmatch(word)])
    is_sweep = "-m" in flags or "--multirun" in flags
    # A run's saved config stands alone, so with that as the config there are no presets.
    presets = {group: _find_presets(config_folders, group) for group in _PRESET_GROUPS}
    _store_defaults(presets["model"])

    given = {match["key"]: match["value"] for match in map(_OVERRIDE.fullmatch, arguments) if match}
    has_init = given.get("init", "null") != "null"
    if has_init and presets["model"] and "model" not in given:
        given = {"model": _preset_of_init(given["init"], [*presets["model"], *REGISTERED])} | given

    overrides = [f"{key}={value}" for key, value in _NO_HYDRA_OUTPUT.items() if key not in given]
    for key, value in given.items():
        if key.startswith("hydra"):  # Hydra's own settings pass as they were typed, with any + signs.
            overrides += [word for word in arguments if word.lstrip("+").startswith(f"{key}=")]
        elif key == "exposure" and presets["model"]:
            _check_exposure_names(value)
            overrides.append(f"{key}={value}")
        elif key in _PRESET_GROUPS:
            _check_preset_names(key, value, list(presets[key]))
            overrides.append(f"{key}={value}")
        else:
            # With ++ Hydra accepts any key. The Settings classes refuse an unknown one, and name the nearest.
            overrides.append(f"++{key}={_quote_if_text(key, value, is_sweep)}")
    return flags + overrides


def _parse_flags(words: list[str]) -> tuple[list[str], list[Path]]:
    """Return Hydra's flags with absolute folders, and the folders in which it will look for configs."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-path", "-cp", type=Path, default=CONF)
    parser.add_argument("--config-dir", "-cd", type=Path)
    options, other_flags = parser.parse_known_args(words)
    folders = [options.config_path]
    flags = [f"--config-path={options.config_path.resolve()}"]
    if options.config_dir:
        folders.append(options.config_dir)
        flags.append(f"--config-dir={options.config_dir.resolve()}")
    return flags + other_flags, folders


def _find_presets(config_folders: list[Path], group: str) -> dict[str, Path]:
    return {path.stem: path for folder in config_folders for path in folder.glob(f"{group}/*.yaml")}


def _preset_of_init(init: str, known_names: list[str]) -> str:
    """Return the name of the model that a warm start begins from, which is the default of `model=`."""
    folder = Path(init.strip("'\"")).expanduser()
    name = load(folder).name
    require(name in known_names, f"init is a model of your own, {name}. Name its preset with model=.")
    return name


def _store_defaults(model_presets: dict[str, Path]) -> None:
    """Put the defaults of the Settings classes into Hydra's store, where conf/config.yaml finds them."""
    store = ConfigStore.instance()
    run_defaults = {"split": Split().model_dump(exclude={"kind"}), "evaluation": Evaluation().model_dump()}
    store.store("run", run_defaults, group="defaults", package="_global_")
    for name in exposure_names():
        store.store(name, exposure_config(exposure_recipe(name)), group="exposure")

    family_of_preset = {}
    for name, path in model_presets.items():
        preset = yaml.safe_load(path.read_bytes()) or {}
        family_of_preset[name] = preset.get("family")
    for name in REGISTERED:  # A registered model is its own family, and has no file.
        store.store(name, {"name": name, "family": name}, group="model")
        family_of_preset[name] = name

    families = FAMILIES | REGISTERED
    for name, family in family_of_preset.items():
        if family in families:
            defaults = {key: field.default for key, field in families[family].Settings.model_fields.items()}
            store.store(name, {"name": name, "family": family} | defaults, group="defaults/model")


def _check_exposure_names(value: str) -> None:
    for name in value.split(","):
        if _PLAIN_NAME.fullmatch(name):
            exposure_recipe(name)  # Unlike Hydra's error, this one says what to use instead.


def _check_preset_names(group: str, value: str, known_names: list[str]) -> None:
    require(known_names, f"This config has no {group} presets. Change single keys, as in {group}.KEY=VALUE.")
    if group == "model":
        known_names = [*known_names, *REGISTERED]
    for name in value.split(","):
        is_no_experiment = group == "experiment" and name == "null"
        if name not in known_names and _PLAIN_NAME.fullmatch(name) and not is_no_experiment:
            raise unknown_name(group, name, known_names)


def _quote_if_text(key: str, value: str, is_sweep: bool) -> str:
    """Quote a path or other free text, unless the user has.

    Hydra's grammar rejects most characters of a real path, splits at commas, and reads 1.10 as a number.
    """
    # A column may also be given by its position, which must stay a number.
    is_text = _PATH_KEY.fullmatch(key) or (_TEXT_KEY.fullmatch(key) and not value.isdecimal())
    if not is_text or value == "null" or _QUOTED.fullmatch(value):
        return value
    choices = value.split(",") if is_sweep and not Path(value).exists() else [value]
    if key != "output_dir":  # Only this one may be built from other keys, as in runs/${seed}.
        choices = [choice.replace("${", r"\${") for choice in choices]
    return ",".join(QuotedString(choice, Quote.single).with_quotes() for choice in choices)
