"""Tags, genome, trust and browsed items, cut down to what training may see."""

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
    """Add the side tables of `data`, and say under each one's name how much of it is usable.

    Only trained users and items are kept. A tag or a visit on a `hidden` pair would leak it, so those go too,
    as do the dated rows from their user's horizon on.
    """
    n_items = training.n_items
    notes: dict[str, list[str]] = {}

    def trained_users(column: pd.Series) -> Tensor:
        found = users.find(column)
        return found.masked_fill(found >= training.n_users, UNKNOWN)

    def usable_pairs(table: pd.DataFrame) -> tuple[Rows, Tensor]:
        rows = Rows(trained_users(table["user"]), items.find(table["item"]))
        usable = _known(rows) & is_past(table, rows.users, horizons)
        for part in hidden:
            usable &= ~torch.isin(rows.pair_keys(n_items), part[_known(part)].pair_keys(n_items))
        return rows[usable], usable

    def note(table: str, what: str, used: Tensor) -> None:
        notes[table] = [f"{what}: {int(used.sum()):,} of {len(used):,}"]

    if data.browsed is not None:
        browsed, usable = usable_pairs(data.browsed)
        keys = browsed.pair_keys(n_items).unique()
        training = replace(training, browsed=Rows(keys // n_items, keys % n_items))
        note("events", "Browsed rows used in training", usable)

    if data.tags is not None:
        tagged, usable = usable_pairs(data.tags)
        names = _folded(data.tags["tag"])
        vocabulary = Ids(sorted(names.unique()))
        numbers = vocabulary.find(names)[usable]
        order = lexical_order(tagged.pair_keys(n_items), numbers)
        tags = Tags(
            tagged.users[order], tagged.items[order], numbers[order], len(vocabulary), tuple(vocabulary.texts)
        )
        training = replace(training, tags=tags)
        note("tags", "Tag uses used in training", usable)
        if data.genome is not None:
            genome_items, genome_tags = (
                items.find(data.genome["item"]),
                vocabulary.find(_folded(data.genome["tag"])),
            )
            kept = (genome_items != UNKNOWN) & (genome_tags != UNKNOWN)
            require(
                kept.any(), "No row of the genome (data.genome_path) matches both a tag and a rated item."
            )
            genome = Genome(genome_items[kept], genome_tags[kept], _numbers(data.genome["relevance"])[kept])
            training = replace(training, genome=genome)
            note(
                "genome",
                "Distinct tags found in the genome",
                torch.isin(tags.tags.unique(), genome.tags.unique()),
            )

    if data.trust is not None:
        links = data.trust[is_past(data.trust, trained_users(data.trust["user"]), horizons).numpy()]
        links = links.sort_values([name for name in ("user", "trusted", "time", "weight") if name in links])
        links = links.drop_duplicates(["user", "trusted"], keep="last")
        sources, targets = trained_users(links["user"]), trained_users(links["trusted"])
        kept = (sources != UNKNOWN) & (targets != UNKNOWN) & (sources != targets)
        training = replace(
            training, trust=Trust(sources[kept], targets[kept], _numbers(links["weight"])[kept])
        )
        note("trust", "Trust links used in training", kept)

    training, described = with_features(training, data, users, items)
    return training, notes | ({"attributes": list(described)} if described else {})


def is_past(table: pd.DataFrame, owners: Tensor, horizons: Tensor | None) -> Tensor:
    """Whether each row of a side table comes before its owner's horizon. With no times, all do."""
    if horizons is None or "time" not in table:
        return torch.ones(len(table), dtype=torch.bool)
    return torch.tensor(table["time"].to_numpy("datetime64[us]").view("int64")) < horizons[owners]


def with_min_tags(data: Interactions, min_tags: int) -> Interactions:
    """Keep the rows of users who applied at least `min_tags` tags."""
    require(data.tags is not None, "data.min_tags needs tags. Set data.tags_path.")
    assert data.tags is not None
    taggers = data.users.find(data.tags["user"])
    counts = torch.bincount(taggers[taggers != UNKNOWN], minlength=len(data.users))
    rows = data.rows[(counts >= min_tags)[data.rows.users]]
    require(len(rows), f"No user has {min_tags} tags or more. Lower data.min_tags.")
    note = (
        f"Kept the {len(rows):,} rows of the {len(rows.users.unique()):,} users with {min_tags} tags or more"
    )
    return replace(data, rows=rows, notes=(*data.notes, note))


def _known(rows: Rows) -> Tensor:
    return (rows.users != UNKNOWN) & (rows.items != UNKNOWN)


def _folded(tags: pd.Series) -> pd.Series:
    """Case-folded once per distinct tag, since a genome repeats each tag for every item."""
    tags = tags.astype("category")
    codes, names = pd.factorize(pd.Index([str(tag).casefold() for tag in tags.cat.categories], dtype=object))
    return pd.Series(pd.Categorical.from_codes(codes[tags.cat.codes], names))


def _numbers(column: pd.Series) -> Tensor:
    return torch.tensor(column.to_numpy(), dtype=torch.float32)
