"""The kernels compile for each generation of card, and fit it."""

import io
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from recmodels.ops.kernels import KERNELS

SHARED_KB = {75: 64, 86: 99, 89: 99, 90: 227, 120: 99}


@pytest.mark.compiles
@pytest.mark.parametrize("arch", SHARED_KB)
def test_kernels_compile_and_fit(arch):
    pytest.importorskip("triton", minversion="3.6")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compiling.py")
    done = subprocess.run(
        [sys.executable, script, str(arch)], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    costs = pd.read_json(io.StringIO(done.stdout), lines=True).set_index(["job", "width"])

    assert set(costs.index.get_level_values("job")) >= set(KERNELS)
    assert costs.shared_bytes.max() <= 1024 * SHARED_KB[arch]
    # Ten tiles of a Gram matrix fill a warp's registers, and without tensor cores the operands need more.
    regressions = "regressions, from gather to draw"
    assert costs.spilled_bytes[regressions].max() <= (256 if arch >= 80 else 2048), costs
    assert costs.spilled_bytes.drop(regressions, level="job").max() == 0, costs
    assert costs.instructions["sparse product", 33] < 1.7 * costs.instructions["sparse product", 32], costs
