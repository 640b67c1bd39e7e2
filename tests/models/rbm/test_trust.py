from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recmodels.data.indexed import Trust
from recmodels.models.rbm.trust import trusted_friends
from recmodels.ops.tiles import tile_budget
from tests.models.rbm.support import DEMO, fitted

N_USERS = 7


def as_trust(links):
    pairs = torch.tensor(list(links), dtype=torch.int64).view(-1, 2)
    return Trust(*pairs.T, torch.tensor(list(links.values()), dtype=torch.float32))


def friends(links, horizon=2, threshold=0.3, count=N_USERS):
    return trusted_friends(as_trust(links), N_USERS, horizon, threshold, count).dense()


def looped_mole_trust(links, horizon, threshold):
    result = torch.zeros(N_USERS, N_USERS)
    decays = set(links.values()) <= {0, 1}
    for source in range(N_USERS):
        layer, seen = {source: 1.0}, {source}
        for hops in range(1, horizon + 1):
            onward = {}
            for user in {end for start, end in links if start in layer} - seen:
                voices = [
                    (t, links[p, user]) for p, t in layer.items() if (p, user) in links and t >= threshold
                ]
                onward[user] = sum(t * link for t, link in voices) / (sum(t for t, _ in voices) or 1)
                result[source, user] = onward[user] * ((horizon - hops + 1) / horizon if decays else 1)
            layer, seen = onward, seen | set(onward)
    return result * (result >= threshold)


def test_trust_is_the_weighted_mean_of_the_links_from_trusted_users():
    assert friends({(0, 1): 0.8, (0, 2): 1.0, (1, 3): 0.6, (2, 3): 0.9})[0, 3] == pytest.approx(
        0.767, abs=1e-3
    )


def test_binary_trust_falls_with_hops_and_ends_at_the_horizon():
    chain = {(user, user + 1): 1 for user in range(5)}
    assert friends(chain, horizon=3)[0].tolist() == pytest.approx([0, 1, 2 / 3, 1 / 3, 0, 0, 0])


def test_the_most_trusted_are_kept_on_any_scale_and_distrust_is_none():
    links = {(0, 1): 6, (0, 2): 10, (0, 3): 8, (1, 4): -10}
    assert friends(links, count=2)[0].tolist() == pytest.approx([0, 0, 1, 0.8, 0, 0, 0])
    assert not friends(links)[1].any()


pairs = st.tuples(st.integers(0, N_USERS - 1), st.integers(0, N_USERS - 1))
graphs = st.sampled_from([(0, 1), (0.125, 0.5, 0.75, 1)]).flatmap(
    lambda strengths: st.dictionaries(pairs, st.sampled_from(strengths), max_size=25)
)


@given(graphs, st.integers(1, 4), st.sampled_from([1, 2000, None]))
def test_matches_a_loop(links, horizon, budget):
    with tile_budget(budget):
        torch.testing.assert_close(friends(links, horizon, 0.31), looped_mole_trust(links, horizon, 0.31))


def test_a_prediction_blends_what_the_machines_add_for_the_user_and_the_friend():
    fold = replace(DEMO, training=replace(DEMO.training, trust=as_trust({(0, 1): 1})))
    users, n_ratings = torch.arange(3), int(fold.training.matrix().degrees()[0])

    def added(name, **settings):
        model = fitted(name, fold, epochs=3, **settings).model
        visible_bias = model.machines["item"].visible_bias[0, :3, None] * model.units.spread / 2
        return model.score_users(users) - model.baseline.bias.score_users(users) - visible_bias

    alone, blended = added("r_crbm"), added("r_crbm_trust", friend_weight=n_ratings / 3)
    torch.testing.assert_close(blended[0], 0.75 * alone[0] + 0.25 * alone[1])
    torch.testing.assert_close(blended[1:], alone[1:])
