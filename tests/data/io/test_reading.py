"""Formats, headers, ids and ratings. Each case gives the right rows, or an error that names the cause."""

import gzip
import io
import re
import unicodedata
import zipfile
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from recmodels.data.io import delimited, files
from recmodels.data.io.reading import read, read_pairs
from recmodels.errors import UserError
from recmodels.ops import memory
from tests.data.io.support import rows

pytestmark = pytest.mark.usefixtures("as_train")

CLEAN = "user,item,rating\nmia,Crème,4.5\nmia,Old Town,2\nléo,Crème,3\n"
ROWS = [["mia", "Crème", 4.5], ["mia", "Old Town", 2], ["léo", "Crème", 3]]
BODY = CLEAN.split("\n", 1)[1]


def zipped(**members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return content.getvalue()


SAME_AS_CLEAN = {
    "clean": CLEAN,
    "no header": BODY,
    "no last line end": CLEAN.strip(),
    "windows line ends": CLEAN.replace("\n", "\r\n"),
    "old mac line ends": CLEAN.replace("\n", "\r"),
    "doubled line ends": CLEAN.replace("\n", "\r\r\n"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "windows-1252": CLEAN.encode("cp1252"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    "colons": BODY.replace(",", "::"),
    "colons under a header": CLEAN.replace(",", "::"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "decimal commas in every row": "mia;Crème;4,5\nmia;Old Town;2,0\nléo;Crème;3,0\n",
    "quoted decimal comma": CLEAN.replace("4.5", '"4,5"'),
    "aligned with spaces": 'user item   rating\n mia Crème  4.5 \n mia "Old Town" 2\n léo Crème  3 ',
    "spaces after commas": CLEAN.replace(",", ", ").replace("Old Town", '"Old Town"'),
    "all quoted": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
    "excel's hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "excel's hint and no header": "sep=;\n" + BODY.replace(",", ";"),
    "title lines": "Ratings export,,\n# made 2024-05-01\n\n" + CLEAN,
    "a title that names the columns": "user item ratings\n" + CLEAN,
    "empty rows": "\n" + CLEAN.replace("2\n", "2\n\n,,\n   \n,,,,\n") + ",,\n",
    "separators trail every line": CLEAN.replace("\n", ",\n"),
    "separators trail the rows": "user,item,rating\n" + BODY.replace("\n", ",\n"),
    "separators trail the header": "user,item,rating,\n" + BODY,
    "separators trail some rows": CLEAN.replace("4.5\n", "4.5,\n"),
    "separators trail and no header": BODY.replace(",", "\t").replace("\n", "\t\n"),
    "comments": "# made today\n#v2\n" + CLEAN.replace("2\n", "2\n# checked, twice, by us\n#\n#more\n"),
    "comments and no header": "#v2\n# one two three\n" + BODY.replace(",", "\t") + "# end",
    "comments among spaces": '# a b\nmia Crème 4.5\n# part 2\nmia "Old Town" 2\nléo Crème 3\n',
    "header in a comment": "# item,user,rating\nCrème,mia,4.5\nOld Town,mia,2\nCrème,léo,3\n",
    "columns in a comment": "# Fields: item user rating\nCrème;mia;4.5\nOld Town;mia;2\nCrème;léo;3",
    "a column of numbers headed #": "#,user,item,rating\n1,mia,Crème,4.5\n2,mia,Old Town,2\n3,léo,Crème,3\n",
    "no-break spaces": CLEAN.replace("Old Town", "Old\xa0Town\u202f").replace(",2", ",2\xa0"),
    "other names": "Customer ID,ISBN,Book-Rating\n" + BODY,
    "typed names": "user_id:token,item_id:token,rating:float\n" + BODY,
    "other order and columns": ",Stars,review,MOVIE_ID,userId\n"
    '0,4.5,"a,\nb",Crème,mia\n1,2,,Old Town,mia\n2,3,c,Crème,léo\n',
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "zip from a mac": zipped(**{"a.csv": CLEAN, "__MACOSX/._a.csv": "x"}),
    "json lines": '{"user":"mia","item":"Crème","rating":4.5}\n\n'
    '{"item":"Old Town","user":"mia","rating":2}\n'
    '{"user":"l\\u00e9o","item":"Crème","rating":"3","more":[1]}',
}


@pytest.mark.parametrize("form", SAME_AS_CLEAN)
def test_a_table_reads_the_same_however_it_is_saved(saved, form):
    assert rows(saved(SAME_AS_CLEAN[form], "评分 (v1) [a].txt")) == ROWS


REFUSED = {
    "empty": ("", "it is empty"),
    "header alone": ("user,item,rating\n", "no rows"),
    "one column": ("mia\nleo\n", "do not share a separator"),
    "unknown header": ("who,what,how\n1,2,3\n", "who, what, how.*data.columns"),
    "unknown header over text ids": ("who,what,how\nmia,a,3\n", "who, what, how.*data.columns"),
    "half-known header": ("user,thing\nmia,a\nmia,b\n", "no item column.*user, thing"),
    "header or data": ("who,what\nmia,a\nmia,b\n", "whether line 1 .* is a header or data"),
    "numbered header": ("0,1,2\nmia,a,4\n", "line 1 numbers the columns"),
    "rival columns": ("user,track_id,artist_id\n1,2,3\n", "'track_id' or 'artist_id'.*data.columns"),
    "a rating by another name": ("user,item,rating_out_of_5\n1,2,3\n", "'rating_out_of_5'.*data.columns"),
    "twin columns": ("user,item,rating,rating\n1,2,3,4\n", "could be the rating.*rating: 2.*rating: 3"),
    "data above the header": ("leo,b,1\n" + CLEAN, "line 1 .* looks like data"),
    "title above no header": ("Exported 2024\n1\t2\t3\n1\t3\t4\n", "Exported"),
    "second header": ("user,item\n1,2\nuser,item\n", "line 3.*repeats the header"),
    "short row": (CLEAN + "\nleo,b\n", "line 6 .* 3 cells"),
    "unquoted decimal comma": (CLEAN + "leo,b,4,5\n", "line 5 .* 3 cells"),
    "unquoted decimal comma after trailing separators": ("user,item,rating\n1,2,3,\n1,3,4,5\n", "line 3 "),
    "ragged among spaces": ("a,Old Town,4\nb,New Town\nc,Big Town,3\n", "line 2 "),
    "quote left open": ('user,item,rating,note\n1,2,3,ok\n1,3,4,"so\n2,2,5,ok\n', "line 3 has a quote"),
    "blank rating": (CLEAN + "\nleo,b,\nleo,c,nan\nleo,d,inf\n", "line 6, column rating.*3 invalid rows"),
    "line count with a break in a cell": (
        'user,item,rating\n1,"a\nb",3\n1,c,good\n',
        "line 4, column rating",
    ),
    "too large for float32": (CLEAN + "leo,b,1e39\n", "line 5.*not a finite number"),
    "mixed decimal marks": (CLEAN + 'leo,b,"1,5"\nleo,c,2.5\n', "line 5, column rating"),
    "comma of either kind": ('user,item,plays\n1,2,"1,234"\n1,3,56\n', "line 2.*thousands.*data.scale"),
    "point of either kind": ("user;item;plays\n1;3;56\n1;2;1.234\n", "line 3.*thousands.*data.scale"),
    "blank id": ("user,item,rating\n1,2,3\n,4,5\n", "line 3, column user.*data.drop_invalid"),
    "id rounded by excel": ("user,isbn\n1,9.78032E+12\n", "line 2.*lost its last digits"),
    "id rounded, with a comma": ("user;isbn\n1;9,78032E+12\n", "line 2.*lost its last digits"),
    "id rounded, in lower case": ("user,isbn\n1,9.78e+12\n", "line 2.*lost its last digits"),
    "id rounded to one digit": ("user,isbn\n1,1E+13\n", "line 2.*lost its last digits"),
    "id rounded by a float": ("user,isbn\n1,1.2345678901234568e+18\n", "line 2.*lost its last digits"),
    "a row or a comment": (CLEAN + "# leo,b,1\n", "line 5 .* looks like data, but is a comment"),
    "a click or a comment": ("user,item\n1,a\n# leo,b\n", "line 3 .* looks like data"),
    "a shifted row": ("user,item,note\n1,Up,\n2,Sun, Moon,\n", "line 3 "),
    "separators differ by line": ("1,2,3\n1\t3\t4\n2;2;5\n", "do not share a separator"),
    "numbered header over integers": ("0,1,2\n17,40,4\n", "line 1 numbers the columns"),
    "times in third place": ("1,2,1700000000\n1,3,1700000100\n", r"data.columns='\{time: 2\}'"),
    "dates in third place": ("1,2,2024-01-31\n1,3,2024-02-01\n", r"data.columns='\{time: 2\}'"),
    "gbk": ("user,item\n1,霸王别姬\n".encode("gbk"), "UTF-8"),
    "utf-8 with a stray byte": (CLEAN.encode() + b"leo,caf\xe9,1\n", "line 4.*garbled"),
    "binary": (bytes(range(256)), "Save it as CSV"),
    "cut gzip": (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "damaged"),
    "cut parquet": (b"PAR1 and no more", "damaged"),
    "zip of several": (zipped(a=CLEAN, b=CLEAN), r"2 files \(a, b\)"),
    "workbook": (zipped(**{"[Content_Types].xml": ""}), "workbook is damaged"),
    "json array": ('[{"user": 1, "item": 2}]', "JSON array"),
    "cut json": ('{"user":1,"item":2}\n{"user":1,', "line 2"),
    "json list for an id": ('{"user":[1],"item":2}', "lists or objects"),
    "long line": (CLEAN + "a" * 2**20 + ",b,1\n", "line 5 is longer than the limit"),
    "long id": (CLEAN + "a" * 200_000 + ",b,1\n", "line 5.*limit of 4,096"),
}


@pytest.mark.parametrize("form", REFUSED)
def test_a_doubtful_file_is_refused_by_name(saved, form):
    content, message = REFUSED[form]
    with pytest.raises(UserError, match=f"ratings.csv.*{message}"):
        read(saved(content))


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("mia,a\nmia,b\n", {}, [["mia", "a"], ["mia", "b"]]),
        ("u1,i1\nu2,i2\n", {}, [["u1", "i1"], ["u2", "i2"]]),
        ("mia,a\nleo,b\n", {"columns": {"user": 0, "item": 1}}, [["mia", "a"], ["leo", "b"]]),
        ("0,1,2\n1,1,3\n", {}, [[0, 1, 2], [1, 1, 3]]),
        ("a,b,c\n1,2,3\n", {"columns": {"user": "B", "item": "a", "rating": 2}}, [[2, 1, 3]]),
        ("a,b,c\n1,2,3\n", {"columns": {"user": 1, "item": 0, "rating": 2}}, [[2, 1, 3]]),
        ("9,1,2,3\n", {"columns": {"user": 1, "item": 2, "rating": 3}}, [[1, 2, 3]]),
        ("user,item,rating\n1,2,x\n", {"columns": {"rating": None}}, [[1, 2]]),
        ("user_name,user_id,title,movieId,score,rating\na,1,b,2,9,3\n", {}, [[1, 2, 3]]),
        ("customer,product,rating\nuser,item,3\n", {}, [["user", "item", 3]]),
        ('"1";"a \\"b\\";";"4"\n"2";"c";"5"\n', {}, [[1, 'a "b";', 4], [2, "c", 5]]),
        ('1,"a\\",4\n2,"c\\d",5\n', {}, [[1, "a\\", 4], [2, "c\\d", 5]]),
        ("1|Sun, Moon|4\n2|Salt, Sea|5\n", {}, [[1, "Sun, Moon", 4], [2, "Salt, Sea", 5]]),
        ("#1,a,4\n#2,b,5\n", {}, [["#1", "a", 4], ["#2", "b", 5]]),
        ('user,item\n"# 1","a\n# b"\n', {}, [["# 1", "a\n# b"]]),
        ('user,isbn\n1,"=""007"""\n', {}, [[1, "007"]]),
        ("user,item\n1,1e+05\n1,12e45678\n", {}, [[1, "100000"], [1, "12e45678"]]),
        ("1 2 4,5\n1 3 2,5\n", {}, [[1, 2, 4.5], [1, 3, 2.5]]),
        ("1,ns::a,4\n", {}, [[1, "ns::a", 4]]),
        ('1\t"Weird" Al\t4\n2\t"b\t5\n', {}, [[1, '"Weird" Al', 4], [2, '"b', 5]]),
        ("user,item\n1.0,2.0\n3.0,2.5\n", {}, [[1, "2.0"], [3, "2.5"]]),
        ('user,item,plays\n1,2,"1,234"\n1,3,"1,000,000"\n', {}, [[1, 2, 1234], [1, 3, 1e6]]),
        ("user;item;plays\n1;2;1.234,5\n", {}, [[1, 2, 1234.5]]),
        ("user;item;rating\n1;2;4,125\n", {"scale": (1, 5)}, [[1, 2, 4.125]]),
        ("user,item,rating\n1,2,0\n1,3,-7.5\n1,4,+2e1\n", {}, [[1, 2, 0], [1, 3, -7.5], [1, 4, 20]]),
        ('{"user":12345678901234567890123,"item":7.0}', {}, [["12345678901234567890123", 7]]),
    ],
)
def test_right_rows(saved, content, options, expected):
    assert rows(saved(content), **options) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": {"usr": 0}}, "Did you mean 'user'"),
        ({"columns": {"user": None}}, "must be a header or a position"),
        ({"columns": {"user": "who"}}, "user in data.columns is 'who'"),
        ({"columns": {"rating": 7}}, "rating in data.columns is 7"),
        ({"columns": {"user": 0, "item": 0}}, "two roles"),
        ({"columns": {"user": 1, "item": 2}}, "rating's position"),
        ({"columns": ["user", "item"]}, "must map"),
        ({"scale": (1, 4)}, "line 2.*outside 1 to 4.*data.scale"),
        ({"scale": (1, 4), "drop_invalid": True}, "outside 1 to 4"),
        ({"scale": (5, 1)}, "lowest and the highest"),
        ({"layout": "wide"}, "rows, lists or matrix"),
        ({"missing": {"a": 1}}, "data.missing takes"),
        ({"scale": 5}, "lowest and the highest"),
    ],
)
def test_wrong_options(saved, options, message):
    with pytest.raises(UserError, match=message):
        read(saved("1,2,3,1700000000\n1,3,5,1700000001\n"), **options)


