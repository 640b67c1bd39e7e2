"""What a warm start is told of the model that it starts from."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from recmodels.data.indexed import UNKNOWN

_LEAST_SEEN_FRACTION = 0.7
# A warm fit takes this fraction of a cold one's epochs, and so much more for each unit of new rows.
_LEAST_EPOCH_FRACTION = 0.08
_EPOCHS_PER_NEW_FRACTION = 3.4


@dataclass(frozen=True)
class Earlier:
    """A trained model to start from, and how its users and items match those of the new data."""

    model: Any  # of the same family and architecture settings, on the data's device; it must not be changed
    users: Tensor  # (n_users,): the model's index of each user of the new data, or `UNKNOWN`
    items: Tensor  # (n_items,), likewise
    # The fraction of each user's rows, and of each item's, that the model was trained on.
    measured_fractions: tuple[Tensor, Tensor] | None = None
    seen_fraction: float = 0.95  # the same, of all rows
    is_new: Tensor | None = None  # of each of the data's `rows`

    @property
    def seen_fractions(self) -> tuple[Tensor, Tensor]:
        """`measured_fractions`; without those, `seen_fraction` for each user and item that is known."""
        if self.measured_fractions:
            return self.measured_fractions
        return self.seen_fraction * (self.users != UNKNOWN), self.seen_fraction * (self.items != UNKNOWN)

    def to(self, device: torch.device) -> "Earlier":
        is_there = next(iter(self.model.state_dict().values())).device == device
        fractions = self.measured_fractions
        return Earlier(
            self.model if is_there else copy.deepcopy(self.model).to(device),
            self.users.to(device),
            self.items.to(device),
            fractions and (fractions[0].to(device), fractions[1].to(device)),
            self.seen_fraction,
            None if self.is_new is None else self.is_new.to(device),
        )

    def shortened(self, epochs: int) -> int:
        """The more rows are new, the more of a cold fit's `epochs` are needed."""
        fraction = _LEAST_EPOCH_FRACTION + _EPOCHS_PER_NEW_FRACTION * (1 - self.seen_fraction)
        return math.ceil(epochs * min(1.0, fraction))

    @property
    def is_outdated(self) -> bool:
        """Whether so much has changed that only a whole fit will do. It then keeps just the coordinates."""
        return self.seen_fraction < _LEAST_SEEN_FRACTION

    @staticmethod
    def carry(rows: Tensor, old: Tensor, new: Tensor) -> Tensor:
        """Copy into `new`, in place, each row that `old` has. `rows` is `users` or `items`."""
        known = (rows != UNKNOWN).view(-1, *[1] * (new.ndim - 1))
        return new.copy_(torch.where(known, old[rows], new))
