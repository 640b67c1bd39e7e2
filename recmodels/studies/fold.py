"""One fold of a study, which fits models, scores them, and keeps what was measured.

A study repeats the experiments of a published paper, often over a grid of settings. An arm is one model in
it, and the arm's `version` says whether it has that paper's settings ("paper") or this library's ("ours").

An exposure model predicts which items a user will interact with at all. It helps a rating model to rank them.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from lightning import Callback

from recmodels.data.indexed import Rows
from recmodels.data.interactions import Interactions
from recmodels.data.preparation import Fold, indexed_as
from recmodels.errors import UserError, require
from recmodels.evaluation.report import error_metrics
from recmodels.models.base import Model
from recmodels.models.registry import Recipe, recipe
from recmodels.ops.devices import retry_with_smaller_tiles
from recmodels.serving.recommender import Recommender
from recmodels.serving.scorer import Scorer
from recmodels.studies.plan import Arm
from recmodels.training.fitting import fit_fold
from recmodels.training.loop import Loop

_ERROR_METRICS = ("rmse", "mae", "bias/rmse", "bias/mae")  # "bias/" marks those of the baseline.


@dataclass
class StudyFold:
    """One split of a study's data, with the results so far and the helper models that its arms all use.

    Attributes:
        data: The prepared split.
        test: The split's test rows.
        loop: The training loop's settings.
        device: The device to train on.
        results: A row of the study's table for each measurement.
        skipped: The reason why each arm, or point of the grid, was skipped.
    """

    data: Fold
    test: Interactions
    loop: Loop
    device: torch.device
    results: list[dict[str, Any]] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)

    def fit(self, model_recipe: Recipe, *callbacks: Callback) -> Recommender:
        """Train a model as usual, but with no progress bar, no remarks on the data and no exposure model."""
        loop = replace(self.loop, progress=False, callbacks=callbacks)
        data = replace(self.data, notes=(), side_notes={})
        # If the GPU runs out of memory, the fit is repeated on fewer rows at a time.
        return retry_with_smaller_tiles(
            lambda: fit_fold(model_recipe, data, loop, self.device, exposure="none")
        )

    def with_exposure(self, recommender: Recommender) -> Recommender:
        """Give a rating model EASE as its exposure model, since EASE is quick to score everyone."""
        if not recommender.model.scores_ratings:
            return recommender
        scorer = Scorer(recommender.scorer.scale, **recommender.scorer.parts(), exposure=self._exposure)
        return Recommender(recommender.name, scorer, recommender.catalogue)

    @cached_property
    def _exposure(self) -> Model:
        return self.fit(recipe("ease")).model

    @cached_property
    def static_factors(self) -> Model:
        """Implicit ALS, which ignores time. k-means on its user factors is a baseline for grouping users."""
        return self.fit(recipe("ials")).model

    @cached_property
    def baseline(self) -> Recommender:
        """The model of user and item biases. It also predicts for the ids that another model lacks."""
        return self.fit(recipe("bias"))

    def errors(self, model: Model) -> dict[str, float]:
        """Return the RMSE and MAE of `model` and of the baseline, on every test row.

        The model may still be training.
        """
        fallbacks = self.baseline.scorer
        scorer = Scorer(fallbacks.scale, model, fallbacks.popular, fallbacks.bias)
        metrics = error_metrics(Recommender("study", scorer, self.data.catalogue), self._test_rows)
        return {name.replace("/", "_"): float(metrics[name]) for name in _ERROR_METRICS}

    @cached_property
    def _test_rows(self) -> Rows:
        has_ratings = self.test.rows.ratings is not None
        require(has_ratings, "This study measures errors, and data.test_path has no ratings.")
        catalogue = self.data.catalogue
        return indexed_as(self.test, catalogue.users, catalogue.items).to(self.device)

    def record(self, arm: Arm, **columns: Any) -> None:
        """Add a row to the results."""
        self.results.append({"version": arm.version, "model": arm.label} | columns)

    @contextmanager
    def skipping_unsupported(self, arm: Arm, **point: Any) -> Iterator[None]:
        """Note a `UserError` in the block, such as more clusters than users, and let the study go on.

        `point` names the point of the grid that the block measures, if it measures only one.
        """
        try:
            yield
        except UserError as error:
            at_point = "".join(f" at {key}={value}" for key, value in point.items())
            self.skipped[f"{arm}{at_point}"] = _with_experiment_keys(str(error), arm, point)


def _with_experiment_keys(message: str, arm: Arm, point: Mapping[str, Any]) -> str:
    """Replace each `model.KEY` in an error's message with the key that sets it in a study."""

    def experiment_key(match: re.Match[str]) -> str:
        key = match[1]
        return f"experiment.{key}" if key in point else f"experiment.{arm.version}.{key}"

    return re.sub(r"\bmodel\.(\w+)", experiment_key, message)
