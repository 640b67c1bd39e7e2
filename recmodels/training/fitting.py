"""Turns data into a trained `Recommender`: the model, its baselines, and the model that orders its lists.

A rating model predicts how much a user would like an item, but not whether they would choose it. So a model
of implicit feedback (a *click model*) is trained beside it to order its lists. That is its *exposure model*.

A `plan` is a model's name, class (its `family`) and settings. A `Fold` is one split of the data, ready for
training, and its `catalogue` holds the ids, attributes and event log that serving needs. A *side table* is
any input besides the interactions, such as tags. `earlier` holds the trained models of a warm start.

In `TrainingData`, `events` holds the interactions of the kinds that are predicted (the *target* kinds), with
repeats and raw values. `rows` reduces them to one for each user-item pair, and `all_events` has every kind.
"""

import logging
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import pandas as pd
import torch

from recmodels.arguments import checked
from recmodels.data.content import item_content
from recmodels.data.events import latest_per_pair
from recmodels.data.ids import Ids
from recmodels.data.indexed import Kinds, Rows, TrainingData
from recmodels.data.interactions import Interactions
from recmodels.data.io.reading import Source, read
from recmodels.data.preparation import Fold, folds, with_validation
from recmodels.errors import require
from recmodels.models.base import Model
from recmodels.models.bias import BiasSettings
from recmodels.models.capabilities import StartsWarm, TakesUpdates, item_vectors
from recmodels.models.earlier import Earlier
from recmodels.models.exposure import exposure_recipe
from recmodels.models.registry import Recipe, recipe
from recmodels.ops.cooperation import cooperating, from_first_process, n_cooperating
from recmodels.ops.determinism import deterministic
from recmodels.ops.devices import choose_device, retry_with_smaller_tiles
from recmodels.ops.memory import CPU, free_bytes
from recmodels.ops.precision import full_precision
from recmodels.ops.shards import alone, any_process, process_count, process_rank, wait_for_all
from recmodels.serving.recommender import Recommender, load
from recmodels.serving.scorer import Scorer
from recmodels.timing import phase
from recmodels.training.loop import Loop, train
from recmodels.training.settings import TrainerSettings
from recmodels.training.warm_start import count_left_out, earlier_models, with_architecture_of

log = logging.getLogger(__name__)

ExposureChoice = str | Mapping[str, Any]  # a model's name, or its settings with an optional `name`

_EXPOSURE_BYTES_PER_ROW = 250  # an estimate of the memory at the peak of an exposure model's fit

# These complete the sentence "MODEL does not learn from the ...".
_SIDE_TABLE_NAMES = {
    "tags": "tags (data.tags_path)",
    "genome": "genome (data.genome_path)",
    "trust": "trust links (data.trust_path)",
    "events": "browsed rows (data.events_path)",  # a table of browsed or saved items, not the interactions
    "attributes": "attributes. Filters use them, and hybrid and ials place new items by them",
}
_MISSING_DATA_MESSAGES = {
    "ratings": "This model needs ratings, and the data has no rating column. "
    "For clicks, use hybrid, ease, ials, dpf, dgd or popular.",
    "times": "This model needs a time column, and the data has none. "
    "Add one, or set data.ordered=true if the rows are in order; "
    "dpf, tucker and dgd can also take model.periods=1.",
    "tags": "This model needs tags. Set data.tags_path, or pass tags= to recmodels.read.",
    "trust": "This model needs trust links. Set data.trust_path, or pass trust= to recmodels.read.",
}


