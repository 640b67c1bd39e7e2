"""Tucker factorization of the user x item x period tensor (Karatzoglou et al. 2010)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from recmodels.data.indexed import Scale, TrainingData
from recmodels.models.base import Chart, Model, Need, Stage, Table
from recmodels.models.periods import Periods, PeriodSettings
from recmodels.models.tucker.factors import Cells, TuckerFactors, slice_vectors
from recmodels.models.tucker.solver import AlternatingSolves
from recmodels.settings import setting


@dataclass(frozen=True, kw_only=True)
class TuckerSettings(PeriodSettings):
    rank: int = setting(10, "Factors per user.", at_least=1)
    item_rank: int | None = setting(None, "Factors per item; null takes rank.", at_least=1)
    period_rank: int = setting(4, "Factors per period. The first is constant, so 1 ignores time.", at_least=1)
    epochs: int = setting(25, "Rounds of alternating least squares.", at_least=1)
    penalty: float | None = setting(
        None, "One Frobenius penalty on all factors and the core; null learns them.", at_least=0.001
    )
    start: Literal["hosvd", "random"] = setting("hosvd", "Where the factors start.")


class Tucker(Model):
    """r_uit = b_u + b_i + sum_abc S_abc U_ua I_ib C_tc, by penalized least squares on the observed cells.

    The first column of each of U, I and C is 1, so the core also holds a level for each period and the drift
    of the biases. Without a time, or with a future one, t is the last period.
    """

    Settings = TuckerSettings
    settings: TuckerSettings
    formula = (
        "global_mean + users.bias + items.bias + the sum over the rows of core of "
        "value * users.f[a] * items.f[b] * periods.f[c]"
    )

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.periods = Periods()
        self.factors = TuckerFactors()

    @property
    def needs(self) -> set[Need]:
        return {"ratings", *self.settings.needs}

    @property
    def shards_users(self) -> bool:
        return True

    def stages(self, data: TrainingData) -> Iterator[Stage]:
        rows, settings = data.rows, self.settings
        assert rows.ratings is not None
        self.periods.cut(rows, settings)
        periods = self.periods.of(rows.times, len(rows))
        cells = Cells(rows.users, rows.items, periods, rows.ratings, (*data.shape, len(self.periods)))
        ranks = (settings.rank, settings.item_rank or settings.rank, settings.period_rank)
        stage = AlternatingSolves(self.factors, cells, ranks, settings.penalty, settings.start == "hosvd")
        stage.name, stage.epochs, stage.validates = "tucker", settings.epochs, True
        yield stage

    def score_pairs(self, users: Tensor, items: Tensor, times: Tensor | None = None) -> Tensor:
        return self.factors.at(users, items, self.periods.of(times, len(users)))

    def score_users(self, users: Tensor) -> Tensor:
        return self.factors.latest(users)

    def item_vectors(self) -> Tensor:
        return slice_vectors(self.factors.items, self.factors.slices().mT, self.factors.users, centre=True)

    def tables(self, scale: Scale) -> dict[str, Table]:
        tables = self.factors.tables(scale.std)
        return tables | {"periods": self.periods.table() | tables["periods"]}

    def charts(self) -> dict[str, Chart]:
        return {"period factors": Chart("lines", self.factors.periods.T, "period", "factor")}
