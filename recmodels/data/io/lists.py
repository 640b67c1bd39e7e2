"""From cells of text to lists: `a|b`, `a; b`, `a, b`, or `['a', 'b']` as Python and JSON write them."""

import re
from collections import defaultdict
from collections.abc import Set

from recmodels.data.attribute_types import AttributeType
from recmodels.data.io.table import mostly

_BRACKETED = re.compile(r"\[.*\]|\{[^:]*\}", re.DOTALL)
_QUOTED = re.compile(r"""(?:'([^']*)'|"([^"]*)")(:?)""")  # with a colon, it is an object's key
# Addresses, HTML and amounts such as 1,000+ hold separators of their own.
_NO_LIST = re.compile(r"://|&#?\w+;|^(?![\d, ]*$).*\d,\d")


def parse_lists(cells: list[str], usual: AttributeType, known: Set[str]) -> tuple[list[str], str | None]:
    """Each cell as `a|b`, with its values sorted; and the separator, or None if there are no lists.

    The `known` values, which a model has in this column, are never split.
    """
    whole = {cell for cell in cells if cell in known}
    bracketed = {cell for cell in cells if _BRACKETED.fullmatch(cell)} - whole
    separator = _separator(set(cells) - whole - bracketed, usual, known)
    # One title such as [REC] makes no column of lists.
    if separator is None and 2 * len(bracketed) <= len(set(cells) - whole - {""}):
        return cells, None

    def values(cell: str) -> list[str]:
        if cell in whole:
            return [cell]
        if cell not in bracketed:
            return cell.replace(separator or "|", "|").split("|")
        if quoted := _QUOTED.findall(cell) if re.match(r".\s*['\"{]", cell) else None:
            return [single or double for single, double, colon in quoted if not colon]
        return cell[1:-1].split(",")

    return [joined(values(cell)) for cell in cells], separator or "|"


def joined(values: list[str]) -> str:
    return "|".join(sorted({value.strip() for value in values} - {""}))


def _separator(cells: Set[str], usual: AttributeType, known: Set[str]) -> str | None:
    """The first mark that is not far rarer than another, if the column is known or seen to hold lists."""
    marked = {mark: [cell for cell in cells if mark in cell] for mark in "|;,"}
    mark = next(mark for mark in marked if 20 * len(marked[mark]) >= max(map(len, marked.values())))
    if not marked[mark]:
        return " " if usual.format == " " else None
    if mark == usual.format or (usual.kind == "list" and usual.format in (None, " ")):
        return mark
    is_common = 10 * len(marked[mark]) >= len(cells)
    if mark == "|":
        return mark if is_common or mostly(_is_short, list(cells)) else None
    places = defaultdict(set)  # of each value in its cells; None where it is the whole cell
    for cell in cells | known:
        for place, value in enumerate(cell.split(mark)):
            places[value.strip()].add(place if mark in cell else None)

    def is_list(cell: str) -> bool:
        """A list's values also come alone or in other places. Those of `Salem, OR` and `Heat, The` do not."""
        values = [value.strip() for value in cell.split(mark)]
        if _NO_LIST.search(cell):
            return False
        if any(None in places[value] for value in values):
            return True
        is_written_as_one = is_common and ", " not in cell
        return mostly(_is_short, values) and (
            is_written_as_one or mostly(lambda value: len(places[value]) > 1, values)
        )

    return mark if 10 * sum(map(is_list, marked[mark])) >= len(marked[mark]) else None


def _is_short(value: str) -> bool:
    """Prose has more words between its commas."""
    return len(value.split()) <= 4
