"""Where the time of a run goes, by phase."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_seconds: ContextVar[dict[str, float] | None] = ContextVar("seconds", default=None)
_current_phase = ContextVar("current_phase", default="")


@contextmanager
def timing_phases() -> Iterator[dict[str, float]]:
    """Yields the seconds by phase, which are whole when the block ends. Time in no phase is `other`."""
    seconds: dict[str, float] = defaultdict(float)
    token = _seconds.set(seconds)
    try:
        with phase("other"):
            yield seconds
    finally:
        _seconds.reset(token)


@contextmanager
def phase(name: str) -> Iterator[None]:
    """A block or a function whose time counts for this phase, and not for the phase around it."""
    outer = _current_phase.get()
    token = _current_phase.set(name)
    start = time.perf_counter()
    try:
        yield
    finally:
        _current_phase.reset(token)
        if (seconds := _seconds.get()) is not None:
            elapsed = time.perf_counter() - start
            seconds[name] += elapsed
            if outer:
                seconds[outer] -= elapsed


def time_summary(seconds: dict[str, float]) -> str:
    """One sentence, with the longest phase first."""
    phases = sorted(seconds, key=seconds.__getitem__, reverse=True)
    parts = ", ".join(f"{name} {seconds[name]:.1f}" for name in phases if seconds[name] >= 0.05)
    return f"The run took {sum(seconds.values()):.1f} s" + (f": {parts}." if parts else ".")
