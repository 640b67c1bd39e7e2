"""Opens any supported source as a table of raw cells.

A `TableSchema` says what to expect. Its `roles` are what the columns mean, such as user, item and rating. Its
`layout` is "rows" for one record in each row, and "matrix" for a users x items table.
"""

import csv
import io
import json
import os
import re
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import pandas as pd
import pyarrow as pa

from recmodels.data.io.columns import RATINGS, TableSchema
from recmodels.data.io.delimited import read_delimited
from recmodels.data.io.files import ZIP_MAGIC, Bytes, as_utf8, read_bytes, require_free_memory
from recmodels.data.io.part_files import concatenate_parts, find_part_files
from recmodels.data.io.table import SAMPLE_ROWS, RawTable, as_arrow, as_text
from recmodels.errors import UserError, require

_PARQUET_MAGIC = b"PAR1"
_XLS_MAGIC = b"\xd0\xcf\x11\xe0"
# These are rough estimates of the memory that reading takes.
_PARQUET_BYTES_PER_CELL = 24
_JSON_MEMORY_FACTOR = 12


class ArrowTable(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


class SparseMatrix(Protocol):
    def tocoo(self, copy: bool = False) -> Any: ...


Source: TypeAlias = str | os.PathLike[str] | zipfile.Path | pd.DataFrame | ArrowTable | SparseMatrix


def is_table_or_path(value: object) -> bool:
    """Return whether `value` is a table or a path object. A string could be an id, so it does not count."""
    cls = type(value)  # The class is asked, because a Series would offer its labels as attributes.
    is_table = hasattr(cls, "__arrow_c_stream__") and hasattr(cls, "columns")
    return isinstance(value, os.PathLike | zipfile.Path | pd.DataFrame) or is_table or hasattr(cls, "tocoo")


def as_path(source: Source) -> Path | zipfile.Path | None:
    """Return the source's path, or None if it is a table in memory."""
    if isinstance(source, str | os.PathLike):
        return Path(os.path.expanduser(source))  # noqa: PTH111 (Path.expanduser fails on "~draft.csv")
    return source if isinstance(source, zipfile.Path) else None


def open_table(source: Any, schema: TableSchema) -> RawTable:
    """Open a file, a folder, a glob or a table in memory. The schema helps to recognize a header."""
    path = as_path(source)
    if path:
        require(source != "", "the path is empty.")
        part_files = find_part_files(path) if isinstance(path, Path) else {}
        if part_files:
            return concatenate_parts(part_files, lambda part: _from_file(part, schema))
        return _from_file(path, schema)
    expected = "a path, a pandas, polars or Arrow table, or a SciPy matrix"
    require(is_table_or_path(source), f"expected {expected}, not {type(source).__name__}.")
    if hasattr(source, "tocoo"):
        return _from_sparse(source, schema)
    if isinstance(source, pd.DataFrame):
        frame = _index_as_columns(source, schema)
        return _from_memory(frame.columns, [column for _, column in frame.items()], "DataFrame")
    table = pa.table(source)
    return _from_memory(table.column_names, table.columns, "Arrow table")


def _from_memory(names: Sequence[Any], columns: Sequence[Any], description: str) -> RawTable:
    """Wrap columns as a table. For messages, `locate` names a row and `description` names the format."""
    table = RawTable.from_columns(names, columns, locate=lambda row: f"row {row} (counted from 0)")
    return replace(table, description=description)


def _from_file(path: Path | zipfile.Path, schema: TableSchema) -> RawTable:
    """Open a file in the format that its content shows, whatever its name is."""
    content = read_bytes(path)
    if content[:4] == _PARQUET_MAGIC:
        return _from_parquet(content)
    if content[:4] in (ZIP_MAGIC, _XLS_MAGIC):
        return _from_workbook(content, schema)
    text, encoding = as_utf8(content)
    require(not re.match(rb"\s*\[\s*[\[{]", text), "this is a JSON array. Save one object per line, or CSV.")
    if re.match(rb'\s*\{\s*"', text):
        return _from_json_lines(text)
    return read_delimited(text, encoding, schema)


def _index_as_columns(frame: pd.DataFrame, schema: TableSchema) -> pd.DataFrame:
    """Move the index into the columns, if it holds a matrix's users or names that the columns lack."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    header = [str(name) for name in frame.columns]
    if schema.layout == "matrix" and (levels or not isinstance(frame.index, pd.RangeIndex)):
        require(frame.index.nlevels == 1, "a matrix needs one index, of users.")
        frame = frame.set_axis(frame.columns.get_level_values(-1), axis=1)  # A pivot table has two levels.
        # The schema of a ratings table knows the usual headers of a column of users.
        has_user_column = bool(RATINGS.positions_of("user", header))
        return frame.reset_index(names=levels or "user", drop=has_user_column)
    if levels and not schema.is_header(header):
        return frame.reset_index(levels)
    return frame


def _from_sparse(matrix: SparseMatrix, schema: TableSchema) -> RawTable:
    """Take row and column numbers as ids. As in SciPy, repeats add up and a stored zero is no entry."""
    entries = matrix.tocoo(copy=True)
    require(entries.ndim == 2 and entries.dtype.kind in "biuf", "it must be 2-D, and hold real numbers.")
    require(schema.layout == "rows", "a sparse matrix needs no layout.")
    entries.sum_duplicates()
    entries.eliminate_zeros()
    names = list(schema.roles[:2])
    columns = [entries.row, entries.col]
    if entries.dtype != bool:
        names.append("value")
        columns.append(entries.data)
    table = RawTable.from_columns(names, columns, lambda row: f"entry ({columns[0][row]}, {columns[1][row]})")
    return replace(table, description="sparse matrix")


def _from_parquet(content: Bytes) -> RawTable:
    from pyarrow.parquet import ParquetFile  # This is slow to import.

    file = ParquetFile(pa.BufferReader(content))
    first_batch = list(islice(file.iter_batches(SAMPLE_ROWS), 1))
    sample = pa.Table.from_batches(first_batch, file.schema_arrow)

    def load(positions: Sequence[int]) -> list[pa.ChunkedArray]:
        """Read these columns in full. The table holds only the sample until it calls this."""
        require_free_memory(file.metadata.num_rows * len(positions) * _PARQUET_BYTES_PER_CELL)
        names = [sample.column_names[position] for position in positions]
        flat_names = [name for name in names if not pa.types.is_nested(sample[name].type)]
        table = ParquetFile(pa.BufferReader(content), read_dictionary=flat_names).read(names)
        return [as_arrow(table[name]) for name in names]

    table = RawTable.from_columns(sample.column_names, sample.columns, lambda row: f"row {row + 1}")
    return replace(table, load=load, description="Parquet")


def _from_workbook(content: Bytes, schema: TableSchema) -> RawTable:
    """Read a sheet as tab-separated text, because it may have title lines and gaps as text does."""
    try:
        from python_calamine import CalamineError, CalamineWorkbook
    except ImportError as error:
        raise UserError("this is a workbook. Run pip install python-calamine, or save it as CSV.") from error
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        sheets = [book.get_sheet_by_name(name, load_merged_cells=False) for name in book.sheet_names]
    except CalamineError as error:
        raise UserError(f"the workbook is damaged ({error}). Save the sheet as CSV.") from error
    sheets = [sheet for sheet in sheets if sheet.height]
    names = ", ".join(sheet.name for sheet in sheets)
    require(len(sheets) < 2, f"the workbook has several sheets ({names}). Save the right one alone.")
    text = io.StringIO()
    for sheet in sheets:
        first_row = sheet.start[0] if sheet.start else 0
        text.write("\n" * first_row)  # Line numbers in errors then match the sheet's row numbers.
        csv.writer(text, delimiter="\t").writerows(map(as_text, row) for row in sheet.to_python())
    table = read_delimited(text.getvalue().encode(), "UTF-8", schema)
    return replace(table, description=f"workbook, sheet {names}")


def _from_json_lines(text: Bytes) -> RawTable:
    # Numbers stay text, so that long ids stay exact.
    decode = json.JSONDecoder(parse_int=str, parse_float=lambda number: number.removesuffix(".0")).decode
    require_free_memory(_JSON_MEMORY_FACTOR * len(text))
    records = {}  # The keys are line numbers.
    for number, line in enumerate(bytes(text).splitlines(), start=1):
        with suppress(ValueError, RecursionError):
            records[number] = decode(line.decode())
        is_valid = isinstance(records.get(number), dict) or not line.strip()
        require(is_valid, f"line {number} is not a whole JSON object. Save one object per line.")
    names = list(dict.fromkeys(name for record in records.values() for name in record))
    columns = [[record.get(name) for record in records.values()] for name in names]
    table = RawTable.from_columns(names, columns, lambda row: f"line {list(records)[row]}")
    return replace(table, description="JSON Lines")
