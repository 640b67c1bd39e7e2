"""Makes the fits of one run.

1. The *validated* fit leaves out the validation rows and the test rows. It gives the curves and the `val/`
   metrics, and finds where to stop early.
2. The *tested* fit leaves out only the test rows, and gives the `test/` metrics. It starts afresh, as
   `recmodels.fit` would on the same rows, unless the validated fit has seen nearly all of them.
3. The *refit* starts from the tested fit and learns from every row. It is the model that is saved.

A fit trains in stages, each with its own epochs. Beside a rating model it may train an exposure model, which
predicts whether a user will rate an item at all. A fold's `overlap_rows` counts the held-out rows that are
not scored, because training has the same user and item.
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
from recmodels.runs.folder import CHECKPOINTS, TENSORBOARD
from recmodels.runs.job import Job
from recmodels.runs.notes import NoteFilter
from recmodels.serving.recommender import Recommender
from recmodels.timing import phase
from recmodels.training.board import Board
from recmodels.training.fitting import fit_to_serve
from recmodels.training.loop import Loop
from recmodels.training.user_callbacks import monitored_metric
from recmodels.training.warm_start import earlier_models

log = logging.getLogger(__name__)

# The later fits keep their checkpoints in these subfolders.
_TESTED = "tested"
_REFIT = "refit"

# The tested fit starts from the validated one if that had more than this fraction of its rows. By default
# validation takes at most 50,000 rows, so this happens from five million rows on.
_MIN_FRACTION_FOR_WARM_START = 0.99


@dataclass
class Fits:
    """The state that passes from one fit of a run to the next. Only the first process shows or writes.

    Attributes:
        job: The run's settings.
        device: Where this process computes.
        folder: Where checkpoints and TensorBoard's logs go.
        init: The trained model that the user named to start from.
        note_filter: What keeps later fits from repeating the INFO messages of earlier ones.
        latest: The model of the latest fit.
        kept_epochs: The best epoch of each stage that the validated fit stopped early.
        user_metrics: For each fold that was tested, a table with a row for each test user.
    """

    job: Job
    device: torch.device
    folder: Path
    init: Recommender | None
    note_filter: NoteFilter
    latest: Recommender | None = None
    kept_epochs: dict[str, int] = field(default_factory=dict)
    user_metrics: list[pd.DataFrame] = field(default_factory=list)

    def validate_and_test(self, partition: Partition, subfolder: str = "") -> dict[str, float]:
        """Make the validated fit, if there are validation rows, and the tested fit. Return their metrics.

        TensorBoard, the user's loggers and any callbacks that monitor a metric follow only the first fit.
        """
        fold = partition.inner()  # The inner fold is the validated fit's, and the outer one the tested fit's.
        is_validated = fold is not None
        if fold is None:
            fold = partition.outer()
        loop = self._make_loop(subfolder)
        with ExitStack() as stack:
            if process_rank() == 0 and self.job.trainer.logger is not False:
                board = Board(self.folder / TENSORBOARD / subfolder, self.job.options.all_metrics)
                stack.enter_context(closing(board))
                loop.callbacks = [board]
                loop.loggers = [board.logger]
            seconds = self._fit(fold, loop, held_out="validation" if is_validated else "test")
        self.kept_epochs = {key: done.kept_epoch for key, done in loop.done.items() if done.kept_epoch}

        metrics: dict[str, float] = {}
        if is_validated:
            validation_report = self._evaluate(fold)
            if validation_report:
                metrics = validation_report.prefixed("val") | {"val/overlap_rows": fold.overlap_rows}
            n_validated_rows = len(fold.training.rows)
            del fold  # This frees its memory before the next fold is prepared.
            fold = partition.outer()
            saw_nearly_all = n_validated_rows > _MIN_FRACTION_FOR_WARM_START * len(fold.training.rows)
            later_loop = self._make_later_loop(str(Path(subfolder, _TESTED)))
            seconds += self._fit(fold, later_loop, held_out="test", from_latest=saw_nearly_all)

        test_report = self._evaluate(fold)
        if test_report:
            metrics = test_report.prefixed("test") | metrics
            self.user_metrics.append(test_report.users)
        if fold.test or fold.overlap_rows:
            metrics["test/overlap_rows"] = fold.overlap_rows
        return metrics | {"fit_seconds": seconds}

    def refit(self, whole: Fold) -> float:
        """Train on the fold of every row, and return the seconds that it took."""
        return self._fit(whole, self._make_later_loop(_REFIT), held_out="test", from_latest=True)

    def test_users(self) -> pd.DataFrame:
        """Return each test user's metrics. Over several folds, errors are pooled and the rest averaged."""
        table = self.user_metrics[0]
        if len(self.user_metrics) > 1:
            stacked = pd.concat(self.user_metrics, ignore_index=True)
            # `known` says whether the model was trained on the user, and `rows` counts their test rows.
            table = stacked.groupby("user").agg({"known": "all", "rows": "sum"})
            for metric in metric_names(stacked):
                table[metric] = pooled(stacked, metric, lambda column: column.groupby(stacked["user"]).sum())
            table = table.reset_index()
        # By this fingerprint, `recmodels compare` knows which runs had the same test rows.
        table.attrs["test_rows"] = "+".join(part.attrs["test_rows"] for part in self.user_metrics)
        return table

    def _fit(self, fold: Fold, loop: Loop, held_out: str, from_latest: bool = False) -> float:
        """Train a new `latest`, and return the seconds it took. `held_out` names the fold's test rows."""
        job = self.job
        started_at = time.perf_counter()
        if process_rank() == 0:
            log.info("Training %s on %s: %s", job.recipe.name, self.device, fold.summary(held_out))
        # A network that validation stopped early would overfit if it trained any further.
        from_latest = from_latest and not self._stopped_a_network_early()
        initial = self.latest if from_latest else self.init
        warm_starts = earlier_models(initial, fold) if initial else None
        # What `warm_starts` does not hold would only take memory from this fit.
        del initial
        self.latest = None
        release_free_memory()
        with self.note_filter.for_one_fit():
            self.latest = fit_to_serve(job.recipe, fold, loop, self.device, job.exposure, warm_starts)
        release_free_memory()
        return time.perf_counter() - started_at + loop.resumed_seconds

    def _stopped_a_network_early(self) -> bool:
        # A recipe is a model's class, called its family, with its settings.
        recipes = (self.job.recipe, exposure_recipe(self.job.exposure))
        has_network = any(recipe and recipe.family.learns_by_gradients for recipe in recipes)
        # The first process may be the only one that knows where the exposure model stopped.
        return has_network and any_process([bool(self.kept_epochs)], self.device)[0]

    def _evaluate(self, fold: Fold) -> Report | None:
        """Measure the latest model on the fold's held-out rows. Only the first process gets the result."""
        test = fold.test
        recommender = self.latest
        if not test or not recommender:
            return None
        is_first = process_rank() == 0
        # The processes divide the work if the model is on their devices. Otherwise the first does it all.
        cooperates = recommender.scorer.device == self.device
        if not is_first and not cooperates:
            return None
        with phase("evaluation"), cooperating(cooperates):
            # If the GPU runs out of memory, the work is tried again in smaller pieces.
            result = retry_with_smaller_tiles(lambda: report(recommender, test, self.job.evaluation))
        return result if is_first else None

    def _make_loop(self, subfolder: str) -> Loop:
        options = self.job.options
        trainer = self.job.trainer
        is_first = process_rank() == 0
        # Lightning would otherwise take its rank from variables such as SLURM_PROCID, and log only at rank 0.
        # But the tasks of one Slurm job may be unrelated runs, each of which must log.
        rank_zero_only.rank = process_rank()  # type: ignore[attr-defined]
        # Only the first fit is logged, but a callback such as LearningRateMonitor insists on a logger.
        needs_logger = trainer.callback_list and trainer.logger is not False
        writes_checkpoints = is_first and trainer.enable_checkpointing
        checkpoints = self.folder / CHECKPOINTS / subfolder
        # The later fits depend on this one, so their checkpoints are deleted if it trains any further.
        later_checkpoints = [checkpoints / _TESTED, self.folder / CHECKPOINTS / _REFIT]
        return Loop(
            options.seed,
            trainer,
            objective=self.job.stopping_objective,
            loggers=[DummyLogger()] if needs_logger else [],
            progress=is_first and trainer.enable_progress_bar,
            checkpoints=checkpoints,
            dependent_checkpoints=[folder for folder in later_checkpoints if folder != checkpoints],
            checkpoint_seconds=options.checkpoint_seconds if writes_checkpoints else None,
        )

    def _make_later_loop(self, subfolder: str) -> Loop:
        """Return a loop for a fit with no validation rows. Each stage stops where the validated one did."""
        loop = self._make_loop(subfolder)
        callbacks = [callback for callback in loop.trainer.callback_list if not monitored_metric(callback)]
        trainer = loop.trainer.model_copy(update={"callbacks": callbacks, "logger": None})
        return replace(loop, trainer=trainer, epoch_limits=self.kept_epochs)
