"""Runs a study: it checks the job, measures each arm on each fold, and writes the results to a folder.

A study is an experiment on a set of models, such as one from the paper that published them. An *arm* is one
model under its paper's settings or under this library's ("ours"). The *grid* holds the values at which each
arm is measured, and the study's *axis* is the column of the results that its figures run along.
A *recipe* is a model's name, class and settings, from which the model can be built.
"""

import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd
import yaml
from tqdm import tqdm

from recmodels.data.io.writing import printable, write_table
from recmodels.data.preparation import folds
from recmodels.data.splits import Split
from recmodels.errors import require, unknown_name
from recmodels.evaluation.report import Evaluation
from recmodels.models.exposure import exposure_config, exposure_recipe
from recmodels.models.registry import CONF, recipe
from recmodels.ops.tiles import tile_budget
from recmodels.runs import folder as run_folder
from recmodels.runs.job import Job
from recmodels.runs.processes import plan_devices
from recmodels.studies import figures
from recmodels.studies.definitions import STUDIES, Study
from recmodels.studies.fold import StudyFold
from recmodels.studies.plan import Arm
from recmodels.training.fitting import check_needs
from recmodels.training.loop import Loop

log = logging.getLogger(__name__)

_USED_JOB_KEYS = ("data", "split", "trainer", "seed", "tile_mb")  # A study's saved config keeps these.


def run_study(experiment: Mapping[str, Any], job: Job, parent: Path = Path("runs")) -> pd.DataFrame:
    """Run a study, and write NAME.csv, NAME_METRIC.png and NAME.yaml.

    Args:
        experiment: The `experiment` section of the config, which names the study and gives its grid.
        job: The rest of the config, such as the data, the split and the trainer.
        parent: The folder in which a new one is made, if the job has no `output_dir`.

    Returns:
        A short table of the study's first metric.
    """
    name = experiment.get("name")
    require(name, "experiment.KEY=... changes a study. Choose one with experiment=NAME.")
    if name not in STUDIES:
        raise unknown_name("experiment", str(name), STUDIES)
    study = STUDIES[name]
    arms, grid = study.plan(experiment)
    _refuse_run_only_settings(job)
    if "split" in experiment and not job.data["test_path"]:
        split_settings = job.split.model_dump() | {"kind": experiment["split"]}
        job = replace(job, split=Split(**split_settings))
    options = job.options

    with tile_budget(options.tile_bytes):  # This limits the memory of each block of a large computation.
        # The first fold shows which arms the data supports, before any folder is made.
        needs_tags = any("tags" in arm.recipe().needs for arm in arms)
        study_folds = _study_folds(job, needs_tags)
        first_fold = next(study_folds)
        arms = _supported_arms(arms, first_fold)
        skipped = _report_skips(first_fold, is_anything_left=bool(arms))

        folder = run_folder.given_or_new(options.output_dir, parent, name)
        table_path = folder / f"{name}.csv"
        # This locks the folder, so that no other run writes in it.
        with run_folder.claimed(folder, resume=False, overwrite=options.overwrite):
            require(
                options.overwrite or not table_path.exists(),
                f"{folder} holds a finished {name} study. Choose another output_dir, or set overwrite=true.",
            )
            log.info("Running %s on %s: %s", name, first_fold.device, first_fold.data.summary())
            rows = []
            for number, fold in enumerate(chain([first_fold], study_folds), start=1):
                progress_title = f"fold {number}" if job.split.kind == "kfold" else name
                _measure_arms(study, arms, grid, fold, progress_title)
                rows += [{"fold": number} | row for row in fold.results]
                skipped += _report_skips(fold, is_anything_left=bool(rows))

            results = pd.DataFrame(rows)
            means = figures.mean_over_folds(results, study.axis)
            title = f"{study.title}\n{_data_label(job)}"
            for metric in study.metrics:
                figures.save(means, study.axis, metric, title, folder / f"{name}_{metric}.png")
            config = _resolved_config(experiment, job, arms, study.axis, skipped)
            run_folder.write_text(folder / f"{name}.yaml", config)
            write_table(results, table_path)  # The table comes last, since it marks the study as finished.
    log.info("Wrote %s, and figures beside it.", table_path)
    return figures.summary(means, study.axis, study.metrics[0])


