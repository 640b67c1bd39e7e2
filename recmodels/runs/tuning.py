"""`recmodels tune`: Optuna searches a model's settings on the validation rows."""

import logging
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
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
from recmodels.runs.job import Job
from recmodels.runs.processes import plan_devices
from recmodels.runs.run import Interrupted, Result, run
from recmodels.settings import Settings, setting
from recmodels.training.board import Board
from recmodels.training.fitting import check_needs, fit_to_serve
from recmodels.training.loop import Loop

log = logging.getLogger(__name__)

_DONE = TrialState.COMPLETE, TrialState.PRUNED
_RANDOM_TRIALS = 6  # before the sampler goes by earlier results


class Tuning(Settings):
    trials: PositiveInt = setting(20, "How many settings are tried.")
    fixed: list[str] = setting([], "Settings that keep their given value, as in [model.rank].")


def tune(job: Job, tuning: Tuning, parent: Path = Path("runs")) -> Result | None:
    """The first trial has the job's own settings, and the second the defaults. Run again, it goes on."""
    require(job.trainer.has_one_device, "tune runs on one device. Set trainer.devices=1.")
    require(not job.options.init, "tune starts each trial afresh. Drop init=.")
    tables = data, test = job.read_data()
    for note in data.notes:
        log.info(note)
    partition = job.partitions(tables)[0]
    outer = partition.outer()
    check_needs(job.recipe, outer, data)
    for note in outer.notes:
        log.info(note)
    del outer
    fold = partition.inner()
    if fold is None:
        raise UserError(
            "tune needs validation rows. Use a split other than none, and raise split.validation."
        )
    predicts_ratings = job.recipe.family.learns_from != "clicks" and data.rows.ratings is not None
    objective = job.objective({"val/rmse": 0} if predicts_ratings else {})
    is_error = objective.endswith(("rmse", "mae"))
    space, defaults = _search_space(job, tuning.fixed, with_exposure=predicts_ratings and not is_error)

    folder = run_folder.given_or_new(job.options.output_dir, parent, f"tune-{job.recipe.name}")
    overwrite = job.options.overwrite and not job.options.resume
    with (
        run_folder.claimed(folder / "search", resume=not overwrite, overwrite=overwrite) as work,
        tile_budget(job.options.tile_bytes),
    ):
        identity = {"objective": objective, "fixed": tuning.fixed, "evaluation": job.evaluation.model_dump()}
        run_folder.check_identity(work, job.identity() | identity | run_folder.data_digests(data, test))
        study = _study(work / run_folder.CHECKPOINTS / "study.db", is_error, job.options.seed)
        for number, start in enumerate([{name: _value(job, name) for name in space}, defaults]):
            if number >= len(study.trials) and not any(
                trial.user_attrs.get("start") == start for trial in study.trials
            ):
                study.enqueue_trial(
                    {name: value for name, value in start.items() if _is_within(space[name], value)},
                    {"start": start},
                )
        device = plan_devices(job.trainer, shards_users=False)()
        try:
            while (done := len(study.get_trials(deepcopy=False, states=_DONE))) < tuning.trials:
                outcome = _try(
                    study,
                    space,
                    replace(job, exposure={"name": "none"}) if is_error else job,
                    fold,
                    objective,
                    device,
                    work,
                )
                log.info("Trial %d of %d: %s", done + 1, tuning.trials, outcome)
        except KeyboardInterrupt:
            raise Interrupted(f"Stopped. To go on, repeat the command with output_dir={folder}") from None
        trials = [
            {
                "trial": one.number,
                "state": one.state.name.lower(),
                objective: one.value,
                **one.user_attrs["settings"],
            }
            for one in study.get_trials(states=_DONE)
        ]
        require(study.get_trials(states=[TrialState.COMPLETE]), "No trial could be trained.")
        write_table(pd.DataFrame(trials), folder / "trials.csv")
        best = study.best_trial
        log.info("Best: %s %.4f with %s", objective, best.value, _shown(best.user_attrs["settings"]))
        options = job.options.model_copy(
            update={"output_dir": str(folder / "best"), "resume": False, "overwrite": True}
        )
        return run(replace(_with(job, best.user_attrs["settings"]), options=options), tables=tables)


