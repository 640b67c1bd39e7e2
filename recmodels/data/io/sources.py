"""Any supported source, as a table of cells."""

import io
import json
import os
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

import pandas as pd
import pyarrow as pa

from recmodels.data.io.columns import Layout
from recmodels.data.io.delimited import read_delimited
from recmodels.data.io.files import Bytes, as_utf8, require_memory, unpacked
from recmodels.data.io.table import Table
from recmodels.errors import UserError, require

Source: TypeAlias = str | os.PathLike[str] | zipfile.Path | pd.DataFrame


def as_path(source: Source) -> Path | zipfile.Path:
    if isinstance(source, zipfile.Path):
        return source
    require(
        isinstance(source, str | os.PathLike),
        f"expected a path or a pandas DataFrame, not {type(source).__name__}.",
    )
    return Path(os.path.expanduser(source))  # noqa: PTH111 (Path.expanduser fails on "~draft.csv")


def open_table(source: Source, layout: Layout) -> Table:
    """The columns of `layout`. A file's format is told by its content, whatever its name."""
    if isinstance(source, pd.DataFrame):
        return _from_frame(source, layout, "DataFrame", lambda row: f"row {row} (counted from 0)")
    content = unpacked(as_path(source))
    if content[:4] == b"PAR1":
        return _from_parquet(content, layout)
    text, encoding = as_utf8(content)
    require(not re.match(rb"\s*\[\s*[\[{]", text), "this is a JSON array. Save one object per line, or CSV.")
    if re.match(rb'\s*\{\s*"', text):
        return _from_json_lines(text, layout)
    return read_delimited(text, encoding, layout)


def _from_frame(frame: pd.DataFrame, layout: Layout, form: str, locate: Callable[[int], str]) -> Table:
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if levels and not layout.is_header([str(name) for name in frame.columns]):
        frame = frame.reset_index(levels)
    unnamed = list(frame.columns) == list(range(frame.shape[1]))
    header = None if unnamed else [str(name) for name in frame.columns]
    positions = layout.positions(header, frame.shape[1])
    cells = {role: frame.iloc[:, place] for role, place in positions.items()}
    return Table(cells, positions, header, form, locate)


def _from_parquet(content: Bytes, layout: Layout) -> Table:
    import pyarrow.parquet  # slow to import

    try:
        file = pyarrow.parquet.ParquetFile(pa.BufferReader(content))
        header = file.schema_arrow.names
        positions = layout.positions(header, len(header))
        require_memory(file.metadata.num_rows * len(positions) * 24)
        table = file.read([header[place] for place in positions.values()])
        # Integers with gaps must not pass through floats.
        exact = {kind: pd.ArrowDtype(kind) for kind in table.schema.types if pa.types.is_integer(kind)}
        frame = table.to_pandas(types_mapper=exact.get, ignore_metadata=True)
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"the Parquet file is damaged ({error}).") from error
    cells = {role: frame[header[place]] for role, place in positions.items()}
    return Table(cells, positions, header, "Parquet", lambda row: f"row {row + 1}")


def _from_json_lines(text: Bytes, layout: Layout) -> Table:
    # Numbers stay text, so that long ids stay exact.
    decode = json.JSONDecoder(parse_int=str, parse_float=lambda number: number.removesuffix(".0")).decode
    require_memory(12 * len(text))
    records, lines = [], []
    for number, line in enumerate(io.TextIOWrapper(io.BytesIO(text), encoding="utf-8"), start=1):
        if line.strip():
            try:
                record = decode(line)
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict):
                raise UserError(f"line {number} is not a whole JSON object. Save one object per line.")
            records.append(record)
            lines.append(number)
    frame = pd.DataFrame(records, dtype=object)
    return _from_frame(frame, layout, "JSON Lines", lambda row: f"line {lines[row]}")
