import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import adjusted_rand_score, ndcg_score

import recmodels
from recmodels.data.preparation import indexed_as
from recmodels.evaluation.groupings import Grouping, lgm, orm, random_groups
from recmodels.evaluation.groups import compare_groupings, list_quality, member_metrics, subgroups
from recmodels.ops.tiles import tile_budget
from tests.models.planted_groups import drifting_ratings, shared_users

# Users 10 to 14 are in two groups, 25 to 26 in a small one, and 27 to 29 in none.
OVERLAPPING = Grouping(
    torch.tensor([0] * 15 + [1] * 15 + [2] * 2), torch.tensor([*range(15), *range(10, 25), 25, 26])
)


@pytest.fixture(scope="module", params=["ratings", "clicks"])
def trained(request):
    data = drifting_ratings(30, 40, 800)
    if request.param == "clicks":
        data = data.drop(columns="rating")
    model = recmodels.fit(
        "tucker" if "rating" in data else "dpf", data[200:], rank=3, exposure="none", device="cpu"
    )
    return model, recmodels.read(data[:200])


@given(size=st.integers(1, 16), seed=st.integers(0, 9))
def test_subgroups_have_the_size_and_serve_each_membership_once(size, seed):
    dealt = subgroups(OVERLAPPING, 30, size, seed)
    members, served = dealt.members.dense().bool(), dealt.served.dense().bool().T
    groups = torch.zeros(3, 30, dtype=torch.bool)
    groups[OVERLAPPING.groups, OVERLAPPING.users] = True
    assert (members.sum(1) == size).all()
    assert (members[:, None] <= groups).all(2).any(1).all()
    assert (served <= members).all()
    assert torch.equal(served.sum(0), groups[groups.sum(1) >= size].sum(0))


@pytest.mark.parametrize("strategy", ["average", "least_misery"])
@pytest.mark.parametrize(("size", "budget"), [(None, None), (4, None), (4, 1)])
def test_metrics_equal_a_loop_over_users(trained, strategy, size, budget):
    (model, test), dealt = trained, subgroups(OVERLAPPING, 30, size)
    with tile_budget(budget):
        found = member_metrics(model, test, dealt, strategy)
    rows = indexed_as(test, model.catalogue.users, model.catalogue.items)
    scores, members = model.model.score_users(torch.arange(30)), dealt.members.dense().bool()
    combine = torch.mean if strategy == "average" else torch.amin
    for user, served in enumerate(dealt.served.dense().bool()):
        own = rows[rows.users == user]
        if not served.any():
            assert found["ndcg"][user].isnan()
            continue
        received = torch.stack([combine(scores[group], 0) for group in members[served]]).mean(0)
        if own.ratings is None:
            unseen = model.catalogue.seen.dense()[user] == 0
            relevant = torch.isin(torch.arange(40), own.items)
            expected = ndcg_score(relevant[None, unseen], received[None, unseen], k=10)
        else:
            expected = ndcg_score(own.ratings[None], received[None, own.items])
            errors = model.on_rating_scale(received[own.items]) - own.ratings
            assert found["rmse"][user] == pytest.approx(errors.square().mean().sqrt().item(), rel=1e-4)
        assert found["ndcg"][user] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("budget", [None, 1])
def test_list_quality_equals_a_loop_that_leaves_each_member_out(trained, budget):
    model, test = trained
    rows = indexed_as(test, model.catalogue.users, model.catalogue.items)
    rows = rows if rows.ratings is None else rows[rows.ratings >= model.catalogue.scale.median]
    order, expected = model.model.score_users(torch.arange(30)), []
    for user in rows.users.unique():
        is_other = OVERLAPPING.users != user
        own = OVERLAPPING.groups[~is_other]
        means = [order[OVERLAPPING.users[is_other & (OVERLAPPING.groups == group)]].mean(0) for group in own]
        unseen = model.catalogue.seen.binarized().dense()[user] == 0
        relevant = torch.isin(torch.arange(40), rows.items[rows.users == user])[None, unseen]
        expected.append(ndcg_score(relevant, sum(means)[None, unseen], k=10) if means else 0)
    with tile_budget(budget):
        found = list_quality(
            model, test, {"some": OVERLAPPING, "alone": Grouping.from_labels(torch.arange(30))}
        )
    assert found == pytest.approx({"some": np.mean(expected), "alone": 0}, rel=1e-5)


def test_groupings_are_compared_on_the_same_users(trained):
    groupings = {"some": OVERLAPPING, "all": random_groups(30, 2)}
    results = compare_groupings(*trained, groupings, 1)
    assert results["some"] == pytest.approx(results["all"])
    assert compare_groupings(*trained, groupings, 3, users=torch.arange(20, 30))["all"]["users"] == 5
    with pytest.raises(recmodels.UserError, match="group of 16"):
        compare_groupings(*trained, groupings, 16)


def test_lgm_and_orm_find_planted_blocks_and_random_groups_do_not():
    model = recmodels.fit("ials", shared_users(n_shared=0)[0], rank=4, device="cpu")
    truth = model.catalogue.users.take(torch.arange(150)) % 3
    assert adjusted_rand_score(truth, lgm(model.model, 3).groups) == 1
    assert adjusted_rand_score(truth, orm(model.catalogue.seen, 3).groups) == 1
    chance = random_groups(150, 3).groups
    assert abs(adjusted_rand_score(truth, chance)) < 0.05
    assert np.bincount(chance).tolist() == [50, 50, 50]
