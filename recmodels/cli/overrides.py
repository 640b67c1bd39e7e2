"""The command line, made ready for Hydra's override grammar."""

import re
from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString

from recmodels.errors import unknown_name
from recmodels.models.presets import CONF

_GROUPS = ("model", "data", "split", "experiment")
_OVERRIDE = re.compile(r"\+{0,2}(?P<key>[\w.]+)=(?P<value>.*)", re.DOTALL)
_PATH_KEY = re.compile(r"data\.\w*path|output_dir")
_TEXT_KEY = re.compile(r"data\.time_format|data\.\w*columns\.\w+")


def for_hydra(arguments: list[str]) -> list[str]:
    is_sweep = bool({"-m", "--multirun"} & set(arguments))
    # Hydra's parser wants its flags apart from the overrides.
    flags = [argument for argument in arguments if not _OVERRIDE.fullmatch(argument)]
    matches = filter(None, map(_OVERRIDE.fullmatch, arguments))
    return flags + [_override(match["key"], match["value"], is_sweep) for match in matches]


def _override(key: str, value: str, is_sweep: bool) -> str:
    if key in _GROUPS:
        known = [path.stem for path in (CONF / key).glob("*.yaml")]
        for name in value.split(","):
            if name not in known and re.fullmatch(r"[\w.-]*", name) and (key, name) != ("experiment", "null"):
                raise unknown_name(key, name, known)
        return f"{key}={value}"
    is_text = _PATH_KEY.fullmatch(key) or (_TEXT_KEY.fullmatch(key) and not value.isdecimal())
    if is_text and value != "null" and not re.fullmatch(r"'.*'|\".*\"", value):
        # The grammar rejects most characters of a real path, splits at commas and reads 1.10 as a number.
        choices = value.split(",") if is_sweep and not Path(value).exists() else [value]
        if key != "output_dir":  # which may be built from other keys, as in runs/${seed}
            choices = [choice.replace("${", r"\${") for choice in choices]
        value = ",".join(QuotedString(choice, Quote.single).with_quotes() for choice in choices)
    # Defaults live in the Settings classes, so any key may be added here. Those classes refuse unknown ones.
    return f"{key}={value}" if key.startswith("hydra.") else f"++{key}={value}"
