"""What a trained model is told when rows, users or items are added to it, and the tools to take them in."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from torch import Tensor

from recmodels.data.histories import Histories
from recmodels.data.indexed import Rows, Sizes
from recmodels.ops.sparse import SparseRows

if TYPE_CHECKING:
    from recmodels.models.base import Model

Grown = TypeVar("Grown", bound="Model")


@dataclass(frozen=True)
class Change:
    """Earlier users and items keep their indices. Values are as in `Model.score_histories`."""

    sizes: Sizes
    histories: Histories  # of all users, with the new rows
    rows: Rows  # the new ones, one per pair
    first_place: int  # in `histories`, of the new rows
    user_counts: Tensor  # of the earlier rows; 0 for one that had none
    item_counts: Tensor
    user_attributes: SparseRows | None = None  # of all users, if those with no row are to be placed by them
    item_attributes: SparseRows | None = None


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
