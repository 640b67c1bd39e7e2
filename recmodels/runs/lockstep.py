"""The processes of a DDP run draw the same noise, and end together.

NCCL does not notice that a peer has gone. A process in an all-reduce would hold its card until the timeout.
"""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from recmodels.errors import require
from recmodels.ops import random
from recmodels.ops.shards import process_count, process_rank, wait_for_all

log = logging.getLogger(__name__)

LONGEST_WAIT = timedelta(days=1)  # the others wait while the first process fits the exposure and evaluates
_FAILED = "recmodels/first-process-failed"  # a key in the store through which the processes met
_POLL_SECONDS = 0.2
_SAMPLE_SIZE = 2**22  # more numbers than any card draws with one thread each


@contextmanager
def lockstep(device: torch.device) -> Iterator[None]:
    """A block that all processes enter and leave together. If the first one fails in it, the others end."""
    if process_count() == 1:
        yield
        return
    # A connection of our own, since NCCL uses the process group's.
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=LONGEST_WAIT)
    if process_rank() == 0:
        store.delete_key(_FAILED)  # torchrun keeps the store when it restarts a run
    wait_for_all(device)
    with _leading(store) if process_rank() == 0 else _following(store):
        require_same_draws(device)
        yield
        wait_for_all(device)
    if process_rank() > 0:  # the first serves the store, which the others may still be reading
        dist.destroy_process_group()  # left to the interpreter's exit, its threads can abort the process


def require_same_draws(device: torch.device) -> None:
    """Each process draws the noise for itself, and what a seed gives depends on a card's number of threads.

    Only the first process raises, so that the error is shown once.
    """
    with random.seeded(device=device):
        sample = random.uniform_like(torch.empty(_SAMPLE_SIZE, device=device))
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    reports: list[Any] = [None] * process_count()
    dist.all_gather_object(reports, (name, sample[-16:].tolist()))
    if process_rank() > 0:
        return
    first_name, first_draws = reports[0]
    for rank, (other_name, draws) in enumerate(reports):
        require(
            draws == first_draws,
            f"Process 0 ({first_name}) and process {rank} ({other_name}) draw different random numbers from "
            "one seed, so their models would drift apart. Choose cards of one model with trainer.devices, "
            "and run one version of PyTorch on every machine.",
        )


@contextmanager
def _leading(store: dist.Store) -> Iterator[None]:
    try:
        yield
    except BaseException:
        store.set(_FAILED, "1")
        if dist.get_backend() == "nccl":  # its orderly shutdown, at exit, would wait for the others
            dist.distributed_c10d._abort_process_group()
        raise


@contextmanager
def _following(store: dist.Store) -> Iterator[None]:
    """A thread watches the first process, since the main thread cannot be interrupted in an all-reduce."""
    has_local_leader = os.environ.get("LOCAL_RANK", "0") != "0"
    if has_local_leader:  # Ctrl-C reaches it too, and it needs this process to finish the epoch
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    is_done = threading.Event()

    def watch() -> None:
        with suppress(RuntimeError):  # the first process serves the store, and may have been killed
            while not store.check([_FAILED]):
                if is_done.wait(_POLL_SECONDS):
                    return
        if has_local_leader:  # on any other status Lightning would kill it before it has reported its error
            os._exit(0)
        log.error("error: The first process failed or was stopped. Its output says why.")
        os._exit(1)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        is_done.set()
        watcher.join()
