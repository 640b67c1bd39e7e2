"""Parses cells of text as lists: `a|b`, `a; b`, `a, b`, or `['a', 'b']` as Python and JSON write them."""

import re
from collections import defaultdict
from collections.abc import Set

from recmodels.data.attribute_types import AttributeType
from recmodels.data.io.table import mostly

_BRACKETED = re.compile(r"\[.*\]|\{[^:]*\}", re.DOTALL)
_QUOTED = re.compile(r"""(?:'([^']*)'|"([^"]*)")(:?)""")  # With a colon after it, it is an object's key.
# URLs, HTML entities and amounts such as 1,000+ hold separators of their own.
_NOT_A_LIST = re.compile(r"://|&#?\w+;|^(?![\d, ]*$).*\d,\d")
# These are rules of thumb. Looser ones would split names and prose, and stricter ones would miss lists.
_MAX_WORDS_PER_VALUE = 4
_RARE_SEPARATOR_RATIO = 20  # A separator is passed over if another is in over this many times more cells.
_COMMON_RATIO = 10  # A separator, or a list-like cell, is common if it occurs once in this many cells.


def parse_lists(
    cells: list[str], expected: AttributeType, known_values: Set[str]
) -> tuple[list[str], str | None]:
    """Rewrite each cell as `a|b` with its values sorted, if the column holds lists.

    `expected` is the column's type as far as it is known, and the `format` of a list is its separator.
    The `known_values`, which a model already has in this column, are never split.

    Returns:
        The cells, and the separator that they had, or None if they are not lists.
    """
    known_cells = {cell for cell in cells if cell in known_values}
    new_cells = set(cells) - known_cells
    bracketed = {cell for cell in new_cells if _BRACKETED.fullmatch(cell)}
    separator = _find_separator(new_cells - bracketed, expected, known_values)
    # One title such as [REC] does not make a column of lists.
    if separator is None and 2 * len(bracketed) <= len(new_cells - {""}):
        return cells, None

    def split(cell: str) -> list[str]:
        if cell in known_cells:
            return [cell]
        if cell not in bracketed:
            return cell.replace(separator or "|", "|").split("|")
        quoted = _QUOTED.findall(cell) if re.match(r".\s*['\"{]", cell) else []
        if quoted:
            return [single or double for single, double, colon in quoted if not colon]
        return cell[1:-1].split(",")

    return [join_values(split(cell)) for cell in cells], separator or "|"


def join_values(values: list[str]) -> str:
    """Return the canonical form of a list: its distinct values, sorted, as in `a|b`."""
    return "|".join(sorted({value.strip() for value in values} - {""}))


def _find_separator(cells: Set[str], expected: AttributeType, known_values: Set[str]) -> str | None:
    """Return the first of `|;,` that is not far rarer than another, if the column seems to hold lists."""
    cells_with = {mark: [cell for cell in cells if mark in cell] for mark in "|;,"}
    max_count = max(map(len, cells_with.values()))
    separator = next(
        mark for mark in cells_with if _RARE_SEPARATOR_RATIO * len(cells_with[mark]) >= max_count
    )
    separated = cells_with[separator]
    if not separated:  # Cells are split at spaces only if that is expected.
        return " " if expected.format == " " else None
    if separator == expected.format or (expected.kind == "list" and expected.format in (None, " ")):
        return separator
    is_common = _COMMON_RATIO * len(separated) >= len(cells)
    if separator == "|":
        return separator if is_common or mostly(_is_short, list(cells)) else None

    positions = defaultdict(set)  # It holds each value's positions in cells, and None if it is a whole cell.
    for cell in cells | known_values:
        for position, value in enumerate(cell.split(separator)):
            positions[value.strip()].add(position if separator in cell else None)

    def is_list(cell: str) -> bool:
        """A list's values also occur alone or at other positions, unlike those of `Salem, OR`."""
        if _NOT_A_LIST.search(cell):
            return False
        values = [value.strip() for value in cell.split(separator)]
        if any(None in positions[value] for value in values):
            return True
        if not mostly(_is_short, values):
            return False
        is_punctuated_as_a_list = is_common and ", " not in cell
        return is_punctuated_as_a_list or mostly(lambda value: len(positions[value]) > 1, values)

    return separator if _COMMON_RATIO * sum(map(is_list, separated)) >= len(separated) else None


def _is_short(value: str) -> bool:
    return len(value.split()) <= _MAX_WORDS_PER_VALUE
