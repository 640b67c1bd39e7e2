"""The middleware that checks every request's API key and size, and records its status and duration."""

import hmac
import json
import logging
import time
import traceback
from collections.abc import Collection

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from recmodels.server.metrics import ServerMetrics
from recmodels.server.schema import MAX_BODY_BYTES

log = logging.getLogger(__name__)

_ROUTES_WITHOUT_KEY = "/health", "/docs", "/openapi.json"


def error_response(status: int, detail: str) -> Response:
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
    return Response(json.dumps({"detail": detail}), status, headers, "application/json")


class Guard:
    """ASGI middleware that passes a request on to `app` only if it has the `key` and is not too large.

    In the metrics, any path that is not among `routes` is labelled `other`.
    """

    def __init__(
        self, app: ASGIApp, key: str | None, metrics: ServerMetrics, routes: Collection[str]
    ) -> None:
        self.app = app
        self.key = key.encode() if key else None
        self.metrics = metrics
        self.routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        start_time = time.perf_counter()
        route = scope["path"] if scope["path"] in self.routes else "other"
        status = 0  # This stays 0 until a response has started.

        async def send_and_record_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._check_and_forward(scope, receive, send_and_record_status)
        except Exception as error:
            # The error's message may quote the request, so only its type and traceback are logged.
            frames = "".join(traceback.format_tb(error.__traceback__))
            log.error("%s failed with %s:\n%s", route, type(error).__name__, frames)
            if not status:
                response = error_response(500, "The server failed. Its log says where.")
                await response(scope, receive, send_and_record_status)
        if status:
            self.metrics.requests.labels(route, status).inc()
            self.metrics.seconds.labels(route).observe(time.perf_counter() - start_time)

    async def _check_and_forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        if scope["path"] not in _ROUTES_WITHOUT_KEY and not self._is_authorized(headers):
            response = error_response(401, "Send the API key, as Authorization: Bearer KEY.")
            await response(scope, receive, send)
            return

        # A chunked request declares no length, so the body is also measured as it arrives.
        is_too_long = int(headers.get(b"content-length", 0)) > MAX_BODY_BYTES
        is_complete = False
        body = bytearray()
        while not (is_complete or is_too_long):
            message = await receive()
            if message["type"] == "http.disconnect":
                return
            body += message.get("body", b"")
            is_complete = not message.get("more_body")
            is_too_long = len(body) > MAX_BODY_BYTES
        if is_too_long:
            response = error_response(413, f"A body may have at most {MAX_BODY_BYTES:,} bytes.")
            await response(scope, receive, send)
            return

        # The body has been consumed here, so the app gets it as its first message.
        unread = [{"type": "http.request", "body": bytes(body)}]

        async def replay_body() -> Message:
            return unread.pop() if unread else await receive()

        await self.app(scope, replay_body, send)

    def _is_authorized(self, headers: dict[bytes, bytes]) -> bool:
        if self.key is None:
            return True
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        given_key = token.strip() if scheme.lower() == b"bearer" else headers.get(b"x-api-key", b"")
        return hmac.compare_digest(given_key, self.key)
