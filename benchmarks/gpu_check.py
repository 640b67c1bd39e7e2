"""The doctor, the CUDA tests and the GPU benchmarks within nine minutes, written to one file as they go.

It needs no network, and nothing but the package's dependencies, pytest and Hypothesis.
"""

import argparse
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TextIO

ROOT = Path(__file__).parents[1]
LIMIT = 525  # seconds
GRACE = 5  # seconds, for a step that is out of time to print its stack
CUDA_TESTS = [
    *("-m", "pytest", "-m", "cuda", "--verbose", "--tb=short"),
    *("--continue-on-collection-errors", "-p", "tests.live_failures"),
]
# Each step's arguments to Python, and the fraction of the limit by which it must have ended.
STEPS = [
    (["-m", "recmodels", "doctor"], 0.25),
    (CUDA_TESTS, 0.65),
    (["-m", "benchmarks", "gpu-speed"], 1.0),
]


def run(arguments: list[str], seconds: float, report: TextIO) -> bool:
    """Whether Python passes with these arguments within `seconds`. Its output is copied as it comes."""
    _echo([f"\n$ python {' '.join(arguments)}\n"], report)
    with subprocess.Popen(
        [sys.executable, "-u", "-X", "faulthandler", *arguments],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,  # so that its children stop with it
    ) as step:
        copier = threading.Thread(target=_echo, args=(step.stdout, report))
        copier.start()
        try:
            verdict = _verdict(step, seconds)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(step.pid, signal.SIGKILL)
            copier.join()
    _echo([f"{verdict}\n"], report)
    return step.returncode == 0


def _verdict(step: subprocess.Popen[str], seconds: float) -> str:
    try:
        return "Passed." if step.wait(seconds) == 0 else "FAILED."
    except subprocess.TimeoutExpired:
        # faulthandler answers with every thread's stack, even from inside a call that waits for the card.
        step.send_signal(signal.SIGABRT)
        with suppress(subprocess.TimeoutExpired):
            step.wait(GRACE)
        return "Stopped: out of time."


def _echo(lines: Iterable[str], report: TextIO) -> None:
    for line in lines:
        for stream in report, sys.stdout:
            print(line, end="", file=stream, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks gpu-check", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("benchmark-results/gpu-check.txt"))
    output = parser.parse_args().output
    output.parent.mkdir(parents=True, exist_ok=True)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a step that is aborted must not dump gigabytes
    start = time.monotonic()
    with output.open("w", encoding="utf-8") as report:
        passed = [
            run(arguments, start + fraction * LIMIT - time.monotonic(), report)
            for arguments, fraction in STEPS
        ]
    print(f"Wrote {output}")
    sys.exit(not all(passed))
