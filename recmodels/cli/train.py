"""Carries out `recmodels train` and `recmodels tune`. Hydra composes the config of each job of a sweep.

A job is a run, which trains, tests and saves one model; a hyperparameter search, if `tunes`; or a study,
which is a predefined comparison of models that the config's `experiment` selects.
"""

import math
import os
import re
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

from recmodels.cli.hydra_setup import hydra_arguments
from recmodels.cli.output import print_table
from recmodels.cli.summary import print_summary
from recmodels.errors import UserError, first_line, require, unknown_name
from recmodels.models.registry import CONF  # the folder of the YAML configs
from recmodels.runs.job import Job
from recmodels.runs.run import RunResult, run
from recmodels.timing import timing_phases

# A value is swept if it has a comma, or a call such as range(...), that is not inside a list or a mapping.
_SWEPT_VALUE = re.compile(r"=[^\[{]*[,(]")
_MAX_FOLDER_NAME_LENGTH = 100


def compose_and_train(arguments: list[str], tunes: bool = False) -> None:
    """Run each job that `arguments` describe. If some fail, raise their errors together at the end."""
    # Hydra parses sys.argv, so it must find the translated arguments there. Lightning starts DDP's other
    # processes from sys.argv, so it must find the original ones.
    command_line = sys.argv
    failures: list[str] = []

    @hydra.main(str(CONF), "config", version_base="1.3")
    def run_job(config: DictConfig) -> float | None:
        sys.argv = command_line
        try:
            return train(config, tunes)
        except (UserError, OSError, OmegaConfBaseException) as error:  # A sweep's other jobs still run.
            failures.append(f"{_sweep_subfolder()}: {error}" if _is_sweep() else str(error))
            return math.nan

    sys.argv = [command_line[0], *hydra_arguments(arguments)]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # This makes Hydra raise its errors instead of printing tracebacks.
    try:
        run_job()
    except (HydraException, OmegaConfBaseException) as error:
        message = str(error).strip() or f"Hydra could not compose the config: {error.__cause__}"
        raise UserError(message) from error
    finally:
        sys.argv = command_line
    require(not failures, "\n".join(failures))


def train(config: DictConfig, tunes: bool = False) -> float | None:
    """Carry out one job as a run, a search or a study. Return any objective's value, for Hydra's sweepers."""
    values = cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))
    experiment = values.pop("experiment", None)
    parent = Path("runs")  # A job with no output_dir gets a new folder in this one.
    if _is_sweep():
        parent = Path(HydraConfig.get().sweep.dir)
        # An output_dir such as runs/${seed} differs from job to job already.
        if values["output_dir"] and not OmegaConf.is_interpolation(config, "output_dir"):
            values["output_dir"] = str(Path(values["output_dir"], _sweep_subfolder()))
    tuning: dict[str, Any] = {}
    if tunes:  # `fixed` lists the settings that the search leaves at their given values.
        tuning = {key: values.pop(key) for key in ("trials", "fixed") if key in values}
    job = Job.from_config(values, _instantiate_trainer(config.trainer))
    require(
        job.trainer.has_one_device or not _is_sweep(),
        "A sweep runs each job on one device. Set trainer.devices=1, or start the runs one by one.",
    )
    require(not (tunes and experiment), "tune searches one model's settings. Drop experiment=.")

    if experiment:
        from recmodels.studies.runner import run_study

        print_table(run_study(experiment, job, parent), experiment["name"])
        return None
    with timing_phases() as seconds_by_phase:
        result = _tune(job, tuning, parent) if tunes else run(job, parent)
    if result is None:  # This is not the first process of a DDP run.
        return None
    print_summary(job, result, seconds_by_phase)

    # The objective is the name of the validation metric by which settings are chosen.
    objective = job.objective(predicts_ratings="val/rmse" in result.metrics)
    if job.options.objective and objective not in result.metrics:
        known = [name for name in result.metrics if name.startswith("val/")]
        raise unknown_name("objective", objective, known)
    return result.metrics.get(objective)


def _tune(job: Job, tuning: dict[str, Any], parent: Path) -> RunResult | None:
    require(find_spec("optuna"), "tune needs Optuna: pip install 'recmodels[tune]', or pip install optuna.")
    from recmodels.runs.tuning import TuningSettings, tune

    return tune(job, TuningSettings(**tuning), parent)


def _instantiate_trainer(trainer: DictConfig) -> dict[str, Any]:
    """Return the trainer settings with an object built for each `_target_`."""
    if "" not in sys.path:
        sys.path.append("")  # A callback may be defined in a file of the current folder.
    try:
        settings: dict[str, Any] = instantiate(trainer, _convert_="all")
    except InstantiationException as error:
        raise UserError(f"Cannot build a callback or a logger: {first_line(error)}") from error
    for key in "callbacks", "logger":
        if isinstance(settings.get(key), dict):  # They may come under names, as in trainer.callbacks.stop.
            settings[key] = list(settings[key].values())
    return settings


def _is_sweep() -> bool:
    return HydraConfig.initialized() and HydraConfig.get().mode == RunMode.MULTIRUN


def _sweep_subfolder() -> str:
    """Name a job by its number and swept values, as in `3-r_crbm-seed=1`, which a resumed sweep repeats.

    A swept model, here `r_crbm`, appears without its key.
    """
    hydra_config = HydraConfig.get()
    swept_keys = {_key_of(argument) for argument in sys.argv if _SWEPT_VALUE.search(argument)}
    swept = [
        override.lstrip("+") for override in hydra_config.overrides.task if _key_of(override) in swept_keys
    ]
    name = "-".join([str(hydra_config.job.num), *swept]).replace("model=", "")
    return re.sub(r"[^\w.=-]+", "_", name)[:_MAX_FOLDER_NAME_LENGTH]


def _key_of(override: str) -> str:
    return override.lstrip("+").partition("=")[0]
