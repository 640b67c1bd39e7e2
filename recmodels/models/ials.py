"""Implicit alternating least squares (Hu, Koren and Volinsky 2008)."""

import math
from collections.abc import Iterator
from typing import Self

from torch import Tensor

from recmodels.data.histories import Histories
from recmodels.data.indexed import Scale, Sizes, TrainingData
from recmodels.models.base import Metrics, Model, Stage, Table, embedding, keyed
from recmodels.models.change import Change, grown
from recmodels.models.cold_start import vectors_from_attributes
from recmodels.models.confidence import strengths
from recmodels.models.earlier import Earlier
from recmodels.ops.least_squares import JITTER, improve_weighted, ridge, roots
from recmodels.ops.memory import require_memory
from recmodels.ops.sparse import SparseRows, pair_dots
from recmodels.settings import Settings, setting

_CONJUGATE_STEPS, _LEAST_WEIGHT = 4, 1e-4


class ImplicitALSSettings(Settings):
    rank: int | None = setting(
        None, "Number of factors; null is 32 to 128, by the data's size.", ge=1, search=[16, 32, 64, 128, 256]
    )
    penalty: float | None = setting(
        None, "L2 penalty on the factors; null is 40, or less on small data.", gt=0, search=(1.0, 300.0)
    )
    confidence: float | None = setting(
        None,
        "Extra weight of a picked cell over an empty one; null goes by the density.",
        ge=0,
        search=(0.5, 100.0),
    )
    epochs: int = setting(10, "Rounds of alternating least squares.", ge=1)
    counts: bool = setting(
        True, "Whether counts, ratings and repeated clicks weight a user's picks.", search=[True, False]
    )


class ImplicitALS(Model):
    """s_ui = p_u . q_i, where P and Q minimize

        sum_ui (1 + confidence x_ui) ([x_ui > 0] - s_ui)^2 + penalty (|P|^2 + |Q|^2).

    x_ui is 0 unless u picked i, and then 1 or, with `counts`, the pick's strength (see `strengths`).
    """

    Settings = ImplicitALSSettings
    learns_from = "clicks"
    is_traceable = True
    architecture_settings = ("rank",)
    formula = "dot(users.f, items.f)"

    def __init__(self, settings: ImplicitALSSettings, sizes: Sizes) -> None:
        rank = settings.rank or min(128, 32 * max(1, round(math.sqrt(min(sizes.users, sizes.items) / 1500))))
        # The emptier the matrix, the more its picks must weigh to be heard.
        usual = round(0.6 * math.sqrt(sizes.users * sizes.items / sizes.rows), 1)
        confidence = usual if settings.confidence is None else settings.confidence
        penalty = settings.penalty or min(
            40.0, round(math.sqrt(sizes.rows) / 4, 1)
        )  # more would flatten the factors
        super().__init__(
            settings.model_copy(update={"rank": rank, "confidence": confidence, "penalty": penalty}), sizes
        )
        self.user_factors, self.item_factors = embedding(sizes.users, rank), embedding(sizes.items, rank)

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        return pair_dots(self.user_factors.weight, users, self.item_factors.weight, items)

    def stages(self, data: TrainingData, earlier: Earlier | None = None) -> Iterator[Stage]:
        rank = self.settings.rank
        require_memory(
            40 * (sum(data.shape) + rank) * rank, data.device, f"ials of rank {rank}", "Lower model.rank."
        )
        self.user_factors.weight.zero_()
        epochs = earlier.shortened(self.settings.epochs) if earlier else self.settings.epochs
        if earlier:
            earlier.carry(earlier.users, earlier.model.user_factors.weight, self.user_factors.weight)
            earlier.carry(
                earlier.items, earlier.model.item_factors.weight, self.item_factors.weight.mul_(0.01)
            )
        yield _Alternation(self, self.extra_weights(Histories.of_clicks(data)), epochs)

    warm_stages = stages

    def updated(self, change: Change) -> Self:
        """Alternating least squares, on the users and items of the new rows alone."""
        model = grown(self, change.sizes)
        users, items = model.user_factors.weight, model.item_factors.weight
        by_user = self.extra_weights(change.histories)
        by_item = by_user.transposed()
        counts = by_item.degrees()
        if len(change.rows):
            penalty = self.settings.penalty
            touched_users, touched_items = change.rows.users.unique(), change.rows.items.unique()
            of_users, of_items = by_user[touched_users], by_item[touched_items]
            # Items with no row are left out of the sum over all cells, as they were in training.
            users[touched_users] = best_factors(of_users, items * (change.item_counts > 0)[:, None], penalty)
            items[touched_items] = better_factors(
                items[touched_items], of_items, users, penalty, _CONJUGATE_STEPS
            )
            users[touched_users] = best_factors(of_users, items * (counts > 0)[:, None], penalty)
        if change.item_attributes is not None:
            items[counts == 0] = vectors_from_attributes(change.item_attributes, items, counts)[0][
                counts == 0
            ]
        return model

    def extra_weights(self, counts: SparseRows) -> SparseRows:
        """confidence x_ui."""
        picks = strengths(counts) if self.settings.counts else counts.flags()
        return picks.with_values(self.settings.confidence * picks.values)

    def fold_in(self, counts: SparseRows, others: Tensor) -> Tensor:
        return best_factors(self.extra_weights(counts), others, self.settings.penalty)

    def score_users(self, users: Tensor) -> Tensor:
        return self.user_factors(users) @ self.item_vectors().T

    def factored(self, users: Tensor) -> tuple[Tensor, Tensor]:
        return self.user_factors(users), self.item_vectors()

    def score_histories(self, histories: SparseRows) -> Tensor:
        return self.fold_in(histories, self.item_vectors()) @ self.item_vectors().T

    def item_vectors(self) -> Tensor:
        return self.item_factors.weight

    def tables(self, scale: Scale) -> dict[str, Table]:
        return keyed({"f": self.user_factors.weight}, {"f": self.item_factors.weight})


