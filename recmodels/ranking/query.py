"""Whom lists are for."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from recmodels.data.histories import Histories


@dataclass(frozen=True)
class Query:
    """A row for each list: a user or a stranger, and any history to score them from."""

    users: Tensor  # (n,) int64, with `UNKNOWN` for a stranger
    is_known: Tensor  # (n,) bool: whether there is anything to go by. The others get the newcomers' list
    histories: Histories | None = None  # without them, users are scored as they were trained

    def __len__(self) -> int:
        return len(self.users)

    def __getitem__(self, rows: slice | Tensor) -> Query:
        histories = None if self.histories is None else self.histories[rows]
        return Query(self.users[rows], self.is_known[rows], histories)
