import numpy as np
import pandas as pd
import pytest

from recmodels.data import generator
from recmodels.data.generator import generate, generate_with_truth
from recmodels.errors import UserError


@pytest.fixture(scope="module")
def demo():
    return generate_with_truth()


def test_the_seed_decides_everything(demo):
    again = generate()
    pd.testing.assert_frame_equal(again.to_frame(), demo[0].to_frame())
    pd.testing.assert_frame_equal(again.tags, demo[0].tags)
    pd.testing.assert_frame_equal(generate(side_tables=False).to_frame(), again.to_frame())
    assert not generate(seed=1).to_frame().equals(again.to_frame())
    assert "Generated" in repr(again)


@pytest.mark.parametrize("shape", [(1, 1, 1), (20, 20, 400), (600, 400, 30_000), (3000, 9000, 12_000)])
def test_pairs_are_distinct_and_about_as_many_as_asked(monkeypatch, shape):
    monkeypatch.setattr(generator, "_BATCH_SIZE", 5000)
    data, truth = generate_with_truth(*shape)
    frame = data.to_frame()
    assert len(frame) == pytest.approx(shape[2], rel=0.02)
    assert not frame.duplicated(["user", "item"]).any()
    assert frame["user"].nunique() == len(data.users) == shape[0]
    assert frame["item"].nunique() == len(data.items) == len(truth.item_groups) == len(data.titles)
    assert set(frame["rating"]) <= {1, 2, 3, 4, 5}


@pytest.mark.parametrize(
    ("shape", "message"), [((0, 5, 5), "at least one user"), ((5, 5, 26), "not 26"), ((5, 5, 4), "not 4")]
)
def test_impossible_sizes_are_refused(shape, message):
    with pytest.raises(UserError, match=message):
        generate(*shape)


def test_activity_and_popularity_are_long_tailed(demo):
    for column in demo[0].rows.users, demo[0].rows.items:
        counts = np.bincount(column)
        assert counts.max() > 4 * np.median(counts)


def test_users_choose_and_like_their_groups_items(demo):
    data, truth = demo
    own = truth.memberships[data.rows.users, truth.item_groups[data.rows.items]]
    ratings = data.rows.ratings.numpy()
    assert own.mean() > 1.5 * truth.memberships.mean()
    assert ratings[own].mean() > ratings[~own].mean() + 0.3
    assert (truth.memberships.sum(axis=1) == 2).mean() == pytest.approx(0.2, abs=0.05)


def test_taste_drifts_from_the_first_group_to_the_second(demo):
    data, truth = demo
    first, second = truth.item_groups[data.rows.items] == truth.user_groups[data.rows.users].T
    days = data.rows.times.numpy() / generator.DAY
    assert days[second & ~first].mean() > days[first & ~second].mean() + 200


def test_side_tables_follow_the_groups(demo):
    data, truth = demo
    groups = truth.user_groups[:, 0]
    links = data.trust
    assert (groups[data.users.find(links["user"])] == groups[data.users.find(links["trusted"])]).mean() > 0.5
    assert not links.duplicated(["user", "trusted"]).any()

    genres = pd.crosstab(data.tags["tag"], truth.item_groups[data.items.find(data.tags["item"])])
    assert genres.max(axis=1).sum() > 0.4 * len(data.tags)  # a sixth by chance
    assert data.tags.merge(data.genome)["relevance"].mean() > 2 * data.genome["relevance"].mean()
