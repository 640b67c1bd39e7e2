"""What a model may be able to do beyond the contract of `Model`.

Each capability is a protocol. A model has it if it has the protocol's methods, and need not inherit from it.
Those for top-N recommendation, such as scoring a new user's history, are in `recmodels.ranking.sources`.

A rating model predicts standardized ratings. A click model learns from implicit feedback, and only ranks.
`update`, `predict` and `similar` are methods of the fitted recommender that wraps a model. A `Table` is a
dict of columns. In the examples, `exposure="none"` skips the click model that `fit` would otherwise train to
help order a rating model's recommendations.
"""

from collections.abc import Iterator
from typing import Protocol, Self, runtime_checkable

from torch import Tensor

from recmodels.data.histories import Histories
from recmodels.data.indexed import TrainingData
from recmodels.models.base import Chart, Graph, Stage, Table
from recmodels.models.change import Change
from recmodels.models.earlier import Earlier
from recmodels.ops.sparse import SparseRows

# Error messages use these to name the built-in models that can do what was asked.
MODELS_WITH_UPDATES = "svdpp, hybrid, sasrec, ease, ials and the baselines"
MODELS_WITH_GROUPS = "dgd, kmeans_svdpp and wpa_fcm"
MODELS_FOR_NEW_ITEMS = "svdpp, hybrid, sasrec or ials"  # They score an item from its attributes alone.


@runtime_checkable
class StartsWarm(Protocol):
    """A model that can start its training from an earlier model, as `fit(init=...)` asks it to.

    Its class may have `architecture_settings`, the names of the settings that must be equal in both models.
    """

    def warm_stages(self, data: TrainingData, earlier: Earlier) -> Iterator[Stage] | None:
        """Train as `Model.stages` does, but briefly, from the earlier model and in its latent coordinates.

        A stage is one solver, and the training loop runs the stages in turn.

        Args:
            data: All the training data, old and new.
            earlier: The trained `earlier.model`, which must not be changed. The (n_users,) `earlier.users`
                and (n_items,) `earlier.items` give each new index's old one, or -1 if it has none.

        Returns:
            The stages in order, or None if the earlier model is of no use. `stages` is then called instead.

        Example:
            >>> import recmodels
            >>> data = recmodels.generate(users=20, items=30, ratings=200)
            >>> first = recmodels.fit("r_crbm", data, epochs=2, exposure="none")
            >>> isinstance(first.model, StartsWarm)
            True
            >>> second = recmodels.fit("r_crbm", data, init=first, epochs=2, exposure="none")
        """


@runtime_checkable
class HasLeanStart(Protocol):
    """A model of which a warm start needs only a part, so that the rest can be freed during that fit."""

    def as_start(self) -> Self:
        """Keep only what `warm_stages` reads of an earlier model.

        Returns:
            A smaller model of the same class, which may share tensors with this one.

        Example:
            >>> from recmodels.data.indexed import Sizes
            >>> from recmodels.models.registry import recipe
            >>> model = recipe("hybrid").build(Sizes(users=3, items=4, rows=6))
            >>> model.as_start().ranker is model.ranker
            True
        """


@runtime_checkable
class TakesUpdates(Protocol):
    """A model that can take in new rows without being trained again, which is what `update` asks for."""

    def updated(self, change: Change) -> Self:
        """Take in new rows, users and items. This model stays as it is.

        Args:
            change: The new sizes, the (n_users, n_items) histories before and after, and the new rows.

        Returns:
            A new model for `change.sizes`. `recmodels.models.change.grown` makes a copy to start from.

        Example:
            >>> import pandas as pd
            >>> import recmodels
            >>> data = recmodels.generate(users=20, items=30, ratings=200)
            >>> old = recmodels.fit("bias", data, exposure="none")
            >>> rows = pd.DataFrame({"user": [999], "item": [1], "rating": [5], "time": [2 * 10**9]})
            >>> new = old.update(rows)
            >>> new.model.sizes.users - old.model.sizes.users
            1
        """


@runtime_checkable
class HasDeviations(Protocol):
    """A rating model that knows its uncertainty, which `predict` reports in the column `std`."""

    def deviation(self, users: Tensor, items: Tensor, times: Tensor | None = None) -> Tensor:
        """Predict the standard deviation of each pair's standardized rating.

        Args:
            users: (n,) int64 user indices.
            items: (n,) int64 item indices.
            times: (n,) int64 microseconds since 1970, or None.

        Returns:
            (n,) standard deviations.

        Example:
            >>> import recmodels
            >>> data = recmodels.generate(users=20, items=30, ratings=200)
            >>> fitted = recmodels.fit("svdpp", data, rank=2, epochs=5, exposure="none")
            >>> fitted.model.deviation(fitted.user_indices([1, 2]), fitted.item_indices([3, 4])).shape
            torch.Size([2])
        """


