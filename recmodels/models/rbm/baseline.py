"""The baseline of an RBM: the rating that a visible unit predicts before the hidden units add their input."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor, nn

from recmodels.data.indexed import Scale, Sizes, TrainingData
from recmodels.models.base import Stage, Table
from recmodels.models.bias import Bias, BiasSettings
from recmodels.models.rbm.pseudo_ratings import calibrated_tag_factors
from recmodels.ops.sparse import SparseRows, pair_dots
from recmodels.ops.state import VaryingDims, store, zeros


class RatingBaseline(nn.Module):
    """Predicts the standardized rating b_u + b_i + s_u . s_i, from biases b and tag factors s.

    The tag factors have no columns unless `has_tags`. Their product is a low-rank score of how well the item
    matches the user's tags, calibrated by its least-squares slope against the real ratings. The biases stay
    at 0 unless `has_biases`.
    """

    varying_dims: ClassVar[VaryingDims] = {"user_tags": (1,), "item_tags": (1,)}

    def __init__(self, sizes: Sizes, has_biases: bool, has_tags: bool) -> None:
        super().__init__()
        self.has_biases = has_biases
        self.has_tags = has_tags
        self.bias = Bias(BiasSettings(), sizes)
        self.user_tags = zeros(sizes.users, 0)  # (n_users, tag_rank) once trained
        self.item_tags = zeros(sizes.items, 0)  # (n_items, tag_rank) once trained

    def stages(self, data: TrainingData, tag_rank: int | None) -> Iterator[Stage]:
        """Fit the tag factors, and then yield the stages that fit the biases to what the tags leave."""
        if self.has_tags:
            user_tags, item_tags = calibrated_tag_factors(data, tag_rank)
            store(self.user_tags, user_tags)
            store(self.item_tags, item_tags)
            ratings = data.matrix()
            residuals = ratings.values - ratings.sampled_product(self.user_tags, self.item_tags)
            data = replace(data, rows=replace(data.rows, ratings=residuals))
        if self.has_biases:
            yield from self.bias.stages(data)

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        """Return the (n,) baseline of the pairs of (n,) `users` and `items`."""
        biases = self.bias(users, items)
        if not self.has_tags:
            return biases
        return biases + pair_dots(self.user_tags, users, self.item_tags, items)

    def user_vectors(self, users: Tensor) -> Tensor:
        """Return the (n, 2 + tag_rank) rows [b_u, 1, s_u]. Times `item_vectors`, they give the baseline."""
        bias = self.bias.user_bias[users, None]
        return torch.cat([bias, torch.ones_like(bias), self.user_tags[users]], 1)

    def item_vectors(self) -> Tensor:
        """Return the (n_items, 2 + tag_rank) rows [1, b_i, s_i]."""
        bias = self.bias.item_bias[:, None]
        return torch.cat([torch.ones_like(bias), bias, self.item_tags], 1)

    def fold_in(self, histories: SparseRows) -> tuple[Tensor, Tensor]:
        """Return the `user_vectors` of new users, who have no tags, and the baseline of each rating."""
        bias = self.bias.fold_in(histories) * self.has_biases
        vectors = bias.new_zeros(len(bias), 2 + self.item_tags.shape[-1])
        vectors[:, 0] = bias
        vectors[:, 1] = 1
        return vectors, bias[histories.entry_rows()] + self.bias.item_bias[histories.columns]

    def tables(self, scale: Scale) -> dict[str, Table]:
        """Return the users' and the items' parameters to export, in the units of the ratings."""
        tables = self.bias.tables(scale)
        if self.has_tags:
            tables["users"]["tags"] = self.user_tags * scale.std
            tables["items"]["tags"] = self.item_tags
        return tables
