"""Any supported source, as a table of cells."""

import csv
import io
import json
import os
import re
import zipfile
from collections.abc import Callable, Sequence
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
from recmodels.data.io.table import SAMPLE_ROWS, NoRows, Table, as_text
from recmodels.errors import UserError, require


class ArrowTable(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


class SparseMatrix(Protocol):
    def tocoo(self, copy: bool = False) -> Any: ...


Source: TypeAlias = str | os.PathLike[str] | zipfile.Path | pd.DataFrame | ArrowTable | SparseMatrix
_STAND_INS = {pa.string_view(): pa.large_string(), pa.float16(): pa.float32(), pa.null(): pa.string()}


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
    require(
        is_source(source),
        f"expected a path, a pandas, polars or Arrow table, or a SciPy matrix, not {type(source).__name__}.",
    )
    if isinstance(source, pd.DataFrame):
        return _from_frame(source, schema, "DataFrame")
    if hasattr(source, "tocoo"):
        return _from_sparse(source, schema)
    return _from_arrow(pa.table(source), "Arrow table")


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
        return _from_json_lines(text, schema)
    return read_delimited(text, encoding, schema)


def _typed(
    names: Sequence[Any], first_rows: list[list[Any]], load: Callable[[Sequence[int]], list[Any]], form: str
) -> Table:
    """From columns whose cells have types."""
    if not first_rows or not first_rows[0]:
        raise NoRows("there are no rows.")
    header = [re.sub(r"^__index_level_\d__$", "", as_text(name)) for name in names]
    return Table(
        None if header == list(map(str, range(len(header)))) else header,
        [[as_text(cell)[:200] for cell in column] for column in first_rows],
        lambda places: list(map(_plain_cells, load(places))),
        lambda row: f"row {row} (counted from 0)",
        form,
    )


def _plain_cells(column: pd.Series | pa.ChunkedArray) -> pa.ChunkedArray:
    """In a type that Arrow computes with. Cells of mixed or rare types become text."""
    with suppress(pa.ArrowException, OverflowError, TypeError, UnicodeError):
        cells = pa.table([column], ["cells"])[0]
        is_coded = pa.types.is_dictionary(cells.type)
        kind = cells.type.value_type if is_coded else cells.type
        if not isinstance(kind, pa.BaseExtensionType):
            kind = _STAND_INS.get(kind, kind)
            return cells.cast(pa.dictionary(pa.int32(), kind) if is_coded else kind)
    values = column.tolist() if isinstance(column, pd.Series) else column.to_pylist()
    if any(isinstance(value, list | dict) for value in values):
        return pa.chunked_array([pa.nulls(len(values), pa.list_(pa.string()))])
    return pa.chunked_array([list(map(as_text, values))], pa.string())


def _from_frame(frame: pd.DataFrame, schema: Schema, form: str) -> Table:
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    names = [str(name) for name in frame.columns]
    if schema.layout == "matrix" and (levels or not isinstance(frame.index, pd.RangeIndex)):
        frame = frame.set_axis(frame.columns.get_level_values(-1), axis=1)  # a pivot table
        if not RATINGS.places("user", names):
            require(frame.index.nlevels == 1, "a matrix needs one index, of users.")
            frame = frame.reset_index(names=levels or "user")
    elif levels and not schema.is_header(names):
        frame = frame.reset_index(levels)
    first_rows = [column.tolist() for _, column in frame.head(SAMPLE_ROWS).items()]
    return _typed(frame.columns, first_rows, lambda places: [frame.iloc[:, at] for at in places], form)


def _from_arrow(table: pa.Table, form: str) -> Table:
    first_rows = [column.to_pylist() for column in table[:SAMPLE_ROWS].columns]
    return _typed(table.column_names, first_rows, lambda places: [table[at] for at in places], form)


def _from_sparse(matrix: SparseMatrix, schema: Schema) -> Table:
    """Ids are row and column numbers. As in SciPy, repeated entries add up and a stored zero is no entry."""
    entries = matrix.tocoo(copy=True)
    require(entries.ndim == 2 and entries.dtype.kind in "biuf", "it must be 2-D, and hold real numbers.")
    require(schema.layout == "rows", "a sparse matrix needs no layout.")
    entries.sum_duplicates()
    entries.eliminate_zeros()
    columns = dict(zip(schema.roles, (entries.row, entries.col), strict=False))
    table = pa.table(columns if entries.dtype == bool else columns | {"value": entries.data})
    return replace(
        _from_arrow(table, "sparse matrix"), locate=lambda at: f"entry ({entries.row[at]}, {entries.col[at]})"
    )


def _from_parquet(content: Bytes) -> Table:
    from pyarrow.parquet import ParquetFile  # slow to import

    def load(places: Sequence[int]) -> list[pa.ChunkedArray]:
        wanted = [file.schema_arrow.names[at] for at in places]
        require_room(file.metadata.num_rows * len(places) * 24)
        flat = [name for name in wanted if not pa.types.is_nested(first[name].type)]
        table = ParquetFile(pa.BufferReader(content), read_dictionary=flat).read(wanted)
        return [table[name] for name in wanted]

    file = ParquetFile(pa.BufferReader(content))
    first = pa.Table.from_batches(list(islice(file.iter_batches(SAMPLE_ROWS), 1)), file.schema_arrow)
    table = _typed(first.column_names, [column.to_pylist() for column in first.columns], load, "Parquet")
    return replace(table, locate=lambda row: f"row {row + 1}")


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


def _from_json_lines(text: Bytes, schema: Schema) -> Table:
    # Numbers stay text, so that long ids stay exact.
    decode = json.JSONDecoder(parse_int=str, parse_float=lambda number: number.removesuffix(".0")).decode
    require_room(12 * len(text))
    records, lines = [], []
    for number, line in enumerate(io.TextIOWrapper(io.BytesIO(text), encoding="utf-8"), start=1):
        if line.strip():
            try:
                record = decode(line)
            except (ValueError, RecursionError):
                record = None
            require(
                isinstance(record, dict),
                f"line {number} is not a whole JSON object. Save one object per line.",
            )
            records.append(record)
            lines.append(number)
    table = _from_frame(pd.DataFrame(records, dtype=object), schema, "JSON Lines")
    return replace(table, locate=lambda row: f"line {lines[row]}")
