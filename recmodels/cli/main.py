"""The entry point of the command. Heavy imports wait until a command runs, so that `--help` is instant."""

import gc
import logging
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from importlib import import_module
from types import ModuleType
from typing import Any, TextIO

from recmodels.cli.arguments import TRAIN_HELP, TUNE_HELP, parser
from recmodels.errors import UserError
from recmodels.garbage import freeze_imports

_INTERRUPTED_STATUS = 128 + signal.SIGINT  # This is how a shell reports Ctrl-C.


def main(argv: Sequence[str] | None = None) -> None:
    """Run the `recmodels` command. Called from your own file, it also knows the models that you registered.

    As a program's entry point, it takes over the package's logging and the handling of SIGTERM.

    Args:
        argv: The arguments that follow the program's name. The default is those of this process.

    Raises:
        SystemExit: With a message if the input or a setting is wrong, or with status 130 after Ctrl-C.

    Example:
        >>> import recmodels
        >>> recmodels.main(["train", "--help"])  # doctest: +ELLIPSIS
        usage: recmodels train ...
    """
    arguments = list(sys.argv[1:] if argv is None else argv)
    logger = logging.getLogger("recmodels")
    logger.handlers = [logging.StreamHandler(_BrokenPipeGuard(sys.stderr))]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    if "torch" not in sys.modules:
        # This asks PyTorch for huge pages. Without them, a large tensor takes longer to map than to fill.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # SIGTERM now acts as Ctrl-C does.
    try:
        _dispatch(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # A reader such as `head` has closed the pipe, which is no error.
        _redirect_to_null(sys.stdout)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except MemoryError:
        sys.exit("error: The machine ran out of memory, or a limit such as ulimit -v was reached.")
    except KeyboardInterrupt as interruption:
        print(f"\n{interruption}", file=sys.stderr)
        sys.exit(_INTERRUPTED_STATUS)


def _dispatch(arguments: list[str]) -> None:
    command = arguments[0] if arguments else None
    if command not in ("train", "tune"):  # Hydra parses the arguments of those two.
        options = parser().parse_args(arguments)
        module_name = options.command if options.command in ("doctor", "serve") else "commands"
        _import_command(module_name).execute(options)
    elif "-h" in arguments or "--help" in arguments:
        print(TRAIN_HELP if command == "train" else TUNE_HELP)
    else:
        train = _import_command("train")
        with redirect_stdout(_BrokenPipeGuard(sys.stdout)), redirect_stderr(_BrokenPipeGuard(sys.stderr)):
            train.compose_and_train(arguments[1:], tunes=command == "tune")


def _import_command(module_name: str) -> ModuleType:
    """Import a command's module with the garbage collector off.

    The imports make a million lasting objects, and searching those for garbage would add a third to the time.
    """
    if "torch" in sys.modules:  # This is the caller's own program, whose collector is not ours to change.
        return import_module(f"recmodels.cli.{module_name}")
    gc.disable()
    try:
        return import_module(f"recmodels.cli.{module_name}")
    finally:
        freeze_imports()
        gc.enable()


class _BrokenPipeGuard:
    """Wraps a stream so that training goes on if its reader, such as `head`, closes the pipe."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except BrokenPipeError:
            _redirect_to_null(self._stream)
        return len(text)


def _redirect_to_null(stream: TextIO) -> None:
    """Discard all later output, including what Python flushes at exit."""
    null = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, stream.fileno())
