"""Every benchmark, by the name of its suite. Further arguments go to the suite."""

import argparse
import ast
import runpy
import sys
from pathlib import Path

_NOT_SUITES = {"__init__", "__main__", "datasets", "harness", "rectools_peer", "shop_data", "svdpp_peers"}
SUITES = {
    path.stem.replace("_", "-"): path
    for path in sorted(Path(__file__).parent.glob("*.py"))
    if path.stem not in _NOT_SUITES
}

if __name__ == "__main__":
    summaries = (
        f"  {name:20}{ast.get_docstring(ast.parse(path.read_bytes())).splitlines()[0]}"
        for name, path in SUITES.items()
    )
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(["suites:", *summaries]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("suite", choices=SUITES, metavar="SUITE")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    sys.argv[1:] = options.arguments
    runpy.run_module(f"benchmarks.{SUITES[options.suite].stem}", run_name="__main__", alter_sys=True)
