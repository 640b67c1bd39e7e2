"""Every Python block and every shell command in the manual runs, or is listed here with the reason why not.

The examples run in this process and in their order on the page, on tiny generated files.
"""

import re
import runpy
import shlex
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path
from string import Template
from types import SimpleNamespace
from urllib.parse import urlsplit

import numpy as np
import pandas as pd
import pytest
import torch
from fastapi.testclient import TestClient
from matplotlib.figure import Figure

import recmodels
from recmodels.cli.arguments import parser
from recmodels.server.app import create_app
from tests.manual import PAGES, blocks, text_of
from tests.support import case
from tests.test_docs import example

# Each pattern is matched at the start of a command.
NOT_RUN = {
    r"pip (install|wheel) ": "It installs packages. tests/runs/test_processes.py installs the wheel.",
    r"make |\.ci/run": "It installs packages, and may run these tests. test_docs.py checks the target.",
    r"python -m benchmarks": "A benchmark takes minutes. test_docs.py checks the suite's name.",
    r"recmodels doctor": "It fits every family, and tests/cli/test_doctor.py does that already.",
    r"torchrun ": "It is for four GPUs. tests/runs/test_processes.py runs it with two processes on the CPU.",
}
# The commands of these pages run in `make test`, and those of the others in `make exhaustive`.
QUICK_PAGES = {"README", "commands", "events", "hybrid", "production", "sasrec", "shop"}

ASSIGNMENT = re.compile(r'(\w+)="(.*)"$')


def commands_to_run(page):
    """Return the page's shell commands, less those in NOT_RUN and those that need a real shell."""
    sources = blocks(page, "sh")
    if page.name == "production.md":
        # tests/server/test_process.py gives every `bash` block of this page to bash, with a real server.
        sources = [source for source in sources if f"```bash\n{source}```" not in text_of(page)]
    lines = [line.strip() for line in "".join(sources).replace("\\\n", " ").splitlines()]
    commands = [line for line in lines if line and not line.startswith("#")]
    return [line for line in commands if not any(re.match(pattern, line) for pattern in NOT_RUN)]


class Shell:
    """Runs the few programs that the manual uses, in this process. Any other program fails the test."""

    def __init__(self, command, cleanup):
        self.command = command
        self.cleanup = cleanup
        self.variables = {}
        self.service = None

    def run(self, line):
        if assignment := ASSIGNMENT.match(line):
            self.variables[assignment[1]] = assignment[2]
            return
        match shlex.split(Template(line).safe_substitute(self.variables), comments=True):
            case ["recmodels", "serve", *arguments]:
                folder = Path(parser().parse_args(["serve", *arguments]).run)
                self.service = self.cleanup.enter_context(TestClient(create_app(folder)))
            case ["curl", "-s", url, "-H", header, "-d", body]:
                headers = dict([header.split(": ")])
                answer = self.service.post(urlsplit(url).path, headers=headers, content=body)
                assert answer.raise_for_status().json()["rows"]
            case ["recmodels", *arguments]:
                self.command(*shortened(arguments))
            case ["python", script, *arguments] if script.endswith(".py"):
                Path(script).write_text(example(Path(script).stem))
                sys.argv = [script, *shortened(arguments)]
                runpy.run_path(script, run_name="__main__")
            case _:
                pytest.fail(f"Teach Shell to run this, list it in NOT_RUN, or label its block `text`: {line}")


def shortened(arguments):
    """Limit a training command to two epochs and one process, and give it the tiny data if it names none."""
    if arguments[0] != "train":
        return arguments
    overrides = ["trainer.max_epochs=2"]
    if "trainer.devices=2" in arguments:
        overrides.append("trainer.devices=1")
    if not any(argument.startswith(("data.path=", "data=", "--config")) for argument in arguments):
        overrides.append("data.path=ratings.csv")
    return [*arguments, *overrides]


@pytest.fixture
def shell(command, monkeypatch):
    monkeypatch.setattr(sys, "argv", sys.argv)  # so that it is restored after a script
    # The studies' figures are still built. Turning them into pixels takes longer than their fits.
    monkeypatch.setattr(Figure, "savefig", lambda figure, path, **options: Path(path).touch())
    with ExitStack() as cleanup:
        yield Shell(command, cleanup)


