"""The public interface of a trained model, which takes and returns DataFrames in the caller's own ids.

This module translates between ids and indices. The work itself is done by the modules beside it.

A `query` is a batch with a row for each user or history to score, and `is_known` marks the rows that have
interactions to go by. A `chain` is the ranking pipeline, which orders items by a sum of one term per model.
A rating model may have an `exposure` model beside it, which predicts which items a user will choose at all.
A click model is any model of implicit feedback.
"""

import logging
from collections.abc import Callable, Iterable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, cast

import numpy as np
import pandas as pd
import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

from recmodels.arguments import Parameters, Result, checked
from recmodels.data.catalogue import Catalogue
from recmodels.data.ids import UNKNOWN, Ids
from recmodels.data.interactions import Interactions
from recmodels.data.io.reading import Source, read_additions, read_pairs
from recmodels.errors import UserError, require
from recmodels.models import capabilities
from recmodels.models.base import Model, Table
from recmodels.ops.devices import choose_device
from recmodels.ops.host_copies import upload
from recmodels.ops.precision import full_precision
from recmodels.ops.top_k import NONE
from recmodels.ranking.chain import Chain
from recmodels.ranking.strategies import Strategy
from recmodels.serving import exporting, saving, updating
from recmodels.serving.describing import describe
from recmodels.serving.explaining import explanation_columns
from recmodels.serving.frames import (
    audience_frame,
    frame_from_columns,
    id_column,
    list_frame,
    source_codes,
    source_column,
    table_frame,
    with_unknown_candidates,
)
from recmodels.serving.histories import history_query, trained_histories
from recmodels.serving.list_builder import ListBuilder
from recmodels.serving.requests import ListOptions, as_ids, member_weights
from recmodels.serving.scorer import RankBy, Scorer
from recmodels.serving.similarity import SimilarBy

log = logging.getLogger(__name__)

# Items are given as one id, several ids, a table of `[user,] item`, its path, or a dict from users to ids.
Items = Any
Fraction = Annotated[float, Field(ge=0, le=1)]


