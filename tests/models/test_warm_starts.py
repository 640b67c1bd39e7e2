"""A warm start is shorter than a cold fit, about as good, and keeps the earlier model's coordinates."""

import copy

import numpy as np
import pytest
import torch

import recmodels
from recmodels.data.indexed import Scale
from recmodels.data.preparation import folds, indexed_as
from recmodels.models.earlier import Earlier
from recmodels.models.registry import recipe
from recmodels.training.loop import Loop

ROWS = recmodels.generate(300, 100, 9000, side_tables=False).to_frame()
LOT = np.random.default_rng(0).random(len(ROWS))
NEW = next(folds(recmodels.read(ROWS[LOT > 0.15])))
OLD = next(folds(recmodels.read(ROWS[(LOT > 0.22) & (ROWS.user % 30 > 0) & (ROWS.item % 30 > 0)])))
TEST = indexed_as(recmodels.read(ROWS[LOT <= 0.15]), NEW.catalogue.users, NEW.catalogue.items)
TEST = TEST[(TEST.users >= 0) & (TEST.items >= 0)]
USERS = OLD.catalogue.users.find(NEW.catalogue.users.strings)
ITEMS = OLD.catalogue.items.find(NEW.catalogue.items.strings)


def error(model):
    """RMSE in standardized ratings; for a click model, the mean share of items that outrank a test item."""
    scores = model.score_pairs(TEST.users, TEST.items)
    if model.scores_ratings:
        return (scores - NEW.training.scale.standardize(TEST.ratings)).square().mean().sqrt()
    return (model.score_users(TEST.users) > scores[:, None]).float().mean()


def item_factors(model):
    items = model.tables(Scale())["items"]
    return items["f" if "f" in items else "weights"]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in ("kmeans_svdpp", "tucker", "dgd", "r_crbm", "crbm")),
        ("dpf", {"rank": 6}),
        ("tucker", {"solver": "sgd"}),
        ("dgd", {"predictor": "tucker"}),
    ],
)
def test_a_warm_start_is_short_accurate_and_in_the_same_coordinates(name, settings):
    plan, cold_loop, warm_loop = recipe(name, **settings), Loop(1), Loop(1)
    earlier = Loop(1).train(plan, OLD.training)  # the cold fit's seed, since dpf has local optima
    before = copy.deepcopy(earlier.state_dict())
    cold = cold_loop.train(plan, NEW.training)
    warm = warm_loop.train(plan, NEW.training, earlier=Earlier(earlier, USERS, ITEMS))

    torch.testing.assert_close(earlier.state_dict(), before, atol=0, rtol=0)
    assert sum(done.epochs for done in warm_loop.done.values()) < 0.8 * sum(
        done.epochs for done in cold_loop.done.values()
    )
    assert error(warm) < error(cold) + 0.01
    kept = ITEMS >= 0
    assert torch.cosine_similarity(item_factors(warm)[kept], item_factors(earlier)[ITEMS[kept]]).mean() > 0.9


@pytest.mark.parametrize("name", ["tucker", "dpf", pytest.param("dgd_paper", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(("before", "after"), [(1, 8), (8, 2)])
def test_the_number_of_periods_may_change(name, before, after):
    earlier = Loop().train(recipe(name, periods=before), OLD.training)
    warm = Loop().train(recipe(name, periods=after), NEW.training, earlier=Earlier(earlier, USERS, ITEMS))
    assert error(warm) < error(Loop().train(recipe(name, periods=after), NEW.training)) + 0.05
