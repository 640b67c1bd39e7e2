"""EASE (Steck 2019), which predicts each item's interactions by a ridge regression on the other items'.

A weight leads from a source item in a user's history to a target item that is scored. To bound memory, only
the most popular items are sources in a full solve, and only the strongest weights are kept. The work is
done in tiles, which are blocks of items that fit a memory budget.
"""

from collections.abc import Iterator
from typing import Self

import torch
from torch import Tensor

from recmodels.data.histories import Histories, HistoryBuffer
from recmodels.data.indexed import Scale, Sizes, TrainingData
from recmodels.models.base import Metrics, Model, Stage, Table, pair_scores_from_rows, user_and_item_tables
from recmodels.models.change import Change, grown
from recmodels.models.confidence import strengths
from recmodels.ops.cooperation import map_across_processes
from recmodels.ops.least_squares import conjugate_gradients
from recmodels.ops.memory import require_memory
from recmodels.ops.sparse import SparseRows
from recmodels.ops.sparse_products import dense_product, gram
from recmodels.ops.state import SparseBuffer
from recmodels.ops.tiles import tiles
from recmodels.ops.top_k import largest
from recmodels.settings import Settings, setting

_CONJUGATE_GRADIENT_STEPS = 10  # This was chosen empirically. More steps make updates more exact, and slower.
# These are allowances for memory, in float32 matrices that are held at once.
_BYTES_PER_GRAM_CELL = 12  # This allows three for the Gram matrix and its inversion.
_BYTES_PER_WEIGHT = 16  # This allows four for a tile of sources in `ease_weights`.
_BYTES_PER_SOLVER_CELL = 32  # This allows eight for a tile of targets in `ease_columns`.


class EASESettings(Settings):
    penalty: float = setting(400.0, "L2 penalty on the weights.", gt=0, search=(5.0, 5000.0))
    weights_per_item: int = setting(
        400, "How many of each item's strongest weights are kept.", ge=1, search=[100, 400, 1000]
    )
    source_items: int = setting(
        8000, "Only this many of the most popular items predict others; memory is its square.", ge=1
    )
    counts: bool = setting(
        True, "Whether counts, ratings and repeated clicks weight the interactions.", search=[True, False]
    )


