"""Writes settings.md from the Settings classes and conf/: `python -m docs.make_settings`."""

import json
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from recmodels.data.splits import Split
from recmodels.evaluation.report import Evaluation
from recmodels.models.registry import CONF, FAMILIES, preset_names, read_preset
from recmodels.settings import Settings
from recmodels.training.settings import TrainerSettings

PAGE = Path(__file__).with_name("settings.md")
_BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}
_TYPES = {int: "a whole number", float: "a number", bool: "true or false", NoneType: "null"}


def _assignments(values: dict[str, Any]) -> str:
    return ", ".join(f"`{name}={_shown(value)}`" for name, value in values.items())


def _shown(value: Any) -> str:
    return json.dumps(value).strip('"')


def _values(hint: Any) -> str:
    if get_origin(hint) in (Union, UnionType):
        return " or ".join(map(_values, get_args(hint)))
    if get_origin(hint) in (list, Annotated):
        return "a list" if get_origin(hint) is list else _values(get_args(hint)[0])
    return " or ".join(map(str, get_args(hint))) if get_origin(hint) is Literal else _TYPES[hint]


def _table(prefix: str, settings: type[Settings]) -> str:
    lines = ["| Setting | Default | Values | Meaning |", "|---|---|---|---|"]
    for name, field in settings.model_fields.items():
        limits = {
            kind: getattr(bound, kind) for kind in _BOUNDS for bound in field.metadata if hasattr(bound, kind)
        }
        values = _values(field.annotation) + "".join(
            f", {_BOUNDS[kind]} {limit}" for kind, limit in limits.items()
        )
        when = field.json_schema_extra["when"]
        meaning = field.description.replace("|", r"\|") + (f" With {_assignments(when)}." if when else "")
        if search := field.json_schema_extra["search"]:
            choices = [*map(_shown, search)]
            meaning += (
                f" Tuned among {', '.join(choices)}."
                if type(search) is list
                else f" Tuned from {' to '.join(choices)}."
            )
        lines.append(f"| `{prefix}{name}` | `{_shown(field.default)}` | {values} | {meaning} |")
    return "\n".join(lines) if settings.model_fields else "No settings."


def page() -> str:
    config = (CONF / "config.yaml").read_text(encoding="utf-8")
    run_keys = config[config.index("\ndata:") :].strip()
    trainer = [
        f"| `trainer.{name}` | {field.description} |" for name, field in TrainerSettings.model_fields.items()
    ]
    parts = [
        "# Settings",
        "<!-- Written by `python -m docs.make_settings`. -->",
        "Give these to `recmodels train` as `KEY=VALUE`. `recmodels.fit` takes a model's own by name.",
        "## The run",
        f"```yaml\n{run_keys}\n```",
        "`trainer.` also takes these, as does `fit(trainer={...})`.",
        "\n".join(["| Setting | Meaning |", "|---|---|", *trainer]),
        "## Splits and metrics",
        "`split=KIND` is short for `split.kind=KIND`.",
        _table("split.", Split),
        _table("evaluation.", Evaluation),
    ]
    presets = {name: read_preset(name) for name in preset_names()}
    for family, model in FAMILIES.items():
        members = [
            f"- `model={name}`: {_assignments(changed) or 'the defaults'}"
            for name, (kin, changed) in presets.items()
            if kin == family
        ]
        parts += [f"## Family `{family}`", "\n".join(members), _table("model.", model.Settings)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
