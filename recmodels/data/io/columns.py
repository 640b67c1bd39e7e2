"""The kinds of table, and the headers that name their columns."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

from recmodels.data.ids import Ids
from recmodels.data.io.advice import named, set_to
from recmodels.errors import require, unknown_name

Choices = Mapping[str, str | int | None]
LAYOUTS = ("rows", "lists", "matrix")


def _spelled(nouns: str, *suffixes: str) -> set[str]:
    return {noun + suffix for noun in nouns.split() for suffix in suffixes or ("",)}


_PEOPLE = "customer member reviewer visitor client account reader listener viewer profile shopper"
_THINGS = "movie film product book artist song track anime game article business recipe video show joke app"
_ID = ("id", "idx", "index", "key", "no", "number")
TITLE_HEADERS = _spelled(f"item {_THINGS}", "title", "name") | {"title"}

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
        TITLE_HEADERS,
    ],
    "rating": [
        _spelled("rating ratings 评分"),
        _spelled(f"user item review star my your {_THINGS}", "rating") | {"stars", "overall", "ratingvalue"},
        _spelled("score rate grade vote preference reviewscore"),
        _spelled("weight plays playcount count value label"),
    ],
    "time": [
        _spelled("timestamp unixtime unixtimestamp unixreviewtime 时间戳"),
        _spelled("datetime ts ratedat createdat ratingtimestamp"),
        _spelled("time date 时间 日期") | _spelled("rating review event", "time", "date") | {"daterated"},
    ],
    "event": [
        _spelled("event action behavior behaviour interaction activity", "type", "kind"),
        _spelled("event eventname action behavior behaviour interaction 行为 行为类型"),
    ],
    "tag": [_spelled("tag tagvalue tagname 标签"), {"tagid"}],
    "relevance": [{"relevance"}, _spelled("score weight value")],
    "trusted": [_spelled("trusted trustee friend followee target trusteduser", "", "id")],
    "weight": [_spelled("weight trust trustvalue"), _spelled("value score rating")],
    "title": [TITLE_HEADERS, {"name"}],
    "tag_id": [{"tagid"}],
}


def plain(header: str) -> str:
    """`User-ID`, `user_id:token` and `User ID (text)` are all `userid`."""
    header = unicodedata.normalize("NFKC", header).casefold()
    return re.sub(r":(token|float)(_seq)?\s*$|\(.*\)|\[.*\]|[\W_]", "", header)


def is_known_header(cell: str, role: str | None = None) -> bool:
    """Whether `cell` names `role`, or any role but the event, whose headers are everyday words."""
    ranks = _HEADERS[role] if role else chain(*(_HEADERS[own] for own in _HEADERS if own != "event"))
    return any(plain(cell) in names for names in ranks)


def is_bare_noun(cell: str) -> bool:
    """As `Book` and `Member` are, which head columns but also fill them."""
    return plain(cell) in _spelled(f"{_PEOPLE} {_THINGS}")


@dataclass(frozen=True)
class Schema:
    """The columns of one kind of table, and what the user said about them."""

    roles: tuple[str, ...]  # in their order when there is no header
    optional: tuple[str, ...] = ()
    setting: str | None = None  # the one that picks this table's columns
    chosen: Choices = field(default_factory=dict)  # role -> header, position, or None to go without
    layout: str = "rows"
    ignored: tuple[str, ...] = ()  # roles that keep their place, but are not read
    known: Mapping[str, Ids] = field(default_factory=dict, compare=False)  # by role, ids that show its column
    id_header: str = ""  # of the first role, in the table that a model was trained with
    may_be_new: bool = True  # whether all the table's ids may be unknown, as they may to a trained model

    @property
    def required(self) -> list[str]:
        return [role for role in self.roles if role not in self.optional]

    @property
    def is_side_table(self) -> bool:
        return self.setting != "columns"

    @property
    def is_placed(self) -> bool:
        return all(role in self.chosen for role in self.required)

    def awaits(self, role: str) -> bool:
        """Whether it is left to the reader to find `role`."""
        return role in self.roles and role not in {*self.chosen, *self.ignored}

    def advice(self, **columns: object) -> str:
        """The setting that adds `columns` to those already chosen."""
        return set_to(str(self.setting), {**self.chosen, **columns})

    @property
    def remedy(self) -> str:
        if self.setting is None:
            return f"Start the table with a header that names its columns, such as {','.join(self.roles)}."
        roles = self.required if self.is_side_table else [role for role in self.roles if role != "event"]
        picks = self.advice(**{role: self.chosen.get(role, ...) for role in roles})
        return f"Give the header or position of each column that it has in {picks}."

    def choosing(self, columns: Choices | None, layout: str = "rows") -> "Schema":
        columns, setting = {} if columns is None else columns, named(str(self.setting))
        require(isinstance(columns, Mapping), f"{setting} must map roles to columns. {self.remedy}")
        require(layout in LAYOUTS, f"{named('layout')} takes rows, lists or matrix, not {layout!r}.")
        may_be_absent = (*self.optional, "user") if layout == "matrix" else self.optional
        for role, column in columns.items():
            if role not in self.roles:
                raise unknown_name(f"key in {setting}", str(role), self.roles)
            require(
                type(column) in (str, int) or (column is None and role in may_be_absent),
                f"The {role} in {setting} must be a header or a position counted from 0, not {column!r}.",
            )
        return replace(self, chosen={**self.chosen, **columns}, layout=layout)

    def is_header(self, cells: Sequence[str]) -> bool:
        """Whether `cells` name all the required columns."""
        by_name = {role: name for role, name in self.chosen.items() if type(name) is str}
        return all(replace(self, chosen=by_name).places(role, cells) for role in self.required)

    def has_known_id(self, cells: Sequence[str]) -> bool:
        return any(cell in ids.texts for ids in self.known.values() for cell in cells)

    def places(self, role: str, header: Sequence[str]) -> list[int]:
        """The column that was chosen for `role`, or else those with the most telling name for it."""
        chosen, plains = self.chosen.get(role), [plain(cell) for cell in header]
        if isinstance(chosen, int):
            return [chosen]
        if chosen in header:
            return [place for place, cell in enumerate(header) if cell == chosen]
        ranks = [{plain(self.id_header)} if role == self.roles[0] else set(), *_HEADERS[role]]
        for names in [{plain(chosen)}] if isinstance(chosen, str) else ranks:
            if places := [place for place, cell in enumerate(plains) if cell and cell in names]:
                return places
        return []


RATINGS = Schema(("user", "item", "rating", "time", "event"), ("rating", "time", "event"), "columns")
ITEM_FILTER = Schema(("user", "item"), ("user",))
SIDE_TABLES = {
    "tags": Schema(("user", "item", "tag", "time"), ("time",), "tags_columns"),
    "genome": Schema(("item", "tag", "relevance"), (), "genome_columns"),
    "trust": Schema(("user", "trusted", "weight", "time"), ("weight", "time"), "trust_columns"),
    "items": Schema(("item", "title"), ("title",), "items_columns"),
    "users": Schema(("user",), (), "users_columns"),
    "events": Schema(("user", "item", "time", "event"), ("time", "event"), "events_columns"),
}
