"""The user's settings for how ratings, times and kinds of event (such as view or buy) are read."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import inf
from numbers import Real
from typing import Any

from recmodels.data.ids import clean_id
from recmodels.data.indexed import Kinds
from recmodels.data.io.advice import format_setting, setting_name
from recmodels.data.io.times import TIME_UNITS
from recmodels.errors import require


@dataclass(frozen=True)
class ReadOptions:
    """The validated settings.

    Attributes:
        time_format: A `strptime` pattern, or the unit of numeric times.
        scale: The lowest and the highest rating.
        missing: The values that stand for "unrated".
        drop_invalid: Whether to drop invalid rows instead of raising an error. It is None where every row
            must stay, and the error then does not advise setting it.
        target: The kinds of event to predict. If it is empty, all but the `non_targets` are predicted.
        non_targets: The kinds that a trained model does not predict. It is used only if `target` is empty.
    """

    time_format: str | None = None
    scale: tuple[float, float] | None = None
    missing: tuple[str, ...] = ()
    drop_invalid: bool | None = None
    target: tuple[str, ...] = ()
    non_targets: tuple[str, ...] = ()

    @classmethod
    def parse(
        cls,
        time_format: Any = None,
        scale: Any = None,
        missing: Any = None,
        drop_invalid: Any = None,
        target: Any = None,
    ) -> "ReadOptions":
        """Validate the settings as the user gave them. `target` may also be a trained model's `Kinds`."""
        is_pattern = isinstance(time_format, str) and "%" in time_format
        require(
            time_format in (None, *TIME_UNITS) or is_pattern,
            f"{setting_name('time_format')} takes {', '.join(TIME_UNITS)} or a pattern, not {time_format!r}.",
        )
        markers = _parse_missing(missing)
        scale = _parse_scale(scale)
        if isinstance(target, Kinds):
            # `is_declared` means that the user named the targets. `others` are all the remaining kinds.
            declared = target.targets if target.is_declared else ()
            return cls(time_format, scale, markers, drop_invalid, declared, target.others)
        return cls(time_format, scale, markers, drop_invalid, _parse_target(target))


def _parse_missing(missing: Any) -> tuple[str, ...]:
    markers = _as_list(missing)
    require(
        all(isinstance(marker, str | Real) for marker in markers),
        f"{setting_name('missing')} takes the value or values that stand for no rating, not {missing!r}.",
    )
    return tuple(map(str, markers))


def _parse_scale(scale: Any) -> tuple[float, float] | None:
    if scale is None:
        return None
    ends = list(scale) if isinstance(scale, Iterable) else []
    is_pair = len(ends) == 2 and all(isinstance(end, Real) for end in ends)
    require(
        is_pair and -inf < ends[0] < ends[1] < inf,
        f"Give the lowest and the highest rating, as in {format_setting('scale', [1, 5])}, not {scale!r}.",
    )
    return float(ends[0]), float(ends[1])


def _parse_target(target: Any) -> tuple[str, ...]:
    kinds = _as_list(target)
    require(
        all(isinstance(kind, str | Real) for kind in kinds),
        f"Name the kinds of event to predict, as in {format_setting('target', ['buy'])}, not {target!r}.",
    )
    return tuple(dict.fromkeys(clean_id(kind).casefold() for kind in kinds))


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
