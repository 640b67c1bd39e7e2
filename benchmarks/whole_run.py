"""Whole runs of the command on generated files, beside another version: time, memory and accuracy."""

import argparse
import json
import tempfile
from pathlib import Path

import recmodels
from benchmarks.harness import SHAPES, command_cost, in_fresh_process, show

# Each run's shape, and its keys beside the defaults and `split=random`.
RUNS = {"bias": ("ml-10m", ["model=bias", "exposure=none"]), "default": ("ml-20m", [])}


def write(shape: str, path: Path) -> None:
    rows = recmodels.generate(*SHAPES[shape], side_tables=False).to_frame()
    rows.assign(time=rows["time"].astype("datetime64[s]").astype("int64")).to_csv(path, index=False)


def measure(checkout: Path | None, keys: list[str], folder: Path) -> dict[str, object]:
    train = ["train", "data.path=ratings.csv", "split=random", "trainer.enable_progress_bar=false", *keys]
    with tempfile.TemporaryDirectory() as run:
        cost = command_cost([*train, f"output_dir={run}"], folder, checkout)
        lists = command_cost(["recommend", run, "--all", "--output", "lists.csv"], folder, checkout)
        metrics = json.loads(Path(run, "metrics.json").read_text())
    return {
        "version": checkout.name if checkout else "this",
        "train s": cost["seconds"],
        "train GB": cost["peak_gb"],
        "rmse": metrics["test/rmse"],
        "ndcg@10": metrics["test/ndcg@10"],
        "recommend --all s": lists["seconds"],
        "recommend GB": lists["peak_gb"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", default=list(RUNS), help=" or ".join(RUNS))
    parser.add_argument("--shape", choices=SHAPES, help="in place of each run's own")
    parser.add_argument("--beside", type=Path, help="a checkout of that version")
    options = parser.parse_args()
    for name in options.runs:
        shape, keys = RUNS[name]
        shape = options.shape or shape
        with tempfile.TemporaryDirectory() as folder:
            in_fresh_process(write, shape, Path(folder, "ratings.csv"))
            checkouts = [None, options.beside] if options.beside else [None]
            rows = [measure(checkout, keys, Path(folder)) for checkout in checkouts]
        show(f"The {name} run, on generated data at the shape of {shape}", rows)


if __name__ == "__main__":
    main()
