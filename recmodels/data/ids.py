"""The vocabulary that maps the user or item ids of the input data to indices, and back."""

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
INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")  # Such text survives a round trip through an int64.
# This turns no-break spaces into plain ones, and deletes byte-order marks.
_INVISIBLE_CHARACTERS = str.maketrans("\xa0\u2007\u202f", "   ", "\ufeff")


def clean_id(value: Any) -> str:
    """Return an id as trimmed NFC text with plain spaces. `7`, `7.0` and `"7"` are one id; `"07"` is not."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        value = int(value)
    text = str(value).translate(_INVISIBLE_CHARACTERS).strip()
    return unicodedata.normalize("NFC", text)


class Ids:
    """A list of distinct ids that have been through `clean_id`. An index is a position in `strings`."""

    def __init__(self, strings: Iterable[str]) -> None:
        if not isinstance(strings, pd.Index):
            strings = list(strings)
        self.strings = pd.Index(strings, dtype=object)
        # This is the vocabulary that these ids were selected from, with their indices in it. Between two
        # vocabularies of the same origin, `find` need not compare any text.
        self._origin: tuple[Ids, Tensor] | None = None

    def __len__(self) -> int:
        return len(self.strings)

    def __getitem__(self, indices: Tensor) -> Ids:
        """Return a new vocabulary of the ids at the (n,) distinct `indices`."""
        indices = indices.cpu()
        chosen = Ids(self.strings[indices.numpy()])
        origin, origin_indices = self._origin_and_indices()
        chosen._origin = origin, origin_indices[indices]
        return chosen

    def _origin_and_indices(self) -> tuple[Ids, Tensor]:
        if self._origin is None:
            return self, torch.arange(len(self))
        return self._origin

    @cached_property
    def are_integers(self) -> bool:
        """Whether every id would read back the same from an int64."""
        return bool(len(self)) and all(map(INTEGER.fullmatch, self.strings.tolist()))

    @cached_property
    def _typed_ids(self) -> np.ndarray:
        texts = self.strings.to_numpy()
        return texts.astype(np.int64) if self.are_integers else texts

    @cached_property
    def _index_by_text(self) -> dict[str, int]:
        return dict(zip(self.strings.tolist(), range(len(self)), strict=True))

    def ranks(self) -> Tensor:
        """Return each id's rank when they are sorted by length and then as text, which orders numbers too."""
        keys = [(len(text), text) for text in self.strings.tolist()]
        order = sorted(range(len(self)), key=keys.__getitem__)
        return torch.tensor(order, dtype=torch.int64).argsort()

    def digests(self, salt: bytes) -> Tensor:
        """Return an int64 hash of each id. Saved models hold these, so the function must never change."""
        hashes = (hashlib.blake2b(text.encode(), digest_size=8, salt=salt).digest() for text in self.strings)
        return torch.from_numpy(np.frombuffer(b"".join(hashes), "<i8").astype(np.int64))

    def take(self, indices: Tensor | np.ndarray) -> np.ndarray:
        """Convert indices to ids.

        Args:
            indices: Indices into this vocabulary, in any shape.

        Returns:
            The ids, in the same shape. They are int64 if every id is a plain integer, and otherwise text.

        Example:
            >>> Ids(["7", "12"]).take(torch.tensor([1, 0])).tolist()
            [12, 7]
        """
        if isinstance(indices, Tensor):
            indices = indices.cpu().numpy()
        return self._typed_ids[indices]

    def find(self, values: Ids | Iterable[Any]) -> Tensor:
        """Convert ids to indices.

        Args:
            values: n ids of any type, or another vocabulary.

        Returns:
            (n,) int64 indices. An id that this vocabulary lacks gets `UNKNOWN`, which is -1.

        Example:
            >>> Ids(["7", "12"]).find([12, "7", "07"]).tolist()
            [1, 0, -1]
        """
        if not isinstance(values, Ids):
            codes, texts = cleaned(values)
            indices = np.array([self._index_by_text.get(text, UNKNOWN) for text in texts], dtype=np.int64)
            return torch.from_numpy(indices[codes])
        origin, own_indices = self._origin_and_indices()
        other_origin, other_indices = values._origin_and_indices()
        if origin is not other_origin:
            return torch.from_numpy(self.strings.get_indexer(values.strings).astype(np.int64))
        from_origin = torch.full((len(origin),), UNKNOWN)
        from_origin.index_copy_(0, own_indices, torch.arange(len(own_indices)))
        return from_origin[other_indices]


def cleaned(values: Iterable[Any]) -> tuple[np.ndarray, list[str]]:
    """Return `codes` and `texts` such that `texts[codes[n]]` is the `clean_id` of the nth value.

    In a pandas Series, each distinct value is cleaned only once.
    """
    if isinstance(values, pd.Series):
        codes, distinct = pd.factorize(values, use_na_sentinel=False)
        return codes, list(map(clean_id, distinct.tolist()))
    texts = list(map(clean_id, values))
    return np.arange(len(texts)), texts
