"""A folder or a glob of files that together hold one table."""

import glob
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from recmodels.data.io.table import NoRows, Table, as_text, counted
from recmodels.errors import UserError, require

# What may differ between the names of shards: a partition's value unless it is a split, a UUID, and numbers.
_SERIAL = re.compile(r"=(?!train|test)[^/]*/|[0-9a-f]{8}[0-9a-f-]*|\d+")


def find_shards(path: Path) -> dict[str, Path]:
    """The files that a folder or a glob stands for, by name, with part-2 before part-10."""
    if not (path.is_dir() or (glob.has_magic(str(path)) and not path.exists())):
        return {}
    root = next(folder for folder in (path, *path.parents) if folder.is_dir())
    pattern = "**" if path == root else str(path.relative_to(root))
    matches = map(Path, glob.glob(pattern, root_dir=root, recursive=True))  # noqa: PTH207 (it takes any pattern)
    names = [match.as_posix() for match in matches if (root / match).is_file()]
    names = [name for name in names if not re.search(r"(^|/)_", name)]  # such as Spark's _SUCCESS
    require(names, "the folder holds no file." if path == root else "no such file.")
    names.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
    series = list({_SERIAL.sub("", name): name for name in names}.values())
    require(  # train.csv and test.csv have the same columns, and together they would be a leak
        len(series) == 1 or path != root,
        f"{' and '.join(series[:2])} differ in more than their numbers, so they may not be one table. "
        "Name one file, or the parts of one table with a glob, as in part-*.csv.",
    )
    return {name: root / name for name in names}


def joined(shards: dict[str, Path], open_file: Callable[[Path], Table]) -> Table:
    tables, sizes = {}, {}
    for name, path in shards.items():
        with _within(name), suppress(NoRows):
            tables[name] = _with_partition(open_file(path), name)
    if not tables:
        raise NoRows("there are no rows.")
    (first_name, first), *_ = tables.items()
    for name, table in tables.items():
        require(
            (table.header, table.width, table.separator) == (first.header, first.width, first.separator),
            f"{name} does not have the columns and format of {first_name}. Name only the parts of one table.",
        )

    def load(places: Sequence[int]) -> list[pa.ChunkedArray]:
        parts = []
        for name, table in tables.items():
            with _within(name):
                parts.append(table.load(places))
            sizes[name] = len(parts[-1][0])
        return [_concatenated(column) for column in zip(*parts, strict=True)]

    def locate(row: int) -> str:
        ends = np.cumsum(list(sizes.values()))
        name = list(sizes)[at := int(ends.searchsorted(row, side="right"))]
        return f"{name}, {tables[name].locate(row - int(ends[at]) + sizes[name])}"

    encoding = "Windows-1252" if "Windows-1252" in [table.encoding for table in tables.values()] else None
    form = f"{counted(len(tables), 'file')} ({', '.join(tables)[:100]}), {first.form}"
    return replace(first, load=load, locate=locate, form=form, encoding=encoding)


@contextmanager
def _within(shard: str) -> Iterator[None]:
    try:
        yield
    except (UserError, pa.ArrowException) as error:
        raise UserError(f"in {shard}, {error}") from error


def _with_partition(table: Table, name: str) -> Table:
    """A folder such as date=2024-03-14 stands for a column that its files leave out."""
    folders = re.findall(r"([^/=]+)=(?:__HIVE_DEFAULT_PARTITION__)?([^/]*)/", name)
    keys = {key: unquote(cell) for key, cell in folders if table.header and key not in table.header}
    sample = [*table.sample, *([cell] for cell in keys.values())]

    def load(places: Sequence[int]) -> list[pa.ChunkedArray]:
        own = [at for at in places if at < table.width] or [0]
        columns = dict(zip(own, table.load(own), strict=True))
        for at, cell in enumerate(keys.values(), table.width):
            columns[at] = pa.chunked_array([pa.repeat(cell, len(columns[own[0]]))])
        return [columns[at] for at in places]

    return replace(table, header=[*table.header, *keys], sample=sample, load=load)


def _concatenated(parts: Sequence[pa.ChunkedArray]) -> pa.ChunkedArray:
    """Shards may differ in a column's type. A float then becomes text as it would in a CSV file."""
    if len({part.type for part in parts}) > 1:
        parts = [
            pa.chunked_array([list(map(as_text, part.to_pylist()))], pa.string())
            if pa.types.is_floating(part.type)
            else part.cast(pa.string())
            for part in parts
        ]
    return pa.chunked_array([chunk for part in parts for chunk in part.chunks], parts[0].type)
