"""The first lines of delimited text: titles, comments, the separator, and whether there is a header."""

import csv
import re
from dataclasses import dataclass
from itertools import pairwise

from recmodels.data.io.columns import ITEM_FILTER, Schema, is_bare_noun, is_known_header
from recmodels.data.io.numbers import is_number
from recmodels.data.io.table import SAMPLE_ROWS, NoRows, counted, mostly
from recmodels.errors import require

COLONS = "\x1f"  # stands in for "::", since parsers split at one character
# In order of preference: a decimal comma or a space is more often part of a cell than a tab is.
SEPARATORS = {"\t": "tabs", COLONS: "'::'", ";": "semicolons", ",": "commas", "|": "'|'", " ": "spaces"}
BLANK = "".join(SEPARATORS) + ':"\r\n\xa0'  # all that an empty row may hold
QUOTED_CELL = r'"[^"]*(?:""[^"]*)*"'
COMMENT = r"#+(?:[ \r\n]|$)"  # "#tag" and "#,user,item" are rows
_EXCEL_HINT = re.compile(r'"?sep=.\W*$')
_DECIMAL_COMMA = re.compile(r"^([^\s,]+ +[^\s,]+ +-?\d+),(\d+(\s[^,]*)?)$")  # as in "1 2 4,5"
_CODES = re.compile(r"[^ ,;|]+([ ,;|]+[^\W\d]*\d[\w.:-]*+)++")  # as in "mia 17 4.5", but not "Heat (1995)"


@dataclass(frozen=True)
class Head:
    separator: str
    header: list[str]  # empty where there is none
    lines_above: int  # the first row
    title_lines: int

    def __str__(self) -> str:
        skipped = f", {counted(self.title_lines, 'title or comment line')} skipped"
        return f"split at {SEPARATORS[self.separator]}{skipped if self.title_lines else ''}"


def read_head(lines: list[str], schema: Schema) -> Head:
    """Each of `lines` is a whole row, even if a quoted cell holds line breaks."""
    lines = [re.sub(r"[\r\n]+", " ", line.rstrip("\r\n")) for line in lines]
    every = {at: line for at, line in enumerate(lines) if line.strip(BLANK) and not _EXCEL_HINT.match(line)}
    filled = {at: line for at, line in every.items() if not re.match(COMMENT, line)}
    if not filled:
        require(len(lines) < SAMPLE_ROWS, f"the first {SAMPLE_ROWS} lines hold no row.")
        raise NoRows("it is empty.")
    named = _find_header(filled, schema)
    plain = [line for line in filled.values() if not line.startswith("#")] or list(filled.values())
    separator = _table_separator(plain, schema) if named is None else _separator([filled[named]]) or ","
    width = len(_split(plain[0] if named is None else filled[named], separator))
    split = {at: _split(line, separator) for at, line in filled.items() if at >= (named or 0)}
    rows = {at: cells for at, cells in split.items() if len(cells) == width or not filled[at].startswith("#")}
    start = min(rows)
    above = {at: line for at, line in every.items() if at < start}
    for at, line in above.items():
        require_no_data(line, at + 1, separator, width)

    if width > 2 and rows[start] == ["", *map(str, range(width - 1))] and schema.layout == "rows":
        indexed = f"its header only numbers the columns, and column 0 is an index. {schema.remedy}"
        require(schema.is_placed, indexed)
        return Head(separator, [], start + 1, len(above))
    if named is not None or _starts_with_header(list(rows.values()), start + 1, schema):
        return Head(separator, rows[start], start + 1, len(above))
    for line in above.values():  # NumPy writes its header as a comment
        names = re.sub(r"^#+ *(\w+: )?", "", line)
        if len(header := _split(names, _separator([names]) or ",")) == width and schema.is_header(header):
            return Head(separator, header, start, len(above) - 1)
    return Head(separator, [], start, len(above))


def shown(line: str) -> str:
    return repr(line.strip().replace(COLONS, "::")[:80])


def require_no_data(line: str, number: int, separator: str, width: int, among_rows: bool = False) -> None:
    """A title or a comment is about to be skipped, so it must not pass for a row."""
    cells = _split(line, separator)
    is_prose = line.startswith("#") and (separator == " " or f"{separator} " in line)
    is_like_a_row = len(cells) == width > 1 and all(cells) and (among_rows or any(map(is_number, cells)))
    require(
        is_prose or not is_like_a_row,
        f"line {number} ({shown(line)}) looks like data, but is a comment or is above the header. "
        "Delete it; or put it under the header, with quotes around a first cell that starts with #.",
    )


def _separator(lines: list[str]) -> str | None:
    """The one that the lines share."""
    lines = [re.sub(QUOTED_CELL, "x", line)[:10_000].strip(" \r\n") for line in lines]
    if not all(line.count("::") == 1 and "," in line for line in lines):  # else it is part of an id
        lines = [line.replace("::", COLONS) for line in lines]
    if len({line.count("|") for line in lines}) == 1 and lines[0].count("|") > 1:
        lines = [line.replace(", ", " ") for line in lines]  # a comma in a title or a date
    lines = [_DECIMAL_COMMA.sub(r"\1.\2", line) for line in lines]
    # Each separator counts once a line, so that a row of another length is reported later, by its number.
    sample = "\n".join("x" + "".join(mark for mark in SEPARATORS if mark in line) for line in lines)
    sniffer = csv.Sniffer()
    sniffer.preferred = list(SEPARATORS)
    try:
        return sniffer.sniff(sample, "".join(SEPARATORS)).delimiter
    except csv.Error:
        return None


