"""The one reader, for ratings, pairs, histories and side tables. docs/input.md has its rules."""

import csv
import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from recmodels.data.attribute_types import types_of
from recmodels.data.catalogue import Catalogue
from recmodels.data.ids import Ids
from recmodels.data.indexed import SECOND, Kinds, Rows
from recmodels.data.interactions import Interactions
from recmodels.data.io.advice import advice_for, named, set_to
from recmodels.data.io.attributes import AttributeOptions, Types, read_attributes
from recmodels.data.io.columns import ITEM_FILTER, RATINGS, SIDE_TABLES, Choices, Schema
from recmodels.data.io.matrix import from_matrix
from recmodels.data.io.options import Options
from recmodels.data.io.roles import assign_roles, hints
from recmodels.data.io.sources import Source, as_path, is_source, open_table
from recmodels.data.io.table import NoRows, counted
from recmodels.data.io.validation import validated
from recmodels.data.io.writing import printable
from recmodels.errors import UserError, require, unknown_name

__all__ = ["Source", "is_source", "read", "read_additions", "read_history", "read_item_filter", "read_pairs"]
log = logging.getLogger(__name__)
_FEW_ROWS, _PLAIN_ID = 200, re.compile(r"[\w-]{1,99}", re.ASCII)


@advice_for("read")
def read(
    source: Source,
    *,
    tags: Source | None = None,
    genome: Source | None = None,
    trust: Source | None = None,
    items: Source | None = None,
    users: Source | None = None,
    events: Source | None = None,
    columns: Choices | None = None,
    layout: str = "rows",
    ordered: bool = False,
    target: str | int | Sequence[str | int] | Kinds | None = None,
    time_format: str | None = None,
    scale: Sequence[float] | None = None,
    missing: float | str | Sequence[float | str] | None = None,
    drop_invalid: bool = False,
    tags_columns: Choices | None = None,
    genome_columns: Choices | None = None,
    trust_columns: Choices | None = None,
    items_columns: Choices | None = None,
    users_columns: Choices | None = None,
    events_columns: Choices | None = None,
    item_attributes: Sequence[str] | None = None,
    user_attributes: Sequence[str] | None = None,
    item_types: Types | None = None,
    user_types: Types | None = None,
) -> Interactions:
    """Read ratings or clicks. The result's `notes` say what was understood.

    Each table is a file, a folder or glob of shards, a pandas, polars or Arrow table, or a SciPy matrix.

    Args:
        source: user, item, and optionally rating, time and event, which is its kind.
        tags: user, item, tag, and optionally time.
        genome: item, tag, relevance; or MovieLens's genome-scores.csv, with genome-tags.csv beside it.
        trust: user, trusted, and optionally weight and time.
        items: item, and optionally title and attributes: categories, numbers, dates, lists, text or vectors.
        users: user, and attributes.
        events: user, item, and optionally time and event, for items that were browsed or saved.
        columns: The header or position of `user`, `item`, `rating`, `time` or `event` in `source`. None in
            place of a header ignores that column. `tags_columns` and the like serve the side tables.
        layout: `rows`, of one pair each; `lists`, of a user and their items; or a users x items `matrix`.
        ordered: The order of the rows is real: it breaks ties in time, or stands for time if there is none.
        target: The kinds of event to predict, as in `["buy"]`. The others are signals. By default all count.
        time_format: A `strptime` pattern, or the unit of numeric times: s, ms, us, ns or excel.
        scale: The lowest and the highest rating. One outside it is an error.
        missing: The value or values that mean "unrated". Their rows are dropped and counted.
        drop_invalid: Drop and count the rows with a blank or unreadable cell, instead of stopping.
        item_attributes: The columns of `items` to use; by default, all. So too `user_attributes`.
        item_types: The type of columns of `items`: category, number, date, list or text. So too `user_types`.
    """
    options = Options.of(time_format, scale, missing, bool(drop_invalid), target)
    data = _indexed(_read(source, RATINGS.choosing(columns, layout), options), options, ordered)
    if not isinstance(target, Kinds):
        _require_kinds(options.target, data.kinds)
    notes, sides = [*data.notes, *_summary(data)], {}
    vocabularies = {"user": data.users, "trusted": data.users, "item": data.items}
    for name, side, schema in [
        ("tags", tags, SIDE_TABLES["tags"].choosing(tags_columns)),
        ("genome", genome, SIDE_TABLES["genome"].choosing(genome_columns)),
        ("trust", trust, SIDE_TABLES["trust"].choosing(trust_columns)),
        ("browsed", events, SIDE_TABLES["events"].choosing(events_columns)),
    ]:
        if side is not None:
            table = _read_side(side, schema, options, data)
            sides[name] = table.frame
            notes += [*table.notes, _overlap(name, table.frame, vocabularies)]
    if genome is not None:
        sides["genome"] = _with_tag_names(sides["genome"], genome)
    if trust is not None and "weight" not in sides["trust"]:
        sides["trust"].insert(2, "weight", np.float32(1))
    data = replace(data, **sides, notes=tuple(notes))
    of_items = AttributeOptions("item", item_attributes, item_types, time_format)
    of_users = AttributeOptions("user", user_attributes, user_types, time_format)
    for side, choices, wanted in (items, items_columns, of_items), (users, users_columns, of_users):
        known = {wanted.side: vocabularies[wanted.side]}
        schema = replace(SIDE_TABLES[f"{wanted.side}s"], known=known, may_be_new=False).choosing(choices)
        data = _described(data, side, schema, wanted, options.drop_invalid)
    return data


