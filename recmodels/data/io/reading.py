"""Reads ratings, pairs, histories and side tables. docs/input.md describes the rules that they all follow.

A column's role is what it holds, such as `user`, `item` or `time`. A `TableSchema` lists the roles of one
kind of table, with the caller's choice of columns and any `known_ids`, which help to find a role's column.
"""

import csv
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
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
from recmodels.data.io.advice import advice_for, setting_name
from recmodels.data.io.attributes import AttributeOptions, DeclaredTypes, read_attributes
from recmodels.data.io.columns import ITEM_FILTER, RATINGS, SIDE_TABLES, ColumnChoices, TableSchema
from recmodels.data.io.matrix import melt_matrix
from recmodels.data.io.options import ReadOptions
from recmodels.data.io.roles import assign_roles, missing_role_hints
from recmodels.data.io.sources import Source, as_path, is_table_or_path, open_table
from recmodels.data.io.summary import overlap_note, summary_notes
from recmodels.data.io.table import NoRows
from recmodels.data.io.validation import parse_and_validate
from recmodels.data.io.writing import printable
from recmodels.errors import UserError, require, unknown_name

__all__ = [
    "Source",
    "is_table_or_path",
    "read",
    "read_additions",
    "read_history",
    "read_item_filter",
    "read_pairs",
]
log = logging.getLogger(__name__)

_MAX_FAST_PATH_ROWS = 200  # Up to this many pairs of plain ids bypass the reader, to keep requests quick.
_PLAIN_ID = re.compile(r"[\w-]{1,99}", re.ASCII)
_MIN_UNIX_TIME = 1e8 * SECOND  # This is in 1973. Smaller times are taken for sequence numbers.


