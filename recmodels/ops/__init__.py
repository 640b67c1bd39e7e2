"""Tensor functions that the models have in common.

Some are sped up by kernels, which callers never use directly: `kernels` has Triton's for a GPU, and
`compiled` has Numba's for a CPU.
"""

import os

import torch

# OpenMP's threads do not survive a fork, so a child process that gave them work would wait forever.
if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