@checked
@full_precision()
def fit(
    model: str | type[Model],
    data: Source | Interactions,
    /,
    *,
    validation: Source | Interactions | None = None,
    init: Recommender | Path | str | None = None,
    repeats: bool = False,
    seed: int = 0,
    exposure: ExposureChoice = "auto",
    device: torch.device | str = "auto",
    trainer: Mapping[str, Any] | None = None,
    progress: bool = False,
    **settings: Any,
) -> Recommender:
    """Train a model on every row of `data`. This writes no files, and changes no global setting.

    Args:
        model: A built-in model's name, such as "svdpp", or the class of a model of your own.
        data: What `read` returns, or anything that it reads, such as a path or a DataFrame.
        validation: Held-out rows, on which `val/rmse` and `val/mae`, or `val/ndcg@10`, are logged each epoch.
        init: A trained model, or its folder, to start from. The fit is then shorter, and the new factors stay
            comparable with the old ones.
        repeats: Whether to also learn, test and list the items that a user already has.
        seed: On one machine, the same seed gives the same model. On a GPU that needs
            `trainer={"deterministic": True}`; see docs/gpu.md.
        exposure: The click model that orders a rating model's lists. Give its name, "none", or its settings,
            as in `{"rank": 64}`. Settings are for the model "hybrid" unless they have another `name`.
        device: "auto", "cpu", "cuda" or "cuda:N".
        trainer: Options of `lightning.Trainer`, such as `callbacks`, `logger` and `max_epochs`.
        progress: Whether to show a progress bar for each stage of training.
        **settings: The model's own settings, such as `rank=32`.

    Returns:
        The trained model, which takes and returns your own user and item ids.

    Example:
        >>> import recmodels
        >>> data = recmodels.generate(users=30, items=20, ratings=200)
        >>> model = recmodels.fit("svdpp", data, rank=4, epochs=5, exposure="none")
        >>> model.recommend([1], k=3)["rank"].tolist()
        [1, 2, 3]
    """
    plan = recipe(model, **settings)
    loop = Loop(seed, TrainerSettings(**(trainer or {})), progress)
    loop.trainer.check_gradient_options(plan, exposure_recipe(exposure))
    data = _as_interactions(data)
    initial = None if init is None else load_initial_model(plan, init, data)
    initial_catalogue = initial.catalogue if initial else None
    # `ancestor` tells the fold which rows the initial model has learned, so that none is validated on.
    # `every_kind` is for models that also learn from kinds of event that they do not predict, such as views.
    fold = next(
        folds(data, ancestor=initial_catalogue, repeats=repeats, every_kind=plan.family.takes_every_kind)
    )
    check_needs(plan, fold, data)
    if validation is not None:
        fold = with_validation(fold, _as_interactions(validation, data.kinds))
    earlier = earlier_models(initial, fold) if initial else None
    del initial, initial_catalogue  # What `earlier` does not hold would only take memory from this fit.
    return fit_to_serve(plan, fold, loop, choose_device(device), exposure, earlier)


def fit_to_serve(
    plan: Recipe,
    fold: Fold,
    loop: Loop,
    device: torch.device,
    exposure: ExposureChoice,
    earlier: Mapping[str, Earlier] | None = None,
) -> Recommender:
    """Call `fit_fold`, and then add the users and items that have attributes but no training rows.

    If the GPU runs out of memory, this starts again and works in smaller blocks, called tiles.
    """

    def attempt() -> Recommender:
        recommender = fit_fold(plan, fold, loop, device, exposure, earlier)
        with deterministic(recommender.scorer.device) if loop.trainer.deterministic else nullcontext():
            return _with_cold_users_and_items(recommender, fold)

    return retry_with_smaller_tiles(attempt)


