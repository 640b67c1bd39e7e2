"""The base class of all settings. Each setting states its default, meaning and range in one place."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from recmodels.arguments import describe_problems, to_python_scalar
from recmodels.errors import UserError, unknown_name


def setting(
    default: Any = ..., meaning: str = "", *, when: Mapping[str, Any] = {}, search: Any = None, **bounds: Any
) -> Any:
    """Declare a field of a `Settings` class.

    Args:
        default: The default value. Without one, the setting must be given.
        meaning: What the setting does. The documentation's tables of settings are generated from this.
        when: The values that other settings must have for this one to take effect.
        search: What `recmodels tune` tries: a list of values, or a range as the tuple (low, high).
        **bounds: The allowed range, as pydantic's `ge`, `gt`, `le` or `lt`.

    Returns:
        A pydantic field.

    Example:
        >>> class FactorSettings(Settings):
        ...     rank: int = setting(8, "Number of factors.", ge=1, search=(4, 64))
        >>> FactorSettings().rank
        8
        >>> FactorSettings(rank=0)
        Traceback (most recent call last):
        recmodels.errors.UserError: rank must be at least 1, not 0.
    """
    extra = {"when": dict(when), "search": search}
    return Field(default, description=meaning, json_schema_extra=extra, **bounds)


class Settings(BaseModel):
    """An immutable group of settings, which subclasses declare as typed fields.

    pydantic checks them, and a wrong name or value raises a `UserError` that says which.
    """

    model_config = ConfigDict(
        strict=True,
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        arbitrary_types_allowed=True,
        defer_build=True,
    )

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**{name: to_python_scalar(value) for name, value in values.items()})
        except ValidationError as error:
            problems = error.errors()
            first = problems[0]
            if first["type"] == "value_error":  # A subclass's own validator raised it.
                raise UserError(str(first["ctx"]["error"])) from None
            name = str(first["loc"][0])
            if first["type"] == "extra_forbidden":
                raise unknown_name("setting", name, type(self).model_fields) from None
            problems_of_name = [problem for problem in problems if problem["loc"][:1] == (name,)]
            raise UserError(describe_problems(name, problems_of_name)) from None

    @classmethod
    def search_space(cls) -> dict[str, tuple[Any, dict[str, Any]]]:
        """Map the name of each setting that is tuned to the `search` and `when` that it was declared with."""
        space = {}
        for name, field in cls.model_fields.items():
            extra: Any = field.json_schema_extra or {}
            if extra.get("search"):
                space[name] = extra["search"], extra["when"]
        return space

    @property
    def needs(self) -> set[str]:
        """The data that a model with these settings requires, out of times, tags and trust (social links)."""
        return set()

    @property
    def side_tables(self) -> set[str]:
        """The tables that the model uses if given, out of tags, genome, trust, events, attributes and text.

        `genome` is a tag genome, which says how well each tag describes each item. `trust` holds links
        between users. `events` holds the items that users browsed or saved. `attributes` describe users
        and items, and `text` describes items.
        """
        tables = self.needs & {"tags", "trust"}
        if "tags" in tables:
            tables.add("genome")
        return tables
