"""`python compiling.py ARCH` compiles each kernel for a card that need not be there, and prints its costs.

It takes a process of its own, since a test's process may have imported Triton as an interpreter.
"""

import json
import re
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from recmodels.ops import distances, least_squares, link_features  # noqa: F401 (they declare the kernels)
from recmodels.ops.kernels import KERNELS

WIDTHS = {
    "sparse product": [1, 32, 33, 130],
    "regressions, from gather to draw": [16, 64],
}
CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"


def costs(compiled):
    with tempfile.NamedTemporaryFile() as binary:
        Path(binary.name).write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([CUOBJDUMP, "-res-usage", binary.name], text=True)
    return {
        "shared_bytes": compiled.metadata.shared,
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "instructions": compiled.metadata.num_warps
        * len(re.findall(r"^\s+[a-z@].*;", compiled.asm["ptx"], re.M)),
    }


if __name__ == "__main__":
    target, launch, launches = GPUTarget("cuda", int(sys.argv[1]), 32), JITFunction.run, []
    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )
    JITFunction.run = lambda *arguments, **options: launches.append(
        launch(*arguments, **options | {"warmup": True})
    )
    variants = [(job, kernel, WIDTHS.get(job, [65]), {}) for job, kernel in KERNELS.items()]
    variants.append(("bfloat16 product", KERNELS["sparse product"], [64], {"as_bfloat16": True}))
    for job, kernel, widths, options in variants:
        try:
            lines = []
            for width in widths:
                kernel(*kernel.arguments(torch.device("cpu"), 6, width), **options)
                lines.append(json.dumps({"job": job, "width": width, **costs(launches[-1])}))
            print(*lines, sep="\n")
        except Exception:  # the test misses its lines, and knows whether this Triton should compile it
            traceback.print_exc()
