"""Each column of an items table gets the type that it declares or shows, however its cells are spelled."""

import re
from datetime import date, datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recmodels.data.attribute_types import types_of
from recmodels.data.io.reading import read
from recmodels.errors import UserError

pytestmark = pytest.mark.usefixtures("as_train")
CLICKS = pd.DataFrame({"user": "ann", "item": range(1, 7)})


def typed(source, **options):
    """The kind and the values of a table's only attribute."""
    table = read(CLICKS, items=source, **options).item_attributes
    ((name, found),) = types_of(table).items()
    return found.kind, [None if pd.isna(cell) else cell for cell in table[name].rename(int).sort_index()]


@pytest.fixture
def column(saved):
    def read_column(cells, header="x", sep=",", **options):
        table = pd.DataFrame({"item": range(1, len(cells) + 1), header: cells})
        return typed(saved(table.to_csv(index=False, sep=sep), "items.csv"), **options)

    return read_column


GENRES = [["Film Noir", "Comedy"], ["Comedy", "War"], ["Comedy"], ["War"], [], ["Film Noir"]]
AS_LISTS = "list", ["Comedy|Film Noir", "Comedy|War", "Comedy", "War", None, "Film Noir"]


@pytest.mark.parametrize(
    "spell",
    [
        *(separator.join for separator in ("|", " | ", ",", ", ", ";", "; ")),
        str,
        lambda values: str(values).replace("'", '"'),
        lambda values: str(np.array(values)),
        lambda values: f"[{', '.join(values)}]",
        lambda values: f"{{{','.join(values)}}}",
        lambda values: str([{"name": value} for value in values]),
    ],
)
def test_lists_in_any_spelling(column, spell):
    assert column([*map(spell, GENRES)]) == AS_LISTS


def test_lists_as_objects_and_as_one_row_for_each_value(saved):
    table = pd.DataFrame({"item": range(1, 7), "genre": GENRES})
    mixed = table.assign(genre=[values[0] if len(values) == 1 else values for values in GENRES])
    lines = saved(table.to_json(orient="records", lines=True))
    for source in table, mixed, lines, table.explode("genre"), table.explode("genre")[::-1]:
        assert typed(source) == AS_LISTS


def test_recbole_lists_are_split_at_spaces_and_lose_their_suffix(saved):
    path = saved("item_id:token\tclass:token_seq\n1\tWar Comedy\n2\tWar\n")
    assert read(CLICKS, items=path).item_attributes.to_dict("list") == {"class": ["Comedy|War", "War"]}


@pytest.mark.parametrize(
    ("kind", "cells"),
    [
        ("category", ["Home, Garden", "Home, Garden", "Toys", "Toys"]),
        ("category", ["Lee &amp; Co", "Lee &amp; Co", "Kim &amp; Co", "Kim &amp; Co"]),
        ("category", ["Salem, OR", "Salem, OR", "Bend, OR", "Salem, MA", "Bend, OR"]),
        ("category", ["1,000+", "1,000+", "10,000+", "10,000+"]),
        ("category", ["NA", "NA", "unknown", "unknown"]),
        ("category", ["S", "M", "38", "38", "40", "40"]),
        ("category", ["02134", "02134", "94043", "94043"]),
        ("category", ["2018-19", "2018-19", "2019-20", "2019-20"]),
        ("text", ["A mug for tea of any kind, and for little else", "A cap, and for little else"]),
        ("text", ["http://a/1,0,0.jpg", "http://a/2,0,0.jpg"]),
        ("text", ["Heat, The", "Good, Bad and Ugly, The", "Up"]),
        ("text", [f"A mug of {size} cl for tea" for size in range(20)] + ["A cap | in blue and red wool"]),
        ("text", ["[REC]", "Heat (1995)", "Up (2009)"]),
    ],
)
def test_cells_that_stay_whole(column, kind, cells):
    assert column(cells) == (kind, cells)


def test_bars_keep_the_commas_in_their_values(column):
    cells = ["Home, Garden|Tools", "Home, Garden", "Home|Tools"]
    assert column(cells) == ("list", cells)


