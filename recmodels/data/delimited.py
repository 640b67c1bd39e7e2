"""Delimited text: find the header and the separator, then let Arrow split the rows."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from recmodels.data.columns import Layout, is_known_header
from recmodels.data.table import Table
from recmodels.errors import UserError, require

LONGEST_LINE = 2**20  # bytes
_HEAD_LINES = 50  # where the header is looked for
_COLONS = "\x1f"  # stands in for "::", since parsers split on one character
_SEPARATORS = {"\t": "tabs", _COLONS: "'::'", ";": "semicolons", ",": "commas", "|": "'|'", " ": "spaces"}
_BLANK = ' \t,;|:"\r\n'
_QUOTED = r'"(?:[^"]|"")*"'


def read_delimited(text: bytes, encoding: str, layout: Layout) -> Table:
    _require_short_lines(text)
    lines = text[: 2 * LONGEST_LINE].splitlines(keepends=True)[:_HEAD_LINES]
    head = {
        number: line
        for number, line in enumerate(line.decode(errors="replace") for line in lines)
        if line.strip(_BLANK) and not re.match(r'"?sep=.\W*$', line)  # Excel's hint
    }
    require(head, "the file is empty.")
    named = _find_header(head, layout)
    start = min(head) if named is None else named
    separator = _separator(list(head.values()) if named is None else [head[start]]) or _separator(
        [head[start]]
    )
    if separator is None:
        raise UserError(f"line {start + 1} ({_shown(head[start])}) is not a row of a table. {layout.remedy}")

    rows = [_split(line, separator) for number, line in head.items() if number >= start]
    header = rows[0] if named is not None or _starts_with_header(rows, start, layout) else None
    skipped = start + (header is not None)
    require(header is None or len(rows) > 1, "there are no rows under the header.")
    body = _Body(text[sum(map(len, lines[:skipped])) :], separator, skipped)
    width = len(rows[0])
    if header and not any(header[len(rows[1]) :]) and not any(rows[1][width:]):
        width = len(rows[1])  # separators trail the header alone, or the rows alone
    positions = layout.positions(header, width)

    form = f"{encoding} text split at {_SEPARATORS[separator]}"
    if titles := sum(number < start for number in head):
        form += f", {titles} title line{'s' * (titles > 1)} skipped"
    return Table(body.cells(positions, width, len(rows[0])), positions, header, form, body.locate, separator)


def _require_short_lines(text: bytes) -> None:
    start = 0
    while len(text) - start > LONGEST_LINE:
        stop = start + LONGEST_LINE + 1
        end = text.rfind(b"\n", start, stop)
        end = max(end, text.rfind(b"\r", max(start, end), stop))
        if end < 0:
            line = len(text[:start].splitlines()) + 1
            raise UserError(f"line {line} is longer than the limit of {LONGEST_LINE:,} bytes.")
        start = end + 1


def _shown(line: str) -> str:
    return repr(line.strip()[:80])


def _separator(lines: list[str]) -> str | None:
    sample = "\n".join(re.sub(" +", " ", re.sub(_QUOTED, "x", line).strip(" \r\n")) for line in lines)
    if lines[0].count("::") > 1 or "," not in lines[0]:  # a lone "::" among commas is part of an id
        sample = sample.replace("::", _COLONS)
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_SEPARATORS)
    try:
        return sniffer.sniff(re.sub("[\"']", "", sample), "".join(_SEPARATORS)).delimiter
    except csv.Error:
        return None


def _split(line: str, separator: str) -> list[str]:
    line = line.strip(" \r\n")[: csv.field_size_limit()]
    if separator == _COLONS:
        return [cell.strip() for cell in line.split("::")]
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _find_header(head: dict[int, str], layout: Layout) -> int | None:
    """The line that names the required columns. Of several in a row, the earlier ones are titles."""
    found = None
    for number, line in head.items():
        separator = _separator([line])
        if separator and layout.is_header(cells := _split(line, separator)):
            found = number, separator, len(cells)
        elif found:
            break
    if found is None:
        return None
    start, separator, width = found
    for number, line in head.items():
        if number < start and len(cells := _split(line, separator)) == width and all(cells):
            require(
                not any(map(_is_number, cells)),
                f"line {number + 1} ({_shown(line)}) looks like data, but the header is on line {start + 1}. "
                "Move the header to the top, or delete the lines above it.",
            )
    return start


def _is_number(cell: str) -> bool:
    return re.fullmatch(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?", cell) is not None


def _starts_with_header(rows: list[list[str]], start: int, layout: Layout) -> bool:
    """Whether a first row that does not name the required columns is a header all the same."""
    first = rows[0]
    if first == [str(place) for place in range(len(first))] and len(rows) > 1 and not layout.by_position:
        require(  # pandas writes this for a frame without column names
            len(first) < 4 and all(cell.isdigit() for row in rows for cell in row[:2]),
            f"line {start + 1} numbers the columns without naming them. Replace it. {layout.remedy}",
        )
    if any(isinstance(column, str) for column in layout.chosen.values()):
        return True
    if any(map(_is_number, first)):
        return False
    below = [[row[place] for row in rows[1:] if place < len(row)] for place in range(len(first))]
    if any(map(is_known_header, first)) or any(cells and all(map(_is_number, cells)) for cells in below):
        return True
    # Only words: the row is data if a cell comes again below, as "ann" does, or as "u1" does in "u2".
    recurs = any(
        cell and re.sub(r"\d+", "0", cell) in {re.sub(r"\d+", "0", other) for other in cells}
        for cell, cells in zip(first, below, strict=True)
    )
    by_place = " Positions, as in data.columns='{user: 0, item: 1}', say that it is data." * layout.settable
    require(
        recurs or layout.by_position,
        f"cannot tell whether line {start + 1} ({', '.join(first)[:200]}) is a header or data. "
        f"{layout.remedy}{by_place}",
    )
    return False


class _Body:
    """The rows under the header."""

    def __init__(self, text: bytes, separator: str, lines_above: int) -> None:
        self.separator, self.lines_above = separator, lines_above
        self.quoted = b'"' in text and separator != _COLONS
        self.text = self._unpadded(text.replace(b"::", _COLONS.encode()) if separator == _COLONS else text)
        if self.quoted:
            self._check_quotes()

    def cells(self, positions: dict[str, int], width: int, named: int) -> dict[str, pd.Series]:
        """The columns at `positions`. Each row has `width` cells, all blank after the first `named`."""
        # Times are mostly distinct. Everything else repeats, and is far smaller as a dictionary.
        repeating = pa.dictionary(pa.int32(), pa.string())
        types = {
            str(place): pa.string() if role == "time" else repeating for role, place in positions.items()
        }
        unnamed = {str(place): repeating for place in range(named, width)}
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(self.text),
                pyarrow.csv.ReadOptions(column_names=list(map(str, range(width))), block_size=2**24),
                pyarrow.csv.ParseOptions(
                    delimiter=self.separator,
                    quote_char=self.quoted and '"',
                    newlines_in_values=self.quoted,
                    invalid_row_handler=lambda row: "error" if row.text.strip(_BLANK + _COLONS) else "skip",
                ),
                pyarrow.csv.ConvertOptions(column_types=types | unnamed, include_columns=[*types | unnamed]),
            )
        except pa.ArrowInvalid as error:
            raise self._ragged(width, named) from error
        if any(cell.strip() for place in unnamed for cell in table[place].unique().to_pylist()):
            raise self._ragged(width, named)
        self.width = width
        frame = table.to_pandas(types_mapper={pa.string(): pd.ArrowDtype(pa.string())}.get)
        return {role: frame[str(place)] for role, place in positions.items()}

    def locate(self, row: int) -> str:
        lines = (line for line, cells in self._records() if len(cells) == self.width)
        return f"line {next(islice(lines, row, None))}"

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        """Each row with the line that it starts on. Slow, so only for errors."""
        stream = io.TextIOWrapper(io.BytesIO(self.text), encoding="utf-8", newline="")
        quoting = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        reader = csv.reader(stream, delimiter=self.separator, quoting=quoting)
        limit, line = csv.field_size_limit(2**31 - 1), 1
        try:
            for cells in reader:
                yield self.lines_above + line, cells
                line = reader.line_num + 1
        finally:
            csv.field_size_limit(limit)

    def _ragged(self, width: int, named: int) -> UserError:
        for line, cells in self._records():
            if "".join(cells).strip(_BLANK) and (len(cells) != width or "".join(cells[named:]).strip()):
                return UserError(
                    f"line {line} ({_shown(self.separator.join(cells).replace(_COLONS, '::'))}) has "
                    f"{len(cells)} cells, but the table has {min(width, named)} columns. Complete or delete "
                    "the line, or put quotes around a cell that holds the separator."
                )
        return UserError("a quoted cell runs over too many lines. Look for a stray quote.")

    def _unpadded(self, text: bytes) -> bytes:
        """Drop the spaces that align columns, which would read as empty cells or hide an opening quote."""
        if self.separator == " ":
            if text.startswith(b" ") or text.endswith(b" ") or _matches(text, r"[ \r\n] | [\r\n]"):
                padding = r"(?<![^ \r\n]) +| +(?![^ \r\n])(?! *[^ \r\n])"
                return re.sub(f"({_QUOTED})|{padding}".encode(), rb"\1", text)
        elif self.quoted and _matches(text, f'(?:^|[{self.separator}\r\n]) +"'):
            cell = f"(?<![^{self.separator}\r\n]) *({_QUOTED})"
            return re.sub(cell.encode(), rb"\1", text)
        return text

    def _check_quotes(self) -> None:
        """Arrow lets a quote that never closes swallow the rows after it."""
        ends = f"{self.separator}\r\n"
        cell = f'(?:{_QUOTED}{"" if self.separator == " " else " *"}|[^"{ends}][^{ends}]*|)'
        if _matches(self.text, f"^(?:{cell}[{ends}])*{cell}$"):
            return
        if self.separator in "\t|":  # such files are often written with no quoting at all
            self.quoted = False
            return
        sound = re.match(f"(?:{cell}[{ends}])*+".encode(), self.text)
        assert sound is not None
        line = self.lines_above + len((sound[0] + b".").splitlines())
        raise UserError(
            f"line {line} has a quote that does not close at the end of its cell. "
            'Write a quote inside a quoted cell twice, as in "a ""b"" c".'
        )


def _matches(text: bytes, pattern: str) -> bool:
    """`re.search`, but in linear time and at the speed that a whole file needs."""
    return pc.match_substring_regex(pa.scalar(text, pa.large_binary()), pattern).as_py()
