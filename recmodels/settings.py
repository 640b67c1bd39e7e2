"""Settings that state their default, meaning and range once, and check themselves."""

import math
import operator
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from types import NoneType, UnionType
from typing import Any, Literal, Self, Union, get_args, get_origin, get_type_hints

import numpy as np

from recmodels.errors import require, unknown_name

_BOUNDS = {"at least": operator.ge, "above": operator.gt, "at most": operator.le, "below": operator.lt}
_TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text", NoneType: "null"}


def setting(
    default: Any = MISSING,
    meaning: str = "",
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
    when: Mapping[str, Any] | None = None,
) -> Any:
    """A dataclass field. `when` gives values of other settings under which this one takes effect."""
    limits = dict(zip(_BOUNDS, (at_least, above, at_most, below), strict=True))
    bounds = {name: limit for name, limit in limits.items() if limit is not None}
    return field(default=default, metadata={"meaning": meaning, "bounds": bounds, "when": dict(when or {})})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Subclasses declare fields with `setting`, typed int, float, bool, str or Literal, perhaps | None."""

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        known = [entry.name for entry in fields(cls)]
        for name in values:
            if name not in known:
                raise unknown_name("setting", name, known)
        return cls(**{k: v.item() if isinstance(v, np.generic) else v for k, v in values.items()})

    def __post_init__(self) -> None:
        hints = get_type_hints(type(self))
        for entry in fields(self):
            value, hint = getattr(self, entry.name), hints[entry.name]
            require(_fits(value, hint), f"{entry.name} must be {describe_type(hint)}, not {value!r}.")
            if isinstance(value, int | float):
                for name, limit in entry.metadata.get("bounds", {}).items():
                    require(_BOUNDS[name](value, limit), f"{entry.name} must be {name} {limit}, not {value}.")


def _fits(value: object, hint: Any) -> bool:
    if get_origin(hint) in (Union, UnionType):
        return any(_fits(value, option) for option in get_args(hint))
    if get_origin(hint) is Literal:
        return value in get_args(hint)
    if hint is float and type(value) is float:
        return math.isfinite(value)
    return type(value) is (int if hint is float else hint)


def describe_type(hint: Any) -> str:
    if get_origin(hint) in (Union, UnionType):
        return " or ".join(describe_type(option) for option in get_args(hint))
    if get_origin(hint) is Literal:
        return " or ".join(map(str, get_args(hint)))
    return _TYPE_NAMES[hint]
