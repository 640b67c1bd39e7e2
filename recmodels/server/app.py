"""The routes. Each is a thin wrapper of a method of `Recommender`."""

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
from recmodels.server.guard import Guard, problem
from recmodels.server.metrics import Metrics
from recmodels.server.models import Watcher
from recmodels.server.schema import (
    Answer,
    AudienceRequest,
    Body,
    PredictRequest,
    Problem,
    RecommendRequest,
    SimilarRequest,
)

VERSION_HEADER = "X-Model-Version"
_ROUTES = "/recommend", "/predict", "/similar", "/audience", "/health", "/metrics"
_ANSWERS: dict[str, Any] = {
    "response_model": Answer,
    "responses": {
        status: {"model": Problem, "description": meaning}
        for status, meaning in {400: "Unreadable", 401: "No key", 413: "Too large", 422: "Bad input"}.items()
    },
}


def create_app(folder: Path, device: str = "cpu", key: str | None = None) -> FastAPI:
    """Loads the model of a run or a saved model's `folder`, and follows that folder while it runs."""
    metrics = Metrics()
    watcher = Watcher(folder, device, metrics)
    batcher = Batcher(watcher, metrics)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        watcher.start()
        yield
        watcher.stop()
        batcher.close()

    app = FastAPI(title="recmodels", lifespan=lifespan, redoc_url=None)
    app.add_middleware(Guard, key=key, metrics=metrics, routes=_ROUTES)
    app.add_exception_handler(UserError, _refused)
    app.add_exception_handler(RequestValidationError, _invalid)  # type: ignore[arg-type]

    async def answered(request: Body) -> Response:
        rows, version = await batcher.answer(request)
        body = to_json({"rows": rows}, inf_nan_mode="null", fallback=lambda missing: None)
        return Response(body, headers={VERSION_HEADER: version}, media_type="application/json")

    @app.post("/recommend", **_ANSWERS)
    async def recommend(request: RecommendRequest) -> Response:
        """The best items for users, for a history, or for a group."""
        return await answered(request)

    @app.post("/predict", **_ANSWERS)
    async def predict(request: PredictRequest) -> Response:
        """A score for each pair."""
        return await answered(request)

    @app.post("/similar", **_ANSWERS)
    async def similar(request: SimilarRequest) -> Response:
        """The items most like some, or most often in a basket with them."""
        return await answered(request)

    @app.post("/audience", **_ANSWERS)
    async def audience(request: AudienceRequest) -> Response:
        """The users who are most likely to take each item."""
        return await answered(request)

    @app.get("/health")
    async def health() -> dict[str, str | None]:
        """`reload_error` says why the folder's latest model is not the one that is served."""
        version, fault = watcher.current, watcher.fault
        fault = fault and fault.replace(str(folder), "RUN")  # this route needs no key
        return {"status": "ok", "model": version.model.name, "version": version.name, "reload_error": fault}

    @app.get("/metrics", response_class=Response)
    async def prometheus() -> Response:
        """For Prometheus."""
        return Response(metrics.text(), media_type=CONTENT_TYPE_LATEST)

    return app


async def _refused(request: Request, error: Exception) -> Response:
    return problem(422, str(error))


async def _invalid(request: Request, error: RequestValidationError) -> Response:
    """Each field with what is wrong with it. A value that fits no type of a union has a line for each."""
    causes: dict[str, dict[str, None]] = {}
    for one in error.errors()[:20]:
        field = next((str(part) for part in one["loc"][1:2] if isinstance(part, str)), "The body")
        inner = [part for part in one["loc"][2:] if one["type"] in ("missing", "extra_forbidden")][-1:]
        message = " ".join([*map(str, inner), one["msg"].removeprefix("Value error, ")])
        causes.setdefault(field, {})[message] = None
    return problem(422, " ".join(f"{field}: {'; '.join(messages)}." for field, messages in causes.items()))
