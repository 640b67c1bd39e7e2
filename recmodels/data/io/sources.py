"""Any supported source, as a table of cells."""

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

from recmodels.data.io.columns import RATINGS, Schema
from recmodels.data.io.delimited import read_delimited
from recmodels.data.io.files import Bytes, as_utf8, require_room, unpacked
from recmodels.data.io.shards import find_shards, joined
from recmodels.data.io.table import SAMPLE_ROWS, Table, as_cells, as_text
from recmodels.errors import UserError, require


class ArrowTable(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


class SparseMatrix(Protocol):
    def tocoo(self, copy: bool = False) -> Any: ...


Source: TypeAlias = str | os.PathLike[str] | zipfile.Path | pd.DataFrame | ArrowTable | SparseMatrix


def is_source(value: object) -> bool:
    """Whether `value` is a table or a path to one. A plain string may as well be an id, so it is not."""
    kind = type(value)  # a Series would answer for its labels
    is_table = hasattr(kind, "__arrow_c_stream__") and hasattr(kind, "columns")
    return isinstance(value, os.PathLike | zipfile.Path | pd.DataFrame) or is_table or hasattr(kind, "tocoo")


def as_path(source: Source) -> Path | zipfile.Path | None:
    if isinstance(source, str | os.PathLike):
        return Path(os.path.expanduser(source))  # noqa: PTH111 (Path.expanduser fails on "~draft.csv")
    return source if isinstance(source, zipfile.Path) else None


def open_table(source: Any, schema: Schema) -> Table:
    if path := as_path(source):
        require(source != "", "the path is empty.")
        if isinstance(path, Path) and (shards := find_shards(path)):
            return joined(shards, lambda shard: _from_file(shard, schema))
        return _from_file(path, schema)
    kinds = "a path, a pandas, polars or Arrow table, or a SciPy matrix"
    require(is_source(source), f"expected {kinds}, not {type(source).__name__}.")
    if hasattr(source, "tocoo"):
        return _from_sparse(source, schema)
    if is_frame := isinstance(source, pd.DataFrame):
        frame = _with_index(source, schema)
        names, columns = frame.columns, [column for _, column in frame.items()]
    else:
        source = pa.table(source)
        names, columns = source.column_names, source.columns
    table = Table.of(names, columns, lambda row: f"row {row} (counted from 0)")
    return replace(table, form="DataFrame" if is_frame else "Arrow table")


def _from_file(path: Path | zipfile.Path, schema: Schema) -> Table:
    """A file's format is told by its content, whatever its name."""
    content = unpacked(path)
    if content[:4] == b"PAR1":
        return _from_parquet(content)
    if content[:4] in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        return _from_workbook(content, schema)
    text, encoding = as_utf8(content)
    require(not re.match(rb"\s*\[\s*[\[{]", text), "this is a JSON array. Save one object per line, or CSV.")
    if re.match(rb'\s*\{\s*"', text):
        return _from_json_lines(text)
    return read_delimited(text, encoding, schema)


def _with_index(frame: pd.DataFrame, schema: Schema) -> pd.DataFrame:
    """The index as columns, where it holds the users of a matrix or has names that the columns lack."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    names = [str(name) for name in frame.columns]
    if schema.layout == "matrix" and (levels or not isinstance(frame.index, pd.RangeIndex)):
        require(frame.index.nlevels == 1, "a matrix needs one index, of users.")
        frame = frame.set_axis(frame.columns.get_level_values(-1), axis=1)  # a pivot table
        return frame.reset_index(names=levels or "user", drop=bool(RATINGS.places("user", names)))
    return frame.reset_index(levels) if levels and not schema.is_header(names) else frame


def _from_sparse(matrix: SparseMatrix, schema: Schema) -> Table:
    """Ids are row and column numbers. As in SciPy, repeated entries add up and a stored zero is no entry."""
    entries = matrix.tocoo(copy=True)
    require(entries.ndim == 2 and entries.dtype.kind in "biuf", "it must be 2-D, and hold real numbers.")
    require(schema.layout == "rows", "a sparse matrix needs no layout.")
    entries.sum_duplicates()
    entries.eliminate_zeros()
    names, (rows, items) = [*schema.roles[:2], "value"], (entries.row, entries.col)
    columns = [rows, items] if entries.dtype == bool else [rows, items, entries.data]
    table = Table.of(names[: len(columns)], columns, lambda at: f"entry ({rows[at]}, {items[at]})")
    return replace(table, form="sparse matrix")


def _from_parquet(content: Bytes) -> Table:
    from pyarrow.parquet import ParquetFile  # slow to import

    def load(places: Sequence[int]) -> list[pa.ChunkedArray]:
        require_room(file.metadata.num_rows * len(places) * 24)
        wanted = [first.column_names[at] for at in places]
        flat = [name for name in wanted if not pa.types.is_nested(first[name].type)]
        table = ParquetFile(pa.BufferReader(content), read_dictionary=flat).read(wanted)
        return [as_cells(table[name]) for name in wanted]

    file = ParquetFile(pa.BufferReader(content))
    first = pa.Table.from_batches(list(islice(file.iter_batches(SAMPLE_ROWS), 1)), file.schema_arrow)
    table = Table.of(first.column_names, first.columns, lambda row: f"row {row + 1}")
    return replace(table, load=load, form="Parquet")


def _from_workbook(content: Bytes, schema: Schema) -> Table:
    """A sheet has titles, gaps and a header as text has, so it is read as text."""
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
        text.write("\n" * (sheet.start or (0, 0))[0])  # so that lines are numbered as the rows are
        csv.writer(text, delimiter="\t").writerows(map(as_text, row) for row in sheet.to_python())
    return replace(read_delimited(text.getvalue().encode(), "UTF-8", schema), form=f"workbook, sheet {names}")


def _from_json_lines(text: Bytes) -> Table:
    # Numbers stay text, so that long ids stay exact.
    decode = json.JSONDecoder(parse_int=str, parse_float=lambda number: number.removesuffix(".0")).decode
    require_room(12 * len(text))
    records = {}
    for number, line in enumerate(bytes(text).splitlines(), start=1):
        with suppress(ValueError, RecursionError):
            records[number] = decode(line.decode())
        is_sound = isinstance(records.get(number), dict) or not line.strip()
        require(is_sound, f"line {number} is not a whole JSON object. Save one object per line.")
    names = list(dict.fromkeys(name for record in records.values() for name in record))
    columns = [[record.get(name) for record in records.values()] for name in names]
    return replace(Table.of(names, columns, lambda row: f"line {list(records)[row]}"), form="JSON Lines")
