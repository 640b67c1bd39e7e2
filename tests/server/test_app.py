"""The routes, in this process."""

import asyncio
import json
import logging
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pandas as pd
import pytest
from fastapi.testclient import TestClient
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis_jsonschema import from_schema

import recmodels
from recmodels.server import calls, watcher
from recmodels.server.app import VERSION_HEADER, create_app
from recmodels.server.batching import Batcher

FRAME = recmodels.generate(users=60, items=40, ratings=900).to_frame()
ITEMS = pd.DataFrame(
    {"item": range(1, 46), "genres": ["Comedy", "Drama", "War|Drama"] * 15, "title": "A film"}
)


@cache
def fitted(seed=0):
    data = recmodels.read(FRAME, items=ITEMS)
    return recmodels.fit("svdpp", data, seed=seed, trainer={"max_epochs": 3}, device="cpu")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    fitted().save(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture(scope="module")
def client(folder):
    with TestClient(create_app(folder)) as client:
        yield client


def assert_answers(response, frame):
    assert response.status_code == 200, response.text
    expected = json.loads(frame.to_json(orient="records"))
    assert response.json()["rows"] == [pytest.approx(row, abs=1e-4) for row in expected]


HISTORY = [{"item": 3, "rating": 5, "time": "2024-01-01"}, {"item": "7", "rating": 1.5, "time": "2024-01-02"}]
CALLS = [
    ("recommend", {"users": ["1", "nobody"], "k": 3}, "recommend"),
    ("recommend", {"users": 2, "where": {"genres": "Drama"}, "explain": 10, "exclude": 5}, "recommend"),
    (
        "recommend",
        {"users": [1], "max_per": {"genres": 2}, "diversity": 0.3, "include_new": True},
        "recommend",
    ),
    ("recommend", {"users": [1, 2], "candidates": {"1": [3, "x"], "2": [4]}, "keep_all": True}, "recommend"),
    ("recommend", {"history": HISTORY, "rank_by": "rating"}, "recommend_from_history"),
    (
        "recommend",
        {"members": [1, 2], "strategy": "fair", "weights": [2, 1], "member_scores": True},
        "recommend_group",
    ),
    ("predict", {"pairs": [{"user": 1, "item": 2}, {"user": "nobody", "item": "3"}]}, "predict"),
    ("similar", {"item": 3, "k": 4}, "similar"),
    ("similar", {"item": [3, 4], "by": "baskets"}, "similar"),
    ("audience", {"items": [3], "k": 5}, "audience"),
]


@pytest.mark.parametrize(("route", "body", "method"), CALLS)
def test_each_route_answers_as_its_python_method(client, route, body, method):
    arguments = {
        name: pd.DataFrame(value) if name in ("history", "pairs") else value for name, value in body.items()
    }
    assert_answers(client.post(f"/{route}", json=body), getattr(fitted(), method)(**arguments))


def test_requests_that_wait_together_share_a_call_and_keep_their_own_answers_and_errors(client, monkeypatch):
    bodies = [
        ("recommend", {"users": users, "k": 4}) for users in ([1], ["1", 2, 1], ["nobody"], [" 3"], [4, "x"])
    ]
    bodies += [("recommend", {"history": items}) for items in ([1, 2], [{"item": 9}], ["nothing"])]
    bodies += [("recommend", {"history": [{"item": 1, "rating": rating}]}) for rating in (1, 5, 99)]
    bodies += [("predict", {"pairs": [{"user": user, "item": 2}] * 2}) for user in (1, "nobody", 3)]
    alone = [client.post(f"/{route}", json=body) for route, body in bodies]
    sizes = []
    work = Batcher._drain_queue
    together = calls.answer_together

    async def once_all_wait(batcher):
        """As if the model were busy while the requests came in."""
        async with asyncio.timeout(30):
            while len(batcher._queue) < len(bodies):
                await asyncio.sleep(0.01)
        await work(batcher)

    def counted(model, requests):
        answers = together(model, requests)
        sizes.append(len(requests))
        return answers

    monkeypatch.setattr(calls, "answer_together", counted)
    monkeypatch.setattr(Batcher, "_drain_queue", once_all_wait)
    with ThreadPoolExecutor(len(bodies)) as pool:
        waiting = [pool.submit(client.post, f"/{route}", json=body) for route, body in bodies]
    assert sorted(sizes) == [3, 3, 5]
    assert [response.status_code for response in alone].count(422) == 1
    for future, expected in zip(waiting, alone, strict=True):
        found = future.result()
        assert found.status_code == expected.status_code
        assert found.json().get("rows", []) == [
            pytest.approx(row, abs=1e-4) for row in expected.json().get("rows", [])
        ]


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("recommend", {}, "exactly one of users, history and members"),
        ("recommend", {"users": [1], "k": 1001}, "k: Input should be less than or equal to 1000"),
        ("recommend", {"users": [*range(1001)]}, "at most 1000 items"),
        ("recommend", {"users": [*range(1000)], "k": 1000}, "at most 100,000 rows"),
        ("recommend", {"users": [*range(11)], "explain": 1}, "at most 10 users"),
        ("recommend", {"users": [1], "top": 5}, "top: Extra inputs"),
        ("recommend", {"users": [1], "where": "colour=red"}, "Unknown attribute 'colour'"),
        ("recommend", {"history": "history.csv"}, "history: Input should be a valid list"),
        ("recommend", {"history": [{"item": 1, "rating": 99}]}, "outside the model's scale"),
        ("predict", {"pairs": [{"user": 1}]}, "item Field required"),
        ("similar", {"item": "nothing"}, "'nothing' was not in training"),
        ("audience", {"items": [True]}, "items: Input should be a valid"),
    ],
)
def test_bad_input_gets_its_cause(client, route, body, cause):
    response = client.post(f"/{route}", json=body)
    assert response.status_code == 422 and cause in response.json()["detail"]


