"""The commands that use trained models. None of them loads Lightning or Hydra."""

import csv
import logging
import os
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
import torch.distributed as dist

from recmodels.cli.output import emit
from recmodels.data.interactions import Interactions
from recmodels.data.io.advice import advice_for
from recmodels.data.io.reading import read, read_history
from recmodels.data.io.writing import unescape_formula
from recmodels.errors import UserError, require
from recmodels.evaluation.comparison import compare_runs, plot_comparison
from recmodels.evaluation.report import evaluate
from recmodels.ops.compiled import one_request
from recmodels.ops.cooperation import cooperating
from recmodels.ops.devices import choose_device, named_device, retry_with_smaller_tiles
from recmodels.serving.recommender import Recommender, load
from recmodels.serving.saving import save

log = logging.getLogger(__name__)


@advice_for("command")
@one_request()
def execute(options: Namespace) -> None:
    if options.command == "compare":
        emit(_compare(options), options.output)
        return
    if (
        dist.is_available()
        and dist.is_torchelastic_launched()
        and options.command in ("recommend", "evaluate")
    ):
        _execute_together(options)
        return
    model = load(options.run, choose_device(options.device))
    if options.command == "export":
        model.export(options.folder, options.format)
        log.info("Exported to %s; export.json there gives the scoring formula.", options.folder)
    elif options.command == "update":
        _update(model, options)
    else:
        emit(retry_with_smaller_tiles(lambda: _TABLES[options.command](model, options)), options.output)


def _execute_together(options: Namespace) -> None:
    """Under torchrun, each process lists a shard of the users on its own device, and the first writes."""
    device = named_device(options.device)
    if device.type == "cuda":
        device = choose_device(f"cuda:{os.environ['LOCAL_RANK']}")
    model = load(options.run, device)
    dist.init_process_group("gloo")
    try:
        with cooperating():
            table = retry_with_smaller_tiles(lambda: _TABLES[options.command](model, options))
        if dist.get_rank() == 0:
            emit(table, options.output)
    finally:
        dist.destroy_process_group()


def _recommend(model: Recommender, options: Namespace) -> pd.DataFrame:
    shared: dict[str, Any] = {
        "k": options.k,
        "rank_by": options.rank_by,
        "candidates": options.candidates and Path(options.candidates),
        "exclude": options.exclude and Path(options.exclude),
        "include_seen": options.include_seen,
        "only_seen": options.only_seen,
        "new_items": options.new_items,
        "include_new": options.include_new,
        "where": options.where,
        "keep_all": options.keep_all,
        "max_per": options.max_per,
        "diversity": options.diversity,
    }
    if options.group is not None or options.all_groups:
        require(not options.explain, "--explain works for single users, not for groups.")
        members = None
        if options.group is not None:
            members = [
                unescape_formula(name.strip())
                for name in next(csv.reader([options.group]), [])
                if name.strip()
            ]
        return model.recommend_group(
            members,
            strategy=options.strategy,
            weights=options.weights and _numbers(options.weights),
            member_scores=options.member_scores,
            **shared,
        )
    require(not (options.weights or options.member_scores), "--weights and --member-scores are for --group.")
    if options.history:
        history = read_history(options.history, model.catalogue.items, **_reader_options(options, model))
        _report_dropped(history)
        return model.recommend_from_history(history, explain=options.explain, **shared)
    users = None if options.all else [unescape_formula(name) for name in options.user]
    return model.recommend(users, explain=options.explain, **shared)


def _similar(model: Recommender, options: Namespace) -> pd.DataFrame:
    items = None if options.all else [*map(unescape_formula, options.item)]
    names = "by", "where", "new_items", "include_new", "max_per", "diversity"
    chosen = {name: getattr(options, name) for name in names}
    return model.similar(items[0] if items and len(items) == 1 else items, options.k, **chosen)


def _numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise UserError(f"--weights takes numbers, as in 2,1,1, not {text!r}.") from None


def _groups(model: Recommender, options: Namespace) -> pd.DataFrame:
    if options.describe:
        return model.describe_groups()
    return model.groups(options.history, **_reader_options(options)) if options.history else model.groups()


def _update(model: Recommender, options: Namespace) -> None:
    output = Path(options.output)
    is_taken = f"{output} is not empty. An update leaves earlier models as they are, so choose a new folder."
    require(not output.exists() or (output.is_dir() and not any(output.iterdir())), is_taken)
    rows = options.rows and read(options.rows, **_reader_options(options, model))
    for note in rows.notes if rows else ():
        log.info(note)
    types = {"item_types": options.item_types, "user_types": options.user_types}
    newer = model.update(rows, items=options.items, users=options.users, **types)
    try:
        save(newer.name, newer.scorer, newer.catalogue, output, replaces=False)
    except FileExistsError:  # another update got there first
        raise UserError(is_taken) from None
    added = (
        len(getattr(newer.catalogue, side)) - len(getattr(model.catalogue, side))
        for side in ("users", "items")
    )
    log.info("Saved to %s, with %d new users and %d new items.", output, *added)


def _evaluate(model: Recommender, options: Namespace) -> pd.DataFrame:
    test = read(options.file, target=model.catalogue.log.kinds, **_reader_options(options))
    _report_dropped(test)
    metrics = evaluate(
        model, test, per_user=options.per_user, k=options.k or 10, relevant_from=options.relevant_from
    )
    return metrics if options.per_user else pd.DataFrame(metrics.items(), columns=["metric", "value"])


def _compare(options: Namespace) -> pd.DataFrame:
    table = compare_runs([Path(run) for run in options.run])
    if options.plot:
        plot_comparison(table, Path(options.plot))
        log.info("Plot: %s", options.plot)
    return table


def _report_dropped(data: Interactions) -> None:
    for note in data.notes:
        if note.lstrip().startswith("Dropped"):
            log.info("%s", note.strip())


def _reader_options(options: Namespace, joined_to: Recommender | None = None) -> dict[str, Any]:
    """Rows that are `joined_to` a model's log have its target kinds, and are in order if its own were."""
    columns: dict[str, int | str | None] = {}
    for choice in options.columns.split(",") if options.columns else ():
        role, equals, header = (part.strip() for part in choice.partition("="))
        require(equals, f"--columns takes ROLE=HEADER, as in user=Customer,item=SKU, not {choice!r}.")
        columns[role] = int(header) if header.isdecimal() else None if header == "null" else header
    names = "layout", "ordered", "time_format", "scale", "missing", "drop_invalid"
    given = {name: vars(options)[name] for name in names if vars(options).get(name)}
    known = joined_to.catalogue.log if joined_to else None
    inherited = {} if known is None else {"ordered": known.is_ordered, "target": known.kinds}
    return {"columns": columns} | inherited | given


_TABLES: dict[str, Callable[[Recommender, Namespace], pd.DataFrame]] = {
    "recommend": _recommend,
    "predict": lambda model, options: model.predict(options.pairs, **_reader_options(options)),
    "similar": _similar,
    "audience": lambda model, options: model.audience(
        [*map(unescape_formula, options.item)], options.k, include_seen=options.include_seen
    ),
    "groups": _groups,
    "evaluate": _evaluate,
}
