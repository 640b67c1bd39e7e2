"""`recmodels train`: its config, its fits, its folder, resuming, and its errors."""

import io
import json
from io import StringIO
from pathlib import Path
from typing import get_args

import pandas as pd
import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import recmodels
from recmodels.data.indexed import Cut
from recmodels.models.registry import CONF, recipe
from recmodels.runs import folder as run_folder
from recmodels.training.checkpoints import ChecksummedCheckpointIO
from tests.support import preset_cases

QUICK = "trainer.max_epochs=3"
FRAME = recmodels.generate(users=60, items=40, ratings=900).to_frame()


def metrics(folder):
    return json.loads(Path(folder, "metrics.json").read_text())


def saved_tensors(folder):
    return Path(folder, "model/tensors.safetensors").read_bytes()


def first_stage_progress(checkpoint_folder):
    return torch.load(f"{checkpoint_folder}/model-0.ckpt")["progress"]


@pytest.fixture
def ratings(tmp_path):
    """Write the ratings to a file, and return the argument that names it."""
    FRAME.to_csv(tmp_path / "ratings.csv", index=False)
    return "data.path=ratings.csv"


@pytest.mark.renders_charts
def test_the_demo_fills_a_run_folder_and_shows_results(command):
    printed = command("train", "trainer.max_epochs=15")
    (folder,) = Path("runs").iterdir()
    assert {"model", "metrics.json", "config.yaml", "checkpoints", "tensorboard"} <= {
        path.name for path in folder.iterdir()
    }
    assert metrics(folder)["test/rmse"] < metrics(folder)["test/bias/rmse"]
    assert metrics(folder)["test/ndcg@10"] > metrics(folder)["test/popular/ndcg@10"]
    assert yaml.safe_load((folder / "config.yaml").read_text())["model"]["solver"] == "gibbs"
    assert "Sample recommendations" in printed.out
    assert "Generated" in printed.err

    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("val/rmse")] == [*range(1, 16)]
    assert {"gibbs/loss", "ratings_per_second/gibbs", "test/rmse"} <= set(events.Tags()["scalars"])
    assert {"gibbs/factors.items", "final/items.f"} <= set(events.Tags()["histograms"])
    assert any(tag.startswith("exposure/") for tag in events.Tags()["images"])
    assert "_hparams_/session_start_info" in events.PluginTagToContent("hparams")
    assert " no. " in next(folder.rglob("metadata.tsv")).read_text().splitlines()[1]


@pytest.mark.renders_charts
@pytest.mark.parametrize("name", preset_cases())
def test_every_preset_trains_from_the_command_line(command, name):
    sizes = [f"data.generate.{size}" for size in ("users=80", "items=50", "ratings=1500")]
    command("train", f"model={name}", "trainer.max_epochs=1", "exposure=none", "output_dir=run", *sizes)
    assert recmodels.load("run").name == name


@pytest.mark.parametrize(
    "config",
    [path for group in ("data", "split", "experiment") for path in sorted((CONF / group).glob("*.yaml"))],
    ids=lambda path: path.stem,
)
def test_every_config_composes(command, config):
    composed = yaml.safe_load(command("train", f"{config.parent.name}={config.stem}", "--cfg", "job").out)
    assert config.stem in composed[config.parent.name].values()


@pytest.mark.parametrize("name", ["my ratings (1), new=old.csv", "评分 [~é].csv", "1.10", "it's ${x}.csv"])
def test_any_path_reaches_the_reader(command, name):
    FRAME.to_csv(name, index=False)
    command("train", "model=bias", "exposure=none", f"data.path={name}", "output_dir=out (é), 2")
    assert len(recmodels.load("out (é), 2").catalogue.users) == 60


def test_reader_settings_reach_the_reader(command):
    rows = FRAME.assign(time=FRAME.time.dt.strftime("%d/%m/%Y %H:%M"))
    rows.to_csv("r.csv", index=False, header=["who is", "what", "stars", "on"])
    columns = ["data.columns.user=who is", "data.columns.item=1", "data.columns.time=on"]
    command(
        "train",
        "model=bias",
        "data.path=r.csv",
        *columns,
        "data.time_format=%d/%m/%Y %H:%M",
        "split=last",
        "data.scale=[0,10]",
        "output_dir=run",
    )
    assert recmodels.load("run").catalogue.scale.high == 10


