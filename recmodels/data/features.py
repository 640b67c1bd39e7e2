"""All that is known of users and items besides their ratings, as one matrix for each."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from recmodels.data.attributes import Block, aligned, encode, joined_blocks, unit_rows, vector_block
from recmodels.data.ids import Ids
from recmodels.data.indexed import Features, Tags, TrainingData
from recmodels.data.interactions import Interactions
from recmodels.errors import require


def with_features(
    training: TrainingData, data: Interactions, users: Ids, items: Ids
) -> tuple[TrainingData, list[str]]:
    """From the attributes in `data`, and the side tables that `training` has already. Says what was used."""
    notes: list[str] = []
    users = users[torch.arange(training.n_users)]
    of_users = _attribute_blocks("user", data.user_attributes, users, notes)
    of_items = _attribute_blocks("item", data.item_attributes, items, notes)
    if tags := training.tags:
        names = tags.names or tuple(map(str, range(tags.n_tags)))
        of_users += _shared("tags", tags.users, tags.tags, len(users), names)
        of_items += _shared("tags", tags.items, tags.tags, len(items), names)
    if genome := training.genome:
        columns = genome.tags.unique(return_inverse=True)[1]
        relevance = torch.full((len(items), int(columns.max()) + 1), torch.nan).index_fill_(
            0, genome.items.unique(), 0
        )
        relevance[genome.items, columns] = genome.relevance
        if relevance.shape[1] > 1:
            of_items += filter(
                None, [vector_block("genome", relevance, torch.ones(len(items), dtype=torch.bool))]
            )
    if trust := training.trust:
        of_users += _shared("trusts", trust.users, trust.trusted, len(users), tuple(users.texts))
    return replace(training, user_features=_joined(of_users), item_features=_joined(of_items)), notes


def commonest_tags(tags: Tags | None, items: Ids, count: int = 10) -> pd.DataFrame | None:
    """Indexed by id, with the column `tags`, as in `dark|funny`."""
    if not tags or not len(tags.tags):
        return None
    uses = pd.DataFrame({"item": tags.items.numpy(), "tag": tags.tags.numpy()}).value_counts().reset_index()
    uses["name"] = np.array(tags.names, dtype=object)[uses["tag"]]
    uses = uses.sort_values(["count", "name"], ascending=[False, True]).groupby("item").head(count)
    names = pd.Series(uses["name"].to_numpy(), items.texts[uses["item"]], dtype=object)
    return (names + "|").groupby(level=0).sum().str[:-1].to_frame("tags")


def _attribute_blocks(side: str, table: pd.DataFrame | None, ids: Ids, notes: list[str]) -> list[Block]:
    if table is None or (rows := aligned(table, ids)) is None:
        return []
    n_known = int(table.index.isin(ids.texts).sum())
    require(n_known, f"No {side} in the table of attributes (data.{side}s_path) is in the ratings.")
    blocks, unused = encode(rows, np.ones(len(ids), dtype=bool))
    used = ", ".join(f"{block.name} ({block.kind})" for block in blocks) or "none"
    causes = ", ".join(f"{name} ({cause})" for name, cause in unused.items())
    left = f"; not learned from: {causes}" if unused else ""
    notes.append(f"Attributes of {n_known:,} of {len(ids):,} {side}s: {used}{left}")
    return blocks


def _shared(name: str, rows: Tensor, columns: Tensor, n_rows: int, labels: tuple[str, ...]) -> list[Block]:
    """A block of the columns that several rows have, if there are any."""
    counts = torch.bincount((rows * len(labels) + columns).unique() % len(labels), minlength=len(labels))
    kept = counts[columns] > 1
    distinct, places = columns[kept].unique(return_inverse=True)
    names = [f"{name}={labels[column]}" for column in distinct.tolist()]
    return [Block(name, name, unit_rows(rows[kept], places, (n_rows, len(names))), names)] if names else []


def _joined(blocks: list[Block]) -> Features | None:
    if not blocks:
        return None
    widths = torch.tensor([len(block.labels) for block in blocks])
    labels = tuple(label for block in blocks for label in block.labels)
    return Features(
        joined_blocks(blocks), torch.repeat_interleave(widths), tuple(block.name for block in blocks), labels
    )
