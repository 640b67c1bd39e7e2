"""Measures test error against a model's hidden units, epochs, neighbours or clusters.

An arm is one of the models that a study compares. Its `recipe` is the model's family and settings, with any
given changes. A fold is one split of the data, which fits models and records their results.
"""

import time
from collections.abc import Sequence
from typing import Any

import torch
from lightning import Callback, Trainer

from recmodels.models.kmeans_svdpp.model import KMeansSVDpp
from recmodels.models.neighbours.model import Neighbours
from recmodels.models.rbm.training import ContrastiveDivergence
from recmodels.studies.fold import StudyFold
from recmodels.studies.plan import Arm

_N_TIMINGS = 3  # The quickest of these is reported, since it is the least disturbed by other work.


def by_hidden_units(fold: StudyFold, arm: Arm, hidden: Sequence[int]) -> None:
    """Fit an RBM with each number of hidden units, and record its errors."""
    for n_hidden in hidden:
        with fold.skipping_unsupported(arm, hidden=n_hidden):
            recipe = arm.recipe(hidden=n_hidden)
            errors = fold.errors(fold.fit(recipe).model)
            fold.record(arm, hidden=n_hidden, **errors)


def by_epoch(fold: StudyFold, arm: Arm) -> None:
    """Fit an RBM once, and record its errors after each epoch."""
    # On first use, `errors` fits a baseline of user and item biases and checks the test rows. This call
    # does that now, and not inside the RBM's training loop.
    fold.errors(fold.baseline.model)
    fold.fit(arm.recipe(), _ErrorsAfterEachEpoch(fold, arm))


@torch.no_grad()
def by_neighbours(fold: StudyFold, arm: Arm, neighbours: Sequence[int]) -> None:
    """Record the errors with each number of neighbours.

    That number matters only in prediction and in the search that ends a fit, so one fit serves them all.
    """
    model = fold.fit(arm.recipe(neighbours=neighbours[0])).model
    assert isinstance(model, Neighbours | KMeansSVDpp)
    for n_neighbours in neighbours:
        model.settings = model.settings.model_copy(update={"neighbours": n_neighbours})
        model.search_neighbours()
        fold.record(arm, neighbours=n_neighbours, **fold.errors(model))


def by_clusters(fold: StudyFold, arm: Arm, clusters: Sequence[int]) -> None:
    """Fit a model with each number of clusters, and record its errors and its time to find neighbours."""
    for n_clusters in clusters:
        with fold.skipping_unsupported(arm, clusters=n_clusters):
            model = fold.fit(arm.recipe(clusters=n_clusters)).model
            assert isinstance(model, Neighbours | KMeansSVDpp)
            seconds = min(_search_seconds(model) for _ in range(_N_TIMINGS))
            fold.record(arm, clusters=n_clusters, **fold.errors(model), search_seconds=seconds)


@torch.no_grad()
def _search_seconds(model: Neighbours | KMeansSVDpp) -> float:
    start = time.perf_counter()
    model.search_neighbours().values.sum().item()  # Reading a value waits for a GPU to finish.
    return time.perf_counter() - start


class _ErrorsAfterEachEpoch(Callback):
    def __init__(self, fold: StudyFold, arm: Arm) -> None:
        self.fold = fold
        self.arm = arm

    @torch.no_grad()
    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        # `stage` is the solver for the current phase of training.
        if isinstance(module.stage, ContrastiveDivergence):
            module.stage.publish()  # This writes the solver's current state into the model.
            self.fold.record(self.arm, epoch=module.progress.epochs, **self.fold.errors(module.model))
