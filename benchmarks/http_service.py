"""`recmodels serve` on ml-latest-small: latency, throughput, and a minute of load while its model changes."""

import asyncio
import gc
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import recmodels
from benchmarks.datasets import real_data
from benchmarks.harness import show, timed

_HEAD = "POST /recommend HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
_CLIENTS = 32
_SWAP_SECONDS = 60


class Reply(NamedTuple):
    user: int
    status: int
    body: bytes
    seconds: float


async def _client(port: int, users: list[int], until: float) -> list[Reply]:
    """Bare HTTP on one connection, since a client library would cost as much as the server."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    replies = []
    while (start := time.perf_counter()) < until:
        user = users[len(replies) % len(users)]
        body = json.dumps({"users": [user]})
        writer.write(f"{_HEAD}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        answer = await reader.readuntil(b"\r\n\r\n")
        content = await reader.readexactly(int(answer.split(b"content-length: ")[1].split()[0]))
        replies.append(Reply(user, int(answer.split()[1]), content, time.perf_counter() - start))
    writer.close()
    return replies


def load(
    port: int, users: list[int], clients: int, seconds: float, meanwhile: Callable[[], None] = list
) -> list[Reply]:
    async def run() -> list[Reply]:
        until = time.perf_counter() + seconds
        tasks = [_client(port, users[number::clients], until) for number in range(clients)]
        _, *replies = await asyncio.gather(asyncio.to_thread(meanwhile), *tasks)
        return [reply for of_client in replies for reply in of_client]

    return asyncio.run(run())


def _figures(name: str, seconds: list[float], duration: float) -> dict[str, object]:
    median, worst = 1000 * np.percentile(seconds, [50, 99])
    return {
        "caller": name,
        "median ms": median,
        "99th percentile ms": worst,
        "a second": len(seconds) / duration,
    }


def _is_from(lists: dict[int, pd.DataFrame], user: int, body: bytes) -> bool:
    """Return whether an answer equals the user's list among `lists`."""
    rows = json.loads(body)["rows"]
    expected = lists[user]
    has_items = [row["item"] for row in rows] == expected.item.tolist()
    return has_items and np.allclose([row["score"] for row in rows], expected.score, atol=1e-4)


def _wait_for(port: int, server: subprocess.Popen) -> None:
    while server.poll() is None:
        with socket.socket() as probe:
            if not probe.connect_ex(("127.0.0.1", port)):
                return
        time.sleep(0.2)
    sys.exit("The server did not start.")


def main() -> None:
    rows = pd.read_csv(real_data() / "ml-latest-small/ratings.csv")
    users = rows.userId.unique().tolist()
    models = [recmodels.fit("svdpp", rows, seed=seed, device="cpu") for seed in (0, 1)]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def swap() -> None:
        for model in models[1], models[0], None, models[1]:
            time.sleep(_SWAP_SECONDS / 5)
            if model:
                model.save(folder)
            else:
                Path(folder, "ids.json").write_text("damaged")

    with tempfile.TemporaryDirectory() as folder:
        models[0].save(folder)
        expected = [{user: model.recommend([user]) for user in users} for model in models]
        in_python = [timed(lambda user=user: models[0].recommend([user]))[1] for user in users * 2]
        figures = [_figures("Python", in_python, sum(in_python))]
        gc.freeze()  # or this process's pauses to collect garbage would count as the server's
        server = subprocess.Popen([sys.executable, "-m", "recmodels", "serve", folder, "--port", str(port)])
        try:
            _wait_for(port, server)
            for clients in 1, _CLIENTS:
                seconds = [reply.seconds for reply in load(port, users, clients, 8)]
                figures.append(_figures(f"HTTP, {clients} at once", seconds, 8))
            show("One user's list", figures)
            replies = load(port, users, _CLIENTS, _SWAP_SECONDS, swap)
        finally:
            server.terminate()
            server.wait()
            gc.unfreeze()
    answers = {(reply.user, reply.body) for reply in replies if reply.status == 200}
    matches = [[_is_from(lists, *answer) for lists in expected] for answer in answers]
    outcome = {
        "requests": len(replies),
        "failed": sum(reply.status != 200 for reply in replies),
        "distinct answers": len(answers),
        "from the second model": sum(is_second for _, is_second in matches),
        "from neither": sum(not any(match) for match in matches),
    }
    show(
        "A minute with three new models and a damaged one",
        [outcome | _figures("", [reply.seconds for reply in replies], _SWAP_SECONDS)],
    )


if __name__ == "__main__":
    main()
