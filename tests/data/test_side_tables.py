import pytest

from recmodels.data.io.reading import read
from recmodels.errors import UserError


@pytest.fixture
def side(saved):
    def read_side(option, content, name="side.txt"):
        data = read(saved("1,7,4\n2,8,3\n"), **{option: saved(content, name)})
        table = getattr(data, {"items": "titles", "events": "browsed"}.get(option, option))
        return table.to_numpy().tolist()

    return read_side


@pytest.mark.parametrize(
    ("option", "content", "expected"),
    [
        ("tags", "userId,movieId,tag,timestamp\n1,7,NA,5\n1,8,,6\n", [["1", "7", "NA"]]),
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
        ("items", "title,item\nUp,7\n", [["7", "Up"]]),
    ],
)
def test_side_tables(side, option, content, expected):
    assert side(option, content) == expected


@pytest.mark.parametrize(
    ("option", "content", "message"),
    [
        ("tags", "1,7\n", "no tag column"),
        ("trust", "a,b\n1,2\n", "header user,trusted,weight"),
        ("trust", "1,2,1\n2,1,-1\n", "line 2.*negative"),
        ("genome", "7,dark,80\n", "not from 0 to 1"),
        ("items", "title,genre\nUp,Drama\n", "header item,title"),
    ],
)
def test_refused_side_tables(side, option, content, message):
    with pytest.raises(UserError, match=f"side.txt.*{message}"):
        side(option, content)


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
