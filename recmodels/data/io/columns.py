"""Which column of a table is the user, which the item, and so on."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from recmodels.errors import UserError, require, unknown_name

Choices = Mapping[str, str | int | None]


def _spelled(nouns: str, *suffixes: str) -> set[str]:
    return {noun + suffix for noun in nouns.split() for suffix in suffixes or ("",)}


_PEOPLE = "customer member reviewer visitor client account reader listener viewer profile shopper"
_THINGS = "movie film product book artist song track anime game article business recipe video show joke app"
_ID = ("id", "idx", "index", "key", "no", "number")
_TITLES = _spelled(f"item {_THINGS}", "title", "name") | {"title"}

# The headers that stand for each role, the most telling first. Two of equal standing are an error.
_HEADERS: dict[str, list[set[str]]] = {
    "user": [
        _spelled("user", *_ID),
        _spelled("user users uid 用户 用户id"),
        _spelled(_PEOPLE, *_ID) | _spelled("truster trustor", "", "id"),
        _spelled(_PEOPLE),
        _spelled(f"user {_PEOPLE}", "name"),
    ],
    "item": [
        _spelled("item", *_ID),
        _spelled("item items iid 物品 物品id 商品 商品id 电影 电影id"),
        _spelled(_THINGS, *_ID) | _spelled("isbn asin sku"),
        _spelled(_THINGS) | {"parentasin"},
        _TITLES,
    ],
    "rating": [
        _spelled("rating ratings 评分"),
        _spelled(f"user item review star my your {_THINGS}", "rating")
        | _spelled("stars overall ratingvalue"),
        _spelled("score rate grade vote preference reviewscore"),
        _spelled("weight plays playcount count value label"),
    ],
    "time": [
        _spelled("timestamp unixtime unixtimestamp unixreviewtime 时间戳"),
        _spelled("datetime ts ratedat createdat ratingtimestamp"),
        _spelled("time date 时间 日期") | _spelled("rating review event", "time", "date") | {"daterated"},
    ],
    "tag": [_spelled("tag tagvalue tagname 标签"), {"tagid"}],
    "relevance": [{"relevance"}, _spelled("score weight value")],
    "trusted": [_spelled("trusted trustee friend followee target trusteduser", "", "id")],
    "weight": [_spelled("weight trust trustvalue"), _spelled("value score rating")],
    "title": [_TITLES, {"name"}],
    "tag_id": [{"tagid"}],
}


def _plain(header: str) -> str:
    """`User-ID`, `user_id:token` and `User ID (text)` are all `userid`."""
    header = unicodedata.normalize("NFKC", header).casefold()
    return re.sub(r":(token|float)\s*$|\(.*\)|\[.*\]|[\W_]", "", header)


def is_known_header(cell: str) -> bool:
    plain = _plain(cell)
    return any(plain in names for ranks in _HEADERS.values() for names in ranks)


@dataclass(frozen=True)
class Layout:
    """The columns of one kind of table, in the order that they have when there is no header."""

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    chosen: Choices = field(default_factory=dict)  # role -> header, position, or None to go without
    settable: bool = False  # whether `data.columns` applies
    order: tuple[str, ...] = ()  # where an optional column comes before a required one

    @property
    def roles(self) -> tuple[str, ...]:
        return self.order or self.required + self.optional

    @property
    def remedy(self) -> str:
        header = f"Start the table with the header {','.join(self.roles)}"
        if not self.settable:
            return f"{header}."
        return (
            f"{header}, or set data.columns, as in data.columns='{{user: NAME, item: NAME, rating: NAME}}'."
        )

    @property
    def by_position(self) -> bool:
        """Whether the user has given the place of every required column."""
        return all(isinstance(self.chosen.get(role), int) for role in self.required)

    def choosing(self, columns: Choices | None) -> "Layout":
        columns = {} if columns is None else columns
        require(isinstance(columns, Mapping), "data.columns must map roles to columns: {user: NAME, ...}.")
        for role, column in columns.items():
            if role not in self.roles:
                raise unknown_name("key in data.columns", str(role), self.roles)
            require(
                type(column) in (str, int) or (column is None and role in self.optional),
                f"data.columns.{role} must be a header or a position counted from 0, not {column!r}.",
            )
        return replace(self, chosen=dict(columns), settable=True)

    def is_header(self, cells: Sequence[str]) -> bool:
        """Whether `cells` name all the required columns."""
        return all(self._named(role, cells) for role in self.required)

    def positions(self, header: Sequence[str] | None, width: int) -> dict[str, int]:
        """The position of each role that the table has."""
        listing = f"The columns are: {', '.join(header)[:500]}." if header else "There is no header."
        found: dict[str, int] = {}
        for role, column in self.chosen.items():
            if column is not None:
                places = [column] if isinstance(column, int) else self._named(role, header or ())
                require(
                    len(places) == 1 and 0 <= places[0] < width,
                    f"data.columns.{role} is {column!r}, which is not exactly one of the {width} columns. "
                    + listing,
                )
                found[role] = places[0]
        require(len(set(found.values())) == len(found), "data.columns gives one column two roles.")

        moved = any(found.get(role, 0) >= len(self.required) for role in self.required)
        if header is None and moved and width > len(found) and "rating" not in self.chosen:
            raise UserError("with no header, data.columns must also give the rating's position, or null.")

        for usual, role in enumerate(self.roles if width > 1 else self.required):
            if role in self.chosen:
                continue
            if header is None:
                places = [usual] if usual < width and not (moved and role in self.optional) else []
            else:
                places = self._named(role, header)
            places = [place for place in places if place not in found.values()]
            if header and len(places) > 1:
                rivals = " and ".join(repr(header[place]) for place in places)
                raise UserError(f"{rivals} could each be the {role} column. {self.remedy}")
            require(places or role in self.optional, f"found no {role} column. {listing} {self.remedy}")
            if places:
                found[role] = places[0]
        if header and "rating" in self.optional and "rating" not in {*found, *self.chosen}:
            _require_no_likely_rating(
                [cell for place, cell in enumerate(header) if place not in found.values()]
            )
        return {role: found[role] for role in self.roles if role in found}

    def _named(self, role: str, header: Sequence[str]) -> list[int]:
        chosen, plain = self.chosen.get(role), [_plain(cell) for cell in header]
        if isinstance(chosen, str) and chosen in header:
            return [place for place, cell in enumerate(header) if cell == chosen]
        for names in [{_plain(chosen)} - {""}] if isinstance(chosen, str) else _HEADERS[role]:
            if places := [place for place, cell in enumerate(plain) if cell in names]:
                return places
        return []


def _require_no_likely_rating(unused: list[str]) -> None:
    """Ratings under an unusual name must not be taken for clicks."""
    for cell in unused:
        require(
            not re.search("rating|score|stars", _plain(cell)),
            f"cannot tell whether {cell!r} is the rating. Set data.columns='{{rating: NAME}}' if so, "
            "or '{rating: null}' if the rows are clicks.",
        )


RATINGS = Layout(("user", "item"), ("rating", "time"))
HISTORY = Layout(("item",), ("user", "rating", "time"), order=RATINGS.roles)
ITEM_LIST = Layout(("item",))
EVENTS = Layout(("user", "item"))
TAGS = Layout(("user", "item", "tag"))
GENOME = Layout(("item", "tag", "relevance"))
TAG_NAMES = Layout(("tag_id", "tag"))
TRUST = Layout(("user", "trusted"), ("weight",))
TITLES = Layout(("item", "title"))
