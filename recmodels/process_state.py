"""Borrowing settings that belong to the whole process, and giving them back."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps


def shared_by_threads(change: Callable[[], Iterator[None]]) -> Callable[[], AbstractContextManager[None]]:
    """Like `contextmanager`, but of blocks that overlap, only the first enters and only the last leaves.

    Otherwise one thread would save what another had set, and restore that for good.
    """
    lock, active, blocks = threading.Lock(), ExitStack(), 0

    @contextmanager
    @wraps(change)
    def block() -> Iterator[None]:
        nonlocal blocks
        with lock:
            if not blocks:
                active.enter_context(contextmanager(change)())
            blocks += 1
        try:
            yield
        finally:
            with lock:
                blocks -= 1
                if not blocks:
                    active.close()

    return block
