"""Whom lists are for."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from recmodels.data.histories import Histories
from recmodels.ops.host_copies import host_copy, sliced, upload


@dataclass(frozen=True)
class Query:
    """A row for each list: a user or a stranger, and any history to score them from."""

    users: Tensor  # (n,) int64, with `UNKNOWN` for a stranger
    is_known: Tensor  # (n,) bool: whether there is anything to go by. The others get the newcomers' list
    histories: Histories | None = None  # without them, users are scored as they were trained

    def __len__(self) -> int:
        return self.users.shape[0]

    def __getitem__(self, rows: slice | Tensor) -> Query:
        if isinstance(rows, slice) and rows == slice(0, len(self)):
            return self
        histories = None if self.histories is None else self.histories[rows]
        if isinstance(rows, slice):
            return Query(sliced(self.users, rows), sliced(self.is_known, rows), histories)
        return Query(self.users[rows], self.is_known[rows], histories)

    @cached_property
    def n_known(self) -> int:
        return int(host_copy(self.is_known).sum())

    def known_rows(self) -> Tensor:
        """The indices of the rows that are known. Like `known_users`, it does not wait for a GPU."""
        return upload(host_copy(self.is_known).nonzero()[:, 0], self.users.device)

    def known_users(self) -> Tensor:
        return upload(host_copy(self.users)[host_copy(self.is_known)], self.users.device)