def test_test_rows_are_scored_as_evaluate_scores_them_and_stay_unseen(command):
    FRAME[FRAME.index % 5 > 0].to_csv("train.csv", index=False)
    FRAME[::5].to_csv("test.csv", index=False)
    command("train", "data.path=train.csv", "data.test_path=test.csv", QUICK, "refit=false", "output_dir=run")
    evaluated = pd.read_csv(StringIO(command("evaluate", "run", "test.csv").out)).set_index("metric").value
    assert evaluated.to_dict() == pytest.approx(
        {key: value for key, value in metrics("run").items() if key.startswith("test/")}
    )
    assert not recmodels.load("run").recommend().merge(FRAME[::5], on=["user", "item"]).empty


def test_kfold_gives_mean_and_spread_and_a_model_of_every_row(command, ratings):
    command("train", ratings, "model=bias", "split=kfold", "split.folds=3", "output_dir=run")
    assert 0 < metrics("run")["test/rmse_std"] < metrics("run")["test/rmse"]
    assert recmodels.load("run").catalogue.seen.n_entries == len(FRAME)


@pytest.mark.parametrize("where", [[], ["output_dir=runs"]])
def test_a_sweep_gives_distinct_runs_that_compare_lines_up(command, ratings, where):
    command("train", "-m", ratings, "model=bias,ease", "seed=0,1", "exposure=none", *where)
    table = pd.read_csv(StringIO(command("compare", "runs", "--plot", "compare.png").out))
    assert sorted(zip(table.model, table.seed, strict=True)) == [
        ("bias", 0),
        ("bias", 1),
        ("ease", 0),
        ("ease", 1),
    ]
    assert table["test/ndcg@10"].tolist() == pytest.approx(
        [metrics(run)["test/ndcg@10"] for run in table.run]
    )
    assert Path("compare.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["data.path=absent.csv"], "absent.csv"),
        (["model=svdp"], "Unknown model 'svdp'. Did you mean 'svdpp'"),
        (["model.rnak=3"], "Unknown setting 'rnak'. Did you mean 'rank'"),
        (["model.solver=sgd"], "solver must be 'gibbs' or 'adam'"),
        (["sede=3"], "Did you mean 'seed'"),
        (["data.pth=a.csv"], "Did you mean 'path'"),
        (["trainer.max_epoch=3"], "Did you mean 'max_epochs'"),
        (["trainer.max_epochs=0"], "max_epochs must be above 0"),
        (["trainer.max_time=5m"], "must be DD:HH:MM:SS"),
        (["trainer.limit_train_batches=0"], "limit_train_batches must be above 0"),
        (["trainer.profiler=foo"], "profiler must be 'simple'"),
        (["trainer.logger={_target_: no.Such}"], "Cannot build a callback or a logger"),
        (["trainer.precision=16-mixed"], "must be 32"),
        (["split=future"], "Unknown split"),
        (["ratings.csv"], "ratings.csv"),
        (["seed=0,1"], "multirun"),
        (["resume=true"], "needs the output_dir"),
        (["data.tags_path=tags.csv"], "needs data.path"),
        (["model=ease", "trainer.accelerator=cpu", "trainer.devices=2"], "trains on one device"),
        pytest.param(
            ["trainer.accelerator=gpu"],
            "finds none",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="has a GPU"),
        ),
    ],
)
def test_a_mistake_is_one_message_and_leaves_nothing_behind(command, arguments, message):
    with pytest.raises(SystemExit, match=message):
        command("train", *arguments)
    assert not list(Path().iterdir())


def test_a_failed_job_is_reported_once_and_the_sweep_goes_on(command, ratings, capsys):
    with pytest.raises(SystemExit, match=r"^error: 0-tag_r_crbm: This model needs tags"):
        command("train", "-m", ratings, "model=tag_r_crbm,bias", "output_dir=runs")
    assert "Error executing" not in capsys.readouterr().err
    assert recmodels.load("runs/1-bias").name == "bias"


def test_a_run_on_one_device_saves_whatever_rank_a_launcher_gave_it(command, ratings, monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "3")
    command("train", ratings, "model=bias", "output_dir=run")
    assert recmodels.load("run").name == "bias"


def test_divergence_names_the_epoch_and_saves_no_model(command, ratings):
    with pytest.raises(SystemExit, match=r"diverged in epoch 1 .* Lower model.learning_rate"):
        command("train", ratings, "model.solver=adam", "model.learning_rate=1e30", "output_dir=run")
    assert not Path("run/model").exists()


