"""What an RBM's visible units predict before the hidden units have their say."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor, nn

from recmodels.data.indexed import Scale, Sizes, TrainingData
from recmodels.models.base import Stage, Table
from recmodels.models.bias import Bias, BiasSettings
from recmodels.models.rbm.pseudo_ratings import calibrated_shifts
from recmodels.ops.sparse import SparseRows, pair_dots
from recmodels.ops.state import VaryingDims, store, zeros


class Baseline(nn.Module):
    """b_u + b_i + s_u . s_i, where the last term is what tags add. With tags, it is the pseudo-rating."""

    varying_dims: ClassVar[VaryingDims] = {"user_tags": (1,), "item_tags": (1,)}

    def __init__(self, sizes: Sizes, has_biases: bool, has_tags: bool) -> None:
        super().__init__()
        self.has_biases, self.has_tags = has_biases, has_tags
        self.bias = Bias(BiasSettings(), sizes)
        self.user_tags, self.item_tags = zeros(sizes.users, 0), zeros(sizes.items, 0)

    def stages(self, data: TrainingData, tag_rank: int | None) -> Iterator[Stage]:
        if self.has_tags:
            user_tags, item_tags = calibrated_shifts(data, tag_rank)
            store(self.user_tags, user_tags)
            store(self.item_tags, item_tags)
            ratings = data.matrix()
            unexplained = ratings.values - ratings.sampled_product(self.user_tags, self.item_tags)
            data = replace(data, rows=replace(data.rows, ratings=unexplained))
        if self.has_biases:
            yield from self.bias.stages(data)

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        biases = self.bias(users, items)
        return biases + pair_dots(self.user_tags, users, self.item_tags, items) if self.has_tags else biases

    def user_vectors(self, users: Tensor) -> Tensor:
        """Their product with `item_vectors` is the baseline."""
        bias = self.bias.user_bias[users, None]
        return torch.cat([bias, torch.ones_like(bias), self.user_tags[users]], 1)

    def item_vectors(self) -> Tensor:
        bias = self.bias.item_bias[:, None]
        return torch.cat([torch.ones_like(bias), bias, self.item_tags], 1)

    def fold_in(self, histories: SparseRows) -> tuple[Tensor, Tensor]:
        """The `user_vectors` of new users, who have no tags, and the baseline at each entry."""
        bias = self.bias.fold_in(histories) * self.has_biases
        vectors = bias.new_zeros(len(bias), 2 + self.item_tags.shape[-1])
        vectors[:, 0], vectors[:, 1] = bias, 1
        return vectors, bias[histories.entry_rows()] + self.bias.item_bias[histories.columns]

    def tables(self, scale: Scale) -> dict[str, Table]:
        tables = self.bias.tables(scale)
        if self.has_tags:
            tables["users"]["tags"], tables["items"]["tags"] = self.user_tags * scale.std, self.item_tags
        return tables
