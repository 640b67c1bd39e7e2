"""A trained model as its user sees it: DataFrames in and out, in the user's own ids."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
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
from recmodels.data.io.reading import Source, read_additions, read_history, read_pairs
from recmodels.errors import UserError, require
from recmodels.models import capabilities
from recmodels.models.base import Model, Table
from recmodels.ops.devices import choose_device, fetched
from recmodels.ops.host_copies import upload
from recmodels.ops.precision import full_precision
from recmodels.ops.top_k import NONE
from recmodels.ranking.chain import Lists
from recmodels.ranking.explain import contributors
from recmodels.ranking.query import Query
from recmodels.ranking.strategies import Strategy
from recmodels.serving import exporting, saving, updating
from recmodels.serving.describing import describe
from recmodels.serving.frames import (
    echoed,
    frame_of,
    source_column,
    sources,
    table_frame,
    with_new_items,
    with_unknown_items,
)
from recmodels.serving.histories import joined_histories, require_on_scale, trained_histories
from recmodels.serving.lister import Lister
from recmodels.serving.requests import Limits, as_ids, member_weights
from recmodels.serving.scorer import RankBy, Scorer
from recmodels.serving.similarity import SimilarBy

log = logging.getLogger(__name__)
# An id, several, a table of [user,] item or its path, or a mapping from users to their items.
Items = Any
Fraction = Annotated[float, Field(ge=0, le=1)]


def _public(method: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    return checked(torch.no_grad()(full_precision()(method)))


def _request(method: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """It returns no tensor, so on a CPU it can have inference mode, in which each small step costs less."""

    @wraps(method)
    def call(*arguments: Parameters.args, **options: Parameters.kwargs) -> Result:
        is_on_cpu = cast(Recommender, arguments[0]).scorer.device.type == "cpu"
        with torch.inference_mode() if is_on_cpu else torch.no_grad(), full_precision():
            return method(*arguments, **options)

    return checked(call)


class Recommender:
    """What `recmodels.fit` and `recmodels.load` return.

    A list leaves out what its user has already rated or clicked, unless the model was trained with `repeats`.
    `include_seen` decides that for one call, and `only_seen` keeps to those items. A list is limited to
    `candidates` if given, and leaves out `exclude`; each is ids, a table or its path, or a dict by user. A
    table with a user column applies to each user apart. `where` keeps items by their attributes, as in
    `["genres=Comedy", "year>=1990"]` or `{"genres": "Comedy"}`. A rating model ranks by relevance, the
    chance that an item is picked and then liked, unless `rank_by="rating"`.

    `keep_all` returns every candidate in order, whatever `k` is: seen ones too, and unknown ones last.
    `max_per`, as in `{"genres": 3}`, caps the items that share a value. `diversity`, from 0 to 1, trades
    rank for unlikeness to the items above.

    Items that are known only by their titles or attributes compete with the others under `include_new` or as
    `candidates`, and are listed alone with `new_items`. Unknown users and items get a fallback. The `source`
    column marks both.
    """

    def __init__(self, name: str, scorer: Scorer, catalogue: Catalogue) -> None:
        self.name = name
        self.scorer = scorer
        self._lister = Lister(scorer, catalogue)

    def __repr__(self) -> str:
        users, items = self.catalogue.users, self.catalogue.items
        return f"<Recommender {self.name}: {len(users):,} users, {len(items):,} items>"

    @property
    def model(self) -> Model:
        """The `nn.Module`. Whatever changes its parameters changes what this recommender returns."""
        return self.scorer.model

    @property
    def catalogue(self) -> Catalogue:
        lister = self._lister
        lister.catalogue = lister.catalogue.to(self.scorer.device)
        return lister.catalogue

    @checked
    def to(self, device: torch.device | str) -> "Recommender":
        """Move to auto, cpu, cuda or cuda:N, in place."""
        self.scorer.to(choose_device(device))
        return self

    def user_indices(self, users: Any) -> Tensor:
        """The (n,) int64 rows of these users in `model`, on its device.

        >>> model.model(model.user_indices(["ann"]), model.item_indices([7]))
        """
        return self._indices("user", users, self.catalogue.users, self.model.sizes.users)

    def item_indices(self, items: Any) -> Tensor:
        """As `user_indices`, for items."""
        return self._indices("item", items, self.catalogue.items, self.model.sizes.items)

    def _indices(self, kind: str, given: Any, known: Ids, n_trained: int) -> Tensor:
        found = known.find(ids := as_ids(f"{kind}s", given))
        for place in ((found == UNKNOWN) | (found >= n_trained)).nonzero()[:1, 0].tolist():
            raise UserError(
                f"The {kind} {ids[place]!r} was not in training, so the module has no row for it."
            )
        return found.to(self.scorer.device)

    @_request
    def predict(self, pairs: Source, **reader_options: Any) -> pd.DataFrame:
        """`user, item, score, source` for each row of `pairs`, and `std` where the model has one."""
        table, catalogue, scorer = read_pairs(pairs, **reader_options), self.catalogue, self.scorer
        users, items = self._find_users(table["user"]), catalogue.items.find(table["item"]).to(scorer.device)
        times = (
            torch.tensor(table["time"].to_numpy().astype(np.int64), device=scorer.device)
            if "time" in table
            else None
        )
        modelled = scorer.is_modelled(users, items)
        columns = {
            "user": echoed(table["user"], catalogue.users),
            "item": echoed(table["item"], catalogue.items),
            "score": self.in_user_units(scorer.score_pairs(users, items, times, modelled)).cpu().numpy(),
            "source": source_column(sources(modelled, catalogue.has_no_row(users, items))),
        }
        if (deviation := scorer.deviation(users, items, times, modelled)) is not None:
            columns["std"] = (deviation * catalogue.scale.std).cpu().numpy()
        is_aligned = isinstance(pairs, pd.DataFrame) and len(pairs) == len(users)
        return frame_of(columns, pairs.index if is_aligned else None)  # type: ignore[union-attr]

    @_request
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
        """`user, item, score, rank, source` for the given users, or for all.

        With `explain=n`, the columns `because_1`... name the n items of the user's history that count most.
        """
        catalogue = self.catalogue
        names = catalogue.users.texts if users is None else as_ids("users", users)
        limits = Limits(
            candidates,
            exclude,
            where,
            include_seen,
            new_items,
            only_seen,
            include_new,
            keep_all,
            max_per,
            diversity,
        ).with_tables(self.catalogue.items)
        query = self.scorer.query(self._find_users(names))
        if users is not None and query.n_known < len(query):
            log.warning(
                "No training rows for %d of %d users: they get the fallback list.",
                len(query) - query.n_known,
                len(query),
            )
        lists = self._lister.for_users(self.scorer.chain(rank_by), query, names, limits, k)
        source = sources(query.is_known, catalogue.has_no_row(query.users))
        user_ids = echoed(names, catalogue.users)
        frame = self._frame(lists, rank_by, user=user_ids, source=source)
        if explain:
            trained = self.scorer.query(query.users, trained_histories(query.users, catalogue))
            frame = frame.assign(**self._reasons(trained, lists, rank_by, explain))
        return self._completed(frame, lists, limits, user_ids)

    @_request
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
        """As `recommend`, for the users in a table of `[user,] item[, rating][, time]`, without retraining.

        A user whom the model knows keeps their trained history, and the table adds to it.
        """
        names, query = self._history_query(history, reader_options)
        if not query.is_known.all():
            log.warning(
                "No known item in %d of %d histories: they get the fallback list.",
                (~query.is_known).sum(),
                len(names),
            )
        limits = Limits(
            candidates,
            exclude,
            where,
            include_seen,
            new_items,
            only_seen,
            include_new,
            keep_all,
            max_per,
            diversity,
        ).with_tables(self.catalogue.items)
        lists = self._lister.for_users(self.scorer.chain(rank_by), query, names, limits, k)
        user_ids = echoed(names, self.catalogue.users)
        frame = self._frame(lists, rank_by, user=user_ids, source=sources(query.is_known))
        if explain:
            frame = frame.assign(**self._reasons(query, lists, rank_by, explain))
        return self._completed(frame, lists, limits, user_ids)

    @_request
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
        """`item, score, rank` for one group; or with no `members`, for each of `groups()`, led by `group`.

        `weights` has a number for each member. `member_scores` adds a column `score_ID` for each.
        """
        shown = None if strategy == "fair" else rank_by  # a fair list's scores are its gains
        limits = Limits(
            candidates,
            exclude,
            where,
            include_seen,
            new_items,
            only_seen,
            include_new,
            keep_all,
            max_per,
            diversity,
        ).with_tables(self.catalogue.items)
        chain = self.scorer.chain(rank_by)
        if members is None:
            require(
                weights is None and not (member_scores or keep_all),
                "weights, member_scores and keep_all need members.",
            )
            table = self._memberships()
            names, groups = table["group"].to(self.scorer.device).unique(return_inverse=True)
            users = table["user"].to(self.scorer.device)
            member_ids = self.catalogue.users.take(users).tolist()
            lists = self._lister.for_groups(
                chain, self.scorer.query(users), groups, member_ids, limits, k, strategy
            )
            return self._frame(lists, shown, group=names.cpu().numpy())
        given = pd.unique(echoed(as_ids("members", members), self.catalogue.users))
        require(len(given), "A group needs at least one member.")
        users = self._find_users(given)
        query = self.scorer.query(users)
        strangers = given[~query.is_known.cpu().numpy()]
        if len(strangers):
            log.warning(
                "No training rows for %s: each counts as an average user.",
                ", ".join(map(repr, strangers.tolist())),
            )
        shares = (
            None if weights is None else member_weights(given.tolist(), weights, strategy).to(users.device)
        )
        lists = self._lister.for_groups(
            chain, query, torch.zeros_like(users), given, limits, k, strategy, shares
        )
        frame, items = self._frame(lists, shown), lists.items[lists.items != NONE]
        for row, member in enumerate(given) if member_scores else ():
            scores = chain.shown(chain.order(query[row : row + 1], items[None])[0])
            frame[f"score_{member}"] = self._shown(scores, rank_by).cpu().numpy()
        return self._completed(frame, lists, limits, None)

    @_public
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
        """`item, score, rank` for the items most like `item`. The score is a cosine.

        For a list of items, or with none for all, `from_item` leads.
        `by="baskets"` lists what is bought together.
        """
        catalogue = self.catalogue
        items = torch.arange(len(catalogue.items)) if item is None else self._known_items("item", item)
        limits = Limits(
            where=where, new_items=new_items, include_new=include_new, max_per=max_per, diversity=diversity
        )
        lists = self._lister.similar(items.to(self.scorer.device), by, limits, k)
        is_one = isinstance(item, str) or not isinstance(item, Iterable | None)
        return self._frame(lists) if is_one else self._frame(lists, from_item=catalogue.items.take(items))

    @_public
    def audience(self, items: Any, k: PositiveInt = 100, *, include_seen: bool | None = None) -> pd.DataFrame:
        """`item, user, score, rank` for the users who are most likely to take each of `items`.

        The score is a user's activity times the chance that one of their picks is the item. Users who have it
        already are left out, as it is from their lists.
        """
        catalogue, indices = self.catalogue, self._known_items("items", items)
        lists = self._lister.audiences(indices.to(self.scorer.device), Limits(include_seen=include_seen), k)
        users = lists.items.cpu()
        rows, places = (users != NONE).nonzero().T
        columns = {
            "item": catalogue.items.take(indices[rows]),
            "user": catalogue.users.take(users[rows, places]),
            "score": lists.scores.cpu()[rows, places].numpy(),
            "rank": places.numpy() + 1,
        }
        return frame_of(columns)

    @_public
    def groups(self, history: Source | Interactions | None = None, **reader_options: Any) -> pd.DataFrame:
        """`group, user, ...`: every membership that was found; or the home of each user of a `history`."""
        memberships, scorer = self._memberships(), self.scorer
        if history is None:
            return table_frame(memberships, self.catalogue)
        names, query = self._history_query(history, reader_options)
        model = self.model
        assert query.histories is not None and isinstance(model, capabilities.FindsGroups)
        known = query.is_known.nonzero()[:, 0]
        if (homes := model.home_groups(scorer.as_input(model, query.histories[known]))) is None:
            raise UserError(f"{self.name} cannot place new users in its groups.")
        found = pd.Series(homes.cpu().numpy(), known.cpu().numpy(), dtype="Int64").reindex(range(len(names)))
        return pd.DataFrame({"group": found, "user": echoed(names, self.catalogue.users)})

    @_public
    def describe_groups(self, k: PositiveInt = 5) -> pd.DataFrame:
        """Each group's size, and the `k` items, attributes and tags that most set it apart, by lift."""
        return describe(self._memberships(), self.catalogue, self.model.sizes.has_times, k)

    @_public
    def update(
        self,
        rows: Source | Interactions | None = None,
        *,
        items: Source | None = None,
        users: Source | None = None,
        **reader_options: Any,
    ) -> "Recommender":
        """A new recommender that has taken in more `rows`, and the attributes of more `items` and `users`.

        It needs no training data, and leaves this one as it is. Dated rows stand at their own times, and
        others count as the latest. A dated row or a rating that the model already has changes nothing.
        """
        require(
            any(given is not None for given in (rows, items, users)), "update needs rows, items or users."
        )
        reader_options.setdefault("ordered", self.catalogue.log.is_ordered)
        data = read_additions(rows, self.catalogue, items=items, users=users, **reader_options)
        return Recommender(self.name, *updating.updated(self.scorer, self.catalogue, data))

    @_public
    def factors(self) -> dict[str, pd.DataFrame]:
        """The tables that `export` writes, by name."""
        return {
            name: table_frame(table, self.catalogue)
            for name, table in exporting.tables(self.scorer, self.catalogue).items()
        }

    @_public
    def export(self, folder: Path | str, format: exporting.Format = "parquet") -> None:
        exporting.export(self.name, self.scorer, self.catalogue, Path(folder), format)

    @checked
    def save(self, folder: Path | str) -> None:
        saving.save(self.name, self.scorer, self.catalogue, Path(folder))

    def in_user_units(self, scores: Tensor) -> Tensor:
        """Ratings on the user's scale and within it. Intensities stay as they are."""
        scale = self.catalogue.scale
        return (
            scale.unstandardize(scores).clamp(scale.low, scale.high).float()
            if self.model.scores_ratings
            else scores
        )

    def _history_query(
        self, given: Source | Interactions, reader_options: dict[str, Any]
    ) -> tuple[list[str], Query]:
        catalogue = self.catalogue
        reader_options.setdefault("ordered", catalogue.log.is_ordered)
        data = (
            given
            if isinstance(given, Interactions)
            else read_history(given, catalogue.items, target=catalogue.log.kinds, **reader_options)
        )
        if self.model.scores_ratings:
            require_on_scale(data.rows, catalogue.scale)
        users, histories = joined_histories(data, catalogue)
        device = self.scorer.device
        return list(data.users.texts), self.scorer.query(users.to(device), histories.to(device))

    def _known_items(self, argument: str, given: Any) -> Tensor:
        found = self.catalogue.items.find(ids := as_ids(argument, given))
        for place in (found == UNKNOWN).nonzero()[:1, 0].tolist():
            raise UserError(f"The item {ids[place]!r} was not in training.")
        return found

    def _completed(self, frame: pd.DataFrame, lists: Lists, limits: Limits, users: Any) -> pd.DataFrame:
        """Under `keep_all`, with the candidates that the model does not know."""
        if not limits.keep_all:
            return frame
        rows = (lists.items != NONE).nonzero()[:, 0].cpu().numpy()
        return with_unknown_items(
            frame, rows, limits.unknown_candidates(self.catalogue.items), users, self.catalogue
        )

    def _find_users(self, names: Iterable[Any]) -> Tensor:
        return upload(self.catalogue.users.find(names), self.scorer.device)

    def _memberships(self) -> Table:
        table = capabilities.groups(self.model)
        if table is None:
            raise UserError(f"{self.name} finds no groups. {capabilities.MODELS_WITH_GROUPS} do.")
        return table

    def _shown(self, scores: Tensor, rank_by: RankBy | None) -> Tensor:
        is_rating = rank_by == "rating" or (rank_by and self.scorer.exposure is None)
        return self.in_user_units(scores) if is_rating else scores

    def _frame(self, lists: Lists, rank_by: RankBy | None = None, **labels: Any) -> pd.DataFrame:
        """One row per listed item. Of the per-list `labels`, the first leads and the others follow `rank`."""
        catalogue = self.catalogue
        items, scores = (part.numpy() for part in fetched(lists.items, self._shown(lists.scores, rank_by)))
        rows, places = listed = (items != NONE).nonzero()
        own = {
            "item": catalogue.items.take(items[listed]),
            "score": scores[listed],
            "rank": places + 1,
        }
        columns = [(name, values[rows]) for name, values in labels.items() if name != "source"]
        if "source" in labels:
            codes = with_new_items(labels["source"][rows], catalogue.is_new_item[items[listed]])
            columns.append(("source", source_column(codes)))
        titles = {} if catalogue.titles is None else {"title": catalogue.title_column.take(items[listed])}
        return frame_of(dict(columns[:1]) | own | dict(columns[1:]) | titles)

    def _reasons(self, query: Query, lists: Lists, rank_by: RankBy, count: int) -> dict[str, Any]:
        count = min(count, self.scorer.n_items)
        reasons = torch.full((*lists.items.shape, count), NONE, device=self.scorer.device)
        if self.model.takes_every_kind and (events := query.histories and query.histories.with_repeats):
            # An item that was only viewed can be a reason too.
            query = replace(query, histories=replace(events.merged(True)[0], with_repeats=events))
        rows = query.is_known.nonzero()[:, 0]
        reasons[rows] = contributors(self.scorer.chain(rank_by), query[rows], lists.items[rows], count)
        return {
            f"because_{place + 1}": pd.Series(pd.array(self.catalogue.items.take(items))).mask(
                (items == NONE).numpy()
            )
            for place, items in enumerate(reasons[lists.items != NONE].cpu().T)
        }


@checked
@full_precision()
def load(folder: Path | str, device: torch.device | str = "cpu") -> Recommender:
    """Open a saved model, or the model of a run folder."""
    return Recommender(*saving.load(Path(folder))).to(device)
