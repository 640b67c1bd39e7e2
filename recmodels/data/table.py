"""The cells of a table, before they are understood as ids, numbers or times."""

from collections.abc import Callable
from dataclasses import dataclass


import pandas as pd


@dataclass(frozen=True)
class Table:
    cells: dict[str, pd.Series]  # by role
    positions: dict[str, int]
    header: list[str] | None
    form: str  # the format, in words
    locate: Callable[[int], str]  # where the user finds a row, as in "line 7"
    separator: str | None = None  # of delimited text

    def label(self, role: str) -> str:
        """What the user calls the column in this role."""
        position = self.positions[role]
        return self.header[position] if self.header else str(position)

    def point_at(self, role: str, row: int) -> str:
        cell = self.cells[role].iloc[row]
        shown = "" if pd.isna(cell) is True else str(cell)[:60]
        return f"{self.locate(row)}, column {self.label(role)} ({shown!r})"
