"""Implicit alternating least squares (Hu, Koren and Volinsky 2008), a matrix factorization of clicks."""

import math
from collections.abc import Iterator
from typing import Self

from torch import Tensor

from recmodels.data.histories import Histories
from recmodels.data.indexed import Scale, Sizes, TrainingData
from recmodels.models.base import Metrics, Model, Stage, Table, embedding, user_and_item_tables
from recmodels.models.change import Change, grown
from recmodels.models.cold_start import vectors_from_attributes
from recmodels.models.confidence import strengths
from recmodels.models.earlier import Earlier
from recmodels.ops.dense_products import all_dots
from recmodels.ops.least_squares import JITTER, cholesky_and_inverse, implicit_als_steps, ridge
from recmodels.ops.memory import require_memory
from recmodels.ops.sparse import SparseRows, pair_dots
from recmodels.settings import Settings, setting

_CONJUGATE_GRADIENT_STEPS = 4  # This was chosen empirically. More steps are more exact, and slower.
_NEW_ITEM_SCALE = 0.01  # In a warm start, new items' random factors shrink so as not to disturb the users.
_MIN_WEIGHT = 1e-4  # This keeps a divisor above 0.
_BYTES_PER_FACTOR = 40  # This is a rough allowance, with the solver's temporaries included.


class ImplicitALSSettings(Settings):
    rank: int | None = setting(
        None, "Number of factors; null is 32 to 128, by the data's size.", ge=1, search=[16, 32, 64, 128, 256]
    )
    penalty: float | None = setting(
        None, "L2 penalty on the factors; null is 40, or less on small data.", gt=0, search=(1.0, 300.0)
    )
    confidence: float | None = setting(
        None,
        "Extra weight of an interaction over an empty cell; null goes by the density.",
        ge=0,
        search=(0.5, 100.0),
    )
    epochs: int = setting(10, "Rounds of alternating least squares.", ge=1)
    counts: bool = setting(
        True, "Whether counts, ratings and repeated clicks weight the interactions.", search=[True, False]
    )


def _with_defaults(settings: ImplicitALSSettings, sizes: Sizes) -> ImplicitALSSettings:
    """Fill in the settings that are null. These rules are empirical, and not from Hu et al."""
    rank = settings.rank
    if rank is None:  # It grows with the square root of the matrix's shorter side, in steps of 32.
        n_steps = round(math.sqrt(min(sizes.users, sizes.items) / 1500))
        rank = min(128, 32 * max(1, n_steps))
    confidence = settings.confidence
    if confidence is None:  # The sparser the matrix, the more its empty cells outweigh the interactions.
        cells_per_row = sizes.users * sizes.items / sizes.rows  # A row of the data is one interaction.
        confidence = round(0.6 * math.sqrt(cells_per_row), 1)
    penalty = settings.penalty
    if penalty is None:  # On small data, the full penalty would shrink the factors to nothing.
        penalty = min(40.0, round(math.sqrt(sizes.rows) / 4, 1))
    return settings.model_copy(update={"rank": rank, "confidence": confidence, "penalty": penalty})


