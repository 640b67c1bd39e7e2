"""Presents a study's results as figures and as a short table.

A study is an experiment that compares models. `axis` names the column of its results that is varied, and is
a figure's x-axis. In an ablation it is "part", the component that is removed, and the figure has bars.
A model's "version" says whether it has its paper's settings or this library's. A "strategy" combines the
scores of a group's members.

A study of groups compares ways of grouping users, and splits the groups to each studied "size". Its "gain" is
in nDCG over a baseline grouping. An ablation's "loss" is how much worse the model is without the part.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from recmodels.atomic import replacing
from recmodels.studies.plan import VERSIONS

_AXIS_LABELS = {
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
_LINE_KEYS = ("version", "strategy", "model")  # These columns identify one line of a figure.
_MARKERS = "os^vDPX"  # Markers tell lines apart where they coincide, or are printed in grey.
_MAX_MARKED_POINTS = 12  # A line with more points than this has a marker only every `_MARKER_STRIDE` points.
_MARKER_STRIDE = 6
_MAX_SUMMARY_POINTS = 7  # An axis with more points than this is thinned out in the summary.


def mean_over_folds(results: pd.DataFrame, axis: str) -> pd.DataFrame:
    """Average the results over the folds, which leaves a row for each line and point of the axis."""
    keys = [key for key in (*_LINE_KEYS, axis) if key in results]
    return results.drop(columns="fold").groupby(keys, sort=False, as_index=False).mean()


def summary(means: pd.DataFrame, axis: str, metric: str) -> pd.DataFrame:
    """Return a row for each line of the figure, at a few points of the axis that include each line's last."""
    if axis == "part":
        return means
    keys = [key for key in _LINE_KEYS if key in means]
    points = np.unique(means[axis])
    if len(points) > _MAX_SUMMARY_POINTS:
        # Two columns are left for the lines' last points, which may differ between the two versions.
        positions = np.geomspace(1, len(points), _MAX_SUMMARY_POINTS - 2).round().astype(int) - 1
        last_points = means.groupby(keys)[axis].max()
        points = np.union1d(points[positions], last_points)
    table = means.pivot_table(values=metric, index=keys, columns=axis, sort=False)
    table = table[points].add_prefix(f"{axis}=")
    table.insert(0, "metric", metric)
    if "list_ndcg" in means:  # It is measured on whole groups, before they are split to the studied size.
        table["list_ndcg"] = means.groupby(keys)["list_ndcg"].mean()
    return table.reset_index().rename_axis(columns=None)


def save(means: pd.DataFrame, axis: str, metric: str, title: str, path: Path) -> None:
    """Write the figure of one metric to `path`."""
    if metric not in means:
        # A study of clicks has no RMSE, for example. An earlier run's figure must not pass for this run's.
        path.unlink(missing_ok=True)
        return
    with replacing(path) as draft:
        figure = (
            _draw_bars(means, metric, title) if axis == "part" else draw_lines(means, axis, metric, title)
        )
        figure.savefig(draft, dpi=130)


def _draw_bars(means: pd.DataFrame, metric: str, title: str) -> Figure:
    inches = (9, 1.5 + 0.3 * len(means))
    figure = Figure(figsize=inches, layout="constrained")
    panel = figure.subplots()
    labels = means["model"] + " (" + means["version"] + "): " + means["part"]
    panel.barh(labels, means[metric])
    panel.invert_yaxis()
    panel.set_xlabel("loss without the part (%)")
    figure.suptitle(title, parse_math=False)
    return figure


def draw_lines(means: pd.DataFrame, axis: str, metric: str, title: str) -> Figure:
    """Draw a column of panels for each version, a row for each group strategy, and a line for each model."""
    if "strategy" not in means:
        means = means.assign(strategy="")
    versions = list(means["version"].unique())
    strategies = list(means["strategy"].unique())
    models = list(means["model"].unique())
    inches = (2 + 4.5 * len(versions), 1.5 + 3.7 * len(strategies))
    figure = Figure(figsize=inches, layout="constrained")
    panels = figure.subplots(len(strategies), len(versions), squeeze=False)

    for (strategy, version), rows in means.groupby(["strategy", "version"]):
        panel = panels[strategies.index(strategy), versions.index(version)]
        for model, line in rows.groupby("model", sort=False):
            _draw_line(panel, line[axis], line[metric], model, models.index(model))
        if axis == "epoch":
            _scale_epochs(panel, rows, metric)
        else:
            _scale_grid_points(panel, np.unique(rows[axis]))
        _finish_metric_axis(panel, rows, metric)
        heading = VERSIONS[version]
        if strategy:
            heading += ", " + strategy.replace("_", " ")
        panel.set(title=heading, xlabel=_AXIS_LABELS[axis], ylabel=_AXIS_LABELS[metric])
        panel.grid(alpha=0.3)

    lines = {line.get_label(): line for panel in panels.flat for line in panel.lines}
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=2 * len(versions), frameon=False)
    if panels.size > 1:
        title += "; each panel has its own scale"
    figure.suptitle(title, parse_math=False)
    return figure


def _draw_line(panel: Axes, x: pd.Series, y: pd.Series, label: str, index: int) -> None:
    """Draw one model's line. Its `index` gives it the same colour and marker in every panel."""
    first_marker = index % len(x)  # Staggered markers do not hide each other.
    panel.plot(
        x,
        y,
        label=label,
        color=f"C{index}",
        marker=_MARKERS[index % len(_MARKERS)],
        fillstyle="none",
        markevery=(first_marker, _MARKER_STRIDE) if len(x) > _MAX_MARKED_POINTS else 1,
    )


def _scale_epochs(panel: Axes, rows: pd.DataFrame, metric: str) -> None:
    """Fit the view to all but the first tenth of the epochs, whose errors would flatten the rest."""
    panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    later = rows.loc[rows["epoch"] > rows["epoch"].max() // 10, metric]
    span = later.max() - later.min()
    if span > 0:
        _, automatic_top = panel.get_ylim()
        panel.set_ylim(top=min(automatic_top, later.max() + span / 2), bottom=rows[metric].min() - span / 15)


def _scale_grid_points(panel: Axes, points: np.ndarray) -> None:
    """Put a tick at each point, on a log scale if each is at least twice the one before."""
    if len(points) > 2 and np.all(points[1:] / points[:-1] >= 2):
        panel.set_xscale("log")
        panel.xaxis.set_minor_locator(NullLocator())
    panel.set_xticks(points, map(str, points))


def _finish_metric_axis(panel: Axes, rows: pd.DataFrame, metric: str) -> None:
    """Label the ticks in full, start times at 0, and mark the error of the baseline."""
    panel.ticklabel_format(axis="y", useOffset=False)
    if metric == "search_seconds":
        panel.set_ylim(0, 1.1 * rows[metric].max())
    if f"bias_{metric}" in rows:
        baseline = rows[f"bias_{metric}"].mean()
        # With the limits frozen, the baseline shows only if it lies among the lines.
        panel.set_ylim(panel.get_ylim())
        panel.axhline(baseline, color="grey", linestyle=":", label=f"biases alone: {baseline:.3f}")
