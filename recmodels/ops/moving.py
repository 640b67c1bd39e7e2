"""Taking whole objects to a device and back, where `Module.to` would leave their plain attributes behind."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor, nn

from recmodels.ops.sparse import SparseRows


@contextmanager
def moved(things: object, home: torch.device, device: torch.device) -> Iterator[None]:
    """Inside the block, every tensor that `things` hold is on `device`."""
    if home == device:
        yield
        return
    replace_tensors(things, lambda tensor: _on(device, tensor))
    yield
    replace_tensors(things, lambda tensor: _on(home, tensor))


def _on(device: torch.device, tensor: Tensor) -> Tensor:
    copy = tensor.detach().to(device)
    return nn.Parameter(copy, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else copy


def replace_tensors(things: object, change: Callable[[Tensor], Tensor]) -> None:
    """In place, through containers, modules, dataclasses and this package's objects. Shared ones stay so."""
    done: dict[int, tuple[Any, Any]] = {}  # with each original, so that no other takes its id

    def replaced(thing: Any) -> Any:
        if id(thing) in done:
            return done[id(thing)][1]
        done[id(thing)] = thing, thing
        if isinstance(thing, SparseRows):
            thing.plans.clear()  # they are made for one device
        if isinstance(thing, Tensor):
            done[id(thing)] = thing, change(thing)
        elif type(thing) is tuple:
            done[id(thing)] = thing, tuple(map(replaced, thing))
        elif isinstance(thing, list):
            thing[:] = map(replaced, thing)
        elif isinstance(thing, dict):
            thing.update({key: replaced(part) for key, part in thing.items()})
        elif (
            isinstance(thing, nn.Module)
            or is_dataclass(thing)
            or type(thing).__module__.startswith("recmodels.")
        ):
            replaced(vars(thing))
        return done[id(thing)][1]

    replaced(things)
