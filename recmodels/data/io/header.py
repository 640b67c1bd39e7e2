"""Reads the first lines of delimited text, to find its separator, its header and any titles above that.

A `TableSchema` lists the columns that a table must have (`required`), and those that the user has `chosen` by
name or position through a `setting`. Its `layout` says what a line holds: one record ("rows"), a user and
then their items ("lists"), or a user and a cell for each item ("matrix").
"""

import csv
import re
from dataclasses import dataclass
from itertools import pairwise

from recmodels.data.io.columns import ITEM_FILTER, TableSchema, is_bare_noun, is_known_header
from recmodels.data.io.numbers import is_number
from recmodels.data.io.table import SAMPLE_CELL_LENGTH, SAMPLE_ROWS, NoRows, is_numbered, mostly, pluralized
from recmodels.errors import require

DOUBLE_COLON = "\x1f"  # This replaces the separator "::", because parsers split at one character.
# These are in order of preference: a decimal comma or a space is more often part of a cell than a tab is.
SEPARATORS = {"\t": "tabs", DOUBLE_COLON: "'::'", ";": "semicolons", ",": "commas", "|": "'|'", " ": "spaces"}
BLANK_CHARACTERS = "".join(SEPARATORS) + ':"\r\n\xa0'  # A row that holds nothing else is empty.
QUOTED_CELL = r'"[^"]*(?:""[^"]*)*"'
COMMENT = r"#+(?:[ \r\n]|$)"  # Lines such as "#tag" and "#,user,item" are not comments.
_MAX_SNIFFED_LENGTH = 10_000  # The separator is looked for in this many characters of a line.
_EXCEL_SEPARATOR_LINE = re.compile(r'"?sep=.\W*$')
_DECIMAL_COMMA = re.compile(r"^([^\s,]+ +[^\s,]+ +-?\d+),(\d+(\s[^,]*)?)$")  # It matches "1 2 4,5".
# This matches "mia 17 4.5", but not "Heat (1995)".
_WORD_THEN_NUMBERS = re.compile(r"[^ ,;|]+([ ,;|]+[^\W\d]*\d[\w.:-]*+)++")


@dataclass(frozen=True)
class Preamble:
    """What stands above the first row of data."""

    separator: str
    header: list[str]  # It is empty if the file has none.
    n_lines: int  # This counts all lines above the first row of data, the header included.
    n_title_lines: int  # This counts the titles and comments among them.

    def __str__(self) -> str:
        description = f"split at {SEPARATORS[self.separator]}"
        if self.n_title_lines:
            description += f", {pluralized(self.n_title_lines, 'title or comment line')} skipped"
        return description


def read_preamble(lines: list[str], schema: TableSchema) -> Preamble:
    """Analyse a file's first `lines`. Each is a whole row, even if a quoted cell holds line breaks."""
    lines = [re.sub(r"[\r\n]+", " ", line.rstrip("\r\n")) for line in lines]
    # The dicts below are keyed by the line's index.
    non_blank = {
        index: line
        for index, line in enumerate(lines)
        if line.strip(BLANK_CHARACTERS) and not _EXCEL_SEPARATOR_LINE.match(line)
    }
    content = {index: line for index, line in non_blank.items() if not re.match(COMMENT, line)}
    if not content:
        require(len(lines) < SAMPLE_ROWS, f"the first {SAMPLE_ROWS} lines hold no row.")
        raise NoRows("it is empty.")

    header_index = _find_header(content, schema)
    if header_index is None:
        data_lines = [line for line in content.values() if not line.startswith("#")] or list(content.values())
        separator = _headerless_separator(data_lines, schema)
        width = len(_split(data_lines[0], separator))
    else:
        separator = _sniff_separator([content[header_index]]) or ","
        width = len(_split(content[header_index], separator))
    split = {
        index: _split(line, separator) for index, line in content.items() if index >= (header_index or 0)
    }
    # A line that starts with "#" is a row only if it has the table's width.
    rows = {
        index: cells
        for index, cells in split.items()
        if len(cells) == width or not content[index].startswith("#")
    }
    start = min(rows)
    titles = {index: line for index, line in non_blank.items() if index < start}
    for index, line in titles.items():
        require_not_data(line, index + 1, separator, width)

    first = rows[start]
    is_pandas_default = width > 2 and first == ["", *map(str, range(width - 1))]
    if is_pandas_default and schema.layout == "rows":
        require(
            schema.all_required_are_chosen,
            f"its header only numbers the columns, and column 0 is an index. {schema.columns_advice}",
        )
        return Preamble(separator, [], start + 1, len(titles))
    if header_index is not None or _starts_with_header(list(rows.values()), start + 1, schema):
        return Preamble(separator, first, start + 1, len(titles))
    for line in titles.values():  # NumPy writes its header as a comment.
        names = re.sub(r"^#+ *(\w+: )?", "", line)
        header = _split(names, _sniff_separator([names]) or ",")
        if len(header) == width and schema.is_header(header):
            return Preamble(separator, header, start, len(titles) - 1)
    return Preamble(separator, [], start, len(titles))


