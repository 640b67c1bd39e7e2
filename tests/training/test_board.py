"""TensorBoard gets curves and a few results as scalars, the rest as tables, and a row of HParams."""

import json
from contextlib import closing
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams import api_pb2, backend_context, get_experiment

import recmodels
from recmodels.training.board import Board

HYBRID = ["model=hybrid", "data.generate.users=200", "data.generate.items=80", "data.generate.ratings=4000"]


def table(events, name):
    """Return a text table's values by the name in its first column."""
    text = events.Tensors(f"tables/{name}/text_summary")[-1].tensor_proto.string_val[0].decode()
    rows = [line.split("|")[1:3] for line in text.splitlines()[2:]]
    return {key.strip(" `"): float(value) for key, value in rows}


def test_a_run_logs_curves_and_headline_results_as_scalars_and_the_rest_as_tables(command):
    command("train", *HYBRID, "output_dir=run")
    saved = json.loads(Path("run/metrics.json").read_text())
    events = EventAccumulator("run/tensorboard").Reload()
    scalars = set(events.Tags()["scalars"])
    single_points = {tag for tag in scalars if len(events.Scalars(tag)) == 1}
    headline = ["ndcg@10", "recall@10", "hit_rate@10"]
    assert single_points == {
        *(f"test/{name}" for name in headline),
        *(f"test/best_baseline/{name}" for name in headline),
        "val/ndcg@10_final",
        "fit_seconds",
    }
    assert {"weights/loss", "val/ndcg@10"} <= scalars - single_points
    assert "weights/candidate_recall" not in scalars
    best = max(saved["test/popular/ndcg@10"], saved["test/trending/ndcg@10"])
    assert events.Scalars("test/best_baseline/ndcg@10")[0].value == pytest.approx(best)

    assert table(events, "metrics") == pytest.approx(saved, abs=1e-4)
    assert 0 < table(events, "training")["weights/candidate_recall"] <= 1
    assert "signals/links" in table(events, "training")
    model = recmodels.load("run").model
    assert list(table(events, "worth").values()) == pytest.approx(model.worth.tolist(), abs=1e-4)


def test_all_metrics_logs_every_number_of_the_tables_as_a_scalar(command):
    command("train", *HYBRID, "all_metrics=true", "refit=false", "output_dir=run")
    events = EventAccumulator("run/tensorboard").Reload()
    expected = {*table(events, "metrics"), *table(events, "training")}
    expected |= {f"worth/{source}" for source in table(events, "worth")}
    assert len(expected) > 50
    assert expected <= set(events.Tags()["scalars"])


def test_the_hparams_tab_has_a_column_for_every_runs_settings_and_results(tmp_path):
    for name, settings, metrics in (
        ("a", {"model.rank": None, "model.solver": "gibbs"}, {"test/rmse": 0.9}),
        ("b", {"model.rank": 8, "model.counts": True}, {"test/ndcg@10": 0.2}),
    ):
        with closing(Board(tmp_path / name)) as board:
            board.show_result(settings, metrics, "val/rmse", k=10)

    # This asks TensorBoard's own back end what the tab would show.
    runs = EventMultiplexer().AddRunsFromDirectory(str(tmp_path)).Reload()
    context = backend_context.Context(TBContext(data_provider=MultiplexerDataProvider(runs, str(tmp_path))))
    tab = get_experiment.Handler(RequestContext(), context, "", api_pb2.GetExperimentRequest()).run()
    assert {column.name: column.type for column in tab.hparam_infos} == {
        "model.rank": api_pb2.DATA_TYPE_FLOAT64,
        "model.solver": api_pb2.DATA_TYPE_STRING,
        "model.counts": api_pb2.DATA_TYPE_STRING,
    }
    assert {column.name.tag for column in tab.metric_infos} == {"test/rmse", "test/ndcg@10"}
