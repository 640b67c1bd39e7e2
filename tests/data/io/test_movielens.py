"""Downloads, from a loopback server that holds tiny zips laid out as GroupLens's are."""

import hashlib
import threading
import zipfile
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from types import SimpleNamespace

import pandas as pd
import pytest

from recmodels.data.io.movielens import RELEASES, read_movielens
from recmodels.errors import UserError

COLONS = {"ratings.dat": "1::7::4::978300760\n", "movies.dat": "7::Été, L' (1995)::Drama|War\n"}
COMMAS = {
    "ratings.csv": "userId,movieId,rating,timestamp\r\n1,7,4.0,978300760\r\n",
    "movies.csv": 'movieId,title,genres\r\n7,"Été, L\' (1995)",Drama|War\r\n',
    "tags.csv": "userId,movieId,tag,timestamp\r\n1,7,dark,978300760\r\n",
}
GENOME = {"genome-scores.csv": "movieId,tagId,relevance\n7,1,0.5\n", "genome-tags.csv": "tagId,tag\n1,dark\n"}
ZIPS = {
    "ml-100k": (
        "ml-100k",
        "latin-1",
        {"u.data": "1\t7\t4\t978300760\n", "u.item": "7|Été, L' (1995)||0\n8|Up||1\n"},
    ),
    "ml-1m": ("ml-1m", "latin-1", COLONS),
    "ml-10m": ("ml-10M100K", "utf-8", COLONS | {"tags.dat": "1::7::dark::978300760\n"}),
    "ml-20m": ("ml-20m", "utf-8", COMMAS | GENOME),
    "ml-25m": ("ml-25m", "utf-8", COMMAS | GENOME),
    "ml-32m": ("ml-32m", "utf-8", COMMAS),
    "ml-latest-small": ("ml-latest-small", "utf-8", COMMAS),
}


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture
def host(tmp_path, monkeypatch):
    served, cache = tmp_path / "served", tmp_path / "cache"
    served.mkdir()
    for name, (folder, encoding, members) in ZIPS.items():
        with zipfile.ZipFile(served / f"{name}.zip", "w") as archive:
            for member, text in members.items():
                archive.writestr(f"{folder}/{member}", text.encode(encoding))
        if RELEASES[name].md5:
            md5 = hashlib.md5((served / f"{name}.zip").read_bytes()).hexdigest()
            monkeypatch.setitem(RELEASES, name, replace(RELEASES[name], md5=md5))
    monkeypatch.setenv("RECMODELS_CACHE", str(cache))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=served)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        fetch = partial(read_movielens, base_url=f"http://127.0.0.1:{server.server_port}")
        yield SimpleNamespace(read=fetch, served=served, cache=cache)
        server.shutdown()


@pytest.mark.parametrize("name", RELEASES)
def test_each_release_is_downloaded_once_and_read(host, capsys, name):
    data = host.read(name)
    assert data.to_frame().to_numpy().tolist() == [[1, 7, 4, pd.Timestamp("2000-12-31 22:12:40")]]
    assert data.titles["title"][0] == "Été, L' (1995)"
    assert (data.tags is None) == (name in ("ml-100k", "ml-1m"))
    assert (data.genome is not None and data.genome["tag"][0] == "dark") == (name in ("ml-20m", "ml-25m"))
    output = capsys.readouterr()
    assert (output.out, name in output.err) == ("", True)

    (host.served / f"{name}.zip").unlink()
    lean = host.read(name, side_tables=False)
    assert (lean.tags, lean.genome, lean.titles["item"][0]) == (None, None, "7")


def test_the_users_side_table_replaces_the_releases(host):
    tags = pd.DataFrame({"user": [1], "item": [7], "tag": ["mine"]})
    data = host.read("ml-20m", tags=tags, genome=None, scale=(0, 5))
    assert (data.tags["tag"][0], len(data.genome), data.scale) == ("mine", 1, (0, 5))


@pytest.mark.parametrize("name", ["ml-1m", "ml-latest-small"])
def test_a_damaged_download_is_not_kept(host, name):
    served = host.served / f"{name}.zip"
    served.write_bytes(served.read_bytes()[:-30])
    with pytest.raises(UserError, match="checksum"):
        host.read(name)
    assert list(host.cache.iterdir()) == []


def test_a_failed_download_says_where_to_put_the_zip(host):
    by_hand = (host.served / "ml-1m.zip").rename(host.served / "elsewhere.zip")
    with pytest.raises(UserError, match=r"save it as .*cache.ml-1m\.zip"):
        host.read("ml-1m")
    host.cache.mkdir(exist_ok=True)
    cached = by_hand.rename(host.cache / "ml-1m.zip")
    assert len(host.read("ml-1m").rows) == 1
    cached.write_bytes(b"<html>")
    with pytest.raises(UserError, match="Delete it"):
        host.read("ml-1m")


def test_an_unknown_release_lists_the_known(host):
    with pytest.raises(UserError, match="Did you mean 'ml-100k'"):
        host.read("ml100k")
