"""Prepares `max_per=`, which caps how many items in a list may have the same value of an attribute."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch

from recmodels.data.attribute_types import explode_values, types_of
from recmodels.data.catalogue import Catalogue
from recmodels.errors import require
from recmodels.ranking.variety import Caps
from recmodels.serving.conditions import item_table, resolve_attribute

_NO_LIMIT = 2**62
_MAX_LIMIT_DIGITS = 9  # This keeps a limit well inside int64.


def parse_caps(max_per: Any) -> tuple[tuple[str, int], ...]:
    """Return (attribute, limit) pairs from a dict such as `{"genres": 3}`, or texts such as `genres=3`."""
    if isinstance(max_per, Mapping):
        pairs = [(str(name), str(limit)) for name, limit in max_per.items()]
    else:
        texts = max_per if isinstance(max_per, list | tuple) else [max_per]
        pairs = [(name, limit) for name, _, limit in (str(text).rpartition("=") for text in texts)]
    for name, limit in pairs:
        is_whole_number = limit.strip().isdecimal() and len(limit) <= _MAX_LIMIT_DIGITS
        require(
            name.strip() and is_whole_number and int(limit) > 0,
            f"A cap is an attribute and a whole number from 1, as in genres=3, not {name}={limit}.",
        )
    return tuple((name.strip(), int(limit)) for name, limit in pairs)


def build_caps(catalogue: Catalogue, wanted: tuple[tuple[str, int], ...]) -> Caps:
    """Number the values of the `wanted` attributes, and return each item's values and each value's limit.

    An item counts towards every value in its cell, such as each of its genres, and none if the cell is blank.
    """
    table = item_table(catalogue)
    require(
        table.shape[1],
        "max_per needs attributes of items. Give them in data.items_path, or add them with update --items.",
    )
    types = types_of(table)
    pairs_by_attribute = []
    limits: list[int] = []
    for asked, limit in wanted:
        name = resolve_attribute(asked, table)
        if types[name].holds_strings:
            entries = explode_values(table[name], types[name].kind).astype(str).str.casefold()
        else:
            entries = table[name].reset_index(drop=True).dropna()
        codes, distinct = pd.factorize(entries)
        pairs_by_attribute.append(pd.DataFrame({"item": entries.index, "value": len(limits) + codes}))
        limits += [limit] * len(distinct)
    pairs = pd.concat(pairs_by_attribute).drop_duplicates()
    slots = pairs.groupby("item").cumcount().to_numpy()
    # The (items, slots) matrix is padded with one more value, which has no limit.
    values = np.full((len(table), slots.max(initial=0) + 1), len(limits))
    values[pairs["item"], slots] = pairs["value"]
    return Caps(
        torch.tensor(values, device=catalogue.device),
        torch.tensor([*limits, _NO_LIMIT], device=catalogue.device),
    )
