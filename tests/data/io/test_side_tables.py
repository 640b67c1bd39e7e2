import pandas as pd
import pytest

from recmodels.data.io.reading import read
from recmodels.errors import UserError

pytestmark = pytest.mark.usefixtures("as_train")


@pytest.fixture
def side(saved):
    def read_side(option, content, name="side.txt", ratings="1,7,4\n2,8,3\n", **options):
        data = read(saved(ratings), **{option: saved(content, name)}, **options)
        table = getattr(data, {"items": "titles", "events": "browsed"}.get(option, option))
        return table.to_numpy().tolist()

    return read_side


@pytest.mark.parametrize(
    ("option", "content", "expected"),
    [
        ("tags", "userId,movieId,tag\n1,7,NA\n1,8,\n", [["1", "7", "NA"]]),
        ("tags", "userID\tartistID\ttagID\tday\n1\t7\t13\t1\n", [["1", "7", "13"]]),
        ("tags", '1::7::"so so::5\n2::8::ok"::6\n', [["1", "7", '"so so'], ["2", "8", 'ok"']]),
        ("trust", "1 2 0.5\n2 9 1\n", [["1", "2", 0.5], ["2", "9", 1]]),
        ("trust", "friendID\tuserID\n2\t1\n", [["1", "2", 1]]),
        ("genome", "tag,item,relevance\ndark,7,0.25\n", [["7", "dark", 0.25]]),
        ("events", "item,user,when\n7,2,yesterday\n", [["2", "7"]]),
        ("items", '07::"Q" & A, Pt 1::Drama\n8::Up: Down::\n', [["07", '"Q" & A, Pt 1'], ["8", "Up: Down"]]),
        (
            "items",
            "7|Été, L' (1995)||0\n8|Up|x|1\n".encode("latin-1"),
            [["7", "Été, L' (1995)"], ["8", "Up"]],
        ),
        ("items", "movieId,title\n7,Old\n8,\n7,New\n", [["7", "New"]]),
        ("items", "item_id:token\tfilm_title:token_seq\n7\tUp\n", [["7", "Up"]]),
        (
            "items",
            "item,year,title\n7,1999,Sun, Moon, Sea\n8,2001,Up\n",
            [["7", "Sun, Moon, Sea"], ["8", "Up"]],
        ),
        ("items", "7,Up\n8,Sun, Moon\n", [["7", "Up"], ["8", "Sun, Moon"]]),
        ("items", "isbn,book_id,title\n501,7,Up\n", [["7", "Up"]]),
        (
            "items",
            "id,book_id,title\n7,501,Up\n8,7,Down\n9,502,Left\n",
            [["7", "Up"], ["8", "Down"], ["9", "Left"]],
        ),
        ("items", "name,ref\nUp,7\nDown,8\n", [["7", "Up"], ["8", "Down"]]),
        ("items", ",item,title\n7,8,Up\n8,9,Down\n", [["8", "Up"], ["9", "Down"]]),
        ("items", "title,item\nUp,7\n", [["7", "Up"]]),
    ],
)
def test_side_tables(side, option, content, expected):
    assert side(option, content) == expected


@pytest.mark.parametrize(
    ("option", "content", "message"),
    [
        ("tags", "1,7\n", "no tag column"),
        ("trust", "a,b\n1,2\n", "data.trust_columns"),
        ("trust", "1,2,1\n2,1,-1\n", "line 2.*negative"),
        ("genome", "7,dark,80\n", "not from 0 to 1"),
        ("items", "title,genre\nUp,Drama\n", "no item column.*data.items_columns"),
        ("items", "7,1999,Up\n8,2001,Down\n", "does not look like titles.*data.items_columns"),
        ("items", "item,title,genre\n7,Sun, Moon,Drama\n", "line 2 "),
        ("items", "old,new,title\n7,8,Up\n8,7,Down\n", "'old' or 'new' could be the item"),
    ],
)
def test_refused_side_tables(side, option, content, message):
    with pytest.raises(UserError, match=f"side.txt.*{message}"):
        side(option, content)


