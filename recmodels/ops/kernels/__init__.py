"""Triton kernels for a GPU. Each replaces a PyTorch form, which is also the reference that it must match.

Before a compiled variant of a kernel is first used on a card, it must agree with that form on a small
example. The submodules import Triton, which only CUDA builds of PyTorch bring, so they load on first use.

In Triton's terms, a launch runs a grid of programs, and each program works on a block of values. Here the
columns of such a block are called lanes, and a width is the number of columns of a kernel's dense input.
"""

import logging
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from recmodels.errors import first_line

log = logging.getLogger(__name__)

# These bound the number of an embedding table's columns that one program gathers.
MIN_LANES = 16
MAX_LANES = 64
TILE = 16  # This is the side of the matrices that tensor cores multiply.
MAX_GRAM_WIDTH = 5 * TILE  # A wider Gram matrix would not fit in one program's registers.
LAUNCH_OPTIONS = {"enable_fp_fusion": True}  # Triton's default for this depends on its version.
TOLERANCE = 1e-4  # A kernel's error may be this fraction of the result's largest value.
_N_EXAMPLE_ROWS = 6

# Every kernel registers itself here, under its `job`.
KERNELS: dict[str, "Kernel"] = {}


def lanes_for(width: int) -> tuple[int, bool]:
    """Return how many lanes a program uses on `width` columns, and whether it treats the last one apart.

    The number of lanes is a power of two. A rank such as 32 plus a bias column would just miss one, and
    would leave almost half of the lanes idle, so that extra column is handled as a scalar.
    """
    has_extra_column = width - 1 in (16, 32) or (width > 1 and (width - 1) % MAX_LANES == 0)
    next_power_of_two = 1 << (width - has_extra_column - 1).bit_length()
    return min(max(MIN_LANES, next_power_of_two), MAX_LANES), has_extra_column


def _example_width(width: int) -> int:
    """Return a small width that runs the same compiled variant as `width`."""
    repeats_from = 2 * MAX_LANES + 1  # From here on, the variants repeat with a period of `MAX_LANES`.
    if width < repeats_from:
        return width
    return repeats_from + (width - repeats_from) % MAX_LANES


def _variant(width: int) -> tuple[object, ...]:
    """Return all that a compiled kernel knows of a width. Triton specializes on 1 and on multiples of 16."""
    n_tiles = math.ceil(min(width, MAX_GRAM_WIDTH) / TILE)
    return lanes_for(width), n_tiles, width == 1, width % 16 == 0


def can_take(tensor: Tensor) -> bool:
    """Return whether a Triton kernel may be given this tensor."""
    return tensor.is_cuda and tensor.dtype == torch.float32 and not needs_gradient(tensor) and are_enabled()


def needs_gradient(tensor: Tensor) -> bool:
    """Return whether a gradient must flow to `tensor`. Kernels have no backward pass."""
    return tensor.requires_grad and torch.is_grad_enabled()


def are_enabled() -> bool:
    """Return whether kernels may run. `RECMODELS_KERNELS=0` turns off both Triton's and Numba's."""
    return os.environ.get("RECMODELS_KERNELS") != "0"


@dataclass(eq=False)
class Kernel:
    """A function that launches a Triton kernel, paired with the PyTorch form that takes the same arguments.

    Attributes:
        job: A few words on what it computes, which `recmodels doctor` shows.
        name: The function, as "module.function" within this package.
        plain: The PyTorch form.
        example: A function that makes arguments on the CPU, from a number of rows, a width and a generator.
    """

    job: str
    name: str
    plain: Callable[..., Any]
    example: Callable[[int, int, torch.Generator], tuple[Any, ...]]
    _verified_variants: set[object] = field(default_factory=set)
    _faults: dict[torch.device, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        KERNELS[self.job] = self

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        module_name, function_name = self.name.split(".")
        module = import_module(f"{__name__}.{module_name}")
        return getattr(module, function_name)(*arguments, **options)

    def runs_on(self, rows: Tensor, **options: Any) -> bool:
        """Return whether to use the kernel on an (n, width) tensor. The first use of a variant tests it."""
        if not can_take(rows) or rows.device in self._faults:
            return False
        device = rows.device
        width = rows.shape[1]
        variant = device, _variant(width), *options.values()
        if variant in self._verified_variants:
            return True
        fault = self.fault(device, _example_width(width), **options)
        if fault:
            is_reported = any(kernel._faults.get(device) == fault for kernel in KERNELS.values())
            if not is_reported:
                log.warning("%s. PyTorch's own, slower, operations run instead on %s.", fault, device)
            self._faults[device] = fault
            return False
        self._verified_variants.add(variant)
        return True

    def fault(self, device: torch.device, width: int, **options: Any) -> str | None:
        """Test the kernel on an example. Return why it cannot be used, or None if it can."""
        try:
            error = self.disagreement(device, _N_EXAMPLE_ROWS, width, **options)
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:  # Triton, the C compiler and the driver each raise their own types.
            return f"Triton cannot run a kernel here ({first_line(failure)})"
        return None if error <= TOLERANCE else f"The kernel {self.name} gives wrong results on this card"

    def disagreement(self, device: torch.device, n_rows: int, width: int, **options: Any) -> float:
        """Return the kernel's largest relative error on an example, which is NaN if the kernel gives NaN."""
        found = self(*self.arguments(device, n_rows, width), **options)
        expected = self.plain(*self.arguments(torch.device("cpu"), n_rows, width), **options)
        pairs = zip(tree_leaves(found), tree_leaves(expected), strict=True)
        errors = [_relative_error(result.cpu(), reference) for result, reference in pairs]
        return float(torch.stack(errors).max())

    def arguments(self, device: torch.device, n_rows: int, width: int) -> list[Any]:
        """Return the example's arguments on `device`. They are the same in every call."""
        example = self.example(n_rows, width, torch.Generator().manual_seed(0))
        return [argument.to(device) if hasattr(argument, "to") else argument for argument in example]


def _relative_error(result: Tensor, reference: Tensor) -> Tensor:
    """Return the largest error, divided by max(1, the reference's largest finite magnitude)."""
    errors = (result - reference).where(result != reference, 0)  # Equal infinities would give NaN.
    scale = reference.nan_to_num(posinf=0).abs().max().clamp(min=1)
    return errors.abs().max() / scale
