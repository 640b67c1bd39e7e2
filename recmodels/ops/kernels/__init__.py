"""Triton kernels. Each stands in for a PyTorch form, which is the CPU path and the kernel's oracle.

No kernel is trusted blindly: on each card, each compiled variant must first agree with that form on a small
example. The modules here import Triton, which only CUDA builds of PyTorch bring, so they load on first use.
"""

import logging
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

MOST_LANES = 64  # the columns of a table that one program gathers
TILE = 16  # the side of the matrices that tensor cores multiply
MAX_WIDTH = 5 * TILE  # of the largest Gram matrix that one program keeps in registers
OPTIONS = {"enable_fp_fusion": True}  # of every launch; Triton's default depends on its version
TOLERANCE = 1e-4  # of a result's largest value

KERNELS: dict[str, "Kernel"] = {}


def lanes_for(width: int) -> tuple[int, bool]:
    """The lanes that a program spends on `width` columns, and whether one column is handled apart.

    Lanes come in powers of two, and a round rank plus a bias is one column too many for them.
    """
    has_border = width - 1 in (16, 32) or (width > 1 and (width - 1) % MOST_LANES == 0)
    return min(max(16, 1 << (width - has_border - 1).bit_length()), MOST_LANES), has_border


def example_width(width: int) -> int:
    """A small width that runs the same compiled variant. Past two programs to a row, the variants repeat."""
    least = 2 * MOST_LANES + 1
    return width if width < least else least + (width - least) % MOST_LANES


def _variant(width: int) -> tuple[object, ...]:
    """What a compiled kernel knows of a width. Triton treats 1 and multiples of 16 as special cases."""
    n_tiles = -(-min(width, MAX_WIDTH) // TILE)
    return lanes_for(width), n_tiles, width == 1, width % 16 == 0


def suit(tensor: Tensor) -> bool:
    return tensor.is_cuda and tensor.dtype == torch.float32 and not is_tracked(tensor) and are_enabled()


def is_tracked(tensor: Tensor) -> bool:
    """Whether a gradient must flow to `tensor`. Kernels have none."""
    return tensor.requires_grad and torch.is_grad_enabled()


def are_enabled() -> bool:
    return os.environ.get("RECMODELS_KERNELS") != "0"


@dataclass(eq=False)
class Kernel:
    """A function in one of this package's modules, with the PyTorch form that takes the same arguments."""

    job: str  # in words
    name: str  # module.function
    plain: Callable[..., Any]
    # From a number of rows, a width and a generator: arguments on the CPU.
    example: Callable[[int, int, torch.Generator], tuple[Any, ...]]
    _proven: set[object] = field(default_factory=set)
    _faults: dict[torch.device, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        KERNELS[self.job] = self

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        module, function = self.name.split(".")
        return getattr(import_module(f"{__name__}.{module}"), function)(*arguments, **options)

    def runs_on(self, rows: Tensor, **options: Any) -> bool:
        """Whether to use the kernel on rows of this width and device. The first use of a variant tests it."""
        if not suit(rows) or rows.device in self._faults:
            return False
        device, width = rows.device, rows.shape[1]
        variant = device, _variant(width), *options.values()
        if variant not in self._proven:
            if fault := self.fault(device, example_width(width), **options):
                if all(kernel._faults.get(device) != fault for kernel in KERNELS.values()):
                    log.warning("%s. PyTorch's own, slower, operations run instead on %s.", fault, device)
                self._faults[device] = fault
                return False
            self._proven.add(variant)
        return True

    def fault(self, device: torch.device, width: int, **options: Any) -> str | None:
        """Why the kernel cannot be used, if it cannot."""
        try:
            error = self.disagreement(device, 6, width, **options)
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:  # Triton, the C compiler and the driver each fail in their own types
            return f"Triton cannot run a kernel here ({first_line(failure)})"
        return None if error <= TOLERANCE else f"The kernel {self.name} gives wrong results on this card"

    def disagreement(self, device: torch.device, n_rows: int, width: int, **options: Any) -> float:
        """The kernel's largest error on an example, as a share of the result's size. NaN if it gives NaN."""
        found = tree_leaves(self(*self.arguments(device, n_rows, width), **options))
        expected = tree_leaves(self.plain(*self.arguments(torch.device("cpu"), n_rows, width), **options))
        errors = [
            (ours.cpu() - right).where(ours.cpu() != right, 0).abs().max()
            / right.nan_to_num(posinf=0).abs().max().clamp(min=1)
            for ours, right in zip(found, expected, strict=True)
        ]
        return float(torch.stack(errors).max())

    def arguments(self, device: torch.device, n_rows: int, width: int) -> list[Any]:
        example = self.example(n_rows, width, torch.Generator().manual_seed(0))
        return [part.to(device) if hasattr(part, "to") else part for part in example]
