"""Answers requests, singly or in batches, by calling the methods of `Recommender`.

A request for lists names known `users`, a new user's `history`, or the `members` of a group. A request's
`arguments()` are the fields that its caller set, as keyword arguments. An item's audience is the users who
are most likely to interact with it.
"""

import uuid
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

import pandas as pd

from recmodels.data.ids import clean_id
from recmodels.server.schema import (
    AudienceRequest,
    Body,
    Event,
    PredictRequest,
    RecommendRequest,
    SimilarRequest,
    as_table,
)
from recmodels.serving.frames import id_column
from recmodels.serving.recommender import Recommender

JsonRows = list[dict[str, Any]]

_MAX_BATCHED_ROWS = 200  # A request with more rows than this would keep the rest of its batch waiting.
_GROUP_OPTIONS = "strategy", "weights", "member_scores"


def answer(model: Recommender, request: Body) -> JsonRows:
    """Call the method that `request` stands for, and return the rows of its DataFrame."""
    if isinstance(request, PredictRequest):
        return _json_rows(model.predict(as_table(request.pairs)))
    if isinstance(request, SimilarRequest):
        return _json_rows(model.similar(**request.arguments()))
    if isinstance(request, AudienceRequest):
        return _json_rows(model.audience(**request.arguments()))
    assert isinstance(request, RecommendRequest)
    if request.members is not None:
        return _json_rows(model.recommend_group(**request.arguments(without=["explain"])))
    if request.history is not None:
        options = request.arguments(without=["history", *_GROUP_OPTIONS])
        return _json_rows(model.recommend_from_history(as_table(request.history), **options))
    return _json_rows(model.recommend(**request.arguments(without=_GROUP_OPTIONS)))


def batch_key(request: Body) -> Hashable | None:
    """Return a key that is equal for requests that one call can answer, or None if this one must run alone.

    A request with times runs alone, because the format of times is inferred from their whole column.
    """
    if isinstance(request, PredictRequest):
        if len(request.pairs) > _MAX_BATCHED_ROWS or any(pair.time is not None for pair in request.pairs):
            return None
        return "pairs"
    if not isinstance(request, RecommendRequest) or request.members is not None:
        return None
    has_items_per_user = isinstance(request.candidates, dict) or isinstance(request.exclude, dict)
    n_lists = len(request.users) if request.users else 1
    # With `keep_all`, a list has all the candidates, whatever k is.
    if has_items_per_user or request.explain or request.keep_all or request.k * n_lists > _MAX_BATCHED_ROWS:
        return None
    options = repr(request.arguments(without=["users", "history"]))
    if request.history is None:
        return "users", options

    columns = {name for event in request.history if isinstance(event, Event) for name in event.arguments()}
    if not 0 < len(request.history) <= _MAX_BATCHED_ROWS or columns & {"user", "time"}:
        return None
    return "history", options, *sorted(columns - {"item"})


def answer_together(model: Recommender, requests: Sequence[Any]) -> list[JsonRows]:
    """Answer requests that have the same `batch_key` with one call, and return the rows of each."""
    first = requests[0]
    if isinstance(first, PredictRequest):
        pairs = [pair for request in requests for pair in request.pairs]
        rows = _json_rows(model.predict(as_table(pairs)))
        offsets = accumulate((len(request.pairs) for request in requests), initial=0)
        return [_retype_ids(rows[start:stop], model, "user", "item") for start, stop in pairwise(offsets)]

    options = first.arguments(without=["users", "history", *_GROUP_OPTIONS])
    if first.history is None:
        users_by_request = [[clean_id(user) for user in request.users] for request in requests]
        distinct_users = list(dict.fromkeys(chain.from_iterable(users_by_request)))
        rows_by_user = _rows_by_user(model.recommend(distinct_users, **options))
        rows_by_request = (
            [row for user in users for row in rows_by_user[user]] for users in users_by_request
        )
        return [_retype_ids(rows, model, "user") for rows in rows_by_request]

    # Each history gets a temporary user id. A random prefix keeps those from matching any real user's id.
    prefix = uuid.uuid4().hex
    user_ids = [f"{prefix}-{index}" for index in range(len(requests))]
    table = as_table([event for request in requests for event in request.history])
    table["user"] = [user for user, request in zip(user_ids, requests, strict=True) for _ in request.history]
    rows_by_user = _rows_by_user(model.recommend_from_history(table, **options))
    # "new" is the user id that a history with none gets when it is answered alone.
    return [[row | {"user": "new"} for row in rows_by_user[user]] for user in user_ids]


def _json_rows(frame: pd.DataFrame) -> JsonRows:
    names = frame.columns.tolist()
    return [dict(zip(names, cells, strict=True)) for cells in frame.to_numpy(object).tolist()]


def _rows_by_user(frame: pd.DataFrame) -> dict[str, JsonRows]:
    rows_by_user = defaultdict(list)
    for row in _json_rows(frame):
        rows_by_user[str(row["user"])].append(row)
    return rows_by_user


def _retype_ids(rows: JsonRows, model: Recommender, *columns: str) -> JsonRows:
    """Give one request's ids the type that they would have had if it had been answered alone.

    A call returns ids as numbers only if all of them are, so another request may have turned these into text.
    """
    for column in columns:
        if rows and isinstance(rows[0][column], str):
            vocabulary = model.catalogue.users if column == "user" else model.catalogue.items
            ids = id_column([row[column] for row in rows], vocabulary).tolist()
            rows = [row | {column: retyped} for row, retyped in zip(rows, ids, strict=True)]
    return rows
