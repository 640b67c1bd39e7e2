"""Delimited text. Arrow splits a tidy file; any other goes line by line, so that a bad line is named."""

import csv
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice, pairwise
from statistics import mode

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from recmodels.data.io.advice import set_to
from recmodels.data.io.columns import RATINGS, Schema
from recmodels.data.io.files import Bytes
from recmodels.data.io.header import BLANK, COLONS, COMMENT, QUOTED_CELL, read_head, require_no_data, shown
from recmodels.data.io.table import SAMPLE_ROWS, NoRows, Table, mixes_separators, mostly
from recmodels.data.io.times import is_time
from recmodels.errors import UserError, require

LONGEST_LINE = 2**20  # bytes
_BLOCK = 8 * LONGEST_LINE
_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
# A line, or several if a quoted cell runs over them.
_WHOLE_CELL = rf"(?:(?<![^,;|\t\r\n])|(?<=[,;] )){QUOTED_CELL}(?![^,;|\t\r\n ])"
_ROW = re.compile(rf'(?!\Z)(?:[^"\r\n]++|{_WHOLE_CELL}|")*+(?:\r\n?|\n)?'.encode())
_QUOTINGS = {"": QUOTED_CELL, "\\": r'"(?:[^"\\]|\\[\s\S])*"'}  # by the character that escapes a quote
_REPEATING = pa.dictionary(pa.int32(), pa.string())  # far smaller than one string per row


def read_delimited(text: Bytes, encoding: str, schema: Schema) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), 16 * LONGEST_LINE))
    lines = [line[0] for line in islice(_ROW.finditer(text), SAMPLE_ROWS)]
    head = read_head([line.decode(errors="replace") for line in lines], schema)
    above = b"".join(lines[: head.lines_above])
    body = _Body(text, len(above), len(above.splitlines()), head.separator)
    rows = list(islice((cells for _, cells in body.records() if "".join(cells).strip(BLANK)), SAMPLE_ROWS))
    if not rows:
        raise NoRows("there are no rows under the header.")
    header = head.header
    table = _lists(body, header, schema) if schema.layout == "lists" else _columns(body, header, rows, schema)
    form = f"{encoding} text {head}" + ", comments among the rows skipped" * body.has_comments
    return replace(table, form=form, separator=head.separator, encoding=encoding)


class _Body:
    """The text under the header, and how it is written."""

    def __init__(self, whole: Bytes, start: int, lines_above: int, separator: str) -> None:
        def holds(sign: bytes, pattern: str = "") -> bool:
            return whole.find(sign, start) >= 0 and _matches(self.text, pattern)  # a find is far faster

        self.separator, self.lines_above = separator, lines_above
        self.text = memoryview(whole)[start:]
        if separator == COLONS:
            self.text = memoryview(whole[start:].replace(b"::", COLONS.encode()))
        self.escape = self._escape() if separator != COLONS and holds(b'"') else None  # None: no quoting
        self.has_comments = holds(b"#", rf"(?:^|[\r\n]){COMMENT}")
        padding = f"(?:^|[{separator}\r\n]) "
        self.is_padded = holds(b" ", padding) if separator == " " else holds(b'"', padding + '+"')

    def _escape(self) -> str | None:
        """Of the quoting that fits all cells. A parser would let an open quote swallow the rows after it."""
        ends, pad = f"{self.separator}\r\n", "" if self.separator == " " else " *"
        cells = {key: f'(?:{pad}(?:{form}{pad}|[^ "{ends}][^{ends}]*|))' for key, form in _QUOTINGS.items()}
        for escape, cell in cells.items():
            if _matches(self.text, f"^(?:{cell}[{ends}])*{cell}$"):
                return escape
        if self.separator in "\t|":  # such files are often written with no quoting at all
            return None
        starts = [re.match(f"(?:{cell}[{ends}])*+".encode(), self.text) for cell in cells.values()]
        line = self.lines_above + max(len((bytes(sound[0]) + b".").splitlines()) for sound in starts if sound)
        raise UserError(
            f"line {line} has a quote that does not close at the end of its cell. "
            'Write a quote inside a quoted cell twice, as in "a ""b"" c".'
        )

    def records(self, width: int = 0) -> Iterator[tuple[int, list[str]]]:
        """The cells of each line that is no comment, with the line's number."""
        lines = enumerate((line[0].decode() for line in _LINE.finditer(self.text)), self.lines_above + 1)
        rest = (line for _, line in lines)  # a quoted cell may run on
        for number, line in lines:
            if len(line) > LONGEST_LINE:
                raise UserError(f"line {number} is longer than the limit of {LONGEST_LINE:,} bytes.")
            if self.has_comments and re.match(COMMENT, line):
                require_no_data(line, number, self.separator, width, among_rows=True)
                continue
            reader = csv.reader(
                chain([line], rest),
                delimiter=self.separator,
                quoting=csv.QUOTE_NONE if self.escape is None else csv.QUOTE_MINIMAL,
                escapechar=self.escape or None,
                skipinitialspace=self.is_padded,
            )
            yield number, next(reader)

    def split(self, kinds: dict[int, pa.DataType], length: int) -> list[pa.ChunkedArray]:
        """The columns at the keys of `kinds`, or `ArrowInvalid` unless each row has `length` cells."""
        types = {str(at): kind for at, kind in kinds.items()}
        options = (
            pyarrow.csv.ReadOptions(column_names=list(map(str, range(length))), block_size=_BLOCK),
            pyarrow.csv.ParseOptions(
                delimiter=self.separator,
                quote_char=self.escape is not None and '"',
                escape_char=self.escape or False,
                newlines_in_values=self.escape is not None,
                invalid_row_handler=lambda row: "error" if row.text.strip(BLANK) else "skip",
            ),
            pyarrow.csv.ConvertOptions(column_types=types, include_columns=list(types), check_utf8=False),
        )
        # Arrow's own threads would hold the file twice. Quoted text is one piece: a line may end in a cell.
        steps = range(2 * _BLOCK, len(self.text) - _BLOCK, 2 * _BLOCK) if self.escape is None else ()
        cuts = [0, *(next(_LINE.finditer(self.text, step)).end() for step in steps), len(self.text)]
        pieces = [pa.BufferReader(self.text[start:stop]) for start, stop in pairwise(cuts)]
        with ThreadPoolExecutor(pa.cpu_count()) as pool:
            parts = pool.map(lambda piece: pyarrow.csv.open_csv(piece, *options).read_all(), pieces)
            return pa.concat_tables(parts).columns


