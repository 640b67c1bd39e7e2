"""The cells of a table, before they are understood as ids, numbers or times."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from recmodels.errors import UserError


class NoRows(UserError):
    """An empty table: a mistake in ratings, but a fair history, list of items or list of pairs."""


@dataclass(frozen=True)
class Table:
    cells: dict[str, pd.Series]  # by role
    positions: dict[str, int]
    header: list[str] | None
    form: str  # the format, in words
    locate: Callable[[int], str]  # where the user finds a row, as in "line 7"
    separator: str | None = None  # of delimited text
    encoding: str | None = None

    def label(self, role: str) -> str:
        """What the user calls the column in this role."""
        position = self.positions[role]
        return self.header[position] if self.header else str(position)

    def point_at(self, role: str, row: int) -> str:
        cell = self.cells[role].iloc[row]
        shown = "" if pd.isna(cell) is True else str(cell)[:60]
        column = f"column {self.label(role)}" if self.header else f"the {role} column"
        return f"{self.locate(row)}, {column} ({shown!r})"

    def refuse(self, role: str, wrong_rows: np.ndarray | pd.Series, problem: str) -> None:
        """Raise an error that points at the first of `wrong_rows`, if there is one."""
        if wrong_rows.any():
            raise UserError(f"{self.point_at(role, int(wrong_rows.argmax()))} {problem}")
