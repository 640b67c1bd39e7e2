"""Batches the requests that arrive while the model is busy, so that its next call answers them together."""

import asyncio
from collections import defaultdict
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from recmodels.server import calls
from recmodels.server.calls import JsonRows
from recmodels.server.metrics import ServerMetrics
from recmodels.server.schema import Body
from recmodels.server.watcher import ModelWatcher

# A request ends in its rows and the name of the model version that gave them, or in an error.
Outcome = tuple[JsonRows, str] | Exception

_MAX_BATCH_REQUESTS = 128  # A larger batch costs less for each request, but keeps later requests waiting.
_N_UNBATCHED_THREADS = 2


class Batcher:
    """Answers requests, in batches where it can. It never delays a request in order to fill a batch.

    Requests that cannot be batched may be slow, so they run on threads of their own.
    """

    def __init__(self, watcher: ModelWatcher, metrics: ServerMetrics) -> None:
        self.watcher = watcher  # It holds the current version of the model.
        self.metrics = metrics
        self._queue: list[tuple[Hashable, Body, asyncio.Future[Outcome]]] = []
        self._drain_task: asyncio.Task[None] | None = None
        self._batch_thread = ThreadPoolExecutor(1, "batches")
        self._unbatched_threads = ThreadPoolExecutor(_N_UNBATCHED_THREADS, "requests")

    async def answer(self, request: Body) -> tuple[JsonRows, str]:
        """Return the rows that answer `request`, and the name of the model version that gave them."""
        loop = asyncio.get_running_loop()
        key = calls.batch_key(request)  # Requests with equal keys can share a call. None means it runs alone.
        if key is None:
            (outcome,) = await loop.run_in_executor(self._unbatched_threads, self._run_batch, [request])
        else:
            future: asyncio.Future[Outcome] = loop.create_future()
            self._queue.append((key, request, future))
            if self._drain_task is None:
                self._drain_task = loop.create_task(self._drain_queue())
            outcome = await future
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def close(self) -> None:
        self._batch_thread.shutdown()
        self._unbatched_threads.shutdown()

    async def _drain_queue(self) -> None:
        """Answer the queued requests, a batch for each batch key, until none is left."""
        loop = asyncio.get_running_loop()
        while self._queue:
            batches = defaultdict(list)
            for key, request, future in self._queue[:_MAX_BATCH_REQUESTS]:
                batches[key].append((request, future))
            del self._queue[:_MAX_BATCH_REQUESTS]
            for batch in batches.values():
                requests = [request for request, _ in batch]
                if len(requests) == 1:
                    # Switching to another thread and back would take as long as answering a single request.
                    outcomes = self._run_batch(requests)
                else:
                    outcomes = await loop.run_in_executor(self._batch_thread, self._run_batch, requests)
                for (_, future), outcome in zip(batch, outcomes, strict=True):
                    if not future.cancelled():
                        future.set_result(outcome)
        self._drain_task = None

    def _run_batch(self, requests: list[Body]) -> list[Outcome]:
        """Answer the requests in one call. If that fails, answer each alone, so that only a bad one fails."""
        version = self.watcher.current
        self.metrics.batch_sizes.observe(len(requests))
        if len(requests) > 1:
            with suppress(Exception):
                return [(rows, version.name) for rows in calls.answer_together(version.model, requests)]
        outcomes: list[Outcome] = []
        for request in requests:
            try:
                outcomes.append((calls.answer(version.model, request), version.name))
            except Exception as error:  # `Batcher.answer` raises it again, in the request's own task.
                outcomes.append(error)
        return outcomes