def _checked_no_grad(method: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Check a method's arguments, and run it in full precision and without gradients."""
    method = full_precision()(method)
    method = torch.no_grad()(method)
    return checked(method)


def _checked_inference(method: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Do as `_checked_no_grad` does, but use inference mode on a CPU, where it makes small operations faster.

    The method must return no tensor, because a tensor from inference mode cannot be used with autograd.
    """

    @wraps(method)
    def call(*arguments: Parameters.args, **options: Parameters.kwargs) -> Result:
        recommender = cast(Recommender, arguments[0])
        grad_mode = torch.inference_mode() if recommender.scorer.device.type == "cpu" else torch.no_grad()
        with grad_mode, full_precision():
            return method(*arguments, **options)

    return checked(call)


class Recommender:
    """A trained model, together with the ids, attributes and events that it needs to make lists.

    Get one from `recmodels.fit` or `recmodels.load`. Its methods take and return the ids of your own data.

    Unknown users and items get a fallback instead of an error. In lists and predictions, the column `source`
    says what each score is based on. It is `model` for trained users and items, `attributes` if one of the
    two is known only by its title or attributes, and `fallback` if one is unknown.

    Example:
        >>> import pandas as pd
        >>> import recmodels
        >>> rows = pd.DataFrame({"user": ["ann", "bob", "bob"], "item": ["tea", "tea", "mug"]})
        >>> recmodels.fit("ease", rows)
        <Recommender ease: 2 users, 2 items>
    """

    def __init__(self, name: str, scorer: Scorer, catalogue: Catalogue) -> None:
        self.name = name
        self.scorer = scorer
        self._builder = ListBuilder(scorer, catalogue)

    def __repr__(self) -> str:
        n_users = len(self.catalogue.users)
        n_items = len(self.catalogue.items)
        return f"<Recommender {self.name}: {n_users:,} users, {n_items:,} items>"

    @property
    def model(self) -> Model:
        """The trained `nn.Module`. Changing its parameters changes what this recommender returns."""
        return self.scorer.model

    @property
    def catalogue(self) -> Catalogue:
        """The ids, attributes and events that the model knows, on the model's device."""
        builder = self._builder
        builder.catalogue = builder.catalogue.to(self.scorer.device)
        return builder.catalogue

    @checked
    def to(self, device: torch.device | str) -> "Recommender":
        """Move the model to a device, in place.

        Args:
            device: One of `auto`, `cpu`, `cuda` and `cuda:N`. `auto` uses a GPU if there is one.

        Returns:
            This recommender.

        Example:
            >>> import recmodels
            >>> model = recmodels.fit("popular", recmodels.generate(users=30, items=20, ratings=300))
            >>> model.to("cpu").item_indices([7]).device
            device(type='cpu')
        """
        self.scorer.to(choose_device(device))
        return self

    def user_indices(self, users: Any) -> Tensor:
        """Look up the indices by which the `nn.Module` in `model` knows these users.

        Args:
            users: One id or n ids. A user who was not in training raises a `UserError`.

        Returns:
            An int64 tensor of shape (n,), on the model's device.

        Example:
            >>> import pandas as pd
            >>> import recmodels
            >>> rows = pd.DataFrame({"user": ["ann", "bob", "bob"], "item": ["tea", "tea", "mug"]})
            >>> recmodels.fit("popular", rows).user_indices(["bob", "ann"]).tolist()
            [1, 0]
        """
        return self._trained_indices("user", users, self.catalogue.users, self.model.sizes.users)

    def item_indices(self, items: Any) -> Tensor:
        """Look up the indices by which the `nn.Module` in `model` knows these items.

        Args:
            items: One id or n ids. An item that was not in training raises a `UserError`.

        Returns:
            An int64 tensor of shape (n,), on the model's device.

        Example:
            >>> import pandas as pd
            >>> import recmodels
            >>> rows = pd.DataFrame({"user": ["ann", "bob", "bob"], "item": ["tea", "tea", "mug"]})
            >>> recmodels.fit("popular", rows).item_indices(["mug", "tea"]).tolist()
            [0, 1]
        """
        return self._trained_indices("item", items, self.catalogue.items, self.model.sizes.items)

    @_checked_inference
    def predict(self, pairs: Source, **reader_options: Any) -> pd.DataFrame:
        """Score pairs of a user and an item.

        A rating model predicts ratings, which are clipped to its scale. A click model gives its own scores.
        If the model estimates its uncertainty, the column `std` has each prediction's standard deviation.

        Args:
            pairs: A table, or its path, with the columns `user`, `item` and optionally `time`.
            **reader_options: Options of `recmodels.read` for that table, such as `columns`.

        Returns:
            The columns `user, item, score, source` for each pair, with the index of `pairs` if it has one.

        Example:
            >>> import pandas as pd
            >>> import recmodels
            >>> rows = pd.DataFrame({"user": ["ann", "bob", "bob"], "item": ["tea", "tea", "mug"]})
            >>> model = recmodels.fit("popular", rows)
            >>> model.predict(pd.DataFrame({"user": ["ann", "zoe"], "item": ["mug", "tea"]}))
              user item  score    source
            0  ann  mug    0.5     model
            1  zoe  tea    1.0  fallback
        """
        table = read_pairs(pairs, **reader_options)
        catalogue = self.catalogue
        scorer = self.scorer
        users = self._find_users(table["user"])
        items = catalogue.items.find(table["item"]).to(scorer.device)
        times = None
        if "time" in table:
            times = torch.tensor(table["time"].to_numpy().astype(np.int64), device=scorer.device)
        is_modelled = scorer.is_modelled(users, items)  # The other pairs get the fallback.
        scores = self.on_rating_scale(scorer.score_pairs(users, items, times, is_modelled))
        sources = source_codes(is_modelled, catalogue.has_no_events(users, items))
        columns = {
            "user": id_column(table["user"], catalogue.users),
            "item": id_column(table["item"], catalogue.items),
            "score": scores.cpu().numpy(),
            "source": source_column(sources),
        }
        deviations = scorer.deviation(users, items, times, is_modelled)
        if deviations is not None:
            columns["std"] = (deviations * catalogue.scale.std).cpu().numpy()
        index = pairs.index if isinstance(pairs, pd.DataFrame) and len(pairs) == len(users) else None
        return frame_from_columns(columns, index)

    @_checked_inference
    def recommend(
        self,
        users: Any = None,
        k: PositiveInt = 10,
        *,
        rank_by: RankBy = "relevance",
        candidates: Items = None,
        exclude: Items = None,
        where: Any = None,
        include_seen: bool | None = None,
        only_seen: bool = False,
        new_items: bool = False,
        include_new: bool = False,
        keep_all: bool = False,
        max_per: Any = None,
        diversity: Fraction = 0.0,
        explain: NonNegativeInt = 0,
    ) -> pd.DataFrame:
        """List the best items for each user.

        An unknown user gets the fallback list, which has what is popular or current.

        Args:
            users: One id or several. By default, every user gets a list.
            k: The length of each list. A list is shorter if too few items are allowed.
            rank_by: How a rating model orders items. `relevance` is the chance that the user chooses the
                item and then likes it, and `rating` is the predicted rating alone.
            candidates: The only items that may be listed. Give ids, a table, a table's path, or a dict from
                users to ids. A table with a `user` column applies to each user separately.
            exclude: Items that may not be listed, in any of the forms that `candidates` takes.
            where: Conditions that an item's attributes must meet, such as `["genres=Comedy", "year>=1990"]`
                or `{"genres": "Comedy"}`.
            include_seen: Whether to list items that the user has already rated or clicked. By default, they
                are listed only if the model was trained with `repeats=True`.
            only_seen: List only items that the user has already rated or clicked.
            new_items: List only new items, which have a title or attributes but no interactions.
            include_new: Let new items compete with the others. They also do if they are in `candidates`.
            keep_all: Return all the `candidates` in order, whatever `k` is. Seen ones stay in, and unknown
                ones come last.
            max_per: The highest number of items in a list that may have the same value of an attribute, such
                as `{"genres": 3}`.
            diversity: From 0 to 1, how much to prefer items that are unlike those higher up the list.
            explain: Add this many columns `because_1`, `because_2`, ..., which name the items of the user's
                history that contribute most to each score.

        Returns:
            The columns `user, item, score, rank, source`, and `title` if the model has titles.

        Example:
            >>> import pandas as pd
            >>> import recmodels
            >>> rows = pd.DataFrame({"user": ["ann", "bob", "bob"], "item": ["tea", "tea", "mug"]})
            >>> recmodels.fit("popular", rows).recommend(["ann", "zoe"], k=1)
              user item  score  rank    source
            0  ann  mug    0.5     1     model
            1  zoe  tea    1.0     1  fallback
        """
        catalogue = self.catalogue
        user_ids = catalogue.users.strings if users is None else as_ids("users", users)
        options = ListOptions(
            candidates=candidates,
            exclude=exclude,
            where=where,
            include_seen=include_seen,
            only_seen=only_seen,
            new_items=new_items,
            include_new=include_new,
            keep_all=keep_all,
            max_per=max_per,
            diversity=diversity,
        ).with_candidates_read(catalogue.items)
        query = self.scorer.query(self._find_users(user_ids))
        if users is not None and query.n_known < len(query):
            log.warning(
                "No training rows for %d of %d users: they get the fallback list.",
                len(query) - query.n_known,
                len(query),
            )
        chain = self.scorer.chain(rank_by)
        lists = self._builder.for_users(chain, query, user_ids, options, k)

        sources = source_codes(query.is_known, catalogue.has_no_events(query.users))
        user_column = id_column(user_ids, catalogue.users)
        scores = self._displayed(lists.scores, rank_by)
        frame = list_frame(lists.items, scores, catalogue, {"user": user_column}, sources)
        if explain:
            with_histories = self.scorer.query(query.users, trained_histories(query.users, catalogue))
            reasons = explanation_columns(with_histories, lists.items, explain, chain, self.scorer, catalogue)
            frame = frame.assign(**reasons)
        if keep_all:
            frame = with_unknown_candidates(frame, lists.items, options, user_column, catalogue)
        return frame

    @_checked_inference
    def recommend_from_history(
        self,
        history: Source | Interactions,
        k: PositiveInt = 10,
        *,
        rank_by: RankBy = "relevance",
        candidates: Items = None,
        exclude: Items = None,
        where: Any = None,
        include_seen: bool | None = None,
        only_seen: bool = False,
        new_items: bool = False,
        include_new: bool = False,
        keep_all: bool = False,
        max_per: Any = None,
        diversity: Fraction = 0.0,
        explain: NonNegativeInt = 0,
        **reader_options: Any,
    ) -> pd.DataFrame:
        """List the best items for the users in a table of interactions, without retraining.

        For a user whom the model knows, the table adds to the history that was trained on. Items that were
        not in training are ignored. The model itself does not change. `recommend` describes the options of a
        list in full.

        Args:
            history: A table, or its path, with the column `item` and optionally `user`, `rating`, `time` and
                `event`, the kind of interaction, such as view or buy. Without a `user` column, it is the
                history of one user, who is called `new`.
            k: The length of each list.
            rank_by: Whether a rating model orders items by `relevance` or by `rating`.
            candidates: The only items that may be listed.
            exclude: Items that may not be listed.
            where: Conditions that an item's attributes must meet.
            include_seen: Whether to list items that are in the user's history.
            only_seen: List only items that are in the user's history.
            new_items: List only items that have no interactions.
            include_new: Let items that have no interactions compete with the others.
            keep_all: Return all the `candidates` in order, whatever `k` is.
            max_per: The highest number of items in a list that may have the same value of an attribute.
            diversity: From 0 to 1, how much to prefer items that are unlike those higher up the list.
            explain: The number of columns `because_1`, `because_2`, ... to add.
            **reader_options: Options of `recmodels.read` for the table, such as `columns` or `ordered`.

        Returns:
            The same columns as `recommend` returns.

        Example:
            >>> import pandas as pd
            >>> import recmodels
            >>> rows = pd.DataFrame({"user": ["ann", "bob", "bob"], "item": ["tea", "tea", "mug"]})
            >>> model = recmodels.fit("ease", rows)
            >>> lists = model.recommend_from_history(pd.DataFrame({"item": ["mug"]}))
            >>> lists[["user", "item", "source"]]
              user item source
            0  new  tea  model
        """
        catalogue = self.catalogue
        user_ids, query = history_query(history, reader_options, self.scorer, catalogue)
        if not query.is_known.all():
            log.warning(
                "No known item in %d of %d histories: they get the fallback list.",
                (~query.is_known).sum(),
                len(user_ids),
            )
        options = ListOptions(
            candidates=candidates,
            exclude=exclude,
            where=where,
            include_seen=include_seen,
            only_seen=only_seen,
            new_items=new_items,
            include_new=include_new,
            keep_all=keep_all,
            max_per=max_per,
            diversity=diversity,
        ).with_candidates_read(catalogue.items)
        chain = self.scorer.chain(rank_by)
        lists = self._builder.for_users(chain, query, user_ids, options, k)

        sources = source_codes(query.is_known)
        user_column = id_column(user_ids, catalogue.users)
        scores = self._displayed(lists.scores, rank_by)
        frame = list_frame(lists.items, scores, catalogue, {"user": user_column}, sources)
        if explain:
            reasons = explanation_columns(query, lists.items, explain, chain, self.scorer, catalogue)
            frame = frame.assign(**reasons)
        if keep_all:
            frame = with_unknown_candidates(frame, lists.items, options, user_column, catalogue)
        return frame

    @_checked_inference
    def recommend_group(
        self,
        members: Any = None,
        k: PositiveInt = 10,
        *,
        strategy: Strategy = "average",
        weights: Any = None,
        member_scores: bool = False,
        rank_by: RankBy = "relevance",
        candidates: Items = None,
        exclude: Items = None,
        where: Any = None,
        include_seen: bool | None = None,
        only_seen: bool = False,
        new_items: bool = False,
        include_new: bool = False,
        keep_all: bool = False,
        max_per: Any = None,
        diversity: Fraction = 0.0,
    ) -> pd.DataFrame:
        """Make one list for several users together.

        An item is listed only if it is allowed for every member. An unknown member counts as an average
        user. `recommend` describes the options of a list in full.

        Args:
            members: The ids of the group's users. By default, each group that the model found gets a list.
            k: The length of each list.
            strategy: How to combine the members' scores. `average` takes their mean and `least_misery` the
                lowest. `fair` adds one item at a time, favouring the members whose own top-ranked items
                the list has covered least so far.
            weights: How much each member counts. Give a positive number for each member, or a dict in which
                members who are left out count 1. `least_misery` takes no weights.
            member_scores: Add a column `score_ID` for each member, with that member's own scores.
            rank_by: Whether a rating model orders items by `relevance` or by `rating`.
            candidates: The only items that may be listed.
            exclude: Items that may not be listed.
            where: Conditions that an item's attributes must meet.
            include_seen: Whether to list items that a member has already rated or clicked.
            only_seen: List only items that the members have already rated or clicked.
            new_items: List only items that have no interactions.
            include_new: Let items that have no interactions compete with the others.
            keep_all: Return all the `candidates` in order, whatever `k` is.
            max_per: The highest number of items in a list that may have the same value of an attribute.
            diversity: From 0 to 1, how much to prefer items that are unlike those higher up the list.

        Returns:
            The columns `item, score, rank`, after a column `group` if no `members` are given.

        Example:
            >>> import pandas as pd
            >>> import recmodels
            >>> rows = pd.DataFrame({"user": ["ann", "bob", "eve"], "item": ["tea", "mug", "jam"]})
            >>> model = recmodels.fit("popular", rows)
            >>> model.recommend_group(["ann", "bob"], strategy="least_misery")["item"].tolist()
            ['jam']
        """
        catalogue = self.catalogue
        options = ListOptions(
            candidates=candidates,
            exclude=exclude,
            where=where,
            include_seen=include_seen,
            only_seen=only_seen,
            new_items=new_items,
            include_new=include_new,
            keep_all=keep_all,
            max_per=max_per,
            diversity=diversity,
        ).with_candidates_read(catalogue.items)
        chain = self.scorer.chain(rank_by)
        if members is None:
            require(
                weights is None and not (member_scores or keep_all),
                "weights, member_scores and keep_all need members.",
            )
            return self._recommend_for_found_groups(chain, options, k, strategy, rank_by)

        member_ids = pd.unique(id_column(as_ids("members", members), catalogue.users))
        require(len(member_ids), "A group needs at least one member.")
        users = self._find_users(member_ids)
        query = self.scorer.query(users)
        unknown_ids = member_ids[~query.is_known.cpu().numpy()]
        if len(unknown_ids):
            log.warning(
                "No training rows for %s: each counts as an average user.",
                ", ".join(map(repr, unknown_ids.tolist())),
            )
        if weights is not None:
            weights = member_weights(member_ids.tolist(), weights, strategy).to(users.device)
        groups = torch.zeros_like(users)
        lists = self._builder.for_groups(chain, query, groups, member_ids, options, k, strategy, weights)

        # The scores of a fair list are each item's gain in fairness, which is not a rating.
        scores = lists.scores if strategy == "fair" else self._displayed(lists.scores, rank_by)
        frame = list_frame(lists.items, scores, catalogue)
        if member_scores:
            listed_items = lists.items[lists.items != NONE]  # `NONE` pads a list that is too short.
            for row, member in enumerate(member_ids):
                term_sums = chain.order(query[row : row + 1], listed_items[None])[0]
                own_scores = chain.shown(term_sums)  # These are the scores as a list would report them.
                frame[f"score_{member}"] = self._displayed(own_scores, rank_by).cpu().numpy()
        if keep_all:
            frame = with_unknown_candidates(frame, lists.items, options, None, catalogue)
        return frame

    @_checked_no_grad
    def similar(
        self,
        item: Any = None,
        k: PositiveInt = 10,
        *,
        by: SimilarBy = "model",
        where: Any = None,
        new_items: bool = False,
        include_new: bool = False,
        max_per: Any = None,
        diversity: Fraction = 0.0,
    ) -> pd.DataFrame:
        """List the items that are most like an item. Each score is a cosine similarity.

        Args:
            item: One id or several. By default, every item gets a list. An unknown item raises a `UserError`.
            k: The length of each list.
            by: `model` compares items as the model represents them. `baskets` lists what is bought together,
                where a basket is one user's interactions at one time.
            where: Conditions that a listed item's attributes must meet, as in `recommend`.
            new_items: List only items that have no interactions.
            include_new: Let items that have no interactions compete with the others.
            max_per: The highest number of items in a list that may have the same value of an attribute.
            diversity: From 0 to 1, how much to prefer items that are unlike those higher up the list.

        Returns:
            The columns `item, score, rank`, after a column `from_item` unless `item` is a single id.

        Example:
            >>> import pandas as pd
            >>> import recmodels
            >>> rows = pd.DataFrame({"user": ["ann", "bob", "bob"], "item": ["tea", "tea", "mug"]})
            >>> recmodels.fit("ease", rows).similar("tea")
              item     score  rank
            0  mug  0.707107     1
        """
        catalogue = self.catalogue
        items = torch.arange(len(catalogue.items)) if item is None else self._find_known_items("item", item)
        options = ListOptions(
            where=where, new_items=new_items, include_new=include_new, max_per=max_per, diversity=diversity
        )
        lists = self._builder.similar(items.to(self.scorer.device), by, options, k)
        is_single_id = isinstance(item, str) or not isinstance(item, Iterable | None)
        labels = None if is_single_id else {"from_item": catalogue.items.take(items)}
        return list_frame(lists.items, lists.scores, catalogue, labels)

    @_checked_no_grad
    def audience(self, items: Any, k: PositiveInt = 100, *, include_seen: bool | None = None) -> pd.DataFrame:
        """List the users who are most likely to interact with each item.

        The score is a user's activity, which is 1 plus their number of items, times the chance that one of
        their interactions is with this item. Every user is scored, so this costs about as much as making
        lists for all of them.

        Args:
            items: One id or several. An unknown item raises a `UserError`.
            k: The number of users for each item.
            include_seen: Whether to list users who already have the item. By default, they are listed only
                if the model was trained with `repeats=True`.

        Returns:
            The columns `item, user, score, rank`.

        Example:
            >>> import pandas as pd
            >>> import recmodels
            >>> rows = pd.DataFrame({"user": ["ann", "bob", "bob"], "item": ["tea", "tea", "mug"]})
            >>> recmodels.fit("ease", rows).audience("mug")["user"].tolist()
            ['ann']
        """
        catalogue = self.catalogue
        indices = self._find_known_items("items", items)
        options = ListOptions(include_seen=include_seen)
        scores, users = self._builder.audiences(indices.to(self.scorer.device), options, k)
        return audience_frame(indices, users, scores, catalogue)

    @_checked_no_grad
    def groups(self, history: Source | Interactions | None = None, **reader_options: Any) -> pd.DataFrame:
        """Return the groups of users that the model found, or assign new users to those groups.

        The models that find groups are `dgd`, `kmeans_svdpp` and `wpa_fcm`. If groups overlap, a user has a
        row for each of their groups.

        Args:
            history: A table as for `recommend_from_history`. If it is given, each of its users gets one row
                with the group that fits best. The group is missing for a user who has no known item.
            **reader_options: Options of `recmodels.read` for that table.

        Returns:
            The columns `group, user`. Without a `history`, a model may add columns of its own.

        Example:
            >>> import recmodels
            >>> data = recmodels.generate(users=30, items=20, ratings=300)
            >>> model = recmodels.fit("wpa_fcm", data, clusters=2, exposure="none", trainer={"max_epochs": 2})
            >>> model.groups()["user"].nunique()
            30
        """
        memberships = self._memberships()
        catalogue = self.catalogue
        if history is None:
            return table_frame(memberships, catalogue)
        user_ids, query = history_query(history, reader_options, self.scorer, catalogue)
        model = self.model
        assert query.histories is not None and isinstance(model, capabilities.FindsGroups)
        known_rows = query.is_known.nonzero()[:, 0]
        # The histories hold raw values, which `as_input` turns into clicks or standardized ratings.
        best_groups = model.home_groups(self.scorer.as_input(model, query.histories[known_rows]))
        if best_groups is None:
            raise UserError(f"{self.name} cannot place new users in its groups.")
        group_column = pd.Series(best_groups.cpu().numpy(), known_rows.cpu().numpy(), dtype="Int64")
        group_column = group_column.reindex(range(len(user_ids)))
        return pd.DataFrame({"group": group_column, "user": id_column(user_ids, catalogue.users)})

    @_checked_no_grad
    def describe_groups(self, k: PositiveInt = 5) -> pd.DataFrame:
        """Describe each group that the model found by what sets it apart from the other users.

        The measure is lift: how often the group's members like something, divided by how often everyone does.
        Where the data allows, further columns do the same for items' `attributes` and tags, for the
        attributes of the `members`, and for the items that are `falling` and `rising` within the group.

        Args:
            k: The highest number of things to name in each cell.

        Returns:
            A row for each group, which starts with the columns `group, size, items`.

        Example:
            >>> import recmodels
            >>> data = recmodels.generate(users=30, items=20, ratings=300)
            >>> model = recmodels.fit("wpa_fcm", data, clusters=2, exposure="none", trainer={"max_epochs": 2})
            >>> model.describe_groups(k=3).columns.tolist()
            ['group', 'size', 'items', 'attributes', 'falling', 'rising']
        """
        return describe(self._memberships(), self.catalogue, self.model.sizes.has_times, k)

    @_checked_no_grad
    def update(
        self,
        rows: Source | Interactions | None = None,
        *,
        items: Source | None = None,
        users: Source | None = None,
        **reader_options: Any,
    ) -> "Recommender":
        """Take in new interactions, items and users, without the training data and without retraining.

        Rows with times join the model's events at those times, and other rows count as the latest. A dated
        row or a rating that the model already has changes nothing, so such an update can be retried. The
        models that can be updated are `svdpp`, `hybrid`, `sasrec`, `ease`, `ials` and the baselines.

        Args:
            rows: A table of new interactions, or its path.
            items: A table of the titles and attributes of new or changed items, or its path.
            users: A table of the attributes of new or changed users, or its path.
            **reader_options: Options of `recmodels.read` for those tables, such as `columns` or `item_types`.

        Returns:
            A new recommender. This one does not change.

        Example:
            >>> import pandas as pd
            >>> import recmodels
            >>> rows = pd.DataFrame({"user": ["ann", "bob", "bob"], "item": ["tea", "tea", "mug"]})
            >>> model = recmodels.fit("ease", rows)
            >>> model.update(pd.DataFrame({"user": ["zoe"], "item": ["jam"]}))
            <Recommender ease: 3 users, 3 items>
        """
        require(
            rows is not None or items is not None or users is not None, "update needs rows, items or users."
        )
        # If the training rows were declared to be in chronological order, the new ones are too by default.
        reader_options.setdefault("ordered", self.catalogue.log.is_ordered)
        data = read_additions(rows, self.catalogue, items=items, users=users, **reader_options)
        scorer, catalogue = updating.updated(self.scorer, self.catalogue, data)
        return Recommender(self.name, scorer, catalogue)

    @_checked_no_grad
    def factors(self) -> dict[str, pd.DataFrame]:
        """Return what the model has learned, as the tables that `export` writes.

        Returns:
            The tables by name. Every model has `users` and `items`, which are keyed by your ids.

        Example:
            >>> import recmodels
            >>> model = recmodels.fit("ials", recmodels.generate(users=30, items=20, ratings=300), rank=2)
            >>> model.factors()["items"].columns.tolist()
            ['item', 'f0', 'f1']
        """
        tables = exporting.tables(self.scorer, self.catalogue)
        return {name: table_frame(table, self.catalogue) for name, table in tables.items()}

    @_checked_no_grad
    def export(self, folder: Path | str, format: exporting.Format = "parquet") -> None:
        """Write the tables of `factors` for other tools, with the scoring formula in `export.json`.

        Args:
            folder: Where to write. The files of an earlier export are replaced, but no other file is.
            format: One of `parquet`, `csv`, `npz`, `safetensors` and `onnx`. `onnx` writes the Parquet tables
                and `model.onnx`, and needs the extra of that name.

        Example:
            >>> from pathlib import Path
            >>> import recmodels
            >>> model = recmodels.fit("popular", recmodels.generate(users=30, items=20, ratings=300))
            >>> model.export("factors", format="csv")
            >>> sorted(path.name for path in Path("factors").iterdir())
            ['export.json', 'items.csv', 'users.csv']
        """
        exporting.export(self.name, self.scorer, self.catalogue, Path(folder), format)

    @checked
    def save(self, folder: Path | str) -> None:
        """Save everything that `recmodels.load` needs, which includes the training interactions.

        Args:
            folder: A folder that is new or empty, or that holds only a saved model, which is then replaced.

        Example:
            >>> from pathlib import Path
            >>> import recmodels
            >>> model = recmodels.fit("popular", recmodels.generate(users=30, items=20, ratings=300))
            >>> model.save("model")
            >>> sorted(path.name for path in Path("model").iterdir())
            ['ids.json', 'manifest.json', 'tensors.safetensors']
        """
        saving.save(self.name, self.scorer, self.catalogue, Path(folder))

    def on_rating_scale(self, scores: Tensor) -> Tensor:
        """Convert the standardized ratings that a rating model's `nn.Module` predicts to your rating scale.

        Args:
            scores: The module's scores, in any shape.

        Returns:
            Ratings of the same shape, clipped to the scale. A click model's scores are returned as they are.

        Example:
            >>> import pandas as pd
            >>> import torch
            >>> import recmodels
            >>> rows = pd.DataFrame({"user": ["ann", "bob"], "item": ["tea", "mug"], "rating": [1, 5]})
            >>> model = recmodels.fit("bias", rows, exposure="none")
            >>> model.on_rating_scale(torch.tensor([0.0, 100.0])).tolist()
            [3.0, 5.0]
        """
        if not self.model.scores_ratings:
            return scores
        scale = self.catalogue.scale
        return scale.unstandardize(scores).clamp(scale.low, scale.high).float()

    def _displayed(self, scores: Tensor, rank_by: RankBy) -> Tensor:
        """Convert a list's scores to the rating scale if they are predicted ratings."""
        if rank_by == "rating" or self.scorer.exposure is None:
            return self.on_rating_scale(scores)
        return scores

    def _recommend_for_found_groups(
        self, chain: Chain, options: ListOptions, k: int, strategy: Strategy, rank_by: RankBy
    ) -> pd.DataFrame:
        memberships = self._memberships()
        group_names, groups = memberships["group"].to(self.scorer.device).unique(return_inverse=True)
        users = memberships["user"].to(self.scorer.device)
        member_ids = self.catalogue.users.take(users).tolist()
        query = self.scorer.query(users)
        lists = self._builder.for_groups(chain, query, groups, member_ids, options, k, strategy)
        scores = lists.scores if strategy == "fair" else self._displayed(lists.scores, rank_by)
        return list_frame(lists.items, scores, self.catalogue, {"group": group_names.cpu().numpy()})

    def _memberships(self) -> Table:
        table = capabilities.groups(self.model)
        if table is None:
            raise UserError(f"{self.name} finds no groups. {capabilities.MODELS_WITH_GROUPS} do.")
        return table

    def _find_users(self, ids: Iterable[Any]) -> Tensor:
        """Return the users' indices on the model's device, with `UNKNOWN` for those that it lacks."""
        return upload(self.catalogue.users.find(ids), self.scorer.device)

    def _find_known_items(self, argument_name: str, given: Any) -> Tensor:
        """Return the items' indices on the CPU, or raise an error that names the first unknown item."""
        ids = as_ids(argument_name, given)
        indices = self.catalogue.items.find(ids)
        unknown_positions = (indices == UNKNOWN).nonzero()
        if len(unknown_positions):
            raise UserError(f"The item {ids[int(unknown_positions[0])]!r} was not in training.")
        return indices

    def _trained_indices(self, side: str, given: Any, vocabulary: Ids, n_trained: int) -> Tensor:
        """Return the indices of users or items, all of which must be among the module's `n_trained`."""
        ids = as_ids(f"{side}s", given)
        indices = vocabulary.find(ids)
        untrained_positions = ((indices == UNKNOWN) | (indices >= n_trained)).nonzero()
        if len(untrained_positions):
            first_id = ids[int(untrained_positions[0])]
            raise UserError(f"The {side} {first_id!r} was not in training, so the module has no row for it.")
        return indices.to(self.scorer.device)


@checked
@full_precision()
def load(folder: Path | str, device: torch.device | str = "cpu") -> Recommender:
    """Open a saved model. This runs no code from the folder, and imports neither Lightning nor Hydra.

    Args:
        folder: A folder that `Recommender.save` wrote, or the folder of a finished `recmodels train` run.
        device: One of `auto`, `cpu`, `cuda` and `cuda:N`.

    Returns:
        The model, on that device.

    Example:
        >>> import recmodels
        >>> recmodels.fit("popular", recmodels.generate(users=30, items=20, ratings=300)).save("model")
        >>> recmodels.load("model")
        <Recommender popular: 30 users, 20 items>
    """
    name, scorer, catalogue = saving.load(Path(folder))
    return Recommender(name, scorer, catalogue).to(device)
