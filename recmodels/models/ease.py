"""EASE (Steck 2019): one ridge regression per item, on who picked the other items."""

from collections.abc import Iterator
from typing import Self

import torch
from torch import Tensor

from recmodels.data.histories import Histories, HistoryBuffer
from recmodels.data.indexed import Scale, Sizes, TrainingData
from recmodels.models.base import Metrics, Model, Stage, Table, keyed, pair_scores_from_rows
from recmodels.models.change import Change, grown
from recmodels.models.confidence import strengths
from recmodels.ops.cooperation import map_across_processes
from recmodels.ops.least_squares import conjugate_gradients
from recmodels.ops.memory import require_memory
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import SparseBuffer
from recmodels.ops.terms import dense_product, gram
from recmodels.ops.tiles import tiles
from recmodels.ops.top_k import largest
from recmodels.settings import Settings, setting

_CONJUGATE_STEPS = 10


class EASESettings(Settings):
    penalty: float = setting(400.0, "L2 penalty on the weights.", gt=0, search=(5.0, 5000.0))
    weights_per_item: int = setting(
        400, "How many of each item's strongest weights are kept.", ge=1, search=[100, 400, 1000]
    )
    source_items: int = setting(
        8000, "Only this many of the most popular items predict others; memory is its square.", ge=1
    )
    counts: bool = setting(
        True, "Whether counts, ratings and repeated clicks weight a user's picks.", search=[True, False]
    )


