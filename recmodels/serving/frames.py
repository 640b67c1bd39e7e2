"""From tensors of indices to DataFrames of the user's own ids."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import torch

from recmodels.data.catalogue import Catalogue
from recmodels.data.ids import INTEGER, Ids, cleaned
from recmodels.models.base import Table

_SOURCES = pd.Series(["fallback", "model", "attributes"]).array


def table_frame(table: Table, catalogue: Catalogue) -> pd.DataFrame:
    """Turn index columns into ids, and spread each matrix over numbered columns."""
    columns: dict[str, Any] = {}
    for name, values in table.items():
        ids, values = vocabulary_of(name, catalogue), values.detach()
        if ids is not None:
            columns[name] = ids.take(values)
        elif values.ndim == 1:
            columns[name] = values.cpu().numpy()
        else:
            columns |= {f"{name}{place}": column for place, column in enumerate(values.cpu().numpy().T)}
    return pd.DataFrame(columns)


def vocabulary_of(column: str, catalogue: Catalogue) -> Ids | None:
    if column.endswith("_feature"):
        return Ids(catalogue.features[column.removesuffix("_feature")])
    return {"user": catalogue.users, "item": catalogue.items}.get(column.rpartition("_")[2])


def echoed(values: Iterable[Any], like: Ids) -> np.ndarray:
    """Ids that the caller gave, cleaned: integers where they and the vocabulary `like` all are, else text."""
    codes, texts = cleaned(values)
    are_integers = like.are_integers and all(map(INTEGER.fullmatch, texts))
    return np.array(texts, dtype=object).astype(np.int64 if are_integers else object)[codes]


def sources(modelled: torch.Tensor, is_new: torch.Tensor | bool = False) -> Any:
    """What a score rests on. One who `is_new` has no row, and is modelled by attributes if at all."""
    return _SOURCES.take((modelled.long() + (modelled & is_new)).cpu().numpy())
