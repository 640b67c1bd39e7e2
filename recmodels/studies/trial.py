"""One fold of a study: fitting its arms, scoring them, and keeping what was measured."""

import re
from collections.abc import Iterator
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
from recmodels.ops.devices import shrinking_tiles
from recmodels.serving.recommender import Recommender
from recmodels.serving.scorer import Scorer
from recmodels.studies.plan import Arm
from recmodels.training.fitting import fit_fold
from recmodels.training.loop import Loop


@dataclass
class Trial:
    fold: Fold
    test: Interactions
    loop: Loop
    device: torch.device
    rows: list[dict[str, Any]] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # what, and why

    def fit(self, plan: Recipe, *callbacks: Callback) -> Recommender:
        """Train a model as a run would, but with no exposure model, which only `with_exposure` needs."""
        loop = replace(self.loop, progress=False, callbacks=callbacks)
        fold = replace(self.fold, notes=(), side_notes={})
        return shrinking_tiles(lambda: fit_fold(plan, fold, loop, self.device, exposure="none"))

    def with_exposure(self, recommender: Recommender) -> Recommender:
        """With lists ordered as by `exposure=ease`, which is quick to score for every user."""
        if not recommender.model.scores_ratings:
            return recommender
        scorer = Scorer(recommender.scorer.scale, **recommender.scorer.parts(), exposure=self._exposure)
        return Recommender(recommender.name, scorer, recommender.catalogue)

    @cached_property
    def _exposure(self) -> Model:
        return self.fit(recipe("ease")).model

    @cached_property
    def static_factors(self) -> Model:
        """What LGM clusters."""
        return self.fit(recipe("ials")).model

    def errors(self, model: Model) -> dict[str, float]:
        """On every test row, with a run's fallback for unknown ids. The model may still be training."""
        fallbacks = self.yardstick.scorer
        recommender = Recommender(
            "study",
            Scorer(fallbacks.scale, model, fallbacks.popular, fallbacks.bias),
            self.fold.catalogue,
        )
        metrics = error_metrics(recommender, self._test_rows)
        return {
            name.replace("/", "_"): float(metrics[name]) for name in ("rmse", "mae", "bias/rmse", "bias/mae")
        }

    def record(self, arm: Arm, **measured: Any) -> None:
        self.rows.append({"version": arm.version, "model": arm.label} | measured)

    @contextmanager
    def skipping(self, arm: Arm, **point: Any) -> Iterator[None]:
        """Note what the data cannot support, such as more clusters than users, and let the study go on."""
        try:
            yield
        except UserError as error:
            place = "".join(f" at {key}={value}" for key, value in point.items())
            # A model's remedy names its settings as a run takes them.
            reason = re.sub(
                r"\bmodel\.(\w+)",
                lambda key: f"experiment.{key[1] if key[1] in point else f'{arm.version}.{key[1]}'}",
                str(error),
            )
            self.skipped[f"{arm}{place}"] = reason

    @cached_property
    def yardstick(self) -> Recommender:
        return self.fit(recipe("bias"))

    @cached_property
    def _test_rows(self) -> Rows:
        test, catalogue = self.test, self.fold.catalogue
        require(
            test.rows.ratings is not None, "This study measures errors, and data.test_path has no ratings."
        )
        return indexed_as(test, catalogue.users, catalogue.items).to(self.device)
