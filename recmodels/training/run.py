"""One run: read, split, train, evaluate, and fill the run folder."""

import json
import logging
import os
import shlex
import time
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from itertools import chain
from pathlib import Path

import pandas as pd
import torch
import yaml

from recmodels.data.preparation import Fold, folds
from recmodels.errors import require
from recmodels.evaluation.report import evaluate
from recmodels.ops.devices import shrinking_tiles
from recmodels.ops.shards import process_rank
from recmodels.ops.tiles import tile_budget
from recmodels.serving.recommender import Recommender
from recmodels.training import run_folder
from recmodels.training.board import Board
from recmodels.training.fitting import fit_fold
from recmodels.training.job import Job, flattened
from recmodels.training.loop import Loop, check_needs
from recmodels.training.processes import is_first_process, plan_devices
from recmodels.training.run_folder import CHECKPOINTS, CONFIG, EVENTS, METRICS, MODEL

log = logging.getLogger(__name__)

# Lightning starts a DDP run's other processes from the same command line. This tells them the folder.
_FOLDER_VARIABLE = "RECMODELS_RUN_FOLDER"
_OWN_TRAINER_KEYS = (
    "accelerator",
    "devices",
    "num_nodes",
    "strategy",
    "enable_progress_bar",
    "enable_checkpointing",
    "logger",
)


class Interrupted(KeyboardInterrupt):
    """A run was stopped by a signal. The message says how to go on."""


@dataclass(frozen=True)
class Result:
    folder: Path
    recommender: Recommender
    metrics: dict[str, float]


def loop_of(job: Job) -> Loop:
    require(job.trainer.get("strategy", "auto") in ("auto", "ddp"), "trainer.strategy must be auto or ddp.")
    options = {key: value for key, value in job.trainer.items() if key not in _OWN_TRAINER_KEYS}
    return Loop(job.options.seed, options, progress=job.trainer["enable_progress_bar"])


def run(job: Job, parent: Path = Path("runs")) -> Result | None:
    """With no `output_dir`, the run gets a new folder in `parent`. DDP's other processes return None."""
    model, options, loop = job.build_model(), job.options, loop_of(job)
    require(
        options.output_dir or not options.resume, "resume=true needs the output_dir of the run to go on with."
    )
    is_first = is_first_process(job.trainer)
    data, test = job.read_data(with_tags="tags" in model.needs)
    if is_first:
        for note in data.notes + (test.notes if test else ()):
            log.info(note)

    with ExitStack() as stack:
        stack.enter_context(tile_budget(options.tile_bytes))
        parts = folds(data, job.split, options.seed, test)
        first = next(parts)
        check_needs(model, first.training)
        start_processes = plan_devices(job.trainer, model.shards_users)
        if is_first:
            folder = run_folder.given_or_new(options.output_dir, parent, job.name)
            stack.enter_context(
                run_folder.claimed(folder, resume=options.resume, overwrite=options.overwrite)
            )
            run_folder.check_identity(folder, _identity(job) | run_folder.data_digests(data, test))
            if not (folder / CONFIG).exists():
                _write_config(job, folder)
            os.environ[_FOLDER_VARIABLE] = str(folder)
            log.info("Writing to %s. Watch with: tensorboard --logdir %s", folder, shlex.quote(str(folder)))
        else:
            folder = Path(os.environ.get(_FOLDER_VARIABLE) or options.output_dir or parent)
        runner = _Runner(job, loop, start_processes(), folder, stack)

        try:
            metrics = {}
            if job.split.kind == "kfold":
                scores = [
                    runner.train(fold, f"fold-{number}")[1]
                    for number, fold in enumerate(chain([first], parts), 1)
                ]
                metrics = _mean_and_spread(scores)
                first = next(folds(data))  # the saved model learns from every row
            recommender, own_metrics = runner.train(first)
        except KeyboardInterrupt:
            where = shlex.quote(f"output_dir={folder}")
            raise Interrupted(f"Stopped. To go on, repeat the command with: resume=true {where}") from None
        if not is_first:
            return None
        metrics = own_metrics | metrics
        recommender.save(folder / MODEL)
        _write_config(job, folder)
        run_folder.write_text(folder / METRICS, json.dumps(metrics, indent=2))
        if runner.board:
            runner.board.show_model(recommender)
            runner.board.show_result(
                _identity(job) | {"data": job.data["path"] or job.data["source"]}, metrics
            )
    return Result(folder, recommender, metrics)


@dataclass
class _Runner:
    """Trains and scores folds. Only the first process shows or writes anything."""

    job: Job
    loop: Loop
    device: torch.device
    folder: Path
    open_boards: ExitStack
    board: Board | None = None  # of the latest fold

    def train(self, fold: Fold, subfolder: str = "") -> tuple[Recommender, dict[str, float]]:
        job, is_first = self.job, process_rank() == 0
        if is_first and job.trainer["logger"]:
            self.board = self.open_boards.enter_context(closing(Board(self.folder / EVENTS / subfolder)))
        loop = replace(
            self.loop,
            progress=is_first and self.loop.progress,
            callbacks=[self.board] if self.board else [],
            checkpoints=self.folder / CHECKPOINTS / subfolder,
            checkpoint_seconds=job.options.checkpoint_seconds
            if is_first and job.trainer["enable_checkpointing"]
            else None,
        )
        if is_first:
            log.info("Training %s on %s: %s", job.name, self.device, fold.summary())

        start = time.perf_counter()
        recommender = shrinking_tiles(
            lambda: fit_fold(job.name, job.build_model(), fold, loop, self.device, job.options.exposure)
        )
        metrics = {"fit_seconds": time.perf_counter() - start}
        if is_first and fold.test:
            test = fold.test
            metrics = shrinking_tiles(lambda: evaluate(recommender, test, **asdict(job.evaluation))) | metrics
        return recommender, metrics


def _identity(job: Job) -> dict[str, object]:
    """The settings that shape the trained model. Those of the reader show in the data's digest instead."""
    config = job.resolved()
    return flattened({key: config[key] for key in ("model", "split", "seed", "exposure")})


def _write_config(job: Job, folder: Path) -> None:
    run_folder.write_text(
        folder / CONFIG, yaml.safe_dump(job.resolved(), sort_keys=False, allow_unicode=True)
    )


def _mean_and_spread(scores: list[dict[str, float]]) -> dict[str, float]:
    table = pd.DataFrame(scores)
    return {**table.mean().to_dict(), **table.std().dropna().add_suffix("_std").to_dict()}