def test_side_tables_name_their_columns(side):
    titles = side("items", "7,1999,Up\n8,2001,Sun, Moon\n", items_columns={"title": 2})
    assert titles == [["7", "Up"], ["8", "Sun, Moon"]]
    assert side("trust", "to,from\n2,1\n", trust_columns={"user": "from", "trusted": "to"}) == [["1", "2", 1]]


def test_ratings_may_name_their_items_by_title(side):
    assert side("items", "item,title\n7,Up\n", ratings="user,title\nmia,Up\n") == [["Up", "Up"]]


DATED = "user,item,date\n1,7,2024-03-01\n"
DAY = pd.Timestamp("2024-03-14")


@pytest.mark.parametrize(
    ("option", "content", "expected"),
    [
        ("tags", "userId,movieId,tag,timestamp\n1,7,dark,1710374400\n", ["1", "7", "dark", DAY]),
        ("tags", "1::7::dark::1710374400\n", ["1", "7", "dark", DAY]),
        ("events", "date,user,item\n14 Mar 2024,1,7\n", ["1", "7", DAY]),
        ("events", "1,7,view,2024-03-14\n", ["1", "7", DAY]),
        ("trust", "1 2 0.5 1710374400000\n", ["1", "2", 0.5, DAY]),
        ("trust", "1 2 1710374400\n", ["1", "2", 1, DAY]),
        ("events", "user,item,time\n1,7,35\n", ["1", "7"]),
        ("events", "user,item,date\n1,7,lately\n", ["1", "7"]),
        ("events", "user,item,date\n1,7,\n", ["1", "7"]),
        ("tags", "1,7,dark,3\n", ["1", "7", "dark"]),
    ],
)
def test_a_side_table_keeps_a_column_that_is_clearly_a_time(side, option, content, expected):
    assert side(option, content, ratings=DATED) == [expected]


def test_a_side_tables_time_may_be_chosen_or_left_out(side):
    content = "user,item,seen,date\n1,7,2024-03-14,03/04/2024\n"
    with pytest.raises(UserError, match="two ways"):
        side("events", content, ratings=DATED)
    assert side("events", content, ratings=DATED, events_columns={"time": "seen"}) == [["1", "7", DAY]]
    assert side("events", content, ratings=DATED, events_columns={"time": None}) == [["1", "7"]]
    assert side("events", content) == [["1", "7"]]  # the ratings have no times to compare with


@pytest.mark.parametrize(("cell", "day"), [("04/03/2024", 4), ("1710374400", 14)])
def test_the_ratings_time_format_serves_a_side_table_that_needs_it(side, cell, day):
    ratings = "user,item,date\n1,7,01/03/2024\n"
    events = side("events", f"user,item,date\n1,7,{cell}\n", ratings=ratings, time_format="%d/%m/%Y")
    assert events[0][2] == DAY.replace(day=day)


def test_a_side_table_counts_steps_when_the_ratings_do(saved):
    data = read(saved("user,item,time\n1,7,5\n"), events=saved("user,item,time\n1,8,5\n", "events.csv"))
    assert data.browsed["time"].to_numpy().view("int64").tolist() == data.rows.times.tolist() == [5_000_000]


def test_a_genome_in_two_files(side, saved):
    scores = "movieId,tagId,relevance\n7,2,0.5\n7,10,0.25\n"
    with pytest.raises(UserError, match=r"Put genome-tags\.csv beside it"):
        side("genome", scores, "genome-scores.csv")
    saved("tagId,tag\n2,dark\n", "genome-tags.csv")
    with pytest.raises(UserError, match="does not name every tag"):
        side("genome", scores, "genome-scores.csv")
    saved("tagId,tag\n1,007\n2,dark\n10,airy\n", "genome-tags.csv")
    assert side("genome", scores, "genome-scores.csv") == [["7", "dark", 0.5], ["7", "airy", 0.25]]


def test_notes_count_the_rows_with_known_ids(saved):
    data = read(saved("1,7,4\n2,8,3\n"), trust=saved("1,2\n1,9\n", "trust.csv"))
    assert "Trust: 2 rows, 1 with known ids" in repr(data)
