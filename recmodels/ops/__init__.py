"""Tensor functions that the models share. Triton kernels sit behind the functions they speed up."""
