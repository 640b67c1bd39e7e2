"""The cells of a table, before they are understood as ids, numbers or times."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from recmodels.data.io.advice import set_to
from recmodels.errors import UserError

SAMPLE_ROWS = 50  # where the header is looked for, and what columns are judged by
_STAND_INS = {pa.string_view(): pa.large_string(), pa.float16(): pa.float32(), pa.null(): pa.string()}


class NoRows(UserError):
    """An empty table: a mistake in ratings, but a fair history, list of items or list of pairs."""


@dataclass(frozen=True)
class Table:
    header: list[str]  # empty where there is none
    sample: list[list[str]]  # the first cells of each column, as text
    load: Callable[[Sequence[int]], list[pa.ChunkedArray]]  # the whole columns at these positions
    locate: Callable[[int], str]  # where the user finds a row, as in "line 7"
    form: str = ""  # the format, in words
    separator: str | None = None  # of delimited text
    encoding: str | None = None

    @classmethod
    def of(cls, names: Sequence[Any], columns: Sequence[Any], locate: Callable[[int], str]) -> "Table":
        """From columns in memory: lists, or NumPy, pandas or Arrow arrays. Numbers 0, 1, 2 are no header."""
        if not columns or not len(columns[0]):
            raise NoRows("there are no rows.")
        header = [re.sub(r"^__index_level_\d__$", "", as_text(name)) for name in names]
        header = [] if header == list(map(str, range(len(header)))) else header
        first_rows = [as_cells(column[:SAMPLE_ROWS]).to_pylist() for column in columns]
        sample = [[as_text(cell)[:200] for cell in cells] for cells in first_rows]
        return cls(header, sample, lambda places: [as_cells(columns[at]) for at in places], locate)

    @property
    def width(self) -> int:
        return len(self.sample)

    def unused(self, places: dict[str, int]) -> list[int]:
        return [at for at in range(self.width) if at not in places.values()]

    def label(self, place: int) -> str:
        """What the user calls a column."""
        return (self.header[place] if self.header else "") or str(place)

    def columns(self, places: Sequence[int]) -> list["Column"]:
        cells = self.load(places) if places else []
        return [Column(column, self.label(at), self) for at, column in zip(places, cells, strict=True)]


@dataclass(frozen=True)
class Column:
    cells: pa.ChunkedArray
    label: str
    table: Table
    declaring: Callable[[str], str] | None = None  # of an attribute: the setting that gives it a type

    @cached_property
    def _coded(self) -> tuple[pa.Array, list[tuple[np.ndarray, np.ndarray]]]:
        """The distinct cells; and by chunk, its rows' places among its own cells, and theirs among all."""
        kind = self.cells.type
        if pa.types.is_nested(kind):
            raise UserError(f"column {self.label} holds lists or objects. Give one row for each value.")
        is_coded = pa.types.is_dictionary(kind)
        chunks = self.cells.chunks if is_coded else [self.cells.dictionary_encode().combine_chunks()]
        rows, parts = [_places(chunk) for chunk in chunks], [chunk.dictionary for chunk in chunks]
        if is_coded and not self.table.separator:  # categories may go unused
            parts = list(map(_only_used, parts, rows))
        merged = pa.concat_arrays(parts).dictionary_encode()
        places = np.split(_places(merged), np.cumsum(list(map(len, parts))))
        return merged.dictionary, list(zip(rows, places, strict=False))

    @property
    def distinct(self) -> pa.Array:
        return self._coded[0]

    @cached_property
    def texts(self) -> list[str]:
        """Each distinct cell, trimmed."""
        return [as_text(cell).strip() for cell in self.distinct.to_pylist()]

    def by_row(self, values: np.ndarray, missing: object) -> np.ndarray:
        """Spread one value per distinct cell over the rows."""
        values = np.append(values, np.array([missing], dtype=values.dtype))
        spread, start = np.empty(len(self.cells), values.dtype), 0
        for rows, places in self._coded[1]:
            values[np.append(places, -1)].take(rows, out=spread[start : start + len(rows)], mode="wrap")
            start += len(rows)
        return spread

    def rows_where(self, test: Callable[[str], object]) -> np.ndarray:
        """Whether each row's cell passes `test`. A null does not."""
        return self.by_row(np.array([bool(test(text)) for text in self.texts], dtype=bool), False)

    def as_array(self, kind: pa.DataType) -> np.ndarray:
        """A new array. A chunk at a time needs no second copy of the column."""
        array, start = np.empty(len(self.cells), pa.array([], kind).to_numpy().dtype), 0
        for chunk in self.cells.chunks:
            cells = chunk.cast(kind, safe=kind == pa.int64())  # floats and times may be rounded
            array[start : start + len(chunk)] = cells.to_numpy(zero_copy_only=False)
            start += len(chunk)
        return array

    def point_at(self, row: int) -> str:
        return f"{self.table.locate(row)}, column {self.label} ({as_text(self.cells[row].as_py())[:60]!r})"

    def either(self, *formats: str) -> str:
        """The settings that choose among ways to read the cells, in a sentence."""
        setting = self.declaring or partial(set_to, "time_format")
        return f"Set {' or '.join(map(setting, formats))}."

    def refuse(self, wrong_rows: np.ndarray, problem: str) -> None:
        """Raise an error that points at the first of `wrong_rows`, if there is one."""
        if wrong_rows.any():
            raise UserError(f"{self.point_at(int(wrong_rows.argmax()))} {problem}")

    def refuse_distinct(self, is_wrong: Sequence[bool] | np.ndarray, problem: str) -> None:
        """The same, from one verdict per distinct cell."""
        if np.any(is_wrong):
            self.refuse(self.by_row(np.array(is_wrong), False), problem)


def _places(coded: pa.DictionaryArray) -> np.ndarray:
    return (coded.indices.fill_null(-1) if coded.indices.null_count else coded.indices).to_numpy()


def _only_used(cells: pa.Array, places: np.ndarray) -> pa.Array:
    is_unused = np.ones(len(cells) + 1, dtype=bool)
    is_unused[places] = False
    return cells.take(pa.array(np.arange(len(cells)), mask=is_unused[:-1]))


def as_cells(column: Any) -> pa.ChunkedArray:
    """In a plain type that Arrow computes with. Cells of mixed or rare types become text, or lists of it."""
    with suppress(pa.ArrowException, OverflowError, TypeError, UnicodeError):
        cells = pa.table([column], ["cells"])[0]
        is_coded = pa.types.is_dictionary(cells.type)
        kind = cells.type.value_type if is_coded else cells.type
        if not isinstance(kind, pa.BaseExtensionType):
            kind = _STAND_INS.get(kind, kind)
            return cells.cast(pa.dictionary(pa.int32(), kind) if is_coded else kind)
    values = column.to_pylist() if isinstance(column, pa.ChunkedArray) else list(column)
    if any(isinstance(value, list | dict) for value in values):
        lists = [list(map(as_text, value if isinstance(value, list) else [value])) for value in values]
        return pa.chunked_array([lists], pa.list_(pa.string()))
    return pa.chunked_array([list(map(as_text, values))], pa.string())


def as_text(cell: object) -> str:
    """A cell as a CSV file would hold it. A float that is too long to be exact looks rounded."""
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell)) if abs(cell) < 2**53 else f"{cell:.14E}"
    return "" if pd.isna(cell) is True else str(cell).encode(errors="backslashreplace").decode()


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