@advice_for("read")  # Errors spell the settings that they advise as arguments of this function.
def read(
    source: Source,
    *,
    tags: Source | None = None,
    genome: Source | None = None,
    trust: Source | None = None,
    items: Source | None = None,
    users: Source | None = None,
    events: Source | None = None,
    columns: ColumnChoices | None = None,
    layout: str = "rows",
    ordered: bool = False,
    target: str | int | Sequence[str | int] | Kinds | None = None,
    time_format: str | None = None,
    scale: Sequence[float] | None = None,
    missing: float | str | Sequence[float | str] | None = None,
    drop_invalid: bool = False,
    tags_columns: ColumnChoices | None = None,
    genome_columns: ColumnChoices | None = None,
    trust_columns: ColumnChoices | None = None,
    items_columns: ColumnChoices | None = None,
    users_columns: ColumnChoices | None = None,
    events_columns: ColumnChoices | None = None,
    item_attributes: Sequence[str] | None = None,
    user_attributes: Sequence[str] | None = None,
    item_types: DeclaredTypes | None = None,
    user_types: DeclaredTypes | None = None,
) -> Interactions:
    """Read a table of ratings or clicks, and any side tables.

    Each table may be a file, a folder or glob of files, a pandas, polars or Arrow table, or a SciPy sparse
    matrix. Its format and the meaning of its columns are inferred.

    Args:
        source: The main table. Its columns are user and item, and optionally rating, time and event, which
            is the kind of event, such as a view or a purchase.
        tags: A table of user, item, tag and optionally time.
        genome: A table of item, tag and a relevance from 0 to 1. It may be MovieLens's genome-scores.csv,
            if genome-tags.csv is beside it.
        trust: A table of user and trusted user, and optionally weight and time.
        items: A table of item ids with titles, attributes or both. Attributes may be categories, numbers,
            dates, lists, text or vectors.
        users: A table of user ids with attributes.
        events: A table of user and item, and optionally time and event, for items that were browsed or saved.
        columns: The header or the position, counted from 0, of `user`, `item`, `rating`, `time` or `event`
            in `source`, as in `{"user": "who", "item": 2}`. None leaves an optional column out.
        layout: With `rows`, each row holds one user and one item. With `lists`, it holds a user and then
            their items. With `matrix`, it holds a user and their rating of each item.
        ordered: Whether the order of the rows is real. If so, it breaks ties in time, or stands for time if
            there is none.
        target: The kinds of event to predict, as in `["buy"]`. The others are only learned from. By
            default all kinds are predicted.
        time_format: A `strptime` pattern, or the unit of numeric times: `s`, `ms`, `us`, `ns` or `excel`.
        scale: The lowest and the highest rating. A rating outside that range is an error.
        missing: The value or values that mean "unrated". Their rows are dropped and counted.
        drop_invalid: Whether to drop and count the rows with a blank or unreadable cell, instead of stopping.
        tags_columns: Like `columns`, for the `user`, `item`, `tag` and `time` of `tags`.
        genome_columns: Like `columns`, for the `item`, `tag` and `relevance` of `genome`.
        trust_columns: Like `columns`, for the `user`, `trusted`, `weight` and `time` of `trust`.
        items_columns: Like `columns`, for the `item` and `title` of `items`.
        users_columns: Like `columns`, for the `user` of `users`.
        events_columns: Like `columns`, for the `user`, `item`, `time` and `event` of `events`.
        item_attributes: The columns of `items` to use as attributes. By default all are used.
        user_attributes: The columns of `users` to use as attributes. By default all are used.
        item_types: The types of columns of `items`, by header or position: `category`, `number`, `date`,
            `list` or `text`. A time format, `decimal_point` or `decimal_comma` may stand for a type. The
            types of other columns are inferred.
        user_types: Like `item_types`, for the columns of `users`.

    Returns:
        The data, ready for `recmodels.fit`. Printing it shows its `notes`, which say what was understood.

    Raises:
        UserError: If a table cannot be read, or could mean two things. The message says how to settle it.

    Example:
        >>> import pandas as pd
        >>> import recmodels
        >>> frame = pd.DataFrame({"who": ["ann", "ann", "bob"], "movieId": [7, 9, 7], "stars": [4, 2, 5]})
        >>> print(recmodels.read(frame, columns={"user": "who"}))
        Read the user-item table: DataFrame
          Columns: user = who, item = movieId, rating = stars
          3 ratings, 2 users, 2 items, scale 2 to 5
    """
    options = ReadOptions.parse(time_format, scale, missing, bool(drop_invalid), target)
    schema = RATINGS.with_choices(columns, layout)
    data = _to_interactions(_read_table(source, schema, options), options, ordered)
    if not isinstance(target, Kinds):  # A trained model's kinds of event need not all occur in this table.
        _require_target_kinds(options.target, data.kinds)
    notes = [*data.notes, *summary_notes(data)]

    known_ids = {"user": data.users, "trusted": data.users, "item": data.items}
    side_tables = {}
    for name, side_source, schema in [
        ("tags", tags, SIDE_TABLES["tags"].with_choices(tags_columns)),
        ("genome", genome, SIDE_TABLES["genome"].with_choices(genome_columns)),
        ("trust", trust, SIDE_TABLES["trust"].with_choices(trust_columns)),
        ("browsed", events, SIDE_TABLES["events"].with_choices(events_columns)),
    ]:
        if side_source is not None:
            table = _read_side_table(side_source, schema, options, data)
            side_tables[name] = table.frame
            notes += [*table.notes, overlap_note(name, table.frame, known_ids)]
    if genome is not None:
        side_tables["genome"] = _with_tag_names(side_tables["genome"], genome)
    if trust is not None and "weight" not in side_tables["trust"]:
        side_tables["trust"].insert(2, "weight", np.float32(1))
    data = replace(data, **side_tables, notes=tuple(notes))

    for side, side_source, choices, chosen_attributes, types in [
        ("item", items, items_columns, item_attributes, item_types),
        ("user", users, users_columns, user_attributes, user_types),
    ]:
        # This table describes the main one's users or items, so its ids are not expected to be all new.
        schema = replace(SIDE_TABLES[f"{side}s"], known_ids={side: known_ids[side]}, may_be_all_new=False)
        schema = schema.with_choices(choices)
        attribute_options = AttributeOptions(side, chosen_attributes, types, time_format)
        data = _with_attributes(data, side_source, schema, attribute_options, options.drop_invalid)
    return data


