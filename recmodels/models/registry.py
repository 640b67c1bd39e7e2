"""Models by name. A preset, such as a file in conf/model, names a family and the settings that it changes."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from recmodels.data.indexed import Sizes
from recmodels.errors import UserError, require, unknown_name
from recmodels.models.base import Model
from recmodels.models.bias import Bias
from recmodels.models.dgd.model import DynamicGroups
from recmodels.models.dpf.model import DynamicPoisson
from recmodels.models.ease import EASE
from recmodels.models.hybrid.model import Hybrid
from recmodels.models.hybrid.settings import HybridSettings, source_recipe
from recmodels.models.ials import ImplicitALS
from recmodels.models.kmeans_svdpp.model import KMeansSVDpp
from recmodels.models.neighbours.model import Neighbours
from recmodels.models.popular import Popular
from recmodels.models.rbm.model import RBM
from recmodels.models.sasrec.model import SASRec
from recmodels.models.svdpp.model import SVDpp
from recmodels.models.tucker.model import Tucker
from recmodels.settings import Settings

_PACKAGE = Path(__file__).parents[1]
# A wheel carries conf/ inside the package; a checkout keeps it beside it.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

# By the name that presets and saved models use.
FAMILIES: dict[str, type[Model]] = {
    "svdpp": SVDpp,
    "kmeans_svdpp": KMeansSVDpp,
    "rbm": RBM,
    "dpf": DynamicPoisson,
    "tucker": Tucker,
    "dgd": DynamicGroups,
    "neighbours": Neighbours,
    "bias": Bias,
    "popular": Popular,
    "hybrid": Hybrid,
    "sasrec": SASRec,
    "ease": EASE,
    "ials": ImplicitALS,
}
REGISTERED: dict[str, type[Model]] = {}  # users' own, each both a family and its one preset


def register(name: str, family: type[Model]) -> None:
    """Make a model of your own known by `name`: to `fit` and the command, and for saving and loading.

    >>> recmodels.register("mine", MyModel)
    """
    _require_model(family)
    require(
        isinstance(name, str) and re.fullmatch(r"\w+", name), f"A model's name is one word, not {name!r}."
    )
    is_built_in = name in FAMILIES or (CONF / "model" / f"{name}.yaml").exists()
    require(not is_built_in, f"{name!r} is a built-in model. Choose another name.")
    REGISTERED[name] = family


@dataclass(frozen=True)
class Recipe:
    """All that it takes to build a model, but for the data's sizes."""

    name: str
    family: type[Model]
    settings: Settings

    @property
    def needs(self) -> set[str]:
        return self.settings.needs | ({"ratings"} if self.family.learns_from == "ratings" else set())

    @property
    def learns_by_gradients(self) -> bool:
        """Whether this model, or one of its sources, has a `GradientStage`."""
        sources = self.settings.sources if isinstance(self.settings, HybridSettings) else ()
        return self.family.learns_by_gradients or any(
            source_recipe(source).learns_by_gradients for source in sources
        )

    def build(self, sizes: Sizes, *seed_key: object) -> Model:
        return self.family.blank(self.settings, sizes, *seed_key)


def recipe(model: str | type[Model], /, **settings: Any) -> Recipe:
    """From a preset's name or a model's class, and any settings to change."""
    if isinstance(model, str):
        family, preset = read_preset(model)
        return Recipe(model, family_class(family), family_class(family).Settings(**preset | settings))
    _require_model(model)
    return Recipe(model.__name__, model, model.Settings(**settings))


def preset_names() -> list[str]:
    return sorted([*REGISTERED, *(path.stem for path in (CONF / "model").glob("*.yaml"))])


def read_preset(name: str) -> tuple[str, dict[str, Any]]:
    """The preset's family and settings."""
    if name in REGISTERED:
        return name, {}
    if name not in preset_names():
        raise unknown_name("model", name, preset_names())
    preset = yaml.safe_load((CONF / "model" / f"{name}.yaml").read_text(encoding="utf-8"))
    del preset["name"]
    return preset.pop("family"), preset


def family_class(family: str) -> type[Model]:
    if family not in FAMILIES | REGISTERED:
        raise UserError(
            f"Unknown model family {family!r}. "
            f"If it is your own, call recmodels.register({family!r}, ITS_CLASS) first. "
            f"Built in are: {', '.join(FAMILIES)}."
        )
    return (FAMILIES | REGISTERED)[family]


def family_name(kind: type[Model]) -> str:
    names = {family: name for name, family in (REGISTERED | FAMILIES).items()}
    require(
        kind in names, f"A saved model names no code. Call recmodels.register(NAME, {kind.__name__}) first."
    )
    return names[kind]


def _require_model(family: object) -> None:
    require(
        isinstance(family, type) and issubclass(family, Model),
        f"A model is a name or a subclass of recmodels.AutogradModel or recmodels.Model, not {family!r}.",
    )
