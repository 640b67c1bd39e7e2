"""A query is the batch of users for whom lists of recommendations are to be made."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from recmodels.data.histories import Histories
from recmodels.ops.host_copies import host_copy, slice_with_host_copy, upload


@dataclass(frozen=True)
class Query:
    """A batch with one row for each list. A row is a user or a stranger, with any history to score."""

    users: Tensor  # (n,) int64 user indices, with -1 for a stranger, whom the model has no index for
    # (n,) bool: whether the row has any interactions to go by. The other rows get one unpersonalized list.
    is_known: Tensor
    histories: Histories | None = None  # without them, users are scored from what the model has stored

    def __len__(self) -> int:
        return self.users.shape[0]

    def __getitem__(self, rows: slice | Tensor) -> Query:
        if isinstance(rows, slice) and rows == slice(0, len(self)):
            return self
        histories = None if self.histories is None else self.histories[rows]
        if isinstance(rows, slice):
            return Query(
                slice_with_host_copy(self.users, rows), slice_with_host_copy(self.is_known, rows), histories
            )
        return Query(self.users[rows], self.is_known[rows], histories)

    @cached_property
    def n_known(self) -> int:
        return int(host_copy(self.is_known).sum())

    def known_rows(self) -> Tensor:
        """Return the indices of the known rows, without waiting for a GPU."""
        return upload(host_copy(self.is_known).nonzero()[:, 0], self.users.device)

    def known_users(self) -> Tensor:
        """Return the users of the known rows, without waiting for a GPU."""
        return upload(host_copy(self.users)[host_copy(self.is_known)], self.users.device)
