"""Draws the coefficients of a Bayesian ridge regression on a sparse matrix, by conjugate gradients.

SVD++'s Gibbs sampler uses it for the implicit feedback and for the side features, which both shift the prior
means of the users' or items' vectors. In distributed training, each process multiplies by its own slice of
the matrix's rows, its shard.
"""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from recmodels.ops import random
from recmodels.ops.least_squares import ConjugateSearch
from recmodels.ops.shards import join_shards, shard_by_entries, shard_rows, sum_over_processes
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import HoldsData, buffer

# Each solve starts from the previous draw, so more steps were found to be no more accurate.
CONJUGATE_GRADIENT_STEPS = 3


def draw_precision(count: Tensor | float, squares: Tensor) -> Tensor:
    """Draw the precision of `count` zero-mean normal values, whose squares add up to `squares`.

    The posterior is Gamma(count / 2, rate = squares / 2). The caller adds the prior to both arguments.
    """
    shape = (torch.zeros_like(squares) + count) / 2
    return 2 * random.gamma(shape) / squares


class Regression(HoldsData):
    """The term A Y, with a fixed sparse A and coefficients Y ~ Normal(0, 1 / precision).

    A's columns come in blocks. Each block has its own precisions, so one that explains nothing shrinks away.

    Args:
        design: (n_rows, n_columns), the matrix A.
        blocks: (n_columns,), the block of each column.
        width: The number of coordinates, each of which is a regression of its own.
        initial_precision: The precision that the chain starts from.
        prior_squares: A precision's prior counts as one coefficient with this square.

    Attributes:
        coefficients: (n_columns, width), the latest draw of Y.
        precision: (n_blocks, width).
    """

    def __init__(
        self, design: SparseRows, blocks: Tensor, width: int, initial_precision: float, prior_squares: float
    ) -> None:
        super().__init__()
        self.n_rows = design.n_rows
        self.prior_squares = prior_squares
        self.shard = shard_by_entries(design.offsets)
        self.design = shard_rows(design, self.shard)
        self.transposed = self.design.transposed()
        whole = self.transposed if self.design is design else design.transposed()
        self.gram_diagonal = whole.row_sums(whole.values.square())[:, None]  # (n_columns, 1), of A^T A
        self.blocks = blocks
        self.block_members = one_hot(blocks).T.float()  # (n_blocks, n_columns)
        n_blocks = len(self.block_members)
        self.coefficients = buffer(design.values.new_zeros(design.n_columns, width))
        self.precision = buffer(design.values.new_full((n_blocks, width), initial_precision))

    def term(self) -> Tensor:
        """Return the (n_rows, width) product A Y."""
        return join_shards(self.design @ self.coefficients, self.shard, self.n_rows)

    def draw(self, unexplained: Tensor, row_precision: Tensor, relaxation: float = 0.0) -> Tensor:
        """Draw Y from its posterior, by solving the ridge regression with noise on its targets and its prior.

        Args:
            unexplained: (n_rows, width), the vectors minus their whole prior mean, which includes A Y. It is
                overwritten.
            row_precision: (width,), the precision of the vectors around that mean.
            relaxation: The correlation of the draw with the previous one, from -1 to 0 (Adler 1981).

        Returns:
            The (n_rows, width) change in A Y.
        """
        precision = self.precision if len(self.precision) == 1 else self.precision[self.blocks]
        penalty = precision / row_precision
        # With a = relaxation, Y moves 1 - a times the way to its mean, plus (1 - a^2)^1/2 times a draw of
        # the posterior's noise.
        overshoot = 1 - relaxation
        noise_scale = ((1 + relaxation) / overshoot) ** 0.5
        unexplained.addcmul_(random.normal_like(unexplained), row_precision.rsqrt(), value=noise_scale)
        prior_draw = random.normal_like(self.coefficients).mul_(noise_scale * precision.rsqrt())
        residual = prior_draw.sub_(self.coefficients).mul_(penalty)
        residual.add_(self._transposed_product(unexplained[self.shard])).mul_(overshoot)

        # The system's matrix is A^T A + penalty. Applying A and A^T apart gives the change in A Y for free,
        # and lets the last step skip A^T.
        preconditioner = (self.gram_diagonal + penalty).reciprocal_()
        search = ConjugateSearch(residual, dim=0, preconditioner=preconditioner)
        change = unexplained[self.shard].zero_()
        for n_steps_left in reversed(range(CONJUGATE_GRADIENT_STEPS)):
            direction = search.direction
            design_product = self.design.mixed_precision_product(direction)
            curvature = search.weighted_squares(direction, penalty)
            curvature += sum_over_processes(design_product.square().sum(0))
            length = search.length(curvature)
            self.coefficients.addcmul_(length, direction)
            change.addcmul_(length, design_product)
            if n_steps_left:
                gram_product = self._transposed_product(design_product)
                search.next_direction(length, gram_product.addcmul_(penalty, direction))
        return join_shards(change, self.shard, self.n_rows)

    def _transposed_product(self, rows: Tensor) -> Tensor:
        """Return A^T X, given this process's shard of the rows of X."""
        return sum_over_processes(self.transposed.mixed_precision_product(rows))

    def draw_precision(self) -> None:
        """Draw each block's precisions, given its coefficients."""
        counts = self.block_members.sum(1, keepdim=True)
        squares = self.block_members @ self.coefficients.square()
        self.precision = draw_precision(counts + 1, squares + self.prior_squares)
