"""How the user asks for ratings and times to be read."""

from dataclasses import dataclass
from math import isfinite
from typing import Any

import numpy as np

from recmodels.data.io.advice import named, set_to
from recmodels.data.io.times import UNITS
from recmodels.errors import UserError, require


@dataclass(frozen=True)
class Options:
    time_format: str | None = None
    scale: tuple[float, float] | None = None
    missing: tuple[str, ...] = ()  # what stands for "unrated"
    drop_invalid: bool | None = None  # None where every row must stay

    @classmethod
    def of(
        cls, time_format: Any, scale: Any = None, missing: Any = None, drop_invalid: Any = None
    ) -> "Options":
        require(
            time_format is None
            or (isinstance(time_format, str) and (time_format in UNITS or "%" in time_format)),
            f"{named('time_format')} takes {', '.join(UNITS)} or a pattern, not {time_format!r}.",
        )
        markers = [] if missing is None else missing if isinstance(missing, list | tuple) else [missing]
        require(
            all(isinstance(marker, str | int | float | np.number) for marker in markers),
            f"{named('missing')} takes the value or values that stand for no rating, not {missing!r}.",
        )
        return cls(
            time_format, None if scale is None else _scale(scale), tuple(map(str, markers)), drop_invalid
        )


def _scale(scale: Any) -> tuple[float, float]:
    problem = f"Give the lowest and the highest rating, as in {set_to('scale', [1, 5])}, not {scale!r}."
    try:
        low, high = map(float, scale)
    except (TypeError, ValueError) as error:
        raise UserError(problem) from error
    require(isfinite(low) and isfinite(high) and low < high and not isinstance(scale, str), problem)
    return low, high
