"""Test error against a model's size, its epochs or its neighbours."""

import time
from collections.abc import Sequence
from typing import Any

import torch
from lightning import Callback, Trainer

from recmodels.models.kmeans_svdpp.model import KMeansSVDpp
from recmodels.models.neighbours.model import Neighbours
from recmodels.models.rbm.training import ContrastiveDivergence
from recmodels.studies.plan import Arm
from recmodels.studies.trial import Trial

_TIMINGS = 3


def by_hidden_units(trial: Trial, arm: Arm, hidden: Sequence[int]) -> None:
    for count in hidden:
        with trial.skipping(arm, hidden=count):
            trial.record(arm, hidden=count, **trial.errors(trial.fit(arm.recipe(hidden=count)).model))


def by_epoch(trial: Trial, arm: Arm) -> None:
    trial.errors(trial.yardstick.model)  # fits the fallback now, and not inside another model's loop
    trial.fit(arm.recipe(), _ErrorsAfterEachEpoch(trial, arm))


@torch.no_grad()
def by_neighbours(trial: Trial, arm: Arm, neighbours: Sequence[int]) -> None:
    """K acts only in the last search and in the votes, so one fit serves every K."""
    model = trial.fit(arm.recipe(neighbours=neighbours[0])).model
    assert isinstance(model, Neighbours | KMeansSVDpp)
    for count in neighbours:
        model.settings = model.settings.model_copy(update={"neighbours": count})
        model.search_neighbours()
        trial.record(arm, neighbours=count, **trial.errors(model))


def by_clusters(trial: Trial, arm: Arm, clusters: Sequence[int]) -> None:
    for count in clusters:
        with trial.skipping(arm, clusters=count):
            model = trial.fit(arm.recipe(clusters=count)).model
            assert isinstance(model, Neighbours | KMeansSVDpp)
            seconds = min(_search_seconds(model) for _ in range(_TIMINGS))
            trial.record(arm, clusters=count, **trial.errors(model), search_seconds=seconds)


@torch.no_grad()
def _search_seconds(model: Neighbours | KMeansSVDpp) -> float:
    start = time.perf_counter()
    model.search_neighbours().values.sum().item()  # waits for a GPU to finish
    return time.perf_counter() - start


class _ErrorsAfterEachEpoch(Callback):
    def __init__(self, trial: Trial, arm: Arm) -> None:
        self.trial, self.arm = trial, arm

    @torch.no_grad()
    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        if isinstance(module.stage, ContrastiveDivergence):
            module.stage.publish()
            self.trial.record(self.arm, epoch=module.progress.epochs, **self.trial.errors(module.model))
