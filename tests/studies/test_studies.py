import json
from pathlib import Path

import pandas as pd
import pytest
import yaml
from matplotlib.figure import Figure

import recmodels
from recmodels.models.registry import CONF
from recmodels.studies import figures
from recmodels.studies.ablation import PARTS
from recmodels.studies.definitions import STUDIES

SMALL = ["data.generate.users=90", "data.generate.items=50", "data.generate.ratings=1800"]
QUICK = ["experiment=filling", "experiment.models=[user_knn]", "experiment.neighbours=[5]"]
GRIDS = {
    "hidden": ["experiment.hidden=[3,6]"],
    "epoch": [],
    "neighbours": ["experiment.neighbours=[3,6]"],
    "clusters": ["experiment.clusters=[1,2]"],
    "size": ["experiment.size=[2,3]", "experiment.clusters=4", "experiment.ours.affinity=0"],
}


@pytest.fixture
def train(command, monkeypatch):
    """Runs on small generated data, unless given a file, and returns what was printed."""
    # Rendering is slow, so it is left to the test on planted tastes.
    monkeypatch.setattr(Figure, "savefig", lambda figure, path, dpi: path.touch())

    def run(*arguments, folder="out"):
        data = [] if any(argument.startswith("data.path") for argument in arguments) else SMALL
        return command("train", *data, "trainer.max_epochs=2", f"output_dir={folder}", *arguments)

    return run


@pytest.fixture
def ratings():
    return recmodels.generate(90, 50, 1800, side_tables=False).to_frame()


def results(folder="out"):
    (path,) = Path(folder).glob("*.csv")
    return pd.read_csv(path)


def test_every_study_has_a_config_and_an_entry_in_the_manual():
    assert {path.stem for path in (CONF / "experiment").glob("*.yaml")} == set(STUDIES)
    manual = (CONF.parent / "docs" / "studies.md").read_text(encoding="utf-8")
    assert [name for name in STUDIES if f"experiment={name} " not in manual] == []


def test_the_ablation_measures_each_part_as_two_runs_would(train):
    train("experiment=ablation")
    table = results().set_index(["model", "part"])
    assert list(table.index) == [(model, part) for model, parts in PARTS.items() for part in parts]
    assert Path("out/ablation_loss.png").exists()
    row = table.loc["wpa_fcm", "all filling"]
    for column, method in ("whole", "filled"), ("without", "user"):
        choices = "model=wpa_fcm", f"model.method={method}", "split=random", "exposure=none"
        train(*choices, "trainer.logger=false", folder=method)
        assert row[column] == pytest.approx(
            json.loads(Path(method, "metrics.json").read_bytes())["test/rmse"]
        )
    assert row.loss == pytest.approx(100 * (row.without / row.whole - 1))


@pytest.mark.parametrize("name", [name for name in STUDIES if name != "ablation"])
def test_writes_a_table_figures_and_its_config(train, name):
    study = STUDIES[name]
    printed = train(f"experiment={name}", *GRIDS[study.axis])
    table, config = results(), yaml.safe_load(Path(f"out/{name}.yaml").read_bytes())

    assert config["skipped"] == []
    assert config["split"]["kind"] == ("temporal" if study.is_group_study else "random")
    assert set(table.version) == {"paper", "ours"}
    assert study.is_group_study or set(config["experiment"]["models"]) <= set(table.model)
    assert (table.groupby(["version", "model"])[study.axis].nunique() == 2).all()
    assert table[list(study.metrics)].notna().all(axis=None)
    assert table.rmse.between(0.3, 2).all()
    assert {path.stem for path in Path("out").glob("*.png")} == {f"{name}_{key}" for key in study.metrics}
    assert table.model[0] in printed.out
    assert "100%" in printed.err


@pytest.mark.parametrize(
    ("study", "run"),
    [
        ("rbm_comparison experiment.models=tag_r_crbm experiment.versions=paper", "tag_r_crbm_paper"),
        ("rbm_comparison experiment.models=r_crbm_trust experiment.versions=ours", "r_crbm_trust"),
        (
            "filling experiment.models=filled_knn experiment.versions=ours experiment.neighbours=[2,9]",
            "filled_knn model.neighbours=9",
        ),
        (
            "filling experiment.models=kmeans_svdpp experiment.versions=paper experiment.neighbours=[2,9]",
            "kmeans_svdpp_paper model.neighbours=9",
        ),
    ],
)
def test_the_last_point_of_one_fit_is_what_a_run_measures(train, study, run):
    train(*f"experiment={study} seed=3".split())
    train(*f"model={run} seed=3 split=random exposure=none trainer.logger=false".split(), folder="run")
    first, last = results().iloc[0], results().iloc[-1]
    metrics = json.loads(Path("run/metrics.json").read_bytes())
    assert [last.rmse, last.mae, last.bias_rmse] == pytest.approx(
        [metrics["test/rmse"], metrics["test/mae"], metrics["test/bias/rmse"]], abs=1e-6
    )
    assert abs(first.rmse - last.rmse) > 1e-5


def test_a_baseline_takes_the_papers_settings_but_stays_itself():
    config = yaml.safe_load((CONF / "experiment" / "rbm_comparison.yaml").read_bytes())["experiment"]
    arms, _ = STUDIES["rbm_comparison"].plan(config | {"paper": {"gibbs_steps": 3}})
    settings = {str(arm): arm.recipe().settings for arm in arms}
    paper, ours = settings["rbm (paper)"], settings["rbm (ours)"]
    assert (paper.visible, paper.condition, paper.pseudo_ratings) == ("softmax", "none", "none")
    assert (paper.hidden, paper.baseline, paper.gibbs_steps) == (90, False, 3)
    assert (ours.baseline, ours.gibbs_steps) == (True, 1)