def read_additions(
    rows: Source | Interactions | None,
    catalogue: Catalogue,
    *,
    items: Source | None,
    users: Source | None,
    item_types: DeclaredTypes | None = None,
    user_types: DeclaredTypes | None = None,
    items_columns: ColumnChoices | None = None,
    users_columns: ColumnChoices | None = None,
    **settings: Any,
) -> Interactions:
    """Read the rows and attributes with which a trained model is updated. Any of them may be None.

    Attributes get the types that they have in the model's `catalogue`. `settings` are passed to `read`.
    """
    if isinstance(rows, Interactions):
        data = rows
    elif rows is None:
        data = _to_interactions(_ParsedTable(_empty_frame(RATINGS)), ReadOptions())
    else:
        settings.setdefault("target", catalogue.log.kinds)  # Predict the same kinds of event as before.
        data = read(rows, **settings)
    n_earlier_notes = len(data.notes)
    for side, source, ids, known, types, choices in [
        ("item", items, catalogue.items, catalogue.item_attributes, item_types, items_columns),
        ("user", users, catalogue.users, catalogue.user_attributes, user_types, users_columns),
    ]:
        schema = replace(SIDE_TABLES[f"{side}s"], known_ids={side: ids})
        given = getattr(data, f"{side}_attributes")
        if source is None and given is not None and known is not None and not given.equals(known):
            # These attributes were read without the model's types, so they are read again with them.
            source = given.reset_index(names="#")  # The ids become column 0, under a placeholder name.
            choices = dict.fromkeys(schema.roles) | {side: 0}
            types = {
                name: attribute.kind for name, attribute in types_of(given).items() if attribute.is_declared
            }
        if known is None:
            known = pd.DataFrame()
        # The header that the ids had in training helps to find their column.
        schema = replace(schema, id_header=known.attrs.get("id_header", ""))
        # The command line has no flag for these columns, so an error must not advise one.
        schema = schema.with_choices(choices) if choices else replace(schema, setting=None)
        attribute_options = AttributeOptions(side, None, types, settings.get("time_format"), known)
        data = _with_attributes(data, source, schema, attribute_options, settings.get("drop_invalid") or None)
    for note in data.notes[n_earlier_notes:]:
        log.info("%s", note)
    return data


def read_pairs(
    source: Source,
    *,
    columns: ColumnChoices | None = None,
    layout: str = "rows",
    time_format: str | None = None,
) -> pd.DataFrame | dict[str, Any]:
    """Return the columns `user`, `item` and, if the source has it, `time`, with the rows in their order."""
    if isinstance(source, pd.DataFrame) and not columns and layout == "rows":
        pairs = _few_plain_pairs(source)
        if pairs is not None:
            return pairs
    schema = replace(RATINGS, ignored=("rating", "event")).with_choices(columns, layout)
    return _read_or_empty(source, schema, ReadOptions.parse(time_format)).frame


def read_history(
    source: Source,
    known_items: Ids | None = None,
    *,
    columns: ColumnChoices | None = None,
    layout: str = "rows",
    ordered: bool = False,
    target: Kinds | None = None,
    **settings: Any,
) -> Interactions:
    """Do as `read`, but allow an empty table. If it has no user column, its rows belong to the user `new`."""
    drop_invalid = bool(settings.pop("drop_invalid", False))
    options = ReadOptions.parse(drop_invalid=drop_invalid, target=target, **settings)
    known_ids = {"item": known_items} if known_items and layout == "rows" else {}
    schema = replace(RATINGS, optional=("user", *RATINGS.optional), known_ids=known_ids)
    table = _read_or_empty(source, schema.with_choices(columns, layout), options)
    is_anonymous = "user" not in table.frame
    if is_anonymous:
        table.frame["user"] = pd.Categorical(["new"] * len(table.frame), ["new"])
    return replace(_to_interactions(table, options, ordered), is_anonymous=is_anonymous)


def read_item_filter(source: Source, known_items: Ids | None = None) -> pd.DataFrame:
    """Return the column `item`, and `user` if the table has it. A bare list with an id per line will do."""
    schema = replace(ITEM_FILTER, known_ids={"item": known_items} if known_items else {})
    return _read_or_empty(source, schema, ReadOptions()).frame


