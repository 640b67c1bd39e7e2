"""EASE (Steck 2019): one ridge regression per item, on who picked the other items."""

from collections.abc import Iterator

import torch
from torch import Tensor

from recmodels.data.indexed import Scale, Sizes, TrainingData
from recmodels.models.base import Metrics, Model, Stage, Table, keyed
from recmodels.ops.memory import require_memory
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import SparseBuffer
from recmodels.ops.tiles import tiles
from recmodels.settings import Settings, setting


class EASESettings(Settings):
    penalty: float = setting(400.0, "L2 penalty on the weights.", gt=0)
    weights_per_item: int = setting(400, "How many of each item's strongest weights are kept.", ge=1)
    source_items: int = setting(
        8000, "Only this many of the most popular items predict others; memory is its square.", ge=1
    )


class EASE(Model):
    """s_ui = sum_{j picked by u} W_ji, where W minimizes |X - X W|^2 + penalty |W|^2 with a zero diagonal.

    With P = (X^T X + penalty I)^-1 over the source items, W_ji = -P_ji / P_ii. Any other item is
    predicted by plain ridge regression on the sources.
    """

    Settings = EASESettings
    learns_from = "clicks"
    formula = "sum of weights.weight over the rows whose from_item is in the user's history"

    def __init__(self, settings: EASESettings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        self.history = SparseBuffer(sizes.users, sizes.items)
        self.incoming = SparseBuffer(sizes.items, sizes.items, trainable=True)  # W transposed

    def stages(self, data: TrainingData) -> Iterator[Stage]:
        self.history.store(data.matrix().flags())
        yield _Inversion(self)

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        distinct, places = users.unique(return_inverse=True)
        scores = torch.empty(len(users), device=users.device)
        for tile in tiles(len(distinct), 12 * self.history.n_columns, users.device):
            inside = (places >= tile.start) & (places < tile.stop)
            scores[inside] = self.score_users(distinct[tile])[places[inside] - tile.start, items[inside]]
        return scores

    def score_users(self, users: Tensor) -> Tensor:
        return self.score_histories(self.history.matrix[users])

    def score_histories(self, histories: SparseRows) -> Tensor:
        return (self.incoming.matrix @ histories.flags().dense().T).T.contiguous()

    def item_affinities(self, item: int) -> Tensor:
        chosen = torch.zeros(self.sizes.items, 1, device=self.incoming.values.device)
        chosen[item] = 1
        return (self.incoming.matrix @ chosen)[:, 0]

    def tables(self, scale: Scale) -> dict[str, Table]:
        history, weights = self.history.matrix, self.incoming.matrix
        counts = torch.bincount(history.columns, minlength=history.n_columns)
        return keyed({"count": history.degrees()}, {"count": counts}) | {
            "history": {"user": history.entry_rows(), "item": history.columns},
            "weights": {"from_item": weights.columns, "item": weights.entry_rows(), "weight": weights.values},
        }


class _Inversion(Stage):
    def __init__(self, model: EASE) -> None:
        super().__init__("ease")
        self.model = model

    def step(self, epoch: int, batch: int) -> Metrics:
        settings, by_item = self.model.settings, self.model.history.matrix.transposed()
        n_items, n_users = by_item.shape
        sources = by_item.degrees().argsort(descending=True, stable=True)[: settings.source_items]
        require_memory(12 * len(sources) ** 2, by_item.device, "EASE", "Lower source_items.")
        by_source = by_item[sources]
        inverse = _inverse_gram(by_source, settings.penalty)
        user_sources = by_source.transposed()

        kept = min(settings.weights_per_item, n_items)
        targets, strongest = [], []
        for tile in tiles(len(sources), 16 * max(n_items, n_users), by_item.device):
            weights = -inverse[tile] / inverse.diagonal()
            weights.diagonal(tile.start).zero_()
            if len(sources) < n_items:
                to_all = (by_item @ (user_sources @ inverse[:, tile])).T.contiguous()
            else:
                to_all = torch.empty_like(weights)
            to_all[:, sources] = weights
            targets.append(to_all.abs().topk(kept, dim=1, sorted=False).indices)
            strongest.append(to_all.gather(1, targets[-1]))
        values = torch.cat(strongest).flatten()
        cells = torch.cat(targets).flatten(), sources.repeat_interleave(kept)
        self.model.incoming.store(SparseRows.from_pairs(*cells, values, (n_items, n_items)))
        return {"mean_weight": values.abs().mean()}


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
