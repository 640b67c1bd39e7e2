"""The signals against slow, dense references in float64."""

import math
from dataclasses import replace
from itertools import pairwise, permutations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recmodels.data.events import canonical, latest_per_pair
from recmodels.data.histories import Histories
from recmodels.data.indexed import DAY, Content, Kinds, Rows, TrainingData
from recmodels.models.hybrid.content import ContentSimilarity
from recmodels.models.hybrid.cooccurrence import Window, cooccurrences
from recmodels.models.hybrid.eras import Eras
from recmodels.models.hybrid.item_signals import item_signal_names, item_signals
from recmodels.models.hybrid.settings import HybridSettings
from recmodels.models.hybrid.signals import Signals
from recmodels.models.hybrid.timeline import preferences
from recmodels.ops.sparse import SparseRows, offsets_of
from recmodels.ops.tiles import tile_budget
from recmodels.ranking.features import JoinedFeatures
from tests.support import timeline_of


def timeline_from(users, items, ratings=None, times=None):
    columns = (
        None if column is None else torch.as_tensor(column) for column in (users, items, ratings, times)
    )
    n_items = int(max(items)) + 1
    events = canonical(Rows(*columns), n_items)
    data = TrainingData(int(max(users)) + 1, n_items, latest_per_pair(events), events)
    return timeline_of(data)


def random_timeline(n_users, n_items):
    cells = torch.rand(n_users, n_items) < torch.linspace(0.7, 0.2, n_items)
    cells[0], cells[:, 0] = True, True
    users, items = cells.nonzero().T
    return timeline_from(users, items, torch.randint(5, users.shape).float(), torch.randperm(len(users)))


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
        occurrences, weights = histories.numbered().transposed(), histories.transposed().values
        widths = width + torch.arange(n_items) % 2
        links = cooccurrences(histories, occurrences, weights, window, scale, widths)
    expected = (torch.arange(1, n_items + 1)[:, None] * in_window(lists, n_items, window) * scale)[:12, :12]
    found = links[:12].dense()[:, :12].double()
    assert links.n_entries == found.count_nonzero()
    torch.testing.assert_close(found, expected * (found > 0), atol=1e-4, rtol=1e-5)
    strongest = expected.sort(descending=True).values * (torch.arange(12) < widths[:12, None])
    torch.testing.assert_close(found.sum(1), strongest.sum(1), atol=1e-4, rtol=1e-5)


def features_by_name(signals, histories, is_at_present=False):
    found = JoinedFeatures(signals.features(histories, is_at_present)[0])
    names = [name for names in signals.names.values() for name in names]
    items = torch.arange(histories.n_columns).expand(histories.n_rows, -1)
    return dict(zip(names, found.at(items), strict=True))


def test_each_signal_of_a_history_is_its_equation():
    timeline = random_timeline(64, 16)
    signals = Signals(timeline.sizes)
    signals.fit(timeline, Content(), HybridSettings())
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
        "latest_taste": latest @ taste,
        "latest_broad_taste": latest @ broad,
        "next": latest / (d_i + 5) @ in_window(lists, 16, Window(0, 7, 0.7)),
        "last_next": (latest == 1) / (d_i + 5).double() @ in_window(lists, 16, Window(0, 7, 0.7)),
        "session": whole / (d_i + 5) @ in_window(lists, 16, Window(7, 7, 0.7)),
        "latest_session": latest / (d_i + 5) @ in_window(lists, 16, Window(7, 7, 0.7)),
    }
    features = features_by_name(signals, timeline.histories())
    assert features.keys() == {*products, *signals.constant_names}
    for name in products:
        found = features[name]
        scaled = products[name] / products[name].square().mean(1, keepdim=True).sqrt()
        expected = scaled.sign() * (1 + (4.5 if name == "faint_neighbours" else 0.3) * scaled.abs()).log()
        assert float((found - expected).abs().max()) < 1e-3, name


