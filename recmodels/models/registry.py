"""The model classes, by the family name that presets and saved models use."""

from importlib import import_module

from recmodels.errors import unknown_name
from recmodels.models.base import Model

FAMILIES = {
    "bias": "bias:Bias",
    "popular": "popular:Popular",
    "ease": "ease:EASE",
    "ials": "ials:ImplicitALS",
    "svdpp": "svdpp.model:SVDpp",
    "rbm": "rbm.model:RBM",
    "kmeans_svdpp": "kmeans_svdpp.model:KMeansSVDpp",
    "neighbours": "neighbours.model:Neighbours",
    "dpf": "dpf:DynamicPoisson",
    "tucker": "tucker:Tucker",
    "dgd": "dgd.model:DynamicGroups",
}


def family_class(family: str) -> type[Model]:
    if family not in FAMILIES:
        raise unknown_name("model family", family, FAMILIES)
    module, name = FAMILIES[family].split(":")
    return getattr(import_module(f"recmodels.models.{module}"), name)


def family_of(model: Model) -> str:
    return next(family for family, home in FAMILIES.items() if home.endswith(f":{type(model).__name__}"))
