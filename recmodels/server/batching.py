"""Requests that arrive while the model is busy are answered by its next call, all together."""

import asyncio
from collections import defaultdict
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from recmodels.server import calls
from recmodels.server.calls import Rows
from recmodels.server.metrics import Metrics
from recmodels.server.models import Watcher
from recmodels.server.schema import Body

Outcome = tuple[Rows, str] | Exception  # with the name of the version that answered
_MOST_REQUESTS = 128  # in a batch
_OTHER_THREADS = 2


class Batcher:
    """No request waits for company. Those that cannot be batched may be slow, so they have other threads."""

    def __init__(self, watcher: Watcher, metrics: Metrics) -> None:
        self.watcher = watcher
        self.metrics = metrics
        self._waiting: list[tuple[Hashable, Body, asyncio.Future[Outcome]]] = []
        self._task: asyncio.Task[None] | None = None
        self._batch_thread = ThreadPoolExecutor(1, "batches")
        self._other_threads = ThreadPoolExecutor(_OTHER_THREADS, "requests")

    async def answer(self, request: Body) -> tuple[Rows, str]:
        loop = asyncio.get_running_loop()
        if (key := calls.batch_key(request)) is None:
            (outcome,) = await loop.run_in_executor(self._other_threads, self._outcomes, [request])
        else:
            future: asyncio.Future[Outcome] = loop.create_future()
            self._waiting.append((key, request, future))
            self._task = self._task or loop.create_task(self._work())
            outcome = await future
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def close(self) -> None:
        self._batch_thread.shutdown()
        self._other_threads.shutdown()

    async def _work(self) -> None:
        loop = asyncio.get_running_loop()
        while self._waiting:
            batches = defaultdict(list)
            for key, request, future in self._waiting[:_MOST_REQUESTS]:
                batches[key].append((request, future))
            del self._waiting[:_MOST_REQUESTS]
            for batch in batches.values():
                requests = [request for request, _ in batch]
                if len(requests) == 1:  # two changes of thread would take as long as its answer
                    outcomes = self._outcomes(requests)
                else:
                    outcomes = await loop.run_in_executor(self._batch_thread, self._outcomes, requests)
                for (_, future), outcome in zip(batch, outcomes, strict=True):
                    if not future.cancelled():
                        future.set_result(outcome)
        self._task = None

    def _outcomes(self, requests: list[Body]) -> list[Outcome]:
        """One bad request must not fail the others, so a batch that fails is answered one by one."""
        version = self.watcher.current
        self.metrics.batch_sizes.observe(len(requests))
        if len(requests) > 1:
            with suppress(Exception):
                return [(rows, version.name) for rows in calls.answer_together(version.model, requests)]
        outcomes: list[Outcome] = []
        for request in requests:
            try:
                outcomes.append((calls.answer(version.model, request), version.name))
            except Exception as error:  # raised again where the request waits
                outcomes.append(error)
        return outcomes
