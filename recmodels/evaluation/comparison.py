"""Puts finished runs side by side, as a table and as a figure, for `recmodels compare`."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from recmodels.atomic import replacing
from recmodels.data.io.writing import printable
from recmodels.errors import UserError, require
from recmodels.evaluation.significance import paired_interval

log = logging.getLogger(__name__)

TEST_USERS = "test_users.parquet"  # This file of a run's folder holds each test user's metrics.

# These patterns match the names of the metrics that are shown, tested for significance, and plotted.
_SHOWN_METRICS = r"val/(rmse|ndcg@\d+)$|test/(rmse|mae|ndcg@\d+|recall@\d+)$|^fit_seconds$"
_TESTED_METRICS = r"^test/(rmse|ndcg@\d+)$"
_PLOTTED_METRICS = r"^test/(rmse|ndcg)|^fit_seconds"

_SIGNIFICANCE_LEVEL = 0.05
_MIN_BOOTSTRAP_USERS = 10  # With fewer test users, a run gets no interval and its verdict is "not clear".


def compare_runs(folders: Sequence[Path]) -> pd.DataFrame:
    """Return a row for each run, with its main metrics and their gaps to the best run on the same test rows.

    Each of `folders` is a run, a run's `model` folder, or a sweep, which stands for all the runs in it. Runs
    that were tested on the same rows get the same number in the column `test_set`.
    """
    rows = []
    user_tables = []
    for folder in folders:
        for run in _runs_in(folder):
            row, users = _read_run(run)
            rows.append(row)
            user_tables.append(users)
    table = pd.DataFrame(rows)

    # Each fingerprint of the test rows becomes a number from 1 up.
    codes, _ = pd.factorize(table["test_set"])
    table["test_set"] = pd.Series(codes + 1, dtype="Int64").mask(table["test_set"].isna())
    if table["test_set"].nunique() > 1:
        log.warning("These runs were tested on different rows. Only those of one test_set are compared.")
    for _, comparable in table.groupby("test_set"):
        for column in comparable.filter(regex=_TESTED_METRICS):
            _add_verdicts(table, comparable[column].dropna(), user_tables)

    time_last = sorted(table.columns, key=lambda name: name == "fit_seconds")
    return table[time_last].sort_values("test_set", kind="stable", ignore_index=True)


def _runs_in(folder: Path) -> list[Path]:
    if (folder / "metrics.json").is_file():
        return [folder]
    if folder.name == "model" and (folder.parent / "metrics.json").is_file():
        return [folder.parent]
    runs = sorted(path.parent for path in folder.glob("*/metrics.json"))
    require(runs, f"There is no finished run in {folder}.")
    return runs


def _read_run(run: Path) -> tuple[dict[str, Any], pd.DataFrame]:
    """Return a run's row of the comparison, and its test users' metrics, which are empty if it has none."""
    try:
        all_metrics = json.loads((run / "metrics.json").read_bytes())
        metrics = pd.Series(all_metrics).filter(regex=_SHOWN_METRICS)
        config = yaml.safe_load((run / "config.yaml").read_bytes())
        data = config["data"]["path"] or config["data"]["source"]
        split = config["data"]["test_path"] or config["split"]["kind"]
        setup = {"model": config["model"]["name"], "data": data, "split": split, "seed": config["seed"]}
        users = pd.read_parquet(run / TEST_USERS) if (run / TEST_USERS).exists() else pd.DataFrame()
    except (ValueError, LookupError, TypeError, yaml.YAMLError) as error:
        raise UserError(f"The metrics or config of {run} are damaged: {error}") from error
    test_fingerprint = users.attrs.get("test_rows")  # Runs with the same test rows have the same one.
    row = {"run": str(run), **setup, "test_set": test_fingerprint, **metrics}
    return row, users


def _add_verdicts(table: pd.DataFrame, values: pd.Series, user_tables: list[pd.DataFrame]) -> None:
    """Add each run's gap to the best run, an interval for that gap, and a verdict to `table`.

    `values` holds one metric of the runs that have the same test set. Its index gives each run's position in
    `table` and in `user_tables`.
    """
    if len(values) < 2:
        return
    metric = str(values.name).removeprefix("test/")
    lower_is_better = metric == "rmse"
    best = values.idxmin() if lower_is_better else values.idxmax()
    # With Bonferroni's correction, all of a metric's intervals hold together with a chance of 95 %.
    alpha = _SIGNIFICANCE_LEVEL / (len(values) - 1)
    for run, value in values.items():
        table.loc[run, f"{metric}_gap"] = value - values[best]
        if run == best:
            verdict = "best"
        elif user_tables[run][metric].count() < _MIN_BOOTSTRAP_USERS:
            verdict = "not clear"
        else:
            low, high = paired_interval(user_tables[run], user_tables[best], metric, alpha)
            table.loc[run, [f"{metric}_low", f"{metric}_high"]] = low, high
            is_worse = low > 0 if lower_is_better else high < 0
            verdict = "worse" if is_worse else "not clear"
        table.loc[run, f"{metric}_verdict"] = verdict


def plot_comparison(table: pd.DataFrame, path: Path) -> None:
    """Draw the table of `compare_runs` to a file, with panels for RMSE, nDCG and time and a row per run."""
    from matplotlib.figure import Figure  # This is slow to import, and most commands do not need it.

    require(
        path.suffix in (".png", ".svg", ".pdf"), f"Cannot draw {path}: end its name with .png, .svg or .pdf."
    )
    metrics = table.filter(regex=_PLOTTED_METRICS).columns
    inches = (3 + 3.2 * len(metrics), 1.2 + 0.32 * len(table))
    figure = Figure(figsize=inches, layout="constrained")
    panels = figure.subplots(1, len(metrics), sharey=True, squeeze=False)[0]
    for panel, metric in zip(panels, metrics, strict=True):
        better = "higher" if "ndcg" in metric else "lower"
        panel.plot(table[metric], table.index, "o")
        panel.set(xlabel=f"{metric} ({better} is better)")
        panel.grid(alpha=0.3)
    labels = [
        printable(f"{row.model}: {Path(row.run).resolve().name} (test set {row.test_set})")
        for row in table.itertuples()
    ]
    panels[0].set_yticks(table.index, labels, parse_math=False)
    panels[0].set_ylim(len(table) - 0.5, -0.5)  # The first run is at the top.
    with replacing(path) as temporary_path:
        figure.savefig(temporary_path, dpi=130)