@pytest.mark.parametrize(
    "odd",
    ["007", "00", "0x7", "+7", "-7", "-0", "7.0", "7e0", "NA", "null", "4294967303", "9007199254740993"],
)
@pytest.mark.parametrize("separator", [",", ";", "\t", " ", "::"])
def test_an_id_that_looks_like_another_stays_apart(saved, odd, separator):
    data = read(saved(f"7,7\n0,0\n{odd},{odd}\n".replace(",", separator)))
    assert list(data.users.strings) == list(data.items.strings) == sorted(["7", "0", odd])


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_file_that_is_read_in_pieces_loses_no_row(saved, monkeypatch, line_end):
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 32)
    expected = [[row % 7, row, row % 5] for row in range(200)]
    assert rows(saved("".join(f"{u},{i},{r}{line_end}" for u, i, r in expected))) == expected


def test_notes_say_what_was_understood(saved):
    content = "userId;Film;Stars;Date;mood\n1;a;0;2024-03-14;x\n1;a;2;2024-03-15;x\n"
    content += "2;b;9;2024-04-01;x\n3;c;?;2024-04-02;x\n"
    data = read(saved(content), drop_invalid=True)
    assert (len(data.rows), list(data.users.strings), list(data.items.strings)) == (3, ["1", "2"], ["a", "b"])
    for fact in [
        "semicolons",
        "rating = Stars",
        "ignored: mood",
        "Dropped 1 invalid row, the first at line 5",
        "3 ratings, 2 users, 2 items, scale 0 to 9, from 2024-03-14 to 2024-04-01",
        "1 row merged",
    ]:
        assert fact in repr(data)