def _table_separator(lines: list[str], schema: Schema) -> str:
    """Of a table with no header that names its columns. A bare list is split at tabs, which no id holds."""
    if schema.layout == "lists":
        lines = [line for line in lines if _separator([line])] or lines  # a user may have no items
    separator = _separator(lines)
    if schema.is_header(lines[:1]):  # of one column
        return "\t"
    if schema == ITEM_FILTER:
        return _filter_separator(lines, separator or " ")
    require(
        separator or len(schema.required) == 1,
        f"its first lines ({'; '.join(map(shown, lines[:3]))}) do not share a separator. "
        f"Use one on every line. {schema.remedy}",
    )
    return separator or "\t"


def _filter_separator(lines: list[str], separator: str) -> str:
    """`12,7` is a user and an item, and `Old Mill` is one id. `Sun, Moon` and `Room 237` could be either."""
    are_pairs = all(len(_split(line, separator)) == 2 and f"{separator} " not in line for line in lines)
    if are_pairs and separator != " ":
        return separator
    require(
        separator == " " and not mostly(_CODES.fullmatch, [line[:200].strip() for line in lines]),
        "cannot tell whether a line is one item or several cells. Start the file with the header item, "
        "or with one that names every column, such as user,item.",
    )
    return "\t"


def _split(line: str, separator: str) -> list[str]:
    line = line.strip(" \r\n")[: csv.field_size_limit()]
    if separator == COLONS:
        return [cell.strip() for cell in line.replace(COLONS, "::").split("::")]
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _find_header(lines: dict[int, str], schema: Schema) -> int | None:
    """The first line that names the required columns, is split like the line under it, and is no row."""
    for (at, line), (_, below) in pairwise([*lines.items(), (-1, "")]):
        separator = _separator([line])
        if separator and schema.is_header(cells := _split(line, separator)):
            above = [_split(lines[earlier], separator) for earlier in lines if earlier < at]
            if _is_data(cells, above, schema):
                continue
            under = len(_split(below, separator))
            if not below or (under == len(cells) if line.startswith("#") else under > 1 or '"' in below):
                return at
    return None


def _is_data(cells: list[str], above: list[list[str]], schema: Schema) -> bool:
    """Whether a line that names the required columns does so by chance, as `7,Dune,Book` does."""
    has_numbers = schema.layout == "rows" and any(map(is_number, cells))
    needs_nouns = not schema.is_header([cell for cell in cells if not is_bare_noun(cell)])
    has_begun = any(len(row) == len(cells) and 2 * sum(map(bool, row)) > len(row) for row in above)
    is_like_a_row = has_numbers or schema.has_known_id(cells)
    starts_like_a_row = not is_known_header(cells[0])
    if has_begun:
        return has_numbers or (needs_nouns and (is_like_a_row or starts_like_a_row))
    return needs_nouns and is_like_a_row and starts_like_a_row


def _starts_with_header(rows: list[list[str]], number: int, schema: Schema) -> bool:
    """Whether a first row that `_find_header` passed over is a header all the same."""
    first = rows[0]
    if any(isinstance(column, str) for column in schema.chosen.values()):
        return True
    if len(first) == 1:
        return schema.is_header(first)
    if schema.layout == "matrix":
        return _heads_a_matrix(first, number, schema)
    if schema.layout == "rows" and first == [str(place) for place in range(len(first))]:
        require(  # pandas writes this for unnamed columns, but it is also how numbered ids start
            len(first) < 4 and all(row[0] in ("0", "1") and row[-1][:1].isdigit() for row in rows[:2]),
            f"line {number} numbers the columns without naming them. Put a header in its place, "
            "or above it if it is data.",
        )
    if any(map(is_number, first)):
        return False
    below = [[row[place] for row in rows[1:] if place < len(row)] for place in range(len(first))]
    has_names = any(is_known_header(cell) and not is_bare_noun(cell) for cell in first)
    if has_names or any(cells and all(map(is_number, cells)) for cells in below):
        return True
    # Only words: the row is data if a cell comes again below, as "ann" does, or as "u1" does in "u2".
    recurs = any(
        cell and re.sub(r"\d+", "0", cell) in {re.sub(r"\d+", "0", other) for other in cells}
        for cell, cells in zip(first, below, strict=True)
    )
    require(
        recurs or schema.has_known_id(first) or schema.is_placed or schema.layout == "lists",
        f"cannot tell whether line {number} ({', '.join(first)[:200]}) is a header or data. "
        f"{schema.remedy}{' Positions say that it is data.' if schema.setting else ''}",
    )
    return False


def _heads_a_matrix(first: list[str], number: int, schema: Schema) -> bool:
    corner, items = first[0], first[1:]
    if not corner or any(map(is_known_header, first)) or first == [str(place) for place in range(len(first))]:
        return True
    could_be_ids = all(items) and len(set(items)) == len(items)
    if could_be_ids and sum(not is_number(item) for item in items) > 1:
        return True
    require(
        not (could_be_ids and all(item.isalnum() for item in items)) or schema.chosen.get("user") is not None,
        f"cannot tell whether line {number} holds item ids or ratings. For ids, make its first cell the word "
        f"user, above the users' ids. For ratings, set {schema.advice(user=0)}.",
    )
    return False