def quote_line(line: str) -> str:
    """Return the start of a line in quotes, for an error message."""
    return repr(line.strip().replace(DOUBLE_COLON, "::")[:80])


def require_not_data(line: str, number: int, separator: str, width: int, among_rows: bool = False) -> None:
    """Raise an error if a title or a comment, which is about to be skipped, looks like a row of data.

    Such a line has `width` cells, none of them empty. One must also be a number, unless the line is
    `among_rows`, that is, in the table's body and not above it.
    """
    cells = _split(line, separator)
    is_prose = line.startswith("#") and (separator == " " or f"{separator} " in line)
    is_like_a_row = len(cells) == width > 1 and all(cells) and (among_rows or any(map(is_number, cells)))
    require(
        is_prose or not is_like_a_row,
        f"line {number} ({quote_line(line)}) looks like data, but is a comment or is above the header. "
        "Delete it; or put it under the header, with quotes around a first cell that starts with #.",
    )


def _sniff_separator(lines: list[str]) -> str | None:
    """Return the separator that the lines have in common, or None."""
    lines = [re.sub(QUOTED_CELL, "x", line)[:_MAX_SNIFFED_LENGTH].strip(" \r\n") for line in lines]
    colons_are_in_an_id = all(line.count("::") == 1 and "," in line for line in lines)
    if not colons_are_in_an_id:
        lines = [line.replace("::", DOUBLE_COLON) for line in lines]
    if len({line.count("|") for line in lines}) == 1 and lines[0].count("|") > 1:
        lines = [line.replace(", ", " ") for line in lines]  # Such a comma is in a film's name or a date.
    lines = [_DECIMAL_COMMA.sub(r"\1.\2", line) for line in lines]
    # Each separator counts once a line, so that a row of another length is reported later, by its number.
    sample = "\n".join("x" + "".join(mark for mark in SEPARATORS if mark in line) for line in lines)
    sniffer = csv.Sniffer()
    sniffer.preferred = list(SEPARATORS)
    try:
        return sniffer.sniff(sample, "".join(SEPARATORS)).delimiter
    except csv.Error:
        return None


def _headerless_separator(lines: list[str], schema: TableSchema) -> str:
    """Return the separator of a table in which no header of several columns was found.

    A table of one column is split at tabs, which no id holds.
    """
    if schema.layout == "lists":
        lines = [line for line in lines if _sniff_separator([line])] or lines  # A user may have no items.
    separator = _sniff_separator(lines)
    if schema.is_header(lines[:1]):  # The whole first line is the header of a single column.
        return "\t"
    if schema == ITEM_FILTER:  # It lists candidates or items to exclude, with or without a user for each.
        return _item_filter_separator(lines, separator or " ")
    require(
        separator or len(schema.required) == 1,
        f"its first lines ({'; '.join(map(quote_line, lines[:3]))}) do not share a separator. "
        f"Use one on every line. {schema.columns_advice}",
    )
    return separator or "\t"


def _item_filter_separator(lines: list[str], separator: str) -> str:
    """Return `separator` for pairs such as `12,7`, and a tab for single ids such as `Old Mill`.

    Lines such as `Sun, Moon` and `Room 237` could be either, and are an error.
    """
    are_pairs = all(len(_split(line, separator)) == 2 and f"{separator} " not in line for line in lines)
    if are_pairs and separator != " ":
        return separator
    starts = [line[:SAMPLE_CELL_LENGTH].strip() for line in lines]
    require(
        separator == " " and not mostly(_WORD_THEN_NUMBERS.fullmatch, starts),
        "cannot tell whether a line is one item or several cells. Start the file with the header item, "
        "or with one that names every column, such as user,item.",
    )
    return "\t"


