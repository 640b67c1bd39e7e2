"""Caches CPU copies of tensors that are on a GPU, so that the host can read them without waiting for it.

A copy is valid until its tensor is freed or changed in place. Treat it as read-only.
"""

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

# This maps a tensor to its version when it was copied, and to the copy.
_copies = WeakTensorKeyDictionary()


def host_copy(tensor: Tensor) -> Tensor:
    """Return the tensor on the CPU. Only the first call waits for the GPU, and none does after `upload`."""
    if tensor.is_cpu:
        return tensor
    if not is_on_host(tensor):
        _remember(tensor, tensor.detach().cpu())
    _, copy = _copies[tensor]
    return copy


def is_on_host(tensor: Tensor) -> bool:
    """Return whether the tensor is on the CPU, or has a valid copy there."""
    return tensor.is_cpu or (tensor in _copies and _copies[tensor][0] == _version(tensor))


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Send a CPU tensor to `device` without waiting, and keep it as the result's host copy."""
    if device.type == "cpu":
        return tensor
    return _remember(tensor.to(device, non_blocking=True), tensor)


def slice_with_host_copy(tensor: Tensor, rows: slice) -> Tensor:
    """Return `tensor[rows]`, with a host copy of its own if `tensor` has one."""
    if tensor.is_cpu or not is_on_host(tensor):
        return tensor[rows]
    return _remember(tensor[rows], host_copy(tensor)[rows])


def lookup(table: Tensor, indices: Tensor) -> Tensor:
    """Return `table[indices]` on the device of the indices. Indices on the CPU read the table's host copy."""
    source = host_copy(table) if indices.is_cpu else table
    return source[indices]


def _remember(tensor: Tensor, copy: Tensor) -> Tensor:
    _copies[tensor] = _version(tensor), copy
    return tensor


def _version(tensor: Tensor) -> tuple[int, int]:
    """Return a value that differs after a change in place, except that inference tensors count no changes."""
    n_changes = 0 if tensor.is_inference() else tensor._version
    return tensor.data_ptr(), n_changes