@pytest.fixture
def files(command, monkeypatch):
    """Fill the working folder with generated tables, under the names that the manual uses."""
    data = recmodels.generate(users=60, items=40, ratings=900)
    ratings = data.to_frame()
    held_out = ratings[::9]
    earlier = ratings.drop(held_out.index)
    items = pd.DataFrame({"item": range(1, 46)})
    films = items.assign(genres=["Comedy", "Drama", "War"] * 15, year=range(1975, 2020))
    tags = earlier[["user", "item"]].assign(tag=np.resize(["funny", "dark", "slow", "long"], len(earlier)))
    trust = pd.DataFrame({"user": range(1, 60), "trusted": range(2, 61)})
    kinds = np.resize(["view", "buy", "cart"], len(ratings))
    tables = {
        "ratings.csv": earlier,
        "pairs.csv": ratings,
        "all_rows.csv": ratings,
        "new_rows.csv": held_out,
        "test.csv": held_out,
        "history.csv": ratings[["item", "rating"]][:5],
        "items.csv": films,
        "movies.csv": films,
        "tags.csv": tags,
        "genome.csv": tags[["item", "tag"]].drop_duplicates().assign(relevance=0.5),
        "trust.csv": trust,
        "shop.csv": ratings.drop(columns="rating").assign(event=kinds),
        "visit.csv": pd.DataFrame({"item": [3, 5], "event": ["view", "cart"]}),
        "products.csv": items.assign(title=["Red mug", "Blue mug", "Tea"] * 15),
        # These stand in for the public data sets that the studies name.
        "ml-100k/u1.base": earlier,
        "ml-100k/u1.test": held_out,
        "ml-latest-small/ratings.csv": earlier,
        "ml-latest-small/tags.csv": tags,
        "filmtrust/ratings.txt": earlier,
        "filmtrust/trust.txt": trust,
        "movietweetings/ratings.dat": earlier,
    }
    for name, table in tables.items():
        Path(name).parent.mkdir(exist_ok=True)
        table.to_csv(name, index=False)
    # `data=ml-latest-small` finds this archive in the cache, and so downloads nothing.
    shutil.make_archive("cache/ml-latest-small", "zip", base_dir="ml-latest-small")
    monkeypatch.setenv("RECMODELS_CACHE", str(Path("cache").resolve()))
    Path("sold_out.txt").write_text("3\n4\n")


@pytest.fixture
def sentence_encoder(monkeypatch):
    """Stand in for sentence-transformers, which would download a model."""
    encoder = SimpleNamespace(encode=lambda texts: np.random.default_rng(0).normal(size=(len(texts), 8)))
    module = SimpleNamespace(SentenceTransformer=lambda name: encoder)
    monkeypatch.setitem(sys.modules, "sentence_transformers", module)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_python_examples_run(page, files, sentence_encoder):
    with torch.enable_grad():
        exec("\n".join(blocks(page, "python")), {"__name__": __name__})


@pytest.mark.parametrize(
    "page",
    [case(page, is_quick=page.stem in QUICK_PAGES) for page in PAGES if commands_to_run(page)],
    ids=lambda page: page.name,
)
def test_shell_examples_run(page, files, shell):
    for line in commands_to_run(page):
        shell.run(line)


@pytest.mark.parametrize(
    "block",
    [
        "```sh\nmake test\nrsync -a runs backup\n```",
        "```\nrsync -a runs backup\n```",
        "```bash\nrsync -a runs backup\n```",
        "- In a list:\n\n  ~~~console\n  rsync -a runs backup\n  ~~~",
        "```\nmodel = recmodels.load('model')\n```",
    ],
)
def test_a_block_that_is_neither_run_nor_listed_fails(block, shell):
    page = Path("new.md")
    page.write_text(block)
    (line,) = commands_to_run(page)
    with pytest.raises(pytest.fail.Exception, match="NOT_RUN"):
        shell.run(line)
