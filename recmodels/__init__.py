"""Fast, accurate recommender models in PyTorch.

`read` checks a table of ratings or clicks, `fit` trains a model on it, and the `Recommender` that it returns
makes lists and predictions in the table's own ids.

Example:
    >>> import pandas as pd
    >>> import recmodels
    >>> rows = pd.DataFrame({"user": ["ann", "bob", "bob"], "item": ["tea", "tea", "mug"]})
    >>> model = recmodels.fit("ease", recmodels.read(rows))
    >>> model.recommend(["ann"], k=10)["item"].tolist()
    ['mug']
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

# Each public name is imported from its module on first use. That way `recmodels --help` does not wait for
# PyTorch to load, and `recmodels recommend` does not wait for Lightning.
_MODULE_OF_NAME = {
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
__all__ += list(_MODULE_OF_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF_NAME:
        raise AttributeError(f"module 'recmodels' has no attribute {name!r}")
    module = import_module(f"recmodels.{_MODULE_OF_NAME[name]}")
    return getattr(module, name)
