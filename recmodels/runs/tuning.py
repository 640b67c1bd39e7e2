"""Carries out `recmodels tune`, in which Optuna searches a model's settings on the validation rows.

Settings go by their dotted names in the config, such as `model.rank`. Each trial has two user attributes:
`settings` holds what it was trained with, and `start` holds its values if they were queued and not sampled.

A job holds a run's whole config. Its recipe is the model's class (`family`) with its settings. A model trains
in stages, each of which is one Lightning fit. A rating model may have an exposure model, which predicts
whether a user will rate an item at all.
"""

import logging
from collections.abc import Mapping
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import optuna
import pandas as pd
import torch
from lightning import Callback, Trainer
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState
from pydantic import PositiveInt
from sqlalchemy import URL

from recmodels.data.io.writing import write_table
from recmodels.data.preparation import Fold
from recmodels.errors import UserError, require, unknown_name
from recmodels.evaluation.report import report
from recmodels.models.exposure import exposure_recipe
from recmodels.ops.tiles import tile_budget
from recmodels.runs import folder as run_folder
from recmodels.runs.identity import check_identity, data_digests
from recmodels.runs.job import DataAndTest, Job
from recmodels.runs.notes import NoteFilter
from recmodels.runs.processes import plan_devices
from recmodels.runs.run import Interrupted, RunResult, run
from recmodels.settings import Settings, setting
from recmodels.training.board import Board
from recmodels.training.fitting import check_needs, fit_to_serve
from recmodels.training.headline import ERROR_METRICS
from recmodels.training.loop import Loop

log = logging.getLogger(__name__)

SearchSpace = dict[str, BaseDistribution]

_FINISHED_STATES = (TrialState.COMPLETE, TrialState.PRUNED)

# The sampler draws at random, and the pruner waits, for this many trials. The values are empirical: fewer
# leave more of a short search to be guided, but by less evidence.
_N_RANDOM_TRIALS = 6
_N_UNPRUNED_TRIALS = 4

_FIRST_PRUNED_TENTH = 5  # A trial is not judged before the middle of a stage.


class TuningSettings(Settings):
    trials: PositiveInt = setting(20, "The number of trials.")
    fixed: list[str] = setting([], "Settings that keep their given value, as in [model.rank].")


def tune(job: Job, tuning: TuningSettings, parent: Path = Path("runs")) -> RunResult | None:
    """Search for the best settings, and then make a run of them in the subfolder `best`.

    The first trial has the job's own settings, and the second the defaults. If the job's `output_dir` holds
    an earlier search, this continues it.
    """
    require(job.trainer.has_one_device, "tune runs on one device. Set trainer.devices=1.")
    require(not job.options.init, "tune starts each trial afresh. Drop init=.")
    tables = job.read_data()
    data, test = tables
    for note in data.notes + (test.notes if test else ()):
        log.info(note)
    note_filter = NoteFilter()  # This keeps the trials from repeating each other's INFO messages.
    fold = _validation_fold(job, tables, note_filter)

    predicts_ratings = job.recipe.family.learns_from != "clicks" and data.rows.ratings is not None
    objective = job.objective(predicts_ratings)
    is_rating_error = objective.endswith(ERROR_METRICS)
    # The exposure model only orders lists, so the trials need none if they are judged by a rating error.
    trial_job = replace(job, exposure={"name": "none"}) if is_rating_error else job
    space, defaults = _search_space(job, tuning.fixed, with_exposure=predicts_ratings and not is_rating_error)

    folder = run_folder.given_or_new(job.options.output_dir, parent, f"tune-{job.recipe.name}")
    overwrite = job.options.overwrite and not job.options.resume
    with (
        run_folder.claimed(folder / "search", resume=not overwrite, overwrite=overwrite) as work_folder,
        tile_budget(job.options.tile_bytes),  # limits the memory of each block of a large computation
    ):
        # A search may be continued only with the settings and the data that it began with.
        identity = {"objective": objective, "fixed": tuning.fixed, "evaluation": job.evaluation.model_dump()}
        check_identity(work_folder, job.identity() | identity | data_digests(data, test))
        database = work_folder / run_folder.CHECKPOINTS / "study.db"
        study = _open_study(database, minimizes=is_rating_error, seed=job.options.seed)
        given = {name: _setting_value(job, name) for name in space}
        _enqueue_starts(study, space, [given, defaults])
        get_device = plan_devices(job.trainer, shards_users=False)
        device = get_device()
        search = _Search(study, space, trial_job, fold, objective, device, work_folder)
        try:
            while search.n_finished() < tuning.trials:
                with note_filter.for_one_fit():
                    outcome = search.run_trial()
                log.info("Trial %d of %d: %s", search.n_finished(), tuning.trials, outcome)
        except KeyboardInterrupt:
            raise Interrupted(f"Stopped. To go on, repeat the command with output_dir={folder}") from None

        require(study.get_trials(states=[TrialState.COMPLETE]), "No trial could be trained.")
        write_table(search.table(), folder / "trials.csv")
        best_settings = study.best_trial.user_attrs["settings"]
        log.info("Best: %s %.4f with %s", objective, study.best_value, _as_overrides(best_settings))
        options = job.options.model_copy(
            update={"output_dir": str(folder / "best"), "resume": False, "overwrite": True}
        )
        best_job = replace(_with_settings(job, best_settings), options=options)
        return run(best_job, tables=tables, note_filter=note_filter)


