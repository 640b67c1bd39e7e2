"""Tucker factorization of the user x item x period tensor (Karatzoglou et al. 2010)."""

import math
from collections.abc import Iterator
from typing import Literal

from torch import Tensor

from recmodels.data.indexed import Scale, Sizes, TrainingData
from recmodels.models.base import Chart, Model, Stage, Table
from recmodels.models.earlier import Earlier
from recmodels.models.periods import Periods, PeriodSettings
from recmodels.models.tucker.descent import DECAY, LEARNING_RATE, GradientDescent
from recmodels.models.tucker.factors import Cells, TuckerFactors, slice_vectors
from recmodels.models.tucker.solver import AlternatingSolves
from recmodels.models.tucker.start import Start
from recmodels.ops.sparse import SparseRows
from recmodels.settings import setting

_ALS, _SGD = {"solver": "als"}, {"solver": "sgd"}


class TuckerSettings(PeriodSettings):
    rank: int = setting(10, "Factors per user.", ge=1, search=(3, 24))
    item_rank: int | None = setting(None, "Factors per item; null takes rank.", ge=1)
    period_rank: int = setting(
        4, "Factors per period. The first is constant, so 1 ignores time.", ge=1, search=(1, 6)
    )
    solver: Literal["als", "sgd"] = setting(
        "als", "Alternating least squares, or the paper's gradient descent."
    )
    epochs: int = setting(25, "Passes over the ratings.", ge=1)
    penalty: float | None = setting(
        None, "One Frobenius penalty on all factors and the core; null learns them.", ge=0.001, when=_ALS
    )
    learning_rate: float = setting(
        LEARNING_RATE, "The first step size; it falls to 0.", gt=0, when=_SGD, search=(0.002, 0.1)
    )
    decay: float = setting(
        DECAY,
        "Frobenius penalty on all factors and the core, per rating.",
        gt=0,
        when=_SGD,
        search=(0.005, 0.3),
    )
    start: Literal["hosvd", "random"] = setting("hosvd", "Where the factors start.")


class Tucker(Model):
    """r_uit = b_u + b_i + sum_abc S_abc U_ua I_ib C_tc, by penalized least squares on the observed cells.

    The first column of each of U, I and C is 1, so the core also holds a level for each period and the drift
    of the biases. Without a time, or with a future one, t is the last period.
    """

    Settings = TuckerSettings
    shards_users = True
    is_traceable = True
    architecture_settings = ("rank", "item_rank", "period_rank")
    formula = (
        "global_mean + users.bias + items.bias + the sum over the rows of core of "
        "value * users.f[a] * items.f[b] * periods.f[c]"
    )

    def __init__(self, settings: TuckerSettings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        self.periods = Periods()
        self.factors = TuckerFactors(
            sizes, (settings.rank, settings.item_rank or settings.rank, settings.period_rank)
        )

    def forward(self, users: Tensor, items: Tensor, times: Tensor | None = None) -> Tensor:
        return self.factors(users, items, None if times is None else self.periods.of(times, len(users)))

    def stages(self, data: TrainingData) -> Iterator[Stage]:
        self.periods.cut(data.rows, self.settings)
        yield self._solver(data, self.settings.epochs, self.settings.start)

    def warm_stages(self, data: TrainingData, earlier: Earlier) -> Iterator[Stage]:
        if earlier.is_outdated:
            yield from self.stages(data)
            self.factors.align(earlier.model.factors, earlier)
            return
        epochs = self.settings.epochs
        old_periods = self.periods.follow(earlier.model.periods, data.rows, self.settings)
        self.factors.carry(earlier.model.factors, earlier, old_periods)
        yield self._solver(data, max(math.ceil(epochs / 4), earlier.shortened(epochs)), "warm")

    def _solver(self, data: TrainingData, epochs: int, begin: Start) -> Stage:
        rows, settings = data.rows, self.settings
        assert rows.ratings is not None
        periods = self.periods.of(rows.times, len(rows))
        cells = Cells(rows.users, rows.items, periods, rows.ratings, (*data.shape, len(self.periods)))
        task, caution = ("tucker", epochs, True, self.factors, cells, begin), data.regularization_multiplier()
        if settings.solver == "sgd":
            return GradientDescent(*task, settings.learning_rate, caution * settings.decay)
        return AlternatingSolves(*task, settings.penalty, caution)

    def score_users(self, users: Tensor) -> Tensor:
        return self.factors.latest(users)

    def factored(self, users: Tensor) -> tuple[Tensor, Tensor]:
        return self.factors.latest_vectors(users), self.factors.items.weight

    def score_histories(self, histories: SparseRows) -> Tensor:
        return self.factors.latest_for(histories)

    def item_vectors(self) -> Tensor:
        factors = self.factors
        return slice_vectors(factors.items.weight, factors.slices().mT, factors.users.weight, centre=True)

    def tables(self, scale: Scale) -> dict[str, Table]:
        tables = self.factors.tables(scale.std)
        return tables | {"periods": self.periods.table() | tables["periods"]}

    def charts(self) -> dict[str, Chart]:
        return {"period factors": Chart("lines", self.factors.periods.T, "period", "factor")}
