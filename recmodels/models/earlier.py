"""Describes the trained model that a warm start begins from, and how it relates to the new data.

A cold start, here, is training from scratch. A row of the data is one (user, item) pair.
"""

import copy
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from recmodels.data.indexed import UNKNOWN

# These three were chosen empirically. They trade the time of a warm start against its accuracy.
_MIN_SEEN_FRACTION = 0.7  # A model that has seen less of the new data is outdated.
# A warm start takes this fraction of a cold start's epochs, plus this multiple of the fraction of new rows.
_MIN_EPOCH_FRACTION = 0.08
_EPOCHS_PER_NEW_FRACTION = 3.4


@dataclass(frozen=True)
class Earlier:
    """An earlier model to continue from. A new model gets it in `warm_stages`, which plans its training.

    Attributes:
        model: A trained model of the same class and architecture, on the new data's device. It must not be
            changed.
        users: (n_users,), that model's index of each user in the new data, or `UNKNOWN`.
        items: (n_items,), the same for the items.
        measured_fractions: The (n_users,) and the (n_items,) fractions of each user's and each item's rows
            that the model was trained on, if they are known.
        seen_fraction: The fraction of all rows that the model was trained on. The default is a guess, for
            callers that have not measured it.
        is_new: (n_rows,), a mask of the new data's rows that the model has not seen, if that is known.
    """

    model: Any
    users: Tensor
    items: Tensor
    measured_fractions: tuple[Tensor, Tensor] | None = None
    seen_fraction: float = 0.95
    is_new: Tensor | None = None

    @property
    def seen_fractions(self) -> tuple[Tensor, Tensor]:
        """The `measured_fractions` or, without those, the `seen_fraction` for each known user and item."""
        if self.measured_fractions:
            return self.measured_fractions
        return self.seen_fraction * (self.users != UNKNOWN), self.seen_fraction * (self.items != UNKNOWN)

    @property
    def is_outdated(self) -> bool:
        """Whether so much of the data is new that training must start afresh.

        The new model may still rotate or reorder its factors afterwards, to line up with the earlier ones.
        """
        return self.seen_fraction < _MIN_SEEN_FRACTION

    def to(self, device: torch.device) -> "Earlier":
        """Return a copy on `device`. If the model must move, it is copied, so that the original stays."""
        model = self.model
        first_tensor = next(iter(model.state_dict().values()))
        if first_tensor.device != device:
            model = copy.deepcopy(model).to(device)
        fractions = self.measured_fractions
        if fractions is not None:
            fractions = fractions[0].to(device), fractions[1].to(device)
        is_new = None if self.is_new is None else self.is_new.to(device)
        return Earlier(
            model, self.users.to(device), self.items.to(device), fractions, self.seen_fraction, is_new
        )

    def shortened(self, epochs: int) -> int:
        """Work out how many epochs the warm start needs. The more rows are new, the more it does.

        Args:
            epochs: The epochs of a cold start.

        Returns:
            A number from 1 to `epochs`.

        Example:
            >>> Earlier(None, torch.arange(3), torch.arange(4), seen_fraction=0.95).shortened(10)
            3
        """
        fraction = _MIN_EPOCH_FRACTION + _EPOCHS_PER_NEW_FRACTION * (1 - self.seen_fraction)
        return math.ceil(epochs * min(1.0, fraction))

    @staticmethod
    def carry(old_indices: Tensor, old: Tensor, new: Tensor) -> Tensor:
        """Copy the rows of known users or items from an earlier table into a new one, in place.

        Args:
            old_indices: (n,), the index in `old` of each row of `new`. It is `users` or `items`.
            old: (n_earlier, ...), the earlier model's table.
            new: (n, ...), the new table. Rows whose index is `UNKNOWN` keep their values.

        Returns:
            `new`.

        Example:
            >>> Earlier.carry(torch.tensor([1, UNKNOWN, 0]), torch.tensor([5.0, 7.0]), torch.zeros(3))
            tensor([7., 0., 5.])
        """
        trailing_ones = [1] * (new.ndim - 1)
        is_known = (old_indices != UNKNOWN).view(-1, *trailing_ones)
        return new.copy_(torch.where(is_known, old[old_indices], new))
