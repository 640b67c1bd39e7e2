"""The doctor, the CUDA tests and the GPU benchmarks within nine minutes, written to one file as they go."""

import argparse
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import TextIO

LIMIT = 530  # seconds
# Each step's arguments to Python, and the share of the limit by which it must have ended.
STEPS = [
    (["-m", "recmodels", "doctor"], 0.25),
    (["-m", "pytest", "-q", "--tb=short", "-m", "cuda"], 0.65),
    (["-m", "benchmarks", "gpu-speed"], 1.0),
]


def run(arguments: list[str], seconds: float, report: TextIO) -> bool:
    def say(text: str) -> None:
        for stream in sys.stdout, report:
            print(text, end="", file=stream, flush=True)

    say(f"\n$ python {' '.join(arguments)}\n")
    with subprocess.Popen(
        [sys.executable, "-u", *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,  # so that its children stop with it
    ) as step:
        alarm = threading.Timer(seconds, os.killpg, [step.pid, signal.SIGKILL])
        alarm.start()
        try:
            for line in step.stdout:
                say(line)
        except KeyboardInterrupt:
            os.killpg(step.pid, signal.SIGKILL)
            raise
        finally:
            alarm.cancel()
    say({0: "Passed.\n", -signal.SIGKILL: "Stopped: out of time.\n"}.get(step.returncode, "FAILED.\n"))
    return not step.returncode


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks gpu-check", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("benchmark-results/gpu-check.txt"))
    output, start = parser.parse_args().output, time.monotonic()
    output.parent.mkdir(parents=True, exist_ok=True)
    with output.open("w", encoding="utf-8") as report:
        passed = [
            run(arguments, start + share * LIMIT - time.monotonic(), report) for arguments, share in STEPS
        ]
    print(f"Wrote {output}")
    sys.exit(not all(passed))