def _refuse_run_only_settings(job: Job) -> None:
    """Raise an error if a setting that a study would ignore differs from its default."""
    defaults = yaml.safe_load((CONF / "config.yaml").read_bytes())
    require(
        job.recipe == recipe("svdpp"),  # This is the default model, with its default settings.
        "A study chooses its own models, so model= and model.KEY= do not apply. "
        "Use experiment.models=[...], experiment.paper.KEY= and experiment.ours.KEY=.",
    )
    require(
        job.trainer.has_one_device,
        "A study runs on one device. Set trainer.devices=1 and trainer.num_nodes=1.",
    )
    for key in "resume", "checkpoint_seconds":
        require(getattr(job.options, key) == defaults[key], f"A study keeps no checkpoints. Drop {key}=.")
    # An exposure model is trained beside a rating model, and predicts which items a user will rate at all.
    require(
        job.exposure in [exposure_config(exposure_recipe(name)) for name in ("auto", "none")],
        "A study chooses its own exposure model. Drop exposure=.",
    )
    # With `repeats`, the items that a user already has are also learned, tested and recommended.
    require(not job.options.repeats, "A study has its paper's protocol. Drop repeats=true.")
    require(job.evaluation == Evaluation(), "A study has its paper's metrics. Drop the evaluation settings.")


def _study_folds(job: Job, needs_tags: bool) -> Iterator[StudyFold]:
    """Read the data, and yield its folds one at a time."""
    loop = Loop(job.options.seed, job.trainer, job.trainer.enable_progress_bar)
    choose_device = plan_devices(job.trainer, shards_users=False)
    device = choose_device()
    data, test = job.read_data(needs_tags)
    for index, fold in enumerate(folds(data, job.split, job.options.seed, test)):
        require(fold.test, "A study needs test rows. Set data.test_path, or a split that holds some out.")
        assert fold.test is not None
        if index == 0:
            # Notes are remarks for the user. Side notes say how much of each side table training may use.
            test_notes = test.notes if test else ()
            for note in chain(data.notes, test_notes, fold.notes, *fold.side_notes.values()):
                log.info(note)
        yield StudyFold(fold, fold.test, loop, device)


def _supported_arms(arms: Sequence[Arm], fold: StudyFold) -> list[Arm]:
    """Return the arms whose needs, such as tags or times, the data meets. The rest are noted as skipped."""
    supported = []
    for arm in arms:
        with fold.skipping_unsupported(arm):
            check_needs(arm.recipe(), fold.data)
            supported.append(arm)
    return supported


def _measure_arms(
    study: Study, arms: Sequence[Arm], grid: Mapping[str, list[Any]], fold: StudyFold, progress_title: str
) -> None:
    with tqdm(
        total=len(arms), desc=progress_title, unit="model", file=sys.stderr, disable=not fold.loop.progress
    ) as bar:
        for arm in arms:
            bar.set_postfix_str(str(arm))
            with fold.skipping_unsupported(arm):
                study.measure(fold, arm, **grid)
            bar.update()


def _report_skips(fold: StudyFold, is_anything_left: bool) -> list[str]:
    """Log and return what was skipped since the last report. If nothing is left to run, raise an error."""
    skipped_by_reason: dict[str, list[str]] = {}
    for what, reason in fold.skipped.items():
        skipped_by_reason.setdefault(reason, []).append(what)
    fold.skipped.clear()
    notes = [f"{', '.join(skipped)}: {reason}" for reason, skipped in skipped_by_reason.items()]
    require(is_anything_left, "\n".join(["Nothing in this study can run on this data.", *notes]))
    for note in notes:
        log.warning("Skipped %s", note)
    return notes


def _data_label(job: Job) -> str:
    """Describe the data and its split, for the title of a figure."""
    if job.data["path"]:
        data = Path(job.data["path"]).name
    elif job.data["source"] == "demo":
        data = "generated data"
    else:
        data = job.data["source"]
    test_path = job.data["test_path"]
    split = f"tested on {Path(test_path).name}" if test_path else f"{job.split.kind} split"
    return printable(f"{data}, {split}")


def _resolved_config(
    experiment: Mapping[str, Any], job: Job, arms: Sequence[Arm], axis: str, skipped: list[str]
) -> str:
    """Return the YAML that records the study's config, every model's settings, and what was skipped."""
    job_config = job.resolved()
    config: dict[str, Any] = {"experiment": dict(experiment)}
    config |= {key: job_config[key] for key in _USED_JOB_KEYS}
    config["models"] = {
        str(arm): {key: value for key, value in arm.recipe().settings if key != axis} for arm in arms
    }
    config["skipped"] = skipped
    return yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
