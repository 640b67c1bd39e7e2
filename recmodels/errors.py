"""Errors that the user can put right. The command line shows them as one message, with no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches

_MAX_QUOTE_LENGTH = 300  # This many characters of another library's error are quoted.


class UserError(ValueError):
    """The input or a setting is wrong. The message names the cause and the remedy."""


def require(condition: object, message: str) -> None:
    """Raise a `UserError` with this message unless the condition is true."""
    if not condition:
        raise UserError(message)


def unknown_name(kind: str, name: str, known: Iterable[str]) -> UserError:
    """Return the error for a name that is not among `known`. It suggests the closest one."""
    choices = sorted(known)
    matches = get_close_matches(name, choices, n=1)
    hint = f" Did you mean {matches[0]!r}?" if matches else ""
    listed = ", ".join(choices) or "none"
    return UserError(f"Unknown {kind} {name!r}.{hint} Choose from: {listed}.")


def first_line(error: BaseException) -> str:
    """Return the first line of the message of an error's root cause, cut short enough to quote."""
    if error.__cause__ is not None:
        return first_line(error.__cause__)
    lines = str(error).strip().splitlines()
    line = lines[0] if lines else type(error).__name__
    return line[:_MAX_QUOTE_LENGTH]
