"""Draws random numbers: from private generators inside `seeded`, and from PyTorch's global ones elsewhere."""

import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from recmodels.ops.threads import share_among_threads

# A CPU's generator uses one core. So a tensor this large is filled in parts, each by a generator of its own.
_MIN_SIZE_FOR_PARTS = 2**22
_PART_SIZE = 2**19

# This maps the name of a device to its private generator.
_generators: ContextVar[dict[str, torch.Generator] | None] = ContextVar("generators", default=None)
_global_generators_lock = threading.RLock()


@contextmanager
def seeded(*seed_key: object, device: torch.device, use_global_generators: bool = False) -> Iterator[None]:
    """Seed this module's draws inside the block.

    Args:
        *seed_key: Values that name a point in a run, such as its seed, a stage and a step. The draws depend
            only on them, so a resumed run draws what an unbroken one would.
        device: The device to seed, beside the CPU.
        use_global_generators: Whether to seed those instead of private ones, for code such as
            `nn.Dropout` that takes no generator. Threads then take turns, and the old state is restored.
    """
    seed = zlib.crc32(repr(seed_key).encode())
    gpus = [device.index] if device.type == "cuda" else []
    lacks_gpu_generators = gpus and not torch.backends.cuda.is_built()  # only a CUDA build can make them
    if use_global_generators or lacks_gpu_generators:
        with _global_generators_lock, torch.random.fork_rng(gpus):
            torch.default_generator.manual_seed(seed)
            for gpu in gpus:
                torch.cuda.default_generators[gpu].manual_seed(seed)
            yield
        return
    private = {str(target): torch.Generator(target).manual_seed(seed) for target in ("cpu", device)}
    token = _generators.set(private)
    try:
        yield
    finally:
        _generators.reset(token)


def generator(device: torch.device | str) -> torch.Generator | None:
    """Return the `generator` argument for PyTorch's functions. It is None if the global one is to be used."""
    private = _generators.get()
    return private.get(str(device)) if private else None


def normal(*shape: int, device: torch.device | str = "cpu") -> Tensor:
    return torch.randn(shape, device=device, generator=generator(device))


def normal_like(like: Tensor) -> Tensor:
    draws = like.new_empty(like.shape)
    if not like.is_cpu or like.numel() < _MIN_SIZE_FOR_PARTS:
        return draws.normal_(generator=generator(like.device))
    parts = draws.view(-1).split(_PART_SIZE)
    seeds = integers(2**32, len(parts)).tolist()

    @torch.inference_mode()  # It allows a write to `draws`, whether or not the caller is in that mode.
    def fill(index: int) -> None:
        parts[index].normal_(generator=torch.Generator().manual_seed(seeds[index]))

    share_among_threads(fill, range(len(parts)), torch.get_num_threads())
    return draws


def uniform_like(like: Tensor, low: float = 0, high: float = 1) -> Tensor:
    return like.new_empty(like.shape).uniform_(low, high, generator=generator(like.device))


def gamma(concentration: Tensor) -> Tensor:
    """Draw from Gamma(concentration, 1). `torch.distributions` cannot be used, as it takes no generator."""
    return torch._standard_gamma(concentration, generator=generator(concentration.device))


def integers(below: int, count: int, device: torch.device | str = "cpu") -> Tensor:
    """Draw `count` integers from `range(below)`, with replacement."""
    return torch.randint(below, (count,), device=device, generator=generator(device))


def permutation(count: int, device: torch.device) -> Tensor:
    return torch.randperm(count, device=device, generator=generator(device))