def test_lists_of_numbers_are_no_decimals(column):
    assert column(["12,18", "35", "12,18,35", "3,12,18"])[1] == ["12|18", "35", "12|18|35", "12|18|3"]
    assert column(["12,18", "35"], header="genre_ids") == ("list", ["12|18", "35"])


@pytest.mark.parametrize(
    ("cells", "sep"),
    [
        (["4.5", "1200", "-3"], ","),
        (["$4.50", "$1,200.00", "-$3.00"], ","),
        (["£4.50", "£1,200", "£-3"], "\t"),
        (["4,50 €", "1.200,00 €", "−3,00 €"], ";"),
        (["4,5", "1\u202f200", "-3"], ";"),
        (["CHF 4.50", "CHF 1'200", "-3"], ","),
        (["4.5 EUR", "1.2e3 EUR", "-3 EUR"], ","),
        (["450%", "120000%", "-300%"], ","),
    ],
)
def test_numbers_in_any_spelling(column, cells, sep):
    assert column(cells, sep=sep) == ("number", [4.5, 1200, -3])


@pytest.mark.parametrize("stray", ["unknown", "-", "?", "N/A", "n.d.", "#N/A", "unbekannt", "c. 1900"])
def test_a_stray_word_is_a_counted_blank(saved, stray):
    path = saved(f"item,year\n1,1991\n2,{stray}\n3,2004\n4,\n5,2015\n")
    assert typed(path) == ("number", [1991, None, 2004, None, 2015])
    assert f"no number: 1 cell, the first at line 3, column year ({stray!r})" in repr(
        read(CLICKS, items=path)
    )


def test_long_numbers_stay_exact(column):
    assert column(["16777217", "19.99"]) == ("number", [16777217, 19.99])


DAYS = [datetime(2019, 1, 14), datetime(2020, 5, 3), datetime(2021, 12, 30)]


@pytest.mark.parametrize(
    "pattern",
    [
        "%Y-%m-%d",
        "%d.%m.%Y",
        "%m/%d/%Y",
        "%d.%m.%y",
        "%Y%m%d",
        "%d-%b-%Y",
        "%B %d, %Y",
        "%d%b%Y",
        "%H:%M %d/%m/%Y",
    ],
)
def test_dates_in_any_spelling(column, pattern):
    assert column(["unknown", *(day.strftime(pattern) for day in DAYS)]) == ("date", [None, *DAYS])


def test_dates_as_objects_epochs_and_years(column):
    for cells in DAYS, [day.date() for day in DAYS]:
        assert typed(pd.DataFrame({"item": [1, 2, 3], "x": cells})) == ("date", DAYS)
    epochs = [int(pd.Timestamp(day).timestamp()) for day in DAYS]
    assert column(epochs, header="created_at") == ("date", DAYS)
    assert column(epochs, header="revenue") == ("number", epochs)
    years = [datetime(1991, 1, 1), datetime(2004, 1, 1)]
    assert column(["1991", "2004", "2019-01-14"]) == ("date", [*years, DAYS[0]])
    assert column([1991, 2004], item_types={"x": "date"}) == ("date", years)


@pytest.mark.parametrize(
    ("cells", "choice", "first"),
    [
        (["1,200", "3"], "decimal_point", 1200),
        (["1,200", "3"], "decimal_comma", 1.2),
        (["03/04/2024", "05/06/2024"], "%d/%m/%Y", datetime(2024, 4, 3)),
        (["03/04/2024", "05/06/2024"], "%m/%d/%Y", datetime(2024, 3, 4)),
        (["45365", "45366"], "excel", datetime(2024, 3, 14)),
        (["45365", "45366"], "number", 45365),
        (["$5", "€6"], "category", "$5"),
        (["2019-01-14", "2020-05-03", "14.01.2019"], "category", "2019-01-14"),
    ],
)
def test_a_doubtful_column_is_refused_with_advice_that_works(column, cells, choice, first):
    with pytest.raises(
        UserError, match=rf"line \d.*{re.escape(f'''data.item_types='{{added: {choice}}}''')}"
    ):
        column(cells, header="added")
    assert column(cells, header="added", item_types={"added": choice})[1][0] == first


def test_a_stray_spelling_does_not_decide_by_coming_first(column):
    days = pd.date_range("2019-01-14", periods=150)
    assert column(["2019-01-14", *days.strftime("%d.%m.%Y")]) == ("date", [None, *days])


