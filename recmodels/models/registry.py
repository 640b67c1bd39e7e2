"""The model classes, by the family name that presets and saved models use."""

from recmodels.errors import unknown_name
from recmodels.models.base import Model
from recmodels.models.bias import Bias
from recmodels.models.dgd.model import DynamicGroups
from recmodels.models.dpf.model import DynamicPoisson
from recmodels.models.ease import EASE
from recmodels.models.ials import ImplicitALS
from recmodels.models.kmeans_svdpp.model import KMeansSVDpp
from recmodels.models.neighbours.model import Neighbours
from recmodels.models.popular import Popular
from recmodels.models.rbm.model import RBM
from recmodels.models.svdpp.model import SVDpp
from recmodels.models.tucker import Tucker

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
    "ease": EASE,
    "ials": ImplicitALS,
}


def family_class(family: str) -> type[Model]:
    if family not in FAMILIES:
        raise unknown_name("model family", family, FAMILIES)
    return FAMILIES[family]


def family_of(model: Model) -> str:
    return next(family for family, kind in FAMILIES.items() if type(model) is kind)
