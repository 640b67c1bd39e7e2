"""The commands that use a saved model: their columns, their files and their errors."""

import re
import shlex
import sys
from io import StringIO
from pathlib import Path

import pandas as pd
import pytest

import recmodels

FRAME = recmodels.generate(users=60, items=40, ratings=900).to_frame()
# These ids look like a formula, like terminal markup and like a number.
FRAME["item"] = FRAME.item.astype(str).replace({"1": "=SUM(A1)", "2": "[red]\x1b[2Jx", "3": "003"})


@pytest.fixture(scope="module")
def model():
    return recmodels.fit("svdpp", FRAME, epochs=8)


@pytest.fixture
def table(command, model):
    """Save the model in `run`, and return a function that runs a command on it and reads the output."""
    model.save("run/model")

    def run_and_read(name, *arguments):
        printed = command(name, "run", *arguments).out
        return pd.read_csv(StringIO(printed), dtype={"item": str})

    return run_and_read


@pytest.mark.parametrize(
    ("arguments", "columns", "n_rows"),
    [
        ("recommend --user 1 2 --user 3 -k 2", "user,item,score,rank", 6),
        ("recommend --all -k 1 --rank-by rating", "user,item,score,rank", 60),
        ("recommend --user 1 -k 2 --explain", "user,item,score,rank,source,because_1", 2),
        ("recommend --group 1,2 -k 3 --strategy least_misery", "item,score,rank", 3),
        ("similar --item 003 -k 4", "item,score,rank", 4),
    ],
)
def test_lists_have_their_columns(table, arguments, columns, n_rows):
    found = table(*arguments.split())
    assert ",".join(found.columns).startswith(columns)
    assert len(found) == n_rows


def test_escaped_output_feeds_back_as_the_same_ids(command, table):
    command("recommend", "run", "--user", "nobody", "-k", 99, "--output", "lists.csv")
    assert "'=SUM(A1)" in Path("lists.csv").read_text()
    pd.read_csv("lists.csv", dtype=str).assign(user=1).to_csv("pairs.csv", index=False)
    assert table("predict", "pairs.csv").source.tolist() == ["model"] * 40


def test_a_terminal_gets_a_table_in_which_ids_are_only_text(command, table, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    shown = command("recommend", "run", "--user", "nobody", "-k", 99).out
    assert r"[red]\x1b[2Jx" in shown
    assert "\x1b[2J" not in shown


def test_history_candidates_and_exclusions_come_from_files(table, model):
    Path("history.csv").write_text("item,rating\n4,5\n5,1\n")
    Path("candidates.csv").write_text("item\n4\n6\n7\n003\n")
    Path("exclude.txt").write_text("7\n")
    lists = table(
        "recommend", "--history", "history.csv", "--candidates", "candidates.csv", "--exclude", "exclude.txt"
    )
    assert sorted(lists.item) == ["003", "6"]


def test_pairs_may_name_their_columns(table, model):
    Path("pairs.csv").write_text("b,a\n7,1\n")
    predicted = table("predict", "pairs.csv", "--columns", "user=a,item=b")
    expected = model.predict(pd.DataFrame({"user": [1], "item": [7]}))
    assert predicted.score[0] == pytest.approx(expected.score[0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("recommend elsewhere --all", "no saved model in elsewhere"),
        ("predict run absent.csv", "absent.csv"),
        ("recommend run --all --output lists.xlsx", ".csv, .jsonl or .parquet"),
        ("groups run", "finds no groups"),
        ("compare run", "no finished run"),
    ],
)
def test_a_mistake_is_one_message(command, table, arguments, message):
    with pytest.raises(SystemExit, match=message):
        command(*arguments.split())


def advised_arguments(command, *arguments):
    """Return the first setting that the error of a command offers, as a shell would split it."""
    with pytest.raises(SystemExit) as error:
        command(*arguments)
    advice = re.search(r"[sS]et (.*?)(\.( |$)| or )", str(error.value))
    return shlex.split(advice[1])


def test_advice_on_a_history_names_flags_that_work(command, table):
    Path("history.csv").write_text("Book Id,ISBN,My Rating\n4,901,5\n5,902,0\n")
    arguments = ["recommend", "run", "--history", "history.csv", "-k", 99]
    flags = advised_arguments(command, *arguments)
    assert flags == ["--columns", "item=Book Id"]
    printed = command(*arguments, *flags, "--missing", 0)
    assert "Dropped 1 unrated row" in printed.err
    assert {"4", "5"} & set(pd.read_csv(StringIO(printed.out), dtype=str).item) == {"5"}


@pytest.mark.parametrize(
    ("header", "last_line"),
    [
        ("user,item,rating", "9,3,9999\n9,4,-999"),
        ("user,item,rating", "9,3,"),
        ("user,item,Score (x/5)?x", "9,3,4"),
    ],
)
@pytest.mark.parametrize("name", ["train", "evaluate"])
def test_advice_can_be_pasted(command, table, name, header, last_line):
    lines = [f"{user},{item},{2 + (user + item) % 4}" for user in range(1, 9) for item in range(30, 38)]
    Path("a.csv").write_text("\n".join([header, *lines, last_line]))
    arguments = ["model=bias", "data.path=a.csv"] if name == "train" else ["run", "a.csv"]
    printed = command(name, *arguments, *advised_arguments(command, name, *arguments))
    assert "rmse" in (printed.out + printed.err).lower()