def test_found_groups_beat_random_ones_on_planted_tastes(command):
    options = ["experiment.versions=ours", "experiment.size=8", "experiment.strategies=average"]
    command("train", "experiment=group_size", *options, "trainer.max_epochs=15", "output_dir=out")
    table = results().set_index("model")
    assert table.gain.to_numpy() == pytest.approx(100 * (table.ndcg / table.ndcg["random"] - 1))
    assert table.gain["dgd"] > 0.5
    assert table.list_ndcg["dgd"] > 1.2 * table.list_ndcg["random"]
    assert table.rmse["dgd"] < table.rmse["random"]
    assert table.users.nunique() == table.groups.nunique() == 1
    assert Path("out/group_size_gain.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("held_out", ["data.test_path=test.csv", "split=random"])
def test_groups_on_clicks_and_on_another_split(train, ratings, held_out):
    clicks = ratings.drop(columns="rating")
    clicks[clicks.index % 5 > 0].to_csv("clicks.csv", index=False)
    clicks[::5].to_csv("test.csv", index=False)
    options = ["experiment.versions=ours", "experiment.size=[2,500]", "experiment.strategies=average"]
    printed = train("experiment=group_size", "data.path=clicks.csv", held_out, *options)
    assert "Skipped dgd (ours) at size=500" in printed.err
    assert "rmse" not in results()
    assert results().ndcg.between(0, 0.99).all()
    kind = yaml.safe_load(Path("out/group_size.yaml").read_bytes())["split"]["kind"]
    assert kind == ("random" if held_out == "split=random" else "auto")


def test_kfold_keeps_each_fold_and_prints_their_mean(train):
    printed = train(*QUICK, "experiment.versions=ours", "split=kfold", "split.folds=3")
    assert list(results().fold) == [1, 2, 3]
    assert results().mae.nunique() == 3
    assert f"{results().mae.mean():.4f}" in printed.out


def test_skips_what_the_data_cannot_support_and_says_so(train, ratings):
    ratings.to_csv("plain.csv", index=False)
    models = "experiment.models=[r_crbm,tag_r_crbm,r_crbm_trust]"
    printed = train("experiment=rbm_comparison", models, "data.path=plain.csv")
    assert set(results().model) == {"r_crbm"}
    assert "Skipped tag_r_crbm (paper), tag_r_crbm (ours): This model needs tags" in printed.err
    assert len(yaml.safe_load(Path("out/rbm_comparison.yaml").read_bytes())["skipped"]) == 2

    with pytest.raises(SystemExit, match=r"(?s)Nothing in this study.*data\.tags_path"):
        train("experiment=rbm_condition", "experiment.models=r_crbm_c", "data.path=plain.csv", folder="none")
    assert not Path("none").exists()
    with pytest.raises(SystemExit, match=r"(?s)Nothing in this study.*Set experiment\.clusters from 1 to 90"):
        train("experiment=cluster_count", "experiment.clusters=91", folder="none")


def test_never_replaces_a_study_or_a_run_unless_asked(train):
    train(*QUICK)
    before = results()
    with pytest.raises(SystemExit, match="finished filling study"):
        train(*QUICK, "seed=1")
    assert results().equals(before)
    train(*QUICK, "seed=1", "overwrite=true")
    assert not results().equals(before)

    train("model=bias", "exposure=none", "trainer.logger=false", folder="run")
    with pytest.raises(SystemExit, match="finished run"):
        train(*QUICK, folder="run")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.rank=3", "chooses its own models"),
        ("model=ease", "chooses its own models"),
        ("trainer.devices=2", "one device"),
        ("trainer.accelerator=tpu", "auto, cpu, cuda"),
        ("resume=true", "no checkpoints"),
        ("evaluation.k=5", "evaluation"),
        ("split=none", "needs test rows"),
        ("experiment.neighbors=[3]", "Did you mean 'neighbours'"),
        ("experiment.neighbours=[0,2]", "whole numbers"),
        ("experiment.neighbours=[]", "is empty"),
        ("experiment.models=[r_crbm]", "experiment.models"),
        ("experiment.ours.hidden=3", "Unknown setting in experiment.ours"),
        ("experiment.ours=3", "holds model settings"),
        ("experiment.ours.neighbours=3", "Set experiment.neighbours"),
        ("experiment.paper.damping=-1", "damping must be at least 0"),
        ("experiment.paper.damping=1 experiment.versions=ours", "not in experiment.versions"),
    ],
)
def test_refuses_what_it_cannot_honour_before_writing(train, overrides, message):
    with pytest.raises(SystemExit, match=message):
        train("experiment=filling", *overrides.split())
    assert not Path("out").exists()


def test_each_line_is_drawn_in_its_panel_and_summarized_at_its_end():
    rows = [
        {"fold": fold, "version": version, "model": model, "epoch": epoch, "rmse": level + fold / epoch}
        for fold in (1, 3)
        for version, epochs in (("paper", 70), ("ours", 30))
        for model, level in (("a", epochs), ("b", epochs + 1))
        for epoch in range(1, epochs + 1)
    ]
    means = figures.mean_over_folds(pd.DataFrame(rows), "epoch")
    paper, ours = figures.draw_lines(means, "epoch", "rmse", "title").axes
    assert [line.get_ydata()[0] for panel in (paper, ours) for line in panel.lines] == [72, 73, 32, 33]
    assert [line.get_color() for line in paper.lines] == [line.get_color() for line in ours.lines]
    table = figures.summary(means, "epoch", "rmse").set_index(["version", "model"])
    assert table.loc[("ours", "b"), "epoch=30"] == pytest.approx(31 + 2 / 30)
    assert table.loc[("paper", "a"), "epoch=70"] == pytest.approx(70 + 2 / 70)
