"""Host copies of tensors that are on a GPU, so that the host can read them without waiting for the device.

A copy lasts as long as its tensor does, and until that is changed in place. Treat it as read-only.
"""

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

_copies = WeakTensorKeyDictionary()


def host_copy(tensor: Tensor) -> Tensor:
    """The tensor on the CPU. Only the first call waits for the device, and none does after `upload`."""
    if tensor.is_cpu:
        return tensor
    if not is_on_host(tensor):
        _remember(tensor, tensor.detach().cpu())
    return _copies[tensor][1]


def is_on_host(tensor: Tensor) -> bool:
    """Whether `host_copy` would return at once."""
    return tensor.is_cpu or (tensor in _copies and _copies[tensor][0] == _state(tensor))


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Send a CPU tensor to `device` without waiting, and keep it as the result's host copy."""
    if device.type == "cpu":
        return tensor
    return _remember(tensor.to(device, non_blocking=True), tensor)


def sliced(tensor: Tensor, rows: slice) -> Tensor:
    """`tensor[rows]`, which has a host copy if `tensor` does."""
    if tensor.is_cpu or not is_on_host(tensor):
        return tensor[rows]
    return _remember(tensor[rows], host_copy(tensor)[rows])


def lookup(table: Tensor, indices: Tensor) -> Tensor:
    """`table[indices]`, on the device of the indices, which may be the host."""
    return (host_copy(table) if indices.is_cpu else table)[indices]


def _remember(tensor: Tensor, copy: Tensor) -> Tensor:
    _copies[tensor] = _state(tensor), copy
    return tensor


def _state(tensor: Tensor) -> tuple[int, int]:
    """It differs after any change in place. A tensor of inference mode counts no changes."""
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version
