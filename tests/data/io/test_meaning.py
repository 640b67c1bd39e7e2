"""Headers, labels, missing users and a trained model's items mean what the file means."""

import pandas as pd
import pytest

from recmodels.data.ids import Ids
from recmodels.data.io.reading import read, read_history, read_item_filter, read_pairs
from recmodels.errors import UserError
from tests.data.io.support import rows

pytestmark = pytest.mark.usefixtures("as_train")
CLICKS = pd.DataFrame({"user": "mia", "item": ["k1", "k2", "k3"]})


@pytest.mark.parametrize("header", ["ref,name,kind,more\n", "Stock list\nref,name,kind,more\n", ""])
@pytest.mark.parametrize("word", ["Book", "Movie", "Video"])
@pytest.mark.parametrize("more", ["20", "Game"])
def test_a_row_with_a_word_such_as_book_is_no_header(saved, header, word, more):
    if header.startswith("Stock"):
        header = header.replace("ref", "item")
    path = saved(f"{header}k1,Dune,{word},{more}\nk2,Up,Toy,{more}\nk3,Emma,{word},{more}\n")
    data = read(CLICKS, items=path)
    assert data.titles.title.tolist() == ["Dune", "Up", "Emma"]
    assert data.item_attributes.iloc[:, 0].tolist() == [word, "Toy", word]


def test_a_row_of_ratings_is_no_header_either(saved):
    path = saved("who,role,what,kind\nmia,Member,dune,Book\nleo,Guest,up,Toy\n")
    assert rows(path, columns={"user": "who", "item": "what"}) == [["mia", "dune"], ["leo", "up"]]
    with pytest.raises(UserError, match="who, role, what, kind"):
        read(path)


def test_a_header_of_nouns_may_follow_a_title(saved):
    assert rows(saved("Sales,Spring\ncustomer,product\nmia,a\n")) == [["mia", "a"]]


@pytest.mark.parametrize("n_lines", [4, 80])
def test_line_breaks_in_quotes_do_not_hide_the_separator(saved, n_lines):
    note = '"' + "\n".join(["user item rating; a\tb"] * n_lines) + '"'
    path = saved(f'Buyer,"Thing\nbought",Note\nmia,Mug,{note}\nleo,Cap,{note}\n')
    with pytest.raises(UserError, match="Buyer, Thing bought, Note"):
        read(path)
    assert rows(path, columns={"user": "Buyer", "item": "Thing bought"}) == [["mia", "Mug"], ["leo", "Cap"]]


def test_lines_are_counted_through_a_header_with_a_line_break(saved):
    with pytest.raises(UserError, match="line 4, column"):
        read(saved('user,item,"rating\n(stars)"\nmia,a,4\nmia,b,\n'))


@pytest.mark.parametrize(
    ("header", "no", "yes"),
    [
        ("click", "0", "1"),
        ("is_purchase", "False", "True"),
        ("EVENT_VALUE", "0.0", "1.0"),
        ("outcome", "0", "1"),
        ("gekauft", "no", "yes"),
        ("y", "-1", "1"),
        ("clicks", "0", "3"),
    ],
)
@pytest.mark.parametrize("n_first", [1, 300])
def test_a_label_is_asked_about_wherever_its_zeros_are(saved, header, no, yes, n_first):
    path = saved(f"user,item,{header}\n" + f"mia,a,{yes}\n" * n_first + f"mia,b,{no}\n")
    with pytest.raises(UserError, match=rf"rating: {header}}}.*rating: null}}"):
        read(path)
    ratings = read(path, columns={"rating": header}).rows.ratings
    assert ratings[-1] <= 0 < ratings[0]
    assert read(path, columns={"rating": None}).rows.ratings is None
    assert len(read_pairs(path)) == n_first + 1


