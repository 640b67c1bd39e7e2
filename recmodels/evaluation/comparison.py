"""Finished runs side by side."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import yaml

from recmodels.atomic import replacing
from recmodels.data.io.writing import printable
from recmodels.errors import UserError, require
from recmodels.evaluation.significance import paired_interval

log = logging.getLogger(__name__)

TEST_USERS = "test_users.parquet"  # in a run's folder
_SHOWN = r"val/(rmse|ndcg@\d+)$|test/(rmse|mae|ndcg@\d+|recall@\d+)$|fit_seconds$"
_FEWEST_USERS = 10  # for a bootstrap


def compare_runs(folders: Sequence[Path]) -> pd.DataFrame:
    """A row per run: its main metrics, and how far they are from the best run's on the same test rows.

    A sweep's folder stands for all the runs in it.
    """
    rows, users = [], []
    for run in (run for folder in folders for run in _runs_in(folder)):
        try:
            metrics = pd.Series(json.loads((run / "metrics.json").read_bytes())).filter(regex=_SHOWN)
            config = yaml.safe_load((run / "config.yaml").read_bytes())
            data = config["data"]["path"] or config["data"]["source"]
            split = config["data"]["test_path"] or config["split"]["kind"]
            setup = {"model": config["model"]["name"], "data": data, "split": split, "seed": config["seed"]}
            users.append(pd.read_parquet(run / TEST_USERS) if (run / TEST_USERS).exists() else pd.DataFrame())
        except (ValueError, LookupError, TypeError, yaml.YAMLError) as error:
            raise UserError(f"The metrics or config of {run} are damaged: {error}") from error
        rows.append({"run": str(run), **setup, "test_set": users[-1].attrs.get("test_rows"), **metrics})
    table = pd.DataFrame(rows)
    table["test_set"] = pd.Series(pd.factorize(table["test_set"])[0] + 1, dtype="Int64").mask(
        table["test_set"].isna()
    )
    if table["test_set"].nunique() > 1:
        log.warning("These runs were tested on different rows. Only those of one test_set are compared.")
    for _, rivals in table.groupby("test_set"):
        for column in rivals.filter(regex=r"^test/(rmse|ndcg@\d+)$"):
            _judge(table, rivals[column].dropna(), users)
    return table[sorted(table.columns, key=lambda name: name == "fit_seconds")].sort_values(
        "test_set", kind="stable", ignore_index=True
    )


def _judge(table: pd.DataFrame, values: pd.Series, users: list[pd.DataFrame]) -> None:
    """Add each run's interval and verdict. Together, a metric's intervals hold with a chance of 95 %."""
    metric = str(values.name).removeprefix("test/")
    if len(values) < 2:
        return
    best = values.idxmin() if metric == "rmse" else values.idxmax()
    for run, value in values.items():
        table.loc[run, f"{metric}_gap"] = value - values[best]
        verdict = "best" if run == best else "not clear"
        if run != best and users[run][metric].count() >= _FEWEST_USERS:
            low, high = paired_interval(users[run], users[best], metric, 0.05 / (len(values) - 1))
            table.loc[run, [f"{metric}_low", f"{metric}_high"]] = low, high
            verdict = "worse" if (low > 0 if metric == "rmse" else high < 0) else verdict
        table.loc[run, f"{metric}_verdict"] = verdict


def _runs_in(folder: Path) -> list[Path]:
    for candidate in folder, *([folder.parent] if folder.name == "model" else []):
        if (candidate / "metrics.json").is_file():
            return [candidate]
    runs = sorted(path.parent for path in folder.glob("*/metrics.json"))
    require(runs, f"There is no finished run in {folder}.")
    return runs


def plot_comparison(table: pd.DataFrame, path: Path) -> None:
    """One panel each for RMSE, nDCG and time, with a row per run."""
    from matplotlib.figure import Figure  # slow to import

    require(
        path.suffix in (".png", ".svg", ".pdf"), f"Cannot draw {path}: end its name with .png, .svg or .pdf."
    )
    measures = table.filter(regex=r"^test/(rmse|ndcg)|fit_seconds").columns
    figure = Figure(figsize=(3 + 3.2 * len(measures), 1.2 + 0.32 * len(table)), layout="constrained")
    panels = figure.subplots(1, len(measures), sharey=True, squeeze=False)[0]
    for panel, measure in zip(panels, measures, strict=True):
        panel.plot(table[measure], table.index, "o")
        panel.set(xlabel=f"{measure} ({'higher' if 'ndcg' in measure else 'lower'} is better)")
        panel.grid(alpha=0.3)
    labels = [
        printable(f"{row.model}: {Path(row.run).resolve().name} (test set {row.test_set})")
        for row in table.itertuples()
    ]
    panels[0].set_yticks(table.index, labels, parse_math=False)
    panels[0].set_ylim(len(table) - 0.5, -0.5)
    with replacing(path) as draft:
        figure.savefig(draft, dpi=130)
