"""Time and memory from a CSV file of generated ratings to indexed tensors, beside `pandas.read_csv`.

python -m benchmarks.reading [--shape ml-10m] [--shuffle]
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.csv

from benchmarks.harness import SHAPES, in_fresh_process, show
from recmodels.data.generator import generate
from recmodels.data.io.reading import read

READERS = {"pandas.read_csv": pd.read_csv, "recmodels.read": read}


def write_ratings(path: Path, shape: str, shuffle: bool) -> int:
    """In MovieLens's form: integer ids, ratings with a decimal point, and epoch seconds."""
    frame = generate(*SHAPES[shape], side_tables=False).to_frame()
    frame["rating"] -= 0.5
    frame["time"] = frame["time"].astype("datetime64[s]").astype("int64")
    if shuffle:
        frame = frame.sample(frac=1, random_state=0)
    pyarrow.csv.write_csv(pa.Table.from_pandas(frame, preserve_index=False), path)
    return len(frame)


def measure(reader: str, path: Path) -> dict[str, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    READERS[reader](path)
    return {
        "seconds": time.perf_counter() - wall,
        "CPU seconds": time.process_time() - cpu,
        "peak GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,  # PyTorch's own included
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="ml-10m")
    parser.add_argument("--shuffle", action="store_true", help="rows in random order, not by user")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "ratings.csv")
        count = in_fresh_process(write_ratings, path, options.shape, options.shuffle)
        runs = [
            {"reader": name} | in_fresh_process(measure, name, path) for _ in range(3) for name in READERS
        ]
    results = (
        pd.DataFrame(runs).groupby("reader").agg({"seconds": "min", "CPU seconds": "min", "peak GB": "max"})
    )
    results["time / pandas"] = results["seconds"] / results["seconds"]["pandas.read_csv"]
    show(f"Reading {count:,} generated ratings, best of three", results.reset_index().to_dict("records"))


if __name__ == "__main__":
    main()
