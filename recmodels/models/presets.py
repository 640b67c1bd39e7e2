"""Models by name. A preset, a file in conf/model, names a family and the settings that it changes."""

from pathlib import Path
from typing import Any

import yaml

from recmodels.errors import unknown_name
from recmodels.models.base import Model
from recmodels.models.registry import family_class

_PACKAGE = Path(__file__).parents[1]
# A wheel carries conf/ inside the package; a checkout keeps it beside it.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def preset_names() -> list[str]:
    return sorted(path.stem for path in (CONF / "model").glob("*.yaml"))


def read_preset(name: str) -> tuple[str, dict[str, Any]]:
    """The preset's family and settings."""
    if name not in preset_names():
        raise unknown_name("model", name, preset_names())
    preset = yaml.safe_load((CONF / "model" / f"{name}.yaml").read_text(encoding="utf-8"))
    del preset["name"]
    return preset.pop("family"), preset


def build(name: str, /, **settings: Any) -> Model:
    family, preset = read_preset(name)
    return family_class(family)(**preset | settings)