def _split(line: str, separator: str) -> list[str]:
    line = line.strip(" \r\n")[: csv.field_size_limit()]
    if separator == DOUBLE_COLON:
        return [cell.strip() for cell in line.replace(DOUBLE_COLON, "::").split("::")]
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _find_header(lines: dict[int, str], schema: TableSchema) -> int | None:
    """Return the index of the first line that names the required columns and is split like the next."""
    for (index, line), (_, next_line) in pairwise([*lines.items(), (-1, "")]):
        separator = _sniff_separator([line])
        if not separator:
            continue
        cells = _split(line, separator)
        if not schema.is_header(cells):
            continue
        rows_above = [_split(lines[earlier], separator) for earlier in lines if earlier < index]
        if _is_header_by_chance(cells, rows_above, schema):
            continue
        next_width = len(_split(next_line, separator))
        if line.startswith("#"):
            is_split_alike = next_width == len(cells)
        else:
            is_split_alike = next_width > 1 or '"' in next_line
        if is_split_alike or not next_line:
            return index
    return None


def _is_header_by_chance(cells: list[str], rows_above: list[list[str]], schema: TableSchema) -> bool:
    """Return whether a line that names the required columns is really data, as `7,Dune,Book` is."""
    has_numbers = schema.layout == "rows" and any(map(is_number, cells))
    # A bare noun is a word such as Book or Member, which may be either a column's name or a value.
    relies_on_nouns = not schema.is_header([cell for cell in cells if not is_bare_noun(cell)])
    follows_data = any(len(row) == len(cells) and 2 * sum(map(bool, row)) > len(row) for row in rows_above)
    is_like_a_row = has_numbers or schema.has_known_id(cells)  # That is an id from data read earlier.
    starts_like_a_row = not is_known_header(cells[0])
    if follows_data:
        return has_numbers or (relies_on_nouns and (is_like_a_row or starts_like_a_row))
    return relies_on_nouns and is_like_a_row and starts_like_a_row


def _starts_with_header(rows: list[list[str]], line_number: int, schema: TableSchema) -> bool:
    """Return whether a first row that `_find_header` passed over is a header all the same."""
    first = rows[0]
    if any(isinstance(column, str) for column in schema.chosen.values()):
        return True  # The user has chosen a column by its name.
    if len(first) == 1:
        return schema.is_header(first)
    if schema.layout == "matrix":
        return _is_matrix_header(first, line_number, schema)
    if schema.layout == "rows" and is_numbered(first):
        # pandas writes 0,1,2 for unnamed columns, but that may also be user 0, item 1 and a rating of 2.
        # Four or more cells are unlikely to count up by chance.
        require(
            len(first) < 4 and all(row[0] in ("0", "1") and row[-1][:1].isdigit() for row in rows[:2]),
            f"line {line_number} numbers the columns without naming them. Put a header in its place, "
            "or above it if it is data.",
        )
    if any(map(is_number, first)):
        return False
    columns = [[row[position] for row in rows[1:] if position < len(row)] for position in range(len(first))]
    has_known_names = any(is_known_header(cell) and not is_bare_noun(cell) for cell in first)
    if has_known_names or any(cells and all(map(is_number, cells)) for cells in columns):
        return True
    # The row has only words. It is data if one recurs in its column, as "ann" does, or as "u1" does in "u2".
    recurs = any(
        cell and _mask_numbers(cell) in map(_mask_numbers, column)
        for cell, column in zip(first, columns, strict=True)
    )
    require(
        recurs or schema.has_known_id(first) or schema.all_required_are_chosen or schema.layout == "lists",
        f"cannot tell whether line {line_number} ({', '.join(first)[:200]}) is a header or data. "
        f"{schema.columns_advice}{' Positions say that it is data.' if schema.setting else ''}",
    )
    return False


def _mask_numbers(cell: str) -> str:
    return re.sub(r"\d+", "0", cell)


def _is_matrix_header(first_row: list[str], line_number: int, schema: TableSchema) -> bool:
    corner, *items = first_row
    if not corner or any(map(is_known_header, first_row)) or is_numbered(first_row):
        return True
    could_be_ids = all(items) and len(set(items)) == len(items)
    if could_be_ids and sum(not is_number(item) for item in items) > 1:
        return True
    is_ambiguous = could_be_ids and all(item.isalnum() for item in items)
    require(
        not is_ambiguous or schema.chosen.get("user") is not None,
        f"cannot tell whether line {line_number} holds item ids or ratings. For ids, make its first cell the "
        f"word user, above the users' ids. For ratings, set {schema.setting_with(user=0)}.",
    )
    return False
