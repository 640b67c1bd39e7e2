"""Defines the HTTP routes. Each POST route is a thin wrapper around a method of `Recommender`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic_core import to_json

from recmodels.errors import UserError
from recmodels.server.batching import Batcher
from recmodels.server.guard import Guard, error_response
from recmodels.server.metrics import ServerMetrics
from recmodels.server.schema import (
    Answer,
    AudienceRequest,
    Body,
    PredictRequest,
    Problem,
    RecommendRequest,
    SimilarRequest,
)
from recmodels.server.watcher import ModelWatcher

VERSION_HEADER = "X-Model-Version"
_ROUTES = "/recommend", "/predict", "/similar", "/audience", "/health", "/metrics"
_ERROR_STATUSES = {400: "Unreadable", 401: "No key", 413: "Too large", 422: "Bad input"}
# These arguments of a route describe its responses in /openapi.json.
_DOCUMENTED_RESPONSES: dict[str, Any] = {
    "response_model": Answer,
    "responses": {
        status: {"model": Problem, "description": meaning} for status, meaning in _ERROR_STATUSES.items()
    },
}
_MAX_REPORTED_ERRORS = 20  # This keeps the response short when every row of a long request is invalid.


def create_app(folder: Path, device: str = "cpu", key: str | None = None) -> FastAPI:
    """Return an app that serves the run or saved model in `folder`, and reloads it when it changes.

    If an API `key` is given, requests must carry it.
    """
    metrics = ServerMetrics()
    watcher = ModelWatcher(folder, device, metrics)
    batcher = Batcher(watcher, metrics)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        watcher.start()
        yield
        watcher.stop()
        batcher.close()

    app = FastAPI(title="recmodels", lifespan=lifespan, redoc_url=None)
    # `Guard` checks each request's key and size, and records its status and duration.
    app.add_middleware(Guard, key=key, metrics=metrics, routes=_ROUTES)
    app.add_exception_handler(UserError, _on_user_error)
    app.add_exception_handler(RequestValidationError, _on_invalid_body)  # type: ignore[arg-type]

    async def respond(request: Body) -> Response:
        rows, version = await batcher.answer(request)
        # NaN becomes null. So does pandas' NA, which is the only value that needs the fallback.
        body = to_json({"rows": rows}, inf_nan_mode="null", fallback=lambda missing: None)
        return Response(body, headers={VERSION_HEADER: version}, media_type="application/json")

    @app.post("/recommend", **_DOCUMENTED_RESPONSES)
    async def recommend(request: RecommendRequest) -> Response:
        """List the best items for users, for a history, or for a group."""
        return await respond(request)

    @app.post("/predict", **_DOCUMENTED_RESPONSES)
    async def predict(request: PredictRequest) -> Response:
        """Score each pair of a user and an item."""
        return await respond(request)

    @app.post("/similar", **_DOCUMENTED_RESPONSES)
    async def similar(request: SimilarRequest) -> Response:
        """List the items that are most like the given ones, or most often in a basket with them."""
        return await respond(request)

    @app.post("/audience", **_DOCUMENTED_RESPONSES)
    async def audience(request: AudienceRequest) -> Response:
        """List the users who are most likely to interact with each item."""
        return await respond(request)

    @app.get("/health")
    async def health() -> dict[str, str | None]:
        """Name the model that is being served. `reload_error` says why a newer one could not be loaded."""
        version = watcher.current
        error = watcher.reload_error
        if error is not None:
            # This route needs no key, so a placeholder hides the path of the training run's folder.
            error = error.replace(str(folder), "RUN")
        return {"status": "ok", "model": version.model.name, "version": version.name, "reload_error": error}

    @app.get("/metrics", response_class=Response)
    async def prometheus() -> Response:
        """Return the server's metrics in the text format of Prometheus."""
        return Response(metrics.text(), media_type=CONTENT_TYPE_LATEST)

    return app


async def _on_user_error(request: Request, error: Exception) -> Response:
    return error_response(422, str(error))


async def _on_invalid_body(request: Request, error: RequestValidationError) -> Response:
    """Say what is wrong with each field. A value that fits no type of a union gets a message per type."""
    messages_by_field: dict[str, list[str]] = {}
    for detail in error.errors()[:_MAX_REPORTED_ERRORS]:
        path = detail["loc"][1:]  # A location starts with "body", and then leads down to the value.
        field = path[0] if path and isinstance(path[0], str) else "The body"
        message = detail["msg"].removeprefix("Value error, ")
        if len(path) > 1 and detail["type"] in ("missing", "extra_forbidden"):
            message = f"{path[-1]} {message}"  # This names the nested key that is missing or unknown.
        messages = messages_by_field.setdefault(field, [])
        if message not in messages:
            messages.append(message)
    sentences = [f"{field}: {'; '.join(messages)}." for field, messages in messages_by_field.items()]
    return error_response(422, " ".join(sentences))
