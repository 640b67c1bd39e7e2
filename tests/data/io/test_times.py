from datetime import date, datetime

import pandas as pd
import pytest

from recmodels.data.io.reading import read
from recmodels.errors import UserError

pytestmark = pytest.mark.usefixtures("as_train")

DAYS = [datetime(2023, 3, 4), datetime(2023, 5, 25)]
MOMENTS = [datetime(2023, 3, 4, 9, 30), datetime(2023, 5, 25, 18, 5)]


@pytest.fixture
def times_of(saved):
    def read_times(cells, **options):
        path = saved("user\titem\ttime\n" + "".join(f"mia\t{at}\t{cell}\n" for at, cell in enumerate(cells)))
        return read(path, **options).to_frame()["time"].tolist()

    return read_times


@pytest.mark.parametrize(
    "pattern",
    [
        "%Y-%m-%d",
        "%Y/%m/%d",
        "%Y%m%d",
        "%d/%m/%Y",
        "%m/%d/%Y",
        "%d.%m.%y",
        "%d-%b-%y",
        "%B %d, %Y",
        "%d %b %Y",
    ],
)
def test_spellings_of_days(times_of, pattern):
    assert times_of([day.strftime(pattern) for day in DAYS]) == DAYS


@pytest.mark.parametrize(
    "cells",
    [
        ["1677922200", "1685037900"],
        ["1677922200.0", "1685037900.0"],
        ["1677922200000", "1685037900000"],
        ["1677922200000000", "1685037900000000"],
        ["1677922200000000000", "1685037900000000000"],
        ["20230304093000", "20230525180500"],
        ["2023-03-04T09:30:00", "2023-05-25 18:05"],
        ["2023-03-04T10:30:00+01:00", "2023-05-25T14:05:00-04:00"],
        ["2023-03-04T09:30:00Z", "2023-05-25T18:05:00Z"],
        ["2023-03-04 09:30:00 UTC", "2023-05-25 18:05:00 UTC"],
        ["3/4/23 9:30", "5/25/23 18:05"],
        ["3/4/2023 9:30 AM", "5/25/2023 6:05 PM"],
        ["3/4/2023 9:30\u202fAM", "5/25/2023 6:05\u202fPM"],
        ["09:30 04/03/2023", "18:05 25/05/2023"],
        ["04-03-2023 09:30", "25-05-2023 18:05"],
        ["Sat, 04 Mar 2023 10:30:00 +0100", "Thu, 25 May 2023 20:05:00 +0200"],
    ],
)
def test_spellings_of_moments(times_of, cells):
    assert times_of(cells) == MOMENTS


@pytest.mark.parametrize("march", ["Mar", "March"])
def test_may_first_does_not_decide_how_months_are_spelled(times_of, march):
    assert times_of(["25 May 2023", f"4 {march} 2023"]) == DAYS[::-1]


def test_close_times_stay_apart(times_of):
    for cells in ["1700000000001", "1700000000002"], ["1700000000.001", "1700000000.002"]:
        assert [time.microsecond for time in times_of(cells)] == [1000, 2000]


@pytest.mark.parametrize(
    ("cells", "time_format", "first"),
    [
        (["04/03/2023", "05/03/2023"], "%d/%m/%Y", DAYS[0]),
        (["03/04/2023", "03/05/2023"], "%m/%d/%Y", DAYS[0]),
        (["23-03-04", "23-05-25"], "%y-%m-%d", DAYS[0]),
        (["04032023", "25052023"], "%d%m%Y", DAYS[0]),
        (["44989.3958333333", "45071"], "excel", MOMENTS[0]),
    ],
)
def test_two_readings_need_the_setting(times_of, cells, time_format, first):
    with pytest.raises(UserError, match=r"line 2, column time.*data\.time_format"):
        times_of(cells)
    assert times_of(cells, time_format=time_format)[0] == first


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["25/03/2023", "03/25/2023"], "data.time_format"),
        (["1677922200000", "1685037900"], "line 3.*units were mixed"),
        (["1.68E+09", "1.69E+09"], "rounded by a spreadsheet"),
        (["1677922200", ""], "line 3.*not a time"),
        (["2023-03-04", "now"], "line 3.*not a time"),
        (["2023-03-04", "2023-02-30"], "line 3.*not a time"),
        (["20230304", "20231301"], "line 3.*not a time"),
        (["2023-03-04 09:30 EST", "2023-05-25 18:05 PDT"], "data.time_format"),
        (["", ""], r"data.columns='\{time: null\}'"),
    ],
)
def test_refused_times(times_of, cells, message):
    with pytest.raises(UserError, match=message):
        times_of(cells)


@pytest.mark.parametrize("time_format", ["iso", "%Q", "%d%d", 5])
def test_a_wrong_format_is_named(times_of, time_format):
    with pytest.raises(UserError, match=r"data\.time_format"):
        times_of(["2023-03-04"], time_format=time_format)


@pytest.mark.parametrize(
    "column",
    [
        pd.Series(DAYS).astype("datetime64[ns]"),
        pd.Series(DAYS).dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"),
        pd.Series([date(2023, 3, 4), date(2023, 5, 25)]),
        pd.Series([date(2023, 3, 4), date(2023, 5, 25)], dtype="date32[pyarrow]"),
        pd.Series([1677888000.0, 1684972800.0]),
        pd.Series([1677888000, 1684972800], dtype="uint32"),
        pd.Series([20230304, 20230525]),
    ],
)
def test_times_in_frames_and_parquet(tmp_path, column):
    frame = pd.DataFrame({"user": 1, "item": [1, 2], "time": column})
    frame.to_parquet(tmp_path / "a.parquet")
    for source in frame, tmp_path / "a.parquet":
        assert read(source).to_frame()["time"].tolist() == DAYS


def test_the_callers_times_are_not_shared():
    frame = pd.DataFrame({"user": 1, "item": [1, 2], "time": pd.Series(DAYS).astype("datetime64[us]")})
    read(frame).rows.times.zero_()
    assert frame["time"].tolist() == DAYS
