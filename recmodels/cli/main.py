"""The command line. Heavy imports wait until a command runs, so that `--help` is instant."""

import logging
import os
import signal
import sys
from collections.abc import Sequence

from recmodels.cli.arguments import TRAIN_HELP, parser
from recmodels.errors import UserError


def main(argv: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if argv is None else argv)
    messages = logging.getLogger("recmodels")
    messages.handlers, messages.propagate = [logging.StreamHandler()], False
    messages.setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _dispatch(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # a reader such as `head` has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt as interruption:
        print(f"\n{interruption}", file=sys.stderr)
        sys.exit(130)


def _dispatch(arguments: list[str]) -> None:
    if arguments == ["doctor"]:
        from recmodels.cli.doctor import examine

        examine()
    elif arguments[:1] != ["train"]:
        options = parser().parse_args(arguments)
        from recmodels.cli.commands import execute

        execute(options)
    elif {"-h", "--help"} & set(arguments):
        print(TRAIN_HELP)
    else:
        from recmodels.cli.train import compose_and_train

        compose_and_train(arguments[1:])
