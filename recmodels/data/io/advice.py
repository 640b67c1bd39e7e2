"""Spells the settings for reading data, in messages, as the user would type them in their interface."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal

# `recmodels train` takes Hydra overrides, the other commands flags, and the Python function `read` keywords.
Interface = Literal["train", "command", "read"]
_INTERFACE: ContextVar[Interface | None] = ContextVar("interface", default=None)


@contextmanager
def advice_for(interface: Interface) -> Iterator[None]:
    """Spell settings for `interface` inside the block. Outside any block, they are keyword arguments.

    If blocks are nested the outermost one wins, because that is the caller that the user sees.
    """
    token = _INTERFACE.set(_INTERFACE.get() or interface)
    try:
        yield
    finally:
        _INTERFACE.reset(token)


def setting_name(name: str) -> str:
    """Return a setting's name, as in `data.time_format`, `--time-format` or `time_format=`."""
    match _INTERFACE.get():
        case "train":
            return f"data.{name}"
        case "command":
            return f"--{name.replace('_', '-')}"
    return f"{name}="


def format_setting(name: str, value: Any) -> str:
    """Return a setting with its value, as in `data.columns='{time: 2}'` or `--columns time=2`.

    An ellipsis stands for a value that the user must fill in.
    """
    match _INTERFACE.get(), value:
        case "train", dict():
            pairs = ", ".join(f"{key}: {_hydra_dict_value(entry)}" for key, entry in value.items())
            return f"{setting_name(name)}='{{{pairs}}}'"
        case "train", list():
            return f"{setting_name(name)}='[{','.join(map(_spell, value))}]'"
        case "train", _:
            return f"{setting_name(name)}={shlex.quote(_spell(value))}"
        case "command", dict():
            return format_setting(name, ",".join(f"{key}={_spell(entry)}" for key, entry in value.items()))
        case "command", True:
            return setting_name(name)
        case "command", list():
            return shlex.join([setting_name(name), *map(_spell, value)])
        case "command", _:
            return shlex.join([setting_name(name), _spell(value)])
    argument = f"{name}={value!r}".replace("Ellipsis", "...")
    return f"read(..., {argument})" if _INTERFACE.get() else argument


def _hydra_dict_value(value: object) -> str:
    """Quote a value that holds a comma, such as `%d/%m/%Y, %H:%M`, because Hydra would end it there."""
    return f'"{value}"' if "," in _spell(value) else _spell(value)


def _spell(value: object) -> str:
    if value is None:
        return "null"
    if value is ...:
        return "..."
    return "true" if value is True else str(value)
