"""Checks the arguments of public functions against their type annotations."""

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

_STRICT = ConfigDict(strict=True, arbitrary_types_allowed=True)
_NUMPY_SCALARS = np.number, np.bool_, np.str_
# These replace pydantic's phrases. A phrase must come before any shorter one that it begins with.
_PLAINER_PHRASES = {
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
    """Decorate a function so that an argument that breaks its annotation raises a `UserError` that names it.

    NumPy's scalars are accepted, and the function receives them as Python's.
    """
    names = list(inspect.signature(function).parameters)

    @lru_cache(maxsize=256)
    def validator(name: str) -> TypeAdapter[Any]:
        hint = get_type_hints(function, include_extras=True).get(name, Any)
        if any(getattr(option, "_is_protocol", False) for option in get_args(hint)):
            # Only a data source, such as an Arrow table, is a union with a Protocol. Reading it checks it.
            hint = Any
        # The tuple is there because pydantic refuses a config for a bare model or dataclass.
        return TypeAdapter(tuple[hint], config=_STRICT)  # type: ignore[valid-type]

    @wraps(function)
    def call(*arguments: Any, **options: Any) -> Result:
        positional = [to_python_scalar(value) for value in arguments]
        named = {name: to_python_scalar(value) for name, value in options.items()}
        for name, value in (*zip(names, positional, strict=False), *named.items()):
            try:
                validator(name).validate_python((value,))
            except ValidationError as error:
                raise UserError(describe_problems(name, error.errors())) from None
        return function(*positional, **named)

    return call


def to_python_scalar(value: Any) -> Any:
    """Convert a NumPy scalar to Python's, and return any other value as it is."""
    return value.item() if isinstance(value, _NUMPY_SCALARS) else value


def describe_problems(name: str, problems: Sequence[ErrorDetails]) -> str:
    """Turn pydantic's errors about one value into a sentence, such as "k must be at least 1, not 0"."""
    if problems[0]["type"] == "missing":
        return f"{name} must be set."
    # A union gives an error for each of its members, and some of those read alike.
    requirements = dict.fromkeys(_reworded(problem["msg"]) for problem in problems)
    value = problems[0]["input"]
    is_scalar = isinstance(value, str | int | float | None)
    shown = reprlib.repr(value) if is_scalar else f"a {type(value).__name__}"
    return f"{name} must be {' or '.join(requirements)}, not {shown}."


def _reworded(message: str) -> str:
    return re.sub("|".join(_PLAINER_PHRASES), lambda match: _PLAINER_PHRASES[match[0]], message)
