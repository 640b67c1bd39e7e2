"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

import recmodels
from docs import make_settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


def example(name):
    """The file in docs/extending.md that registers this model."""
    (source,) = [
        block for block in blocks(ROOT / "docs/extending.md", "python") if f'register("{name}"' in block
    ]
    return source


@pytest.fixture
def files(command, monkeypatch):
    ratings = recmodels.generate(users=60, items=40, ratings=900).to_frame()
    for name, rows in {
        "ratings": ratings.drop(ratings.index[::9]),
        "pairs": ratings,
        "all_rows": ratings,
        "new_rows": ratings[::9],
        "test": ratings[::9],
    }.items():
        rows.to_csv(f"{name}.csv", index=False)
    ratings[["item", "rating"]][:5].to_csv("history.csv", index=False)
    pd.DataFrame(
        {"item": range(1, 46), "genres": ["Comedy", "Drama", "War"] * 15, "year": range(1975, 2020)}
    ).to_csv("items.csv", index=False)
    ratings.drop(columns="rating").assign(event=np.resize(["view", "buy", "cart"], len(ratings))).to_csv(
        "shop.csv", index=False
    )
    Path("visit.csv").write_text("item,event\n3,view\n5,cart\n")
    pd.DataFrame({"item": range(1, 46), "title": ["Red mug", "Blue mug", "Tea"] * 15}).to_csv(
        "products.csv", index=False
    )
    encoder = SimpleNamespace(encode=lambda texts: np.random.default_rng(0).normal(size=(len(texts), 8)))
    monkeypatch.setitem(
        sys.modules, "sentence_transformers", SimpleNamespace(SentenceTransformer=lambda name: encoder)
    )
    Path("sold_out.txt").write_text("3\n4\n")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_python_examples_run(page, files):
    with torch.enable_grad():
        exec("\n".join(blocks(page, "python")), {"__name__": __name__})


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(
            f"docs/{name}.md"
            for name in ("commands", "production", "extending", "events", "hybrid", "shop", "sasrec")
        ),
    ],
)
def test_command_examples_run(page, files, command):
    lines = [
        line
        for block in blocks(ROOT / page, "sh")
        for line in block.splitlines()
        if line.startswith("recmodels ")
    ]
    assert lines
    for line in lines:
        command(
            *shlex.split(line, comments=True)[1:],
            *["trainer.max_epochs=3"] * line.startswith("recmodels train"),
        )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ], anchor


def test_the_settings_page_is_current():
    assert make_settings.PAGE.read_text(encoding="utf-8") == make_settings.page(), (
        "run python -m docs.make_settings"
    )
