"""A run's output leads with a few metrics beside the best baseline, and prints each note once."""

import json
import logging
import re
from pathlib import Path

import pytest

import recmodels
from recmodels.cli.summary import headline_table
from recmodels.runs.notes import NoteFilter

SMALL = [
    "data.generate.users=60",
    "data.generate.items=40",
    "data.generate.ratings=900",
    "trainer.max_epochs=2",
    "trainer.logger=false",
]


def metrics(folder):
    return json.loads(Path(folder, "metrics.json").read_text())


def test_a_run_prints_five_metrics_and_the_rest_on_request(command):
    brief = command("train", *SMALL, "exposure=ease", "output_dir=brief")
    saved = metrics("brief")
    names = re.findall(r"^ +([a-z]\S*) +\d", brief.out, re.MULTILINE)
    assert names == ["rmse", "mae", "ndcg@10", "recall@10", "hit_rate@10"]
    assert re.search(rf"rmse +{saved['test/rmse']:.4f} +{saved['test/bias/rmse']:.4f} \(biases\)", brief.out)
    assert re.search(r"brief.metrics\.json.*all_metrics=true", brief.err)
    assert "The run took" in brief.err

    full = command("train", *SMALL, "exposure=ease", "output_dir=full", "all_metrics=true")
    for text in "novelty@10", "on validation rows", "trending baseline", "fit_seconds":
        assert text in full.out
        assert text not in brief.out
    assert metrics("full").keys() == saved.keys()


def test_the_headline_has_each_metrics_best_baseline_and_the_split_into_repeats_and_new_items():
    values = {
        "test/ndcg@5": 0.5,
        "test/ndcg@5_std": 0.01,
        "test/popular/ndcg@5": 0.1,
        "test/history/ndcg@5": 0.3,
        "test/repeats/ndcg@5": 0.7,
        "test/new/ndcg@5": 0.2,
        "test/recall@5": 0.6,
        "test/popular/recall@5": 0.4,
        "test/history/recall@5": 0.2,
        "test/ndcg@20": 0.9,
    }
    assert headline_table("mine", values, 5, "test").fillna("").to_dict("list") == {
        "metric": ["ndcg@5", "recall@5"],
        "mine": ["0.5000 +- 0.0100", "0.6000"],
        "best baseline": ["0.3000 (own history)", "0.4000 (popular)"],
        "on repeats": ["0.7000", ""],
        "on new items": ["0.2000", ""],
    }


def test_a_run_still_says_that_it_loses_to_a_baseline(command):
    rows = recmodels.generate(users=60, items=40, ratings=900).to_frame()[["user", "item"]]
    rows.assign(time=1).to_csv("past.csv", index=False)
    rows.assign(time=2).to_csv("again.csv", index=False)
    data = "data.path=past.csv", "data.test_path=again.csv", "repeats=true"
    printed = command("train", "model=popular", *data, "trainer.logger=false")
    assert "popular loses to a baseline" in printed.err
    assert "(own history)" in printed.out


def test_a_run_with_no_held_out_rows_prints_no_table_of_results(command):
    printed = command("train", *SMALL, "model=bias", "exposure=none", "split=none")
    assert "Results" not in printed.out
    assert "Sample recommendations" in printed.out


@pytest.mark.parametrize(
    ("arguments", "n_fits"),
    [(["train"], 3), (["train", "split=kfold", "split.folds=2"], 5), (["tune", "trials=2"], 3)],
    ids=["train", "kfold", "tune"],
)
def test_each_note_is_printed_once(command, arguments, n_fits):
    printed = command(*arguments, *SMALL, "exposure=none").err
    for note in "Generated data", "Tag uses used in training", "Trust links used in training":
        assert printed.count(note) == 1
    assert printed.count("split=auto is") == ("split=kfold" not in arguments)
    assert printed.count("Training svdpp on") == n_fits


def test_the_filter_keeps_warnings_and_a_fits_notes_that_differ_only_in_numbers(caplog, monkeypatch):
    package = logging.getLogger("recmodels")
    monkeypatch.setattr(package, "handlers", [caplog.handler])
    monkeypatch.setattr(package, "propagate", False)
    caplog.set_level(logging.INFO, "recmodels")
    log = logging.getLogger("recmodels.any_module")
    note_filter = NoteFilter()
    with note_filter.for_one_fit():
        for column in 1, 2, 1:
            log.info("Column %d is blank", column)
        log.warning("Out of memory")
    with note_filter.for_one_fit():
        log.info("Column 1,000 is blank")
        log.info("Something new")
        log.warning("Out of memory")
    log.info("Something new")
    assert caplog.messages == [
        "Column 1 is blank",
        "Column 2 is blank",
        "Out of memory",
        "Something new",
        "Out of memory",
        "Something new",
    ]
