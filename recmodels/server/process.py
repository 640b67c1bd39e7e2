"""Starts the server and its worker processes, for `recmodels serve`."""

import ipaddress
import json
import logging
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch
import uvicorn
from fastapi import FastAPI

from recmodels.errors import require
from recmodels.garbage import freeze_imports
from recmodels.server.app import create_app
from recmodels.server.metrics import SHARED_FOLDER_VARIABLE
from recmodels.serving.recommender import load

log = logging.getLogger(__name__)

KEY_VARIABLE = "RECMODELS_API_KEY"
_WORKER_VARIABLE = "RECMODELS_WORKER"  # This passes the folder, device and number of threads to each worker.


def serve(folder: Path, host: str, port: int, device: str, workers: int, allows_no_key: bool) -> None:
    """Serve the model in `folder` until SIGTERM or Ctrl-C, and then finish the requests in flight.

    Listening beyond the loopback address needs an API key in the environment, or `allows_no_key`.
    """
    require(workers >= 1, "--workers takes a number from 1.")
    require(0 <= port < 2**16, "--port takes a number from 0 to 65535.")
    require(
        _is_loopback(host) or os.environ.get(KEY_VARIABLE) or allows_no_key,
        f"Anyone who can reach {host} could read users' lists. Set {KEY_VARIABLE}, or pass --no-api-key.",
    )
    n_threads = max(1, torch.get_num_threads() // workers)
    os.environ[_WORKER_VARIABLE] = json.dumps([str(folder), device, n_threads])
    with ExitStack() as stack:
        app: FastAPI | str
        if workers == 1:
            app = worker_app()
        else:
            load(folder)  # A bad model must fail here, or uvicorn would restart its workers for ever.
            app = f"{__name__}:{worker_app.__name__}"  # Each worker imports and calls this function.
            # The workers pool their Prometheus metrics in this folder.
            os.environ[SHARED_FOLDER_VARIABLE] = stack.enter_context(tempfile.TemporaryDirectory())
        # An access log would hold whatever callers put in a URL.
        uvicorn.run(app, host=host, port=port, workers=workers, factory=workers > 1, access_log=False)


def worker_app() -> FastAPI:
    """Set up this process's threads, collector and logging, and return the app that `serve` asked for."""
    folder, device, n_threads = json.loads(os.environ[_WORKER_VARIABLE])
    torch.set_num_threads(n_threads)
    freeze_imports()  # A long collection would stall every request.
    library_log = logging.getLogger("recmodels")
    if not library_log.handlers:
        library_log.addHandler(logging.StreamHandler())
    # The library's warnings quote users and kinds of event from requests, which must stay out of the log.
    library_log.setLevel(logging.ERROR)
    logging.getLogger("recmodels.server").setLevel(logging.INFO)
    return create_app(Path(folder), device, os.environ.get(KEY_VARIABLE))


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
