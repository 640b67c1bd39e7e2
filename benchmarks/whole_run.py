"""The default run and everyone's lists, through the command, on a generated CSV file: time and memory."""

import argparse
import json
import tempfile
from pathlib import Path

import recmodels
from benchmarks.harness import SHAPES, command_cost, in_fresh_process, show


def write(shape: str, path: Path) -> None:
    rows = recmodels.generate(*SHAPES[shape], side_tables=False).to_frame()
    rows.assign(time=rows["time"].astype("datetime64[s]").astype("int64")).to_csv(path, index=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="ml-20m")
    parser.add_argument("--checkout", type=Path, help="time this checkout instead")
    parser.add_argument("settings", nargs="*", help="more keys for recmodels train")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        in_fresh_process(write, options.shape, (folder := Path(name)) / "ratings.csv")
        steps = {
            "train": ["train", "data.path=ratings.csv", "split=random", "output_dir=run", *options.settings],
            "recommend --all": ["recommend", "run", "--all", "--output", "lists.csv"],
        }
        rows = [
            {"command": step, **command_cost(words, folder, options.checkout)}
            for step, words in steps.items()
        ]
        metrics = json.loads((folder / "run/metrics.json").read_text())
    show(f"Generated data at the shape of {options.shape}", rows)
    print({name: metrics.get(name) for name in ("fit_seconds", "refit_seconds", "test/rmse", "test/ndcg@10")})