class ImplicitALS(Model):
    """Scores a pair by s_ui = p_u . q_i, where the factors P and Q minimize, over all cells of the matrix,

        sum_ui (1 + confidence x_ui) ([x_ui > 0] - s_ui)^2 + penalty (|P|^2 + |Q|^2).

    x_ui is 0 if u has no interaction with i. Otherwise it is 1 or, with `counts`, log2(1 + n_ui / g_u), where
    n_ui is the pair's count and g_u is the geometric mean of the user's counts.

    Attributes:
        user_factors: (n_users, rank), P.
        item_factors: (n_items, rank), Q.
    """

    Settings = ImplicitALSSettings
    learns_from = "clicks"
    is_traceable = True  # `forward` can be exported to ONNX.
    architecture_settings = ("rank",)  # A warm start cannot change these.
    formula = "dot(users.f, items.f)"  # This is the score in the exported `tables`, where f is the factors.

    def __init__(self, settings: ImplicitALSSettings, sizes: Sizes) -> None:
        super().__init__(_with_defaults(settings, sizes), sizes)
        self.user_factors = embedding(sizes.users, self.settings.rank)
        self.item_factors = embedding(sizes.items, self.settings.rank)

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        return pair_dots(self.user_factors.weight, users, self.item_factors.weight, items)

    def stages(self, data: TrainingData, earlier: Earlier | None = None) -> Iterator[Stage]:
        """Yield the one training loop. `earlier` holds the trained model for a warm start."""
        rank = self.settings.rank
        n_bytes = _BYTES_PER_FACTOR * (data.n_users + data.n_items + rank) * rank
        require_memory(n_bytes, data.device, f"ials of rank {rank}", "Lower model.rank.")
        self.user_factors.weight.zero_()
        epochs = self.settings.epochs
        if earlier:
            epochs = earlier.shortened(epochs)  # The less of the data is new, the fewer are needed.
            self.item_factors.weight.mul_(_NEW_ITEM_SCALE)
            # Known users and items get their old factors. `earlier.users` and `.items` are their old indices.
            earlier.carry(earlier.users, earlier.model.user_factors.weight, self.user_factors.weight)
            earlier.carry(earlier.items, earlier.model.item_factors.weight, self.item_factors.weight)
        yield _AlternatingLeastSquares(self, self.extra_weights(Histories.of_clicks(data)), epochs)

    warm_stages = stages

    def updated(self, change: Change) -> Self:
        """Return a copy that has taken in the new interactions, `change.rows`, without a full refit.

        It solves again for their users, then for their items, and then for those users. `change.histories` is
        the users x items matrix of all the interactions, old and new.
        """
        model = grown(self, change.sizes)
        users = model.user_factors.weight
        items = model.item_factors.weight
        by_user = self.extra_weights(change.histories)
        by_item = by_user.transposed()
        counts = by_item.degrees()
        if len(change.rows):
            penalty = self.settings.penalty
            touched_users = change.rows.users.unique()
            touched_items = change.rows.items.unique()
            of_users = by_user[touched_users]
            of_items = by_item[touched_items]
            # Items with no interactions are left out of the sum over all cells, as they were in training.
            had_rows = (change.item_counts > 0)[:, None]  # These counts are from before the change.
            has_rows = (counts > 0)[:, None]
            users[touched_users] = best_factors(of_users, items * had_rows, penalty)
            items[touched_items] = better_factors(
                items[touched_items], of_items, users, penalty, _CONJUGATE_GRADIENT_STEPS
            )
            users[touched_users] = best_factors(of_users, items * has_rows, penalty)
        if change.item_attributes is not None:
            predicted, _ = vectors_from_attributes(change.item_attributes, items, counts)
            has_no_rows = counts == 0
            items[has_no_rows] = predicted[has_no_rows]
        return model

    def extra_weights(self, counts: SparseRows) -> SparseRows:
        """Convert (n, n_items) counts to confidence * x_ui, which is each cell's weight beyond 1."""
        interactions = strengths(counts) if self.settings.counts else counts.binarized()
        return interactions.with_values(self.settings.confidence * interactions.values)

    def fold_in(self, counts: SparseRows, others: Tensor) -> Tensor:
        """Return the (n, rank) factors for new rows of `counts`, given the factors of the columns."""
        return best_factors(self.extra_weights(counts), others, self.settings.penalty)

    def score_users(self, users: Tensor) -> Tensor:
        return self.user_factors(users) @ self.item_vectors().T

    def factored(self, users: Tensor) -> tuple[Tensor, Tensor]:
        """Return (n, rank) user vectors and (n_items, rank) item vectors, whose products are the scores."""
        return self.user_factors(users), self.item_vectors()

    def score_histories(self, histories: SparseRows) -> Tensor:
        return self.fold_in(histories, self.item_vectors()) @ self.item_vectors().T

    def item_vectors(self) -> Tensor:
        return self.item_factors.weight

    def tables(self, scale: Scale) -> dict[str, Table]:
        return user_and_item_tables({"f": self.user_factors.weight}, {"f": self.item_factors.weight})


