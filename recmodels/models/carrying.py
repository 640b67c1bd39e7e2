"""Warm starts for an arbitrary network: copying an earlier model's state into a new one, matched by id.

The new data may have other users and items, in another order. Only the network's constructor is known, so
the tensors' meaning is found by building it for other sizes and seeing which dimensions change.
"""

import logging
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from recmodels.data.histories import HistoryBuffer
from recmodels.data.indexed import UNKNOWN, Sizes
from recmodels.errors import require
from recmodels.models.base import Model
from recmodels.models.earlier import Earlier
from recmodels.settings import Settings

log = logging.getLogger(__name__)


def carry_state(earlier: Earlier, model: Model) -> bool:
    """Copy the earlier model's state into `model`, and return whether that was possible.

    Along a dimension that indexes users or items, rows are matched by id, and new ids keep their initial
    values. Other tensors are copied whole. If some tensor cannot be matched, `model` is left unchanged.
    """
    _require_same_architecture(earlier.model, model)
    # For each user and item of the new data, these give its index in the earlier model, or `UNKNOWN`.
    old_indices_by_side = {"users": earlier.users, "items": earlier.items}
    # A dimension indexes the items if it grows with them. Its size cannot tell 64 items from a width of 64.
    sizes = model.sizes
    shapes_with_one_more = {
        "users": _state_shapes(model, model.settings, replace(sizes, users=sizes.users + 1)),
        "items": _state_shapes(model, model.settings, replace(sizes, items=sizes.items + 1)),
    }
    old_state = earlier.model.state_dict()
    carried = {}
    for name, new in model.state_dict().items():
        module_path, _, _ = name.rpartition(".")
        module = model.get_submodule(module_path)
        if isinstance(module, HistoryBuffer):  # it stores users' interactions, which come from the new data
            continue
        old = old_state.get(name)
        padding_index = getattr(module, "padding_idx", None)
        for side, old_indices in old_indices_by_side.items():
            larger_shape = shapes_with_one_more[side].get(name, new.shape)
            n_old = getattr(earlier.model.sizes, side)
            for dim, size in enumerate(new.shape):
                if old is not None and larger_shape[dim] != size:
                    old = _reindexed(old, new, dim, old_indices, n_old, padding_index)
        if old is None or old.shape != new.shape:
            log.warning("%s cannot be matched by user or item, so this fit starts afresh.", name)
            return False
        carried[name] = old
    model.load_state_dict(carried, strict=False)
    return True


def _state_shapes(model: Model, settings: Settings, sizes: Sizes) -> dict[str, torch.Size]:
    """Return the shape of each tensor in an untrained model of the same class."""
    return {name: tensor.shape for name, tensor in model.blank(settings, sizes).state_dict().items()}


def _reindexed(
    old: Tensor, new: Tensor, dim: int, old_indices: Tensor, n_old: int, padding_index: int | None
) -> Tensor | None:
    """Return a copy of `new` with the rows along `dim` that `old` has for the same ids.

    `old_indices` gives each id's index among the `n_old` earlier ones, or `UNKNOWN`. The result is None
    unless `dim` has exactly one row for each id, apart from a padding row that comes first or last.
    """
    n_ids = len(old_indices)
    if new.shape[dim] == n_ids + 1 and padding_index in (0, n_ids):
        # The padding row is matched like one more id.
        if padding_index == 0:
            shifted = (old_indices + 1).where(old_indices != UNKNOWN, UNKNOWN)
            old_indices = pad(shifted, (1, 0), value=0)
        else:
            old_indices = pad(old_indices, (0, 1), value=n_old)
        n_old += 1
    old = old.movedim(dim, 0)
    new = new.movedim(dim, 0)
    if len(new) != len(old_indices) or old.shape != (n_old, *new.shape[1:]):
        return None
    return Earlier.carry(old_indices, old, new.clone()).movedim(0, dim)


def _require_same_architecture(old: Model, new: Model) -> None:
    """Raise a `UserError` if a setting differs between the models in a way that resizes a tensor.

    The message calls `old` "init", after the setting with which the user names the model to start from.
    """
    shapes = {name: tensor.shape for name, tensor in new.state_dict().items()}
    for name, old_value in old.settings:
        new_value = getattr(new.settings, name)
        if old_value == new_value:
            continue
        with_old_value = new.settings.model_copy(update={name: old_value})
        require(
            _state_shapes(new, with_old_value, new.sizes) == shapes,
            f"init has {name}={old_value}, so a fit that starts from it cannot have {name}={new_value}.",
        )
