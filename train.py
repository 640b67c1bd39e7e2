"""In a checkout, `python train.py ...` runs `recmodels train ...`."""

import sys

from recmodels.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
