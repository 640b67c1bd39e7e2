"""The base class for a model of your own that scores user-item pairs and learns by gradient descent."""

from collections.abc import Iterator
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss, softplus

from recmodels.data.indexed import Rows, Scale, TrainingData
from recmodels.models.base import Model, Stage, Table
from recmodels.models.carrying import carry_state
from recmodels.models.earlier import Earlier
from recmodels.models.gradients import GradientSettings, GradientStage
from recmodels.ops.tiles import tiles

# Pairs are scored in tiles, which are slices that fit in a memory budget. This guess at the activations of an
# unknown `forward` sets their size.
_BYTES_PER_PAIR = 2048


class AutogradModel(Model):
    """A model that Adam trains on `loss`. A subclass writes `__init__` and `forward`, and gets the rest.

    It learns from ratings if the data has them, and otherwise from clicks. Each `nn.Embedding` with a row
    per user or per item is exported, and those of the items also measure how similar two items are.

    Args:
        settings: An instance of the class's `Settings`. Subclass those to add settings of your own.
        sizes: The size of the data, such as `sizes.users` and `sizes.items`.

    Example:
        Here `exposure="none"` skips the extra click model that would order a rating model's lists.

        >>> import recmodels
        >>> class Factorization(recmodels.AutogradModel):
        ...     def __init__(self, settings, sizes):
        ...         super().__init__(settings, sizes)
        ...         self.user_factors = nn.Embedding(sizes.users, 4)
        ...         self.item_factors = nn.Embedding(sizes.items, 4)
        ...
        ...     def forward(self, users, items):
        ...         return (self.user_factors(users) * self.item_factors(items)).sum(dim=1)
        >>> data = recmodels.generate(users=20, items=30, ratings=200)
        >>> recommender = recmodels.fit(Factorization, data, epochs=1, exposure="none")
        >>> len(recommender.recommend([1], k=3))
        3
    """

    Settings: type[GradientSettings] = GradientSettings  # type: ignore[misc]
    learns_from: ClassVar[Literal["ratings", "clicks", "either"]] = "either"
    learns_by_gradients = True
    shards_users = True  # it can train in several processes, each on its shard of the rows
    uses_global_generator = True  # it draws from PyTorch's global random generator, which is seeded for it
    is_traceable = True  # `forward` can be traced for export to ONNX
    # A model of clicks can help to rank items for a rating model. They are then ordered by this model's logit
    # plus `liking` * log P(the user rates the item above the mean).
    liking = 1.0
    formula = "the model's own forward"  # an export's description of how a score is computed

    def loss(self, batch: Rows) -> Tensor:
        """Compute the squared error on ratings, or the BPR loss on clicks. Override it for another loss.

        For BPR, each click is compared with one negative item that is drawn uniformly.

        Args:
            batch: Training rows, with (n,) `users` and `items`. Its (n,) standardized `ratings` are None for
                clicks, and its (n,) `times` are None if the data has none.

        Returns:
            The mean loss, as a scalar tensor.

        Example:
            >>> from recmodels.data.indexed import Sizes
            >>> class Zero(AutogradModel):
            ...     def forward(self, users, items):
            ...         return torch.zeros(len(users))
            >>> model = Zero(Zero.Settings(), Sizes(users=2, items=2, rows=2))
            >>> model.loss(Rows(torch.tensor([0, 1]), torch.tensor([1, 0]), torch.tensor([1.0, -3.0])))
            tensor(5.)
        """
        # The base class's `score_pairs` takes the whole batch at once, without tiles.
        scores = super().score_pairs(batch.users, batch.items, batch.times)
        if batch.ratings is not None:
            return mse_loss(scores, batch.ratings)
        negatives = torch.randint_like(batch.items, self.sizes.items)
        negative_scores = super().score_pairs(batch.users, negatives, batch.times)
        return softplus(negative_scores - scores).mean()

    def stages(self, data: TrainingData) -> Iterator[Stage]:
        """Yield the phases of training. There is only one, which runs Adam on `loss`."""
        yield GradientStage(self, self.loss, data.rows, self.settings)

    def warm_stages(self, data: TrainingData, earlier: Earlier) -> Iterator[Stage]:
        """Copy an earlier model's weights and train for fewer epochs, or as usual if they do not match."""
        is_warm = carry_state(earlier, self)
        for stage in self.stages(data):
            if is_warm:
                stage.epochs = earlier.shortened(stage.epochs)
            yield stage

    def score_pairs(self, users: Tensor, items: Tensor, times: Tensor | None = None) -> Tensor:
        """Call `forward` on one tile of the pairs at a time, which bounds the memory that it takes."""
        scores = []
        for tile in tiles(len(users), _BYTES_PER_PAIR, users.device):
            tile_times = None if times is None else times[tile]
            scores.append(super().score_pairs(users[tile], items[tile], tile_times).flatten())
        return torch.cat(scores)

    def score_users(self, users: Tensor) -> Tensor:
        """Call `forward` on each user with every item. Override it if your model has a faster way."""
        n_items = self.sizes.items
        items = torch.arange(n_items, device=users.device)
        scores = self.score_pairs(users.repeat_interleave(n_items), items.repeat(len(users)))
        return scores.view(-1, n_items)

    def tables(self, scale: Scale) -> dict[str, Table]:
        """Export each `nn.Embedding` that has a row per user or per item, as the columns NAME_0, NAME_1..."""
        n_ids = {"user": self.sizes.users, "item": self.sizes.items}
        tables = {f"{side}s": {side: torch.arange(size)} for side, size in n_ids.items()}
        for name, module in self.named_modules():
            if not isinstance(module, nn.Embedding):
                continue
            rows: Tensor = module.weight
            has_extra_row = len(rows) - 1 in n_ids.values()
            if has_extra_row and module.padding_idx == 0:
                rows = rows[1:]
            elif has_extra_row and module.padding_idx == len(rows) - 1:
                rows = rows[:-1]
            sides = [side for side, size in n_ids.items() if size == len(rows)]
            # If there are as many users as items, only the module's name can tell whose rows these are.
            named_sides = [side for side in sides if side in name]
            if named_sides:
                sides = named_sides
            for side in sides:
                tables[f"{side}s"][f"{name}_"] = rows
        return tables

    def item_vectors(self) -> Tensor | None:
        """Return the items' embeddings side by side, or None if the model has none."""
        table = self.tables(Scale())["items"]  # the embeddings do not depend on the rating scale
        _item_indices, *embeddings = table.values()
        return torch.cat(embeddings, dim=1) if embeddings else None