def _columns(body: _Body, header: list[str], first_rows: list[list[str]], schema: Schema) -> Table:
    """Rows that all have the same cells. Separators may trail the header, the rows, or both."""
    length = max(mode(map(len, first_rows)), _filled(header))  # with the blanks after trailing separators
    width = min(length, len(header) or length)
    if not header and schema.layout == "rows":
        width = max(_filled(row[:length]) for row in first_rows)
    sample = [[row[at].strip()[:200] for row in first_rows if at < len(row)] for at in range(width)]
    kinds = [pa.string() if mostly(is_time, cells) else _REPEATING for cells in sample]
    for at in schema.places("time", header) or [3] * (schema == RATINGS and not header):
        if 0 <= at < width and all(re.fullmatch(r"[1-9]\d{8,}", cell) for cell in sample[at]):
            kinds[at] = pa.int64()  # epochs take half the time and memory that their text does
    ends_in_title = "title" in schema.roles and (schema.places("title", header) or [1]) == [width - 1]
    may_be_lists = not schema.is_side_table and (not header or width == 2)

    def rows() -> Iterator[tuple[int, list[str]]]:
        """Line by line. Of the empty rows it keeps those that Arrow does, so that both count alike."""
        for line, cells in body.records(width):
            if len(cells) != length and not "".join(cells).strip(BLANK):
                continue
            # Where the last column may be blank, a spare blank cell may be a row that has shifted.
            if len(cells) >= width >= _filled(cells) and (len(cells) == length or all(sample[-1])):
                yield line, cells
            elif len(cells) > width and ends_in_title and body.separator == ",":
                yield line, [*cells[: width - 1], ",".join(cells[width - 1 : _filled(cells)])]
            elif not cells[0].startswith("#"):
                lists = f" If a line is a user and their items, set {set_to('layout', 'lists')}."
                raise UserError(
                    f"line {line} ({shown(body.separator.join(cells))}) does not have the table's {width} "
                    f"cells, but {len(cells)}.{lists * may_be_lists} If it is damaged, complete or delete "
                    "it, or put quotes around a cell that holds the separator."
                )

    def load(places: Sequence[int]) -> list[pa.ChunkedArray]:
        if not (body.has_comments or body.is_padded):
            with suppress(pa.ArrowInvalid):
                trailing = dict.fromkeys(range(width, length), _REPEATING)
                columns = body.split({at: kinds[at] for at in places} | trailing, length)
                if not any(any(column.unique().to_pylist()) for column in columns[len(places) :]):
                    return columns[: len(places)]
        batches, remaining = [], rows()
        while batch := list(islice(remaining, 10_000)):
            batches.append([pa.array([cells[at] for _, cells in batch], pa.string()) for at in places])
        return list(map(pa.chunked_array, zip(*batches, strict=True)))

    if not list(islice(rows(), SAMPLE_ROWS)):  # first, as uneven rows say more than columns that do not fit
        raise NoRows("there are only comments under the header.")
    return Table(header[:width], sample, load, lambda row: f"line {next(islice(rows(), row, None))[0]}")


def _lists(body: _Body, header: list[str], schema: Schema) -> Table:
    """A row for each item of a line that holds a user and then their items."""
    is_of_pairs = any(RATINGS.places(role, header) for role in RATINGS.optional)
    require(not is_of_pairs, f"its header names a rating or a time. Set {set_to('layout', 'rows')}.")
    require(schema.places("user", header) in ([], [0]), "with lists, the user must come first on each line.")
    lines, users, items = [], [], []
    for line, cells in body.records():
        own = [cell for cell in cells[1:] if cell.strip()]
        lines += [line] * len(own)
        users += cells[:1] * len(own)
        items += own
    is_mixed = mostly(mixes_separators, items[:SAMPLE_ROWS])
    require(not is_mixed, "users and items are split at different separators. Use one.")
    return Table.of(["user", "item"], [users, items], lambda row: f"line {lines[row]}")


def _filled(cells: list[str]) -> int:
    """How many cells there are before the blanks at the end."""
    return next((count for count in range(len(cells), 0, -1) if cells[count - 1].strip()), 0)


def _matches(text: memoryview, pattern: str) -> bool:
    """`re.search`, but in linear time and at the speed that a whole file needs."""
    offsets = pa.array([0, len(text)], pa.int64()).buffers()[1]
    uncopied = pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, pa.py_buffer(text)])
    return pc.match_substring_regex(uncopied, pattern)[0].as_py()
