"""From requests to calls of the Python methods, alone or several in one, and from DataFrames to rows."""

import uuid
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import accumulate, pairwise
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
from recmodels.serving.frames import echoed
from recmodels.serving.recommender import Recommender

Rows = list[dict[str, Any]]
_MOST_BATCHED_ROWS = 200  # in the answer of one request; a longer one would keep the others waiting
_GROUP_OPTIONS = "strategy", "weights", "member_scores"


def answer(model: Recommender, request: Body) -> Rows:
    if isinstance(request, PredictRequest):
        return rows_of(model.predict(as_table(request.pairs)))
    if isinstance(request, SimilarRequest):
        return rows_of(model.similar(**request.options()))
    if isinstance(request, AudienceRequest):
        return rows_of(model.audience(**request.options()))
    assert isinstance(request, RecommendRequest)
    if request.members is not None:
        return rows_of(model.recommend_group(**request.options("explain")))
    if request.history is not None:
        options = request.options("history", *_GROUP_OPTIONS)
        return rows_of(model.recommend_from_history(as_table(request.history), **options))
    return rows_of(model.recommend(**request.options(*_GROUP_OPTIONS)))


def batch_key(request: Body) -> Hashable | None:
    """Equal for requests that one call can answer. None for one that is large, or needs a call of its own.

    Times are read by the look of their whole column, so those of two requests are never put in one.
    """
    if isinstance(request, PredictRequest):
        is_plain = len(request.pairs) <= _MOST_BATCHED_ROWS and all(
            pair.time is None for pair in request.pairs
        )
        return "pairs" if is_plain else None
    if not isinstance(request, RecommendRequest) or request.members is not None:
        return None
    is_by_user = isinstance(request.candidates, dict) or isinstance(request.exclude, dict)
    if (
        is_by_user
        or request.explain
        or request.keep_all
        or request.k * len(request.users or [0]) > _MOST_BATCHED_ROWS
    ):
        return None
    options = repr(request.options("users", "history"))
    if request.history is None:
        return "users", options
    columns = {name for event in request.history if isinstance(event, Event) for name in event.options()} - {
        "item"
    }
    is_plain = 0 < len(request.history) <= _MOST_BATCHED_ROWS and not columns & {"user", "time"}
    return ("history", options, *sorted(columns)) if is_plain else None


def answer_together(model: Recommender, requests: Sequence[Any]) -> list[Rows]:
    """For requests of one `batch_key`."""
    first = requests[0]
    if isinstance(first, PredictRequest):
        rows = rows_of(model.predict(as_table([pair for request in requests for pair in request.pairs])))
        starts = accumulate((len(request.pairs) for request in requests), initial=0)
        return [_with_own_ids(rows[start:stop], model, "user", "item") for start, stop in pairwise(starts)]
    options = first.options("users", "history", *_GROUP_OPTIONS)
    if first.history is None:
        asked = [[*map(clean_id, request.users)] for request in requests]
        lists = _by_user(model.recommend([*{user: None for users in asked for user in users}], **options))
        rows_by_request = ([row for user in users for row in lists[user]] for users in asked)
        return [_with_own_ids(rows, model, "user") for rows in rows_by_request]
    prefix = uuid.uuid4().hex  # so that no stranger is taken for a user
    names = [f"{prefix}-{number}" for number in range(len(requests))]
    table = as_table([event for request in requests for event in request.history])
    table["user"] = [name for name, request in zip(names, requests, strict=True) for _ in request.history]
    lists = _by_user(model.recommend_from_history(table, **options))
    return [[row | {"user": "new"} for row in lists[name]] for name in names]


def rows_of(frame: pd.DataFrame) -> Rows:
    names = frame.columns.tolist()
    return [dict(zip(names, cells, strict=True)) for cells in frame.to_numpy(object).tolist()]


def _by_user(frame: pd.DataFrame) -> dict[str, Rows]:
    lists = defaultdict(list)
    for row in rows_of(frame):
        lists[str(row["user"])].append(row)
    return lists


def _with_own_ids(rows: Rows, model: Recommender, *columns: str) -> Rows:
    """Ids come back as numbers only if all of a call's are, which another request's must not decide."""
    for column in columns:
        if rows and isinstance(rows[0][column], str):
            ids = echoed([row[column] for row in rows], getattr(model.catalogue, f"{column}s")).tolist()
            rows = [row | {column: own} for row, own in zip(rows, ids, strict=True)]
    return rows
