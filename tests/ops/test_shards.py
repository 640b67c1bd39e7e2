import subprocess
import sys

import pytest

# A deadlock would hold the GIL, so only another process can time it out.
ENDS_GROUPS = """
import torch
import torch.distributed as dist
from recmodels.ops.shards import end_process_group

for _ in range(200):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(torch.zeros(1))
    end_process_group()
print(dist.is_initialized())
"""


@pytest.mark.exhaustive
def test_a_group_can_end_while_its_threads_still_hold_a_tensor():
    done = subprocess.run([sys.executable, "-c", ENDS_GROUPS], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout.strip()) == (0, "False"), done.stderr
