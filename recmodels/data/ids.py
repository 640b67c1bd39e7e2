"""The vocabulary that maps the user's ids to indices and back."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from recmodels.data.indexed import UNKNOWN

__all__ = ["UNKNOWN", "Ids", "clean_id"]
_LOOKALIKES = str.maketrans("\xa0\u2007\u202f", "   ", "\ufeff")  # no-break spaces; a byte-order mark goes


def clean_id(value: Any) -> str:
    """Ids are trimmed NFC text with plain spaces. `7`, `7.0` and `"7"` are one id; `"07"` is another."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        value = int(value)
    return unicodedata.normalize("NFC", str(value).translate(_LOOKALIKES).strip())


class Ids:
    """Distinct clean ids, each standing for its position."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.texts = pd.Index(list(texts), dtype=object)

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, indices: Tensor) -> Ids:
        return Ids(self.texts[indices.cpu().numpy()])

    @cached_property
    def are_integers(self) -> bool:
        """Whether every id reads back the same from an int64."""
        return bool(len(self) and self.texts.str.fullmatch(r"0|-?[1-9][0-9]{0,17}").all())

    @cached_property
    def _as_given(self) -> pd.Index:
        return self.texts.astype(np.int64) if self.are_integers else self.texts

    def take(self, indices: Tensor) -> np.ndarray:
        """The ids at `indices`: integers if every id is a plain integer, else text."""
        return self._as_given.to_numpy()[indices.cpu().numpy()]

    def find(self, values: Iterable[Any]) -> Tensor:
        """The index of each value, or `UNKNOWN`."""
        column = values if isinstance(values, pd.Series | pd.Index) else pd.Index(list(values), dtype=object)
        codes, distinct = pd.factorize(column, use_na_sentinel=False)
        found = self.texts.get_indexer(pd.Index([clean_id(value) for value in distinct], dtype=object))
        return torch.from_numpy(found[codes].astype(np.int64))
