"""Prints the end of a run: its main results beside the best baseline, sample lists, and where the rest is.

The headline metrics are the few main ones: RMSE, MAE, and NDCG, recall and hit rate at `job.main_cutoff`.
"""

import logging
import shlex
from collections.abc import Mapping

import pandas as pd

from recmodels.cli.output import print_table
from recmodels.evaluation.verdict import losses_to_baselines
from recmodels.runs.folder import METRICS
from recmodels.runs.job import Job
from recmodels.runs.run import RunResult
from recmodels.timing import time_summary
from recmodels.training.headline import BASELINES, best_baseline, headline_metrics

log = logging.getLogger(__name__)

_N_SAMPLE_USERS = 2
_SAMPLE_LIST_LENGTH = 5


def print_summary(job: Job, result: RunResult, seconds_by_phase: dict[str, float]) -> None:
    model_name = job.recipe.name
    metrics = result.metrics
    if job.options.all_metrics:
        print_table(full_table(model_name, metrics), "All metrics")
    # If no test row is left to score, the validation rows are all that there is to go by.
    for prefix, title in ("test", "Results on the test rows"), ("val", "Results on the validation rows"):
        table = headline_table(model_name, metrics, job.main_cutoff, prefix)
        if not table.empty:
            print_table(table, title)
            break
    user_ids = result.recommender.catalogue.users.strings[:_N_SAMPLE_USERS]
    print_table(result.recommender.recommend(user_ids, k=_SAMPLE_LIST_LENGTH), "Sample recommendations")

    for sentence in losses_to_baselines(model_name, metrics, job.main_cutoff):
        log.warning(sentence)
    hint = "" if job.options.all_metrics else " To print them all after a run, add all_metrics=true."
    log.info("Every metric is in %s.%s", result.folder / METRICS, hint)
    log.info(time_summary(seconds_by_phase))
    log.info("Saved. Next: recmodels recommend %s --all", shlex.quote(str(result.folder)))


def headline_table(model_name: str, metrics: Mapping[str, float], k: int, prefix: str) -> pd.DataFrame:
    """Return a row for each headline metric, with the model's value and that of the best baseline.

    A run with `repeats=true` may recommend items that a user already has. Its table also has the model's
    values on those repeats alone, and on the items that are new to the user alone.
    """
    rows = []
    for metric in headline_metrics(metrics, k, prefix):
        row = {"metric": metric, model_name: _format(metrics, f"{prefix}/{metric}")}
        baseline = best_baseline(metrics, metric, prefix)
        if baseline:
            value = _format(metrics, f"{prefix}/{baseline}/{metric}")
            row["best baseline"] = f"{value} ({BASELINES[baseline]})"
        for part, heading in ("repeats", "on repeats"), ("new", "on new items"):
            if f"{prefix}/{part}/{metric}" in metrics:
                row[heading] = _format(metrics, f"{prefix}/{part}/{metric}")
        rows.append(row)
    return pd.DataFrame(rows)


def full_table(model_name: str, metrics: Mapping[str, float]) -> pd.DataFrame:
    """Return a row for each metric, and columns for the model, for parts of its result and for baselines."""
    headings = {  # by the part of a metric's key before its last slash
        "test": model_name,
        "val": "on validation rows",
        "test/known_users": "known users",
        "test/new_users": "new users",
        "test/repeats": "repeats",
        "test/new": "new items",
        "test/by_rating": "by rating",  # lists that are ordered by predicted rating alone
        "test/bias": "bias baseline",
        "test/popular": "popularity baseline",
        "test/trending": "trending baseline",
        "test/history": "own history",  # the baseline that lists the items that a user already has
        "": model_name,  # for `fit_seconds` and `refit_seconds`
    }
    n_new_users = metrics.get("test/new_users/users")
    if not n_new_users:  # The known users' column would repeat the model's.
        del headings["test/known_users"], headings["test/new_users"]
    columns: dict[str, dict[str, str]] = {heading: {} for heading in headings.values()}
    for key in metrics:
        prefix, _, metric = key.rpartition("/")
        if prefix in headings and not key.endswith("_std"):
            columns[headings[prefix]][metric] = _format(metrics, key)
    table = pd.DataFrame({heading: cells for heading, cells in columns.items() if cells})
    return table.rename_axis("metric").reset_index()


def _format(metrics: Mapping[str, float], key: str) -> str:
    """Return a metric's value as text, with its standard deviation over the folds if it has one."""
    digits = 0 if key.endswith(("rows", "users")) else 4
    text = f"{metrics[key]:.{digits}f}"
    if f"{key}_std" in metrics:
        text += f" +- {metrics[f'{key}_std']:.{digits}f}"
    return text
