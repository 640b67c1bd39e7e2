"""Keeps Python's garbage collector away from the objects that a process's imports have made."""

import atexit
import gc


def freeze_imports() -> None:
    """Exempt every object that exists now from garbage collection. Call it after the heavy imports.

    Importing PyTorch makes a million lasting objects, and each full collection would pause to search them.
    """
    gc.freeze()
    atexit.register(gc.unfreeze)  # Otherwise Triton would report its objects as leaked.