def test_the_signals_of_items_are_their_equations():
    timeline = random_timeline(20, 6)
    activity = torch.bincount(timeline.users)[timeline.users].double().log()
    liked, n_rows = preferences(timeline.values, timeline.quantiles), len(timeline)
    for item, found in enumerate(item_signals(timeline, timeline).T):
        places = (timeline.items == item).nonzero()[:, 0].tolist()
        ages = [(n_rows - 1 - place) / n_rows for place in places]
        expected = {
            "popularity": math.log(1 + len(places)),
            "audience": float((activity[places] - activity.mean()).sum()) / (len(places) + 3),
            "quality": float(liked[places].sum()) / (len(places) + 5),
            "slow_trend": math.log(0.3 + sum(0.5 ** (age / 0.1) for age in ages)),
            "fast_trend": math.log(0.3 + sum(0.5 ** (age / 0.02) for age in ages)),
        }
        names = item_signal_names(timeline.sizes)
        assert dict(zip(names, found.tolist(), strict=True)) == pytest.approx(expected, abs=1e-5)


def test_a_repeated_pair_stands_at_its_latest_time_and_equal_times_come_in_any_order():
    timelines = [
        timeline_from([0, 0, 0, 0, 0], [1, 3, 2, 0, 1], times=[9, 5, 5, 5, 1]).pairs() for _ in range(60)
    ]
    assert {tuple(timeline.items.tolist()) for timeline in timelines} == {
        (*order, 1) for order in permutations([0, 2, 3])
    }
    assert timelines[0].values.tolist() == [1, 1, 1, 2]


def test_rows_of_one_moment_share_the_trend_that_they_would_have_apart():
    def signals(items, times):
        timeline = timeline_from(range(60), items, times=times)
        return item_signals(timeline, timeline)

    two_moments = [0] * 20 + [1] * 40
    torch.testing.assert_close(signals(two_moments, two_moments), signals(two_moments, range(60)))
    mixed = signals([0, 1] * 30, two_moments)
    torch.testing.assert_close(mixed[:, 0], mixed[:, 1])


def test_preferences_are_mid_ranks_and_a_bare_click_is_neutral():
    timeline = timeline_from([0, 1, 2, 3], [0, 0, 0, 0], [1.0, 2.0, 2.0, 1e12])
    found = preferences(torch.tensor([1, 2, 1e12, torch.nan]), timeline.quantiles)
    assert found.tolist() == pytest.approx([-0.75, 0, 0.75, 0])
    assert timeline.is_relevant().tolist() == (timeline.values >= 2).tolist()