def _require_kinds(wanted: Sequence[str], kinds: Kinds) -> None:
    require(
        kinds or not wanted,
        f"{named('target')} needs a column of the kinds of event. Name it in {RATINGS.advice(event=...)}.",
    )
    for name in (name for name in wanted if name not in kinds.names):
        raise unknown_name(f"kind of event in {named('target')}", name, kinds.names)


def read_additions(
    rows: Source | Interactions | None,
    catalogue: Catalogue,
    *,
    items: Source | None,
    users: Source | None,
    item_types: Types | None = None,
    user_types: Types | None = None,
    items_columns: Choices | None = None,
    users_columns: Choices | None = None,
    **settings: Any,
) -> Interactions:
    """What is added to a trained model, whose types of attributes apply. There may be no rows."""
    if not isinstance(rows, Interactions):
        settings.setdefault("target", catalogue.log.kinds)
        rows = _indexed(_Reading(_no_rows(RATINGS)), Options()) if rows is None else read(rows, **settings)
    n_notes = len(rows.notes)
    for side, source, ids, types, choices in [
        ("item", items, catalogue.items, item_types, items_columns),
        ("user", users, catalogue.users, user_types, users_columns),
    ]:
        known, given = (getattr(holder, f"{side}_attributes") for holder in (catalogue, rows))
        schema = replace(SIDE_TABLES[f"{side}s"], known={side: ids})
        if source is None and given is not None and known is not None and not given.equals(known):
            # It was read without the model, so it is read again.
            source = given.reset_index(names="#")
            choices = dict.fromkeys(schema.roles) | {side: 0}
            types = {name: found.kind for name, found in types_of(given).items() if found.is_declared}
        known = pd.DataFrame() if known is None else known
        schema = replace(schema, id_header=known.attrs.get("id_header", ""))
        # The command has no flag for these columns, so an error must not advise one.
        schema = schema.choosing(choices) if choices else replace(schema, setting=None)
        wanted = AttributeOptions(side, None, types, settings.get("time_format"), known)
        rows = _described(rows, source, schema, wanted, settings.get("drop_invalid") or None)
    for note in rows.notes[n_notes:]:
        log.info("%s", note)
    return rows


def _described(
    data: Interactions,
    source: Source | None,
    schema: Schema,
    wanted: AttributeOptions,
    drop_invalid: bool | None,
) -> Interactions:
    """With the titles and attributes in a table of users or of items."""
    side = wanted.side
    if source is None:
        setting = named(f"{side}_types" if wanted.types else f"{side}_attributes")
        require(not (wanted.chosen or wanted.types), f"{setting} needs a table of {side}s.")
        return data
    table = _read(source, schema, Options(drop_invalid=drop_invalid), wanted)
    causes = "".join(note[1:] for note in table.notes if note.startswith("  Left out"))
    require(
        "title" in table.frame or table.attributes is not None or wanted.chosen is not None,
        f"The {side}s table has only ids. It needs titles or attributes as well.{causes}",
    )
    found: dict[str, Any] = {f"{side}_attributes": table.attributes}
    if has_titles := "title" in table.frame and table.frame["title"].notna().any():
        found["titles"] = table.frame.dropna().drop_duplicates("item", keep="last").astype({"title": object})
    overlap = _overlap("titles" if has_titles else f"{side}s", table.frame, schema.known)
    return replace(data, **found, notes=(*data.notes, *table.notes, overlap))


