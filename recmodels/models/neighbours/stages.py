"""The training stages that project the rating matrix to a low rank, and that search for neighbours.

A stage is one phase of a model's training. Each call of its `step` returns the metrics to log.
"""

from collections.abc import Callable

from torch import Tensor, nn

from recmodels.models.base import Metrics, Stage
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import buffer, zeros
from recmodels.ops.subspace import Sweep, principal_axes


class LowRankRows(nn.Module):
    """Approximates an (n_rows, n_columns) matrix as `points @ basis.T`.

    The columns of the basis are orthonormal, and the principal direction comes first.
    """

    def __init__(self, n_rows: int, n_columns: int, rank: int) -> None:
        super().__init__()
        rank = min(rank, n_rows, n_columns)
        self.points = zeros(n_rows, rank)
        self.basis = zeros(n_columns, rank)


class Projection(Stage):
    """Fits `subspace` to a matrix X by subspace iteration, with one pass over its rows in each epoch.

    `sweep` maps a basis V to X V and X^T X V. `guess` is the first V, (n_columns, at least the rank), and
    columns beyond the rank make the iteration converge faster.
    """

    def __init__(self, name: str, epochs: int, subspace: LowRankRows, sweep: Sweep, guess: Tensor) -> None:
        super().__init__(name, epochs)
        self.subspace = subspace
        self.sweep = sweep
        self.guess = buffer(guess)

    def step(self, epoch: int, batch: int) -> Metrics:
        rank = self.subspace.basis.shape[1]
        points, basis, self.guess = principal_axes(self.sweep, self.guess, rank)
        self.subspace.points.copy_(points)
        self.subspace.basis.copy_(basis)
        return {"captured": points.square().sum(1).mean()}  # the mean squared norm of a projected row


class NeighbourSearch(Stage):
    """Calls `search` once, which stores the neighbour lists in the model and returns them."""

    def __init__(self, name: str, search: Callable[[], SparseRows]) -> None:
        super().__init__(name)
        self.search = search

    def step(self, epoch: int, batch: int) -> Metrics:
        lists = self.search()
        return {
            "found": lists.n_entries / lists.n_rows,  # the mean number of neighbours in a list
            "similarity": lists.values.sum() / max(1, lists.n_entries),
        }
