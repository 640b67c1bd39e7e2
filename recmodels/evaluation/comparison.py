"""Finished runs side by side."""

import json
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import yaml
from matplotlib.figure import Figure

from recmodels.atomic import replacing
from recmodels.data.io.writing import printable
from recmodels.errors import UserError, require

_SHOWN = r"test/(rmse|mae|ndcg@\d+|recall@\d+)$|fit_seconds$"


def compare_runs(folders: Sequence[Path]) -> pd.DataFrame:
    """A row per run: its main metrics and time. A sweep's folder stands for all the runs in it."""
    rows = []
    for run in (run for folder in folders for run in _runs_in(folder)):
        try:
            metrics = pd.Series(json.loads((run / "metrics.json").read_bytes())).filter(regex=_SHOWN)
            config = yaml.safe_load((run / "config.yaml").read_bytes())
            data = config["data"]["path"] or config["data"]["source"]
            split = config["data"]["test_path"] or config["split"]["kind"]
            setup = {"model": config["model"]["name"], "data": data, "split": split, "seed": config["seed"]}
        except (ValueError, LookupError, TypeError, yaml.YAMLError) as error:
            raise UserError(f"The metrics or config of {run} are damaged: {error}") from error
        rows.append({"run": str(run), **setup, **metrics})
    table = pd.DataFrame(rows)
    return table[sorted(table.columns, key=lambda name: name == "fit_seconds")]


def _runs_in(folder: Path) -> list[Path]:
    for candidate in folder, *([folder.parent] if folder.name == "model" else []):
        if (candidate / "metrics.json").is_file():
            return [candidate]
    runs = sorted(path.parent for path in folder.glob("*/metrics.json"))
    require(runs, f"There is no finished run in {folder}.")
    return runs


def plot_comparison(table: pd.DataFrame, path: Path) -> None:
    """One panel each for RMSE, nDCG and time, with a row per run."""
    require(
        path.suffix in (".png", ".svg", ".pdf"), f"Cannot draw {path}: end its name with .png, .svg or .pdf."
    )
    measures = table.filter(regex=r"rmse|ndcg|fit_seconds").columns
    figure = Figure(figsize=(3 + 3.2 * len(measures), 1.2 + 0.32 * len(table)), layout="constrained")
    panels = figure.subplots(1, len(measures), sharey=True, squeeze=False)[0]
    for panel, measure in zip(panels, measures, strict=True):
        panel.plot(table[measure], table.index, "o")
        panel.set(xlabel=f"{measure} ({'higher' if 'ndcg' in measure else 'lower'} is better)")
        panel.grid(alpha=0.3)
    labels = [printable(f"{row.model}: {Path(row.run).resolve().name}") for row in table.itertuples()]
    panels[0].set_yticks(table.index, labels, parse_math=False)
    panels[0].set_ylim(len(table) - 0.5, -0.5)
    with replacing(path) as draft:
        figure.savefig(draft, dpi=130)
