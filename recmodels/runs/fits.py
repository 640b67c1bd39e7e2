"""The fits of one run: without the validation rows, without the test rows, and on every row.

The second starts afresh, so that it is the model that `fit` would give, unless the data is so large that
the first has seen nearly all of its rows. The last starts from the second.
"""

import logging
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd
import torch
from lightning.fabric.utilities.rank_zero import rank_zero_only
from lightning.pytorch.loggers.logger import DummyLogger

from recmodels.data.preparation import Fold, Partition
from recmodels.evaluation.pooling import metric_names, pooled
from recmodels.evaluation.report import Report, report
from recmodels.models.exposure import exposure_recipe
from recmodels.ops.cooperation import cooperating
from recmodels.ops.devices import retry_with_smaller_tiles
from recmodels.ops.memory import release_free_memory
from recmodels.ops.shards import any_process, process_rank
from recmodels.runs.folder import CHECKPOINTS, EVENTS
from recmodels.runs.job import Job
from recmodels.serving.recommender import Recommender
from recmodels.timing import phase
from recmodels.training.board import Board
from recmodels.training.fitting import fit_to_serve
from recmodels.training.loop import Loop
from recmodels.training.warm_start import earlier_models

log = logging.getLogger(__name__)

_TESTED, _REFIT = "tested", "refit"  # folders of checkpoints
_CLOSE = 0.99  # of the rows. By default validation leaves so many only from five million on


@dataclass
class Fits:
    """Only the first process shows or writes anything."""

    job: Job
    device: torch.device
    folder: Path
    init: Recommender | None
    latest: Recommender | None = None  # of the last fit
    kept_epochs: dict[str, int] = field(default_factory=dict)  # of the stages that validation stopped early
    users: list[pd.DataFrame] = field(default_factory=list)  # each fold's row per test user

    def test(self, partition: Partition, subfolder: str = "") -> dict[str, float]:
        """TensorBoard, loggers and monitoring callbacks follow the first fit."""
        inner = partition.inner()
        is_validated = inner is not None
        fold = inner or partition.outer()
        del inner
        loop = self._loop(subfolder)
        metrics: dict[str, float] = {}
        with ExitStack() as stack:
            if process_rank() == 0 and self.job.trainer.logger is not False:
                board = stack.enter_context(closing(Board(self.folder / EVENTS / subfolder)))
                loop.callbacks, loop.loggers = [board], [board.logger]
            seconds = self._fit(fold, loop, "validation" if is_validated else "test")
        self.kept_epochs = {key: done.kept_epoch for key, done in loop.done.items() if done.kept_epoch}
        if is_validated:
            if validated := self._report(fold):
                metrics = validated.prefixed("val") | {"val/overlap_rows": fold.overlap_rows}
            n_inner_rows = len(fold.training.rows)
            del fold  # before the next takes its own memory
            fold = partition.outer()
            is_close = n_inner_rows > _CLOSE * len(fold.training.rows)
            later_loop = self._later_loop(str(Path(subfolder, _TESTED)))
            seconds += self._fit(fold, later_loop, "test", goes_on=is_close)
        if tested := self._report(fold):
            metrics = tested.prefixed("test") | metrics
            self.users.append(tested.users)
        if fold.test or fold.overlap_rows:
            metrics["test/overlap_rows"] = fold.overlap_rows
        return metrics | {"fit_seconds": seconds}

    def refit(self, everything: Fold) -> float:
        return self._fit(everything, self._later_loop(_REFIT), "test", goes_on=True)

    def test_users(self) -> pd.DataFrame:
        """Over several folds, a user's errors are pooled, and their list metrics averaged."""
        table = self.users[0]
        if len(self.users) > 1:
            every = pd.concat(self.users, ignore_index=True)
            table = every.groupby("user").agg({"known": "all", "rows": "sum"})
            for metric in metric_names(every):
                table[metric] = pooled(every, metric, lambda column: column.groupby(every["user"]).sum())
            table = table.reset_index()
        table.attrs["test_rows"] = "+".join(part.attrs["test_rows"] for part in self.users)
        return table

    def _report(self, fold: Fold) -> Report | None:
        """Every process takes part if the model is on its device, but only the first gets the result."""
        if not (test := fold.test) or not (recommender := self.latest):
            return None
        cooperates = recommender.scorer.device == self.device
        if process_rank() and not cooperates:
            return None
        with phase("evaluation"), cooperating(cooperates):
            found = retry_with_smaller_tiles(lambda: report(recommender, test, self.job.evaluation))
        return None if process_rank() else found

    def _loop(self, subfolder: str) -> Loop:
        options, trainer, is_first = self.job.options, self.job.trainer, process_rank() == 0
        # Loggers would go by a launcher's count of tasks, which may be unrelated runs.
        rank_zero_only.rank = process_rank()  # type: ignore[attr-defined]
        # Only the first fit is logged, but a callback such as LearningRateMonitor insists on a logger.
        needs_logger = trainer.callback_list and trainer.logger is not False
        return Loop(
            options.seed,
            trainer,
            objective=self.job.stopping_objective,
            loggers=[DummyLogger()] if needs_logger else [],
            progress=is_first and trainer.enable_progress_bar,
            checkpoints=(own := self.folder / CHECKPOINTS / subfolder),
            outdates=[later for later in (own / _TESTED, self.folder / CHECKPOINTS / _REFIT) if later != own],
            checkpoint_seconds=options.checkpoint_seconds
            if is_first and trainer.enable_checkpointing
            else None,
        )

    def _later_loop(self, subfolder: str) -> Loop:
        """With no rows left to validate on, a stage stops where the validated one did."""
        loop = self._loop(subfolder)
        unmonitored = [one for one in loop.trainer.callback_list if not getattr(one, "monitor", None)]
        trainer = loop.trainer.model_copy(update={"callbacks": unmonitored, "logger": None})
        return replace(loop, trainer=trainer, epoch_limits=self.kept_epochs)

    def _has_stopped_a_network(self) -> bool:
        """One that validation stopped early would overfit if it went on."""
        recipes = self.job.recipe, exposure_recipe(self.job.exposure)
        has_network = any(recipe and recipe.family.learns_by_gradients for recipe in recipes)
        # The first process may be the only one that knows where the exposure model stopped.
        return has_network and any_process([bool(self.kept_epochs)], self.device)[0]

    def _fit(self, fold: Fold, loop: Loop, purpose: str, goes_on: bool = False) -> float:
        """Replace `latest`, starting from it if the fit `goes_on`. Returns the seconds taken."""
        job, started = self.job, time.perf_counter()
        if process_rank() == 0:
            log.info("Training %s on %s: %s", job.recipe.name, self.device, fold.summary(purpose))
        goes_on = goes_on and not self._has_stopped_a_network()
        start = self.latest if goes_on else self.init
        earlier = earlier_models(start, fold) if start else None
        start = self.latest = None  # the rest of it would take room from this fit
        release_free_memory()
        self.latest = fit_to_serve(job.recipe, fold, loop, self.device, job.exposure, earlier)
        release_free_memory()
        return time.perf_counter() - started + loop.earlier_seconds
