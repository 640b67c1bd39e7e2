"""A study's results as figures and as a short table."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from recmodels.atomic import replacing
from recmodels.studies.plan import VERSIONS

_LABELS = {
    "hidden": "hidden units",
    "epoch": "epoch",
    "size": "members in a group",
    "neighbours": "neighbours (K)",
    "clusters": "clusters",
    "rmse": "test RMSE (lower is better)",
    "mae": "test MAE (lower is better)",
    "ndcg": "nDCG (higher is better)",
    "list_ndcg": "nDCG@10 of the whole groups' lists",
    "gain": "gain in nDCG (%)",
    "search_seconds": "neighbour search (seconds)",
}
_MARKERS = "os^vDPX"  # so that lines which coincide, or are printed in grey, can be told apart
_SUMMARY_COLUMNS = 7


def over_folds(results: pd.DataFrame, axis: str) -> pd.DataFrame:
    keys = [key for key in ("version", "strategy", "model", axis) if key in results]
    return results.drop(columns="fold").groupby(keys, sort=False, as_index=False).mean()


def summary(means: pd.DataFrame, axis: str, metric: str) -> pd.DataFrame:
    """A row per line of the figure, at a few points of the axis that include each line's last."""
    if axis == "part":
        return means
    keys = [key for key in ("version", "strategy", "model") if key in means]
    points = np.unique(means[axis])
    if len(points) > _SUMMARY_COLUMNS:
        spread = points[np.geomspace(1, len(points), _SUMMARY_COLUMNS - 2).round().astype(int) - 1]
        points = np.union1d(spread, means.groupby(keys)[axis].max())
    table = means.pivot_table(metric, keys, axis, sort=False)[points].add_prefix(f"{axis}=")
    table.insert(0, "metric", metric)
    if "list_ndcg" in means:
        table["list_ndcg"] = means.groupby(keys)["list_ndcg"].mean()
    return table.reset_index().rename_axis(columns=None)


def save(means: pd.DataFrame, axis: str, metric: str, title: str, path: Path) -> None:
    if metric in means:
        with replacing(path) as draft:
            figure = _bars(means, metric, title) if axis == "part" else draw(means, axis, metric, title)
            figure.savefig(draft, dpi=130)
    else:  # clicks have no RMSE, and an overwritten study's figure must not stand in for it
        path.unlink(missing_ok=True)


def _bars(means: pd.DataFrame, metric: str, title: str) -> Figure:
    figure = Figure(figsize=(9, 1.5 + 0.3 * len(means)), layout="constrained")
    panel = figure.subplots()
    panel.barh(means["model"] + " (" + means["version"] + "): " + means["part"], means[metric])
    panel.invert_yaxis()
    panel.set_xlabel("loss without the part (%)")
    figure.suptitle(title, parse_math=False)
    return figure


def draw(means: pd.DataFrame, axis: str, metric: str, title: str) -> Figure:
    """A column of panels for each version, a row for each strategy, and a line for each model."""
    means = means if "strategy" in means else means.assign(strategy="")
    versions, strategies, models = (list(means[key].unique()) for key in ("version", "strategy", "model"))
    figure = Figure(figsize=(2 + 4.5 * len(versions), 1.5 + 3.7 * len(strategies)), layout="constrained")
    panels = figure.subplots(len(strategies), len(versions), squeeze=False)
    for (strategy, version), rows in means.groupby(["strategy", "version"]):
        panel = panels[strategies.index(strategy), versions.index(version)]
        for model, line in rows.groupby("model", sort=False):
            place = models.index(model)
            style = {"color": f"C{place}", "marker": _MARKERS[place % len(_MARKERS)], "fillstyle": "none"}
            every = (place % len(line), 6) if len(line) > 12 else 1
            panel.plot(line[axis], line[metric], label=model, markevery=every, **style)
        _scale(panel, rows, axis, metric)
        heading = ", ".join(filter(None, (VERSIONS[version], strategy.replace("_", " "))))
        panel.set(title=heading, xlabel=_LABELS[axis], ylabel=_LABELS[metric])
        panel.grid(alpha=0.3)
    lines = {line.get_label(): line for panel in panels.flat for line in panel.lines}
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=2 * len(versions), frameon=False)
    figure.suptitle(f"{title}; each panel has its own scale" if panels.size > 1 else title, parse_math=False)
    return figure


def _scale(panel: Axes, rows: pd.DataFrame, axis: str, metric: str) -> None:
    points = np.unique(rows[axis])
    if axis == "epoch":
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
        # The first epochs can be far worse than the rest, and would flatten them.
        later = rows.loc[rows[axis] > points[-1] // 10, metric]
        if (span := later.max() - later.min()) > 0:
            panel.set_ylim(
                top=min(panel.get_ylim()[1], later.max() + span / 2), bottom=rows[metric].min() - span / 15
            )
    else:
        if len(points) > 2 and np.all(points[1:] / points[:-1] >= 2):
            panel.set_xscale("log")
            panel.xaxis.set_minor_locator(NullLocator())
        panel.set_xticks(points, map(str, points))
    panel.ticklabel_format(axis="y", useOffset=False)
    if metric == "search_seconds":
        panel.set_ylim(0, 1.1 * rows[metric].max())
    if f"bias_{metric}" in rows:
        level = rows[f"bias_{metric}"].mean()
        panel.set_ylim(panel.get_ylim())  # the yardstick shows only where it is among the lines
        panel.axhline(level, color="grey", linestyle=":", label=f"biases alone: {level:.3f}")
