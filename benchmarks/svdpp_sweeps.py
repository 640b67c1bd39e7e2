"""The time that `svdpp` takes to reach another version's error after 60 sweeps, on generated ratings."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import pandas as pd

import recmodels

SHAPES = {"dense": (3_000, 2_000, 450_000), "sparse": (15_000, 5_000, 450_000)}
TOLERANCE = 0.0005


def fitted(rank: int, sweeps: int) -> tuple[float, float]:
    """Seconds and RMSE, on the files in the current folder."""
    data, test = recmodels.read("train.csv"), pd.read_csv("test.csv")
    recmodels.fit("svdpp", data, rank=rank, epochs=1, exposure="none")  # loads and compiles
    start = time.perf_counter()
    model = recmodels.fit("svdpp", data, rank=rank, epochs=sweeps, exposure="none")
    return time.perf_counter() - start, float(((model.predict(test).score - test.rating) ** 2).mean() ** 0.5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("beside", type=Path, help="a checkout of that version")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    options = parser.parse_args()
    environment = os.environ | {"PYTHONPATH": str(options.beside.resolve())}
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for shape in options.shapes:
            rows = recmodels.generate(*SHAPES[shape], side_tables=False).to_frame().drop(columns="time")
            for name, part in zip(("train", "test"), recmodels.split(rows, "random", test=0.1), strict=True):
                part.to_csv(f"{name}.csv", index=False)
            for rank in 31, 63:
                code = f"import runpy; print([*runpy.run_path({__file__!r})['fitted']({rank}, 60)])"
                their_seconds, target = json.loads(
                    subprocess.check_output([sys.executable, "-c", code], env=environment)
                )
                for sweeps in 20, 30, 45, 60, 90:
                    seconds, error = fitted(rank, sweeps)
                    if error <= target + TOLERANCE:
                        break
                print(
                    f"{shape}, rank {rank}: {target:.4f} in {their_seconds:.1f} s there; "
                    f"{error:.4f} in {seconds:.1f} s and {sweeps} sweeps here",
                    flush=True,
                )


if __name__ == "__main__":
    main()
