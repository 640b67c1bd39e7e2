"""Finds models by name.

A family is a model class. A preset is a file in conf/model, which names a family and the settings that differ
from that family's defaults. A model that a user registers is both a family and its only preset.
"""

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

# The built-in families, by the name that presets and saved models use.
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
REGISTERED: dict[str, type[Model]] = {}  # the classes that were passed to `register`


def register(name: str, family: type[Model]) -> None:
    """Give a model of your own a name, by which `recmodels.fit` and the command line find it.

    A saved model holds this name and no code, so call this before saving or loading one.

    Args:
        name: One word of letters, digits and underscores that is not the name of a built-in model.
        family: A subclass of `AutogradModel`, `SequenceModel` or `Model`.

    Raises:
        UserError: If the name is not allowed, or the class is not a model.

    Example:
        >>> import recmodels
        >>> class Mine(recmodels.AutogradModel):
        ...     def forward(self, users, items):
        ...         return items.float()
        >>> recmodels.register("mine", Mine)
        >>> "mine" in preset_names()
        True
        >>> del REGISTERED["mine"]  # this forgets the name again
    """
    _require_model(family)
    is_one_word = isinstance(name, str) and re.fullmatch(r"\w+", name) is not None
    require(is_one_word, f"A model's name is one word, not {name!r}.")
    is_built_in = name in FAMILIES or (CONF / "model" / f"{name}.yaml").exists()
    require(not is_built_in, f"{name!r} is a built-in model. Choose another name.")
    REGISTERED[name] = family


@dataclass(frozen=True)
class Recipe:
    """A model's name, class and settings. With the data's sizes, that is enough to build the model."""

    name: str
    family: type[Model]
    settings: Settings

    @property
    def needs(self) -> set[str]:
        """What the data must have for this model: any of ratings, times, tags and trust."""
        if self.family.learns_from == "ratings":
            return self.settings.needs | {"ratings"}
        return self.settings.needs

    @property
    def learns_by_gradients(self) -> bool:
        """Whether this model, or one whose scores a hybrid takes as features, trains by backpropagation."""
        if self.family.learns_by_gradients:
            return True
        sources = self.settings.sources if isinstance(self.settings, HybridSettings) else ()
        return any(source_recipe(source).learns_by_gradients for source in sources)

    def build(self, sizes: Sizes, *seed_key: object) -> Model:
        """Return an untrained model on the CPU. The same `seed_key` gives the same initial parameters."""
        return self.family.blank(self.settings, sizes, *seed_key)


def recipe(model: str | type[Model], /, **settings: Any) -> Recipe:
    """Return the recipe for a preset's name or a model's class, with the given `settings` changed."""
    if isinstance(model, str):
        name_of_family, preset_settings = read_preset(model)
        family = family_class(name_of_family)
        return Recipe(model, family, family.Settings(**preset_settings | settings))
    _require_model(model)
    return Recipe(model.__name__, model, model.Settings(**settings))


def preset_names() -> list[str]:
    built_in = [path.stem for path in (CONF / "model").glob("*.yaml")]
    return sorted([*REGISTERED, *built_in])


def read_preset(name: str) -> tuple[str, dict[str, Any]]:
    """Return the name of the preset's family, and the settings that the preset changes."""
    if name in REGISTERED:
        return name, {}
    if name not in preset_names():
        raise unknown_name("model", name, preset_names())
    preset = yaml.safe_load((CONF / "model" / f"{name}.yaml").read_text(encoding="utf-8"))
    del preset["name"]
    family = preset.pop("family")
    return family, preset


def family_class(family: str) -> type[Model]:
    """Return the class of the built-in or registered family that has this name."""
    classes = FAMILIES | REGISTERED
    if family not in classes:
        raise UserError(
            f"Unknown model family {family!r}. "
            f"If it is your own, call recmodels.register({family!r}, ITS_CLASS) first. "
            f"Built in are: {', '.join(FAMILIES)}."
        )
    return classes[family]


def family_name(model_class: type[Model]) -> str:
    """Return the name under which a model of this class is saved."""
    names = {family: name for name, family in (REGISTERED | FAMILIES).items()}
    require(
        model_class in names,
        f"A saved model names no code. Call recmodels.register(NAME, {model_class.__name__}) first.",
    )
    return names[model_class]


def _require_model(family: object) -> None:
    require(
        isinstance(family, type) and issubclass(family, Model),
        f"A model is a name or a subclass of recmodels.AutogradModel or recmodels.Model, not {family!r}.",
    )