@pytest.mark.parametrize(
    "content", ["user,item,score,click\n1,2,0.3,1\n1,3,0.9,0\n", "user,item,click\n1,2,1\n1,3,\n"]
)
def test_a_label_is_not_hidden_by_a_vague_rating_or_by_blanks(saved, content):
    with pytest.raises(UserError, match=r"'click'.* could be the rating"):
        read(saved(content))


@pytest.mark.parametrize(
    "content",
    [
        "user,item,click\n1,2,1\n1,3,1\n",
        "user,item,shop_id\n1,2,0\n1,3,1\n",
        ",user,item\n0,1,2\n1,1,3\n",
        "user,item,rating,verified\n1,2,5,0\n1,3,4,1\n",
        "user,item,position\n" + "1,2,0\n1,3,1\n" * 40 + "1,4,2\n",
    ],
)
def test_other_columns_are_not_asked_about(saved, content):
    assert len(read(saved(content)).rows) == content.count("\n") - 1


def visits(nobody, n_anonymous, n_known):
    users = [nobody] * n_anonymous + [f"u{row // 3}" for row in range(n_known)]
    return pd.DataFrame({"session": range(len(users)), "user": users, "item": "a"})


@pytest.mark.parametrize("nobody", ["NA", "null", "None", "\\N", "(not set)", "anonymous", "-1", ""])
@pytest.mark.parametrize(("n_anonymous", "n_known"), [(5, 1), (60, 900)])
def test_a_missing_user_is_no_user(saved, nobody, n_anonymous, n_known):
    path = saved(visits(nobody, n_anonymous, n_known).to_csv(index=False))
    advice = r"data.drop_invalid=true.*data.columns='\{user: session\}'"
    with pytest.raises(UserError, match=f"user is missing in {n_anonymous} of .*{advice}"):
        read(path)
    dropped = read(path, drop_invalid=True)
    assert len(dropped.rows) == n_known
    assert f"Dropped {n_anonymous} invalid rows" in repr(dropped)
    assert len(read(path, columns={"user": "session"}).users) == n_anonymous + n_known


def test_a_rare_id_that_looks_missing_stays_an_id():
    assert "NA" in read(visits("NA", 8, 900)).users.strings
    assert list(read_history(visits("NA", 8, 0)).users.strings) == ["NA"]
    assert len(read_pairs(visits("NA", 60, 3))) == 63


ITEMS = Ids(["1", "2", "3", "4", "5", "tt7", "tt8", "Dune"])


@pytest.mark.parametrize(
    ("content", "items"),
    [
        ("Const,Your Rating,Title\n1,5,Up\n2,4,Emma\n", ["1", "2"]),
        ("Position,Link,Title\n1,tt7,Up\n2,tt8,Emma\n", ["tt7", "tt8"]),
        ("book_id,imdb_id\n901,tt7\n902,tt8\n", ["tt7", "tt8"]),
        ("ref,title\n1.0,Up\n2.0,Emma\n", ["1", "2"]),
        ("item,sku\nUp,3\nEmma,4\n", ["3", "4"]),
        ("movieId,title\n901,Dune\n", ["Dune"]),
        ("item,quantity,order_id\n901,2,3\n902,3,4\n", ["901", "902"]),
        ("user,item,rating\n1,901,5\n2,902,4\n", ["901", "902"]),
    ],
)
def test_the_item_column_holds_the_models_items(saved, content, items):
    assert list(read_history(saved(content), ITEMS).items.strings) == items
    assert list(read_item_filter(saved(content), ITEMS)["item"]) == items


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title,Season\nUp,2\nEmma,3\n", "'Season' or 'Title' could be the item"),
        ("Name,Season\nUp,2\nEmma,3\n", "no item column.*Name, Season"),
        ("book_id,isbn\n901,tt7\n", "'isbn' or 'book_id' could be the item"),
        ("tt7,9\ntt8,8\n", "the model's items are in column 0"),
    ],
)
def test_a_history_whose_items_are_in_doubt_is_refused(saved, content, message):
    with pytest.raises(UserError, match=message):
        read_history(saved(content), ITEMS)
