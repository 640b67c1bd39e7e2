"""One run: read, split, train, evaluate, train on everything, and fill the run folder."""

import json
import logging
import os
import shlex
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from recmodels.errors import require
from recmodels.evaluation.comparison import TEST_USERS
from recmodels.ops.memory import release_large_blocks_at_once
from recmodels.ops.tiles import tile_budget
from recmodels.runs import folder as run_folder
from recmodels.runs.fits import Fits
from recmodels.runs.folder import CONFIG, EVENTS, METRICS, MODEL
from recmodels.runs.job import Job, Tables
from recmodels.runs.lockstep import lockstep
from recmodels.runs.processes import is_first_process, plan_devices, release_other_processes
from recmodels.serving.recommender import Recommender
from recmodels.timing import phase
from recmodels.training.board import Board
from recmodels.training.fitting import check_needs, starting_model

log = logging.getLogger(__name__)

# Lightning starts a DDP run's other processes from the same command line. This tells them the folder.
_FOLDER_VARIABLE = "RECMODELS_RUN_FOLDER"
_WIDE_CATALOGUE = 30_000  # items


class Interrupted(KeyboardInterrupt):
    """A run was stopped by a signal. The message says how to go on."""


@dataclass(frozen=True)
class Result:
    folder: Path
    recommender: Recommender
    metrics: dict[str, float]


def run(job: Job, parent: Path = Path("runs"), tables: Tables | None = None) -> Result | None:
    """With no `output_dir`, the run gets a new folder in `parent`. DDP's other processes return None."""
    options, is_first = job.options, is_first_process(job.trainer)
    require(
        options.output_dir or not options.resume, "resume=true needs the output_dir of the run to go on with."
    )
    data, test = tables or job.read_data()
    for note in data.notes + (test.notes if test else ()) if is_first and not tables else ():
        log.info(note)

    if len(data.items) > _WIDE_CATALOGUE:
        release_large_blocks_at_once()

    with ExitStack() as stack:
        stack.enter_context(tile_budget(options.tile_bytes))
        init = starting_model(job.recipe, options.init, data) if options.init else None
        if init and is_first and job.split.kind != "none":
            log.info("Rows that %s has learned from are trained on, and never tested on.", options.init)
        partitions = job.partitions((data, test), init.catalogue if init else None)
        check_needs(job.recipe, partitions[0].whole(), data)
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
        fits = Fits(job, start_processes(), work, init)
        del data  # unless its rows were in order, the partitions have a copy of their own

        try:
            with lockstep(fits.device):
                if job.split.kind == "kfold":
                    numbered = enumerate(partitions, 1)
                    table = pd.DataFrame([fits.test(part, f"fold-{number}") for number, part in numbered])
                    metrics = {**table.mean().to_dict(), **table.std().dropna().add_suffix("_std").to_dict()}
                else:
                    metrics = fits.test(partitions[0])
                if options.refit and partitions[0].holds_rows_out:
                    metrics["refit_seconds"] = fits.refit(partitions[0].whole())
        except KeyboardInterrupt:
            where = shlex.quote(f"output_dir={folder}")
            raise Interrupted(f"Stopped. To go on, repeat the command with: resume=true {where}") from None
        release_other_processes()
        if not is_first or not (recommender := fits.latest):
            return None
        if job.trainer.logger is not False:
            with phase("TensorBoard"), closing(Board(work / EVENTS)) as board:
                board.show_model(recommender)
                settings = job.identity() | {"data": job.data["path"] or job.data["source"]}
                board.show_result(settings, metrics, job.stopping_objective)
        for logger in job.trainer.logger_list:
            logger.log_hyperparams(job.identity())
            logger.log_metrics(metrics, step=0)
            logger.finalize("success")
        with phase("saving"), run_folder.finishing(folder, work, [TEST_USERS]) as draft:
            recommender.save(draft / MODEL)
            run_folder.write_text(draft / CONFIG, job.to_yaml())
            if fits.users:
                fits.test_users().to_parquet(draft / TEST_USERS, index=False)
            run_folder.write_text(draft / METRICS, json.dumps(metrics, indent=2))
    return Result(folder, recommender, metrics)
