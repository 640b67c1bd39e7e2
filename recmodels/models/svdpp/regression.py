"""The prior of one side's vectors: a regression on a sparse matrix, drawn by conjugate gradients."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from recmodels.ops import random
from recmodels.ops.least_squares import ConjugateSearch
from recmodels.ops.shards import join_shards, shard_by_entries, shard_rows, sum_over_processes
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import HoldsData, buffer

CONJUGATE_GRADIENT_STEPS = 3  # warm-started, so more do no better


def draw_precision(count: Tensor | float, squares: Tensor) -> Tensor:
    """The precision of `count` zero-mean values whose squares sum to `squares`. Priors add to both."""
    return 2 * random.gamma((torch.zeros_like(squares) + count) / 2) / squares


class Regression(HoldsData):
    """The term A Y, where Y ~ Normal(0, 1 / precision), with a precision for each block and coordinate.

    So a block of A's columns that explains nothing shrinks away.
    """

    def __init__(
        self, design: SparseRows, blocks: Tensor, width: int, first_precision: float, prior_squares: float
    ) -> None:
        super().__init__()
        self.n_rows, self.shard, self.prior_squares = (
            design.n_rows,
            shard_by_entries(design.offsets),
            prior_squares,
        )
        self.design = shard_rows(design, self.shard)
        self.transposed = self.design.transposed()
        whole = self.transposed if self.design is design else design.transposed()
        self.diagonal = whole.row_sums(whole.values.square())[:, None]
        self.blocks, self.members = blocks, one_hot(blocks).T.float()
        self.coefficients = buffer(design.values.new_zeros(design.n_columns, width))  # Y
        self.precision = buffer(design.values.new_full((len(self.members), width), first_precision))

    def term(self) -> Tensor:
        return join_shards(self.design @ self.coefficients, self.shard, self.n_rows)

    def draw(self, unexplained: Tensor, row_precision: Tensor, relaxation: float = 0.0) -> Tensor:
        """Y is a ridge regression; solved with noisy targets, it is a draw. Returns the change in A Y.

        `unexplained` is the vectors less their whole prior mean, this term included. It is overwritten. A
        `relaxation` below 0 makes the draw land on the far side of the mean, as in `draw_regressions`.
        """
        precision = self.precision if len(self.precision) == 1 else self.precision[self.blocks]
        ratio = precision / row_precision
        # With a = relaxation, the step is (1 - a) times the way to the mean, plus (1 - a^2)^1/2 deviations.
        pull = 1 - relaxation
        noise = ((1 + relaxation) / pull) ** 0.5
        unexplained.addcmul_(random.normal_like(unexplained), row_precision.rsqrt(), value=noise)
        prior_draw = random.normal_like(self.coefficients).mul_(noise * precision.rsqrt())
        residual = (
            self._back(unexplained[self.shard]).addcmul_(ratio, prior_draw.sub_(self.coefficients)).mul_(pull)
        )

        # The matrix is A^T A + ratio. Taken in halves, it gives the change in A Y too, and saves a product.
        search = ConjugateSearch(residual, dim=0, preconditioner=(self.diagonal + ratio).reciprocal_())
        change = unexplained[self.shard].zero_()
        for remaining in reversed(range(CONJUGATE_GRADIENT_STEPS)):
            direction = search.direction
            image, held = self.design.mixed_precision_product(direction), ratio * direction
            length = search.length(sum_over_processes(image.square().sum(0)) + (held * direction).sum(0))
            self.coefficients.addcmul_(length, direction)
            change.addcmul_(length, image)
            if remaining:
                search.turn(length, self._back(image).add_(held))
        return join_shards(change, self.shard, self.n_rows)

    def _back(self, rows: Tensor) -> Tensor:
        return sum_over_processes(self.transposed.mixed_precision_product(rows))

    def draw_precision(self) -> None:
        squares = self.members @ self.coefficients.square()
        self.precision = draw_precision(self.members.sum(1, keepdim=True) + 1, squares + self.prior_squares)