@dataclass(frozen=True)
class _ParsedTable:
    frame: pd.DataFrame  # It has a column for each role that was found.
    notes: tuple[str, ...] = ()
    # For each role that is missing, a hint names the unused columns that could be it.
    hints: dict[str, str] = field(default_factory=dict)
    attributes: pd.DataFrame | None = None


def _read_table(
    source: Source,
    schema: TableSchema,
    options: ReadOptions,
    attribute_options: AttributeOptions | None = None,
) -> _ParsedTable:
    """Open a source, assign its columns' roles and parse them. Any error names the source."""
    name = str(source) if as_path(source) else f"the {'-'.join(schema.required)} table"
    try:
        table = open_table(source, schema)
        if schema.layout == "lists" and not table.separator:
            raise UserError("lists are read only from text. Give one row for each pair, and no layout.")
        if schema.layout == "matrix":
            table = melt_matrix(table, schema, options)
        if schema.layout != "rows":  # After reshaping, the caller's choice of columns no longer applies.
            schema = replace(schema, chosen={"rating": None} if "rating" in schema.chosen else {})
        positions = assign_roles(table, schema, expects_times=bool(options.time_format))
        frame, notes = parse_and_validate(table, positions, schema, options)
        attributes = None
        if attribute_options is not None:
            attributes, attribute_notes = read_attributes(table, positions, attribute_options)
            notes[0] = notes[0].partition("; ignored: ")[0]  # Those columns are attributes after all.
            notes += attribute_notes
    except UserError as error:
        raise type(error)(printable(f"Cannot read {name}: {error}")) from error
    except (pa.ArrowException, csv.Error, OSError, UnicodeError) as error:
        raise UserError(printable(f"Cannot read {name}: it is damaged ({error}).")) from error
    lines = [f"Read {name}: {table.description}", *(f"  {note}" for note in notes)]
    hints = {role: printable(hint) for role, hint in missing_role_hints(table, schema, positions).items()}
    del table
    pa.default_memory_pool().release_unused()
    return _ParsedTable(frame, tuple(map(printable, lines)), hints, attributes)


def _read_or_empty(source: Source, schema: TableSchema, options: ReadOptions) -> _ParsedTable:
    try:
        return _read_table(source, schema, options)
    except NoRows:
        return _ParsedTable(_empty_frame(schema))


def _empty_frame(schema: TableSchema) -> pd.DataFrame:
    return pd.DataFrame({role: pd.Categorical([]) for role in schema.required})


def _few_plain_pairs(frame: pd.DataFrame) -> dict[str, Any] | None:
    """Return the users and items of a small frame that leaves nothing to infer or clean, or else None."""
    if len(frame) > _MAX_FAST_PATH_ROWS:
        return None
    if frame.columns.tolist() not in (["user", "item"], ["user", "item", "rating"]):
        return None
    users, items, *_ = frame.to_numpy(object).T.tolist()
    are_plain = all(type(cell) in (int, str) and _PLAIN_ID.fullmatch(str(cell)) for cell in users + items)
    return {"user": users, "item": items} if are_plain else None


def _read_side_table(
    source: Source, schema: TableSchema, options: ReadOptions, data: Interactions
) -> _ParsedTable:
    """Read a side table of `data`, whose own settings are `options`.

    Its times are read only if `data` has times too. They take the same format if they need one.
    """
    side_options = ReadOptions(drop_invalid=options.drop_invalid)
    if data.rows.times is None:
        return _read_table(source, replace(schema, ignored=("time",)), side_options)
    time_format = options.time_format
    times_are_sequence_numbers = data.rows.times.max() < _MIN_UNIX_TIME
    if times_are_sequence_numbers:
        time_format = time_format or "s"  # Without a format, such small numbers would not pass for times.
    elif time_format:
        with suppress(UserError):
            return _read_table(source, schema, side_options)
    return _read_table(source, schema, replace(side_options, time_format=time_format))