def test_an_overfitting_stage_stops_early_at_its_best_epoch(command):
    command(
        "train",
        "model.solver=adam",
        "model.penalty=1e-4",
        "model.rank=60",
        "split=random",
        "split.validation=0.1",
        "output_dir=run",
    )
    validated = first_stage_progress("run/checkpoints")
    refitted = first_stage_progress("run/checkpoints/refit")
    assert refitted["epochs"] == validated["kept_epoch"] < validated["epochs"]
    curve = [event.value for event in EventAccumulator("run/tensorboard").Reload().Scalars("val/rmse")]
    assert len(curve) < 40
    assert metrics("run")["val/rmse"] == pytest.approx(min(curve), abs=0.002)
    assert curve[-1] > min(curve) + 0.02


def test_the_tested_fit_goes_on_from_a_validated_one_that_saw_nearly_all_its_rows(command):
    for name, fraction in ("warm", 0.005), ("cold", 0.05):
        command("train", f"split.validation={fraction}", "exposure=none", "refit=false", f"output_dir={name}")
    warm = first_stage_progress("warm/checkpoints/tested")
    cold = first_stage_progress("cold/checkpoints/tested")
    assert warm["epochs"] < cold["epochs"] / 3
    assert metrics("warm")["test/rmse"] == pytest.approx(metrics("cold")["test/rmse"], abs=0.003)


def test_a_finished_run_is_replaced_only_when_asked(command, ratings):
    command("train", ratings, "model=bias", "output_dir=run")
    with pytest.raises(SystemExit, match="holds a finished run"):
        command("train", ratings, "model=ease", "output_dir=run")
    with pytest.raises(SystemExit, match="diverged"):
        command(
            "train",
            ratings,
            "model.solver=adam",
            "model.learning_rate=1e30",
            "output_dir=run",
            "overwrite=true",
        )
    assert recmodels.load("run").name == "bias"
    command("train", ratings, "model=ease", "output_dir=run", "overwrite=true")
    assert recmodels.load("run").name == "ease"


def test_files_that_are_not_a_runs_are_never_replaced(command, ratings):
    Path("config.yaml").write_text("mine")
    with pytest.raises(SystemExit, match="not from a run"):
        command("train", ratings, "output_dir=.", "overwrite=true")
    assert Path("config.yaml").read_text() == "mine"


def test_two_runs_never_write_in_one_folder(command, ratings):
    assert len({run_folder.new_folder(Path("runs"), "svdpp") for _ in range(3)}) == 3
    with (
        run_folder.claimed(Path("run"), resume=False, overwrite=False),
        pytest.raises(SystemExit, match="Another run"),
    ):
        command("train", ratings, "output_dir=run")


@pytest.mark.parametrize("model", ["svdpp", "dgd"])
def test_a_run_cut_short_goes_on_to_the_same_end(command, ratings, model):
    for folder, *arguments in (
        ["whole", "trainer.max_epochs=6"],
        ["cut", QUICK],
        ["cut", "trainer.max_epochs=6", "resume=true"],
    ):
        command("train", ratings, f"model={model}", f"output_dir={folder}", *arguments)
    assert saved_tensors("cut") == saved_tensors("whole")


def test_resume_refuses_changes_by_name(command, ratings):
    command("train", ratings, QUICK, "output_dir=run")
    with pytest.raises(SystemExit, match=r"model.rank was null and is now 4; seed was 0 and is now 1"):
        command("train", ratings, "output_dir=run", "resume=true", "model.rank=4", "seed=1")
    Path("run/checkpoints/model-0.ckpt").write_bytes(b"half")
    with pytest.raises(SystemExit, match=r"model-0.ckpt is damaged"):
        command("train", ratings, "output_dir=run", "resume=true")
    FRAME[1:].to_csv("ratings.csv", index=False)
    with pytest.raises(SystemExit, match=r"the data in data.path has changed"):
        command("train", ratings, "output_dir=run", "resume=true")


@pytest.mark.parametrize("split", ["random", "temporal", "kfold"])
def test_the_saved_model_learns_from_every_row_unless_refit_is_off(command, ratings, split):
    for refit in "true", "false":
        settings = ["model=bias", "exposure=none", f"split={split}", f"refit={refit}"]
        command("train", ratings, *settings, f"output_dir={refit}")
    everything = recmodels.load("true")
    tested = recmodels.load("false")
    pd.testing.assert_frame_equal(everything.predict(FRAME), recmodels.fit("bias", FRAME).predict(FRAME))
    assert tested.catalogue.seen.n_entries == pytest.approx(0.8 * len(FRAME), abs=1)
    assert metrics("true")["test/rmse"] == metrics("false")["test/rmse"]