def test_a_body_that_is_too_long_or_no_json_is_refused(client):
    headers = {"content-type": "application/json"}
    for content in b" " * (2**20 + 1), iter([b" " * 2**19] * 3):
        assert client.post("/recommend", content=content, headers=headers).status_code == 413
    for content in (
        b"{",
        b"\xff",
        b"[" * 10**5,
        b'{"users": ["\\ud800"]}',
        b'{"users": [1], "diversity": NaN}',
    ):
        assert client.post("/recommend", content=content, headers=headers).status_code in (400, 422)


@pytest.mark.parametrize("name", ["candidates", "exclude"])
def test_no_value_is_read_as_a_path(client, tmp_path, name):
    (path := tmp_path / "items.csv").write_text("item\n1\n2\n3\n")
    for value in str(path), [str(path)], {"1": [str(path)]}:
        response = client.post("/recommend", json={"users": [1], "k": 99, "include_seen": True, name: value})
        assert len(response.json()["rows"]) == (0 if name == "candidates" else 40)


@pytest.mark.parametrize("route", ["recommend", "predict", "similar", "audience"])
def test_generated_requests_never_fail_the_server(client, route):
    document = client.get("/openapi.json").json()
    schema = document["paths"][f"/{route}"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    properties = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]["properties"]
    values = {
        name: from_schema(own | {"components": document["components"]}) for name, own in properties.items()
    }
    # A few generated values at a time in a request that works, or hardly any would reach the model.
    changes = st.lists(
        st.one_of(st.tuples(st.just(name), own) for name, own in values.items()), min_size=1, max_size=2
    )

    @settings(max_examples=60, suppress_health_check=list(HealthCheck))
    @given(st.sampled_from([body for own, body, _ in CALLS if own == route]), changes)
    def check(body, changed):
        assert client.post(f"/{route}", json=body | dict(changed)).status_code in (200, 422)

    check()


def test_a_key_guards_everything_that_tells_of_the_data(folder):
    with TestClient(create_app(folder, key="s3cret")) as client:
        for headers, status in (
            ({}, 401),
            ({"X-API-Key": "s3cre"}, 401),
            ({"Authorization": "Bearer s3cret"}, 200),
        ):
            assert client.post("/recommend", json={"users": [1]}, headers=headers).status_code == status
            assert client.get("/metrics", headers=headers).status_code == status
        assert client.get("/health").json()["status"] == "ok"
        text = client.get("/metrics", headers={"X-API-Key": "s3cret"}).text
        assert 'recmodels_requests_total{route="/recommend",status="401"} 2.0' in text


def test_a_failure_is_logged_without_the_request(client, monkeypatch, caplog):
    def fail(model, request):
        raise RuntimeError(f"Bad {request}")

    monkeypatch.setattr(calls, "answer", fail)
    with caplog.at_level(logging.INFO):
        assert client.post("/recommend", json={"history": ["a-private-item"]}).status_code == 500
    assert "RuntimeError" in caplog.text and "a-private-item" not in caplog.text


def test_a_replaced_model_is_served_and_a_damaged_one_is_reported(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(watcher, "POLL_SECONDS", 0.01)
    shutil.copytree(folder, live := tmp_path / "live")

    def health_once(holds):
        deadline = time.monotonic() + 60
        while not holds(health := client.get("/health").json()):
            assert time.monotonic() < deadline
            time.sleep(0.02)
        return health

    with TestClient(create_app(live)) as client:
        first = client.get("/health").json()["version"]
        fitted(1).save(live)
        second = health_once(lambda health: health["version"] != first)["version"]
        (live / "tensors.safetensors").write_bytes(b"damaged")
        assert (
            "RUN/tensors.safetensors is truncated"
            in health_once(lambda health: health["reload_error"])["reload_error"]
        )
        assert_answers(response := client.post("/recommend", json={"users": [1]}), fitted(1).recommend([1]))
        assert response.headers[VERSION_HEADER] == second
        assert 'recmodels_reloads_total{outcome="failed"}' in client.get("/metrics").text
        fitted().save(live)
        assert health_once(lambda health: not health["reload_error"])["version"] == first
