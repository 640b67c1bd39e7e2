"""SVD++ beside its peers, each in a fresh process: time per epoch, time to an RMSE, and memory."""

import argparse
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pandas as pd
import torch
from matplotlib.figure import Figure

import recmodels
from benchmarks.contenders import CONTENDERS, Task, Trial
from benchmarks.harness import DEVICE, SHAPES, best_time, in_fresh_process, ml100k, peak_gb, show, timed
from recmodels.data.preparation import folds, indexed_as
from recmodels.data.splits import Split
from recmodels.models.svdpp.regression import CONJUGATE_GRADIENT_STEPS

TEST_ROWS = 20_000
# On generated data the peers get few epochs and, past this size, a share of the users; compare ns_per_rating.
PEER_RATINGS = 1_000_000
# How often an epoch gathers a factor row per rating.
GATHERS = {"recmodels gibbs": 2 * (1 + 2 * CONJUGATE_GRADIENT_STEPS), "recmodels adam": 5}


def task_for(data_name: str, is_peer: bool) -> Task:
    if data_name == "ml-100k":
        fold = next(folds(recmodels.read(ml100k() / "u1.base"), test=recmodels.read(ml100k() / "u1.test")))
        rank, max_epochs = 15, None
    else:
        n_users, n_items, n_ratings = SHAPES[data_name]
        part = min(1, PEER_RATINGS / n_ratings) if is_peer else 1
        data = recmodels.generate(int(n_users * part), n_items, int(n_ratings * part), side_tables=False)
        fold = next(folds(data, Split(kind="random", test=0.1, validation=0)))
        rank, max_epochs = (
            31,
            2 if is_peer else 100 if DEVICE.type == "cuda" else 30 if n_ratings <= PEER_RATINGS else 3,
        )
    test = indexed_as(fold.test, fold.catalogue.users, fold.catalogue.items)
    trained = (test.users >= 0) & (test.users < fold.training.n_users) & (test.items >= 0)
    return Task(fold, test[trained][:: max(1, len(test) // TEST_ROWS)], rank, max_epochs)


def measure(data_name: str, contender: str) -> tuple[Trial, dict[str, float]]:
    task, fit = task_for(data_name, is_peer=contender not in GATHERS), CONTENDERS[contender]
    small = next(folds(recmodels.generate(side_tables=False)))
    _, warm_up = timed(lambda: fit(replace(task, fold=small, test=small.training.events[:10], max_epochs=1)))
    trial, n_ratings = fit(task), len(task.fold.training.rows)
    extras = {
        "ns_per_rating": 1e9 * trial.epoch_seconds / n_ratings,
        "peak_gb": peak_gb(),
        "warm_up_s": warm_up,
    }
    if contender in GATHERS:
        traffic = GATHERS[contender] * n_ratings * (task.rank + 1) * 4
        extras["x_floor"] = trial.epoch_seconds / (traffic / bandwidth())
    return trial, extras


def bandwidth() -> float:
    """Bytes a second that a plain copy reads and writes."""
    source, target = torch.ones(2, 2**26, device=DEVICE)
    return 2 * source.nbytes / best_time(lambda: target.copy_(source))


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
