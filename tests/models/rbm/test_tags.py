import logging
import math
from collections import Counter
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import recmodels
from recmodels.data.indexed import Genome, Scale, Tags
from recmodels.models.rbm.pseudo_ratings import calibrated_tag_factors, centred_score_factors, min_max_ratings
from recmodels.models.rbm.tags import tag_relevance, tf_idf
from recmodels.ops.tiles import tile_budget
from tests.models.rbm.support import fitted, rmse, split
from tests.models.rbm.tagged_data import generate_tagged
from tests.support import training_data

N_USERS, N_ITEMS, N_TAGS = 5, 7, 4
tag_uses = st.lists(
    st.tuples(st.integers(0, N_USERS - 1), st.integers(0, N_ITEMS - 1), st.integers(0, N_TAGS - 1)),
    max_size=30,
)


def with_tags(uses, has_genome):
    """Data that rates item i by user i % 5, and each cell's tag score by a loop."""
    described = torch.rand(N_ITEMS, N_TAGS, generator=torch.Generator().manual_seed(0))
    genome = Genome(*described.nonzero().T, described.flatten()) if has_genome else None
    tags = Tags(*torch.tensor(uses, dtype=torch.int64).view(-1, 3).T, N_TAGS)
    items = torch.arange(N_ITEMS)
    data = training_data(items % N_USERS, items, items % 3, tags=tags, genome=genome, scale=Scale(3, 2, 1, 5))

    by_user, by_tag = Counter(use[0] for use in uses), Counter(use[2] for use in uses)
    on_item = Counter(use[1:] for use in uses)
    tag_scores = torch.zeros(N_USERS, N_ITEMS, dtype=torch.float64)
    for user, _, tag in uses:
        for item in range(N_ITEMS):
            fraction = on_item[item, tag] / max(1, *(on_item[item, other] for other in range(N_TAGS)))
            idf = math.log(len(uses) / by_tag[tag])
            tag_scores[user, item] += idf / by_user[user] * (described[item, tag] if has_genome else fraction)
    return data, tag_scores


@given(tag_uses, st.booleans(), st.sampled_from([1, None]))
def test_min_max_ratings_match_a_loop(uses, has_genome, budget):
    data, tag_scores = with_tags(uses, has_genome)
    with tile_budget(budget):
        pseudo = min_max_ratings(data, max_per_user=None)
    wanted = (tag_scores > 0) & (data.matrix().binarized().dense() == 0)
    assert sorted(zip(pseudo.users.tolist(), pseudo.items.tolist(), strict=True)) == [
        tuple(pair) for pair in wanted.nonzero().tolist()
    ]
    if wanted.any() and (span := tag_scores.max() - tag_scores[tag_scores > 0].min()) > 1e-3:
        expected = 5 - 4 * (tag_scores.max() - tag_scores[pseudo.users, pseudo.items]) / span
        torch.testing.assert_close(data.scale.unstandardize(pseudo.ratings), expected, atol=1e-3, rtol=0)


def test_a_cap_keeps_the_highest_unrated_tag_scores():
    data, tag_scores = with_tags([(0, 0, 0), (0, 1, 1), (1, 2, 2)], has_genome=True)
    pseudo = min_max_ratings(data, max_per_user=2)
    best = tag_scores.masked_fill(data.matrix().binarized().dense() > 0, 0).topk(2).indices
    assert [set(pseudo.items[pseudo.users == user].tolist()) for user in range(3)] == [
        set(best[0].tolist()),
        set(best[1].tolist()),
        set(),
    ]


@given(tag_uses, st.booleans())
def test_factors_of_full_rank_give_the_centred_tag_scores(uses, has_genome):
    data, tag_scores = with_tags(uses, has_genome)
    taggers = data.tags.users.unique()
    tag_scores[taggers] -= tag_scores[taggers].mean(dim=0)
    users, items = centred_score_factors(tf_idf(data.tags, N_USERS), tag_relevance(data), rank=N_TAGS)
    expected = tag_scores - tag_scores.mean(dim=1, keepdim=True)
    torch.testing.assert_close((users @ items.T).double(), expected, atol=1e-4, rtol=0)


def test_a_missing_genome_is_reported_once(caplog):
    with caplog.at_level(logging.INFO, "recmodels"):
        fitted("tag_r_crbm", split(generate_tagged(50, 30)), epochs=1)
        assert "No genome" not in caplog.text
        fitted("tag_r_crbm", split(generate_tagged(50, 30, genome=False)), epochs=1)
    assert caplog.text.count("derived from the training tag counts") == 1


def test_tags_that_only_echo_their_own_rating_shift_little():
    """Each item has its own tag, used by those who liked it. That fits every rating, and predicts none."""
    users, items = (torch.rand(600, 40) < 0.2).nonzero().T
    ratings = torch.randn(len(users))
    tags = Tags(users[ratings > 0], items[ratings > 0], items[ratings > 0], 40)
    by_user, by_item = calibrated_tag_factors(training_data(users, items, ratings, tags=tags), None)
    assert (by_user @ by_item.T).std() < 0.02


@pytest.mark.parametrize("name", ["r_crbm_c", "tag_r_crbm", "tag_r_crbm_paper"])
def test_tags_that_were_all_held_out_leave_a_working_model(name):
    nothing = torch.empty(0, dtype=torch.int64)
    fold = split(generate_tagged(50, 30, genome=False))
    fold = replace(fold, training=replace(fold.training, tags=Tags(nothing, nothing, nothing, 3)))
    assert rmse(name, fold, epochs=2) < 1.5


@pytest.mark.parametrize("genome", [True, False])
def test_informative_tags_help_users_with_few_ratings(genome):
    fold = split(generate_tagged(genome=genome))
    assert rmse("tag_r_crbm", fold) < 0.95 * rmse("r_crbm", fold)


def test_shuffled_tags_do_no_harm():
    fold = split(generate_tagged(shuffled=True))
    assert rmse("tag_r_crbm", fold) < rmse("r_crbm", fold) + 0.003


def test_sparse_real_tags_do_no_harm(real_data):
    folder = real_data / "ml-latest-small"
    fold = split(recmodels.read(folder / "ratings.csv", tags=folder / "tags.csv"))
    assert rmse("tag_r_crbm", fold) < rmse("r_crbm", fold) + 0.003
