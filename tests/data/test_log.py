"""The event log and its views, against plain Python."""

from collections import Counter
from dataclasses import replace

import torch
from hypothesis import given
from hypothesis import strategies as st

from recmodels.data.events import canonical
from recmodels.data.indexed import Rows
from recmodels.data.log import EventLog, Status

SHAPE = 3, 4
# user, item, value, time
EVENTS = st.lists(
    st.tuples(st.integers(0, 2), st.integers(0, 3), st.integers(-1, 3), st.integers(0, 3)),
    min_size=1,
    max_size=20,
)


def rows_of(events, dated=True, ordered=False):
    users, items, values, times = torch.tensor(events, dtype=torch.int64).reshape(-1, 4).T
    steps = torch.arange(len(events)) if ordered else None
    return Rows(users, items, values.float(), times if dated else None, steps)


def log_of(events, adds_repeats=False, status=Status.FITTED, **kinds):
    rows = canonical(rows_of(events, **kinds), SHAPE[1])
    return replace(EventLog.of(rows, torch.full((len(rows),), status), SHAPE), adds_repeats=adds_repeats)


def listed(log):
    events = log.events
    columns = events.users, events.items, events.ratings, events.times, events.steps
    return list(zip(*(column.tolist() for column in columns if column is not None), strict=True))


def by_pair(histories, entries):
    matrix = histories
    pairs = zip(matrix.entry_rows().tolist(), matrix.columns.tolist(), strict=True)
    return dict(zip(pairs, entries.tolist(), strict=True))


def values_of(log):
    histories = log.histories()
    return by_pair(histories, histories.values)


@given(EVENTS)
def test_the_log_is_in_canonical_order(events):
    assert listed(log_of(events)) == sorted(events, key=lambda event: (*event[:2], event[3], event[2]))


@given(EVENTS, st.booleans())
def test_a_history_has_the_latest_rating_or_the_sum_of_the_clicks(events, adds_repeats):
    histories = log_of(events, adds_repeats).histories()
    values, moments = {}, {}
    for pair in {event[:2] for event in events}:
        own = [(time, value) for *key, value, time in events if tuple(key) == pair]
        clicks = [(time, value) for time, value in own if value > 0]
        values[pair] = sum(value for _, value in clicks) if adds_repeats else max(own)[1]
        moments[pair] = max(clicks if adds_repeats and clicks else own)[0]
    assert by_pair(histories, histories.values) == values
    assert by_pair(histories, histories.times) == moments


@given(EVENTS, st.booleans())
def test_in_a_real_order_the_last_of_equal_times_stands(events, dated):
    in_order = sorted(events, key=lambda event: event[3] * dated)
    expected = {(user, item): value for user, item, value, _ in in_order}
    assert values_of(log_of(events, dated=dated, ordered=True)) == expected


@given(EVENTS, EVENTS, st.booleans())
def test_dated_rows_join_as_a_union_of_multisets(first, second, adds_repeats):
    log, added = log_of(first, adds_repeats).union(rows_of(second))
    assert Counter(listed(log)) == Counter(first) | Counter(second)
    assert Counter(listed(log.having(Status.FITTED))) == Counter(first)
    assert len(added) == (Counter(second) - Counter(first)).total()


@given(EVENTS, EVENTS, st.booleans(), st.booleans(), st.randoms())
def test_any_batches_in_any_order_give_the_same_log(first, later, adds_repeats, dated, random):
    # Of two undated ratings of a pair, the one that comes later is meant to stand.
    later = list({event if dated else event[:2]: event for event in later}.values())
    expected = log_of(first, adds_repeats, dated=dated).union(rows_of(later, dated))[0]
    batches = [[], [], []]
    for event in later:
        random.choice(batches).append(event)
    log = log_of(first, adds_repeats, dated=dated)
    for batch in batches:
        log = log.union(rows_of(batch, dated))[0]
    assert listed(log) == listed(expected)
    assert torch.equal(log.status, expected.status)


@given(EVENTS, st.integers(1, 5), st.integers(0, 3))
def test_histories_in_order_keep_every_event_and_lose_those_of_a_dropped_item(events, length, dropped):
    histories = log_of(events, ordered=True).histories(keeps_events=True).in_order()
    for own, kept in (
        (histories, range(4)),
        (histories.where(histories.columns != dropped), {*range(4)} - {dropped}),
    ):
        in_order = [event for event in sorted(events, key=lambda event: event[3]) if event[1] in kept]
        expected = [
            ([9] * length + [item for owner, item, *_ in in_order if owner == user])[-length:]
            for user in (2, 0)
        ]
        assert own[torch.tensor([2, 0])].events.latest(length, padding=9).tolist() == expected


KINDS = st.fixed_dictionaries({"dated": st.booleans(), "ordered": st.booleans()})


@given(EVENTS, KINDS, EVENTS, KINDS, st.booleans())
def test_a_replay_adds_nothing(first, first_kinds, later, later_kinds, adds_repeats):
    log = log_of(first, adds_repeats, **first_kinds)
    assert not len(log.union(rows_of(first, **first_kinds))[1])
    log = log.union(rows_of(later, **later_kinds))[0]
    again, added = log.union(rows_of(later, **later_kinds))
    assert not len(added) and listed(again) == listed(log)


@given(EVENTS, KINDS, st.integers(-1, 3))
def test_an_undated_rating_corrects_any_other(events, kinds, rating):
    pair = events[0][:2]
    log = log_of(events, **kinds).union(rows_of([(*pair, 9, 0)], dated=False))[0]
    assert values_of(log)[pair] == 9
    assert values_of(log.union(rows_of([(*pair, rating, 0)], dated=False))[0])[pair] == rating


def test_undated_clicks_add_up():
    click = Rows(torch.tensor([1]), torch.tensor([2]))
    log = EventLog.of(click, torch.tensor([Status.FITTED]), SHAPE)
    assert values_of(log.union(click)[0]) == {(1, 2): 2}


def test_a_held_out_event_is_taken_in_when_it_is_given_again():
    events = [(0, 1, 3, 0), (2, 1, 2, 0)]
    log = log_of(events, status=Status.HELD_OUT).union(rows_of(events[:1]))[0]
    assert listed(log) == events
    assert log.status.tolist() == [Status.TAKEN_IN, Status.HELD_OUT]
