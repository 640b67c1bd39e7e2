"""Fast, accurate recommender models in PyTorch.

>>> data = recmodels.read("ratings.csv")
>>> model = recmodels.fit("svdpp", data)
>>> model.recommend(["ann"], k=10)
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from recmodels.errors import UserError

if TYPE_CHECKING:
    from recmodels.data.generator import generate
    from recmodels.data.io.reading import read
    from recmodels.evaluation.report import evaluate
    from recmodels.serving.recommender import Recommender, load
    from recmodels.training.fitting import fit

__all__ = ["Recommender", "UserError", "evaluate", "fit", "generate", "load", "read"]

# Imported on first use, so that `--help` loads no torch and `recommend` no Lightning.
_HOMES = {
    "Recommender": "serving.recommender",
    "evaluate": "evaluation.report",
    "fit": "training.fitting",
    "generate": "data.generator",
    "load": "serving.recommender",
    "read": "data.io.reading",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'recmodels' has no attribute {name!r}")
    return getattr(import_module(f"recmodels.{_HOMES[name]}"), name)
