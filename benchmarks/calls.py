"""Every public call of each family at default settings, from Python and the command, beside another version.

The data is generated, or ml-latest-small. `--beside` names a checkout of that version.
"""

import argparse
import json
import logging
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import pandas as pd

import recmodels

SHAPES = {"small": (600, 400, 30_000), "large": (6_040, 3_706, 1_000_000), "wide": (20_000, 30_000, 300_000)}
REAL = "ml-latest-small"
MODELS = [
    "svdpp",
    "hybrid",
    "ease",
    "ials",
    "kmeans_svdpp",
    "r_crbm",
    "dpf",
    "tucker",
    "dgd",
    "item_knn",
    "user_knn",
    "wpa_fcm",
]


def seconds(job: Callable[[], object]) -> float | None:
    """The best of the calls that fit in a fifth of a second. None if the version or the model lacks it."""
    times: list[float] = []
    while sum(times) < 0.2 or (len(times) < 2 and times[0] < 1):  # the first call may load a kernel
        start = time.perf_counter()
        try:
            job()
        except (recmodels.UserError, AttributeError, subprocess.CalledProcessError):
            return None
        times.append(time.perf_counter() - start)
    return min(times)


def calls(name: str, with_command: bool) -> dict[str, float | None]:
    """On the files in the current folder."""
    data, test, models = recmodels.read("train.csv"), pd.read_csv("test.csv"), []
    if (fit := seconds(lambda: models.append(recmodels.fit(name, data)))) is None:
        return {}
    model, user, history = models[-1], test.user[0], test[:20].assign(user="new")
    one_pair = test[["user", "item"]][:1]
    jobs = {
        "one pair": lambda: model.predict(one_pair),
        "test pairs": lambda: model.predict(test),
        "one list": lambda: model.recommend(user),
        "all lists": model.recommend,
        "history": lambda: model.recommend_from_history(history),
        "explain": lambda: model.recommend(user, explain=3),
        "explain 10": lambda: model.recommend(test.user.unique()[:10], explain=3),
        "group": lambda: model.recommend_group(test.user[:4]),
        "groups": model.groups,
        "similar": lambda: model.similar(test.item[0]),
        "evaluate": lambda: recmodels.evaluate(model, test),
        "update": lambda: model.update(test[:100]),
        "export": lambda: model.export(f"factors-{name}"),
        "save": lambda: model.save(name),
        "load": lambda: recmodels.load(name),
    }
    commands = {
        "train": f"train model={name} data.path=train.csv split=random",
        "one list": f"recommend {name} --user {user}",
        "all lists": f"recommend {name} --all",
        "predict": f"predict {name} test.csv",
        "similar": f"similar {name} --item {test.item[0]}",
        "evaluate": f"evaluate {name} test.csv",
        "update": f"update {name} test.csv --output updated-{name}",
        "export": f"export {name} exported-{name}",
    }
    for label, words in commands.items() if with_command else ():
        line = [sys.executable, "-m", "recmodels", *words.split()]
        jobs[f"command {label}"] = lambda line=line: subprocess.run(line, check=True, capture_output=True)
    return {"fit": fit} | {label: seconds(job) for label, job in jobs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--shapes", nargs="+", choices=[*SHAPES, REAL], default=list(SHAPES))
    parser.add_argument("--beside", type=Path)
    parser.add_argument("--no-command", action="store_true")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        logging.disable(logging.WARNING)
        recmodels.fit("svdpp", recmodels.generate(), epochs=1)  # loads Lightning and the kernels
        print(json.dumps({name: calls(name, not options.no_command) for name in options.models}))
        return
    for shape in options.shapes:
        if shape == REAL:
            data = recmodels.read(Path(os.environ["RECMODELS_DATA"], REAL, "ratings.csv"))
        else:
            data = recmodels.generate(*SHAPES[shape], side_tables=False)
        rows, tables = data.to_frame(), []
        for version in filter(None, (Path(__file__).parents[1], options.beside)):
            with tempfile.TemporaryDirectory() as folder:
                rows[rows.index % 10 > 0].to_csv(f"{folder}/train.csv", index=False)
                rows[::10].to_csv(f"{folder}/test.csv", index=False)
                line = [
                    sys.executable,
                    "-P",
                    __file__,
                    "--child",
                    *options.models,
                    *["--no-command"] * options.no_command,
                ]
                printed = subprocess.check_output(
                    line, cwd=folder, env=os.environ | {"PYTHONPATH": str(version.resolve())}
                )
            tables.append(pd.DataFrame(json.loads(printed), dtype=float))
        print(f"\n{shape}: milliseconds\n{(1000 * tables[0]).round(1).to_string(na_rep='')}")
        if options.beside:
            ratios = (tables[1] / tables[0]).round(1).to_string(na_rep="")
            print(f"\n{shape}: times as fast as {options.beside.name}\n{ratios}")


if __name__ == "__main__":
    main()
