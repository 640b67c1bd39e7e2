"""`python train.py ...` is `recmodels train ...` for a checkout."""

import sys

from recmodels.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
