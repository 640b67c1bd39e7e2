"""Writes a command's result: as a table on a terminal, as CSV in a pipe, or to a file."""

import io
import sys
from pathlib import Path
from typing import Any

import pandas as pd

from recmodels.data.io.writing import printable, write_csv, write_table

_MAX_PRINTED_ROWS = 2000
_PIPE_WIDTH = 160  # In a pipe, rich would wrap a table at 80 columns.


def write_result(frame: pd.DataFrame, output: str | None = None) -> None:
    """Write `frame` to the file `output`, or else to standard output."""
    if output:
        write_table(frame, Path(output))
    elif sys.stdout.isatty():
        print_table(frame)
    else:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")
        write_csv(frame, sys.stdout)


def print_table(frame: pd.DataFrame, title: str = "") -> None:
    """Print `frame` for a person to read. Markup and control characters in its cells are shown as text."""
    # These imports wait until here, since a command that writes CSV does not need them.
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(title=title or None, title_justify="left", box=box.SIMPLE_HEAD)
    for name, column in frame.items():
        is_numeric = column.dtype.kind in "iuf"
        table.add_column(printable(name), justify="right" if is_numeric else "left", overflow="fold")
    for row in frame.head(_MAX_PRINTED_ROWS).itertuples(index=False):
        table.add_row(*map(_format_cell, row))
    width = None if sys.stdout.isatty() else _PIPE_WIDTH
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)
    n_hidden_rows = len(frame) - _MAX_PRINTED_ROWS
    if n_hidden_rows > 0:
        print(f"{n_hidden_rows:,} more rows: use --output or a pipe for all.", file=sys.stderr)


def _format_cell(cell: Any) -> str:
    if pd.isna(cell):
        return ""
    return f"{cell:.4f}" if pd.api.types.is_float(cell) else printable(cell)
