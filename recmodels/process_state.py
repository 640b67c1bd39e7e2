"""Temporary changes to settings of the whole process, made safe for several threads."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps


def shared_by_threads(change: Callable[[], Iterator[None]]) -> Callable[[], AbstractContextManager[None]]:
    """Turn a generator into a context manager, as `contextmanager` does, but count the open blocks.

    When blocks overlap, only the first to enter makes the change, and only the last to leave undoes it.
    Otherwise one thread would save the value that another had set, and restore that value for good.
    """
    lock = threading.Lock()
    active_change = ExitStack()
    n_open_blocks = 0

    @contextmanager
    @wraps(change)
    def block() -> Iterator[None]:
        nonlocal n_open_blocks
        with lock:
            if not n_open_blocks:
                active_change.enter_context(contextmanager(change)())
            n_open_blocks += 1
        try:
            yield
        finally:
            with lock:
                n_open_blocks -= 1
                if not n_open_blocks:
                    active_change.close()

    return block
