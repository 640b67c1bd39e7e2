"""Decides which of a user's Lightning callbacks join each stage of a model.

A stage is not Lightning's fit or test stage. It is one of the solvers that train a model in turn, each with
its own epochs, and its name is the prefix of its metrics.
"""

import logging

import torch
from lightning import Callback
from lightning.pytorch.callbacks import EarlyStopping

from recmodels.errors import UserError, require
from recmodels.training.validation import Validator

log = logging.getLogger(__name__)


def monitored_metric(callback: Callback) -> str | None:
    """Return the metric that a callback such as `EarlyStopping` or `ModelCheckpoint` follows, if any."""
    return getattr(callback, "monitor", None)


class UserCallbacks:
    """A callback that monitors `STAGE/METRIC` or `val/METRIC` joins only the stages that log that metric.

    In any other stage it would fail. Every other callback joins all the stages.
    """

    def __init__(self, callbacks: list[Callback], validator: Validator | None) -> None:
        self.callbacks = callbacks
        self.unlogged_metrics = set(filter(None, map(monitored_metric, callbacks)))
        for metric in self.unlogged_metrics:
            if metric.startswith("val/"):
                _require_validated(metric, validator)

    def for_stage(self, stage_name: str, is_validated: bool) -> list[Callback]:
        """Return the callbacks that join a stage, with any early stopping reset."""
        prefixes = (f"{stage_name}/", "val/") if is_validated else (f"{stage_name}/",)
        self.unlogged_metrics = {name for name in self.unlogged_metrics if not name.startswith(prefixes)}
        joining = []
        for callback in self.callbacks:
            metric = monitored_metric(callback)
            if not metric or "/" not in metric or metric.startswith(prefixes):
                joining.append(callback)
                if isinstance(callback, EarlyStopping):
                    _reset(callback)
        return joining

    def warn_of_unlogged_metrics(self) -> None:
        """Warn of each callback that has joined no stage. Call this after the last stage."""
        for metric in self.unlogged_metrics:
            if "/" in metric:
                log.warning("A callback monitors %s, which no stage of this model logs.", metric)


def _require_validated(metric: str, validator: Validator | None) -> None:
    if validator is None:
        raise UserError(
            f"A callback monitors {metric}, but there are no validation rows. "
            "Pass validation= to fit, or raise split.validation."
        )
    require(
        metric in validator.names,
        f"A callback monitors {metric}, but this model logs {' and '.join(validator.names)}.",
    )


def _reset(early_stopping: EarlyStopping) -> None:
    """Forget an earlier stage's best score, by which the next stage must not be judged."""
    early_stopping.wait_count = 0
    early_stopping.best_score = torch.tensor(torch.inf if early_stopping.mode == "min" else -torch.inf)
