"""From cells of text to lists: `a|b`, `a; b`, `a, b`, or `['a', 'b']` as Python and JSON write them."""

import re
from collections import Counter
from collections.abc import Set

from recmodels.data.attribute_types import AttributeType

_BRACKETED = re.compile(r"\[.*\]|\{[^:]*\}", re.DOTALL)
_QUOTED = re.compile(r"""(?:'([^']*)'|"([^"]*)")(:?)""")  # with a colon, it is an object's key
_NO_LIST = re.compile(r"://|&#?\w+;")  # addresses and HTML hold separators of their own
_MOST_WORDS = 3.5  # in a list's average value; prose has more between its commas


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
    """Bars always separate. So does any other mark in a column that is known to hold such lists."""
    counts = {mark: sum(mark in cell for cell in cells) for mark in "|;,"}
    mark = next(mark for mark, count in counts.items() if 20 * count >= max(counts.values()))
    if not counts[mark]:
        return " " if usual.format == " " else None
    if mark in ("|", usual.format) or (usual.kind == "list" and usual.format in (None, " ")):
        return mark
    lists = {cell: {value.strip() for value in cell.split(mark)} for cell in cells}
    uses = Counter(value for values in [*lists.values(), known] for value in values)
    is_prose = sum(len(value.split()) * count for value, count in uses.items()) > _MOST_WORDS * uses.total()
    marked = [cell for cell in cells if mark in cell and not _NO_LIST.search(cell)]
    # `Home, Garden` is one value, unless a part of it also comes in another cell.
    recurs = any(", " not in cell or max(uses[value] for value in lists[cell]) > 1 for cell in marked)
    return mark if recurs and not is_prose else None
