"""Settings that state their default, meaning and range once. pydantic checks them."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from recmodels.arguments import explained, plain
from recmodels.errors import UserError, unknown_name


def setting(
    default: Any = ..., meaning: str = "", *, when: Mapping[str, Any] = {}, search: Any = None, **bounds: Any
) -> Any:
    """A field, within `ge`, `gt`, `le` or `lt`. `when` gives other settings under which it takes effect.

    `search` is what `recmodels tune` tries: a list of values, or the tuple of a range.
    """
    return Field(
        default, description=meaning, json_schema_extra={"when": dict(when), "search": search}, **bounds
    )


class Settings(BaseModel):
    """Subclasses declare typed fields. A wrong name or value raises a `UserError` that says which."""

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
            super().__init__(**{name: plain(value) for name, value in values.items()})
        except ValidationError as error:
            problem = error.errors()[0]
            if problem["type"] == "value_error":  # from a subclass's own check
                raise UserError(str(problem["ctx"]["error"])) from None
            name = str(problem["loc"][0])
            if problem["type"] == "extra_forbidden":
                raise unknown_name("setting", name, type(self).model_fields) from None
            raise UserError(
                explained(name, [one for one in error.errors() if one["loc"][:1] == (name,)])
            ) from None

    @classmethod
    def searched(cls) -> dict[str, tuple[Any, dict[str, Any]]]:
        """The `search` and the `when` of each setting that is worth tuning."""
        extras: dict[str, Any] = {
            name: field.json_schema_extra or {} for name, field in cls.model_fields.items()
        }
        return {
            name: (extra["search"], extra["when"]) for name, extra in extras.items() if extra.get("search")
        }

    @property
    def needs(self) -> set[str]:
        """What a model with these settings needs of the data: times, tags or trust."""
        return set()

    @property
    def side_tables(self) -> set[str]:
        """Those that such a model learns from, if given: tags, genome, trust, events or attributes."""
        tables = self.needs & {"tags", "trust"}
        return tables | {"genome"} if "tags" in tables else tables
