"""Delimited text. Arrow splits the rows; the rest is here so that a bad line is named, never misread."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from recmodels.data.io.columns import Layout
from recmodels.data.io.files import Bytes
from recmodels.data.io.header import BLANK, COLONS, HEAD_LINES, QUOTED_CELL, SEPARATORS, read_head, shown
from recmodels.data.io.table import Table
from recmodels.errors import UserError

LONGEST_LINE = 2**20  # bytes
_PIECE = 2**19  # bytes that stay in the cache
_REPEATING = pa.dictionary(pa.int32(), pa.string())  # far smaller than one string per row
_INTEGERS = {"user": pa.uint32(), "item": pa.uint32(), "time": pa.int64()}


def read_delimited(text: Bytes, encoding: str, layout: Layout) -> Table:
    _require_short_lines(text)
    lines = [line[0] for line in islice(re.finditer(rb"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", text), HEAD_LINES)]
    head = read_head([line.decode(errors="replace") for line in lines], layout)
    header, separator = head.header, head.separator
    width = named = len(header or head.first_row)
    if header and not any(header[len(head.first_row) :]) and not any(head.first_row[named:]):
        width = len(head.first_row)  # separators trail the header alone, or the rows alone
    positions = layout.positions(header and header[:width], min(width, named))

    offset = sum(map(len, lines[: head.lines_above]))
    quoted = separator != COLONS and text.find(b'"', offset) >= 0
    rows = _tidied(memoryview(text)[offset:], separator, quoted)
    quoted = quoted and _quotes_enclose_cells(rows, separator, head.lines_above)
    body = _Body(rows, separator, quoted, head.lines_above, width, min(width, named))

    form = f"{encoding} text split at {SEPARATORS[separator]}"
    if head.title_lines:
        form += f", {head.title_lines} title line{'s' * (head.title_lines > 1)} skipped"
    first = dict(enumerate(head.first_row))
    integers = [role for role in _INTEGERS if first.get(positions.get(role, -1), "").isdigit()]
    cells = body.cells(positions, integers if integers and not _has_leading_zero(rows, separator) else ())
    return Table(cells, positions, header, form, body.locate, separator, encoding)


@dataclass(frozen=True)
class _Body:
    """The rows under the header."""

    text: bytes | memoryview
    separator: str
    quoted: bool
    lines_above: int
    width: int  # cells in each row
    named: int  # the cells after these must be blank

    def cells(self, positions: dict[str, int], integers: Collection[str] = ()) -> dict[str, pd.Series]:
        """The columns at `positions` as text, or faster, as integers if all the roles in `integers` are."""
        unnamed = {str(place): _REPEATING for place in range(self.named, self.width)}
        types = unnamed | {
            str(place): _INTEGERS[role] if role in integers else pa.string() if role == "time" else _REPEATING
            for role, place in positions.items()
        }
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(self.text),
                pyarrow.csv.ReadOptions(
                    column_names=list(map(str, range(self.width))), block_size=2**21 if integers else 2**24
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self.separator,
                    quote_char=self.quoted and '"',
                    newlines_in_values=self.quoted,
                    invalid_row_handler=lambda row: "error" if row.text.strip(BLANK) else "skip",
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=types, include_columns=list(types), check_utf8=False, null_values=[""]
                ),
            )
        except pa.ArrowInvalid as error:
            if integers:
                return self.cells(positions)
            raise self._ragged() from error
        if any(cell.strip() for place in unnamed for cell in table[place].unique().to_pylist()):
            raise self._ragged()
        frame = table.to_pandas(types_mapper=lambda kind: None if kind == _REPEATING else pd.ArrowDtype(kind))
        return {role: frame[str(place)] for role, place in positions.items()}

    def locate(self, row: int) -> str:
        lines = (line for line, cells in self._records() if len(cells) == self.width)
        return f"line {next(islice(lines, row, None))}"

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        """Each row with the line that it starts on. Slow, so only for errors."""
        stream = io.TextIOWrapper(io.BytesIO(self.text), encoding="utf-8", newline="")
        reader = csv.reader(
            stream, delimiter=self.separator, quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        )
        limit, line = csv.field_size_limit(2**31 - 1), 1
        try:
            for cells in reader:
                yield self.lines_above + line, cells
                line = reader.line_num + 1
        finally:
            csv.field_size_limit(limit)

    def _ragged(self) -> UserError:
        for line, cells in self._records():
            if "".join(cells).strip(BLANK) and (
                len(cells) != self.width or "".join(cells[self.named :]).strip()
            ):
                return UserError(
                    f"line {line} ({shown(self.separator.join(cells))}) does not have the {self.named} cells "
                    f"that the table starts with, but {len(cells)}. Complete or delete the line, or put "
                    "quotes around a cell that holds the separator."
                )
        return UserError("a quoted cell runs over too many lines. Look for a stray quote.")


def _require_short_lines(text: Bytes) -> None:
    start = 0
    while len(text) - start > LONGEST_LINE:
        stop = start + LONGEST_LINE + 1
        end = text.rfind(b"\n", start, stop)
        end = max(end, text.rfind(b"\r", max(start, end), stop))
        if end < 0:
            line = len(text[:start].splitlines()) + 1
            raise UserError(f"line {line} is longer than the limit of {LONGEST_LINE:,} bytes.")
        start = end + 1


def _has_leading_zero(text: bytes | memoryview, separator: str) -> bool:
    """Whether a cell may start like 007 or 0x1F, which as an integer would become another id."""
    everything = np.frombuffer(text, dtype=np.uint8)

    def has_one(start: int) -> bool:
        piece = everything[start : start + _PIECE + 2]
        before, zero = piece[:-2], (piece[1:-1] == ord("0")) & (piece[2:] >= ord("0"))
        return bool((zero & ((before <= ord(",")) | (before == ord(separator)))).any())

    with ThreadPoolExecutor(2) as pool:
        return bool(re.match(rb"0[0-9xX]", text)) or any(pool.map(has_one, range(0, len(everything), _PIECE)))


def _tidied(text: memoryview, separator: str, quoted: bool) -> bytes | memoryview:
    """With a one-character separator, and no padding that would read as cells or hide an opening quote."""
    if separator == COLONS:
        return bytes(text).replace(b"::", COLONS.encode())
    if separator == " " and _matches(text, r"(?:^|[ \r\n]) | (?:[\r\n]|$)"):
        spare_spaces = r"(?<![^ \r\n]) +| +(?![^\r\n])"
        return re.sub(f"({QUOTED_CELL})|{spare_spaces}".encode(), rb"\1", bytes(text))
    if quoted and _matches(text, f'(?:^|[{separator}\r\n]) +"'):
        return re.sub(f"(?<![^{separator}\r\n]) *({QUOTED_CELL})".encode(), rb"\1", bytes(text))
    return text


def _quotes_enclose_cells(text: bytes | memoryview, separator: str, lines_above: int) -> bool:
    """Arrow would let a quote that never closes swallow the rows after it."""
    ends = f"{separator}\r\n"
    cell = f'(?:{QUOTED_CELL}{"" if separator == " " else " *"}|[^"{ends}][^{ends}]*|)'
    if _matches(text, f"^(?:{cell}[{ends}])*{cell}$"):
        return True
    if separator in "\t|":  # such files are often written with no quoting at all
        return False
    sound = re.match(f"(?:{cell}[{ends}])*+".encode(), text)
    assert sound is not None
    line = lines_above + len((bytes(sound[0]) + b".").splitlines())
    raise UserError(
        f"line {line} has a quote that does not close at the end of its cell. "
        'Write a quote inside a quoted cell twice, as in "a ""b"" c".'
    )


def _matches(text: bytes | memoryview, pattern: str) -> bool:
    """`re.search`, but in linear time and at the speed that a whole file needs."""
    offsets = pa.array([0, len(text)], pa.int64()).buffers()[1]
    uncopied = pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, pa.py_buffer(text)])
    return pc.match_substring_regex(uncopied, pattern)[0].as_py()
