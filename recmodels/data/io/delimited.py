"""Delimited text. Arrow splits a tidy file; any other goes line by line, so that a bad line is named."""

import csv
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice, pairwise
from statistics import mode

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from recmodels.data.io.advice import set_to
from recmodels.data.io.columns import RATINGS, Schema
from recmodels.data.io.files import Bytes
from recmodels.data.io.header import (
    BLANK,
    COLONS,
    COMMENT,
    QUOTED_CELL,
    SEPARATORS,
    read_head,
    require_no_data,
    shown,
)
from recmodels.data.io.table import SAMPLE_ROWS, NoRows, Table, counted, mostly
from recmodels.data.io.times import is_time
from recmodels.errors import UserError, require

LONGEST_LINE = 2**20  # bytes
_BLOCK = 8 * LONGEST_LINE
_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_ESCAPED_CELL = r'"(?:[^"\\]|\\[\s\S])*"'
_REPEATING = pa.dictionary(pa.int32(), pa.string())  # far smaller than one string per row


def read_delimited(text: Bytes, encoding: str, schema: Schema) -> Table:
    _require_short_lines(text)
    csv.field_size_limit(max(csv.field_size_limit(), 16 * LONGEST_LINE))
    lines = [line[0] for line in islice(_LINE.finditer(text), SAMPLE_ROWS)]
    head = read_head([line.decode(errors="replace") for line in lines], schema)
    body = _Body.of(text, sum(map(len, lines[: head.lines_above])), head.separator, head.lines_above)
    rows = list(islice((cells for _, cells in body.records() if "".join(cells).strip(BLANK)), SAMPLE_ROWS))
    if not rows:
        raise NoRows("there are no rows under the header.")

    form = f"{encoding} text split at {SEPARATORS[head.separator]}"
    form += f", {counted(head.title_lines, 'title or comment line')} skipped" * bool(head.title_lines)
    form += ", comments among the rows skipped" * body.has_comments
    header = head.header
    table = _lists(body, header, schema) if schema.layout == "lists" else _columns(body, header, rows, schema)
    return replace(table, form=form, separator=head.separator, encoding=encoding, has_index=head.has_index)


def _columns(body: "_Body", header: list[str] | None, rows: list[list[str]], schema: Schema) -> Table:
    # Separators may trail the header, the rows, or both.
    length = max(mode(map(len, rows)), _filled(header or []))
    width = min(length, len(header)) if header else length
    if not header and schema.layout == "rows":
        width = max(_filled(row[:length]) for row in rows)
    header = header and header[:width]
    sample = [[row[place].strip()[:200] for row in rows if place < len(row)] for place in range(width)]
    title = (schema.places("title", header or ()) or [1]) if "title" in schema.roles else None
    may_be_lists = not schema.is_side_table and (header is None or width == 2)
    advice = f" If a line is a user and their items, set {set_to('layout', 'lists')}." * may_be_lists
    kinds = [pa.string() if mostly(is_time, cells) else _REPEATING for cells in sample]
    for place in schema.places("time", header or ()) or [3] * (schema == RATINGS and not header):
        if 0 <= place < width and all(re.fullmatch(r"[1-9]\d{8,}", cell) for cell in sample[place]):
            kinds[place] = pa.int64()  # epochs take half the time and memory that their text does
    grid = _Grid(body, sample, kinds, length, title == [width - 1] and body.separator == ",", advice)
    list(islice(grid.rows(), SAMPLE_ROWS))  # uneven rows say more than columns that do not fit
    return Table(header, sample, grid.load, grid.locate)


