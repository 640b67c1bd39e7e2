"""SVD++ beside its peers, each in a fresh process: time per epoch, time to an RMSE, and memory."""

import argparse
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

import recmodels
from benchmarks.datasets import ml100k
from benchmarks.harness import DEVICE, SHAPES, best_time, in_fresh_process, peak_gb, show, timed
from benchmarks.svdpp_peers import CONTENDERS, Task, Trial
from recmodels.data.indexed import Rows
from recmodels.data.preparation import Fold, folds, indexed_as
from recmodels.data.splits import Split

TEST_ROWS = 20_000
# On generated data the peers get two epochs, and at most this many ratings. Compare their ns_per_rating.
PEER_RATINGS = 1_000_000


def task_for(data_name: str, is_peer: bool) -> Task:
    if data_name == "ml-100k":
        fold = next(folds(recmodels.read(ml100k() / "u1.base"), test=recmodels.read(ml100k() / "u1.test")))
        return Task(fold, _trained_test_rows(fold), rank=15, max_epochs=None)
    n_users, n_items, n_ratings = SHAPES[data_name]
    fraction = min(1, PEER_RATINGS / n_ratings) if is_peer else 1
    data = recmodels.generate(int(n_users * fraction), n_items, int(n_ratings * fraction), side_tables=False)
    fold = next(folds(data, Split(kind="random", test=0.1, validation=0)))
    if is_peer:
        max_epochs = 2
    elif DEVICE.type == "cuda":
        max_epochs = 100
    else:
        max_epochs = 30 if n_ratings <= PEER_RATINGS else 3
    return Task(fold, _trained_test_rows(fold), rank=31, max_epochs=max_epochs)


def _trained_test_rows(fold: Fold) -> Rows:
    """Return about `TEST_ROWS` of the test rows whose user and item both have training rows."""
    test = indexed_as(fold.test, fold.catalogue.users, fold.catalogue.items)
    is_trained = (test.users >= 0) & (test.users < fold.training.n_users) & (test.items >= 0)
    return test[is_trained][:: max(1, len(test) // TEST_ROWS)]


def measure(data_name: str, contender: str) -> tuple[Trial, dict[str, float]]:
    task = task_for(data_name, is_peer=not contender.startswith("recmodels"))
    fit = CONTENDERS[contender]
    # One epoch on a small table keeps each library's imports and compiling out of its time.
    small = next(folds(recmodels.generate(side_tables=False)))
    _, warm_up = timed(lambda: fit(replace(task, fold=small, test=small.training.events[:10], max_epochs=1)))
    trial = fit(task)
    return trial, {
        "ns_per_rating": 1e9 * trial.epoch_seconds / len(task.fold.training.rows),
        "peak_gb": peak_gb(),
        "warm_up_s": warm_up,
    }


def compare(data_name: str, folder: Path) -> list[dict[str, object]]:
    results = {}
    for contender in CONTENDERS:
        try:
            results[contender] = in_fresh_process(measure, data_name, contender)
        except ImportError as error:
            print(f"Skipped {contender}: {error}. Install the `peers` extra.", file=sys.stderr)
    curve = results["recmodels gibbs"][0].curve
    rows: list[dict[str, object]] = []
    for name, (trial, extras) in results.items():
        times = {
            "fit_s": trial.fit_seconds,
            "epoch_s": trial.epoch_seconds,
            "gibbs_to_its_rmse_s": min(
                (seconds for seconds, rmse in curve if rmse <= trial.rmse), default=None
            ),
        }
        rows.append(
            {"data": data_name, "model": name, "epochs": trial.epochs, "rmse": trial.rmse, **times, **extras}
        )
    title = (
        "MovieLens 100K, fold u1" if data_name == "ml-100k" else f"Generated data at the shape of {data_name}"
    )
    show(title, rows)
    plot({name: trial for name, (trial, _) in results.items()}, title, folder / f"{data_name}.png")
    return rows


def plot(trials: dict[str, Trial], title: str, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, trial in trials.items():
        points = trial.curve or [(trial.fit_seconds, trial.rmse)]
        axes.plot(*zip(*points, strict=True), "-" if trial.curve else "o", label=name)
    errors = [trial.rmse for trial in trials.values()]
    axes.set(xscale="log", xlabel="seconds of training", ylabel="test RMSE", title=title)
    axes.set_ylim(min(errors) * 0.99, max(errors) * 1.03)
    axes.legend()
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=120)


def start_up() -> None:
    commands = {
        "recmodels --help": ["-m", "recmodels", "--help"],
        "imports of recommend": ["-c", "import recmodels.cli.commands"],
        "imports of train": ["-c", "import recmodels.cli.train"],
    }
    rows = [
        {
            "step": name,
            "seconds": best_time(lambda words=words: subprocess.check_output([sys.executable, *words])),
        }
        for name, words in commands.items()
    ]
    show("Start-up", rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data",
        nargs="+",
        choices=["ml-100k", *SHAPES],
        default=["ml-100k", "ml-1m", "ml-20m", "netflix"],
        help="all but ml-100k are generated",
    )
    parser.add_argument("--output", type=Path, default=Path("benchmark-results"))
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    results = []
    for data_name in options.data:
        results += compare(data_name, options.output)
        pd.DataFrame(results).to_csv(options.output / "svdpp.csv", index=False)
    start_up()
