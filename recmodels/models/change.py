"""What an update tells a trained model about new rows, users and items, and how it grows to hold them.

An update adds data without a full refit. An event is one interaction. A row is a user-item pair in the
training data, with its repeated events merged into one value.
"""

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

ModelT = TypeVar("ModelT", bound="Model")

# These three were chosen empirically. They trade the cost of an update against how stale a model gets.
# An item is learned again whenever its number of rows passes a power of this.
_ITEM_GROWTH = 1.2
# What depends on all the rows is learned again whenever their number passes a power of this.
_TOTAL_GROWTH = 1.003
# An item with fewer rows than this passes a power of 2 too easily for that to be a substantial change.
_MIN_DOUBLED_ROWS = 32


@dataclass(frozen=True)
class Change:
    """What a model's method `updated` gets. Earlier users and items keep their indices, and new ones follow.

    The values are standardized ratings or, for a model of implicit feedback, counts, with NaN if unknown.

    Attributes:
        sizes: The size of the data, such as the numbers of users and items, after the update.
        histories: The sparse (n_users, n_items) matrix with an entry for each pair, including the new ones.
        earlier: (n_users, n_items), the same without the new rows.
        rows: One row for each user-item pair whose value is new or has changed, with that value.
        users: The indices of the users who have a new event of any kind, such as a view or a purchase.
        user_counts: (n_users,), each user's number of rows before the update. It is 0 for a new user.
            If the model also learns from kinds of event that it does not predict, this counts all events.
        item_counts: (n_items,), the same for each item.
        user_attributes: (n_users, n_features), if users with no rows are to get vectors from attributes.
        item_attributes: (n_items, n_features), the same for items.
        content: All items' text, attributes and supplied embeddings if any are new, and otherwise empty.
    """

    sizes: Sizes
    histories: Histories
    earlier: Histories
    rows: Rows
    users: Tensor
    user_counts: Tensor
    item_counts: Tensor
    user_attributes: SparseRows | None = None
    item_attributes: SparseRows | None = None
    content: Content = field(default_factory=Content)

    def grown_items(self, growth: float = _ITEM_GROWTH) -> Tensor:
        """Return the items whose number of rows has passed a power of `growth`. A first row always does.

        If an item is learned again at those points, the result always rests on most of the item's rows.
        """
        before = torch.bincount(self.earlier.columns, minlength=self.sizes.items)
        after = torch.bincount(self.histories.columns, minlength=self.sizes.items)
        return _passes_a_power(before, after, growth).nonzero()[:, 0]

    def is_substantial(self) -> bool:
        """Say whether the parts of a model that depend on all the rows should be learned again.

        They should if the number of rows has grown enough, if an item has its first row, or if an item has
        many rows and their number has passed a power of 2.
        """
        doubled = self.grown_items(growth=2)
        counts = torch.bincount(self.histories.columns, minlength=self.sizes.items)[doubled]
        is_new = self.item_counts[doubled] == 0
        has_grown_item = (is_new | (counts >= _MIN_DOUBLED_ROWS)).any()
        n_before = torch.tensor(self.earlier.n_entries)
        n_after = torch.tensor(self.histories.n_entries)
        return bool(_passes_a_power(n_before, n_after, _TOTAL_GROWTH) or has_grown_item)


def _passes_a_power(before: Tensor, after: Tensor, base: float) -> Tensor:
    def exponent(counts: Tensor) -> Tensor:
        return (counts.double().log() / math.log(base)).floor()

    return exponent(after) > exponent(before)


def grown(model: ModelT, sizes: Sizes) -> ModelT:
    """Return a copy of the model for these larger `sizes`. New users' and items' parameters are 0."""
    state = model.state_dict()
    device = next(iter(state.values())).device
    larger = model.blank(model.settings, sizes).to(device)  # an untrained model of the same class
    for name, blank in larger.state_dict().items():
        old = state[name]
        # A dimension whose size is decided in training is smaller in the blank model than in the old one.
        shape = [max(pair) for pair in zip(old.shape, blank.shape, strict=False)]
        padded = old.new_zeros(shape)
        padded[tuple(slice(size) for size in old.shape)] = old
        if name.endswith("offsets"):  # a CSR matrix's new rows are empty, so they start where it ends
            padded[len(old) :] = old[-1]
        state[name] = padded
    larger.load_state_dict(state)
    return larger.eval()
