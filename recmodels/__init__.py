"""Fast, accurate recommender models in PyTorch.

>>> data = recmodels.read("ratings.csv")
>>> model = recmodels.fit("svdpp", data)
>>> model.recommend(["ann"], k=10)
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from recmodels.errors import UserError

if TYPE_CHECKING:
    from recmodels.cli.main import main as main
    from recmodels.data.generator import generate as generate
    from recmodels.data.io.reading import read as read
    from recmodels.data.splitting import split as split
    from recmodels.evaluation.report import evaluate as evaluate
    from recmodels.models.autograd import AutogradModel as AutogradModel
    from recmodels.models.base import Model as Model
    from recmodels.models.registry import register as register
    from recmodels.models.sequence import SequenceModel as SequenceModel
    from recmodels.serving.recommender import Recommender as Recommender
    from recmodels.serving.recommender import load as load
    from recmodels.training.fitting import fit as fit

# Imported on first use, so that `--help` loads no torch and `recommend` no Lightning.
_HOMES = {
    "AutogradModel": "models.autograd",
    "Model": "models.base",
    "Recommender": "serving.recommender",
    "SequenceModel": "models.sequence",
    "evaluate": "evaluation.report",
    "fit": "training.fitting",
    "generate": "data.generator",
    "load": "serving.recommender",
    "main": "cli.main",
    "read": "data.io.reading",
    "register": "models.registry",
    "split": "data.splitting",
}
__all__ = ["UserError"]
__all__ += list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'recmodels' has no attribute {name!r}")
    return getattr(import_module(f"recmodels.{_HOMES[name]}"), name)
