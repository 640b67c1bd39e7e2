"""Results on standard output: a table on a terminal, CSV in a pipe."""

import io
import sys
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from recmodels.data.io.writing import printable, write_csv, write_table

_TERMINAL_ROWS = 2000


def emit(frame: pd.DataFrame, output: str | None = None) -> None:
    if output:
        write_table(frame, Path(output))
    elif sys.stdout.isatty():
        print_table(frame)
    else:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")
        write_csv(frame, sys.stdout)


def print_table(frame: pd.DataFrame, title: str = "") -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 160)
    table = Table(title=title or None, title_justify="left", box=box.SIMPLE_HEAD)
    for name, column in frame.items():
        table.add_column(
            printable(name), justify="right" if column.dtype.kind in "iuf" else "left", overflow="fold"
        )
    for row in frame.head(_TERMINAL_ROWS).itertuples(index=False):
        table.add_row(
            *(
                "" if pd.isna(cell) else f"{cell:.4f}" if pd.api.types.is_float(cell) else printable(cell)
                for cell in row
            )
        )
    console.print(table)
    if len(frame) > _TERMINAL_ROWS:
        print(f"{len(frame) - _TERMINAL_ROWS:,} more rows: use --output or a pipe for all.", file=sys.stderr)


def beside_yardsticks(name: str, metrics: Mapping[str, float]) -> pd.DataFrame:
    """A row per metric, with a column for the model, for its order by rating, and for each yardstick."""
    headings = {
        "": name,
        "by_rating": f"{name} by rating",
        "bias": "bias yardstick",
        "popular": "popularity yardstick",
        "trending": "trending yardstick",
    }
    columns: dict[str, dict[str, str]] = {heading: {} for heading in headings.values()}
    for key, value in metrics.items():
        if not key.endswith("_std"):
            whose, _, metric = key.removeprefix("test/").rpartition("/")
            spread = f" +- {metrics[f'{key}_std']:.4f}" if f"{key}_std" in metrics else ""
            columns[headings[whose]][metric] = f"{value:.{0 if key.endswith('_rows') else 4}f}{spread}"
    return (
        pd.DataFrame({heading: cells for heading, cells in columns.items() if cells})
        .rename_axis("metric")
        .reset_index()
    )