def best_factors(extra: SparseRows, others: Tensor, penalty: float) -> Tensor:
    """Solve each row's least squares exactly. With e its extra weights and Q the `others`, p satisfies

        (Q^T Q + penalty I + sum_i e_i q_i q_i^T) p = sum_i (1 + e_i) q_i.

    Args:
        extra: (n_rows, n_columns), the weight beyond 1 of each interaction.
        others: (n_columns, rank), the columns' factors.
        penalty: The L2 penalty.

    Returns:
        The (n_rows, rank) factors.
    """
    # This is a ridge regression with a penalty of 1, in the basis where Q^T Q + penalty I is the identity.
    # Each entry gets its own row of features, so that its weight can be multiplied into them.
    scales = extra.values.clamp(min=_MIN_WEIGHT).sqrt()
    entry_positions = extra.numbered().values
    targets = SparseRows(extra.offsets, entry_positions, (1 + extra.values) / scales, extra.n_entries)
    _, inverse_root = cholesky_and_inverse(_penalized_gram(others.T @ others, penalty))
    if extra.n_entries > len(others):  # It is then cheaper to change the basis before gathering.
        features = (others @ inverse_root.T)[extra.columns]
    else:
        features = others[extra.columns] @ inverse_root.T
    features.mul_(scales[:, None])
    return ridge(targets, features, inverse_root.new_ones(len(inverse_root))) @ inverse_root


def better_factors(
    start: Tensor, extra: SparseRows, others: Tensor, penalty: float, steps: int, gram: Tensor | None = None
) -> Tensor:
    """Move the (n_rows, rank) `start` towards `best_factors`, by some `steps` of conjugate gradients.

    Their cost for each interaction is linear in the rank, where that of the exact solution is quadratic.
    `gram` is Q^T Q, if the caller has it already.
    """
    # In the basis where Q^T Q + penalty I is the identity, a few steps are enough.
    gram = others.T @ others if gram is None else gram
    root, inverse_root = cholesky_and_inverse(_penalized_gram(gram, penalty))
    solutions = implicit_als_steps(extra, all_dots(others, inverse_root), all_dots(start, root.T), steps)
    return all_dots(solutions, inverse_root.T)


def _penalized_gram(gram: Tensor, penalty: float) -> Tensor:
    """Return Q^T Q + penalty I, which is the part of the normal equations that all rows have in common."""
    gram = gram.clone()
    gram.diagonal().mul_(1 + JITTER).add_(penalty)  # The jitter keeps it factorizable despite rounding.
    return gram


class _AlternatingLeastSquares(Stage):
    """Improves all the users' factors, and then all the items', in each epoch."""

    def __init__(self, model: ImplicitALS, extra_weights: SparseRows, epochs: int) -> None:
        super().__init__("ials", epochs, validates=True)
        self.model = model
        self.by_user = extra_weights
        self.by_item = extra_weights.transposed()

    def step(self, epoch: int, batch: int) -> Metrics:
        penalty = self.model.settings.penalty
        users = self.model.user_factors.weight
        items = self.model.item_factors.weight
        users.copy_(better_factors(users, self.by_user, items, penalty, _CONJUGATE_GRADIENT_STEPS))
        user_gram = users.T @ users
        items.copy_(better_factors(items, self.by_item, users, penalty, _CONJUGATE_GRADIENT_STEPS, user_gram))

        # Two Gram matrices give the loss as if every cell were empty. The interactions then correct it.
        scores = self.by_user.sampled_product(users, items)
        loss_if_empty = (user_gram * (items.T @ items)).sum()
        correction = ((1 + self.by_user.values) * (1 - scores).square() - scores.square()).sum()
        return {"loss": (loss_if_empty + correction) / len(scores)}
