"""Reads delimited text.

Arrow parses a well-formed file. Any other is read line by line in Python, so that a bad line can be named.

A `schema` describes one kind of table. Its roles are what the columns may mean, such as "user" or "time",
listed in the order of the columns of a table with no header.
`RATINGS` is the schema of the interactions, and a side table is any other, such as one of items or tags.
A schema's `layout` says what a line holds: one record ("rows"), a user and their items ("lists"), or a user's
ratings with a column for each item ("matrix").
"""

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

from recmodels.data.io.advice import format_setting
from recmodels.data.io.columns import RATINGS, TableSchema
from recmodels.data.io.files import Bytes
from recmodels.data.io.header import (
    BLANK_CHARACTERS,
    COMMENT,
    DOUBLE_COLON,
    QUOTED_CELL,
    quote_line,
    read_preamble,
    require_not_data,
)
from recmodels.data.io.table import (
    SAMPLE_CELL_LENGTH,
    SAMPLE_ROWS,
    NoRows,
    RawTable,
    mixes_separators,
    mostly,
)
from recmodels.data.io.times import is_time
from recmodels.errors import UserError, require

MAX_LINE_BYTES = 2**20
_BLOCK_BYTES = 8 * MAX_LINE_BYTES  # Arrow parses this much at a time.
_BATCH_ROWS = 10_000  # The line-by-line path holds this many rows as Python objects at a time.
_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
# This matches a quoted cell only between line ends or possible separators.
_WHOLE_QUOTED_CELL = rf"(?:(?<![^,;|\t\r\n])|(?<=[,;] )){QUOTED_CELL}(?![^,;|\t\r\n ])"
# A row is one line, or several if a quoted cell runs over them.
_ROW = re.compile(rf'(?!\Z)(?:[^"\r\n]++|{_WHOLE_QUOTED_CELL}|")*+(?:\r\n?|\n)?'.encode())
# The keys are the character that escapes a quote inside a cell. With none, the quote is doubled.
_QUOTED_CELL_BY_ESCAPE = {"": QUOTED_CELL, "\\": r'"(?:[^"\\]|\\[\s\S])*"'}
_DICTIONARY = pa.dictionary(pa.int32(), pa.string())  # This is far smaller than one string per row.


def read_delimited(text: Bytes, encoding: str, schema: TableSchema) -> RawTable:
    """Open UTF-8 text as a table. `encoding` names the one that the file had, for messages and checks."""
    # A quoted cell may run over several lines, so its limit is well above that of a line.
    csv.field_size_limit(max(csv.field_size_limit(), 16 * MAX_LINE_BYTES))
    lines = [match[0] for match in islice(_ROW.finditer(text), SAMPLE_ROWS)]
    preamble = read_preamble([line.decode(errors="replace") for line in lines], schema)
    above = b"".join(lines[: preamble.n_lines])
    body = _Body(text, len(above), len(above.splitlines()), preamble.separator)
    first_rows = list(islice((cells for _, cells in body.records() if not _is_blank(cells)), SAMPLE_ROWS))
    if not first_rows:
        raise NoRows("there are no rows under the header.")
    if schema.layout == "lists":
        table = _table_of_lists(body, preamble.header, schema)
    else:
        table = _table_of_columns(body, preamble.header, first_rows, schema)
    description = f"{encoding} text {preamble}"
    if body.has_comments:
        description += ", comments among the rows skipped"
    return replace(table, description=description, separator=preamble.separator, encoding=encoding)