def test_test_rows_that_were_trained_on_are_counted_and_not_scored(command):
    FRAME[FRAME.index % 5 > 0].to_csv("train.csv", index=False)
    for name, rows in {"clean": FRAME[::5], "mixed": FRAME}.items():
        rows.to_csv(f"{name}.csv", index=False)
        command(
            "train", "model=bias", "data.path=train.csv", f"data.test_path={name}.csv", f"output_dir={name}"
        )
    clean, mixed = (
        {key: value for key, value in metrics(run).items() if "seconds" not in key}
        for run in ("clean", "mixed")
    )
    assert mixed == clean | {"test/overlap_rows": (FRAME.index % 5 > 0).sum()}
    for arguments in (
        ["train", "data.path=train.csv", "data.test_path=train.csv"],
        ["evaluate", "clean", "train.csv"],
    ):
        with pytest.raises(SystemExit, match="test rows are also training rows"):
            command(*arguments)


def test_a_missing_column_names_the_unused_one_that_could_be_it(command):
    FRAME.rename(columns={"rating": "feedback", "time": "when"}).to_csv("r.csv", index=False)
    with pytest.raises(SystemExit, match=r"needs ratings.*feedback.*data.columns"):
        command("train", "data.path=r.csv")
    with pytest.raises(SystemExit, match=r"needs a time column.*when.*data.columns"):
        command("train", "data.path=r.csv", "model=ease", "split=last")


def test_a_checkpoint_with_one_changed_byte_and_an_empty_record_are_refused(command, ratings):
    command("train", ratings, QUICK, "output_dir=run")
    path = Path("run/checkpoints/model-0.ckpt")
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(SystemExit, match=r"model-0.ckpt is damaged"):
        command("train", ratings, "output_dir=run", "resume=true")
    Path("run/checkpoints/run.json").write_text("")
    with pytest.raises(SystemExit, match=r"run.json is damaged"):
        command("train", ratings, "output_dir=run", "resume=true")


def test_a_full_disk_during_a_checkpoint_is_one_message(command, ratings, monkeypatch):
    class FullDisk(io.BytesIO):
        def write(self, content):
            raise OSError(28, "No space left on device")

    save = torch.save
    monkeypatch.setattr(torch, "save", lambda checkpoint, file: save(checkpoint, FullDisk()))
    with pytest.raises(SystemExit, match=r"Cannot write the checkpoint .* No space left"):
        command("train", ratings, QUICK)


def test_fit_seconds_counts_the_parts_before_a_resume(command, ratings):
    command("train", ratings, QUICK, "output_dir=run")
    path = "run/checkpoints/model-0.ckpt"
    checkpoint = ChecksummedCheckpointIO().load_checkpoint(path)
    assert 0 < checkpoint["progress"]["seconds"] < metrics("run")["fit_seconds"]
    checkpoint["progress"]["seconds"] = 5000.0
    ChecksummedCheckpointIO().save_checkpoint(checkpoint, path)
    command("train", ratings, "trainer.max_epochs=4", "output_dir=run", "resume=true")
    assert metrics("run")["fit_seconds"] > 5000


@pytest.mark.parametrize("name", ["svdpp", "crbm", "dgd_paper"])
def test_the_composed_config_shows_every_setting(command, name):
    composed = yaml.safe_load(command("train", f"model={name}", "--cfg", "job").out)
    assert composed["model"].items() >= recipe(name).settings.model_dump().items()
    assert composed["split"]["test"] == 0.2
    assert composed["evaluation"]["k"] == 10


def test_a_data_preset_of_the_users_needs_only_a_path(command):
    FRAME.to_csv("ratings.csv", index=False)
    Path("mine/data").mkdir(parents=True)
    Path("mine/data/shop.yaml").write_text("path: ratings.csv\n")
    command("train", "--config-dir", "mine", "data=shop", "model=bias", "exposure=none", "output_dir=run")
    assert set(recmodels.load("run").recommend().user) <= set(FRAME.iloc[:, 0])


