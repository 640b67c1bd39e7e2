"""The first lines of delimited text: title lines, the separator, and whether there is a header."""

import csv
import re
from dataclasses import dataclass
from itertools import pairwise

from recmodels.data.io.columns import Layout, is_known_header
from recmodels.data.io.table import NoRows
from recmodels.errors import UserError, require

HEAD_LINES = 50  # where the header is looked for
COLONS = "\x1f"  # stands in for "::", since parsers split at one character
# In order of preference: a decimal comma or a space is more often part of a cell than a tab is.
SEPARATORS = {"\t": "tabs", COLONS: "'::'", ";": "semicolons", ",": "commas", "|": "'|'", " ": "spaces"}
BLANK = "".join(SEPARATORS) + ':"\r\n'  # all that an empty row may hold
QUOTED_CELL = r'"[^"]*(?:""[^"]*)*"'


@dataclass(frozen=True)
class Head:
    separator: str
    header: list[str] | None
    first_row: list[str]
    lines_above: int  # the first row
    title_lines: int


def read_head(lines: list[str], layout: Layout) -> Head:
    filled = {
        number: line
        for number, line in enumerate(lines)
        if line.strip(BLANK) and not re.match(r'"?sep=.\W*$', line)  # Excel's hint
    }
    if not filled:
        require(len(lines) < HEAD_LINES, f"the first {HEAD_LINES} lines are empty.")
        raise NoRows("it is empty.")
    named = _find_header(filled, layout)
    start = min(filled) if named is None else named
    # In a bare list of items a space or a comma is part of the id.
    is_list = (
        len(layout.required) == 1
        and named is None
        and (not layout.optional or is_known_header(filled[start]))
    )
    sample = list(filled.values()) if named is None else [filled[start]]
    separator = "\t" if is_list else _separator(sample) or ","
    rows = [_split(line, separator) for number, line in filled.items() if number >= start]
    if len(rows[0]) < min(2, len(layout.required)):
        raise UserError(f"line {start + 1} ({shown(filled[start])}) is not a row of a table. {layout.remedy}")

    titles = sum(number < start for number in filled)
    if named is None and not (
        layout.is_header(rows[0]) if is_list else _starts_with_header(rows, start, layout)
    ):
        return Head(separator, None, rows[0], start, titles)
    if len(rows) == 1:
        raise NoRows("there are no rows under the header.")
    return Head(separator, rows[0], rows[1], start + 1, titles)


def shown(line: str) -> str:
    return repr(line.strip().replace(COLONS, "::")[:80])


def _separator(lines: list[str]) -> str | None:
    lines = [re.sub("[\"']", "", re.sub(QUOTED_CELL, "x", line[:10_000])) for line in lines]
    typical = lines[len(lines) // 2]
    if typical.count("::") > 1 or "," not in typical:  # a lone "::" among commas is part of an id
        lines = [line.replace("::", COLONS) for line in lines]
        typical = typical.replace("::", COLONS)
    if re.match(r" *[^\s,]+ +[^\s,]+ +-?\d+,\d+(\s[^,]*)?$", typical):  # the rating has a decimal comma
        return " "
    # Lines that disagree are reported later, by number. Here they must not hand the choice to the space.
    for sample, candidates in (
        ("".join(lines), "".join(SEPARATORS).strip(" ")),
        (typical, "".join(SEPARATORS)),
    ):
        sniffer = csv.Sniffer()
        sniffer.preferred = list(SEPARATORS)
        try:
            return sniffer.sniff(sample.replace("\r", "\n"), candidates).delimiter
        except csv.Error:
            continue
    return None


def _split(line: str, separator: str) -> list[str]:
    line = line.strip(" \r\n")[: csv.field_size_limit()]
    if separator == COLONS:
        return [cell.strip() for cell in line.split("::")]
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _find_header(lines: dict[int, str], layout: Layout) -> int | None:
    """The first line that names the required columns and is split like the line under it."""
    for (start, line), (_, below) in pairwise([*lines.items(), (-1, "")]):
        separator = _separator([line])
        if separator is None or (below and '"' not in below and len(_split(below, separator)) == 1):
            continue
        if layout.is_header(header := _split(line, separator)):
            _require_no_data({number: lines[number] for number in lines if number < start}, separator, header)
            return start
    return None


def _require_no_data(titles: dict[int, str], separator: str, header: list[str]) -> None:
    for number, line in titles.items():
        cells = _split(line, separator)
        require(
            not (len(cells) == len(header) and all(cells) and any(map(_is_number, cells))),
            f"line {number + 1} ({shown(line)}) looks like data, but is above the header. "
            "Move the header to the top, or delete the lines above it.",
        )


def _is_number(cell: str) -> bool:
    return re.fullmatch(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?", cell) is not None


def _starts_with_header(rows: list[list[str]], start: int, layout: Layout) -> bool:
    """Whether a first row that does not name the required columns is a header all the same."""
    first = rows[0]
    if any(isinstance(column, str) for column in layout.chosen.values()):
        return True
    if first == [str(place) for place in range(len(first))]:  # as pandas writes for unnamed columns
        require(
            len(first) < 4 and all(cell.isdigit() for row in rows for cell in row[:2]),
            f"line {start + 1} numbers the columns without naming them. Replace it with their names.",
        )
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
