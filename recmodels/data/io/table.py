"""The raw cells of a table, before they are parsed as ids, numbers or times."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from recmodels.data.io.advice import format_setting
from recmodels.errors import UserError

SAMPLE_ROWS = 50  # The header is looked for in this many first rows, and columns are judged by them.
SAMPLE_CELL_LENGTH = 200  # A sampled cell is cut to this many characters.
# Arrow cannot compute with the types on the left, so they are cast to those on the right.
_SUBSTITUTE_TYPES = {pa.string_view(): pa.large_string(), pa.float16(): pa.float32(), pa.null(): pa.string()}


class NoRows(UserError):
    """The table is empty. That is a mistake in ratings, but is allowed in a history or a list of items."""


@dataclass(frozen=True)
class RawTable:
    """A table whose columns are loaded on demand, so that unused ones cost nothing.

    Attributes:
        header: The columns' names, or an empty list if the table has no header.
        sample: The first cells of each column, as text.
        load: Returns the whole columns at the given positions.
        locate: Says where the user finds the row with a given index, as in "line 7".
        description: The file's format, in words for the user.
        separator: The separator, if the source is delimited text.
        encoding: The original encoding, if the source is delimited text.
    """

    header: list[str]
    sample: list[list[str]]
    load: Callable[[Sequence[int]], list[pa.ChunkedArray]]
    locate: Callable[[int], str]
    description: str = ""
    separator: str | None = None
    encoding: str | None = None

    @classmethod
    def from_columns(
        cls, names: Sequence[Any], columns: Sequence[Any], locate: Callable[[int], str]
    ) -> "RawTable":
        """Wrap lists, or NumPy, pandas or Arrow arrays. The names 0, 1, 2, ... count as no header."""
        if not columns or not len(columns[0]):
            raise NoRows("there are no rows.")
        header = [re.sub(r"^__index_level_\d__$", "", as_text(name)) for name in names]
        if is_numbered(header):
            header = []
        first_cells = [as_arrow(column[:SAMPLE_ROWS]).to_pylist() for column in columns]
        sample = [[as_text(cell)[:SAMPLE_CELL_LENGTH] for cell in cells] for cells in first_cells]

        def load(positions: Sequence[int]) -> list[pa.ChunkedArray]:
            return [as_arrow(columns[position]) for position in positions]

        return cls(header, sample, load, locate)

    @property
    def width(self) -> int:
        return len(self.sample)

    def unused(self, role_positions: dict[str, int]) -> list[int]:
        """Return the positions of the columns that have no role, such as user, item or rating."""
        return [position for position in range(self.width) if position not in role_positions.values()]

    def label(self, position: int) -> str:
        """Return a column's header, or its position if it has none."""
        if self.header and self.header[position]:
            return self.header[position]
        return str(position)

    def columns(self, positions: Sequence[int]) -> list["RawColumn"]:
        loaded = self.load(positions) if positions else []
        return [
            RawColumn(cells, self.label(position), self)
            for position, cells in zip(positions, loaded, strict=True)
        ]

    def column(self, position: int) -> "RawColumn":
        return self.columns([position])[0]


@dataclass(frozen=True)
class RawColumn:
    """A loaded column. For speed, parsers work on its distinct cells and expand their result to the rows."""

    cells: pa.ChunkedArray
    label: str
    table: RawTable
    # For a column of user or item attributes: given a type, such as "list", this returns the setting that
    # would declare the column to be of that type, as text for an error message.
    type_setting: Callable[[str], str] | None = None

    @cached_property
    def _encoded(self) -> tuple[pa.Array, list[tuple[np.ndarray, np.ndarray]]]:
        """Return the distinct cells, and two arrays for each chunk.

        The first holds each row's index in the chunk's own dictionary. The second maps that dictionary to
        the distinct cells of the whole column. A null is -1 in both.
        """
        if pa.types.is_nested(self.cells.type):
            raise UserError(f"column {self.label} holds lists or objects. Give one row for each value.")
        is_dictionary = pa.types.is_dictionary(self.cells.type)
        chunks = self.cells.chunks if is_dictionary else [self.cells.dictionary_encode().combine_chunks()]
        row_codes = [_codes(chunk) for chunk in chunks]
        dictionaries = [chunk.dictionary for chunk in chunks]
        if is_dictionary and not self.table.separator:  # A categorical may have categories that no row uses.
            dictionaries = list(map(_null_unused, dictionaries, row_codes))
        merged = pa.concat_arrays(dictionaries).dictionary_encode()
        dictionary_ends = np.cumsum([len(dictionary) for dictionary in dictionaries])
        to_distinct = np.split(_codes(merged), dictionary_ends)
        return merged.dictionary, list(zip(row_codes, to_distinct, strict=False))

    @property
    def distinct(self) -> pa.Array:
        """The distinct cells, without nulls."""
        return self._encoded[0]

    @cached_property
    def distinct_texts(self) -> list[str]:
        """The distinct cells as trimmed text."""
        return [as_text(cell).strip() for cell in self.distinct.to_pylist()]

    def expand(self, values: np.ndarray, missing: object) -> np.ndarray:
        """Turn one value per distinct cell into one value per row. A null row gets `missing`."""
        values = np.append(values, np.array([missing], dtype=values.dtype))  # A null's code is -1.
        expanded = np.empty(len(self.cells), values.dtype)
        start = 0
        for row_codes, to_distinct in self._encoded[1]:
            stop = start + len(row_codes)
            chunk_values = values[np.append(to_distinct, -1)]
            chunk_values.take(row_codes, out=expanded[start:stop], mode="wrap")
            start = stop
        return expanded

    def rows_where(self, test: Callable[[str], object]) -> np.ndarray:
        """Return whether each row's cell passes `test`. A null does not."""
        passes = np.array([bool(test(text)) for text in self.distinct_texts], dtype=bool)
        return self.expand(passes, False)

    def to_numpy(self, arrow_type: pa.DataType) -> np.ndarray:
        """Cast the cells into a new array. This goes a chunk at a time, to avoid a second copy."""
        array = np.empty(len(self.cells), pa.array([], arrow_type).to_numpy().dtype)
        start = 0
        for chunk in self.cells.chunks:
            cells = chunk.cast(arrow_type, safe=arrow_type == pa.int64())  # Floats and times may be rounded.
            array[start : start + len(chunk)] = cells.to_numpy(zero_copy_only=False)
            start += len(chunk)
        return array

    def describe_cell(self, row: int) -> str:
        """Say where a cell is and what it holds, as in "line 7, column rating ('abc')"."""
        text = as_text(self.cells[row].as_py())
        return f"{self.table.locate(row)}, column {self.label} ({text[:60]!r})"

    def format_advice(self, *formats: str) -> str:
        """Return a sentence with the settings that would read the cells in each of `formats`."""
        setting = self.type_setting or partial(format_setting, "time_format")
        return f"Set {' or '.join(map(setting, formats))}."

    def reject_rows(self, is_wrong: np.ndarray, problem: str) -> None:
        """Raise an error that points at the first wrong row, if there is one."""
        if is_wrong.any():
            raise UserError(f"{self.describe_cell(int(is_wrong.argmax()))} {problem}")

    def reject_distinct(self, is_wrong: Sequence[bool] | np.ndarray, problem: str) -> None:
        """Do as `reject_rows`, given one flag per distinct cell."""
        if np.any(is_wrong):
            self.reject_rows(self.expand(np.array(is_wrong), False), problem)


