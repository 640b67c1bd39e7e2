"""Random numbers. Inside `seeded` they come from a private generator, and elsewhere from PyTorch's own."""

import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

_generators: ContextVar[dict[str, torch.Generator] | None] = ContextVar("generators", default=None)
_global_generators = threading.RLock()


@contextmanager
def seeded(*place: object, device: torch.device, borrow: bool = False) -> Iterator[None]:
    """Seed by the `place` in a run, so that a resumed run draws what an unbroken one would.

    Code that is not ours, such as dropout, draws from PyTorch's global generators. `borrow` seeds those for
    the block instead, one thread at a time, and then restores them.
    """
    seed, gpus = zlib.crc32(repr(place).encode()), [device.index] if device.type == "cuda" else []
    if borrow or (gpus and not torch.backends.cuda.is_built()):  # only a CUDA build has private ones
        with _global_generators, torch.random.fork_rng(gpus):
            for shared in torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus):
                shared.manual_seed(seed)
            yield
        return
    private = {str(own): torch.Generator(own).manual_seed(seed) for own in ("cpu", device)}
    token = _generators.set(private)
    try:
        yield
    finally:
        _generators.reset(token)


def generator(device: torch.device | str) -> torch.Generator | None:
    """For the `generator` argument of PyTorch's own functions."""
    return (_generators.get() or {}).get(str(device))


def normal(*shape: int, device: torch.device | str = "cpu") -> Tensor:
    return torch.randn(shape, device=device, generator=generator(device))


def normal_like(like: Tensor) -> Tensor:
    return like.new_empty(like.shape).normal_(generator=generator(like.device))


def uniform_like(like: Tensor, low: float = 0, high: float = 1) -> Tensor:
    return like.new_empty(like.shape).uniform_(low, high, generator=generator(like.device))


def gamma(shape: Tensor) -> Tensor:
    """Gamma(shape, 1). `torch.distributions` takes no generator."""
    return torch._standard_gamma(shape, generator=generator(shape.device))


def integers(below: int, count: int, device: torch.device | str = "cpu") -> Tensor:
    return torch.randint(below, (count,), device=device, generator=generator(device))


def permutation(count: int, device: torch.device) -> Tensor:
    return torch.randperm(count, device=device, generator=generator(device))
