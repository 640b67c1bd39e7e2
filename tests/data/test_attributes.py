import numpy as np
import pandas as pd
import pytest
import torch

import recmodels
from recmodels.data.attributes import encode
from recmodels.data.preparation import folds
from recmodels.data.splits import Split

RATINGS = pd.DataFrame({"user": ["ann", "bo"] * 3, "item": [1, 2, 3, 4, 5, 6], "rating": [1, 2, 3, 4, 5, 4]})
FILMS = """id,title,genres,price,url,released,code_id
1,Heat (1995),Crime|Drama,1.5,http://a,1995-12-15,7
2,,Drama,,http://b,2000-01-01,7
3,Up (2009),,n/a,http://c,,8
4,Old (1950),Crime,9,http://d,1950-07-02,8
4,Four (1994),Comedy| Drama,3,http://d,1994-01-01,8
5,Five (1999),Comedy,4,http://e,1999-01-01,9
,Nameless (2001),Drama,1,http://g,2001-01-01,9
77,New (2024),Crime|Opera,100,http://f,2024-01-01,9
"""


@pytest.fixture
def films(tmp_path):
    (tmp_path / "films.csv").write_text(FILMS)
    return tmp_path / "films.csv"


def test_columns_get_their_kinds_and_the_last_of_a_repeated_id_stands(films):
    data = recmodels.read(RATINGS, items=films, drop_invalid=True)
    table = data.item_attributes
    assert list(table.index) == ["1", "2", "3", "4", "5", "77"]
    assert table.genres.fillna("").tolist() == [
        "Crime|Drama",
        "Drama",
        "",
        "Comedy|Drama",
        "Comedy",
        "Crime|Opera",
    ]
    np.testing.assert_array_equal(table.price, [1.5, np.nan, np.nan, 3, 4, 100])
    assert table.released[:3].tolist() == [pd.Timestamp("1995-12-15"), pd.Timestamp("2000-01-01"), pd.NaT]
    assert table.code_id.tolist() == list("778899")
    assert "repeated id" in repr(data)
    (note,) = next(folds(data)).side_notes["attributes"]
    assert note.startswith("Attributes of 5 of 6 items: genres (lists of 2 categories), price (a number)")
    assert note.endswith("not learned from: url (text)")


def test_a_setting_picks_the_columns(films):
    assert list(
        recmodels.read(
            RATINGS, items=films, drop_invalid=True, item_attributes=["genres", "year"]
        ).item_attributes
    ) == [
        "genres",
        "year",
    ]
    assert recmodels.read(RATINGS, items=films, drop_invalid=True, item_attributes=[]).item_attributes is None
    with pytest.raises(recmodels.UserError, match=r"'genre'.*genres"):
        recmodels.read(RATINGS, items=films, drop_invalid=True, item_attributes=["genre"])


@pytest.mark.parametrize("form", ["lists", "columns", "csv", "parquet"])
def test_vectors_in_any_form_are_one_block(form, tmp_path):
    vectors = np.random.default_rng(0).normal(size=(6, 5)).round(4)
    table = pd.DataFrame({"item": range(1, 7), "e": vectors.tolist()})
    if form == "columns":
        table = pd.DataFrame(vectors).add_prefix("e_").assign(item=range(1, 7))
    elif form != "lists":
        getattr(table, f"to_{form}")(table := tmp_path / f"vectors.{form}", index=False)
    features = next(folds(recmodels.read(RATINGS, items=table))).training.item_features
    centred, found = vectors - vectors.mean(0), features.matrix.dense().numpy()
    assert features.names == ("e",)
    np.testing.assert_allclose(found @ found.T, centred @ centred.T / (centred**2).sum(1).mean(), atol=1e-4)


def test_levels_and_ranges_are_those_of_the_trained_rows():
    table = pd.DataFrame({"kind": ["a", "a|b", "b", None, "b|unseen"], "size": [0, 10, 20, np.nan, 15.0]})
    (kind, size), _ = encode(table, np.array([True, True, True, True, False]))
    torch.testing.assert_close(
        kind.matrix.dense().square(), torch.tensor([[1, 0], [0.5, 0.5], [0, 1], [0, 0], [0, 1]])
    )
    torch.testing.assert_close(size.matrix.dense()[3:], torch.tensor([[0, 0, 0], [0, 0.5, 0.5]]))


@pytest.mark.parametrize(
    ("sides", "message"),
    [
        ({"users": pd.DataFrame({"user": ["x", "y"], "age": [1, 2]})}, "No user in the table of attributes"),
        ({"users": pd.DataFrame({"user": ["ann"]})}, "only ids"),
        ({"items": pd.DataFrame({"item": [1, 2], "e": [[0.5, 1.5], [0.5]]})}, "not as long as"),
        ({"user_attributes": ["age"]}, "needs a table of users"),
    ],
)
def test_mistakes_are_named(sides, message):
    with pytest.raises(recmodels.UserError, match=message):
        recmodels.fit("bias", recmodels.read(RATINGS, **sides))


def test_equally_common_tags_are_kept_by_name_whatever_their_order():
    tags = pd.DataFrame({"user": "ann", "item": 1, "tag": list("zyxwvutsrqpoz")})
    for rows in tags, tags[::-1]:
        kept = next(folds(recmodels.read(RATINGS, tags=rows), Split(kind="none"))).catalogue.item_tags
        assert kept.tags.tolist() == ["z|o|p|q|r|s|t|u|v|w"]


def test_each_unused_column_has_its_cause():
    table = pd.DataFrame(
        {"same": "a", "late": [np.nan] * 4 + [1], "rare": list("aabcd"), "size": np.arange(5.0)}
    )
    assert encode(table, np.arange(5) < 4)[1] == {
        "same": "one value throughout",
        "late": "blank for all that have rows",
        "rare": "too few share a value",
    }