class _Body:
    """The text under the header, and its dialect.

    Attributes:
        escape: The character that escapes a quote inside a quoted cell. It is "" if such quotes are
            doubled, and None if the file uses no quoting.
        has_comments: Whether there are comment lines among the rows.
        is_padded: Whether cells start with spaces that would mislead Arrow's parser.
    """

    def __init__(self, whole_text: Bytes, start: int, n_lines_above: int, separator: str) -> None:
        def contains(character: bytes, pattern: str = "") -> bool:
            # Looking for one character is far faster than the pattern, and rules out most files.
            return whole_text.find(character, start) >= 0 and _search(self.text, pattern)

        self.separator = separator
        self.n_lines_above = n_lines_above
        self.text = memoryview(whole_text)[start:]
        if separator == DOUBLE_COLON:  # It is one character that stands in for "::", as the parsers need.
            self.text = memoryview(whole_text[start:].replace(b"::", DOUBLE_COLON.encode()))
        self.escape = self._find_escape() if separator != DOUBLE_COLON and contains(b'"') else None
        self.has_comments = contains(b"#", rf"(?:^|[\r\n]){COMMENT}")
        leading_space = f"(?:^|[{separator}\r\n]) "
        if separator == " ":
            self.is_padded = contains(b" ", leading_space)
        else:
            self.is_padded = contains(b'"', leading_space + '+"')

    def _find_escape(self) -> str | None:
        """Return the escape character of the quoting style that fits every cell.

        The whole text is checked here, because a parser would let an open quote swallow the rows after it.
        """
        ends = f"{self.separator}\r\n"
        padding = "" if self.separator == " " else " *"
        cell_patterns = {
            escape: f'(?:{padding}(?:{quoted_cell}{padding}|[^ "{ends}][^{ends}]*|))'
            for escape, quoted_cell in _QUOTED_CELL_BY_ESCAPE.items()
        }
        for escape, cell in cell_patterns.items():
            if _search(self.text, f"^(?:{cell}[{ends}])*{cell}$"):
                return escape
        if self.separator in "\t|":  # Such files are often written with no quoting at all.
            return None
        # The error names the line on which the style that gets furthest fails.
        # The added "." makes that line count even if it fails at its first character.
        prefixes = [re.match(f"(?:{cell}[{ends}])*+".encode(), self.text) for cell in cell_patterns.values()]
        n_lines = max(len((bytes(prefix[0]) + b".").splitlines()) for prefix in prefixes if prefix)
        raise UserError(
            f"line {self.n_lines_above + n_lines} has a quote that does not close at the end of its cell. "
            'Write a quote inside a quoted cell twice, as in "a ""b"" c".'
        )

    def records(self, width: int = 0) -> Iterator[tuple[int, list[str]]]:
        """Yield the line number and the cells of each row. A comment that has `width` cells is an error."""
        lines = enumerate((match[0].decode() for match in _LINE.finditer(self.text)), self.n_lines_above + 1)
        following_lines = (line for _, line in lines)  # A quoted cell may run on into these.
        for number, line in lines:
            if len(line) > MAX_LINE_BYTES:
                raise UserError(f"line {number} is longer than the limit of {MAX_LINE_BYTES:,} bytes.")
            if self.has_comments and re.match(COMMENT, line):
                require_not_data(line, number, self.separator, width, among_rows=True)
                continue
            reader = csv.reader(
                chain([line], following_lines),
                delimiter=self.separator,
                quoting=csv.QUOTE_NONE if self.escape is None else csv.QUOTE_MINIMAL,
                escapechar=self.escape or None,
                skipinitialspace=self.is_padded,
            )
            yield number, next(reader)

    def parse_with_arrow(self, types: dict[int, pa.DataType], n_cells: int) -> list[pa.ChunkedArray]:
        """Return the columns at the keys of `types`. Raise `ArrowInvalid` unless each row has `n_cells`."""
        is_quoted = self.escape is not None
        by_name = {str(position): arrow_type for position, arrow_type in types.items()}
        options = (
            pyarrow.csv.ReadOptions(column_names=list(map(str, range(n_cells))), block_size=_BLOCK_BYTES),
            pyarrow.csv.ParseOptions(
                delimiter=self.separator,
                quote_char='"' if is_quoted else False,
                escape_char=self.escape or False,
                newlines_in_values=is_quoted,
                invalid_row_handler=lambda row: "error" if row.text.strip(BLANK_CHARACTERS) else "skip",
            ),
            pyarrow.csv.ConvertOptions(column_types=by_name, include_columns=list(by_name), check_utf8=False),
        )
        # Arrow's own threads would hold the file twice, so ours parse pieces that end at line ends.
        # Quoted text stays in one piece, because there a line may end inside a cell.
        piece_bytes = 2 * _BLOCK_BYTES
        offsets = () if is_quoted else range(piece_bytes, len(self.text) - _BLOCK_BYTES, piece_bytes)
        line_ends = [next(_LINE.finditer(self.text, offset)).end() for offset in offsets]
        bounds = pairwise([0, *line_ends, len(self.text)])
        pieces = [pa.BufferReader(self.text[start:stop]) for start, stop in bounds]
        with ThreadPoolExecutor(pa.cpu_count()) as pool:
            tables = pool.map(lambda piece: pyarrow.csv.open_csv(piece, *options).read_all(), pieces)
            return pa.concat_tables(tables).columns


