"""The signals against slow, dense references in float64."""

import math
from itertools import permutations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recmodels.data.events import canonical, latest_per_pair
from recmodels.data.indexed import Rows, TrainingData
from recmodels.models.hybrid.cooccurrence import Window, cooccurrences
from recmodels.models.hybrid.item_signals import item_signal_names, item_signals
from recmodels.models.hybrid.settings import HybridSettings
from recmodels.models.hybrid.signals import Signals
from recmodels.models.hybrid.timeline import Timeline, preferences
from recmodels.ops.sparse import SparseRows, offsets_of
from recmodels.ops.tiles import tile_budget


def timeline_of(users, items, ratings=None, times=None):
    columns = (
        None if column is None else torch.as_tensor(column) for column in (users, items, ratings, times)
    )
    n_items = int(max(items)) + 1
    events = canonical(Rows(*columns), n_items)
    data = TrainingData(int(max(users)) + 1, n_items, latest_per_pair(events), events)
    return Timeline.of(data, data.sizes)


def random_timeline(n_users, n_items):
    cells = torch.rand(n_users, n_items) < torch.linspace(0.7, 0.2, n_items)
    cells[0], cells[:, 0] = True, True
    users, items = cells.nonzero().T
    return timeline_of(users, items, torch.randint(5, users.shape).float(), torch.randperm(len(users)))


def in_window(lists, n_items, window):
    matrix = torch.zeros(n_items, n_items, dtype=torch.float64)
    for items in lists:
        for a, source in enumerate(items):
            for b, target in enumerate(items):
                if a != b and -window.before <= b - a <= window.after:
                    matrix[source, target] += window.decay ** abs(b - a)
    return matrix


