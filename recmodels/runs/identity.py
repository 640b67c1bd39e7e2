"""Makes sure that a resumed run has the settings and the data that it was started with."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from recmodels.data.interactions import Interactions
from recmodels.errors import UserError, require
from recmodels.runs.folder import IDENTITY, write_text

_DIGEST_PREFIX = "the data in "  # An error shows the key as it is, so the key reads as part of a sentence.


def check_identity(folder: Path, identity: Mapping[str, Any]) -> None:
    """Record `identity`, a run's settings and `data_digests`, in its folder.

    If the folder has a record already, raise an error that names each key whose value differs.
    """
    path = folder / IDENTITY
    if not path.exists():
        write_text(path, json.dumps(identity, indent=2))
        return
    try:
        recorded = dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError):
        raise UserError(
            f"{path} is damaged, so the run cannot be resumed. Set overwrite=true instead."
        ) from None
    changes = []
    for key in sorted(recorded.keys() | identity.keys()):
        before = recorded.get(key)
        now = identity.get(key)
        if before == now:
            continue
        if key.startswith(_DIGEST_PREFIX):
            changes.append(f"{key} has changed")
        else:
            changes.append(f"{key} was {json.dumps(before)} and is now {json.dumps(now)}")
    require(not changes, f"Cannot resume {folder}: {'; '.join(changes)}. Restore that, or start a new run.")


def data_digests(data: Interactions, test: Interactions | None) -> dict[str, str]:
    """Return a digest of each table's content, so that its file may be moved or saved in another format."""
    # Each key names the setting that gives the table's file.
    tables = {
        "data.path": data,
        "data.test_path": test,
        "data.tags_path": data.tags,
        "data.genome_path": data.genome,  # The relevance of each tag to each item.
        "data.trust_path": data.trust,  # Which users trust which.
        "data.events_path": data.browsed,  # The items that users browsed or saved.
        "the titles of data.items_path": data.titles,
        "data.items_path": _with_id_column(data.item_attributes),
        "data.users_path": _with_id_column(data.user_attributes),
    }
    return {_DIGEST_PREFIX + key: _digest(table) for key, table in tables.items() if table is not None}


def _with_id_column(attributes: pd.DataFrame | None) -> pd.DataFrame | None:
    # The new column's name is a space, so that it does not clash with an attribute's.
    return None if attributes is None else attributes.reset_index(names=" ")


def _digest(table: Interactions | pd.DataFrame) -> str:
    if isinstance(table, pd.DataFrame):
        row_hashes = pd.util.hash_pandas_object(table, index=False)
        return hashlib.sha256(row_hashes.to_numpy()).hexdigest()
    rows = table.rows
    digest = hashlib.sha256()
    for names, indices in (
        (table.users.strings, rows.users),
        (table.items.strings, rows.items),
        (table.kinds.names, rows.kinds),  # These are the kinds of event, such as view or buy.
    ):
        if indices is not None:
            name_hashes = pd.util.hash_array(np.asarray(names, dtype=object))  # once for each distinct id
            digest.update(name_hashes.take(indices.numpy()).data)
    for column in rows.ratings, rows.times:
        if column is not None:
            digest.update(column.contiguous().numpy().data)
    return digest.hexdigest()
