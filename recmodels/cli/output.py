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
    """A row per metric, with a column for the model, for parts of its result, and for each yardstick."""
    headings = {
        "test": name,
        "val": "on validation rows",
        "test/known_users": "known users",
        "test/new_users": "new users",
        "test/repeats": "repeats",
        "test/new": "new items",
        "test/by_rating": "by rating",
        "test/bias": "bias yardstick",
        "test/popular": "popularity yardstick",
        "test/trending": "trending yardstick",
        "test/history": "own history",
        "": name,
    }
    if not metrics.get("test/new_users/users"):
        del headings["test/known_users"], headings["test/new_users"]
    columns: dict[str, dict[str, str]] = {heading: {} for heading in headings.values()}
    for key, value in metrics.items():
        whose, _, metric = key.rpartition("/")
        if whose in headings and not key.endswith("_std"):
            digits = 0 if key.endswith(("rows", "users")) else 4
            spread = f" +- {metrics[f'{key}_std']:.{digits}f}" if f"{key}_std" in metrics else ""
            columns[headings[whose]][metric] = f"{value:.{digits}f}{spread}"
    return (
        pd.DataFrame({heading: cells for heading, cells in columns.items() if cells})
        .rename_axis("metric")
        .reset_index()
    )
