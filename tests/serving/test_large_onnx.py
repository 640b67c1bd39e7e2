"""ONNX export of weights that are too large for one file."""

import json

import numpy as np
import pandas as pd
import pytest

import recmodels
from recmodels.serving import onnx_graph

onnxruntime = pytest.importorskip("onnxruntime")


@pytest.fixture
def model(monkeypatch):
    """Its weights count as too large."""
    monkeypatch.setattr(onnx_graph, "_MAX_INLINE_BYTES", 1000)
    data = recmodels.generate(users=90, items=60, ratings=1800)
    return recmodels.fit("ials", data, rank=32, trainer={"max_epochs": 1})


def test_large_weights_go_beside_the_graph_and_leave_with_it(model, tmp_path):
    folder = tmp_path / "export"
    model.export(folder, "onnx")
    assert {"model.onnx", "model.onnx.data"} <= json.loads((folder / "export.json").read_text())[
        "files"
    ].keys()
    assert (folder / "model.onnx").stat().st_size < 4 * 32 * 90 < (folder / "model.onnx.data").stat().st_size
    assert b"recmodels/" not in (folder / "model.onnx").read_bytes()

    folder = folder.rename(tmp_path / "moved")
    rows = np.arange(60)
    (scores,) = onnxruntime.InferenceSession(folder / "model.onnx").run(None, {"users": rows, "items": rows})
    pairs = {side: pd.read_parquet(folder / f"{side}s.parquet")[side][:60] for side in ("user", "item")}
    np.testing.assert_allclose(scores, model.predict(pd.DataFrame(pairs)).score, atol=1e-4)

    model.export(folder, "parquet")
    assert not list(folder.glob("model.onnx*"))


def test_someone_elses_file_of_that_name_is_kept(model, tmp_path):
    (tmp_path / "model.onnx.data").write_text("mine")
    with pytest.raises(recmodels.UserError, match="not from an export"):
        model.export(tmp_path, "onnx")
    assert (tmp_path / "model.onnx.data").read_text() == "mine"
