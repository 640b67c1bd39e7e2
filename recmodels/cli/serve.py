"""Carries out `recmodels serve`, after checking that the server's optional packages are installed."""

from argparse import Namespace
from importlib.util import find_spec
from pathlib import Path

from recmodels.errors import require


def execute(options: Namespace) -> None:
    require(
        all(find_spec(package) for package in ("fastapi", "uvicorn", "prometheus_client")),
        "serve needs the extra of that name: in a clone, pip install '.[serve]'.",
    )
    from recmodels.server.process import serve

    run_folder = Path(options.run)  # A training run saved the model here.
    serve(run_folder, options.host, options.port, options.device, options.workers, options.no_api_key)