def fit_fold(
    plan: Recipe,
    fold: Fold,
    loop: Loop,
    device: torch.device,
    exposure: ExposureChoice = "auto",
    earlier: Mapping[str, Earlier] | None = None,
) -> Recommender:
    """Train a model on a fold's training rows, along with its baselines and any exposure model.

    Args:
        plan: The model's class and settings.
        fold: The prepared data.
        loop: How the stages are run, logged and checkpointed.
        device: Where this process computes.
        exposure: The exposure model, as for `fit`. Only a rating model gets one.
        earlier: The models to start from, under the keys "model" and "exposure".
    """
    exposure_plan = exposure_recipe(exposure)
    earlier = earlier or {}
    check_needs(plan, fold)
    if exposure_plan and exposure_plan.needs:
        check_needs(exposure_plan, fold)
    is_distributed = process_count() > 1
    is_first = process_rank() == 0
    side_tables = _used_side_tables(plan, exposure_plan, fold)
    if is_first:
        for note in (*fold.notes, *_side_table_notes(plan.name, side_tables, fold)):
            log.info(note)

    data = fold.training
    if "text" in side_tables:
        data = replace(data, content=item_content(fold.catalogue, data.n_items))
    # With several processes the whole data stays on the host, and each device gets only its process's shard.
    data_device = CPU if is_distributed else device
    data = data.to(data_device)
    validation = _rows_to(fold.validation, data_device)
    start = earlier.get("model")
    if start:
        plan = with_architecture_of(plan, start.model)
    with phase(f"training {plan.name}"):
        # The epochs run on `step_device`, even if the data is on the host.
        model = loop.train(
            plan, data, validation, earlier=start.to(data_device) if start else None, step_device=device
        )

    # The other models, and serving, need all the rows. If every device has room for them, the processes
    # divide the work. Otherwise the first process does it alone, on the host.
    lacks_room = device != CPU and _EXPOSURE_BYTES_PER_ROW * len(data.rows) >= free_bytes(device)
    cooperates = is_distributed and not any_process([lacks_room], device)[0]
    if cooperates:
        data = data.to(device)
        validation = _rows_to(validation, device)
    # For a click model, the values of a user's repeated events on an item add up.
    catalogue = fold.catalogue if model.scores_ratings else fold.catalogue.for_clicks()
    if model.scores_ratings:
        data = _with_latest_ratings(data)
    with alone():  # In this block each process trains as if it were the only one, unless `cooperating`.
        parts = {"model": model.to(data.device)} | _train_baselines(plan, model, loop, data)
        if model.scores_ratings and exposure_plan and (is_first or cooperates):
            with phase(f"training {exposure_plan.name} as the exposure"), cooperating(cooperates):
                start = earlier.get("exposure")
                parts["exposure"] = _train_exposure(exposure_plan, loop, data, validation, start)
    wait_for_all(device)

    recommender = Recommender(plan.name, Scorer(data.scale, **parts), catalogue)
    # Each model's buffer of user histories is filled from the event log, so that saving can leave it out.
    for _, buffer, histories in recommender.scorer.history_views(recommender.catalogue):
        buffer.keep(histories)
    return recommender


def load_initial_model(plan: Recipe, init: Recommender | Path | str, data: Interactions) -> Recommender:
    """Return the model that `init` names, after checking that `plan` can start from it."""
    initial = init if isinstance(init, Recommender) else load(Path(init).expanduser())
    require(
        issubclass(plan.family, StartsWarm),
        f"{plan.name} has no factors to start from. Train it without init.",
    )
    with_architecture_of(plan, initial.model)  # This raises an error if their settings conflict.
    n_users, n_items = count_left_out(initial.catalogue, data)
    if n_users or n_items:
        log.warning(
            "The data leaves out %d users and %d items of init, and the new model will not know them. "
            "init= needs all the rows; to add only new ones to a model, use update.",
            n_users,
            n_items,
        )
    return initial


def check_needs(plan: Recipe, fold: Fold, source: Interactions | None = None) -> None:
    """Raise an error if the fold lacks something that the model needs, such as ratings or times.

    Given the `source` of the fold, the error also names any unused column that could be what is missing.
    """
    data = fold.training
    # If all rows have the same time, only the event log keeps it. That is enough, as one time period.
    times = fold.catalogue.log.events.times if data.rows.times is None else data.rows.times
    available = {"ratings": data.rows.ratings, "times": times, "tags": data.tags, "trust": data.trust}
    for need in sorted(plan.needs):
        hint = source.hint(need.removesuffix("s")) if source and need in ("ratings", "times") else ""
        require(available[need] is not None, f"{_MISSING_DATA_MESSAGES[need]} {hint}".strip())
    if plan.family.learns_from == "clicks" and data.events.ratings is not None:
        require(
            (data.events.ratings > 0).any(),
            f"{plan.name} learns from clicks, and no row has a value above 0. "
            "If every row is a click, ignore that column with data.columns.rating=null.",
        )


def _as_interactions(data: Source | Interactions, kinds: Kinds | None = None) -> Interactions:
    return data if isinstance(data, Interactions) else read(data, target=kinds)


def _rows_to(rows: Rows | None, device: torch.device) -> Rows | None:
    return rows.to(device) if rows else rows


def _with_latest_ratings(data: TrainingData) -> TrainingData:
    """Keep each pair's latest rating, so that the click models see what the rating model was trained on."""
    # The full log is kept too if repeats are predicted, or if events have kinds such as view and buy.
    all_events = data.all_events if data.repeats or data.kinds else None
    latest = latest_per_pair(data.events)
    # With `adds_repeats` off, a pair's latest value counts instead of the sum of its values.
    return replace(data, events=latest, events_of_every_kind=all_events, adds_repeats=False)


