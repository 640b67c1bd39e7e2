"""Writes settings.md from the Settings classes and conf/: `python -m docs.make_settings`."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any, get_type_hints

from recmodels.data.splits import Split
from recmodels.evaluation.report import Evaluation
from recmodels.models.presets import CONF, preset_names, read_preset
from recmodels.models.registry import FAMILIES
from recmodels.settings import Settings, describe_type
from recmodels.training.loop import TRAINER_OPTIONS

PAGE = Path(__file__).with_name("settings.md")


def _assignments(values: dict[str, Any]) -> str:
    return ", ".join(f"`{name}={_shown(value)}`" for name, value in values.items())


def _shown(value: Any) -> str:
    return json.dumps(value).strip('"')


def _table(prefix: str, settings: type[Settings]) -> str:
    lines, hints = ["| Setting | Default | Values | Meaning |", "|---|---|---|---|"], get_type_hints(settings)
    for entry in fields(settings):
        bounds = "".join(f", {name} {limit}" for name, limit in entry.metadata["bounds"].items())
        when = f" With {_assignments(entry.metadata['when'])}." if entry.metadata["when"] else ""
        meaning = entry.metadata["meaning"].replace("|", r"\|") + when
        values = describe_type(hints[entry.name]) + bounds
        lines.append(f"| `{prefix}{entry.name}` | `{_shown(entry.default)}` | {values} | {meaning} |")
    return "\n".join(lines) if fields(settings) else "No settings."


def page() -> str:
    config = (CONF / "config.yaml").read_text(encoding="utf-8")
    run_keys = config[config.index("\ndata:") : config.index("\nhydra:")].strip()
    others = ", ".join(f"`{name}`" for name in TRAINER_OPTIONS if name != "max_epochs")
    parts = [
        "# Settings",
        "<!-- Written by `python -m docs.make_settings`. -->",
        "Give these to `recmodels train` as `KEY=VALUE`. `recmodels.fit` takes a model's own by name.",
        "## The run",
        f"```yaml\n{run_keys}\n```",
        f"`trainer.` also takes {others}.",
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