@runtime_checkable
class HasItemVectors(Protocol):
    """A model whose items have vectors, which `similar` compares by their cosine."""

    def item_vectors(self) -> Tensor | None:
        """Give each item's vector.

        Returns:
            (n_items, width), or None if the model has no vectors under its settings.

        Example:
            >>> from recmodels.data.indexed import Sizes
            >>> from recmodels.models.registry import recipe
            >>> recipe("sasrec", width=8).build(Sizes(users=3, items=4, rows=6)).item_vectors().shape
            torch.Size([4, 8])
        """


@runtime_checkable
class ComparesItems(Protocol):
    """A model with its own measure of similarity for `similar`, which is not a cosine of vectors."""

    def item_affinities(self, item: int) -> Tensor:
        """Compare one item with every item.

        Args:
            item: The item's index.

        Returns:
            (n_items,) similarities, from -1 to 1.

        Example:
            >>> import recmodels
            >>> data = recmodels.generate(users=20, items=30, ratings=200)
            >>> model = recmodels.fit("item_knn", data, exposure="none").model
            >>> model.item_affinities(0).shape == (model.sizes.items,)
            True
        """


@runtime_checkable
class HasItemRows(Protocol):
    """A model that describes its items by several matrices, whose cosines `similar` combines."""

    def item_rows(self) -> list[Tensor | SparseRows]:
        """Give those matrices.

        Returns:
            Dense or sparse (n_items, width) matrices, whose widths may differ.

        Example:
            >>> from recmodels.data.indexed import Sizes
            >>> from recmodels.models.registry import recipe
            >>> model = recipe("ease").build(Sizes(users=3, items=4, rows=6))
            >>> [matrix.shape for matrix in model.item_rows()]  # the users of each item
            [(4, 3)]
        """


@runtime_checkable
class HasRetrievalFactors(Protocol):
    """A click model whose scores are not inner products, but that can export vectors for retrieval."""

    def retrieval_factors(self) -> Tensor:
        """Give item vectors for an inner-product index.

        The export fits a vector to each user, whose products with these imitate that user's recommendations.

        Returns:
            (n_items, width).

        Example:
            >>> import recmodels
            >>> model = recmodels.fit("hybrid", recmodels.generate(users=20, items=30, ratings=200)).model
            >>> len(model.retrieval_factors()) == model.sizes.items
            True
        """


@runtime_checkable
class FindsGroups(Protocol):
    """A model that divides its users into groups, which may overlap."""

    def groups(self) -> Table | None:
        """List the members of each group.

        Returns:
            The (n_memberships,) columns `group` and `user`, and any details. A user's first row gives their
            home group, which is their main one. It is None if the model finds no groups under its settings.

        Example:
            >>> import recmodels
            >>> data = recmodels.generate(users=20, items=30, ratings=200)
            >>> model = recmodels.fit("wpa_fcm", data, clusters=2, exposure="none").model
            >>> list(model.groups())
            ['group', 'user', 'membership']
        """

    def home_groups(self, histories: Histories) -> Tensor | None:
        """Assign new users to groups.

        Args:
            histories: (n, n_items), each row from old to new. A rating model gets standardized ratings, and a
                click model gets counts.

        Returns:
            (n,) group numbers, or None if the model finds no groups under its settings.

        Example:
            >>> import pandas as pd
            >>> import recmodels
            >>> data = recmodels.generate(users=20, items=30, ratings=200)
            >>> fitted = recmodels.fit("wpa_fcm", data, clusters=2, exposure="none")
            >>> len(fitted.groups(history=pd.DataFrame({"item": [1, 2], "rating": [5, 1]})))
            1
        """


@runtime_checkable
class HasCharts(Protocol):
    """A model that shows what it has learned in TensorBoard."""

    def charts(self) -> dict[str, Chart]:
        """Describe the pictures to draw.

        Returns:
            The charts by name.

        Example:
            >>> from recmodels.data.indexed import Sizes
            >>> from recmodels.models.registry import recipe
            >>> model = recipe("r_crbm", orientation="user").build(Sizes(users=3, items=4, rows=6))
            >>> {name: chart.kind for name, chart in model.charts().items()}
            {'user_weights': 'image', 'user_hidden_spread': 'bars'}
        """


@runtime_checkable
class HasGraph(Protocol):
    """A model whose ONNX export holds another method than `forward`."""

    def graph(self) -> Graph:
        """Describe what to export.

        Returns:
            The method's name, example arguments, and the names of their dimensions and of the result.

        Example:
            >>> from recmodels.data.indexed import Sizes
            >>> from recmodels.models.registry import recipe
            >>> graph = recipe("sasrec").build(Sizes(users=3, items=4, rows=6)).graph()
            >>> graph.method, list(graph.example)
            ('encode', ['items', 'times', 'kinds'])
        """


def item_vectors(model: object) -> Tensor | None:
    """Return the model's (n_items, width) vectors, or None if it has none."""
    return model.item_vectors() if isinstance(model, HasItemVectors) else None


def groups(model: object) -> Table | None:
    """Return the model's table of group memberships, or None if it finds no groups."""
    return model.groups() if isinstance(model, FindsGroups) else None


def charts(model: object) -> dict[str, Chart]:
    """Return the model's charts by name, if it has any."""
    return model.charts() if isinstance(model, HasCharts) else {}
