"""EASE (Steck 2019): one ridge regression per item, on who picked the other items."""

from collections.abc import Iterator
from typing import Self

import torch
from torch import Tensor

from recmodels.data.indexed import Scale, Sizes, TrainingData
from recmodels.models.base import Metrics, Model, Stage, Table, keyed, picked_from_rows
from recmodels.models.change import Change, grown
from recmodels.models.confidence import strengths
from recmodels.ops.least_squares import conjugate_gradients
from recmodels.ops.memory import require_memory
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import SparseBuffer
from recmodels.ops.tiles import tiles
from recmodels.settings import Settings, setting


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
    learns_from, takes_updates = "clicks", True
    formula = (
        "sum of history.strength * weights.weight over the rows whose from_item is in the user's history"
    )

    def __init__(self, settings: EASESettings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        self.history = SparseBuffer(sizes.users, sizes.items)
        self.incoming = SparseBuffer(sizes.items, sizes.items, trainable=True)  # W transposed

    def stages(self, data: TrainingData) -> Iterator[Stage]:
        self.history.store(data.counts())
        yield _Inversion(self)

    def updated(self, change: Change) -> Self:
        """The weights stay. A new item is predicted by the others, and predicts none until retraining."""
        model, counts, touched = (
            grown(self, change.sizes),
            change.histories.matrix,
            change.rows.items.unique(),
        )
        model.history.store(counts)
        if len(arrivals := touched[change.item_counts[touched] == 0]):
            old, by_user = model.incoming.matrix, self.picks(counts)
            by_item, known = by_user.transposed(), by_user.where(change.item_counts[by_user.columns] > 0)
            cells = [(old.entry_rows(), old.columns, old.values)]
            for tile in tiles(len(arrivals), 32 * max(by_user.shape), old.device):
                weights = ridge_weights(known, by_item[arrivals[tile]].dense().T, self.settings.penalty).T
                sources = weights.abs().topk(min(self.settings.weights_per_item, old.n_rows), dim=1).indices
                cells.append(
                    (
                        arrivals[tile].repeat_interleave(sources.shape[1]),
                        sources.flatten(),
                        weights.gather(1, sources).flatten(),
                    )
                )
            targets, sources, values = map(torch.cat, zip(*cells, strict=True))
            model.incoming.store(SparseRows.from_pairs(targets, sources, values, old.shape))
        return model

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        return picked_from_rows(self, users, items)

    def score_users(self, users: Tensor) -> Tensor:
        return self.score_histories(self.history.matrix[users])

    def score_histories(self, histories: SparseRows) -> Tensor:
        return (self.incoming.matrix @ self.picks(histories).dense().T).T.contiguous()

    def picks(self, counts: SparseRows) -> SparseRows:
        return strengths(counts) if self.settings.counts else counts.flags()

    def item_affinities(self, item: int) -> Tensor:
        chosen = torch.zeros(self.sizes.items, 1, device=self.incoming.values.device)
        chosen[item] = 1
        return (self.incoming.matrix @ chosen)[:, 0]

    def tables(self, scale: Scale) -> dict[str, Table]:
        history, weights = self.picks(self.history.matrix), self.incoming.matrix
        counts = torch.bincount(history.columns, minlength=history.n_columns)
        return keyed({"count": history.degrees()}, {"count": counts}) | {
            "history": {"user": history.entry_rows(), "item": history.columns, "strength": history.values},
            "weights": {"from_item": weights.columns, "item": weights.entry_rows(), "weight": weights.values},
        }


class _Inversion(Stage):
    def __init__(self, model: EASE) -> None:
        super().__init__("ease", validates=True)
        self.model = model

    def step(self, epoch: int, batch: int) -> Metrics:
        model, settings = self.model, self.model.settings
        by_item = model.picks(model.history.matrix).transposed()
        sources, targets, weights = ease_weights(
            by_item, settings.penalty, settings.source_items, settings.weights_per_item
        )
        cells = targets.flatten(), sources.repeat_interleave(targets.shape[1])
        model.incoming.store(SparseRows.from_pairs(*cells, weights.flatten(), model.incoming.matrix.shape))
        return {"mean_weight": weights.abs().mean()}


def ease_weights(
    by_item: SparseRows, penalty: float, n_sources: int, kept: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The sources of an items x users matrix, and the targets and values of their strongest weights."""
    n_items, n_users = by_item.shape
    sources = by_item.degrees().argsort(descending=True, stable=True)[:n_sources]
    require_memory(12 * len(sources) ** 2, by_item.device, "EASE", "Use fewer source items.")
    by_source = by_item[sources]
    inverse = _inverse_gram(by_source, penalty)
    user_sources = by_source.transposed()

    targets, strongest = [], []
    for tile in tiles(len(sources), 16 * max(n_items, n_users), by_item.device):
        weights = -inverse[tile] / inverse.diagonal()
        weights.diagonal(tile.start).zero_()
        if len(sources) < n_items:
            to_all = (by_item @ (user_sources @ inverse[:, tile])).T.contiguous()
        else:
            to_all = torch.empty_like(weights)
        to_all[:, sources] = weights
        targets.append(to_all.abs().topk(min(kept, n_items), dim=1, sorted=False).indices)
        strongest.append(to_all.gather(1, targets[-1]))
    return sources, torch.cat(targets), torch.cat(strongest)


def ridge_weights(rows: SparseRows, targets: Tensor, penalty: float) -> Tensor:
    """(X^T X + penalty I)^-1 X^T targets."""
    columns = rows.transposed()
    rhs = (columns @ targets).T
    return conjugate_gradients(
        lambda w: (columns @ (rows @ w.T)).T + penalty * w, rhs, torch.zeros_like(rhs), 12
    ).T


def _inverse_gram(rows: SparseRows, penalty: float) -> Tensor:
    """(R R^T + penalty I)^-1, inverting on whichever side of R is shorter."""
    if rows.n_columns < rows.n_rows:  # Woodbury's identity
        inverse = rows @ (rows @ _inverse_gram(rows.transposed(), penalty)).T
        inverse.diagonal().sub_(1)
        return inverse.div_(-penalty)
    gram = rows.values.new_empty(rows.n_rows, rows.n_rows)
    for tile in tiles(rows.n_rows, 16 * rows.n_columns, rows.device):
        gram[:, tile] = rows @ rows[tile].dense().T
    gram.diagonal().add_(penalty)
    return torch.cholesky_inverse(torch.linalg.cholesky(gram))
