"""Reads a folder or a glob of files that together hold one table."""

import glob
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from recmodels.data.io.table import NoRows, RawTable, as_text, pluralized
from recmodels.errors import UserError, require

# The names of one table's parts may differ in numbers, in a UUID, and in the value of a folder such as
# date=2024-03-14, unless that value starts with train or test.
_VARYING_IN_NAMES = re.compile(r"=(?!train|test)[^/]*/|[0-9a-f]{8}[0-9a-f-]*|\d+")


def find_part_files(path: Path) -> dict[str, Path]:
    """Return the files of a folder or a glob by name, part-2 before part-10. A plain file gives none."""
    is_glob = glob.has_magic(str(path)) and not path.exists()
    if not (path.is_dir() or is_glob):
        return {}
    root = next(folder for folder in (path, *path.parents) if folder.is_dir())
    pattern = str(path.relative_to(root)) if is_glob else "**"
    matches = map(Path, glob.glob(pattern, root_dir=root, recursive=True))  # noqa: PTH207 (it takes any pattern)
    names = [match.as_posix() for match in matches if (root / match).is_file()]
    names = [name for name in names if not re.search(r"(^|/)_", name)]  # This skips Spark's _SUCCESS.
    require(names, "no such file." if is_glob else "the folder holds no file.")
    names.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
    one_name_per_table = list({_VARYING_IN_NAMES.sub("", name): name for name in names}.values())
    require(  # train.csv and test.csv have the same columns, and joining them would leak the test rows.
        len(one_name_per_table) == 1 or is_glob,
        f"{' and '.join(one_name_per_table[:2])} differ in more than their numbers, so they may not be one "
        "table. Name one file, or the parts of one table with a glob, as in part-*.csv.",
    )
    return {name: root / name for name in names}


def concatenate_parts(part_files: dict[str, Path], open_file: Callable[[Path], RawTable]) -> RawTable:
    """Open the files as one table. Empty ones are skipped, and the others must have the same columns."""
    tables = {}
    for name, path in part_files.items():
        with _errors_naming(name), suppress(NoRows):
            tables[name] = _with_partition_columns(open_file(path), name)
    if not tables:
        raise NoRows("there are no rows.")
    first_name, first = next(iter(tables.items()))
    for name, table in tables.items():
        require(
            (table.header, table.width, table.separator) == (first.header, first.width, first.separator),
            f"{name} does not have the columns and format of {first_name}. Name only the parts of one table.",
        )
    n_rows: dict[str, int] = {}  # `load` fills this in, and `locate` is only called after it.

    def load(positions: Sequence[int]) -> list[pa.ChunkedArray]:
        parts = []
        for name, table in tables.items():
            with _errors_naming(name):
                columns = table.load(positions)
            parts.append(columns)
            n_rows[name] = len(columns[0])
        return [_concatenate_column(column) for column in zip(*parts, strict=True)]

    def locate(row: int) -> str:
        """Say where the user finds a row, as in "part-2.csv, line 7"."""
        ends = np.cumsum(list(n_rows.values()))
        index = int(ends.searchsorted(row, side="right"))
        name = list(n_rows)[index]
        first_row = int(ends[index]) - n_rows[name]
        return f"{name}, {tables[name].locate(row - first_row)}"

    # Almost any bytes pass for Windows-1252, so if any part was read as that, ids are later checked for
    # garbled letters. No other encoding needs to be recorded.
    encoding = "Windows-1252" if any(table.encoding == "Windows-1252" for table in tables.values()) else None
    description = f"{pluralized(len(tables), 'file')} ({', '.join(tables)[:100]}), {first.description}"
    return replace(first, load=load, locate=locate, description=description, encoding=encoding)


@contextmanager
def _errors_naming(file_name: str) -> Iterator[None]:
    try:
        yield
    except (UserError, pa.ArrowException) as error:
        raise UserError(f"in {file_name}, {error}") from error


def _with_partition_columns(table: RawTable, file_name: str) -> RawTable:
    """Add a constant column for each folder in the file's path that is named like date=2024-03-14."""
    folders = re.findall(r"([^/=]+)=(?:__HIVE_DEFAULT_PARTITION__)?([^/]*)/", file_name)
    constants = {key: unquote(cell) for key, cell in folders if table.header and key not in table.header}
    # `sample` holds the first cells of each column.
    sample = [*table.sample, *([cell] for cell in constants.values())]

    def load(positions: Sequence[int]) -> list[pa.ChunkedArray]:
        # At least one column is loaded from the file, to learn its number of rows.
        in_file = [position for position in positions if position < table.width] or [0]
        columns = dict(zip(in_file, table.load(in_file), strict=True))
        n_rows = len(columns[in_file[0]])
        for position, cell in enumerate(constants.values(), table.width):
            columns[position] = pa.chunked_array([pa.repeat(cell, n_rows)])
        return [columns[position] for position in positions]

    return replace(table, header=[*table.header, *constants], sample=sample, load=load)


def _concatenate_column(parts: Sequence[pa.ChunkedArray]) -> pa.ChunkedArray:
    """Join one column's parts. If they differ in type, all become text as they would in a CSV file."""
    if len({part.type for part in parts}) > 1:
        parts = [_as_text_column(part) for part in parts]
    return pa.chunked_array([chunk for part in parts for chunk in part.chunks], parts[0].type)


def _as_text_column(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_floating(cells.type):
        return pa.chunked_array([list(map(as_text, cells.to_pylist()))], pa.string())
    return cells.cast(pa.string())
