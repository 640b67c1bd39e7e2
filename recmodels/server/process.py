"""Starting the server: where it listens, who may call it, and its workers."""

import ipaddress
import json
import logging
import os
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import torch
import uvicorn
from fastapi import FastAPI

from recmodels.errors import require
from recmodels.server.app import create_app
from recmodels.server.metrics import SHARED_FOLDER_VARIABLE
from recmodels.serving.recommender import load

log = logging.getLogger(__name__)

KEY_VARIABLE = "RECMODELS_API_KEY"
_WORKER_VARIABLE = "RECMODELS_WORKER"  # tells each worker what to serve


def serve(folder: Path, host: str, port: int, device: str, workers: int, may_be_open: bool) -> None:
    """Until SIGTERM or Ctrl-C, after which the requests in flight are answered."""
    require(workers >= 1, "--workers takes a number from 1.")
    require(0 <= port < 2**16, "--port takes a number from 0 to 65535.")
    require(
        _is_loopback(host) or os.environ.get(KEY_VARIABLE) or may_be_open,
        f"Anyone who can reach {host} could read users' lists. Set {KEY_VARIABLE}, or pass --no-api-key.",
    )
    threads = max(1, torch.get_num_threads() // workers)
    os.environ[_WORKER_VARIABLE] = json.dumps([str(folder), device, threads])
    with ExitStack() as stack:
        app: FastAPI | str = f"{__name__}:{worker_app.__name__}"
        if workers == 1:
            app = worker_app()
        else:
            load(folder)  # a worker that cannot would be started again and again
            os.environ[SHARED_FOLDER_VARIABLE] = stack.enter_context(tempfile.TemporaryDirectory())
        # An access log would hold whatever callers put in a URL.
        uvicorn.run(app, host=host, port=port, workers=workers, factory=workers > 1, access_log=False)


def worker_app() -> FastAPI:
    folder, device, threads = json.loads(os.environ[_WORKER_VARIABLE])
    torch.set_num_threads(threads)
    messages = logging.getLogger("recmodels")
    messages.handlers = messages.handlers or [logging.StreamHandler()]
    # The library's own warnings name users and kinds of event.
    messages.setLevel(logging.ERROR)
    logging.getLogger("recmodels.server").setLevel(logging.INFO)
    return create_app(Path(folder), device, os.environ.get(KEY_VARIABLE))


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