def _table_of_columns(
    body: _Body, header: list[str], first_rows: list[list[str]], schema: TableSchema
) -> RawTable:
    """Open text whose rows all have the same columns. Separators may trail the header, the rows, or both."""
    # `n_cells` counts the blanks after trailing separators, and `width` does not.
    n_cells = max(mode(map(len, first_rows)), _trimmed_length(header))
    width = min(n_cells, len(header)) if header else n_cells
    if not header and schema.layout == "rows":
        width = max(_trimmed_length(row[:n_cells]) for row in first_rows)
    sample = [
        [row[position].strip()[:SAMPLE_CELL_LENGTH] for row in first_rows if position < len(row)]
        for position in range(width)
    ]
    types = _arrow_types(sample, header, schema)
    # A title that neither the header nor the user points to is taken to be the second column, after the id.
    ends_in_title = "title" in schema.roles and (schema.positions_of("title", header) or [1]) == [width - 1]
    lists_advice = ""
    if not schema.is_side_table and (not header or width == 2):
        lists_advice = f" If a line is a user and their items, set {format_setting('layout', 'lists')}."

    def checked_rows() -> Iterator[tuple[int, list[str]]]:
        """Yield line numbers and cells. This keeps the blank rows that Arrow keeps, so both count alike."""
        for number, cells in body.records(width):
            if len(cells) != n_cells and _is_blank(cells):
                continue
            # If the last column may be blank, a spare blank cell may mean that the row has shifted.
            if len(cells) >= width >= _trimmed_length(cells) and (len(cells) == n_cells or all(sample[-1])):
                yield number, cells
            elif len(cells) > width and ends_in_title and body.separator == ",":
                title = ",".join(cells[width - 1 : _trimmed_length(cells)])  # Its commas were not quoted.
                yield number, [*cells[: width - 1], title]
            elif not cells[0].startswith("#"):
                raise UserError(
                    f"line {number} ({quote_line(body.separator.join(cells))}) does not have the table's "
                    f"{width} cells, but {len(cells)}.{lists_advice} If it is damaged, complete or delete "
                    "it, or put quotes around a cell that holds the separator."
                )

    def load(positions: Sequence[int]) -> list[pa.ChunkedArray]:
        """Read the whole columns at `positions`."""
        if not (body.has_comments or body.is_padded):
            with suppress(pa.ArrowInvalid):
                wanted = {position: types[position] for position in positions}
                trailing = dict.fromkeys(range(width, n_cells), _DICTIONARY)  # These must be blank.
                columns = body.parse_with_arrow(wanted | trailing, n_cells)
                if not any(any(column.unique().to_pylist()) for column in columns[len(positions) :]):
                    return columns[: len(positions)]
        batches = []
        rows = checked_rows()
        while batch := list(islice(rows, _BATCH_ROWS)):
            batches.append(
                [pa.array([cells[position] for _, cells in batch], pa.string()) for position in positions]
            )
        return list(map(pa.chunked_array, zip(*batches, strict=True)))

    def locate(row: int) -> str:
        """Say where a row is in the file, for error messages."""
        number, _ = next(islice(checked_rows(), row, None))
        return f"line {number}"

    # The first rows are checked before the columns get their roles. A row with the wrong number of cells
    # is then reported as such, and not as a column whose values do not suit its role.
    if not list(islice(checked_rows(), SAMPLE_ROWS)):
        raise NoRows("there are only comments under the header.")
    return RawTable(header[:width], sample, load, locate)


def _arrow_types(sample: list[list[str]], header: list[str], schema: TableSchema) -> list[pa.DataType]:
    """Choose the type that each column is parsed into. Times rarely repeat, so they get no dictionary."""
    types = [pa.string() if mostly(is_time, cells) else _DICTIONARY for cells in sample]
    time_positions = schema.positions_of("time", header)
    if not header and schema == RATINGS:
        time_positions = [RATINGS.roles.index("time")]
    for position in time_positions:
        is_column = 0 <= position < len(sample)
        if is_column and all(re.fullmatch(r"[1-9]\d{8,}", cell) for cell in sample[position]):
            types[position] = pa.int64()  # Unix times take half the time and memory that their text does.
    return types


def _table_of_lists(body: _Body, header: list[str], schema: TableSchema) -> RawTable:
    """Open text in which each line holds a user and then their items. The table has a row per item."""
    require(
        not any(RATINGS.positions_of(role, header) for role in RATINGS.optional),
        f"its header names a rating or a time. Set {format_setting('layout', 'rows')}.",
    )
    require(
        schema.positions_of("user", header) in ([], [0]), "with lists, the user must come first on each line."
    )
    line_numbers = []
    users = []
    items = []
    for number, cells in body.records():
        line_items = [cell for cell in cells[1:] if cell.strip()]
        line_numbers += [number] * len(line_items)
        users += cells[:1] * len(line_items)
        items += line_items
    is_mixed = mostly(mixes_separators, items[:SAMPLE_ROWS])
    require(not is_mixed, "users and items are split at different separators. Use one.")
    return RawTable.from_columns(["user", "item"], [users, items], lambda row: f"line {line_numbers[row]}")


def _is_blank(cells: list[str]) -> bool:
    return not "".join(cells).strip(BLANK_CHARACTERS)


def _trimmed_length(cells: list[str]) -> int:
    """Count the cells before the blank ones at the end."""
    return next((count for count in range(len(cells), 0, -1) if cells[count - 1].strip()), 0)


def _search(text: memoryview, pattern: str) -> bool:
    """Do as `re.search` with Arrow's engine, which runs in linear time and is fast enough for a file."""
    offsets = pa.array([0, len(text)], pa.int64()).buffers()[1]
    uncopied = pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, pa.py_buffer(text)])
    return pc.match_substring_regex(uncopied, pattern)[0].as_py()
