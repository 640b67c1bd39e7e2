"""All the speed suites in one run, beside another version and beside the peers.

It takes about an hour on two cores. `--quick` leaves out the large inputs and the commands.
"""

import argparse
import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("beside", type=Path, help="a checkout of that version")
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    calls = ["calls", "--beside", options.beside, "--shapes"]
    suites = [
        ["ials-speed"],
        ["svdpp-speed", "--data", "ml-100k"],
        ["methods-speed"],
        ["http-service"],
    ]
    if options.quick:
        suites.append([*calls, "small", "ml-latest-small", "--commands", "none"])
    else:
        suites += [
            [*calls, "ml-latest-small"],
            ["whole-run", "--beside", options.beside],
            ["scaling"],
            ["reading"],
            [*calls, "large", "wide", "tall", "--commands", "none"],
            [*calls, "small", "--commands", "all"],
        ]
    failed = [suite[0] for suite in suites if subprocess.call([sys.executable, "-m", "benchmarks", *suite])]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