def _search_space(
    job: Job, fixed: list[str], with_exposure: bool
) -> tuple[dict[str, BaseDistribution], dict[str, Any]]:
    """Each searched setting's range, and its default, by its name in the config."""
    space, defaults = {}, {}
    exposure = exposure_recipe(job.exposure["name"]) if with_exposure else None
    usual = {"model": job.recipe.family.Settings(), **({"exposure": exposure.settings} if exposure else {})}
    for group, settings in usual.items():
        for name, (values, when) in settings.search_space().items():
            if all(_value(job, f"{group}.{key}") == wanted for key, wanted in when.items()):
                space[f"{group}.{name}"], defaults[f"{group}.{name}"] = (
                    _distribution(values),
                    getattr(settings, name),
                )
    for name in fixed:
        if name not in space:
            raise unknown_name("searched setting", name, space)
        del space[name], defaults[name]
    require(space, f"{job.recipe.name} has no setting left to search.")
    return space, defaults


def _distribution(values: Any) -> BaseDistribution:
    if isinstance(values, list):
        return CategoricalDistribution(values)
    low, high = values
    return (IntDistribution if isinstance(low, int) else FloatDistribution)(low, high, log=low > 0)


def _study(path: Path, minimizes: bool, seed: int) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    storage = optuna.storages.RDBStorage(URL.create("sqlite", database=str(path)).render_as_string())
    study = optuna.create_study(
        storage=storage,
        study_name="tune",
        direction="minimize" if minimizes else "maximize",
        pruner=optuna.pruners.MedianPruner(n_startup_trials=4),
        load_if_exists=True,
    )
    for killed in study.get_trials(states=[TrialState.RUNNING]):
        study.tell(killed.number, state=TrialState.FAIL)
        study.enqueue_trial(
            killed.params, {key: value for key, value in killed.user_attrs.items() if key == "start"}
        )
    study.sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed + len(study.trials))
    return study


def _try(
    study: optuna.Study,
    space: dict[str, BaseDistribution],
    job: Job,
    fold: Fold,
    objective: str,
    device: torch.device,
    work: Path,
) -> str:
    """Run the next trial, and say how it went."""
    trial = study.ask(space)
    settings = trial.user_attrs.get("start", trial.params)  # a start may lie outside the ranges, or be null
    trial.set_user_attr("settings", settings)
    job = _with(job, settings)
    with closing(Board(work / run_folder.EVENTS / f"trial-{trial.number}")) as board:
        loop = Loop(
            job.options.seed,
            job.trainer,
            objective=job.stopping_objective,
            callbacks=[_Pruning(trial, objective)],
            loggers=[board.logger],
        )
        try:
            model = fit_to_serve(job.recipe, fold, loop, device, job.exposure)
        except (optuna.TrialPruned, UserError) as error:  # such as divergence
            study.tell(trial, state=TrialState.PRUNED)
            return f"{str(error) or 'pruned'} ({_shown(settings)})"
        assert fold.test is not None
        metrics = report(model, fold.test, job.evaluation, baselines=False).prefixed("val")
        if objective not in metrics:
            raise unknown_name("objective", objective, metrics)
        board.show_result(job.identity(), metrics, job.stopping_objective, varied=space)
    study.tell(trial, metrics[objective])
    return f"{objective} {metrics[objective]:.4f}, best {study.best_value:.4f} ({_shown(settings)})"


class _Pruning(Callback):
    """Ends a trial that is behind the median at the middle of a validated stage, or later."""

    def __init__(self, trial: optuna.Trial, objective: str) -> None:
        self.trial, self.objective, self.stages, self.tenths = trial, objective, 0, 0

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.stages, self.tenths = self.stages + 1, 4

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        tenths = 10 * module.progress.epochs // module.stage.epochs  # trials may differ in their epochs
        if self.objective in module.metrics and self.tenths < tenths < 10:
            self.tenths = tenths
            self.trial.report(module.metrics[self.objective], 10 * self.stages + tenths)
            if self.trial.should_prune():
                raise optuna.TrialPruned


def _value(job: Job, name: str) -> Any:
    group, _, key = name.partition(".")
    return job.resolved()[group][key]


def _is_within(distribution: BaseDistribution, value: Any) -> bool:
    if isinstance(distribution, CategoricalDistribution):
        return value in distribution.choices
    return isinstance(value, int | float) and distribution.low <= value <= distribution.high  # type: ignore[attr-defined]


def _with(job: Job, settings: Mapping[str, Any]) -> Job:
    own, exposure = (
        {name.removeprefix(group): value for name, value in settings.items() if name.startswith(group)}
        for group in ("model.", "exposure.")
    )
    plan = replace(job.recipe, settings=job.recipe.family.Settings(**job.recipe.settings.model_dump() | own))
    return replace(job, recipe=plan, exposure=job.exposure | exposure)


def _shown(settings: Mapping[str, Any]) -> str:
    return " ".join(
        f"{name}={value:.4g}"
        if isinstance(value, float)
        else f"{name}={'null' if value is None else str(value).lower()}"
        for name, value in settings.items()
    )
