"""The kernels compile for each generation of card, and fit it."""

import io
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from packaging.version import Version

from recmodels.ops import distances, least_squares, link_features  # noqa: F401 (they declare the kernels)
from recmodels.ops.kernels import KERNELS

SHARED_KB = {75: 64, 86: 99, 89: 99, 90: 227, 120: 99}
REGRESSIONS = "regressions, from gather to draw"


def beyond_triton_3_2(arch):
    """PyTorch 2.6 brings this Triton. It has no tuples, and reads bfloat16 only from sm_80 on."""
    return {REGRESSIONS} if arch >= 80 else {REGRESSIONS, "bfloat16 product"}


@pytest.mark.compiles
@pytest.mark.parametrize("arch", SHARED_KB)
def test_kernels_compile_and_fit(arch):
    is_oldest = Version(pytest.importorskip("triton").__version__) < Version("3.3")
    if is_oldest and arch >= 100:
        pytest.skip("PyTorch 2.6 does not run on this card")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compiling.py")
    done = subprocess.run(
        [sys.executable, script, str(arch)], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    costs = pd.read_json(io.StringIO(done.stdout), lines=True).set_index(["job", "width"])

    failed = {*KERNELS, "bfloat16 product"} - set(costs.index.get_level_values("job"))
    assert failed == (beyond_triton_3_2(arch) if is_oldest else set()), done.stderr[-3000:]
    assert costs.shared_bytes.max() <= 1024 * SHARED_KB[arch]
    # Ten tiles of a Gram matrix fill a warp's registers, and without tensor cores the operands need more.
    may_spill = {REGRESSIONS: 256 if arch >= 80 else 2048}
    assert all(spilled <= may_spill.get(job, 0) for (job, _), spilled in costs.spilled_bytes.items()), costs
    assert costs.instructions["sparse product", 33] < 1.7 * costs.instructions["sparse product", 32], costs
