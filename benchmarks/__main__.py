"""recmodels beside its peers, in one run. Writes a table and a plot per data set."""

import argparse
import subprocess
import sys
from pathlib import Path

import pandas as pd

from benchmarks import svdpp_speed
from benchmarks.harness import SHAPES

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    data_sets = ["ml-100k", *SHAPES]
    parser.add_argument(
        "--data",
        nargs="+",
        choices=data_sets,
        default=["ml-100k", "ml-1m", "ml-20m", "netflix"],
        help="all but ml-100k are generated",
    )
    parser.add_argument("--output", type=Path, default=Path("benchmark-results"))
    parser.add_argument("--svdpp-only", action="store_true", help="leave out scikit-fuzzy and pydpc")
    options = parser.parse_args()

    options.output.mkdir(parents=True, exist_ok=True)
    rows = []
    for name in options.data:
        rows += svdpp_speed.compare(name, options.output)
        pd.DataFrame(rows).to_csv(options.output / "svdpp.csv", index=False)
    svdpp_speed.start_up()
    if not options.svdpp_only:
        scripts = ("benchmarks.clustering_speed", "benchmarks.groups_peaks")
        tables = "".join(
            subprocess.check_output([sys.executable, "-m", script], text=True) for script in scripts
        )
        (options.output / "clustering.txt").write_text(tables, encoding="utf-8")
        print(tables)