def read_pairs(
    source: Source, *, columns: Choices | None = None, layout: str = "rows", time_format: str | None = None
) -> pd.DataFrame | dict[str, Any]:
    """`user`, `item` and, where the source has it, `time`: the same rows, in the same order."""
    if isinstance(source, pd.DataFrame) and len(source) <= _FEW_ROWS and not columns and layout == "rows":
        # A request for a few plain ids has nothing to work out, and must not wait for that.
        names = source.columns.tolist()
        if names in (["user", "item"], ["user", "item", "rating"]):
            cells = dict(zip(names[:2], source.to_numpy(object).T.tolist(), strict=False))
            if all(
                type(cell) in (int, str) and _PLAIN_ID.fullmatch(str(cell)) for cell in chain(*cells.values())
            ):
                return cells
    schema = replace(RATINGS, ignored=("rating", "event")).choosing(columns, layout)
    return _read_or_empty(source, schema, Options.of(time_format)).frame


def read_history(
    source: Source,
    known_items: Ids | None = None,
    *,
    columns: Choices | None = None,
    layout: str = "rows",
    ordered: bool = False,
    target: Kinds | None = None,
    **settings: Any,
) -> Interactions:
    """Like `read`, but the table may be empty, and without a user column it is that of the user `new`."""
    options = Options.of(drop_invalid=bool(settings.pop("drop_invalid", False)), target=target, **settings)
    known = {"item": known_items} if known_items and layout == "rows" else {}
    schema = replace(RATINGS, optional=("user", *RATINGS.optional), known=known).choosing(columns, layout)
    table = _read_or_empty(source, schema, options)
    if is_anonymous := "user" not in table.frame:
        table.frame["user"] = pd.Categorical(["new"] * len(table.frame), ["new"])
    return replace(_indexed(table, options, ordered), is_anonymous=is_anonymous)


def read_item_filter(source: Source, known_items: Ids | None = None) -> pd.DataFrame:
    """`item`, and `user` where the table has one. It may be a bare list, with an id on each line."""
    schema = replace(ITEM_FILTER, known={"item": known_items} if known_items else {})
    return _read_or_empty(source, schema, Options()).frame


@dataclass(frozen=True)
class _Reading:
    frame: pd.DataFrame  # a column for each role that was found
    notes: tuple[str, ...] = ()
    hints: dict[str, str] = field(default_factory=dict)
    attributes: pd.DataFrame | None = None


def _read(
    source: Source, schema: Schema, options: Options, wanted: AttributeOptions | None = None
) -> _Reading:
    name = str(source) if as_path(source) else f"the {'-'.join(schema.required)} table"
    try:
        table = open_table(source, schema)
        if schema.layout == "lists" and not table.separator:
            raise UserError("lists are read only from text. Give one row for each pair, and no layout.")
        if schema.layout == "matrix":
            table = from_matrix(table, schema, options)
        if schema.layout != "rows":  # the columns are now ours
            schema = replace(schema, chosen={"rating": None} if "rating" in schema.chosen else {})
        places = assign_roles(table, schema, bool(options.time_format))
        frame, notes = validated(table, places, schema, options)
        attributes = None
        if wanted is not None:
            attributes, on_attributes = read_attributes(table, places, wanted)
            notes = [notes[0].partition("; ignored: ")[0], *notes[1:], *on_attributes]
    except UserError as error:
        raise type(error)(printable(f"Cannot read {name}: {error}")) from error
    except (pa.ArrowException, csv.Error, OSError, UnicodeError) as error:
        raise UserError(printable(f"Cannot read {name}: it is damaged ({error}).")) from error
    lines = [f"Read {name}: {table.form}", *(f"  {note}" for note in notes)]
    sentences = {role: printable(hint) for role, hint in hints(table, schema, places).items()}
    del table
    pa.default_memory_pool().release_unused()
    return _Reading(frame, tuple(map(printable, lines)), sentences, attributes)


def _read_or_empty(source: Source, schema: Schema, options: Options) -> _Reading:
    try:
        return _read(source, schema, options)
    except NoRows:
        return _Reading(_no_rows(schema))


def _no_rows(schema: Schema) -> pd.DataFrame:
    return pd.DataFrame({role: pd.Categorical([]) for role in schema.required})


def _read_side(source: Source, schema: Schema, options: Options, data: Interactions) -> _Reading:
    """Its times serve only beside the ratings' own, whose `time_format` applies where it is needed."""
    own = Options(drop_invalid=options.drop_invalid)
    if data.rows.times is None:
        return _read(source, replace(schema, ignored=("time",)), own)
    are_steps = data.rows.times.max() < 1e8 * SECOND  # small numbers, which would not pass for times
    if options.time_format and not are_steps:
        with suppress(UserError):
            return _read(source, schema, own)
    time_format = options.time_format or ("s" if are_steps else None)
    return _read(source, schema, replace(own, time_format=time_format))