@dataclass(frozen=True)
class _Search:
    """Runs the trials of a study. Each trains on `fold`, and is measured on that fold's held-out rows."""

    study: optuna.Study
    space: SearchSpace
    job: Job
    fold: Fold
    objective: str
    device: torch.device
    folder: Path

    def n_finished(self) -> int:
        return len(self.study.get_trials(deepcopy=False, states=_FINISHED_STATES))

    def run_trial(self) -> str:
        """Run the next trial, and return a line that says how it went."""
        trial = self.study.ask(self.space)
        # A starting value may be null or outside its range, so that Optuna has drawn another in its place.
        settings = trial.user_attrs.get("start", trial.params)
        trial.set_user_attr("settings", settings)
        job = _with_settings(self.job, settings)
        log_folder = self.folder / run_folder.TENSORBOARD / f"trial-{trial.number}"
        is_logged = job.trainer.logger is not False
        tensorboard = (
            closing(Board(log_folder, job.options.all_metrics, histograms=False))
            if is_logged
            else nullcontext()
        )
        with tensorboard as board:
            pruning = _Pruning(trial, self.objective)
            loop = Loop(
                job.options.seed,
                job.trainer,
                objective=job.stopping_objective,
                callbacks=[board, pruning] if board else [pruning],
                loggers=[board.logger] if board else [],
            )
            try:
                model = fit_to_serve(job.recipe, self.fold, loop, self.device, job.exposure)
            except (optuna.TrialPruned, UserError) as error:  # A trial that diverges raises a UserError.
                self.study.tell(trial, state=TrialState.PRUNED)
                return f"{str(error) or 'pruned'} ({_as_overrides(settings)})"
            assert self.fold.test is not None
            metrics = report(model, self.fold.test, job.evaluation, baselines=False).prefixed("val")
            if self.objective not in metrics:
                raise unknown_name("objective", self.objective, metrics)
            if board:
                board.show_result(job.identity(), metrics, job.stopping_objective, job.main_cutoff)
        value = metrics[self.objective]
        self.study.tell(trial, value)
        return f"{self.objective} {value:.4f}, best {self.study.best_value:.4f} ({_as_overrides(settings)})"

    def table(self) -> pd.DataFrame:
        """Return a row for each finished trial, with its result and its settings."""
        rows = []
        for trial in self.study.get_trials(states=_FINISHED_STATES):
            result = {"trial": trial.number, "state": trial.state.name.lower(), self.objective: trial.value}
            rows.append(result | trial.user_attrs["settings"])
        return pd.DataFrame(rows)


class _Pruning(Callback):
    """Ends a trial that is behind the median of the others in the second half of a validated stage.

    Trials may differ in their number of epochs, so they are compared at each tenth of a stage.
    """

    def __init__(self, trial: optuna.Trial, objective: str) -> None:
        self.trial = trial
        self.objective = objective
        self.n_stages = 0
        self.next_tenth = _FIRST_PRUNED_TENTH

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.n_stages += 1
        self.next_tenth = _FIRST_PRUNED_TENTH

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        tenth = 10 * module.progress.epochs // module.stage.epochs
        if self.objective in module.metrics and self.next_tenth <= tenth < 10:
            self.next_tenth = tenth + 1
            self.trial.report(module.metrics[self.objective], step=10 * self.n_stages + tenth)
            if self.trial.should_prune():
                raise optuna.TrialPruned


