"""From a prepared fold to a Recommender."""

import logging
from collections.abc import Mapping
from typing import Any, Literal

import torch

from recmodels.arguments import checked
from recmodels.data.interactions import Interactions
from recmodels.data.io.reading import Source, read
from recmodels.data.preparation import Fold, folds
from recmodels.errors import require
from recmodels.models.base import Model
from recmodels.models.bias import Bias
from recmodels.models.popular import Popular
from recmodels.models.presets import build
from recmodels.ops.devices import choose_device, shrinking_tiles
from recmodels.ops.precision import full_precision
from recmodels.serving.recommender import Recommender
from recmodels.serving.scorer import Scorer
from recmodels.training.loop import Loop, check_needs

log = logging.getLogger(__name__)

Exposure = Literal["auto", "ease", "ials", "popular", "none"]
EASE_ITEM_LIMIT = 30_000  # past this, the items that EASE can use as sources are too small a part


@checked
@full_precision()
def fit(
    name: str,
    data: Source | Interactions,
    /,
    *,
    seed: int = 0,
    exposure: Exposure = "auto",
    device: torch.device | str = "auto",
    trainer: Mapping[str, Any] | None = None,
    progress: bool = False,
    **settings: Any,
) -> Recommender:
    """Train the model called `name` on every row of `data`, on the GPU if there is one. Writes no files.

    `settings` are the model's own, such as `rank=32`; `trainer` holds options of `lightning.Trainer`.
    """
    model = build(name, **settings)
    fold = next(folds(data if isinstance(data, Interactions) else read(data)))
    loop = Loop(seed, trainer or {}, progress)
    return shrinking_tiles(lambda: fit_fold(name, model, fold, loop, choose_device(device), exposure))


def fit_fold(
    name: str, model: Model, fold: Fold, loop: Loop, device: torch.device, exposure: Exposure = "auto"
) -> Recommender:
    """Train the model and, beside it, its fallbacks and the exposure model that orders its lists."""
    check_needs(model, fold.training)
    for note in fold.notes:
        log.info(note)
    data, validation = fold.training.to(device), fold.validation and fold.validation.to(device)
    clicks = data.clicks()
    rates = model.predicts_ratings(data)
    require(
        rates or len(clicks.rows),
        f"{name} learns from clicks, and no row has a value above 0. "
        "If every row is a click, ignore that column with data.columns.rating=null.",
    )
    clicks = clicks if len(clicks.rows) else data  # any rating still shows exposure
    loop.train(model, data if rates else clicks, validation)

    scorer = Scorer(model, Popular(), None, None, data.scale)
    quiet = Loop(loop.seed)
    quiet.train(scorer.popular, clicks)
    if model.scores_ratings:
        scorer.bias = Bias()
        quiet.train(scorer.bias, data)
        if exposure == "auto":
            exposure = "ease" if data.n_items <= EASE_ITEM_LIMIT else "ials"
        if exposure != "none":
            scorer.exposure = build(exposure)
            loop.train(scorer.exposure, clicks, role="exposure")
    return Recommender(name, scorer, fold.catalogue)
