"""All the speed suites in one run: every call beside another version, and training beside the peers.

It takes hours on two cores. `--quick` leaves out the large inputs and the commands.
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
    shapes = ["small", "ml-latest-small", *(["--no-command"] if options.quick else ["large", "wide"])]
    suites = [
        ["ials-speed"],
        ["svdpp-speed", "--data", "ml-100k", *([] if options.quick else ["ml-1m"])],
        ["svdpp-sweeps", options.beside],
        ["neighbours-speed"],
        ["clustering-speed"],
        ["groups-peaks"],
        ["serving-growth"],
        ["calls", "--beside", options.beside, "--shapes", *shapes],
        *([] if options.quick else [["whole-run"]]),
    ]
    failed = [suite[0] for suite in suites if subprocess.call([sys.executable, "-m", "benchmarks", *suite])]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
