import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import recmodels
from recmodels.data.indexed import Rows
from recmodels.models.periods import Periods, PeriodSettings
from tests.models.planted_groups import drifting_ratings


def cut(times, **settings):
    periods, times = Periods(), torch.as_tensor(times)
    periods.cut(Rows(times, times, times=times), PeriodSettings(**settings))
    return periods


@given(st.lists(st.integers(-20, 20), min_size=1), st.integers(1, 10))
def test_every_period_holds_a_row_and_they_follow_time(offsets, count):
    times = torch.tensor(sorted(offsets)) + 1_700_000_000_000_000  # too close together for floats
    periods = cut(times, periods=count)
    found = periods.index_of(times, len(times))
    assert found.unique_consecutive().tolist() == list(range(len(periods)))
    assert min(2, count, len(set(offsets))) <= len(periods) <= count


def test_periods_hold_equal_numbers_of_rows():
    times = torch.arange(100) ** 3
    assert cut(times, periods=4).index_of(times, 100).bincount().tolist() == [25] * 4


@pytest.mark.parametrize(
    ("length", "code"), [("day", "D"), ("week", "W"), ("month", "M"), ("quarter", "Q"), ("year", "Y")]
)
def test_calendar_periods_agree_with_pandas(length, code):
    times = torch.randint(-(10**14), 10**14, (300,))
    expected = pd.to_datetime(times.numpy(), unit="us").to_period(code).start_time.unique().sort_values()
    assert cut(times, period_length=length).starts.tolist() == expected.as_unit("us").asi8.tolist()


def test_the_past_is_the_first_period_and_the_future_or_no_time_the_last():
    periods = cut([10, 20, 30])
    assert periods.index_of(torch.tensor([-5, 20, 29, 99]), 4).tolist() == [0, 1, 1, 2]
    assert periods.index_of(None, 2).tolist() == [2, 2]


@pytest.mark.parametrize("name", ["dpf", "tucker", "dgd"])
def test_no_times_need_one_period_and_equal_times_give_one(name):
    data, quick = drifting_ratings(20, 15, 150), {"exposure": "none", "trainer": {"max_epochs": 5}}
    with pytest.raises(recmodels.UserError, match="time column"):
        recmodels.fit(name, data.drop(columns="time"))
    timeless = recmodels.fit(name, data.drop(columns="time"), periods=1, **quick)
    instant = recmodels.fit(name, data.assign(time=data["time"].min()), **quick)
    assert len(instant.factors()["periods"]) == 1
    pd.testing.assert_frame_equal(timeless.predict(data), instant.predict(data))
