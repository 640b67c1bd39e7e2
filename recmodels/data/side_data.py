"""Cuts the side tables, which come with the ratings, down to what training may see.

They hold users' tags on items, a tag genome (how well each tag describes each item), links of trust between
users, and the items that users browsed or saved.
"""

from dataclasses import replace

import pandas as pd
import torch
from torch import Tensor

from recmodels.data.events import lexical_order
from recmodels.data.features import with_features
from recmodels.data.ids import UNKNOWN, Ids
from recmodels.data.indexed import Genome, Rows, Tags, TrainingData, Trust
from recmodels.data.interactions import Interactions
from recmodels.errors import require


def with_side_data(
    training: TrainingData,
    data: Interactions,
    users: Ids,
    items: Ids,
    hidden: list[Rows],
    horizons: Tensor | None,
) -> tuple[TrainingData, dict[str, list[str]]]:
    """Add the side tables of `data` to `training`, without the rows that would leak held-out data.

    Args:
        training: The training rows.
        data: The data that has the side tables.
        users: The users' ids, of which the first `training.n_users` are trained. Others' rows are dropped.
        items: The items' ids. Rows about other items are dropped.
        hidden: The held-out rows. A tag or a browsed row on one of their user-item pairs is dropped.
        horizons: (n_users,) the time at which each user's held-out rows begin, under a split by time. Dated
            rows from then on are dropped.

    Returns:
        `training` with the side tables, and with the users' and items' features that are built from those
        and from attributes. Then, under each table's name, notes on how much of it was usable.
    """
    n_items = training.n_items
    notes: dict[str, list[str]] = {}

    def trained_users(column: pd.Series) -> Tensor:
        indices = users.find(column)
        return indices.masked_fill(indices >= training.n_users, UNKNOWN)

    def usable_pairs(table: pd.DataFrame) -> tuple[Rows, Tensor]:
        """Return the pairs that training may see, and their mask in `table`."""
        rows = Rows(trained_users(table["user"]), items.find(table["item"]))
        is_usable = _has_known_ids(rows) & is_before_horizon(table, rows.users, horizons)
        for part in hidden:
            is_usable &= ~torch.isin(rows.pair_keys(n_items), part[_has_known_ids(part)].pair_keys(n_items))
        return rows[is_usable], is_usable

    def add_note(table_name: str, subject: str, is_used: Tensor) -> None:
        notes[table_name] = [f"{subject}: {int(is_used.sum()):,} of {len(is_used):,}"]

    if data.browsed is not None:
        browsed, is_usable = usable_pairs(data.browsed)
        keys = browsed.pair_keys(n_items).unique()  # user * n_items + item
        training = replace(training, browsed=Rows(keys // n_items, keys % n_items))
        # The settings call the table of browsed items "events", as in `data.events_path`.
        add_note("events", "Browsed rows used in training", is_usable)

    if data.tags is not None:
        tagged, is_usable = usable_pairs(data.tags)
        names = _casefold(data.tags["tag"])
        vocabulary = Ids(sorted(names.unique()))
        codes = vocabulary.find(names)[is_usable]
        order = lexical_order(tagged.pair_keys(n_items), codes)
        tags = Tags(
            tagged.users[order], tagged.items[order], codes[order], len(vocabulary), tuple(vocabulary.strings)
        )
        training = replace(training, tags=tags)
        add_note("tags", "Tag uses used in training", is_usable)
        if data.genome is not None:
            genome = _index_genome(data.genome, items, vocabulary)
            training = replace(training, genome=genome)
            is_in_genome = torch.isin(tags.tags.unique(), genome.tags.unique())
            add_note("genome", "Distinct tags found in the genome", is_in_genome)

    if data.trust is not None:
        is_past = is_before_horizon(data.trust, trained_users(data.trust["user"]), horizons)
        links = data.trust[is_past.numpy()]
        # Of a repeated link the latest is kept, and of equally late ones the strongest.
        links = links.sort_values([name for name in ("user", "trusted", "time", "weight") if name in links])
        links = links.drop_duplicates(["user", "trusted"], keep="last")
        trusting = trained_users(links["user"])
        trusted = trained_users(links["trusted"])
        is_usable = (trusting != UNKNOWN) & (trusted != UNKNOWN) & (trusting != trusted)
        trust = Trust(trusting[is_usable], trusted[is_usable], _as_float32(links["weight"])[is_usable])
        training = replace(training, trust=trust)
        add_note("trust", "Trust links used in training", is_usable)

    training, attribute_notes = with_features(training, data, users, items)
    if attribute_notes:
        notes["attributes"] = attribute_notes
    return training, notes


def is_before_horizon(table: pd.DataFrame, users: Tensor, horizons: Tensor | None) -> Tensor:
    """Return whether each row of a side table is earlier than its user's horizon. With no times, all are."""
    if horizons is None or "time" not in table:
        return torch.ones(len(table), dtype=torch.bool)
    return torch.tensor(table["time"].to_numpy("datetime64[us]").view("int64")) < horizons[users]


def with_min_tags(data: Interactions, min_tags: int) -> Interactions:
    """Keep the rows of users who applied at least `min_tags` tags."""
    require(data.tags is not None, "data.min_tags needs tags. Set data.tags_path.")
    assert data.tags is not None
    taggers = data.users.find(data.tags["user"])
    counts = torch.bincount(taggers[taggers != UNKNOWN], minlength=len(data.users))
    rows = data.rows[(counts >= min_tags)[data.rows.users]]
    require(len(rows), f"No user has {min_tags} tags or more. Lower data.min_tags.")
    n_users = len(rows.users.unique())
    note = f"Kept the {len(rows):,} rows of the {n_users:,} users with {min_tags} tags or more"
    return replace(data, rows=rows, notes=(*data.notes, note))


def _index_genome(table: pd.DataFrame, items: Ids, tags: Ids) -> Genome:
    """Replace the genome's ids with indices, and drop its rows about unknown items or tags."""
    item_indices = items.find(table["item"])
    tag_indices = tags.find(_casefold(table["tag"]))
    is_known = (item_indices != UNKNOWN) & (tag_indices != UNKNOWN)
    require(is_known.any(), "No row of the genome (data.genome_path) matches both a tag and a rated item.")
    return Genome(item_indices[is_known], tag_indices[is_known], _as_float32(table["relevance"])[is_known])


def _has_known_ids(rows: Rows) -> Tensor:
    return (rows.users != UNKNOWN) & (rows.items != UNKNOWN)


def _casefold(tags: pd.Series) -> pd.Series:
    """Fold the case of each distinct tag only once, because a genome repeats each tag for every item."""
    tags = tags.astype("category")
    codes, names = pd.factorize(pd.Index([str(tag).casefold() for tag in tags.cat.categories], dtype=object))
    return pd.Series(pd.Categorical.from_codes(codes[tags.cat.codes], names))


def _as_float32(column: pd.Series) -> Tensor:
    return torch.tensor(column.to_numpy(), dtype=torch.float32)
