"""Every public call of each family, from Python, the command and HTTP, beside another version.

Settings are the defaults, but only `svdpp` has an exposure model, since that is the same for every family.
The data is generated, or ml-latest-small. `--beside` names a checkout of the other version.
"""

import argparse
import http.client
import json
import logging
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pandas as pd

import recmodels

# Users, items and ratings. No setting or code was tuned on the tall shape.
SHAPES = {
    "small": (600, 400, 30_000),
    "large": (6_040, 3_706, 1_000_000),
    "wide": (10_000, 30_000, 200_000),
    "tall": (20_000, 800, 200_000),
}
REAL = "ml-latest-small"
DEFAULT_MODEL = "svdpp"
MODELS = [
    *(DEFAULT_MODEL, "hybrid", "sasrec", "ease", "ials", "kmeans_svdpp", "r_crbm"),
    *("dpf", "tucker", "dgd", "item_knn", "user_knn", "wpa_fcm"),
]
_SASREC_EPOCHS = 1  # its whole fit would take as long as all the others
Jobs = dict[str, Callable[[], object]]


def seconds(job: Callable[[], object]) -> float | None:
    """Return the best time over a tenth of a second of calls, or None if this version or model lacks it."""
    times: list[float] = []
    while sum(times) < 0.1 or (len(times) < 2 and times[0] < 0.7):  # the first call may load a kernel
        start = time.perf_counter()
        try:
            job()
        except (recmodels.UserError, AttributeError, TypeError, subprocess.CalledProcessError):
            return None
        times.append(time.perf_counter() - start)
    return min(times)


def python_calls(model: "recmodels.Recommender", name: str, test: pd.DataFrame) -> Jobs:
    user = test.user[0]
    item = test.item[0]
    one_pair = test[["user", "item"]][:1]
    history = test[:20].assign(user="new")
    some_users = test.user.unique()[:50]
    return {
        "one pair": lambda: model.predict(one_pair),
        "test pairs": lambda: model.predict(test),
        "one list": lambda: model.recommend(user),
        "50 single lists": lambda: [model.recommend(one) for one in some_users],
        "all lists": model.recommend,
        "history": lambda: model.recommend_from_history(history),
        "explain": lambda: model.recommend(user, explain=3),
        "diversity": lambda: model.recommend(user, diversity=0.3),
        "group": lambda: model.recommend_group(test.user[:4]),
        "groups": model.groups,
        "similar": lambda: model.similar(item),
        "baskets": lambda: model.similar(item, by="baskets"),
        "audience": lambda: model.audience([item]),
        "evaluate": lambda: recmodels.evaluate(model, test),
        "update": lambda: model.update(test[:100]),
        "export": lambda: model.export(f"factors-{name}"),
        "save": lambda: model.save(name),
        "load": lambda: recmodels.load(name),
    }


def commands(name: str, settings: dict[str, object], test: pd.DataFrame) -> Jobs:
    keys = [f"{'' if key == 'exposure' else 'model.'}{key}={value}" for key, value in settings.items()]
    lines = {
        "train": f"train model={name} data.path=train.csv split=random {' '.join(keys)}",
        "one list": f"recommend {name} --user {test.user[0]}",
        "all lists": f"recommend {name} --all",
        "predict": f"predict {name} test.csv",
        "similar": f"similar {name} --item {test.item[0]}",
        "audience": f"audience {name} --item {test.item[0]}",
        "evaluate": f"evaluate {name} test.csv",
        "update": f"update {name} test.csv --output updated-{name}",
        "export": f"export {name} exported-{name}",
    }
    run = partial(subprocess.run, check=True, capture_output=True)
    return {
        f"command {label}": partial(run, [sys.executable, "-m", "recmodels", *line.split()])
        for label, line in lines.items()
    }