@given(
    lists=st.lists(st.lists(st.integers(0, 11), min_size=1, unique=True), min_size=1, max_size=6),
    window=st.builds(Window, st.integers(0, 4), st.integers(0, 4), st.sampled_from([1.0, 0.7])),
    width=st.integers(1, 14),
    n_items=st.sampled_from([12, 2000]),  # rows are summed densely in the first and by sorting in the second
    budget=st.sampled_from([1, 10**5]),
)
def test_cooccurrences_are_the_strongest_sums_over_windows(lists, window, width, n_items, budget):
    items, scale = torch.tensor([item for items in lists for item in items]), torch.linspace(1, 2, n_items)
    histories = SparseRows(offsets_of(torch.tensor([*map(len, lists)])), items.int(), items + 1.0, n_items)
    with tile_budget(budget):
        occurrences, shares = histories.numbered().transposed(), histories.transposed().values
        sources, targets, weights = cooccurrences(histories, occurrences, shares, window, scale, width)
    expected = (torch.arange(1, n_items + 1)[:, None] * in_window(lists, n_items, window) * scale)[sources]
    found = torch.zeros_like(expected).scatter_add_(1, targets.long(), weights.double())
    torch.testing.assert_close(found, expected * (found > 0), atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(
        found.sum(1), expected.topk(min(width, 12)).values.sum(1), atol=1e-4, rtol=1e-5
    )


def test_each_signal_of_a_history_is_its_equation():
    timeline, signals = random_timeline(64, 16), Signals(16, dated=True, graded=True)
    signals.fit(timeline, HybridSettings())
    lists = [timeline.items[timeline.users == user].tolist() for user in range(64)]
    whole, liked, recent, latest = torch.zeros(4, 64, 16, dtype=torch.float64)
    liked[timeline.users, timeline.items] = preferences(timeline.values, timeline.quantiles).double()
    for user, items in enumerate(lists):
        for back, item in enumerate(reversed(items)):
            whole[user, item], recent[user, item], latest[user, item] = 1, 0.8**back, 0.4**back * (back < 8)

    d_u, d_i = whole.sum(1, keepdim=True), whole.sum(0)
    normalized, conjugate = whole / (d_u * d_i).sqrt(), d_i**0.3 / d_i[:, None] ** 0.3
    neighbours = (normalized.T @ normalized * conjugate).fill_diagonal_(0)
    vectors = torch.linalg.svd(normalized).Vh
    taste, broad = (vectors[:rank].T @ vectors[:rank] * conjugate for rank in (2, 1))
    inverse = (whole.T @ whole + 3.5 * d_u.mean() * torch.eye(16)).inverse()
    ease = (-inverse / inverse.diagonal()).fill_diagonal_(0)
    products = {
        "neighbours": whole @ neighbours,
        "faint_neighbours": whole @ neighbours,
        "ease": whole @ ease,
        "taste": whole @ taste,
        "broad_taste": whole @ broad,
        "liked_ease": liked @ ease,
        "recent_neighbours": recent @ neighbours,
        "next": latest / (d_i + 5) @ in_window(lists, 16, Window(0, 7, 0.7)),
        "session": whole / (d_i + 5) @ in_window(lists, 16, Window(7, 7, 0.7)),
    }
    for name, found in zip(signals.recipes, signals(timeline.histories()), strict=True):
        scaled = products[name] / products[name].square().mean(1, keepdim=True).sqrt()
        expected = scaled.sign() * (1 + (4.5 if name == "faint_neighbours" else 0.3) * scaled.abs()).log()
        assert float((found - expected).abs().max()) < 1e-3, name


def test_the_signals_of_items_are_their_equations():
    timeline = random_timeline(20, 6)
    activity = torch.bincount(timeline.users)[timeline.users].double().log()
    liked, n_rows = preferences(timeline.values, timeline.quantiles), len(timeline)
    for item, found in enumerate(item_signals(timeline).T):
        places = (timeline.items == item).nonzero()[:, 0].tolist()
        ages = [(n_rows - 1 - place) / n_rows for place in places]
        expected = {
            "popularity": math.log(1 + len(places)),
            "audience": float((activity[places] - activity.mean()).sum()) / (len(places) + 3),
            "quality": float(liked[places].sum()) / (len(places) + 5),
            "slow_trend": math.log(0.3 + sum(0.5 ** (age / 0.1) for age in ages)),
            "fast_trend": math.log(0.3 + sum(0.5 ** (age / 0.02) for age in ages)),
        }
        names = item_signal_names(dated=True, graded=True)
        assert dict(zip(names, found.tolist(), strict=True)) == pytest.approx(expected, abs=1e-5)


def test_a_repeated_pair_stands_at_its_latest_time_and_equal_times_come_in_any_order():
    timelines = [timeline_of([0, 0, 0, 0, 0], [1, 3, 2, 0, 1], times=[9, 5, 5, 5, 1]) for _ in range(60)]
    assert {tuple(timeline.items.tolist()) for timeline in timelines} == {
        (*order, 1) for order in permutations([0, 2, 3])
    }
    assert timelines[0].values.tolist() == [1, 1, 1, 2]
    assert timelines[0].relevant.all()


def test_rows_of_one_moment_share_the_trend_that_they_would_have_apart():
    apart = item_signals(timeline_of(range(60), [0] * 20 + [1] * 40, times=range(60)))
    together = item_signals(timeline_of(range(60), [0] * 20 + [1] * 40, times=[0] * 20 + [1] * 40))
    torch.testing.assert_close(together, apart)
    mixed = item_signals(timeline_of(range(60), [0, 1] * 30, times=[0] * 20 + [1] * 40))
    torch.testing.assert_close(mixed[:, 0], mixed[:, 1])


def test_preferences_are_mid_ranks_and_a_bare_click_is_neutral():
    timeline = timeline_of([0, 1, 2, 3], [0, 0, 0, 0], [1.0, 2.0, 2.0, 1e12])
    found = preferences(torch.tensor([1, 2, 1e12, torch.nan]), timeline.quantiles)
    assert found.tolist() == pytest.approx([-0.75, 0, 0.75, 0])
    assert timeline.relevant.tolist() == (timeline.values >= 2).tolist()
