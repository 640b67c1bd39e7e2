"""A shop's model on a card: every kind of list, an update, and a fit."""

import numpy as np
import pandas as pd
import pytest

import recmodels
from recmodels.ops import kernels, link_features

ROWS = recmodels.generate(users=300, items=260, ratings=6000).to_frame().drop(columns="rating")
LOG = pd.concat([ROWS, ROWS[::3].assign(time=lambda rows: rows.time + pd.Timedelta(days=1))])
LOG = LOG.assign(event=np.resize(["buy", "view"], len(LOG)))
ITEMS = pd.DataFrame({"item": range(280), "title": [f"Model {item % 9}" for item in range(280)]})
ITEMS["colour"] = np.resize(["red", "blue", "green", "grey"], 280)
CALLS = [
    lambda model: model.recommend([1, 2, "nobody"], include_new=True, explain=1),
    lambda model: model.recommend([1, 2], max_per="colour=3", diversity=0.3),
    lambda model: model.recommend(1, only_seen=True),
    lambda model: model.recommend(1, candidates=[1, 2, "x"], keep_all=True),
    lambda model: model.recommend_from_history(LOG[:9].assign(user=999)),
    lambda model: model.recommend_group([1, 2, 3]),
    lambda model: model.predict(LOG[:9]),
    lambda model: model.similar([1, 2], include_new=True),
    lambda model: model.similar(1, by="baskets"),
    lambda model: model.audience([1, 2], k=5),
]


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["hybrid", "sasrec"])
def test_a_shops_lists_on_cuda_agree_with_the_cpu(name, tmp_path):
    train, test = recmodels.split(recmodels.read(LOG, items=ITEMS, target="buy"), "last")
    options = {"repeats": True, "validation": test, "trainer": {"max_epochs": 1}}
    on_gpu = recmodels.fit(name, train, device="cuda", **options)
    if name == "hybrid":
        on_gpu.model.ranker.trust.fill_(0.5)
    on_gpu = on_gpu.update(LOG[:20].assign(user=500))
    on_gpu.save(tmp_path)
    on_cpu = recmodels.load(tmp_path)
    for call in CALLS:
        np.testing.assert_allclose(
            np.sort(call(on_gpu).score), np.sort(call(on_cpu).score), atol=5e-3, rtol=5e-3
        )
    assert recmodels.evaluate(on_gpu, test) == pytest.approx(recmodels.evaluate(on_cpu, test), abs=0.03)


@pytest.mark.cuda
@pytest.mark.parametrize("users", [[5], [5, "nobody"], list(range(1, 40))], ids=len)
def test_a_batch_of_default_lists_waits_for_the_card_once(users, host_waits, monkeypatch):
    """The PyTorch form of the links waits to size its terms, so stored products stand in for their kernel."""
    model = recmodels.fit(
        "svdpp", recmodels.generate(300, 260, 6000, side_tables=False), epochs=2, device="cpu"
    )
    model.scorer.exposure.ranker.trust.fill_(0.5)
    expected = model.recommend(users)
    model.to("cuda")
    if not kernels.are_enabled():
        stored, plain = [], link_features._products

        def products(*arguments):
            if not stored:
                stored.append(plain(*arguments))
            return stored[0]

        monkeypatch.setattr(link_features, "_products", products)
    model.recommend(users)
    before = host_waits()
    found = model.recommend(users)
    assert host_waits() - before == 1
    np.testing.assert_allclose(found.score, expected.score, atol=5e-3)
