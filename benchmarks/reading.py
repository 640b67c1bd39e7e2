"""Time and memory from files of generated ratings to indexed tensors, beside `pandas.read_csv`."""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from benchmarks.harness import SHAPES, in_fresh_process, show
from recmodels.data.generator import generate
from recmodels.data.io.reading import read

INTEGERS = "integer-ids.csv"
TEXTS = "text-ids.csv"
PART_FILES = "text-ids-parquet"
READERS = {"pandas.read_csv": pd.read_csv, "recmodels.read": read}
CASES = [
    *((name, reader) for name in (INTEGERS, TEXTS) for reader in READERS),
    (PART_FILES, "recmodels.read"),
]


def write_ratings(folder: Path, shape: str, shuffle: bool) -> int:
    """Write the ratings in MovieLens's form, and again with text ids. Return the number of rows."""
    frame = generate(*SHAPES[shape], side_tables=False).to_frame()
    frame["rating"] -= 0.5
    frame["time"] = frame["time"].astype("datetime64[s]").astype("int64")
    if shuffle:
        frame = frame.sample(frac=1, random_state=0)
    pyarrow.csv.write_csv(pa.Table.from_pandas(frame, preserve_index=False), folder / INTEGERS)

    for role in "user", "item":
        codes, numbers = pd.factorize(frame[role])
        frame[role] = pd.Index([f"{role[0]}{number * 2654435761 % 16**10:010X}" for number in numbers])[codes]
    table = pa.Table.from_pandas(frame, preserve_index=False)
    pyarrow.csv.write_csv(table, folder / TEXTS, pyarrow.csv.WriteOptions(quoting_style="none"))
    (folder / PART_FILES).mkdir()
    for start in range(0, len(table), 10**6):
        pyarrow.parquet.write_table(table.slice(start, 10**6), folder / PART_FILES / f"part-{start}.parquet")
    return len(frame)


def measure(reader: str, path: Path) -> dict[str, float]:
    wall = time.perf_counter()
    cpu = time.process_time()
    READERS[reader](path)
    return {
        "seconds": time.perf_counter() - wall,
        "CPU seconds": time.process_time() - cpu,
        "peak GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,  # PyTorch's own included
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="ml-10m")
    parser.add_argument("--shuffle", action="store_true", help="rows in random order, not by user")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        count = in_fresh_process(write_ratings, Path(folder), options.shape, options.shuffle)
        runs = [
            {"source": name, "reader": reader} | in_fresh_process(measure, reader, Path(folder, name))
            for _ in range(options.repeats)
            for name, reader in CASES
        ]
    best = {"seconds": "min", "CPU seconds": "min", "peak GB": "max"}
    results = pd.DataFrame(runs).groupby(["source", "reader"]).agg(best).reset_index()
    by_pandas = results[results["reader"] == "pandas.read_csv"].set_index("source")["seconds"]
    results["time / pandas"] = results["seconds"] / results["source"].replace(PART_FILES, TEXTS).map(
        by_pandas
    )
    show(f"Reading {count:,} generated ratings, best of {options.repeats}", results.to_dict("records"))


if __name__ == "__main__":
    main()
