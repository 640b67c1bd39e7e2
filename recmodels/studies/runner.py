"""Running a study: check the job, measure each arm on each fold, and fill the folder."""

import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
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
from recmodels.studies.definitions import STUDIES
from recmodels.studies.plan import Arm
from recmodels.studies.trial import Trial
from recmodels.training.fitting import check_needs
from recmodels.training.loop import Loop

log = logging.getLogger(__name__)


def run_study(study: Mapping[str, Any], job: Job, parent: Path = Path("runs")) -> pd.DataFrame:
    """From the `experiment` config, write NAME.csv, NAME_METRIC.png and NAME.yaml, and return a summary."""
    name, options = study.get("name"), job.options
    require(name, "experiment.KEY=... changes a study. Choose one with experiment=NAME.")
    if name not in STUDIES:
        raise unknown_name("experiment", str(name), STUDIES)
    definition = STUDIES[name]
    arms, grid = definition.plan(study)
    _refuse_what_only_runs_use(job)
    if "split" in study and not job.data["test_path"]:
        job = replace(job, split=Split(**job.split.model_dump() | {"kind": study["split"]}))

    with ExitStack() as stack:
        stack.enter_context(tile_budget(options.tile_bytes))
        trials = _trials(job, with_tags=any("tags" in arm.recipe().needs for arm in arms))
        first = next(trials)
        arms = _supported(arms, first)
        skipped = _report_skips(first, anything_left=bool(arms))
        folder = run_folder.given_or_new(options.output_dir, parent, name)
        table, config = folder / f"{name}.csv", folder / f"{name}.yaml"
        stack.enter_context(run_folder.claimed(folder, resume=False, overwrite=options.overwrite))
        require(
            options.overwrite or not table.exists(),
            f"{folder} holds a finished {name} study. Choose another output_dir, or set overwrite=true.",
        )

        log.info("Running %s on %s: %s", name, first.device, first.fold.summary())
        rows = []
        for number, trial in enumerate(chain([first], trials), 1):
            for arm in _with_progress(arms, f"fold {number}" if job.split.kind == "kfold" else name, trial):
                with trial.skipping(arm):
                    definition.measure(trial, arm, **grid)
            rows += [{"fold": number} | row for row in trial.rows]
            skipped += _report_skips(trial, anything_left=bool(rows))

        results = pd.DataFrame(rows)
        means = figures.over_folds(results, definition.axis)
        for metric in definition.metrics:
            title = f"{definition.title}\n{_data_label(job)}"
            figures.save(means, definition.axis, metric, title, folder / f"{name}_{metric}.png")
        run_folder.write_text(config, _resolved(study, job, arms, definition.axis, skipped))
        write_table(results, table)  # last, since it marks the study as finished
    log.info("Wrote %s, and figures beside it.", table)
    return figures.summary(means, definition.axis, definition.metrics[0])


def _refuse_what_only_runs_use(job: Job) -> None:
    defaults = yaml.safe_load((CONF / "config.yaml").read_bytes())
    require(
        job.recipe == recipe("svdpp"),
        "A study chooses its own models, so model= and model.KEY= do not apply. "
        "Use experiment.models=[...], experiment.paper.KEY= and experiment.ours.KEY=.",
    )
    require(
        job.trainer.has_one_device,
        "A study runs on one device. Set trainer.devices=1 and trainer.num_nodes=1.",
    )
    for key in "resume", "checkpoint_seconds":
        require(getattr(job.options, key) == defaults[key], f"A study keeps no checkpoints. Drop {key}=.")
    require(
        job.exposure in [exposure_config(exposure_recipe(name)) for name in ("auto", "none")],
        "A study chooses its own exposure model. Drop exposure=.",
    )
    require(not job.options.repeats, "A study has its paper's protocol. Drop repeats=true.")
    require(job.evaluation == Evaluation(), "A study has its paper's metrics. Drop the evaluation settings.")


def _trials(job: Job, with_tags: bool) -> Iterator[Trial]:
    loop = Loop(job.options.seed, job.trainer, job.trainer.enable_progress_bar)
    device = plan_devices(job.trainer, shards_users=False)()
    data, test = job.read_data(with_tags)
    for number, fold in enumerate(folds(data, job.split, job.options.seed, test)):
        require(fold.test, "A study needs test rows. Set data.test_path, or a split that holds some out.")
        assert fold.test is not None
        notes = chain(data.notes, test.notes if test else (), fold.notes, *fold.side_notes.values())
        for note in () if number else notes:
            log.info(note)
        yield Trial(fold, fold.test, loop, device)


def _supported(arms: Sequence[Arm], trial: Trial) -> list[Arm]:
    """The arms whose needs the data meets."""
    kept = []
    for arm in arms:
        with trial.skipping(arm):
            check_needs(arm.recipe(), trial.fold)
            kept.append(arm)
    return kept


def _report_skips(trial: Trial, anything_left: bool) -> list[str]:
    """Tell the user what was skipped since the last report."""
    by_reason: dict[str, list[str]] = {}
    for what, reason in trial.skipped.items():
        by_reason.setdefault(reason, []).append(what)
    trial.skipped.clear()
    notes = [f"{', '.join(skipped)}: {reason}" for reason, skipped in by_reason.items()]
    require(anything_left, "\n".join(["Nothing in this study can run on this data.", *notes]))
    for note in notes:
        log.warning("Skipped %s", note)
    return notes


def _with_progress(arms: Sequence[Arm], title: str, trial: Trial) -> Iterator[Arm]:
    with tqdm(
        total=len(arms), desc=title, unit="model", file=sys.stderr, disable=not trial.loop.progress
    ) as bar:
        for arm in arms:
            bar.set_postfix_str(str(arm))
            yield arm
            bar.update()


def _data_label(job: Job) -> str:
    path, test_path, source = job.data["path"], job.data["test_path"], job.data["source"]
    data = Path(path).name if path else "generated data" if source == "demo" else source
    return printable(
        f"{data}, tested on {Path(test_path).name}" if test_path else f"{data}, {job.split.kind} split"
    )


def _resolved(study: Mapping[str, Any], job: Job, arms: Sequence[Arm], axis: str, skipped: list[str]) -> str:
    used = ("data", "split", "trainer", "seed", "tile_mb")
    config = {"experiment": dict(study)} | {key: job.resolved()[key] for key in used}
    config["models"] = {
        str(arm): {key: value for key, value in arm.recipe().settings if key != axis} for arm in arms
    }
    return yaml.safe_dump(config | {"skipped": skipped}, sort_keys=False, allow_unicode=True)
