"""The chain, on sources whose scores are given, against its formulas in float64."""

import re
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm

import recmodels
from recmodels.data.indexed import UNKNOWN
from recmodels.models.registry import FAMILIES
from recmodels.ranking.chain import N_CANDIDATES, Chain
from recmodels.ranking.groups import group_lists
from recmodels.ranking.query import Query
from recmodels.ranking.rules import Rules, seen_mask
from recmodels.ranking.sources import ModelSource
from tests.support import ragged_matrix

N_USERS, N_ITEMS = 70, 12


@dataclass
class Table:
    scores: torch.Tensor  # the last row is for newcomers

    def score_users(self, users):
        return self.scores[users]


class Logits(Table):
    liking = 1.5


def source(model):
    return ModelSource(model, lambda: model.scores[-1], lambda histories: histories)


def query_of(*users):
    users = torch.tensor(users)
    return Query(users, users != UNKNOWN)


def expected_scores(kind, ratings, exposure, known):
    liked = torch.tensor(norm.cdf(ratings.double() / 0.8))
    if kind is Logits:
        return exposure + 1.5 * known[:, None] * liked.log()
    return exposure.double().clamp(min=1e-6) * liked


@pytest.mark.parametrize("kind", [Table, Logits])
@given(st.integers(0, 2**31))
def test_lists_order_unseen_items_by_exposure_and_liking(kind, seed):
    ratings, exposure = torch.randn(2, N_USERS + 1, N_ITEMS, generator=torch.Generator().manual_seed(seed))
    query, seen = query_of(3, UNKNOWN, 8), ragged_matrix(N_USERS, N_ITEMS).binarized()
    lists = Chain.of(source(Table(ratings)), source(kind(exposure)), N_ITEMS).lists(query, Rules([seen]), 4)

    expected = expected_scores(kind, ratings[query.users], exposure[query.users], query.is_known)
    expected[seen.dense()[query.users].bool() & query.is_known[:, None]] = -torch.inf
    best, items = expected.topk(4)
    is_listed = best.isfinite()
    assert torch.equal(lists.items[is_listed], items[is_listed]) and (lists.items[~is_listed] == -1).all()
    torch.testing.assert_close(lists.scores[is_listed].double(), best[is_listed], rtol=1e-3, atol=1e-9)


@pytest.mark.parametrize("kind", [Table, Logits])
@pytest.mark.parametrize("strategy", ["average", "least_misery"])
def test_a_group_pools_its_ratings_by_the_strategy_and_its_exposure_by_the_mean(kind, strategy):
    ratings, exposure = torch.randn(2, N_USERS + 1, N_ITEMS)
    members = query_of(3, UNKNOWN, 8)
    chain = Chain.of(source(Table(ratings)), source(kind(exposure)), N_ITEMS)
    lists = group_lists(chain, members, torch.zeros(3, dtype=torch.int64), Rules(), N_ITEMS, strategy)

    pooled = ratings[members.users].mean(0) if strategy == "average" else ratings[members.users].amin(0)
    expected = expected_scores(kind, pooled[None], exposure[members.users].mean(0), torch.tensor([2 / 3]))
    torch.testing.assert_close(lists.scores.double(), expected.gather(1, lists.items), rtol=1e-3, atol=1e-9)


@pytest.mark.parametrize("strategy", ["average", "least_misery"])
def test_an_item_that_a_member_has_never_counts_against_the_group(strategy):
    scores = torch.randn(N_USERS + 1, N_ITEMS)
    seen, members = ragged_matrix(N_USERS, N_ITEMS).binarized(), query_of(*range(4))
    chain, groups = Chain.of(source(Table(scores)), None, N_ITEMS), torch.zeros(4, dtype=torch.int64)
    lists = group_lists(
        chain, members, groups, Rules(), N_ITEMS, strategy, owned=lambda own: seen_mask([seen], own)
    )
    pool = torch.mean if strategy == "average" else torch.amin
    for score, item in zip(lists.scores[0], lists.items[0], strict=True):
        of_all = scores[:4, item]
        of_others = of_all[seen.dense()[:4, item] == 0]
        assert float(score) == pytest.approx(
            float(max(pool(of_all), pool(of_others if len(of_others) else of_all))), abs=1e-6
        )


class Reranker(Table):
    """Its estimates are a little off, and it counts the scores that it is asked for."""

    asked = 0

    def score_users(self, users):
        raise AssertionError("A list must not score every item.")

    def rerank(self, query):
        values = self.scores[query.users]

        def at(items):
            self.asked += items.numel()
            return values.gather(1, items)

        return SimpleNamespace(estimates=lambda: values + 0.1 * torch.randn_like(values), at=at)


def test_a_reranker_scores_only_candidates_that_the_rules_allow_for_users_and_groups():
    model, seen = Reranker(torch.randn(4, 3000)), ragged_matrix(3, 3000).binarized()
    chain, query = Chain.of(source(model), None, 3000), query_of(0, 1, 2)
    allowed = model.scores[:3].masked_fill(seen.dense().bool(), -torch.inf).topk(10)
    lists = chain.lists(query, Rules([seen]), 10)
    assert torch.equal(lists.scores, allowed.values) and model.asked == 3 * N_CANDIDATES
    assert torch.equal(lists.items, allowed.indices.masked_fill(allowed.values.isneginf(), -1))
    together = group_lists(chain, query, torch.zeros(3, dtype=torch.int64), Rules(), 10, "average")
    assert torch.equal(together.items[0], model.scores[:3].mean(0).topk(10).indices)
    assert chain.lists(query, Rules(), 2999).items.shape == (3, 2999)


def test_a_subclass_that_scores_in_its_own_way_is_not_ranked_by_its_parents_factors():
    class Product(Table):
        def factored(self, users):
            return self.scores[users], torch.eye(N_ITEMS)

    class Contrary(Product):
        def score_users(self, users):
            return -self.scores[users]

    scores = torch.randn(N_USERS + 1, N_ITEMS)
    for kind, sign in (Product, 1), (Contrary, -1):
        lists = Chain.of(source(kind(scores)), None, N_ITEMS).lists(query_of(*range(N_USERS)), Rules(), 1)
        assert torch.equal(lists.items[:, 0], (sign * scores[:-1]).argmax(1))


def test_serving_and_ranking_import_no_model_family():
    homes = {family.__module__.split(".")[2] for family in FAMILIES.values()}
    package = Path(recmodels.__file__).parent
    for path in [*package.glob("serving/*.py"), *package.glob("ranking/*.py")]:
        imported = set(re.findall(r"recmodels\.models\.(\w+)", path.read_text(encoding="utf-8")))
        assert not imported & homes, path.name
