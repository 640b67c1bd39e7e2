"""The reader's settings, spelled as the user would type them in the interface that they are using."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal

Interface = Literal["train", "command", "read"]
_INTERFACE: ContextVar[Interface | None] = ContextVar("interface", default=None)


@contextmanager
def advice_for(interface: Interface) -> Iterator[None]:
    """The outermost caller is the one that the user sees. With none, settings are keyword arguments."""
    token = _INTERFACE.set(_INTERFACE.get() or interface)
    try:
        yield
    finally:
        _INTERFACE.reset(token)


def named(name: str) -> str:
    spellings = {"train": f"data.{name}", "command": f"--{name.replace('_', '-')}"}
    return spellings.get(_INTERFACE.get() or "", f"{name}=")


def set_to(name: str, value: Any) -> str:
    """`data.columns='{time: 2}'`, `--columns time=2` or `columns={'time': 2}`. `...` is left to fill in."""
    match _INTERFACE.get(), value:
        case "train", dict():
            pairs = ", ".join(f"{key}: {_in_braces(cell)}" for key, cell in value.items())
            return f"{named(name)}='{{{pairs}}}'"
        case "train", list():
            return f"{named(name)}='[{','.join(map(_word, value))}]'"
        case "train", _:
            return f"{named(name)}={shlex.quote(_word(value))}"
        case "command", dict():
            return set_to(name, ",".join(f"{key}={_word(cell)}" for key, cell in value.items()))
        case "command", _:
            words = [] if value is True else value if isinstance(value, list) else [value]
            return shlex.join([named(name), *map(_word, words)])
    argument = f"{name}={value!r}".replace("Ellipsis", "...")
    return f"read(..., {argument})" if _INTERFACE.get() else argument


def _in_braces(value: object) -> str:
    """Hydra would end the value at a comma, as in the pattern `%d/%m/%Y, %H:%M`."""
    return f'"{value}"' if "," in _word(value) else _word(value)


def _word(value: object) -> str:
    return "null" if value is None else "..." if value is ... else "true" if value is True else str(value)
