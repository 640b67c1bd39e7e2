"""The warm start of a network of which nothing is known but its constructor."""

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
    """Fill `model` from the earlier one: by id along each dimension that counts users or items, else whole.

    Returns False, and changes nothing, if some tensor cannot be matched.
    """
    _require_same_architecture(earlier.model, model)
    sides = {"users": earlier.users, "items": earlier.items}
    # What grows with a side counts it. A size alone would not tell 64 items from a width of 64.
    sizes = model.sizes
    larger = {
        "users": _shapes(model, model.settings, replace(sizes, users=sizes.users + 1)),
        "items": _shapes(model, model.settings, replace(sizes, items=sizes.items + 1)),
    }
    old_state = earlier.model.state_dict()
    carried = {}
    for name, new in model.state_dict().items():
        owner = model.get_submodule(name.rpartition(".")[0])
        if isinstance(owner, HistoryBuffer):
            continue
        old = old_state.get(name)
        padding = getattr(owner, "padding_idx", None)
        for side, rows in sides.items():
            for dim, size in enumerate(new.shape):
                if old is not None and larger[side].get(name, new.shape)[dim] != size:
                    old = _by_id(old, new, dim, rows, getattr(earlier.model.sizes, side), padding)
        if old is None or old.shape != new.shape:
            log.warning("%s cannot be matched by user or item, so this fit starts afresh.", name)
            return False
        carried[name] = old
    model.load_state_dict(carried, strict=False)
    return True


def _shapes(model: Model, settings: Settings, sizes: Sizes) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in model.blank(settings, sizes).state_dict().items()}


def _by_id(
    old: Tensor, new: Tensor, dim: int, rows: Tensor, n_old: int, padding: int | None
) -> Tensor | None:
    """`old` in the new order along `dim`, or None unless that has an index for each id and any `padding`."""
    if new.shape[dim] == len(rows) + 1 and padding in (0, len(rows)):
        shifted = (rows + 1).where(rows != UNKNOWN, UNKNOWN)
        rows = pad(shifted, (1, 0), value=0) if padding == 0 else pad(rows, (0, 1), value=n_old)
        n_old += 1
    old, new = old.movedim(dim, 0), new.movedim(dim, 0)
    if len(new) != len(rows) or old.shape != (n_old, *new.shape[1:]):
        return None
    return Earlier.carry(rows, old, new.clone()).movedim(0, dim)


def _require_same_architecture(old: Model, new: Model) -> None:
    shapes = {name: tensor.shape for name, tensor in new.state_dict().items()}
    for name, value in old.settings:
        wanted = getattr(new.settings, name)
        require(
            value == wanted
            or _shapes(new, new.settings.model_copy(update={name: value}), new.sizes) == shapes,
            f"init has {name}={value}, so a fit that starts from it cannot have {name}={wanted}.",
        )
