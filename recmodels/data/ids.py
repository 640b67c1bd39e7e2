"""The vocabulary that maps the user's ids to indices and back."""

from __future__ import annotations

import hashlib
import re
import unicodedata
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from recmodels.data.indexed import UNKNOWN

__all__ = ["INTEGER", "UNKNOWN", "Ids", "clean_id", "cleaned"]
INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_LOOKALIKES = str.maketrans("\xa0\u2007\u202f", "   ", "\ufeff")  # no-break spaces; a byte-order mark goes


def clean_id(value: Any) -> str:
    """Ids are trimmed NFC text with plain spaces. `7`, `7.0` and `"7"` are one id; `"07"` is another."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        value = int(value)
    return unicodedata.normalize("NFC", str(value).translate(_LOOKALIKES).strip())


class Ids:
    """Distinct clean ids, each standing for its position."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.texts = pd.Index(texts if isinstance(texts, pd.Index) else list(texts), dtype=object)
        # The vocabulary that these ids were taken from, with their indices in it. Between two vocabularies of
        # one origin, `find` needs no text.
        self._origin: tuple[Ids, Tensor] | None = None

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, indices: Tensor) -> Ids:
        indices = indices.cpu()
        chosen = Ids(self.texts[indices.numpy()])
        origin, in_origin = self._in_origin()
        chosen._origin = origin, in_origin[indices]
        return chosen

    def _in_origin(self) -> tuple[Ids, Tensor]:
        return self._origin or (self, torch.arange(len(self)))

    @cached_property
    def are_integers(self) -> bool:
        """Whether every id reads back the same from an int64."""
        return bool(len(self)) and all(map(INTEGER.fullmatch, self.texts.tolist()))

    @cached_property
    def _as_given(self) -> np.ndarray:
        return self.texts.to_numpy().astype(np.int64) if self.are_integers else self.texts.to_numpy()

    @cached_property
    def _places(self) -> dict[str, int]:
        return dict(zip(self.texts.tolist(), range(len(self)), strict=True))

    def ranks(self) -> Tensor:
        """Each id's place when they are sorted by length and then as text, which puts numbers in order."""
        order = sorted(range(len(self)), key=[(len(text), text) for text in self.texts.tolist()].__getitem__)
        return torch.tensor(order, dtype=torch.int64).argsort()

    def digests(self, salt: bytes) -> Tensor:
        """An int64 hash of each id. Saved models hold these, so the function must never change."""
        hashes = (hashlib.blake2b(text.encode(), digest_size=8, salt=salt).digest() for text in self.texts)
        return torch.from_numpy(np.frombuffer(b"".join(hashes), "<i8").astype(np.int64))

    def take(self, indices: Tensor | np.ndarray) -> np.ndarray:
        """The ids at `indices`: integers if every id is a plain integer, else text."""
        return self._as_given[indices.cpu().numpy() if isinstance(indices, Tensor) else indices]

    def find(self, values: Ids | Iterable[Any]) -> Tensor:
        """The index of each value, or `UNKNOWN`."""
        if isinstance(values, Ids):  # which are clean already
            origin, own = self._in_origin()
            other_origin, wanted = values._in_origin()
            if origin is other_origin:
                return torch.full((len(origin),), UNKNOWN).index_copy_(0, own, torch.arange(len(own)))[wanted]
            return torch.from_numpy(self.texts.get_indexer(values.texts).astype(np.int64))
        codes, texts = cleaned(values)
        return torch.from_numpy(
            np.array([self._places.get(text, UNKNOWN) for text in texts], dtype=np.int64)[codes]
        )


def cleaned(values: Iterable[Any]) -> tuple[np.ndarray, list[str]]:
    """Each value's place among some clean ids. In a column, each distinct value is cleaned once."""
    if isinstance(values, pd.Series):
        codes, distinct = pd.factorize(values, use_na_sentinel=False)
        return codes, [*map(clean_id, distinct.tolist())]
    texts = [*map(clean_id, values)]
    return np.arange(len(texts)), texts
