"""Module state whose shape is known only after training."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn


def learned(value: Tensor | None = None) -> Tensor:
    """Declare a buffer, empty until training assigns to it. It is saved and moved with its module."""
    return nn.Buffer(torch.empty(0) if value is None else value)


def restore(module: nn.Module, state: Mapping[str, Tensor]) -> None:
    """`load_state_dict`, except that buffers take the shape and type of what was saved."""
    for name, buffer in list(module.named_buffers(remove_duplicate=False)):
        saved = state.get(name)
        if saved is not None:
            owner, _, attribute = name.rpartition(".")
            # A fresh tensor, since a buffer may be a view of the training data or shared with another module.
            setattr(module.get_submodule(owner), attribute, torch.empty_like(saved, device=buffer.device))
    module.load_state_dict(state)
