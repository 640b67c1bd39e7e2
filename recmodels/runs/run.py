"""Carries out one run: it reads and splits the data, trains, evaluates, refits, and fills the run folder.

To refit is to train once more on the `whole` table, including its test rows. Checkpoints and logs go to the
*work folder*. That is the run folder itself, or a subfolder if the run is to overwrite a finished one.
"""

import json
import logging
import os
import shlex
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from recmodels.data.preparation import Partition
from recmodels.errors import require
from recmodels.evaluation.comparison import TEST_USERS
from recmodels.ops.memory import release_large_blocks_at_once
from recmodels.ops.tiles import tile_budget
from recmodels.runs import folder as run_folder
from recmodels.runs.fits import Fits
from recmodels.runs.folder import CONFIG, METRICS, MODEL, TENSORBOARD
from recmodels.runs.identity import check_identity, data_digests
from recmodels.runs.job import DataAndTest, Job
from recmodels.runs.lockstep import lockstep
from recmodels.runs.notes import NoteFilter
from recmodels.runs.processes import is_first_process, plan_devices, stop_watching_processes
from recmodels.serving.recommender import Recommender
from recmodels.timing import phase
from recmodels.training.board import Board
from recmodels.training.fitting import check_needs, load_initial_model

log = logging.getLogger(__name__)

# Lightning starts a DDP run's other processes from the same command line. This tells them the folder.
_FOLDER_VARIABLE = "RECMODELS_RUN_FOLDER"

# Large computations are done in chunks of rows, called tiles. With more items than this, a freed tile goes
# straight back to the system, which saves memory and costs a little time. The threshold is empirical.
_MANY_ITEMS = 30_000


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run. The message says how to resume it."""


@dataclass(frozen=True)
class RunResult:
    folder: Path
    recommender: Recommender
    metrics: dict[str, float]


def run(
    job: Job,
    parent: Path = Path("runs"),
    tables: DataAndTest | None = None,
    note_filter: NoteFilter | None = None,
) -> RunResult | None:
    """Train, test and save the job's model.

    Args:
        job: The run's settings.
        parent: Where the run gets a new folder, if the job has no `output_dir`.
        tables: The job's data, if the caller has read it and printed the notes (INFO messages) on it.
        note_filter: It remembers the notes of any fits that the caller has made, so they are not repeated.

    Returns:
        The result, or None in any process of a DDP run but the first.
    """
    options = job.options
    is_first = is_first_process(job.trainer)
    require(
        options.output_dir or not options.resume, "resume=true needs the output_dir of the run to resume."
    )
    data, test = tables or job.read_data()
    if is_first and not tables:
        for note in data.notes + (test.notes if test else ()):
            log.info(note)
    if len(data.items) > _MANY_ITEMS:
        release_large_blocks_at_once()

    with ExitStack() as stack:
        stack.enter_context(tile_budget(options.tile_bytes))

        # Everything is checked before the folder is made, so that a mistake leaves nothing behind.
        warm_start = load_initial_model(job.recipe, options.init, data) if options.init else None
        if warm_start and is_first and job.split.kind != "none":
            log.info("Rows that %s has learned from are trained on, and never tested on.", options.init)
        # A trained model's `catalogue` has its ids and the log of the events that it has learned from.
        partitions = job.partitions((data, test), warm_start.catalogue if warm_start else None)
        # The job's `recipe` is the model's class (its `family`) and settings. The data must suit it.
        check_needs(job.recipe, partitions[0].whole(), data)
        # Only a model that can shard its users among processes gets more than one device.
        start_processes = plan_devices(job.trainer, job.recipe.family.shards_users)

        if is_first:
            folder = run_folder.given_or_new(options.output_dir, parent, job.recipe.name)
            folder_lock = run_folder.claimed(folder, resume=options.resume, overwrite=options.overwrite)
            work_folder = stack.enter_context(folder_lock)
            # A resumed run must keep its data, and its `identity`: the settings that decide the model.
            check_identity(work_folder, job.identity() | data_digests(data, test))
            if not (work_folder / CONFIG).exists():
                run_folder.write_text(work_folder / CONFIG, job.to_yaml())
            os.environ[_FOLDER_VARIABLE] = str(work_folder)
            log.info("Writing to %s. Watch with: tensorboard --logdir %s", folder, shlex.quote(str(folder)))
        else:
            folder = Path(options.output_dir or parent)
            work_folder = Path(os.environ.get(_FOLDER_VARIABLE) or run_folder.find_work_folder(folder))
        fits = Fits(job, start_processes(), work_folder, warm_start, note_filter or NoteFilter())
        del data  # The partitions have a sorted copy of its rows, unless those were sorted already.

        try:
            with lockstep(fits.device):  # The processes of a DDP run enter and leave this block together.
                metrics = _fit_and_measure(fits, partitions)
        except KeyboardInterrupt:
            output_dir = shlex.quote(f"output_dir={folder}")
            advice = f"Stopped. To go on, repeat the command with: resume=true {output_dir}"
            raise Interrupted(advice) from None
        stop_watching_processes()  # From here on, the exit of another GPU's process must not end this one.
        recommender = fits.latest
        if not is_first or not recommender:
            return None

        _log_result(job, recommender, metrics, work_folder)
        # The results are written to a draft folder, and then replace any earlier ones atomically.
        results = run_folder.writing_results(folder, work_folder, optional_files=[TEST_USERS])
        with phase("saving"), results as draft:
            recommender.save(draft / MODEL)
            run_folder.write_text(draft / CONFIG, job.to_yaml())
            if fits.user_metrics:  # The file TEST_USERS has the metrics of each test user.
                fits.test_users().to_parquet(draft / TEST_USERS, index=False)
            run_folder.write_text(draft / METRICS, json.dumps(metrics, indent=2))
    return RunResult(folder, recommender, metrics)


def _fit_and_measure(fits: Fits, partitions: list[Partition]) -> dict[str, float]:
    """Make all the run's fits, and return its metrics. Over k folds they are means, each with a `_std`."""
    if fits.job.split.kind == "kfold":
        by_fold = pd.DataFrame(
            [fits.validate_and_test(part, f"fold-{number}") for number, part in enumerate(partitions, 1)]
        )
        deviations = by_fold.std().dropna().add_suffix("_std")
        metrics = by_fold.mean().to_dict() | deviations.to_dict()
    else:
        metrics = fits.validate_and_test(partitions[0])
    if fits.job.options.refit and partitions[0].holds_rows_out:
        metrics["refit_seconds"] = fits.refit(partitions[0].whole())
    return metrics


def _log_result(job: Job, recommender: Recommender, metrics: dict[str, float], work_folder: Path) -> None:
    """Give the settings and final metrics to TensorBoard, and to the user's own loggers."""
    if job.trainer.logger is not False:
        settings = job.identity() | {"data": job.data["path"] or job.data["source"]}
        with (
            phase("TensorBoard"),
            closing(Board(work_folder / TENSORBOARD, job.options.all_metrics)) as board,
        ):
            board.show_model(recommender)
            board.show_result(settings, metrics, job.stopping_objective, job.main_cutoff)
    for logger in job.trainer.logger_list:
        logger.log_hyperparams(job.identity())
        logger.log_metrics(metrics, step=0)
        logger.finalize("success")
