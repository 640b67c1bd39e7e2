"""Triton kernels. Each sits behind an `ops` function whose PyTorch form is the CPU path and its test oracle.

Import a kernel's module only after `run_on` has said yes: Triton comes with CUDA builds of PyTorch alone.
"""

import os
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

MAX_WIDTH = 64  # of a matrix that one program keeps in registers


def run_on(tensor: Tensor) -> bool:
    return tensor.is_cuda and tensor.dtype == torch.float32 and not tensor.requires_grad and _enabled()


@cache
def _enabled() -> bool:
    return os.environ.get("RECMODELS_KERNELS") != "0" and find_spec("triton") is not None
