"""Checking the arguments of public functions against their annotations."""

import inspect
import reprlib
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar, get_args, get_type_hints

import numpy as np
from pydantic import ConfigDict, TypeAdapter, ValidationError

from recmodels.errors import UserError

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

STRICT = ConfigDict(strict=True, arbitrary_types_allowed=True)


def checked(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """An argument of the wrong kind raises a `UserError` that names it. NumPy's scalars count as Python's."""
    signature = inspect.signature(function)

    @cache
    def adapter(name: str) -> TypeAdapter[Any]:
        hint = get_type_hints(function, include_extras=True).get(name, Any)
        if any(getattr(option, "_is_protocol", False) for option in get_args(hint)):
            hint = Any  # a table, which the reader checks
        return TypeAdapter(tuple[hint], config=STRICT)  # type: ignore[valid-type]

    @wraps(function)
    def call(*arguments: Any, **options: Any) -> Result:
        bound = signature.bind(
            *map(plain, arguments), **{name: plain(value) for name, value in options.items()}
        )
        for name, value in bound.arguments.items():
            try:
                adapter(name).validate_python((value,))
            except ValidationError as error:
                raise UserError(explained(name, error)) from None
        return function(*bound.args, **bound.kwargs)

    return call


def plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.number | np.bool_ | np.str_) else value


def explained(name: str, error: ValidationError) -> str:
    """pydantic's findings about one value, as one sentence."""
    problems = error.errors()
    wanted = dict.fromkeys(problem["msg"].removeprefix("Input should be ") for problem in problems)
    value = problems[0]["input"]
    shown = (
        reprlib.repr(value) if isinstance(value, str | int | float | None) else f"a {type(value).__name__}"
    )
    return f"{name} must be {' or '.join(wanted)}, not {shown}."
