"""Tensor functions that the models share. Triton kernels sit behind the functions they speed up."""

import os

import torch

# OpenMP's threads do not survive a fork, and a child that shared out work would wait for them forever.
if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
