"""`recmodels train`: Hydra composes the config, and each job becomes a run or a study."""

import logging
import math
import os
import re
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, InstantiationException
from hydra.types import RunMode
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from recmodels.cli.hydra_setup import for_hydra
from recmodels.cli.output import beside_yardsticks, print_table
from recmodels.errors import UserError, first_line, require, unknown_name
from recmodels.evaluation.verdict import losses_to_baselines
from recmodels.models.registry import CONF
from recmodels.runs.job import Job
from recmodels.runs.run import Result, run
from recmodels.timing import time_summary, timing_phases

log = logging.getLogger(__name__)


def compose_and_train(arguments: list[str], tunes: bool = False) -> None:
    # Hydra reads sys.argv, and so does Lightning to start DDP's processes; each must find its own form there.
    command_line = sys.argv
    failures: list[str] = []

    @hydra.main(str(CONF), "config", version_base="1.3")
    def job(config: DictConfig) -> float | None:
        sys.argv = command_line
        try:
            return train(config, tunes)
        except (UserError, OSError, OmegaConfBaseException) as error:  # a sweep's other jobs still run
            failures.append(f"{_sweep_subfolder()}: {error}" if _is_sweep() else str(error))
            return math.nan

    sys.argv = [command_line[0], *for_hydra(arguments)]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # makes Hydra raise errors, where it would print its own tracebacks
    try:
        job()
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(
            str(error).strip() or f"Hydra could not compose the config: {error.__cause__}"
        ) from error
    finally:
        sys.argv = command_line
    require(not failures, "\n".join(failures))


def train(config: DictConfig, tunes: bool = False) -> float | None:
    """Returns the run's objective, for Hydra's sweepers."""
    plain = cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))
    study, parent = plain.pop("experiment", None), Path("runs")
    if _is_sweep():
        parent = Path(HydraConfig.get().sweep.dir)
        if plain["output_dir"] and not OmegaConf.is_interpolation(config, "output_dir"):
            plain["output_dir"] = str(Path(plain["output_dir"], _sweep_subfolder()))
    tuning: dict[str, Any] = {key: plain.pop(key) for key in ("trials", "fixed") if tunes and key in plain}
    job = Job.of(plain, _with_objects(config.trainer))
    require(
        job.trainer.has_one_device or not _is_sweep(),
        "A sweep runs each job on one device. Set trainer.devices=1, or start the runs one by one.",
    )
    require(not (tunes and study), "tune searches one model's settings. Drop experiment=.")
    if study:
        from recmodels.studies.runner import run_study

        print_table(run_study(study, job, parent), study["name"])
        return None
    with timing_phases() as seconds:
        result = _tuned(job, tuning, parent) if tunes else run(job, parent)
    if result is None:
        return None
    _report(job, result, seconds)
    objective = job.objective(result.metrics)
    if job.options.objective and objective not in result.metrics:
        raise unknown_name(
            "objective", objective, [name for name in result.metrics if name.startswith("val/")]
        )
    return result.metrics.get(objective)


def _tuned(job: Job, tuning: dict[str, Any], parent: Path) -> Result | None:
    require(find_spec("optuna"), "tune needs Optuna: pip install 'recmodels[tune]', or pip install optuna.")
    from recmodels.runs.tuning import Tuning, tune

    return tune(job, Tuning(**tuning), parent)


def _with_objects(trainer: DictConfig) -> dict[str, Any]:
    """Build each `_target_`. Callbacks and loggers may come as a list, or as a mapping from any names."""
    if "" not in sys.path:
        sys.path.append("")  # a callback may be in a file of the current folder
    try:
        built = instantiate(trainer, _convert_="all")
    except InstantiationException as error:
        raise UserError(f"Cannot build a callback or a logger: {first_line(error)}") from error
    named = {
        key: list(built[key].values()) for key in ("callbacks", "logger") if isinstance(built.get(key), dict)
    }
    return built | named


def _is_sweep() -> bool:
    return HydraConfig.initialized() and HydraConfig.get().mode == RunMode.MULTIRUN


def _sweep_subfolder() -> str:
    """The job's number and swept values, as in `3-r_crbm-seed=1`. A resumed sweep gets the same names."""
    settings = HydraConfig.get()
    swept = {
        argument.lstrip("+").partition("=")[0]
        for argument in sys.argv
        if re.search(r"=[^\[{]*[,(]", argument)
    }
    values = [
        override.lstrip("+")
        for override in settings.overrides.task
        if override.lstrip("+").partition("=")[0] in swept
    ]
    return re.sub(r"[^\w.=-]+", "_", "-".join([str(settings.job.num), *values]).replace("model=", ""))[:100]


def _report(job: Job, result: Result, seconds: dict[str, float]) -> None:
    name = job.recipe.name
    print_table(beside_yardsticks(name, result.metrics), "Metrics")
    users = result.recommender.catalogue.users.texts[:2]
    print_table(result.recommender.recommend(users, k=5), "Sample recommendations")
    for sentence in losses_to_baselines(name, result.metrics, job.evaluation.lengths[0]):
        log.warning(sentence)
    log.info(time_summary(seconds))
    log.info("Saved. Next: recmodels recommend %s --all", shlex.quote(str(result.folder)))
