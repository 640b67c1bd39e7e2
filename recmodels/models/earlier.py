"""What a warm start is told of the model that it starts from."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from recmodels.data.indexed import UNKNOWN

_LEAST_SHARE = 0.7


@dataclass(frozen=True)
class Earlier:
    """A trained model to start from, and its row for each user and item of the new data, or `UNKNOWN`."""

    model: Any  # of the same family and architecture settings, on the data's device; it must not be changed
    users: Tensor
    items: Tensor
    # The share of each user's and each item's rows, and of all rows, that the model has learned from.
    shares: tuple[Tensor, Tensor] | None = None
    share: float = 0.95
    is_new: Tensor | None = None  # of each of the data's `rows`

    @property
    def familiarity(self) -> tuple[Tensor, Tensor]:
        return self.shares or (self.share * (self.users != UNKNOWN), self.share * (self.items != UNKNOWN))

    def to(self, device: torch.device) -> "Earlier":
        is_there = next(iter(self.model.state_dict().values())).device == device
        return Earlier(
            self.model if is_there else copy.deepcopy(self.model).to(device),
            self.users.to(device),
            self.items.to(device),
            self.shares and (self.shares[0].to(device), self.shares[1].to(device)),
            self.share,
            None if self.is_new is None else self.is_new.to(device),
        )

    def shortened(self, epochs: int) -> int:
        """The more rows are new, the more of a cold fit's `epochs` are needed."""
        return math.ceil(epochs * min(1.0, 0.08 + 3.4 * (1 - self.share)))

    @property
    def is_outdated(self) -> bool:
        """Whether so much has changed that only a whole fit will do. It then keeps just the coordinates."""
        return self.share < _LEAST_SHARE

    @staticmethod
    def carry(rows: Tensor, old: Tensor, new: Tensor) -> Tensor:
        """Copy into `new`, in place, each row that `old` has. `rows` is `users` or `items`."""
        known = (rows != UNKNOWN).view(-1, *[1] * (new.ndim - 1))
        return new.copy_(torch.where(known, old[rows], new))
