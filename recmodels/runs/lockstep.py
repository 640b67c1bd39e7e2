"""Makes sure that the processes of a DDP run draw the same random numbers, and that they end together.

NCCL does not notice that a peer has gone, so a process in an all-reduce would hold its GPU until the timeout.
The first process therefore announces its failure in the TCP store through which the processes met, and the
others watch that store.
"""

import atexit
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
from recmodels.ops.shards import end_process_group, process_count, process_rank, wait_for_all

log = logging.getLogger(__name__)

# The others may have to wait while the first process alone trains an auxiliary model and evaluates.
COLLECTIVE_TIMEOUT = timedelta(days=1)

_FAILED_KEY = "recmodels/first-process-failed"
_POLL_SECONDS = 0.2

# Two GPUs' random numbers differ only after each thread has drawn one. So the sample is larger than any GPU's
# number of threads, and its last values are compared.
_N_DRAWS = 2**22
_N_COMPARED_DRAWS = 16


@contextmanager
def lockstep(device: torch.device) -> Iterator[None]:
    """Have all processes enter and leave the block together. If the first one fails in it, the others end."""
    if process_count() == 1:
        yield
        return
    is_first = process_rank() == 0
    # This is a connection of our own, since NCCL uses that of the process group.
    host = os.environ["MASTER_ADDR"]
    port = int(os.environ["MASTER_PORT"])
    store = dist.TCPStore(host, port, timeout=COLLECTIVE_TIMEOUT)
    if is_first:
        store.delete_key(_FAILED_KEY)  # torchrun keeps the store when it restarts a run.
    wait_for_all(device)
    with _announcing_failure(store) if is_first else _ending_with_the_first(store):
        _require_same_draws(device)
        yield
        wait_for_all(device)
    # The first process keeps its group, since it serves the store, which the others may still be reading.
    if not is_first:
        end_process_group()


def _require_same_draws(device: torch.device) -> None:
    """Raise an error if one seed gives the processes different numbers, as on different models of GPU.

    Only the first process raises it, so that it is shown once.
    """
    with random.seeded(device=device):
        sample = random.uniform_like(torch.empty(_N_DRAWS, device=device))
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    reports: list[Any] = [None] * process_count()
    dist.all_gather_object(reports, (name, sample[-_N_COMPARED_DRAWS:].tolist()))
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
def _announcing_failure(store: dist.Store) -> Iterator[None]:
    try:
        yield
    except BaseException:
        store.set(_FAILED_KEY, "1")
        if dist.get_backend() == "nccl":  # Its orderly shutdown at exit would wait for the other processes.
            dist.distributed_c10d._abort_process_group()
        else:  # Gloo's threads can abort the process if they still run while the interpreter shuts down.
            atexit.register(end_process_group)
        raise


@contextmanager
def _ending_with_the_first(store: dist.Store) -> Iterator[None]:
    """Watch the first process from a thread, since the main thread cannot be interrupted in an all-reduce."""
    # A machine's leader is its process of local rank 0, which started the others and reports errors for them.
    has_local_leader = os.environ.get("LOCAL_RANK", "0") != "0"
    if has_local_leader:  # Ctrl-C reaches the leader too, which needs this process to finish the epoch.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    is_done = threading.Event()

    def watch() -> None:
        with suppress(RuntimeError):  # The first process serves the store, and may have been killed.
            while not store.check([_FAILED_KEY]):
                if is_done.wait(_POLL_SECONDS):
                    return
        if has_local_leader:  # On any other status, Lightning would kill the leader before it has reported.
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
