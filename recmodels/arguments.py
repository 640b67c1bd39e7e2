"""Checking the arguments of public functions against their annotations."""

import inspect
import re
import reprlib
from collections.abc import Callable, Sequence
from functools import lru_cache, wraps
from typing import Any, ParamSpec, TypeVar, get_args, get_type_hints

import numpy as np
from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from recmodels.errors import UserError

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

STRICT = ConfigDict(strict=True, arbitrary_types_allowed=True)
_NUMPY_SCALARS = np.number, np.bool_, np.str_
_WORDING = {
    "Input should be ": "",
    "greater than or equal to": "at least",
    "less than or equal to": "at most",
    "greater than": "above",
    "less than": "below",
    "a valid integer": "a whole number",
    "a valid": "a",
    "an instance of": "a",
}


def checked(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """An argument of the wrong kind raises a `UserError` that names it. NumPy's scalars count as Python's."""
    names = list(inspect.signature(function).parameters)

    @lru_cache(maxsize=256)
    def adapter(name: str) -> TypeAdapter[Any]:
        hint = get_type_hints(function, include_extras=True).get(name, Any)
        if any(getattr(option, "_is_protocol", False) for option in get_args(hint)):
            hint = Any  # a table, which the reader checks
        return TypeAdapter(tuple[hint], config=STRICT)  # type: ignore[valid-type]

    @wraps(function)
    def call(*arguments: Any, **options: Any) -> Result:
        positional = [plain(value) for value in arguments]
        named = {name: plain(value) for name, value in options.items()}
        for name, value in (*zip(names, positional, strict=False), *named.items()):
            try:
                adapter(name).validate_python((value,))
            except ValidationError as error:
                raise UserError(explained(name, error.errors())) from None
        return function(*positional, **named)

    return call


def plain(value: Any) -> Any:
    return value.item() if isinstance(value, _NUMPY_SCALARS) else value


def explained(name: str, problems: Sequence[ErrorDetails]) -> str:
    """pydantic's findings about one value, as one sentence."""
    if problems[0]["type"] == "missing":
        return f"{name} must be set."
    wanted = dict.fromkeys(
        re.sub("|".join(_WORDING), lambda found: _WORDING[found[0]], one["msg"]) for one in problems
    )
    value = problems[0]["input"]
    shown = (
        reprlib.repr(value) if isinstance(value, str | int | float | None) else f"a {type(value).__name__}"
    )
    return f"{name} must be {' or '.join(wanted)}, not {shown}."