def test_repeats_are_counted_when_users_times_items_is_large():
    count = 2**16 + 1  # (0, 0) and (2**16 - 1, 1) would share a 32-bit key
    ids = [f"{index:05}" for index in range(count)]
    frame = pd.DataFrame({"user": [*ids, ids[-2]], "item": [*ids, ids[1]]})
    assert "merged" not in repr(read(frame))


def test_control_characters_never_reach_a_message(saved):
    assert "\x1b" not in repr(read(saved("user,item,\x1b[2J\n1,2,3\n")))
    with pytest.raises(UserError) as error:
        read(saved("a,b,\x1b[2J\n1,2,3\n"))
    assert "\x1b" not in str(error.value)


def test_sources_that_are_no_table(tmp_path):
    for source, message in [(tmp_path / "absent", "no such file"), (tmp_path, "folder"), ("", "empty")]:
        with pytest.raises(UserError, match=message):
            read(source)


def test_an_archive_that_unpacks_too_far_is_refused(saved, monkeypatch):
    monkeypatch.setattr(files, "ALLOWED_UNPACKED_BYTES", 2**20)
    for packed in gzip.compress(b"1,2\n" * 2**19), zipped(a="1,2\n" * 2**19):
        with pytest.raises(UserError, match="unpacks to more than 1 MiB"):
            read(saved(packed))