def _lists(body: "_Body", header: list[str] | None, schema: Schema) -> Table:
    """Two columns: the first cell of each line, and a list of its other cells."""
    is_of_pairs = header and any(RATINGS.places(role, header) for role in RATINGS.optional)
    require(not is_of_pairs, f"its header names a rating or a time. Set {set_to('layout', 'rows')}.")
    user = schema.places("user", header or ())
    require(user in ([], [0]), "with lists, the user must come first on each line.")
    lines, users, items = [], [], []
    for line, cells in body.records():
        lines.append(line)
        users.append("".join(cells[:1]))
        items.append([cell for cell in cells[1:] if cell.strip()])
    columns = [pa.chunked_array([users], pa.string()), pa.chunked_array([items], pa.list_(pa.string()))]
    return Table(None, [[], []], lambda _: columns, lambda row: f"line {lines[row]}")


@dataclass(frozen=True)
class _Body:
    """The text under the header, and how it is written."""

    text: bytes | memoryview
    separator: str
    lines_above: int
    has_comments: bool
    is_padded: bool = False  # spaces come before cells
    is_quoted: bool = False
    escape: str | None = None

    @classmethod
    def of(cls, whole: Bytes, offset: int, separator: str, lines_above: int) -> "_Body":
        text = memoryview(whole)[offset:]
        has_comments = whole.find(b"#", offset) >= 0 and _matches(text, rf"(?:^|[\r\n]){COMMENT}")
        if separator == COLONS:
            return cls(bytes(text).replace(b"::", COLONS.encode()), separator, lines_above, has_comments)
        is_padded = separator == " " and _matches(text, r"(?:^|[ \r\n]) ")
        body = cls(text, separator, lines_above, has_comments, is_padded)
        return body._quoted() if whole.find(b'"', offset) >= 0 else body

    def _quoted(self) -> "_Body":
        """A parser would let a quote that never closes swallow the rows after it."""
        ends, pad = f"{self.separator}\r\n", "" if self.separator == " " else " *"
        cells = {
            escape: f'(?:{pad}(?:{quoted}{pad}|[^ "{ends}][^{ends}]*|))'
            for escape, quoted in ((None, QUOTED_CELL), ("\\", _ESCAPED_CELL))
        }
        for escape, cell in cells.items():
            if _matches(self.text, f"^(?:{cell}[{ends}])*{cell}$"):
                is_padded = self.is_padded or (bool(pad) and _matches(self.text, f'(?:^|[{ends}]) +"'))
                return replace(self, is_padded=is_padded, is_quoted=True, escape=escape)
        if self.separator in "\t|":  # such files are often written with no quoting at all
            return self
        starts = [re.match(f"(?:{cell}[{ends}])*+".encode(), self.text) for cell in cells.values()]
        line = self.lines_above + max(len((bytes(sound[0]) + b".").splitlines()) for sound in starts if sound)
        raise UserError(
            f"line {line} has a quote that does not close at the end of its cell. "
            'Write a quote inside a quoted cell twice, as in "a ""b"" c".'
        )

    def pieces(self) -> list[pa.BufferReader]:
        """Runs of whole lines. Quoted text stays in one, since a line may end inside a cell."""
        steps = () if self.is_quoted else range(2 * _BLOCK, len(self.text) - _BLOCK, 2 * _BLOCK)
        cuts = [0, *(next(_LINE.finditer(self.text, step)).end() for step in steps), len(self.text)]
        return [pa.BufferReader(memoryview(self.text)[start:stop]) for start, stop in pairwise(cuts)]

    def records(self, width: int = 0) -> Iterator[tuple[int, list[str]]]:
        """The cells of each line that is no comment, with the line's number."""
        lines = enumerate((line[0].decode() for line in _LINE.finditer(self.text)), self.lines_above + 1)
        rest = (line for _, line in lines)  # a quoted cell may run on
        for number, line in lines:
            if self.has_comments and re.match(COMMENT, line):
                require_no_data(line, number, self.separator, width, among_rows=True)
                continue
            reader = csv.reader(
                chain([line], rest),
                delimiter=self.separator,
                quoting=csv.QUOTE_MINIMAL if self.is_quoted else csv.QUOTE_NONE,
                escapechar=self.escape,
                skipinitialspace=self.is_padded,
            )
            try:
                yield number, next(reader)
            except csv.Error as error:
                raise UserError(
                    f"a quoted cell runs on from line {number}. Look for a stray quote."
                ) from error