class EASE(Model):
    """s_ui = sum_j x_uj W_ji, where W minimizes |X - X W|^2 + penalty |W|^2 with a zero diagonal.

    x_ui is 0 unless u picked i, and then 1 or, with `counts`, the pick's strength (see `strengths`).
    With P = (X^T X + penalty I)^-1 over the source items, W_ji = -P_ji / P_ii. Any other item is
    predicted by plain ridge regression on the sources.
    """

    Settings = EASESettings
    learns_from = "clicks"
    formula = (
        "sum of history.strength * weights.weight over the rows whose from_item is in the user's history"
    )

    def __init__(self, settings: EASESettings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        self.history = HistoryBuffer(sizes.users, sizes.items)
        self.weights = SparseBuffer(sizes.items, sizes.items, trainable=True)  # W

    def stages(self, data: TrainingData) -> Iterator[Stage]:
        self.history.keep(Histories.of_clicks(data))
        yield _Inversion(self)

    def updated(self, change: Change) -> Self:
        """The weights that predict each grown item are solved again; or all, where that is quicker."""
        model = grown(self, change.sizes)
        model.history.keep(change.histories)
        items = change.grown_items()
        if full_solve_is_quicker(items, min(self.settings.source_items, change.sizes.items)):
            model.solve()
        elif len(items):
            model._solve_columns(items)
        return model

    def solve(self) -> None:
        settings = self.settings
        by_item = self.picks(self.history.matrix).transposed()
        sources, targets, weights = ease_weights(
            by_item, settings.penalty, settings.source_items, settings.weights_per_item
        )
        cells = sources.repeat_interleave(targets.shape[1]), targets.flatten()
        self.weights.store(SparseRows.from_pairs(*cells, weights.flatten(), self.weights.matrix.shape))

    def _solve_columns(self, items: Tensor) -> None:
        old = self.weights.matrix
        old = old.where(~torch.isin(old.columns, items))
        cells = [(old.entry_rows(), old.columns, old.values)]
        by_user = self.picks(self.history.matrix)
        is_source = torch.ones(old.n_rows, dtype=torch.bool, device=old.device)
        for targets, weights in ease_columns(by_user, is_source, items, self.settings.penalty):
            count = min(self.settings.weights_per_item, old.n_rows)
            sources = weights.abs().topk(count, dim=0).indices
            cells.append((sources.flatten(), targets.repeat(count), weights.gather(0, sources).flatten()))
        sources, targets, values = map(torch.cat, zip(*cells, strict=True))
        self.weights.store(SparseRows.from_pairs(sources, targets, values, old.shape))

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        return pair_scores_from_rows(self, users, items)

    def score_users(self, users: Tensor) -> Tensor:
        return self.score_histories(self.history.matrix[users])

    def score_histories(self, histories: SparseRows) -> Tensor:
        return dense_product(self.picks(histories), self.weights.matrix)

    def picks(self, counts: SparseRows) -> SparseRows:
        return strengths(counts) if self.settings.counts else counts.flags()

    def item_rows(self) -> list[Tensor | SparseRows]:
        """Their products are the Gram matrix that the weights come from."""
        return [self.picks(self.history.matrix).transposed()]

    def tables(self, scale: Scale) -> dict[str, Table]:
        history, weights = self.picks(self.history.matrix), self.weights.matrix
        counts = torch.bincount(history.columns, minlength=history.n_columns)
        return keyed({"count": history.degrees()}, {"count": counts}) | {
            "history": {"user": history.entry_rows(), "item": history.columns, "strength": history.values},
            "weights": {"from_item": weights.entry_rows(), "item": weights.columns, "weight": weights.values},
        }


class _Inversion(Stage):
    def __init__(self, model: EASE) -> None:
        super().__init__("ease", validates=True)
        self.model = model

    def step(self, epoch: int, batch: int) -> Metrics:
        self.model.solve()
        return {"mean_weight": self.model.weights.values.abs().mean()}


def ease_weights(
    by_item: SparseRows, penalty: float, n_sources: int, kept: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The sources of an items x users matrix, and the targets and values of their strongest weights."""
    n_items, n_users = by_item.shape
    by_popularity = by_item.degrees().argsort(descending=True, stable=True)
    sources, others = by_popularity[:n_sources], by_popularity[n_sources:]
    require_memory(12 * len(sources) ** 2, by_item.device, "EASE", "Use fewer source items.")
    by_source, by_other = by_item[sources], by_item[others]
    inverse = _inverse_gram(by_source, penalty)
    user_sources = by_source.transposed()

    def strongest(tile: slice) -> tuple[Tensor, Tensor]:
        weights = -inverse[tile] / inverse.diagonal()
        weights.diagonal(tile.start).zero_()
        if len(others):
            weights = torch.cat(
                [weights, by_other.mixed_precision_product(user_sources @ inverse[:, tile]).T], dim=1
            )
        places = largest(weights.abs(), kept, in_order=False)[1]
        return by_popularity[places], weights.gather(1, places)

    parts = tiles(len(sources), 16 * max(n_items, n_users // 2), by_item.device, multiple=16)
    targets, weights = map(
        torch.cat, zip(*map_across_processes(strongest, parts, by_item.device), strict=True)
    )
    return sources, targets, weights


def ease_columns(
    by_user: SparseRows, is_source: Tensor, items: Tensor, penalty: float
) -> Iterator[tuple[Tensor, Tensor]]:
    """A tile of `items` at a time, and their columns of W: each one's regression on the other sources."""
    by_item = by_user.transposed()

    def columns(targets: Tensor) -> Tensor:
        is_used = is_source.float().repeat(len(targets), 1).scatter_(1, targets[:, None], 0)

        def times_gram(weights: Tensor) -> Tensor:
            return (by_item @ (by_user @ weights.T)).T * is_used + penalty * weights

        rhs = (by_item @ by_item[targets].dense().T).T * is_used
        return conjugate_gradients(times_gram, rhs, None, _CONJUGATE_STEPS).T

    for tile in tiles(len(items), 32 * max(by_user.shape), by_user.device):
        yield items[tile], columns(items[tile])


def full_solve_is_quicker(items: Tensor, n_sources: int) -> bool:
    """Whether `ease_weights` beats `ease_columns`, which passes over the rows twice for each of its steps."""
    return len(items) * _CONJUGATE_STEPS > 2 * n_sources


def _inverse_gram(rows: SparseRows, penalty: float) -> Tensor:
    """(R R^T + penalty I)^-1, inverting on whichever side of R is shorter."""
    if rows.n_columns < rows.n_rows:  # Woodbury's identity
        inverse = rows @ (rows @ _inverse_gram(rows.transposed(), penalty)).T
        inverse.diagonal().sub_(1)
        return inverse.div_(-penalty)
    products = gram(rows)
    products.diagonal().add_(penalty)
    return torch.cholesky_inverse(torch.linalg.cholesky(products))
