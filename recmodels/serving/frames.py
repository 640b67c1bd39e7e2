"""From tensors of indices to DataFrames of the user's own ids."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import torch

from recmodels.data.catalogue import Catalogue
from recmodels.data.ids import Ids, clean_id
from recmodels.models.base import Table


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
    column = values if isinstance(values, pd.Series) else pd.Index(list(values), dtype=object)
    codes, distinct = pd.factorize(column, use_na_sentinel=False)
    given = Ids(map(clean_id, distinct))
    return given.take(torch.from_numpy(codes)) if like.are_integers else given.texts.to_numpy()[codes]


def sources(modelled: torch.Tensor, is_new: torch.Tensor | bool = False) -> np.ndarray:
    """What a score rests on. One who `is_new` has no row, and is modelled by attributes if at all."""
    return np.array(["fallback", "model", "attributes"], dtype=object)[
        (modelled.long() + (modelled & is_new)).cpu().numpy()
    ]
