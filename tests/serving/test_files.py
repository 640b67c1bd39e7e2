"""Saved models and exports."""

import errno
import json
from pathlib import Path

import faiss
import numpy as np
import pandas as pd
import pyarrow.parquet
import pytest
import safetensors
from scipy.stats import norm

import recmodels

DATA = recmodels.generate(users=150, items=90, ratings=4000)
FRAME = DATA.to_frame()


@pytest.fixture(scope="module")
def model():
    return recmodels.fit("svdpp", DATA, epochs=15)


@pytest.fixture
def saved(model, tmp_path):
    model.save(tmp_path / "model")
    return tmp_path / "model"


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def read_export(path):
    """Ids, biases and factors, with each format's own library."""
    if path.suffix == ".npz":
        arrays = np.load(path)
        return arrays[path.stem[:-1]], arrays["bias"], arrays["f"]
    if path.suffix == ".safetensors":
        with safetensors.safe_open(path, "np") as file:
            return json.loads(file.metadata()[path.stem[:-1]]), file.get_tensor("bias"), file.get_tensor("f")
    frame = pd.read_parquet(path) if path.suffix == ".parquet" else pd.read_csv(path)
    return frame.iloc[:, 0], frame.bias.to_numpy(), frame.filter(regex=r"^f\d").to_numpy()


@pytest.mark.parametrize("format", ["parquet", "npz", "safetensors", "csv"])
def test_exported_factors_reproduce_predict(model, tmp_path, format):
    model.export(tmp_path, format)
    (users, user_bias, p), (items, item_bias, q) = (
        read_export(tmp_path / f"{name}.{format}") for name in ("users", "items")
    )
    scores = (
        json.loads((tmp_path / "export.json").read_text())["global_mean"]
        + user_bias[:, None]
        + item_bias
        + p @ q.T
    )
    pairs = pd.MultiIndex.from_product([users, items], names=["user", "item"]).to_frame(index=False)
    np.testing.assert_allclose(scores.clip(1, 5).ravel(), model.predict(pairs).score, atol=1e-4)


def test_faiss_gives_the_top_ten_by_rating(model, tmp_path):
    model.export(tmp_path)
    (users, _, p), (items, item_bias, q) = (
        read_export(tmp_path / f"{name}.parquet") for name in ("users", "items")
    )
    index = faiss.IndexFlatIP(q.shape[1] + 1)
    index.add(np.column_stack([q, item_bias]))
    _, ranked = index.search(np.column_stack([p, np.ones(len(p))]), len(items))
    seen, lists = (
        FRAME.groupby("user").item.agg(set),
        model.recommend(rank_by="rating").groupby("user").item.agg(list),
    )
    for user, places in zip(users, ranked, strict=True):
        assert [item for item in items[places] if item not in seen[user]][:10] == lists[user]


def test_the_default_order_can_be_rebuilt_from_the_export(model, tmp_path):
    model.export(tmp_path)
    about, lists = json.loads((tmp_path / "export.json").read_text()), model.recommend(3)
    assert about["relevance_formula"].startswith("exposure + liking * log(")
    # The hybrid's own tests rebuild its score from its tables.
    exposure = model.scorer.exposure(model.user_indices(lists.user), model.item_indices(lists.item)).cpu()
    liked = norm.logcdf(
        (model.predict(lists[["user", "item"]]).score - about["global_mean"]) / about["rating_noise"]
    )
    np.testing.assert_allclose(exposure.numpy() + about["liking"] * liked, lists.score, atol=0.05)


def test_an_index_of_the_retrieval_vectors_finds_the_default_lists(model):
    users, items = (model.factors()[f"retrieval_{side}s"].set_index(side) for side in ("user", "item"))
    found = (users @ items.T).rank(axis=1, ascending=False).stack()
    lists = model.recommend(k=5)
    assert (found[list(zip(lists.user, lists.item, strict=True))] <= len(items) / 2).mean() > 0.8


def test_an_order_by_ease_can_be_rebuilt_from_the_export(tmp_path):
    model = recmodels.fit("svdpp", FRAME, epochs=10, exposure={"name": "ease", "penalty": 100})
    assert model.scorer.exposure.settings.penalty == 100
    model.export(tmp_path)
    about, lists = json.loads((tmp_path / "export.json").read_text()), model.recommend(3)
    history, weights = (
        pd.read_parquet(tmp_path / f"exposure_{name}.parquet") for name in ("history", "weights")
    )
    terms = weights.merge(history[history.user == 3].rename(columns={"item": "from_item"}))
    exposure = (terms.weight * terms.strength).groupby(terms.item).sum()
    # The formula's score, which `predict` would clip to the rating scale.
    user = pd.read_parquet(tmp_path / "users.parquet").set_index("user").loc[3]
    items = pd.read_parquet(tmp_path / "items.parquet").set_index("item").loc[lists.item]
    above_mean = user.bias + items.bias + items.filter(regex=r"^f\d") @ user.filter(regex=r"^f\d")
    liked = norm.cdf(above_mean / about["rating_noise"])
    np.testing.assert_allclose(
        exposure[lists.item].clip(lower=about["min_exposure"]) * liked, lists.score, atol=1e-5
    )


@pytest.mark.parametrize("name", ["manifest.json", "tensors.safetensors", "ids.json"])
@pytest.mark.parametrize("damage", ["truncated", "altered", "missing"])
def test_damage_is_a_clear_error(saved, name, damage):
    path, data = saved / name, (saved / name).read_bytes()
    path.unlink()
    if damage != "missing":
        path.write_bytes(data[: len(data) // 2] if damage == "truncated" else data.replace(b"5", b"6", 1))
    with pytest.raises(recmodels.UserError, match=r"damaged|altered|no saved model"):
        recmodels.load(saved)


def test_a_newer_format_asks_for_an_upgrade(saved):
    (saved / "manifest.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(recmodels.UserError, match=r"format version 99.*Upgrade"):
        recmodels.load(saved)


def test_saving_never_replaces_other_files(model, saved):
    (saved / "notes.txt").write_text("mine")
    with pytest.raises(recmodels.UserError, match="something other than a saved model"):
        model.save(saved)
    assert (saved / "notes.txt").read_text() == "mine"


def test_an_export_replaces_earlier_exports_but_no_other_file(model, tmp_path):
    (tmp_path / "items.csv").write_text("mine")
    for format in "parquet", "npz", "parquet":
        model.export(tmp_path, format)
    with pytest.raises(recmodels.UserError, match=r"items.csv is not from an export"):
        model.export(tmp_path, "csv")
    assert (tmp_path / "items.csv").read_text() == "mine"


def disk_full(*arguments, **options):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_a_full_disk_leaves_the_earlier_model(saved, monkeypatch):
    before = contents(saved.parent)
    monkeypatch.setattr(Path, "write_bytes", disk_full)
    with pytest.raises(OSError, match="No space"):
        recmodels.fit("popular", DATA).save(saved)
    assert contents(saved.parent) == before


def test_a_full_disk_leaves_the_earlier_export(model, tmp_path, monkeypatch):
    model.export(tmp_path)
    before = contents(tmp_path)
    write = pyarrow.parquet.write_table

    def fail_at_items(table, path, **options):
        (disk_full if path.stem == "items" else write)(table, path, **options)

    monkeypatch.setattr(pyarrow.parquet, "write_table", fail_at_items)
    with pytest.raises(OSError, match="No space"):
        recmodels.fit("popular", DATA).export(tmp_path)
    assert contents(tmp_path) == before