def test_a_file_too_large_for_memory_is_refused(saved, monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 100)
    with pytest.raises(UserError, match=r"needs about .* GB"):
        read(saved(CLEAN))


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame({"item": [7, 8], "user": [1, 1], "rating": [4, 2]}),
        pd.DataFrame([[1, 7, 4], [1, 8, 2]]),
        pd.DataFrame({"user": [1, " 1"], "item": [7.0, 8.0], "rating": ["4", Decimal(2)]}),
        pd.DataFrame({"user": [b"1", b"1"], "item": pd.Categorical([7, 8], [9, 8, 7]), "rating": [4, 2]}),
        pd.DataFrame({"user": [1, 1], "item": [7, 8], "rating": [4, 2]}).set_index(["user", "item"]),
        pd.DataFrame({"user": [1, None, 1], "item": [7, None, 8], "rating": [4, None, 2]}).convert_dtypes(),
    ],
)
def test_frames(frame):
    before = frame.copy()
    data = read(frame)
    assert data.to_frame().to_numpy().tolist() == [[1, 7, 4], [1, 8, 2]]
    assert list(data.items.strings) == ["7", "8"]
    data.rows.ratings.zero_()
    pd.testing.assert_frame_equal(frame, before)


@pytest.mark.parametrize(
    ("users", "message"),
    [
        ([1, None], r"row 1 \(counted from 0\), column user"),
        ([1, 2.0**53], "lost its last digits"),
        (np.array([1, 2**24 + 1], dtype=np.float32), "lost its last digits"),
    ],
)
def test_frames_with_damaged_ids(users, message):
    with pytest.raises(UserError, match=message):
        read(pd.DataFrame({"user": users, "item": ["a", "b"]}))