def test_the_ratings_time_format_settles_a_doubt(column):
    assert column(["03/04/2024"], time_format="%d/%m/%Y") == ("date", [datetime(2024, 4, 3)])


@pytest.mark.parametrize(
    ("kind", "cells", "expected"),
    [
        ("category", ["7.0", "11.0"], ["7", "11"]),
        ("category", ["a|b", "a, b", "a"], ["a|b", "a, b", "a"]),
        ("text", ["a|b", "a|b"], ["a|b", "a|b"]),
        ("list", ["b, a", "c, d"], ["a|b", "c|d"]),
        ("list", ["[8.5, 9]", "[9]"], ["8.5|9", "9"]),
        ("number", ["007", "011"], [7, 11]),
    ],
)
def test_a_declared_type_wins(column, kind, cells, expected):
    for key in "x", "X", 1:
        assert column(cells, item_types={key: kind}) == (kind, expected)


@pytest.mark.parametrize(
    ("types", "message"),
    [
        ({"colour": "number"}, "line 2, column colour .* is no number"),
        ({"colour": "date"}, "line 2, column colour .* is no date"),
        ({"color": "list"}, "data.item_types 'color'. Did you mean 'colour'"),
        ({"colour": "categorical"}, "Did you mean 'category'"),
        (["colour"], "maps columns to types"),
    ],
)
def test_a_wrong_declaration_is_named(column, types, message):
    with pytest.raises(UserError, match=message):
        column(["red", "blue"], header="colour", item_types=types)


def test_repeated_ids_are_corrections_unless_they_add_values(saved):
    rows = "item,genre,price\n1,War,5\n2,War,6\n3,Drama,7\n4,War,8\n5,War,9\n"

    def genres(more, **options):
        return read(CLICKS, items=saved(rows + more), **options).item_attributes.genre.tolist()[:2]

    assert genres("1,Drama,5\n") == ["Drama", "War"]
    assert genres("1,Drama,4\n2,Drama,3\n") == ["Drama", "Drama"]
    assert genres("1,Drama,5\n2,Drama,6\n") == ["Drama|War", "Drama|War"]
    assert genres("1,Drama,4\n2,Drama,3\n4,Drama,1\n") == ["Drama|War", "Drama|War"]
    assert genres("1,Drama,5\n", item_types={"genre": "list"}) == ["Drama|War", "War"]
    assert genres("1,Drama,5\n2,Drama,6\n", item_types={"genre": "category"}) == ["Drama", "Drama"]


def test_notes_give_each_type_and_the_cause_of_each_column_left_out():
    table = pd.DataFrame(
        {"Unnamed: 0": [0, 1], "item": [1, 2], "kind": "a", "on": date(2024, 3, 14), "gap": ["", "n/a"]}
    )
    notes = repr(read(CLICKS, items=table.assign(more=[{"a": 1}, {"a": 2}])))
    assert "Types: kind (category), on (date)" in notes
    assert "Left out: Unnamed: 0 (row numbers), gap (blank in every row), more (holds objects" in notes
    assert "on (not in data.item_attributes)" in repr(read(CLICKS, items=table, item_attributes=["kind"]))


def test_a_blank_title_loses_no_attribute(saved):
    data = read(CLICKS, items=saved("item,title,price\n1,,5\n2,,6\n"))
    assert (data.titles, data.item_attributes.price.tolist()) == (None, [5, 6])


CELLS = [
    "",
    "-",
    "7",
    "1,5",
    "2.25",
    "$3",
    "1995",
    "2019-01-14",
    "14.01.2019",
    "a",
    "a, b",
    "b|c",
    "['a']",
    "[0.5]",
]


@given(cells=st.lists(st.sampled_from(CELLS), min_size=6, max_size=6), order=st.permutations(range(6)))
def test_the_order_of_rows_never_matters(cells, order):
    def outcome(table):
        try:
            return read(CLICKS, items=table.assign(title="t")).item_attributes.to_json()
        except UserError:
            return "refused"

    table = pd.DataFrame({"item": range(1, 7), "x": cells, "kind": "a"})
    assert outcome(table.iloc[order]) == outcome(table)
