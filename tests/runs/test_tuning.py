"""Tests validation, tuning and the comparison of runs, through the command."""

import json
from io import StringIO
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import recmodels
from recmodels.evaluation.significance import paired_interval
from recmodels.runs import tuning

FRAME = recmodels.generate(users=150, items=100, ratings=4000).to_frame().sort_values("time")


def metrics(run):
    return json.loads(Path(run, "metrics.json").read_text())


@pytest.mark.parametrize("model", ["svdpp", "ials"])
def test_other_test_rows_change_neither_the_validation_nor_the_tuners_choice(command, model):
    past, future = recmodels.split(FRAME, "temporal")
    changed = future.assign(item=future.item.to_numpy()[::-1] + 7, rating=6 - future.rating)
    for name, rows in ("a", future), ("b", changed):
        pd.concat([past, rows]).to_csv(f"{name}.csv", index=False)
        command(
            "tune",
            f"model={model}",
            f"data.path={name}.csv",
            "split=temporal",
            "trials=4",
            "model.epochs=4",
            "refit=false",
            f"output_dir={name}",
        )
    first, second = (pd.Series(metrics(f"{name}/best")) for name in "ab")
    assert first["test/ndcg@10"] != second["test/ndcg@10"]
    pd.testing.assert_series_equal(first.filter(like="val/"), second.filter(like="val/"))
    test_keys = first.filter(regex="^test/[^/]*$").index
    assert {key.replace("test/", "val/") for key in test_keys} <= set(first.index)
    assert Path("a/trials.csv").read_text() == Path("b/trials.csv").read_text()
    assert len(EventAccumulator("a/best/tensorboard").Reload().Scalars("val/ndcg@10")) > 1


def test_tuning_leaves_a_poor_start_and_goes_on_after_a_stop(command, monkeypatch):
    FRAME[["user", "item"]].to_csv("clicks.csv", index=False)
    arguments = (
        "tune",
        "model=ease",
        "model.penalty=0.001",
        "data.path=clicks.csv",
        "trials=6",
        "fixed=[model.counts]",
        "output_dir=t",
    )
    real_report = tuning.report
    calls = []

    def interrupted(*given, **options):
        calls.append(1)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return real_report(*given, **options)

    monkeypatch.setattr(tuning, "report", interrupted)
    with pytest.raises(SystemExit):
        command(*arguments)
    printed = command(*arguments).err
    assert "Trial 4 of 6" in printed
    assert "Trial 3 of" not in printed

    trials = pd.read_csv("t/trials.csv")
    assert trials["model.penalty"][:2].tolist() == [0.001, 400]  # the given value, and then the default
    assert len(trials) == 6
    assert "model.counts" not in trials
    best = trials.loc[trials["val/ndcg@10"].idxmax()]
    assert best["val/ndcg@10"] > 1.2 * trials["val/ndcg@10"][0]
    best_config = yaml.safe_load(Path("t/best/config.yaml").read_text())
    assert best_config["model"]["penalty"] == pytest.approx(best["model.penalty"])
    assert metrics("t/best")["val/ndcg@10"] == pytest.approx(best["val/ndcg@10"])
    events = EventAccumulator("t/search/tensorboard/trial-0").Reload()
    assert "_hparams_/session_start_info" in events.PluginTagToContent("hparams")
    assert "val/ndcg@10_final" in events.Tags()["scalars"]
    with pytest.raises(SystemExit, match="seed was 0"):
        command(*arguments, "seed=1")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("split=none", "needs validation rows"),
        ("objective=test/rmse", "chosen on validation rows"),
        ("model=bias objective=val/ndgc@10 exposure=none", "objective 'val/ndgc@10'"),
        ("model=popular", "no setting left"),
        ("trials=0", "trials must be"),
        ("fixed=[rank]", "searched setting 'rank'"),
    ],
)
def test_mistakes_in_tuning_are_named(command, arguments, message):
    with pytest.raises(SystemExit, match=message):
        command("tune", *arguments.split())


def test_train_returns_its_objective(command, monkeypatch):
    from recmodels.cli import train

    real_train = train.train
    returned = []
    monkeypatch.setattr(train, "train", lambda *given: returned.append(real_train(*given)))
    command("train", "-m", "model=bias,ease", "exposure=none", "hydra/sweeper=basic", "output_dir=s")
    assert returned == [metrics("s/0-bias")["val/rmse"], metrics("s/1-ease")["val/ndcg@10"]]


def test_the_exposures_settings_can_be_swept(command):
    command(
        "train",
        "-m",
        "model=bias",
        "exposure.liking=0.0,3.0",
        "refit=false",
        "split.validation=0",
        "output_dir=s",
    )
    first, second = sorted(Path("s").iterdir())
    assert recmodels.load(second).scorer.exposure.settings.liking == 3
    assert metrics(first)["test/ndcg@10"] != metrics(second)["test/ndcg@10"]


def test_compare_judges_only_runs_with_the_same_test_rows(command):
    for name, settings in {
        "good": "model=ease",
        "twin": "model=ease model.penalty=401",
        "poor": "model=popular",
        "other": "model=ease split=last",
    }.items():
        command("train", *settings.split(), "refit=false", "split.validation=0", f"output_dir=runs/{name}")
    printed = command("compare", "runs")
    table = pd.read_csv(StringIO(printed.out)).set_index("run").rename(lambda run: run.removeprefix("runs/"))
    verdicts = table["ndcg@10_verdict"]
    assert {verdicts.good, verdicts.twin} == {"best", "not clear"}
    assert verdicts.poor == "worse"
    assert pd.isna(verdicts.other)
    assert table["ndcg@10_low"].poor < table["ndcg@10_gap"].poor < table["ndcg@10_high"].poor < 0
    assert table.test_set.other != table.test_set.good
    assert "different rows" in printed.err
    assert not list(Path().glob("*.png"))


@pytest.mark.parametrize("metric", ["rmse", "ndcg@10"])
def test_equal_models_differ_one_time_in_twenty_and_a_planted_difference_is_found(metric):
    random = np.random.default_rng(0)
    users = pd.DataFrame({"user": range(150), "rows": np.arange(150) % 9 + 1})

    def is_significant(gap):
        common = random.gamma(2, size=150)
        first = users.assign(**{metric: common + gap + random.random(150)})
        second = users.assign(**{metric: common + random.random(150)})
        low, high = paired_interval(first, second, metric)
        return low > 0 or high < 0

    assert 0.025 < np.mean([is_significant(0) for _ in range(400)]) < 0.09
    assert np.mean([is_significant(0.2) for _ in range(20)]) > 0.9


def test_trials_write_no_events_when_the_logger_is_off(command):
    FRAME.to_csv("ratings.csv", index=False)
    keys = "model=bias data.path=ratings.csv exposure=none trials=2 trainer.logger=false output_dir=search"
    command("tune", *keys.split())
    assert len(pd.read_csv("search/trials.csv")) == 2
    assert not list(Path("search").rglob("events.out.*"))
