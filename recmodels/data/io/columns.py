"""The schemas of the tables that can be read, and the headers that name their columns.

A role is what a column means, such as `user`, `item`, `rating` or `time`. A side table is any table
other than the main one, which holds the ratings or clicks.
"""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from recmodels.data.ids import Ids
from recmodels.data.io.advice import format_setting, setting_name
from recmodels.errors import require, unknown_name

# This maps a role to its column's header or position, or to None if the role is to be left out.
ColumnChoices = Mapping[str, str | int | None]
# A line holds one interaction, or a user and their items, or a user's value for every item.
LAYOUTS = ("rows", "lists", "matrix")


def _words(nouns: str, *suffixes: str) -> set[str]:
    """Return each of the space-separated `nouns`, joined to each suffix if any are given."""
    return {noun + suffix for noun in nouns.split() for suffix in suffixes or ("",)}


_PEOPLE = "customer member reviewer visitor client account reader listener viewer profile shopper"
_THINGS = "movie film product book artist song track anime game article business recipe video show joke app"
_ID_SUFFIXES = ("id", "idx", "index", "key", "no", "number")
TITLE_HEADERS = _words(f"item {_THINGS}", "title", "name") | {"title"}

# Each role has tiers of normalized headers, the most specific first. Two columns in one tier are an error.
_HEADERS: dict[str, list[set[str]]] = {
    "user": [
        _words("user", *_ID_SUFFIXES),
        _words("user users uid 用户 用户id"),
        _words(_PEOPLE, *_ID_SUFFIXES) | _words("truster trustor", "", "id"),
        _words(_PEOPLE),
        _words(f"user {_PEOPLE}", "name"),
    ],
    "item": [
        _words("item", *_ID_SUFFIXES),
        _words("item items iid 物品 物品id 商品 商品id 电影 电影id"),
        _words(_THINGS, *_ID_SUFFIXES) | _words("isbn asin sku"),
        _words(_THINGS) | {"parentasin"},
        TITLE_HEADERS,
    ],
    "rating": [
        _words("rating ratings 评分"),
        _words(f"user item review star my your {_THINGS}", "rating") | {"stars", "overall", "ratingvalue"},
        _words("score rate grade vote preference reviewscore"),
        _words("weight plays playcount count value label"),
    ],
    "time": [
        _words("timestamp unixtime unixtimestamp unixreviewtime 时间戳"),
        _words("datetime ts ratedat createdat ratingtimestamp"),
        _words("time date 时间 日期") | _words("rating review event", "time", "date") | {"daterated"},
    ],
    "event": [
        _words("event action behavior behaviour interaction activity", "type", "kind"),
        _words("event eventname action behavior behaviour interaction 行为 行为类型"),
    ],
    "tag": [_words("tag tagvalue tagname 标签"), {"tagid"}],
    "relevance": [{"relevance"}, _words("score weight value")],
    "trusted": [_words("trusted trustee friend followee target trusteduser", "", "id")],
    "weight": [_words("weight trust trustvalue"), _words("value score rating")],
    "title": [TITLE_HEADERS, {"name"}],
    "tag_id": [{"tagid"}],  # This is the number of a tag, in the MovieLens file that names the tags.
}


def normalize_header(header: str) -> str:
    """Reduce a header to its letters and digits: `User-ID` and `user_id:token` both become `userid`."""
    header = unicodedata.normalize("NFKC", header).casefold()
    # RecBole's type suffixes are dropped, and so is any text in brackets.
    return re.sub(r":(token|float)(_seq)?\s*$|\(.*\)|\[.*\]|[\W_]", "", header)


def is_known_header(cell: str, role: str | None = None) -> bool:
    """Return whether `cell` names `role`. By default any role counts but `event`, whose words are common."""
    roles = [role] if role else [name for name in _HEADERS if name != "event"]
    header = normalize_header(cell)
    return any(header in tier for name in roles for tier in _HEADERS[name])


def is_bare_noun(cell: str) -> bool:
    """Return whether `cell` is a word such as `Book` or `Member`, which may be a header or a value."""
    return normalize_header(cell) in _words(f"{_PEOPLE} {_THINGS}")


