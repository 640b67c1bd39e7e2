"""What a trained model is told when rows, users or items are added to it, and the tools to take them in."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor

from recmodels.data.histories import Histories
from recmodels.data.indexed import Rows, Sizes
from recmodels.ops.sparse import SparseRows

if TYPE_CHECKING:
    from recmodels.models.base import Model

Grown = TypeVar("Grown", bound="Model")
_GROWTH = 1.2


@dataclass(frozen=True)
class Change:
    """Earlier users and items keep their indices. Values are as in `Model.score_histories`."""

    sizes: Sizes
    histories: Histories  # of all users, with the new rows
    earlier: Histories  # the same, without them
    rows: Rows  # one for each pair whose value is new, with that value
    user_counts: Tensor  # of the earlier rows; 0 for one that had none
    item_counts: Tensor
    user_attributes: SparseRows | None = None  # of all users, if those with no row are to be placed by them
    item_attributes: SparseRows | None = None

    def grown_items(self) -> Tensor:
        """The items whose count of rows has passed a power of `_GROWTH`, as it does with the first row.

        Whatever is learned again at those points always rests on most of an item's rows.
        """

        def powers(histories: Histories) -> Tensor:
            counts = torch.bincount(histories.columns, minlength=self.sizes.items)
            return (counts.double().log() / math.log(_GROWTH)).floor()

        return (powers(self.histories) > powers(self.earlier)).nonzero()[:, 0]


def grown(model: Grown, sizes: Sizes) -> Grown:
    """A copy of a model for more users and items, whose rows are 0."""
    state = model.state_dict()
    device = next(iter(state.values())).device
    larger = model.blank(model.settings, sizes).to(device)
    for name, blank in larger.state_dict().items():
        old = state[name]
        state[name] = old.new_zeros([*map(max, old.shape, blank.shape)])
        state[name][tuple(map(slice, old.shape))] = old
        if name.endswith("offsets"):
            state[name][len(old) :] = old[-1]
    larger.load_state_dict(state)
    return larger.eval()
