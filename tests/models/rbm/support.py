import numpy as np
import torch

import recmodels
from recmodels.data.preparation import folds
from recmodels.data.splits import Split
from recmodels.models.registry import recipe
from recmodels.training.fitting import fit_fold
from recmodels.training.loop import Loop


def split(data):
    return next(folds(data, Split(kind="random", validation=0)))


DEMO = split(recmodels.generate())


def fitted(name, fold, **settings):
    return fit_fold(recipe(name, **settings), fold, Loop(), torch.device("cpu"), exposure="none")


def rmse(name, fold, **settings):
    test = fold.test.to_frame()
    scores = fitted(name, fold, **settings).predict(test[["user", "item"]]).score
    return float(np.sqrt(np.mean((scores.to_numpy() - test.rating.to_numpy()) ** 2)))