def test_the_signals_of_a_users_own_items_are_their_equations():
    count, kinds = 300, Kinds(("buy", "view"), ("buy",))
    days, kind = torch.randint(40, (count,)), torch.randint(2, (count,), dtype=torch.int8)
    events = canonical(
        Rows(torch.randint(12, (count,)), torch.randint(20, (count,)), None, days * DAY, None, kind), 20
    )
    targets = kinds.targets_of(events)
    data = TrainingData(12, 20, latest_per_pair(targets), targets, kinds=kinds, events_of_every_kind=events)
    timeline = timeline_of(replace(data, has_clock=True, repeats=True))
    signals = Signals(timeline.sizes)
    signals.fit(timeline, Content(), HybridSettings())
    found = features_by_name(signals, timeline.histories(), is_at_present=True)

    def days_of(user, item):
        return sorted((events.times[(events.users == user) & (events.items == item)] / DAY).round().tolist())

    cells = [(user, item) for user in range(12) for item in range(20)]
    gaps = sorted(b - a for cell in cells for a, b in pairwise(days_of(*cell)) if b > a)
    period, now = gaps[len(gaps) // 2], int(days.max())
    usual = sum(len(days_of(*cell)) > 1 for cell in cells) / sum(bool(days_of(*cell)) for cell in cells)
    for user, item in cells:
        own, expected = days_of(user, item), dict.fromkeys(signals.own.names, 0.0)
        mine, of_item = events[events.users == user], [len(days_of(other, item)) for other in range(12)]
        baskets = sorted(set((mine.times / DAY).round().tolist()), reverse=True)
        ages = [(now - day) / period for day in own]
        if own:
            n_gaps = sum(age > min(ages) for age in ages)
            mean_gap = (max(ages) - min(ages)) / max(1, n_gaps)
            overdue = math.log((min(ages) + 0.05) / (mean_gap + 0.05)) if n_gaps else 0
            n_bought = int(((mine.items == item) & (mine.kinds == 0)).sum())
            expected = {
                "own": 1,
                "own_count": math.log(len(own)),
                "own_habit": 1 - len(mine.items.unique()) / len(mine),
                "own_staple": (sum(n > 1 for n in of_item) + 5 * usual) / (sum(n > 0 for n in of_item) + 5),
                "own buy": math.log2(1 + n_bought),
                "own view": math.log2(1 + len(own) - n_bought),
                "own_baskets": min(1, len(own) / len(baskets)),
                "own_age": math.log(min(ages) + 0.05),
                "own_overdue": overdue,
                "own_off_beat": abs(overdue),
            }
            for name, decay in ("own_last", 0.0), ("own_latest", 0.5), ("own_recent", 0.85):
                expected[name] = sum(decay ** baskets.index(day) for day in own) ** 0.5
            for name, half_life in ("own_short", 0.25), ("own_medium", 1), ("own_long", 4):
                expected[name] = sum(0.5 ** (age / half_life) for age in ages) ** 0.5
        assert {name: float(found[name][user, item]) for name in signals.own.names} == pytest.approx(
            expected, abs=1e-4
        )


def test_the_signals_of_content_are_their_equations_and_their_estimate_is_exact_for_one_item():
    rows = torch.nn.functional.normalize(torch.rand(60, 25) * (torch.rand(60, 25) < 0.2), dim=1)
    similarity, is_new = ContentSimilarity("text", 60, ["whole"]), torch.arange(60) % 5 == 0
    similarity.store(SparseRows.from_pairs(*rows.nonzero().T, rows[rows != 0], rows.shape))
    has_item = torch.arange(60) < torch.tensor([0, 1, 7, 50])[:, None]
    matrix = SparseRows.from_pairs(*has_item.nonzero().T, None, has_item.shape)
    features = similarity.features(Histories.timed(matrix, matrix.columns.long()), [matrix.values], is_new)

    cosines, sums = (rows @ rows.T).double(), (has_item.float() @ rows).double()
    is_latest = has_item & (torch.arange(60) >= has_item.sum(1, keepdim=True) - 32)
    whole, match = (
        torch.nn.functional.normalize(sums, dim=1) @ rows.double().T,
        (is_latest.double() @ cosines**2).sqrt(),
    )
    expected = torch.stack([whole, match, whole * is_new, match * is_new])
    torch.testing.assert_close(
        features.at(torch.arange(60).expand(4, -1)), expected.float(), atol=1e-5, rtol=0
    )
    total, weights = torch.zeros(4, 60), torch.randn(4, 4)
    features.add_weighted(total, weights)
    torch.testing.assert_close(total[1], weights[1] @ expected[:, 1].float(), atol=1e-5, rtol=0)


def test_a_querys_trend_is_that_of_its_own_era():
    timeline, eras = timeline_from(range(640), [0] * 320 + [1] * 320, times=range(640)), Eras(2)
    eras.fit(timeline)
    early, late = eras.features(torch.tensor([300, 10**6])).at(torch.tensor([[0, 1], [0, 1]]))[0]
    assert early.tolist() == pytest.approx([math.log(21), 0], abs=0.01)
    assert late.tolist() == pytest.approx([0, math.log(20)], abs=0.01)