@dataclass(frozen=True)
class TableSchema:
    """The roles of one kind of table, and what the user has said about its columns.

    Attributes:
        roles: All the roles, in the order that they have in a table with no header.
        optional: The roles that a table may lack.
        setting: The name of the setting that chooses this table's columns, if there is one.
        chosen: The columns that the user chose with that setting.
        layout: One of `LAYOUTS`.
        ignored: Roles that are assigned to a column as usual, but are not read.
        known_ids: By role, ids that are already known. They help to find that role's column.
        id_header: The header that the first role had in the table that a model was trained with.
        may_be_all_new: Whether the table may hold none of `known_ids`. If so, a column of numbers that match
            them needs a fitting header or position too, since it may match by chance.
    """

    roles: tuple[str, ...]
    optional: tuple[str, ...] = ()
    setting: str | None = None
    chosen: ColumnChoices = field(default_factory=dict)
    layout: str = "rows"
    ignored: tuple[str, ...] = ()
    known_ids: Mapping[str, Ids] = field(default_factory=dict, compare=False)
    id_header: str = ""
    may_be_all_new: bool = True

    @property
    def required(self) -> list[str]:
        return [role for role in self.roles if role not in self.optional]

    @property
    def is_side_table(self) -> bool:
        return self.setting != "columns"  # That is the name of the main table's setting.

    @property
    def all_required_are_chosen(self) -> bool:
        return all(role in self.chosen for role in self.required)

    def must_infer(self, role: str) -> bool:
        """Return whether the column of `role` is read but was not chosen, so it must be looked for."""
        return role in self.roles and role not in self.chosen and role not in self.ignored

    def setting_with(self, **columns: object) -> str:
        """Spell the setting that adds `columns` to those already chosen."""
        return format_setting(str(self.setting), {**self.chosen, **columns})

    @property
    def columns_advice(self) -> str:
        """A sentence that tells the user how to say which column is which."""
        if self.setting is None:
            return f"Start the table with a header that names its columns, such as {','.join(self.roles)}."
        roles = self.required if self.is_side_table else [role for role in self.roles if role != "event"]
        setting = self.setting_with(**{role: self.chosen.get(role, ...) for role in roles})
        return f"Give the header or position of each column that it has in {setting}."

    def with_choices(self, columns: ColumnChoices | None, layout: str = "rows") -> "TableSchema":
        """Validate the user's choice of columns and layout, and return a schema that has them."""
        columns = {} if columns is None else columns
        setting = setting_name(str(self.setting))
        require(isinstance(columns, Mapping), f"{setting} must map roles to columns. {self.columns_advice}")
        require(layout in LAYOUTS, f"{setting_name('layout')} takes rows, lists or matrix, not {layout!r}.")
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
        """Return whether `cells` name all the required columns."""
        chosen_by_name = {role: column for role, column in self.chosen.items() if type(column) is str}
        schema = replace(self, chosen=chosen_by_name)
        return all(schema.positions_of(role, cells) for role in self.required)

    def has_known_id(self, cells: Sequence[str]) -> bool:
        return any(cell in ids.strings for ids in self.known_ids.values() for cell in cells)

    def positions_of(self, role: str, header: Sequence[str]) -> list[int]:
        """Return the column that the user chose for `role`, or else those whose headers name it best."""
        chosen = self.chosen.get(role)
        if isinstance(chosen, int):
            return [chosen]
        if chosen in header:
            return [position for position, cell in enumerate(header) if cell == chosen]
        if isinstance(chosen, str):
            tiers = [{normalize_header(chosen)}]
        elif role == self.roles[0]:
            tiers = [{normalize_header(self.id_header)}, *_HEADERS[role]]
        else:
            tiers = _HEADERS[role]
        names = [normalize_header(cell) for cell in header]
        for tier in tiers:
            positions = [position for position, name in enumerate(names) if name and name in tier]
            if positions:
                return positions
        return []


RATINGS = TableSchema(
    ("user", "item", "rating", "time", "event"), optional=("rating", "time", "event"), setting="columns"
)
ITEM_FILTER = TableSchema(("user", "item"), optional=("user",))  # It lists candidates or items to exclude.
SIDE_TABLES = {
    "tags": TableSchema(("user", "item", "tag", "time"), optional=("time",), setting="tags_columns"),
    # A tag genome, as in MovieLens, says how well each tag describes each item.
    "genome": TableSchema(("item", "tag", "relevance"), setting="genome_columns"),
    "trust": TableSchema(
        ("user", "trusted", "weight", "time"), optional=("weight", "time"), setting="trust_columns"
    ),
    "items": TableSchema(("item", "title"), optional=("title",), setting="items_columns"),
    "users": TableSchema(("user",), setting="users_columns"),
    # This lists items that users browsed or saved. `event` is the kind of interaction, as in the main table.
    "events": TableSchema(
        ("user", "item", "time", "event"), optional=("time", "event"), setting="events_columns"
    ),
}
