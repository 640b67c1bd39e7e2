"""How the user asks for ratings and times to be read."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import inf
from numbers import Real
from typing import Any

from recmodels.data.ids import clean_id
from recmodels.data.indexed import Kinds
from recmodels.data.io.advice import named, set_to
from recmodels.data.io.times import UNITS
from recmodels.errors import require


@dataclass(frozen=True)
class Options:
    time_format: str | None = None
    scale: tuple[float, float] | None = None
    missing: tuple[str, ...] = ()  # what stands for "unrated"
    drop_invalid: bool | None = None  # None where every row must stay
    target: tuple[str, ...] = ()  # the kinds of event to predict; with none, all
    others: tuple[str, ...] = ()  # with no `target`, the kinds that a trained model does not predict

    @classmethod
    def of(
        cls,
        time_format: Any = None,
        scale: Any = None,
        missing: Any = None,
        drop_invalid: Any = None,
        target: Any = None,
    ) -> "Options":
        require(
            time_format in (None, *UNITS) or (isinstance(time_format, str) and "%" in time_format),
            f"{named('time_format')} takes {', '.join(UNITS)} or a pattern, not {time_format!r}.",
        )
        markers = [] if missing is None else missing if isinstance(missing, list | tuple) else [missing]
        require(
            all(isinstance(marker, str | Real) for marker in markers),
            f"{named('missing')} takes the value or values that stand for no rating, not {missing!r}.",
        )
        ends = list(scale) if isinstance(scale, Iterable) else []
        is_pair = len(ends) == 2 and all(isinstance(end, Real) for end in ends)
        require(
            scale is None or (is_pair and -inf < ends[0] < ends[1] < inf),
            f"Give the lowest and the highest rating, as in {set_to('scale', [1, 5])}, not {scale!r}.",
        )
        scale = (float(ends[0]), float(ends[1])) if ends else None
        if isinstance(target, Kinds):  # those of the model that the table is brought to
            names = target.targets if target.is_declared else ()
            return cls(time_format, scale, tuple(map(str, markers)), drop_invalid, names, target.others)
        kinds = [] if target is None else list(target) if isinstance(target, list | tuple) else [target]
        require(
            all(isinstance(kind, str | Real) for kind in kinds),
            f"Name the kinds of event to predict, as in {set_to('target', ['buy'])}, not {target!r}.",
        )
        names = tuple(dict.fromkeys(clean_id(kind).casefold() for kind in kinds))
        return cls(time_format, scale, tuple(map(str, markers)), drop_invalid, names)
