"""One run: read, split, train, evaluate, train on everything, and fill the run folder."""

import json
import logging
import os
import shlex
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import pandas as pd
import torch
from lightning.fabric.utilities.rank_zero import rank_zero_only

from recmodels.data.preparation import Fold, folds
from recmodels.errors import require
from recmodels.evaluation.report import evaluate
from recmodels.ops.devices import shrinking_tiles
from recmodels.ops.shards import process_rank
from recmodels.ops.tiles import tile_budget
from recmodels.runs import folder as run_folder
from recmodels.runs.folder import CHECKPOINTS, CONFIG, EVENTS, METRICS, MODEL
from recmodels.runs.job import Job
from recmodels.runs.processes import is_first_process, plan_devices
from recmodels.serving.recommender import Recommender
from recmodels.training.board import Board
from recmodels.training.fitting import check_needs, fit_fold, starting_model, with_newcomers
from recmodels.training.loop import Loop

log = logging.getLogger(__name__)

# Lightning starts a DDP run's other processes from the same command line. This tells them the folder.
_FOLDER_VARIABLE = "RECMODELS_RUN_FOLDER"


class Interrupted(KeyboardInterrupt):
    """A run was stopped by a signal. The message says how to go on."""


@dataclass(frozen=True)
class Result:
    folder: Path
    recommender: Recommender
    metrics: dict[str, float]


def run(job: Job, parent: Path = Path("runs")) -> Result | None:
    """With no `output_dir`, the run gets a new folder in `parent`. DDP's other processes return None."""
    options, is_first = job.options, is_first_process(job.trainer)
    require(
        options.output_dir or not options.resume, "resume=true needs the output_dir of the run to go on with."
    )
    data, test = job.read_data(
        with_tags="tags" in job.recipe.needs or getattr(job.recipe.settings, "features", False)
    )
    for note in data.notes + (test.notes if test else ()) if is_first else ():
        log.info(note)

    with ExitStack() as stack:
        stack.enter_context(tile_budget(options.tile_bytes))
        init = starting_model(job.recipe, options.init) if options.init else None
        if init and is_first and job.split.kind != "none":
            log.info("Rows that %s has learned from are trained on, and never tested on.", options.init)
        parts = folds(data, job.split, options.seed, test, init.catalogue if init else None)
        fold = next(parts)
        check_needs(job.recipe, fold, data)
        start_processes = plan_devices(job.trainer, job.recipe.family.shards_users)
        if is_first:
            folder = run_folder.given_or_new(options.output_dir, parent, job.recipe.name)
            work = stack.enter_context(
                run_folder.claimed(folder, resume=options.resume, overwrite=options.overwrite)
            )
            run_folder.check_identity(work, job.identity() | run_folder.data_digests(data, test))
            if not (work / CONFIG).exists():
                run_folder.write_text(work / CONFIG, job.to_yaml())
            os.environ[_FOLDER_VARIABLE] = str(work)
            log.info("Writing to %s. Watch with: tensorboard --logdir %s", folder, shlex.quote(str(folder)))
        else:
            folder = Path(options.output_dir or parent)
            work = Path(os.environ.get(_FOLDER_VARIABLE) or run_folder.work_folder(folder))
        runner = _Runner(job, start_processes(), work, init)

        try:
            if job.split.kind == "kfold":
                scores = []
                for number, part in enumerate(chain([fold], parts), 1):
                    recommender, metrics = runner.test(part, f"fold-{number}")
                    scores.append(metrics)
                table = pd.DataFrame(scores)
                metrics = {**table.mean().to_dict(), **table.std().dropna().add_suffix("_std").to_dict()}
            else:
                recommender, metrics = runner.test(fold)
            if options.refit and not fold.is_whole:
                del fold
                recommender, metrics["refit_seconds"] = runner.refit(next(folds(data)), recommender)
        except KeyboardInterrupt:
            where = shlex.quote(f"output_dir={folder}")
            raise Interrupted(f"Stopped. To go on, repeat the command with: resume=true {where}") from None
        if not is_first:
            return None
        if job.trainer.logger is not False:
            with closing(Board(work / EVENTS)) as board:
                board.show_model(recommender)
                board.show_result(job.identity() | {"data": job.data["path"] or job.data["source"]}, metrics)
        for logger in job.trainer.logger_list:
            logger.log_hyperparams(job.identity())
            logger.log_metrics(metrics, step=0)
            logger.finalize("success")
        with run_folder.finishing(folder, work) as draft:
            recommender.save(draft / MODEL)
            run_folder.write_text(draft / CONFIG, job.to_yaml())
            run_folder.write_text(draft / METRICS, json.dumps(metrics, indent=2))
    return Result(folder, recommender, metrics)


@dataclass
class _Runner:
    """Trains and scores folds. Only the first process shows or writes anything."""

    job: Job
    device: torch.device
    folder: Path
    init: Recommender | None
    kept_epochs: dict[str, int] = field(default_factory=dict)  # of the stages that validation stopped early

    def test(self, fold: Fold, subfolder: str = "") -> tuple[Recommender, dict[str, float]]:
        job, loop = self.job, self._loop(subfolder)
        with ExitStack() as stack:
            if process_rank() == 0 and job.trainer.logger is not False:
                board = stack.enter_context(closing(Board(self.folder / EVENTS / subfolder)))
                loop.callbacks, loop.loggers = [board], [board.logger]
            recommender, seconds = self._fit(fold, loop, self.init)
        self.kept_epochs = {key: done.kept_epoch for key, done in loop.done.items() if done.kept_epoch}
        metrics = {}
        if process_rank() == 0 and (test := fold.test):
            metrics = shrinking_tiles(lambda: evaluate(recommender, test, **job.evaluation.model_dump()))
        if fold.test or fold.overlap_rows:
            metrics["test/overlap_rows"] = fold.overlap_rows
        return recommender, metrics | {"fit_seconds": seconds}

    def refit(self, everything: Fold, tested: Recommender) -> tuple[Recommender, float]:
        """Start from `tested`. With no rows left to validate on, a stage stops where the tested one did."""
        loop = self._loop("refit")
        unmonitored = [one for one in loop.trainer.callback_list if not getattr(one, "monitor", None)]
        loop.trainer = loop.trainer.model_copy(update={"callbacks": unmonitored, "logger": None})
        loop.epoch_limits = self.kept_epochs
        return self._fit(everything, loop, tested)

    def _loop(self, subfolder: str) -> Loop:
        options, trainer, is_first = self.job.options, self.job.trainer, process_rank() == 0
        # Loggers would go by a launcher's count of tasks, which may be unrelated runs.
        rank_zero_only.rank = process_rank()  # type: ignore[attr-defined]
        return Loop(
            options.seed,
            trainer,
            progress=is_first and trainer.enable_progress_bar,
            checkpoints=self.folder / CHECKPOINTS / subfolder,
            checkpoint_seconds=options.checkpoint_seconds
            if is_first and trainer.enable_checkpointing
            else None,
        )

    def _fit(self, fold: Fold, loop: Loop, init: Recommender | None) -> tuple[Recommender, float]:
        job, start = self.job, time.perf_counter()
        if process_rank() == 0:
            log.info("Training %s on %s: %s", job.recipe.name, self.device, fold.summary())
        recommender = shrinking_tiles(
            lambda: with_newcomers(fit_fold(job.recipe, fold, loop, self.device, job.exposure, init), fold)
        )
        return recommender, time.perf_counter() - start + loop.earlier_seconds