def best_factors(extra: SparseRows, others: Tensor, penalty: float) -> Tensor:
    """For each row of extra weights e, the p that solves, given the factors Q of its columns,

    (Q^T Q + penalty I + sum_i e_i q_i q_i^T) p = sum_i (1 + e_i) q_i.
    """
    # With a column of its own for each entry, the weights can go into the features.
    scales = extra.values.clamp(min=_LEAST_WEIGHT).sqrt()
    targets = SparseRows(extra.offsets, extra.numbered().values, (1 + extra.values) / scales, extra.n_entries)
    inverse = roots(_shared_gram(others, penalty))[1]
    is_long = extra.n_entries > len(others)  # so it is cheaper to change the basis before gathering
    features = (others @ inverse.T)[extra.columns] if is_long else others[extra.columns] @ inverse.T
    return ridge(targets, features.mul_(scales[:, None]), inverse.new_ones(len(inverse))) @ inverse


def better_factors(start: Tensor, extra: SparseRows, others: Tensor, penalty: float, steps: int) -> Tensor:
    """From `start` towards `best_factors` by conjugate gradients, whose cost is linear in the rank."""
    # In the basis where the shared Gram matrix is the identity, a few steps are enough.
    root, inverse = roots(_shared_gram(others, penalty))
    return improve_weighted(extra, others @ inverse.T, start @ root, steps) @ inverse


def _shared_gram(factors: Tensor, penalty: float) -> Tensor:
    gram = factors.T @ factors
    gram.diagonal().mul_(1 + JITTER).add_(penalty)
    return gram


class _Alternation(Stage):
    def __init__(self, model: ImplicitALS, extra_weights: SparseRows, epochs: int) -> None:
        super().__init__("ials", epochs, validates=True)
        self.model, self.by_user, self.by_item = model, extra_weights, extra_weights.transposed()

    def step(self, epoch: int, batch: int) -> Metrics:
        model, penalty = self.model, self.model.settings.penalty
        users, items = model.user_factors.weight, model.item_factors.weight
        users.copy_(better_factors(users, self.by_user, items, penalty, _CONJUGATE_STEPS))
        items.copy_(better_factors(items, self.by_item, users, penalty, _CONJUGATE_STEPS))
        picked = self.by_user.sampled_product(users, items)
        all_cells = ((users.T @ users) * (items.T @ items)).sum()
        error = all_cells + ((1 + self.by_user.values) * (1 - picked).square() - picked.square()).sum()
        return {"loss": error / len(picked)}