@contextmanager
def http_calls(name: str, test: pd.DataFrame) -> Iterator[Jobs]:
    """Serve the saved model from a thread, and yield calls to it. A version with no server yields none."""
    if not (Path(recmodels.__file__).with_name("server").is_dir() and find_spec("uvicorn")):
        yield {}
        return
    import uvicorn

    from recmodels.server.app import create_app

    user = int(test.user[0])
    item = int(test.item[0])
    requests = {
        "one pair": ("predict", {"pairs": [{"user": user, "item": item}]}),
        "one list": ("recommend", {"users": [user]}),
        "history": ("recommend", {"history": test.item[:20].tolist()}),
        "group": ("recommend", {"members": test.user[:4].tolist()}),
        "similar": ("similar", {"item": item}),
    }
    server = uvicorn.Server(uvicorn.Config(create_app(Path(name)), log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        with closing(http.client.HTTPConnection(*listener.getsockname())) as client:

            def post(route: str, body: dict[str, object]) -> None:
                client.request("POST", f"/{route}", json.dumps(body), {"Content-Type": "application/json"})
                with client.getresponse() as response:
                    if response.read() and response.status != 200:
                        raise recmodels.UserError(response.reason)

            try:
                yield {f"HTTP {label}": partial(post, *request) for label, request in requests.items()}
            finally:
                server.should_exit = True
        thread.join()


def measure(name: str, with_commands: bool) -> dict[str, float | None]:
    """Return the seconds of each of a model's calls, on train.csv and test.csv in the current folder."""
    data = recmodels.read("train.csv")
    test = pd.read_csv("test.csv")
    settings: dict[str, object] = {} if name == DEFAULT_MODEL else {"exposure": "none"}
    if name == "sasrec":
        settings["epochs"] = _SASREC_EPOCHS
    models = []
    if (fit := seconds(lambda: models.append(recmodels.fit(name, data, **settings)))) is None:
        return {}
    found = {"fit": fit} | {
        label: seconds(job) for label, job in python_calls(models[-1], name, test).items()
    }
    with http_calls(name, test) as jobs:
        found |= {label: seconds(job) for label, job in jobs.items()}
    jobs = commands(name, settings, test) if with_commands else {}
    return found | {label: seconds(job) for label, job in jobs.items()}


def measure_version(
    checkout: Path, rows: pd.DataFrame, models: list[str], commanded: list[str]
) -> pd.DataFrame:
    """Return the seconds by call and model, measured in a process that imports recmodels from `checkout`."""
    with tempfile.TemporaryDirectory() as folder:
        rows[rows.index % 10 > 0].to_csv(f"{folder}/train.csv", index=False)
        rows[::10].to_csv(f"{folder}/test.csv", index=False)
        line = [sys.executable, "-P", __file__, *models, "--child", *commanded]
        environment = os.environ | {"PYTHONPATH": str(checkout.resolve())}
        return pd.DataFrame(
            json.loads(subprocess.check_output(line, cwd=folder, env=environment)), dtype=float
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--shapes", nargs="+", choices=[*SHAPES, REAL], default=[REAL, *SHAPES])
    parser.add_argument("--beside", type=Path)
    parser.add_argument(
        "--commands", choices=["none", "default", "all"], default="default", help="for which models"
    )
    parser.add_argument("--child", nargs="*", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child is not None:
        logging.disable(logging.WARNING)
        warm = recmodels.fit("svdpp", recmodels.generate(2000, 2000, 100_000), epochs=1)  # loads the kernels
        warm.recommend()
        print(json.dumps({name: measure(name, name in options.child) for name in options.models}))
        return
    commanded = {"none": [], "default": [DEFAULT_MODEL], "all": options.models}[options.commands]
    for shape in options.shapes:
        if shape == REAL:
            rows = recmodels.read(Path(os.environ["RECMODELS_DATA"], REAL, "ratings.csv")).to_frame()
        else:
            rows = recmodels.generate(*SHAPES[shape], side_tables=False).to_frame()
        ours = measure_version(Path(__file__).parents[1], rows, options.models, commanded)
        print(f"\n{shape}: milliseconds\n{(1000 * ours).round(2).to_string(na_rep='')}", flush=True)
        if options.beside:
            theirs = measure_version(options.beside, rows, options.models, [DEFAULT_MODEL][: len(commanded)])
            ratios = (theirs / ours).reindex_like(ours).dropna(how="all").round(1).to_string(na_rep="")
            print(f"\n{shape}: times as fast as {options.beside.name}\n{ratios}", flush=True)


if __name__ == "__main__":
    main()