@dataclass(frozen=True)
class _Grid:
    """A body whose rows must all have the same cells."""

    body: _Body
    sample: list[list[str]]
    kinds: list[pa.DataType]  # what Arrow reads each column as
    length: int  # of a usual row, with the blanks after trailing separators
    ends_in_title: bool  # which may hold bare commas
    advice: str

    def load(self, places: Sequence[int]) -> list[pa.ChunkedArray]:
        if not (self.body.has_comments or self.body.is_padded):
            with suppress(pa.ArrowInvalid):
                return self._split_by_arrow(places)
        chunks: list[list[pa.Array]] = [[] for _ in places]
        rows = self.rows()
        while batch := list(islice(rows, 10_000)):
            for column, place in zip(chunks, places, strict=True):
                column.append(pa.array([cells[place] for _, cells in batch], pa.string()))
        return [pa.chunked_array(column, pa.string()) for column in chunks]

    def _split_by_arrow(self, places: Sequence[int]) -> list[pa.ChunkedArray]:
        body, trailing = self.body, range(len(self.sample), self.length)
        types = {str(at): self.kinds[at] for at in places}
        types |= {str(at): _REPEATING for at in trailing}
        options = (
            pyarrow.csv.ReadOptions(column_names=list(map(str, range(self.length))), block_size=_BLOCK),
            pyarrow.csv.ParseOptions(
                delimiter=body.separator,
                quote_char=body.is_quoted and '"',
                escape_char=body.escape or False,
                newlines_in_values=body.is_quoted,
                invalid_row_handler=lambda row: "error" if row.text.strip(BLANK) else "skip",
            ),
            pyarrow.csv.ConvertOptions(column_types=types, include_columns=list(types), check_utf8=False),
        )
        # Arrow's own threads would hold the whole file in memory a second time.
        with ThreadPoolExecutor(pa.cpu_count()) as pool:
            parts = pool.map(lambda piece: pyarrow.csv.open_csv(piece, *options).read_all(), body.pieces())
            table = pa.concat_tables(parts)
        if any(cell.strip() for at in trailing for cell in table[str(at)].unique().to_pylist()):
            raise pa.ArrowInvalid("a cell after the last column")
        return [table[str(at)] for at in places]

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Line by line. Of the empty rows it keeps those that Arrow does, so that both count alike."""
        width, ends_blank = len(self.sample), not all(self.sample[-1])
        for line, cells in self.body.records(width):
            if len(cells) != self.length and not "".join(cells).strip(BLANK):
                continue
            # Where the last column may be blank, a spare blank cell may be a row that has shifted.
            if len(cells) >= width >= _filled(cells) and (len(cells) == self.length or not ends_blank):
                yield line, cells
            elif len(cells) > width and self.ends_in_title:
                yield line, [*cells[: width - 1], ",".join(cells[width - 1 : _filled(cells)])]
            elif not cells[0].startswith("#"):
                raise UserError(
                    f"line {line} ({shown(self.body.separator.join(cells))}) does not have the "
                    f"table's {width} cells, but {len(cells)}.{self.advice} If it is damaged, "
                    "complete or delete it, or put quotes around a cell that holds the separator."
                )

    def locate(self, row: int) -> str:
        return f"line {next(islice(self.rows(), row, None))[0]}"


def _filled(cells: list[str]) -> int:
    """How many cells there are before the blanks at the end."""
    return next((count for count in range(len(cells), 0, -1) if cells[count - 1].strip()), 0)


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


def _matches(text: bytes | memoryview, pattern: str) -> bool:
    """`re.search`, but in linear time and at the speed that a whole file needs."""
    offsets = pa.array([0, len(text)], pa.int64()).buffers()[1]
    uncopied = pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, pa.py_buffer(text)])
    return pc.match_substring_regex(uncopied, pattern)[0].as_py()
