"""From data to a Recommender."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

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
from recmodels.training.warm_start import earlier_models, in_step_with, left_out

log = logging.getLogger(__name__)

Exposure = str | Mapping[str, Any]
_BYTES_PER_ROW = 250  # at the peak of an exposure model's fit
_SIDE_TABLES = {
    "tags": "tags (data.tags_path)",
    "genome": "genome (data.genome_path)",
    "trust": "trust links (data.trust_path)",
    "events": "browsed rows (data.events_path)",
    "attributes": "attributes. Filters use them, and hybrid and ials place new items by them",
}
_REMEDIES = {
    "ratings": "needs ratings, and the data has no rating column. "
    "For clicks, use hybrid, ease, ials, dpf, dgd or popular.",
    "times": "needs a time column, and the data has none. "
    "Add one, or set data.ordered=true if the rows are in order; "
    "dpf, tucker and dgd can also take model.periods=1.",
    "tags": "needs tags. Set data.tags_path, or pass tags= to recmodels.read.",
    "trust": "needs trust links. Set data.trust_path, or pass trust= to recmodels.read.",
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
    exposure: Exposure = "auto",
    device: torch.device | str = "auto",
    trainer: Mapping[str, Any] | None = None,
    progress: bool = False,
    **settings: Any,
) -> Recommender:
    """Train a model on every row of `data`. It writes no files, and changes no global setting.

    Args:
        model: A preset's name, such as "svdpp", or the class of a model of your own.
        data: What `read` returns, or anything that it reads.
        validation: Other rows, on which `val/rmse` and `val/mae`, or `val/ndcg@10`, are logged each epoch.
        init: A trained model, or its folder, to start from. The fit is shorter, and keeps its coordinates.
        repeats: Learn, test and list the items that a user already has, too.
        seed: On one machine, the same seed gives the same model. On a GPU that needs
            `trainer={"deterministic": True}`; see docs/gpu.md.
        exposure: The click model that orders a rating model's lists, by name; or the settings of the
            default, as in `{"rank": 64}`, with any other's `name`.
        device: auto, cpu, cuda or cuda:N.
        trainer: Options of `lightning.Trainer`, such as `callbacks`, `logger` and `max_epochs`.
        progress: Show a bar for each stage.
        settings: The model's own, such as `rank=32`.

    >>> model = recmodels.fit("svdpp", "ratings.csv", rank=32)
    """
    plan, loop = recipe(model, **settings), Loop(seed, TrainerSettings(**trainer or {}), progress)
    loop.trainer.check_use(plan, exposure_recipe(exposure))  # a mistake should not wait for the training
    data = _read(data)
    ancestor = None if init is None else starting_model(plan, init, data)
    known = ancestor.catalogue if ancestor else None
    fold = next(folds(data, ancestor=known, repeats=repeats, every_kind=plan.family.takes_every_kind))
    check_needs(plan, fold, data)
    fold = fold if validation is None else with_validation(fold, _read(validation, data.kinds))
    start = earlier_models(ancestor, fold) if ancestor else None
    del ancestor, known  # the rest of it would take room from this fit
    return fit_to_serve(plan, fold, loop, choose_device(device), exposure, start)


def fit_to_serve(
    plan: Recipe,
    fold: Fold,
    loop: Loop,
    device: torch.device,
    exposure: Exposure,
    earlier: Mapping[str, Earlier] | None = None,
) -> Recommender:
    """`fit_fold`, in tiles that fit the device, and with the users and items that have only attributes."""

    def attempt() -> Recommender:
        recommender = fit_fold(plan, fold, loop, device, exposure, earlier)
        with deterministic(recommender.scorer.device) if loop.trainer.deterministic else nullcontext():
            return _with_newcomers(recommender, fold)

    return retry_with_smaller_tiles(attempt)


def starting_model(plan: Recipe, init: Recommender | Path | str, data: Interactions) -> Recommender:
    start = init if isinstance(init, Recommender) else load(Path(init).expanduser())
    require(
        issubclass(plan.family, StartsWarm),
        f"{plan.name} has no factors to start from. Train it without init.",
    )
    in_step_with(plan, start.model)
    n_users, n_items = left_out(start.catalogue, data)
    if n_users or n_items:
        log.warning(
            "The data leaves out %d users and %d items of init, and the new model will not know them. "
            "init= needs all the rows; to add only new ones to a model, use update.",
            n_users,
            n_items,
        )
    return start


def _with_newcomers(recommender: Recommender, fold: Fold) -> Recommender:
    """Give factors to the users and items that have attributes and no training row."""
    known, model = fold.catalogue, recommender.model
    takes_updates = all(isinstance(part, TakesUpdates) for part in recommender.scorer.parts().values())
    reads_text = any("text" in part.settings.side_tables for part in recommender.scorer.parts().values())
    if not takes_updates or not (reads_text or item_vectors(model) is not None):
        return recommender
    users, items = (
        table if table is not None and not table.index.isin(ids).all() else None
        for table, ids in (
            (known.user_attributes, known.users.texts[: model.sizes.users]),
            (known.item_attributes, known.items.texts),
        )
    )
    has_new_titles = (
        reads_text and fold.titles is not None and not fold.titles["item"].isin(known.items.texts).all()
    )
    if users is None and items is None and not has_new_titles:
        return recommender
    nobody = Ids([]), Ids([]), Rows(*torch.zeros(2, 0, dtype=torch.int64))
    larger = recommender.update(
        Interactions(*nobody, titles=fold.titles, user_attributes=users, item_attributes=items)
    )
    added = larger.model.sizes.users - model.sizes.users, larger.model.sizes.items - model.sizes.items
    log.info("Placed by their attributes alone: %d users and %d items", *added)
    return larger


def _read(data: Source | Interactions, kinds: Kinds | None = None) -> Interactions:
    return data if isinstance(data, Interactions) else read(data, target=kinds)


def check_needs(plan: Recipe, fold: Fold, source: Interactions | None = None) -> None:
    """The `source` of the fold can name the unused columns that could be what is missing."""
    data = fold.training
    # One time on every row will do: it makes one period.
    times = fold.catalogue.log.events.times if data.rows.times is None else data.rows.times
    present = {"ratings": data.rows.ratings, "times": times, "tags": data.tags, "trust": data.trust}
    for need in sorted(plan.needs):
        hint = source.hint(need.removesuffix("s")) if source and need in ("ratings", "times") else ""
        require(present[need] is not None, f"This model {_REMEDIES[need]} {hint}".strip())
    require(
        plan.family.learns_from != "clicks" or data.events.ratings is None or (data.events.ratings > 0).any(),
        f"{plan.name} learns from clicks, and no row has a value above 0. "
        "If every row is a click, ignore that column with data.columns.rating=null.",
    )


def fit_fold(
    plan: Recipe,
    fold: Fold,
    loop: Loop,
    device: torch.device,
    exposure: Exposure = "auto",
    earlier: Mapping[str, Earlier] | None = None,
) -> Recommender:
    """Train the model and, beside it, its fallbacks and the exposure model that orders its lists.

    `earlier` is from `earlier_models`, for a warm start.
    """
    beside, earlier = exposure_recipe(exposure), earlier or {}
    check_needs(plan, fold)
    if beside and beside.needs:
        check_needs(beside, fold)
    is_shared, is_first = process_count() > 1, process_rank() == 0
    if is_first:
        for note in (*fold.notes, *_side_notes(plan, beside, fold)):
            log.info(note)
    # Among several processes the whole data stays on the host, and a device gets only its process's share.
    home = CPU if is_shared else device
    data = fold.training
    if "text" in _used_tables(plan, beside, fold):
        data = replace(data, content=item_content(fold.catalogue, data.n_items))
    data, validation = data.to(home), fold.validation and fold.validation.to(home)
    if start := earlier.get("model"):
        plan = in_step_with(plan, start.model)
    with phase(f"training {plan.name}"):
        model = loop.train(plan, data, validation, earlier=start and start.to(home), steps_on=device)

    # What follows, and serving, needs all the rows. If every device has room for them, the processes divide
    # the work. Otherwise the first does it on the host.
    lacks_room = device != CPU and _BYTES_PER_ROW * len(data.rows) >= free_bytes(device)
    cooperates = is_shared and not any_process([lacks_room], device)[0]
    if cooperates:
        data, validation = data.to(device), validation and validation.to(device)
    catalogue = fold.catalogue if model.scores_ratings else fold.catalogue.for_clicks()
    if model.scores_ratings:  # a later rating replaces an earlier one, for the click models beside it too
        every = data.all_events if data.repeats or data.kinds else None
        data = replace(data, events=latest_per_pair(data.events), with_other_events=every, adds_repeats=False)
    with alone():
        parts = {"model": model.to(data.device)} | _baselines(plan, model, loop, data)
        if model.scores_ratings and beside and (is_first or cooperates):
            with phase(f"training {beside.name} as the exposure"), cooperating(cooperates):
                parts["exposure"] = _exposure(beside, loop, data, validation, earlier.get("exposure"))
    wait_for_all(device)
    recommender = Recommender(plan.name, Scorer(data.scale, **parts), catalogue)
    # Each model takes its histories from the log, so that a save can leave them out and rebuild them.
    for _, buffer, view in recommender.scorer.history_views(recommender.catalogue):
        buffer.keep(view)
    return recommender


@phase("training the baselines")
def _baselines(plan: Recipe, model: Model, loop: Loop, data: TrainingData) -> dict[str, Model]:
    """By role. They also serve as the fallbacks for unknown users and items."""
    parts = {"popular": train(recipe("popular"), data)}
    if data.rows.times is not None:
        parts["trending"] = train(recipe("trending"), data)
    if model.scores_ratings:
        bias = recipe("bias")
        # The model can be its own baseline, unless a limit on epochs or time cut it short.
        is_baseline = plan == bias and loop.done["bias"].epochs == bias.settings.epochs
        parts["bias"] = deepcopy(model) if is_baseline else train(bias, data)
    return parts


def _exposure(
    plan: Recipe, loop: Loop, data: TrainingData, validation: Rows | None, earlier: Earlier | None
) -> Model:
    earlier = earlier.to(data.device) if earlier and type(earlier.model) is plan.family else None
    plan = in_step_with(plan, earlier.model) if earlier else plan
    model = loop.train(plan, data, validation, role="exposure", earlier=earlier)
    if n_cooperating() > 1:  # a GPU adds in no fixed order, so the processes' models differ a little
        model.load_state_dict(from_first_process(model.state_dict()))
    return model


def _used_tables(plan: Recipe, exposure: Recipe | None, fold: Fold) -> set[str]:
    has_exposure = plan.family.learns_from != "clicks" and fold.catalogue.has_values
    return plan.settings.side_tables | (exposure.settings.side_tables if exposure and has_exposure else set())


def _side_notes(plan: Recipe, exposure: Recipe | None, fold: Fold) -> Iterator[str]:
    used = _used_tables(plan, exposure, fold)
    if fold.training.kinds.others and "events" not in used | fold.side_notes.keys():
        yield f"{plan.name} learns only from the target kinds of event. hybrid learns from all."
    for table, notes in fold.side_notes.items():
        is_used = table in used
        if is_used or table == "attributes":  # whose types matter to filters too
            yield from notes
        if not is_used:
            yield f"{plan.name} does not learn from the {_SIDE_TABLES[table]}."