@phase("training the baselines")
def _train_baselines(plan: Recipe, model: Model, loop: Loop, data: TrainingData) -> dict[str, Model]:
    """Return the baselines by name. They are also the fallbacks for unknown users and items."""
    baselines = {"popular": train(recipe("popular"), data)}
    if data.rows.times is not None:
        baselines["trending"] = train(recipe("trending"), data)
    if model.scores_ratings:
        bias = recipe("bias")
        # The model can be its own baseline, unless a limit on epochs or time cut it short.
        all_epochs = cast(BiasSettings, bias.settings).epochs
        is_baseline = plan == bias and loop.done["bias"].epochs == all_epochs
        baselines["bias"] = deepcopy(model) if is_baseline else train(bias, data)
    return baselines


def _train_exposure(
    plan: Recipe, loop: Loop, data: TrainingData, validation: Rows | None, earlier: Earlier | None
) -> Model:
    if earlier and type(earlier.model) is plan.family:
        earlier = earlier.to(data.device)
        plan = with_architecture_of(plan, earlier.model)
    else:
        earlier = None  # An exposure model of another family is of no use, and this one starts afresh.
    model = loop.train(plan, data, validation, role="exposure", earlier=earlier)
    if n_cooperating() > 1:  # A GPU adds in no fixed order, so the processes' models differ a little.
        model.load_state_dict(from_first_process(model.state_dict()))
    return model


def _with_cold_users_and_items(recommender: Recommender, fold: Fold) -> Recommender:
    """Give factors to the users and items that have attributes or titles, but no training rows."""
    model = recommender.model
    parts = recommender.scorer.parts().values()
    takes_updates = all(isinstance(part, TakesUpdates) for part in parts)
    reads_text = any("text" in part.settings.side_tables for part in parts)
    if not takes_updates or not (reads_text or item_vectors(model) is not None):
        return recommender

    catalogue = fold.catalogue
    users = _if_it_has_new_ids(catalogue.user_attributes, catalogue.users.strings[: model.sizes.users])
    items = _if_it_has_new_ids(catalogue.item_attributes, catalogue.items.strings)
    has_new_titles = (
        reads_text and fold.titles is not None and not fold.titles["item"].isin(catalogue.items.strings).all()
    )
    if users is None and items is None and not has_new_titles:
        return recommender

    no_rows = Rows(*torch.zeros(2, 0, dtype=torch.int64))
    side_data = Interactions(
        Ids([]), Ids([]), no_rows, titles=fold.titles, user_attributes=users, item_attributes=items
    )
    larger = recommender.update(side_data)
    n_new_users = larger.model.sizes.users - model.sizes.users
    n_new_items = larger.model.sizes.items - model.sizes.items
    log.info("Placed by their attributes alone: %d users and %d items", n_new_users, n_new_items)
    return larger


def _if_it_has_new_ids(attributes: pd.DataFrame | None, known_ids: pd.Index) -> pd.DataFrame | None:
    if attributes is None or attributes.index.isin(known_ids).all():
        return None
    return attributes


def _used_side_tables(plan: Recipe, exposure_plan: Recipe | None, fold: Fold) -> set[str]:
    """Return the names of the side tables that the model, or its exposure model, learns from."""
    has_ratings_or_counts = fold.catalogue.has_values
    is_rating_model = plan.family.learns_from != "clicks" and has_ratings_or_counts
    if exposure_plan and is_rating_model:
        return plan.settings.side_tables | exposure_plan.settings.side_tables
    return plan.settings.side_tables


def _side_table_notes(model_name: str, used_tables: set[str], fold: Fold) -> Iterator[str]:
    """Yield notes on how much of each side table training uses, or that it does not use it."""
    unpredicted_kinds = fold.training.kinds.others
    if unpredicted_kinds and "events" not in used_tables and "events" not in fold.side_notes:
        yield f"{model_name} learns only from the target kinds of event. hybrid learns from all."
    for table, notes in fold.side_notes.items():
        is_used = table in used_tables
        if is_used or table == "attributes":  # The attributes' types matter to filters too.
            yield from notes
        if not is_used:
            yield f"{model_name} does not learn from the {_SIDE_TABLE_NAMES[table]}."
