"""The command line. Heavy imports wait until a command runs, so that `--help` is instant."""

import atexit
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


def main(argv: Sequence[str] | None = None) -> None:
    """The `recmodels` command. Called from your own file, it also knows the models that you registered."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    messages = logging.getLogger("recmodels")
    messages.handlers, messages.propagate = [logging.StreamHandler(_Unread(sys.stderr))], False
    messages.setLevel(logging.INFO)
    if "torch" not in sys.modules:  # huge pages: large tensors otherwise take longer to map than to fill
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _dispatch(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # a reader such as `head` has had enough
        _discard(sys.stdout)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except MemoryError:
        sys.exit("error: The machine ran out of memory, or a limit such as ulimit -v was reached.")
    except KeyboardInterrupt as interruption:
        print(f"\n{interruption}", file=sys.stderr)
        sys.exit(130)


def _dispatch(arguments: list[str]) -> None:
    if arguments[:1] not in (["train"], ["tune"]):
        options = parser().parse_args(arguments)
        module = options.command if options.command in ("doctor", "serve") else "commands"
        _command_module(module).execute(options)
    elif {"-h", "--help"} & set(arguments):
        print(TRAIN_HELP if arguments[0] == "train" else TUNE_HELP)
    else:
        train = _command_module("train")
        with redirect_stdout(_Unread(sys.stdout)), redirect_stderr(_Unread(sys.stderr)):
            train.compose_and_train(arguments[1:], tunes=arguments[0] == "tune")


def _command_module(name: str) -> ModuleType:
    """Imports make a million lasting objects. Searching them for garbage would add a third to their time."""
    if "torch" in sys.modules:  # the caller's own program, whose collector is not ours to change
        return import_module(f"recmodels.cli.{name}")
    gc.disable()
    try:
        return import_module(f"recmodels.cli.{name}")
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # or Triton would report its objects as leaked


class _Unread:
    """A stream whose reader, such as `head`, may leave without ending the training."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except BrokenPipeError:
            _discard(self._stream)
        return len(text)


def _discard(stream: TextIO) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