class EASE(Model):
    """Scores by s_ui = sum_j x_uj W_ji, where W minimizes |X - X W|^2 + penalty |W|^2 with a zero diagonal.

    x_ui is 0 if u has no interaction with i. Otherwise it is 1 or, with `counts`, log2(1 + n_ui / g_u), where
    n_ui is the pair's count and g_u is the geometric mean of the user's counts.

    Among the source items, the solution is W_ji = -P_ji / P_ii, where P = (X^T X + penalty I)^-1. Any other
    item is predicted by a plain ridge regression on the sources.

    Attributes:
        history: (n_users, n_items), the counts.
        weights: (n_items, n_items), the sparse matrix W.
    """

    Settings = EASESettings
    learns_from = "clicks"  # That is, from implicit feedback.
    # This gives a score from the exported `tables`.
    formula = (
        "sum of history.strength * weights.weight over the rows whose from_item is in the user's history"
    )

    def __init__(self, settings: EASESettings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        self.history = HistoryBuffer(sizes.users, sizes.items)
        self.weights = SparseBuffer(sizes.items, sizes.items, trainable=True)

    def stages(self, data: TrainingData) -> Iterator[Stage]:
        self.history.keep(Histories.of_clicks(data))
        yield _ClosedFormSolve(self)

    def updated(self, change: Change) -> Self:
        """Return a copy that has learned new interactions. `change.histories` has both the old and the new.

        It solves again for the items whose number of interactions has grown enough, or for all items if that
        is quicker.
        """
        model = grown(self, change.sizes)  # This makes room for new users and items.
        model.history.keep(change.histories)
        items = change.grown_items()  # Each has just reached the next of a geometric series of counts.
        n_sources = min(self.settings.source_items, change.sizes.items)
        if full_solve_is_quicker(items, n_sources):
            model.solve()
        elif len(items):
            model._solve_columns(items)
        return model

    def solve(self) -> None:
        """Compute all the weights from the history."""
        settings = self.settings
        by_item = self.interactions(self.history.matrix).transposed()
        sources, targets, weights = ease_weights(
            by_item, settings.penalty, settings.source_items, settings.weights_per_item
        )
        rows = sources.repeat_interleave(targets.shape[1])
        shape = self.weights.matrix.shape
        self.weights.store(SparseRows.from_pairs(rows, targets.flatten(), weights.flatten(), shape))

    def _solve_columns(self, items: Tensor) -> None:
        """Replace the weights into `items`. Any item may be a source, and each target keeps its strongest."""
        old = self.weights.matrix
        unchanged = old.where(~torch.isin(old.columns, items))
        entries = [(unchanged.entry_rows(), unchanged.columns, unchanged.values)]
        by_user = self.interactions(self.history.matrix)
        is_source = torch.ones(old.n_rows, dtype=torch.bool, device=old.device)
        count = min(self.settings.weights_per_item, old.n_rows)
        for targets, weights in ease_columns(by_user, is_source, items, self.settings.penalty):
            sources = weights.abs().topk(count, dim=0).indices
            entries.append((sources.flatten(), targets.repeat(count), weights.gather(0, sources).flatten()))
        sources, targets, values = map(torch.cat, zip(*entries, strict=True))
        self.weights.store(SparseRows.from_pairs(sources, targets, values, old.shape))

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        return pair_scores_from_rows(self, users, items)

    def score_users(self, users: Tensor) -> Tensor:
        return self.score_histories(self.history.matrix[users])

    def score_histories(self, histories: SparseRows) -> Tensor:
        return dense_product(self.interactions(histories), self.weights.matrix)

    def interactions(self, counts: SparseRows) -> SparseRows:
        """Convert (n, n_items) counts to rows of X, which are log-scaled `strengths` or binary."""
        return strengths(counts) if self.settings.counts else counts.binarized()

    def item_rows(self) -> list[Tensor | SparseRows]:
        """Return the (n_items, n_users) matrix X^T, whose rows are compared to find similar items."""
        return [self.interactions(self.history.matrix).transposed()]

    def tables(self, scale: Scale) -> dict[str, Table]:
        """Return the tables to export. They hold no ratings, so they do not need the rating `scale`."""
        history = self.interactions(self.history.matrix)
        weights = self.weights.matrix
        item_counts = torch.bincount(history.columns, minlength=history.n_columns)
        return user_and_item_tables({"count": history.degrees()}, {"count": item_counts}) | {
            "history": {"user": history.entry_rows(), "item": history.columns, "strength": history.values},
            "weights": {"from_item": weights.entry_rows(), "item": weights.columns, "weight": weights.values},
        }


class _ClosedFormSolve(Stage):
    def __init__(self, model: EASE) -> None:
        super().__init__("ease", validates=True)
        self.model = model

    def step(self, epoch: int, batch: int) -> Metrics:
        self.model.solve()
        return {"mean_weight": self.model.weights.values.abs().mean()}


def ease_weights(
    by_item: SparseRows, penalty: float, n_sources: int, kept: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Solve EASE in closed form, and keep the strongest weights of each source.

    Args:
        by_item: (n_items, n_users), the matrix X^T.
        penalty: The L2 penalty.
        n_sources: How many of the most popular items are sources, at most.
        kept: How many weights each source keeps, at most.

    Returns:
        The (n_sources,) source items, their (n_sources, kept) target items, and the weights in that shape.
    """
    n_items, n_users = by_item.shape
    device = by_item.device
    by_popularity = by_item.degrees().argsort(descending=True, stable=True)
    sources = by_popularity[:n_sources]
    others = by_popularity[n_sources:]
    require_memory(_BYTES_PER_GRAM_CELL * len(sources) ** 2, device, "EASE", "Use fewer source items.")
    by_source = by_item[sources]
    by_other = by_item[others]
    inverse = _inverse_gram(by_source, penalty)
    sources_by_user = by_source.transposed()

    def strongest(tile: slice) -> tuple[Tensor, Tensor]:
        """Return the targets and the weights of a tile of the sources."""
        weights = -inverse[tile] / inverse.diagonal()
        weights.diagonal(tile.start).zero_()
        if len(others):  # The ridge regression of the other items on the sources is P X_sources^T X_others.
            weights = torch.cat(
                [weights, by_other.mixed_precision_product(sources_by_user @ inverse[:, tile]).T], dim=1
            )
        ranks = largest(weights.abs(), kept, in_order=False)[1]  # The columns are in order of popularity.
        return by_popularity[ranks], weights.gather(1, ranks)

    # A source takes rows of n_items weights and, in the ridge regression, a column of n_users values.
    # The column has fewer temporary copies than the rows, so it counts half.
    bytes_per_source = _BYTES_PER_WEIGHT * max(n_items, n_users // 2)
    source_tiles = tiles(len(sources), bytes_per_source, device, multiple=16)  # Such sizes vectorize well.
    targets, weights = zip(*map_across_processes(strongest, source_tiles, device), strict=True)
    return sources, torch.cat(targets), torch.cat(weights)


def ease_columns(
    by_user: SparseRows, is_source: Tensor, items: Tensor, penalty: float
) -> Iterator[tuple[Tensor, Tensor]]:
    """Solve for some columns of W by conjugate gradients, without forming the Gram matrix.

    Args:
        by_user: (n_users, n_items), the matrix X.
        is_source: (n_items,), a mask of the items that may predict others.
        items: The target items. Each is regressed on all sources but itself.
        penalty: The L2 penalty.

    Yields:
        An (n,) tile of the `items`, and their dense (n_items, n) columns of W.
    """
    by_item = by_user.transposed()

    def solve(targets: Tensor) -> Tensor:
        is_used = is_source.float().repeat(len(targets), 1)  # (n, n_items)
        is_used.scatter_(1, targets[:, None], 0)

        def times_gram(weights: Tensor) -> Tensor:
            return (by_item @ (by_user @ weights.T)).T * is_used + penalty * weights

        rhs = (by_item @ by_item[targets].dense().T).T * is_used
        return conjugate_gradients(times_gram, rhs, None, _CONJUGATE_GRADIENT_STEPS).T

    for tile in tiles(len(items), _BYTES_PER_SOLVER_CELL * max(by_user.shape), by_user.device):
        yield items[tile], solve(items[tile])


def full_solve_is_quicker(items: Tensor, n_sources: int) -> bool:
    """Estimate whether `ease_weights` would take less time than `ease_columns` for these `items`.

    The latter passes over the interactions twice in each step, so its time grows with items times steps.
    As a rule of thumb, the former costs as much for each source as two such steps.
    """
    return len(items) * _CONJUGATE_GRADIENT_STEPS > 2 * n_sources


def _inverse_gram(rows: SparseRows, penalty: float) -> Tensor:
    """Return (R R^T + penalty I)^-1 for the `rows` R. The inversion is done on R's shorter side."""
    if rows.n_columns < rows.n_rows:
        # By Woodbury's identity, it is (I - R (R^T R + penalty I)^-1 R^T) / penalty.
        inverse = rows @ (rows @ _inverse_gram(rows.transposed(), penalty)).T
        inverse.diagonal().sub_(1)
        return inverse.div_(-penalty)
    products = gram(rows)
    products.diagonal().add_(penalty)
    lower = torch.linalg.cholesky(products)
    del products  # These matrices set a fit's peak memory, so this one goes before the inverse is made.
    return torch.cholesky_inverse(lower)
