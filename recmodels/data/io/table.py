"""The cells of a table, before they are understood as ids, numbers or times."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from recmodels.errors import UserError, require

SAMPLE_ROWS = 50  # where the header is looked for, and what columns are judged by
# For each chunk of a column, its rows' places among its own cells, and theirs among all. -1 is missing.
Codes = list[tuple[np.ndarray, np.ndarray]]


class NoRows(UserError):
    """An empty table: a mistake in ratings, but a fair history, list of items or list of pairs."""


@dataclass(frozen=True)
class Table:
    header: list[str] | None
    sample: list[list[str]]  # the first cells of each column, as text
    load: Callable[[Sequence[int]], list[pa.ChunkedArray]]  # the whole columns at these positions
    locate: Callable[[int], str]  # where the user finds a row, as in "line 7"
    form: str = ""  # the format, in words
    separator: str | None = None  # of delimited text
    encoding: str | None = None
    has_index: bool = False  # pandas wrote a header of numbers, and an index as the first column

    @property
    def width(self) -> int:
        return len(self.sample)

    def unused(self, places: dict[str, int]) -> list[int]:
        return [at for at in range(self.width) if at not in places.values()]

    def label(self, place: int) -> str:
        """What the user calls a column."""
        return (self.header and self.header[place]) or str(place)


@dataclass(frozen=True)
class Column:
    cells: pa.ChunkedArray
    label: str
    table: Table

    def distinct(self) -> tuple[Codes, pa.Array]:
        """The distinct cells, and where each row's is among them."""
        kind = self.cells.type
        require(
            not pa.types.is_nested(kind), f"column {self.label} holds lists or objects, not single values."
        )
        is_coded = pa.types.is_dictionary(kind)
        chunks = self.cells.chunks if is_coded else [self.cells.dictionary_encode().combine_chunks()]
        rows = [
            (part.indices.fill_null(-1) if part.indices.null_count else part.indices).to_numpy()
            for part in chunks
        ]
        parts = [chunk.dictionary for chunk in chunks]
        if is_coded and not self.table.separator:  # categories may go unused
            parts = [_only_used(part, codes) for part, codes in zip(parts, rows, strict=True)]
        merged = pa.concat_arrays(parts).dictionary_encode()
        places = np.split(merged.indices.fill_null(-1).to_numpy(), np.cumsum(list(map(len, parts))))
        return list(zip(rows, places, strict=False)), merged.dictionary

    def as_array(self, kind: pa.DataType) -> np.ndarray:
        """A new array. A chunk at a time stays in the cache, and needs no second copy of the column."""
        array, start = np.empty(len(self.cells), pa.array([], kind).to_numpy().dtype), 0
        for chunk in self.cells.chunks:
            cells = chunk.cast(kind, safe=kind == pa.int64())  # floats and times may be rounded
            array[start : start + len(chunk)] = cells.to_numpy(zero_copy_only=False)
            start += len(chunk)
        return array

    def point_at(self, row: int) -> str:
        return f"{self.table.locate(row)}, column {self.label} ({as_text(self.cells[row].as_py())[:60]!r})"

    def refuse(self, wrong_rows: np.ndarray, problem: str) -> None:
        """Raise an error that points at the first of `wrong_rows`, if there is one."""
        if wrong_rows.any():
            raise UserError(f"{self.point_at(int(wrong_rows.argmax()))} {problem}")


def _only_used(cells: pa.Array, codes: np.ndarray) -> pa.Array:
    unused = np.ones(len(cells) + 1, dtype=bool)
    unused[codes] = False
    return cells.take(pa.array(np.arange(len(cells)), mask=unused[:-1]))


def by_row(values: np.ndarray, codes: Codes, missing: object) -> np.ndarray:
    """Spread one value per distinct cell over the rows."""
    values = np.append(values, np.array([missing], dtype=values.dtype))
    spread, start = np.empty(sum(len(rows) for rows, _ in codes), values.dtype), 0
    for rows, places in codes:
        values[np.append(places, -1)].take(rows, out=spread[start : start + len(rows)], mode="wrap")
        start += len(rows)
    return spread


def as_text(cell: object) -> str:
    """A cell as a CSV file would hold it. A float that is too long to be exact looks rounded."""
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell)) if abs(cell) < 2**53 else f"{cell:.14E}"
    return "" if pd.isna(cell) is True else str(cell).encode(errors="backslashreplace").decode()


def is_number(cell: str) -> bool:
    return re.fullmatch(r"[-+\u2212]?[.,]?\d[\d.,]*([eE][-+]?\d+)?", cell) is not None


def is_fraction(cell: str) -> bool:
    return re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", cell) is not None


def mixes_separators(cell: str) -> bool:
    """As `12 345` does in a file that was split at tabs."""
    parts = re.split(r"[\s,;|]+", cell)
    return len(parts) > 1 and all(re.search(r"\d", part) for part in parts)


def mostly(test: Callable[[str], object], cells: Sequence[str]) -> bool:
    """Whether more than half of the cells that are not blank pass `test`."""
    passed = [bool(test(cell)) for cell in cells if cell]
    return 2 * sum(passed) > len(passed)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