def test_parquet_keeps_long_ids_beside_gaps(tmp_path):
    users = pd.array([2**53 + 1, None], dtype="Int64")
    pd.DataFrame({"user": users, "item": ["a", "b"]}).to_parquet(tmp_path / "a.parquet")
    assert rows(tmp_path / "a.parquet", drop_invalid=True) == [[2**53 + 1, "a"]]


def test_pairs_keep_their_rows_and_ignore_ratings(saved):
    pairs = read_pairs(
        saved("item,user,rating,date\nb,07,,2024-01-02\na,7,x,2024-01-03\nb,07,1,2024-01-01\n")
    )
    assert pairs[["user", "item"]].to_numpy().tolist() == [["07", "b"], ["7", "a"], ["07", "b"]]
    assert list(pairs) == ["user", "item", "time"]
    assert pairs["time"].dt.day.tolist() == [2, 3, 1]


@pytest.mark.parametrize(
    ("path", "size"),
    [
        ("filmtrust/ratings.txt", (35_497, 1_508, 2_071)),
        ("lastfm/user_artists.dat", (92_834, 1_892, 17_632)),
        ("ml-latest-small/ratings.csv", (100_836, 610, 9_724)),
        ("movietweetings/ratings.dat", (100_000, 16_554, 10_506)),
    ],
)
def test_real_files(real_data, path, size):
    data = read(real_data / path)
    assert (len(data.rows.ratings), len(data.users), len(data.items)) == size


@pytest.mark.parametrize("form", SAME_AS_CLEAN)
def test_a_large_file_is_mapped_and_reads_the_same(saved, monkeypatch, form):
    monkeypatch.setattr(files, "MIN_MMAP_BYTES", 1)
    assert rows(saved(SAME_AS_CLEAN[form])) == ROWS
