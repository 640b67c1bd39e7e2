"""What every request passes first: the key and the size of its body. It is counted and timed here too."""

import hmac
import json
import logging
import time
import traceback
from collections.abc import Collection

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from recmodels.server.metrics import Metrics
from recmodels.server.schema import MOST_BODY_BYTES

log = logging.getLogger(__name__)

_OPEN_ROUTES = "/health", "/docs", "/openapi.json"


def problem(status: int, detail: str) -> Response:
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
    return Response(json.dumps({"detail": detail}), status, headers, "application/json")


class Guard:
    def __init__(self, app: ASGIApp, key: str | None, metrics: Metrics, routes: Collection[str]) -> None:
        self.app = app
        self.key = key and key.encode()
        self.metrics = metrics
        self.routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        started, status = time.perf_counter(), 0
        route = scope["path"] if scope["path"] in self.routes else "other"

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._pass_on(scope, receive, noting_status)
        except Exception as error:
            # Its message may quote the request.
            frames = "".join(traceback.format_tb(error.__traceback__))
            log.error("%s failed with %s:\n%s", route, type(error).__name__, frames)
            if not status:
                await problem(500, "The server failed. Its log says where.")(scope, receive, noting_status)
        if status:
            self.metrics.requests.labels(route, status).inc()
            self.metrics.seconds.labels(route).observe(time.perf_counter() - started)

    async def _pass_on(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        if scope["path"] not in _OPEN_ROUTES and not self._has_key(headers):
            await problem(401, "Send the API key, as Authorization: Bearer KEY.")(scope, receive, send)
            return
        body, is_complete = bytearray(), False
        is_too_long = int(headers.get(b"content-length", 0)) > MOST_BODY_BYTES
        while not (is_complete or is_too_long):
            message = await receive()
            if message["type"] == "http.disconnect":
                return
            body += message.get("body", b"")
            is_complete, is_too_long = not message.get("more_body"), len(body) > MOST_BODY_BYTES
        if is_too_long:
            await problem(413, f"A body may have at most {MOST_BODY_BYTES:,} bytes.")(scope, receive, send)
            return
        unread = [{"type": "http.request", "body": bytes(body)}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await self.app(scope, replay, send)

    def _has_key(self, headers: dict[bytes, bytes]) -> bool:
        if not self.key:
            return True
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        given = token.strip() if scheme.lower() == b"bearer" else headers.get(b"x-api-key", b"")
        return hmac.compare_digest(given, self.key)
