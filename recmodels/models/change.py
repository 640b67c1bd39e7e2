"""What a trained model is told when rows, users or items are added to it, and the tools to take them in."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor

from recmodels.data.histories import Histories
from recmodels.data.indexed import Content, Rows, Sizes
from recmodels.ops.sparse import SparseRows

if TYPE_CHECKING:
    from recmodels.models.base import Model

Grown = TypeVar("Grown", bound="Model")
_GROWTH = 1.2  # of an item's count of rows, between the points at which it is learned again
_TOTAL_GROWTH = 1.003  # likewise, of the count of all rows
_FEW_ROWS = 32  # an item with fewer doubles too easily for that to count


@dataclass(frozen=True)
class Change:
    """Earlier users and items keep their indices. Values are as in `Model.score_histories`."""

    sizes: Sizes
    histories: Histories  # of all users, with the new rows
    earlier: Histories  # the same, without them
    rows: Rows  # one for each pair whose value is new, with that value
    users: Tensor  # who has a new event of any kind
    user_counts: Tensor  # of the earlier rows; 0 for one that had none
    item_counts: Tensor
    user_attributes: SparseRows | None = None  # of all users, if those with no row are to be placed by them
    item_attributes: SparseRows | None = None
    content: Content = field(default_factory=Content)  # of all items, if any of it is new

    def grown_items(self, growth: float = _GROWTH) -> Tensor:
        """The items whose count of rows has passed a power of `growth`, as it does with the first row.

        Whatever is learned again at those points always rests on most of an item's rows.
        """
        before, after = (
            torch.bincount(own.columns, minlength=self.sizes.items) for own in (self.earlier, self.histories)
        )
        return _passes_a_power(before, after, growth).nonzero()[:, 0]

    def is_substantial(self) -> bool:
        """Whether to learn again what rests on all the rows.

        That is when their count has grown enough, or an item has its first row, or its rows have doubled.
        """
        doubled = self.grown_items(growth=2)
        counts = torch.bincount(self.histories.columns, minlength=self.sizes.items)[doubled]
        has_grown_item = ((self.item_counts[doubled] == 0) | (counts >= _FEW_ROWS)).any()
        before, after = torch.tensor([self.earlier.n_entries, self.histories.n_entries])
        return bool(_passes_a_power(before, after, _TOTAL_GROWTH) or has_grown_item)


def _passes_a_power(before: Tensor, after: Tensor, base: float) -> Tensor:
    return (after.double().log() / math.log(base)).floor() > (before.double().log() / math.log(base)).floor()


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