def _codes(encoded: pa.DictionaryArray) -> np.ndarray:
    """Return each cell's index in the dictionary, or -1 for a null."""
    indices = encoded.indices
    if indices.null_count:
        indices = indices.fill_null(-1)
    return indices.to_numpy()


def _null_unused(dictionary: pa.Array, codes: np.ndarray) -> pa.Array:
    """Replace the entries that no code points at with nulls."""
    is_unused = np.ones(len(dictionary) + 1, dtype=bool)  # The spare last entry takes the code -1.
    is_unused[codes] = False
    return dictionary.take(pa.array(np.arange(len(dictionary)), mask=is_unused[:-1]))


def as_arrow(column: Any) -> pa.ChunkedArray:
    """Convert a column to a type that Arrow computes with. Mixed or rare types become text or lists of it."""
    with suppress(pa.ArrowException, OverflowError, TypeError, UnicodeError):
        cells = pa.table([column], ["cells"])[0]
        is_dictionary = pa.types.is_dictionary(cells.type)
        value_type = cells.type.value_type if is_dictionary else cells.type
        if not isinstance(value_type, pa.BaseExtensionType):
            value_type = _SUBSTITUTE_TYPES.get(value_type, value_type)
            return cells.cast(pa.dictionary(pa.int32(), value_type) if is_dictionary else value_type)
    values = column.to_pylist() if isinstance(column, pa.ChunkedArray) else list(column)
    if any(isinstance(value, list | dict) for value in values):
        lists = [list(map(as_text, value if isinstance(value, list) else [value])) for value in values]
        return pa.chunked_array([lists], pa.list_(pa.string()))
    return pa.chunked_array([list(map(as_text, values))], pa.string())


def as_text(cell: object) -> str:
    """Return a cell as a CSV file would hold it."""
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    if isinstance(cell, float) and cell.is_integer():
        # From 2**53 on a float is no exact integer. Scientific notation shows the id parser that it is not.
        return str(int(cell)) if abs(cell) < 2**53 else f"{cell:.14E}"
    if pd.isna(cell) is True:  # For a list, `isna` returns an array.
        return ""
    return str(cell).encode(errors="backslashreplace").decode()


def is_numbered(cells: list[str]) -> bool:
    """Return whether the cells are 0, 1, 2, ..., as pandas writes for columns that have no names."""
    return cells == [str(position) for position in range(len(cells))]


def is_fraction(cell: str) -> bool:
    """Return whether a cell is a decimal number that is not whole, such as `4.5` or `4,5`."""
    return re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", cell) is not None


def mixes_separators(cell: str) -> bool:
    """Return whether a cell looks like several, as `12 345` does in a file that was split at tabs."""
    parts = re.split(r"[\s,;|]+", cell)
    return len(parts) > 1 and all(re.search(r"\d", part) for part in parts)


def mostly(test: Callable[[str], object], cells: Sequence[str]) -> bool:
    """Return whether more than half of the cells that are not blank pass `test`."""
    passed = [bool(test(cell)) for cell in cells if cell]
    return 2 * sum(passed) > len(passed)


def pluralized(count: int, noun: str) -> str:
    """Return a count with its noun, as in "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
