"""Measures how the time of a run divides among its phases."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_MIN_SHOWN_SECONDS = 0.05  # A shorter phase would be printed as 0.0.

_seconds_by_phase: ContextVar[dict[str, float] | None] = ContextVar("seconds_by_phase", default=None)
_current_phase = ContextVar("current_phase", default="")


@contextmanager
def timing_phases() -> Iterator[dict[str, float]]:
    """Yield a dict of the seconds spent in each phase, which is complete once the block ends.

    Time that is spent outside every phase is listed as "other".
    """
    seconds: dict[str, float] = defaultdict(float)
    token = _seconds_by_phase.set(seconds)
    try:
        with phase("other"):
            yield seconds
    finally:
        _seconds_by_phase.reset(token)


@contextmanager
def phase(name: str) -> Iterator[None]:
    """Count the time of a block, or of a decorated function, for this phase and not for the enclosing one."""
    enclosing = _current_phase.get()
    token = _current_phase.set(name)
    start = time.perf_counter()
    try:
        yield
    finally:
        _current_phase.reset(token)
        seconds = _seconds_by_phase.get()
        if seconds is not None:
            elapsed = time.perf_counter() - start
            seconds[name] += elapsed
            if enclosing:
                seconds[enclosing] -= elapsed


def time_summary(seconds: dict[str, float]) -> str:
    """Return one sentence with the total time and that of each phase, longest first."""
    names = sorted(seconds, key=seconds.__getitem__, reverse=True)
    parts = [f"{name} {seconds[name]:.1f}" for name in names if seconds[name] >= _MIN_SHOWN_SECONDS]
    total = f"The run took {sum(seconds.values()):.1f} s"
    return f"{total}: {', '.join(parts)}." if parts else f"{total}."