def _with_attributes(
    data: Interactions,
    source: Source | None,
    schema: TableSchema,
    options: AttributeOptions,
    drop_invalid: bool | None,
) -> Interactions:
    """Return `data` with the titles and attributes in a table of users or of items.

    A `drop_invalid` of None is like False, except that an error does not advise setting it.
    """
    side = options.side
    if source is None:
        setting = setting_name(f"{side}_types" if options.types else f"{side}_attributes")
        require(not (options.chosen or options.types), f"{setting} needs a table of {side}s.")
        return data
    table = _read_table(source, schema, ReadOptions(drop_invalid=drop_invalid), options)
    frame = table.frame
    # A note says which columns were left out, and why. One space of its indent is kept as a separator.
    left_out = "".join(note[1:] for note in table.notes if note.startswith("  Left out"))
    require(
        "title" in frame or table.attributes is not None or options.chosen is not None,
        f"The {side}s table has only ids. It needs titles or attributes as well.{left_out}",
    )
    changes: dict[str, Any] = {f"{side}_attributes": table.attributes}
    has_titles = "title" in frame and frame["title"].notna().any()
    if has_titles:
        changes["titles"] = frame.dropna().drop_duplicates("item", keep="last").astype({"title": object})
    overlap = overlap_note("titles" if has_titles else f"{side}s", frame, schema.known_ids)
    return replace(data, **changes, notes=(*data.notes, *table.notes, overlap))


def _require_target_kinds(targets: Sequence[str], kinds: Kinds) -> None:
    setting = setting_name("target")
    require(
        kinds or not targets,
        f"{setting} needs a column of the kinds of event. Name it in {RATINGS.setting_with(event=...)}.",
    )
    unknown = [name for name in targets if name not in kinds.names]
    if unknown:
        raise unknown_name(f"kind of event in {setting}", unknown[0], kinds.names)


def _to_interactions(table: _ParsedTable, options: ReadOptions, ordered: bool = False) -> Interactions:
    frame = table.frame
    user_column = frame["user"].array
    item_column = frame["item"].array
    users = Ids(user_column.categories.tolist())
    items = Ids(item_column.categories.tolist())
    rows = Rows(
        torch.from_numpy(user_column.codes.astype(np.int64)),
        torch.from_numpy(item_column.codes.astype(np.int64)),
        _tensor_view(frame.get("rating")),
        _tensor_view(frame.get("time")),
    )
    if ordered:
        rows = replace(rows, steps=torch.arange(len(rows)))  # These positions break ties in time.
    kinds = Kinds()
    if "event" in frame:
        events = frame["event"]
        names = tuple(events.cat.categories)
        targets = tuple(name for name in options.target or names if name in names)
        kinds = Kinds(names, targets, is_declared=bool(options.target))
        rows = replace(rows, kinds=torch.tensor(events.cat.codes.to_numpy(np.int8)))
    return Interactions(users, items, rows, options.scale, notes=table.notes, hints=table.hints, kinds=kinds)


def _tensor_view(column: pd.Series | None) -> torch.Tensor | None:
    """Return ratings as float32, or times as int64 microseconds, without copying them."""
    if column is None:
        return None
    values = column.to_numpy().view(np.int64 if column.dtype.kind == "M" else np.float32)
    values.flags.writeable = True  # This is safe, because the frame is ours and is about to be discarded.
    return torch.from_numpy(values)


def _with_tag_names(genome: pd.DataFrame, source: Source) -> pd.DataFrame:
    """Replace the tag numbers of MovieLens's genome with the names that a second file gives them."""
    tags = genome["tag"].array
    path = as_path(source)
    if path is None or "genome-scores" not in path.name or not tags.categories.str.isdigit().all():
        return genome
    names_path = path.parent / path.name.replace("genome-scores", "genome-tags")  # type: ignore[operator]
    require(
        names_path.exists(), printable(f"{path} gives its tags as numbers. Put {names_path.name} beside it.")
    )
    names = _read_table(names_path, TableSchema(("tag_id", "tag")), ReadOptions()).frame
    names = names.drop_duplicates("tag_id")
    name_rows = pd.Index(names["tag_id"].astype(object)).get_indexer(tags.categories)
    require((name_rows >= 0).all(), printable(f"{names_path} does not name every tag of {path}."))
    return genome.assign(tag=names["tag"].array.take(name_rows[tags.codes]))