def _validation_fold(job: Job, tables: DataAndTest, note_filter: NoteFilter) -> Fold:
    """Check the data, print the notes on its split, and return the fold that holds out validation rows."""
    partition = job.partitions(tables)[0]  # Of k-fold cross-validation, a search uses only the first fold.
    tested_fold = partition.outer()  # This holds out the test rows. `inner` splits its training rows again.
    check_needs(job.recipe, tested_fold, tables[0])  # The model may need ratings or times, for example.
    with note_filter.for_one_fit():
        for note in tested_fold.notes:
            log.info(note)
    del tested_fold  # This frees its memory before the next fold is prepared.
    fold = partition.inner()
    if fold is None:
        raise UserError(
            "tune needs validation rows. Use a split other than none, and raise split.validation."
        )
    return fold


def _search_space(job: Job, fixed: list[str], with_exposure: bool) -> tuple[SearchSpace, dict[str, Any]]:
    """Return the distribution of each searched setting, and its default."""
    default_settings = {"model": job.recipe.family.Settings()}
    exposure = exposure_recipe(job.exposure["name"]) if with_exposure else None
    if exposure:
        default_settings["exposure"] = exposure.settings

    space = {}
    defaults = {}
    for section, settings in default_settings.items():
        for key, (values, conditions) in settings.search_space().items():
            # A setting may take effect only under others, as a learning rate does under one solver.
            if all(_setting_value(job, f"{section}.{other}") == value for other, value in conditions.items()):
                space[f"{section}.{key}"] = _distribution(values)
                defaults[f"{section}.{key}"] = getattr(settings, key)
    for name in fixed:
        if name not in space:
            raise unknown_name("searched setting", name, space)
        del space[name], defaults[name]
    require(space, f"{job.recipe.name} has no setting left to search.")
    return space, defaults


def _distribution(values: Any) -> BaseDistribution:
    """Turn a list of choices, or a pair of bounds, into a distribution. A positive range is log-uniform."""
    if isinstance(values, list):
        return CategoricalDistribution(values)
    low, high = values
    if isinstance(low, int):
        return IntDistribution(low, high, log=low > 0)
    return FloatDistribution(low, high, log=low > 0)


def _open_study(database: Path, minimizes: bool, seed: int) -> optuna.Study:
    """Create or load the study, and queue again any trial that was running when an earlier search stopped."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    url = URL.create("sqlite", database=str(database)).render_as_string()
    study = optuna.create_study(
        storage=optuna.storages.RDBStorage(url),
        study_name="tune",
        direction="minimize" if minimizes else "maximize",
        pruner=optuna.pruners.MedianPruner(n_startup_trials=_N_UNPRUNED_TRIALS),
        load_if_exists=True,
    )
    for stopped in study.get_trials(states=[TrialState.RUNNING]):
        study.tell(stopped.number, state=TrialState.FAIL)
        start = {"start": stopped.user_attrs["start"]} if "start" in stopped.user_attrs else {}
        study.enqueue_trial(stopped.params, start)
    # A continued search gets another seed, or it would repeat its first draws.
    study.sampler = optuna.samplers.TPESampler(
        n_startup_trials=_N_RANDOM_TRIALS, seed=seed + len(study.trials)
    )
    return study


def _enqueue_starts(study: optuna.Study, space: SearchSpace, starts: list[dict[str, Any]]) -> None:
    """Make `starts` the study's first trials, leaving out any that it has already."""
    for number, start in enumerate(starts):
        is_duplicate = any(trial.user_attrs.get("start") == start for trial in study.trials)
        if number >= len(study.trials) and not is_duplicate:
            in_range = {name: value for name, value in start.items() if _is_within(space[name], value)}
            study.enqueue_trial(in_range, {"start": start})


def _is_within(distribution: Any, value: Any) -> bool:
    if isinstance(distribution, CategoricalDistribution):
        return value in distribution.choices
    return isinstance(value, int | float) and distribution.low <= value <= distribution.high


def _setting_value(job: Job, name: str) -> Any:
    section, _, key = name.partition(".")
    return job.resolved()[section][key]


def _with_settings(job: Job, settings: Mapping[str, Any]) -> Job:
    sections = {"model": job.recipe.settings.model_dump(), "exposure": dict(job.exposure)}
    for name, value in settings.items():
        section, _, key = name.partition(".")
        sections[section][key] = value
    recipe = replace(job.recipe, settings=job.recipe.family.Settings(**sections["model"]))
    return replace(job, recipe=recipe, exposure=sections["exposure"])


def _as_overrides(settings: Mapping[str, Any]) -> str:
    """Return the settings as they would be typed on the command line."""
    words = []
    for name, value in settings.items():
        if isinstance(value, float):
            words.append(f"{name}={value:.4g}")
        elif value is None:
            words.append(f"{name}=null")
        else:
            words.append(f"{name}={str(value).lower()}")
    return " ".join(words)
