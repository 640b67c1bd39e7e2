"""Errors that the user can put right. The command line shows them as one message, with no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(ValueError):
    """Bad input or a bad setting. The message names the cause and the remedy."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def unknown_name(kind: str, name: str, known: Iterable[str]) -> UserError:
    """The error for a name that is not among `known`, with the closest one as a hint."""
    choices = sorted(known)
    hint = "".join(f" Did you mean {match!r}?" for match in get_close_matches(name, choices, n=1))
    return UserError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices) or 'none'}.")


def first_line(error: BaseException) -> str:
    """What another library's error says, short enough to quote. Wrappers are passed over for their cause."""
    if error.__cause__ is not None:
        return first_line(error.__cause__)
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300]