def _indexed(table: _Reading, options: Options, ordered: bool = False) -> Interactions:
    keys = table.frame["user"].array, table.frame["item"].array
    users, items = (Ids(key.categories.tolist()) for key in keys)
    user, item = (torch.from_numpy(key.codes.astype(np.int64)) for key in keys)
    rows = Rows(user, item, _uncopied(table.frame.get("rating")), _uncopied(table.frame.get("time")))
    if ordered:
        rows = replace(rows, steps=torch.arange(len(rows)))
    kinds = Kinds()
    if (events := table.frame.get("event")) is not None:
        names = tuple(events.cat.categories)
        targets = tuple(name for name in options.target or names if name in names)
        kinds = Kinds(names, targets, is_declared=bool(options.target))
        rows = replace(rows, kinds=torch.tensor(events.cat.codes.to_numpy(np.int8)))
    return Interactions(users, items, rows, options.scale, notes=table.notes, hints=table.hints, kinds=kinds)


def _uncopied(column: pd.Series | None) -> torch.Tensor | None:
    if column is None:
        return None
    values = column.to_numpy().view(np.int64 if column.dtype.kind == "M" else np.float32)
    values.flags.writeable = True  # the frame is ours, and is about to go
    return torch.from_numpy(values)


def _summary(data: Interactions) -> list[str]:
    rows, ids = data.rows, f"{counted(len(data.users), 'user')}, {counted(len(data.items), 'item')}"
    line = f"  {counted(len(rows), 'event')} (no rating column), {ids}"
    targets = data.kinds.targets_of(rows)
    if targets.ratings is not None and len(targets):
        low, high = data.scale or map(float, targets.ratings.aminmax())
        line = f"  {counted(len(targets), 'rating')}, {ids}, scale {low:g} to {high:g}"
    if rows.times is not None:
        first, last = torch.stack(rows.times.aminmax()).numpy().view("datetime64[us]").astype("datetime64[D]")
        line += f", from {first} to {last}"
    lines = [line, *_on_kinds(data)]
    is_narrow = len(data.users) * len(data.items) < 2**31  # and so twice as fast to sort
    pairs: np.ndarray = targets.users.numpy().astype(np.int32 if is_narrow else np.int64)
    pairs *= len(data.items)
    pairs += targets.items.numpy()
    pairs.sort()
    repeats = int(np.count_nonzero(pairs[1:] == pairs[:-1]))
    rule = "the latest rating of a repeated pair wins, and count models keep every event"
    if rows.ratings is None:
        rule = "each repeat of a pair counts as one more click"
    elif rows.steps is None:
        rule += f". Of equally late ones the highest wins, unless you set {set_to('ordered', True)}"
    return [*lines, f"  {counted(repeats, 'row')} merged: {rule}"] if repeats else lines


def _on_kinds(data: Interactions) -> list[str]:
    if data.rows.kinds is None:
        return []
    kinds, counts = data.kinds, torch.bincount(data.rows.kinds).tolist()
    listing = ", ".join(f"{name} ({count:,})" for name, count in zip(kinds.names, counts, strict=True))
    rule = f"Predicted: {', '.join(kinds.targets)}"
    if not kinds.is_declared:
        rule = f"Every kind counts. To predict only some, name them in {named('target')}"
    return [printable(f"  Kinds of event: {listing}. {rule}")]


def _overlap(name: str, side: pd.DataFrame, vocabularies: Mapping[str, Ids]) -> str:
    """How many rows of a side table are about known users and items."""
    known = np.logical_and.reduce(
        [side[role].isin(ids.texts) for role, ids in vocabularies.items() if role in side]
    )
    return f"  {name.capitalize()}: {counted(len(side), 'row')}, {known.sum():,} with known ids"


def _with_tag_names(genome: pd.DataFrame, source: Source) -> pd.DataFrame:
    """MovieLens numbers the tags of its genome, and names them in a second file."""
    tags = genome["tag"].array
    path = as_path(source)
    if path is None or "genome-scores" not in path.name or not tags.categories.str.isdigit().all():
        return genome
    beside = path.parent / path.name.replace("genome-scores", "genome-tags")  # type: ignore[operator]
    require(beside.exists(), printable(f"{path} gives its tags as numbers. Put {beside.name} beside it."))
    names = _read(beside, Schema(("tag_id", "tag")), Options()).frame.drop_duplicates("tag_id")
    places = pd.Index(names["tag_id"].astype(object)).get_indexer(tags.categories)
    require((places >= 0).all(), printable(f"{beside} does not name every tag of {path}."))
    return genome.assign(tag=names["tag"].array.take(places[tags.codes]))