def test_a_data_preset_without_a_path_is_refused(command):
    Path("mine/data").mkdir(parents=True)
    Path("mine/data/shop.yaml").write_text("ordered: true\n")
    with pytest.raises(SystemExit, match="The data preset names no data"):
        command("train", "--config-dir", "mine", "data=shop")


def test_a_preset_in_the_users_folder_trains_and_its_run_replays(command):
    FRAME.to_csv("my ${x}.csv", index=False)
    Path("mine/model").mkdir(parents=True)
    Path("mine/model/narrow.yaml").write_text("name: narrow\nfamily: svdpp\nrank: 2\n")
    chosen = ["--config-dir", "mine", "model=narrow"]
    assert "burn_in: 5" in command("train", *chosen, "--cfg", "job").out
    command("train", *chosen, "data.path=my ${x}.csv", "split=last", "seed=4", QUICK, "output_dir=run")
    command("train", "--config-path", "run", "--config-name", "config", "output_dir=again")
    assert recmodels.load("again").model.factors.users.embedding_dim == 3
    assert saved_tensors("again") == saved_tensors("run")
    assert {path.name for path in Path().iterdir()} == {"my ${x}.csv", "mine", "run", "again"}


def test_callbacks_and_loggers_come_from_the_config(command):
    command(
        "train",
        "+trainer.callbacks.stop._target_=lightning.pytorch.callbacks.EarlyStopping",
        "+trainer.callbacks.stop.monitor=val/rmse",
        "+trainer.callbacks.stop.min_delta=0.01",
        "trainer.logger={_target_: lightning.pytorch.loggers.CSVLogger, save_dir: logs}",
        "output_dir=run",
    )
    logged = pd.read_csv(next(Path("logs").rglob("metrics.csv")))
    shown = EventAccumulator("run/tensorboard").Reload().Scalars("val/rmse")
    assert 3 < len(shown) == logged["val/rmse"].count() - 1 < 30
    assert logged["test/rmse"].max() == pytest.approx(metrics("run")["test/rmse"])


@pytest.mark.parametrize(
    ("choices", "kind"),
    [
        ([], "auto"),
        (["data=ml-100k"], "random"),
        (["data=ml-1m", "split=auto"], "auto"),
        (["experiment=ablation"], "random"),
        (["experiment=rbm_condition", "data=ml-latest-small", "split=kfold"], "kfold"),
    ],
)
def test_only_presets_and_studies_split_at_random_by_default(command, choices, kind):
    assert yaml.safe_load(command("train", *choices, "--cfg", "job").out)["split"]["kind"] == kind


@pytest.mark.parametrize(("split", "cut"), [("auto", "temporal"), ("random", "random")])
def test_the_saved_model_has_weights_for_the_cut_that_was_tested(command, ratings, split, cut):
    printed = command("train", ratings, "model=hybrid", f"split={split}", "output_dir=run").err
    assert get_args(Cut)[recmodels.load("run").model.cut] == cut
    assert ("split=auto is split=temporal" in printed) == (split == "auto")


def test_a_callback_that_needs_a_logger_lives_through_every_fit(command, ratings):
    monitor = "trainer.callbacks=[{_target_: lightning.pytorch.callbacks.LearningRateMonitor}]"
    command("train", ratings, "model.solver=adam", "exposure=none", monitor, QUICK, "output_dir=run")
    assert "refit_seconds" in metrics("run")


@pytest.mark.parametrize(("name", "is_used"), [("ease", False), ("hybrid", True), ("svdpp", True)])
def test_a_run_says_whether_it_learns_from_a_side_table(command, ratings, name, is_used):
    FRAME[["user", "item"]][::3].to_csv("browsed.csv", index=False)
    choices = f"model={name}", "exposure=none", "split=none", "data.events_path=browsed.csv"
    printed = command("train", ratings, QUICK, *choices).err
    assert ("Browsed rows used in training" in printed) == is_used
    assert (f"{name} does not learn from the browsed rows" in printed) != is_used


def test_a_runs_config_that_lacks_newer_keys_repeats_the_run(command, ratings):
    command("train", ratings, "model=hybrid", "split=random", "trainer.logger=false", "output_dir=run")
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    del config["model"]["sources"], config["data"]["ordered"], config["data"]["item_types"]
    del config["all_metrics"]
    Path("run/config.yaml").write_text(yaml.safe_dump(config))
    command("train", "--config-path", "run", "--config-name", "config", "output_dir=again")
    assert metrics("again")["test/ndcg@10"] == metrics("run")["test/ndcg@10"]
