"""Carries out the commands that use a trained model. None of them imports Lightning or Hydra.

`options.run` is the folder of a training run. `--group` names users who are to get one list together, whereas
`groups` and `--all-groups` concern the groups of similar users that a model found. A model's
`catalogue` holds what it knows of its data: the ids of its users and items, and its event log.
"""

import csv
import logging
import os
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
import torch.distributed as dist

from recmodels.cli.output import write_result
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
from recmodels.ops.shards import end_process_group
from recmodels.serving.recommender import Recommender, load
from recmodels.serving.saving import save

log = logging.getLogger(__name__)

_READER_FLAGS = ("layout", "ordered", "time_format", "scale", "missing", "drop_invalid")


@advice_for("command")  # Errors about a file then suggest flags, and not config keys or keyword arguments.
@one_request()  # The process ends after one request, so only a large one repays the time to load Numba.
def execute(options: Namespace) -> None:
    """Run the command that the parsed arguments name."""
    if options.command == "compare":
        write_result(_compare(options), options.output)
        return
    is_under_torchrun = dist.is_available() and dist.is_torchelastic_launched()
    if is_under_torchrun and options.command in ("recommend", "evaluate"):
        _execute_distributed(options)
        return
    model = load(options.run, choose_device(options.device))
    if options.command == "export":
        model.export(options.folder, options.format)
        log.info("Exported to %s; export.json there gives the scoring formula.", options.folder)
    elif options.command == "update":
        _update(model, options)
    else:
        write_result(_result_table(model, options), options.output)


def _execute_distributed(options: Namespace) -> None:
    """Divide the users among torchrun's processes, each on its own device. Rank 0 writes the result."""
    device = named_device(options.device)
    if device.type == "cuda":
        device = choose_device(f"cuda:{os.environ['LOCAL_RANK']}")
    model = load(options.run, device)
    dist.init_process_group("gloo")
    try:
        with cooperating():  # This divides the work among the processes.
            table = _result_table(model, options)
        if dist.get_rank() == 0:
            write_result(table, options.output)
    finally:
        end_process_group()


def _result_table(model: Recommender, options: Namespace) -> pd.DataFrame:
    commands: dict[str, Callable[[Recommender, Namespace], pd.DataFrame]] = {
        "recommend": _recommend,
        "predict": _predict,
        "similar": _similar,
        "audience": _audience,
        "groups": _groups,
        "evaluate": _evaluate,
    }
    command = commands[options.command]
    # If the GPU runs out of memory, the command runs again on fewer rows at a time.
    return retry_with_smaller_tiles(lambda: command(model, options))


def _recommend(model: Recommender, options: Namespace) -> pd.DataFrame:
    list_options: dict[str, Any] = {
        "k": options.k,
        "rank_by": options.rank_by,
        "candidates": Path(options.candidates) if options.candidates else options.candidates,
        "exclude": Path(options.exclude) if options.exclude else options.exclude,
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
        return model.recommend_group(
            None if options.group is None else _parse_members(options.group),
            strategy=options.strategy,
            weights=_parse_weights(options.weights) if options.weights else options.weights,
            member_scores=options.member_scores,
            **list_options,
        )
    require(not (options.weights or options.member_scores), "--weights and --member-scores are for --group.")
    if options.history:
        reader_options = _reader_options(options, joined_to=model)
        history = read_history(options.history, model.catalogue.items, **reader_options)
        _log_dropped_rows(history)
        return model.recommend_from_history(history, explain=options.explain, **list_options)
    users = None if options.all else _unescape_ids(options.user)
    return model.recommend(users, explain=options.explain, **list_options)


def _predict(model: Recommender, options: Namespace) -> pd.DataFrame:
    return model.predict(options.pairs, **_reader_options(options))


def _similar(model: Recommender, options: Namespace) -> pd.DataFrame:
    items = None if options.all else _unescape_ids(options.item)
    return model.similar(
        items[0] if items and len(items) == 1 else items,  # A bare id gets no column `from_item`.
        options.k,
        by=options.by,
        where=options.where,
        new_items=options.new_items,
        include_new=options.include_new,
        max_per=options.max_per,
        diversity=options.diversity,
    )


def _audience(model: Recommender, options: Namespace) -> pd.DataFrame:
    return model.audience(_unescape_ids(options.item), options.k, include_seen=options.include_seen)


def _groups(model: Recommender, options: Namespace) -> pd.DataFrame:
    if options.describe:
        return model.describe_groups()
    if options.history:
        return model.groups(options.history, **_reader_options(options))
    return model.groups()


def _evaluate(model: Recommender, options: Namespace) -> pd.DataFrame:
    # Of the kinds of event in the file, such as view and buy, those that the model predicts are tested.
    test = read(options.file, target=model.catalogue.log.kinds, **_reader_options(options))
    _log_dropped_rows(test)
    result = evaluate(
        model, test, per_user=options.per_user, k=options.k or 10, relevant_from=options.relevant_from
    )
    if options.per_user:
        return result
    return pd.DataFrame(result.items(), columns=["metric", "value"])


def _update(model: Recommender, options: Namespace) -> None:
    output = Path(options.output)
    not_empty = f"{output} is not empty. An update leaves earlier models as they are, so choose a new folder."
    if output.exists():
        require(output.is_dir() and not any(output.iterdir()), not_empty)
    rows = options.rows
    if rows:
        rows = read(rows, **_reader_options(options, joined_to=model))
        for note in rows.notes:
            log.info(note)
    updated = model.update(
        rows,
        items=options.items,
        users=options.users,
        item_types=options.item_types,
        user_types=options.user_types,
    )
    try:
        save(updated.name, updated.scorer, updated.catalogue, output, overwrite=False)
    except FileExistsError:  # Another update got there first.
        raise UserError(not_empty) from None
    n_new_users = len(updated.catalogue.users) - len(model.catalogue.users)
    n_new_items = len(updated.catalogue.items) - len(model.catalogue.items)
    log.info("Saved to %s, with %d new users and %d new items.", output, n_new_users, n_new_items)


def _compare(options: Namespace) -> pd.DataFrame:
    table = compare_runs([Path(run) for run in options.run])
    if options.plot:
        plot_comparison(table, Path(options.plot))
        log.info("Plot: %s", options.plot)
    return table


def _unescape_ids(ids: list[str]) -> list[str]:
    """Accept ids as our CSV output has them, where one that looks like a formula starts with a quote."""
    return [unescape_formula(text) for text in ids]


def _parse_members(text: str) -> list[str]:
    """Read `--group` as a line of CSV, so that an id in quotes may hold a comma."""
    cells = next(csv.reader([text]), [])
    return _unescape_ids([cell.strip() for cell in cells if cell.strip()])


def _parse_weights(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise UserError(f"--weights takes numbers, as in 2,1,1, not {text!r}.") from None


def _parse_columns(text: str | None) -> dict[str, int | str | None]:
    """Return the header or the position that `--columns` gives for each role, such as user or item.

    None means that the file has no such column.
    """
    columns: dict[str, int | str | None] = {}
    if not text:
        return columns
    for assignment in text.split(","):
        role, equals, header = map(str.strip, assignment.partition("="))
        require(equals, f"--columns takes ROLE=HEADER, as in user=Customer,item=SKU, not {assignment!r}.")
        if header.isdecimal():
            columns[role] = int(header)
        else:
            columns[role] = None if header == "null" else header
    return columns


def _reader_options(options: Namespace, joined_to: Recommender | None = None) -> dict[str, Any]:
    """Return the arguments of `read` that the flags give.

    Rows that will be `joined_to` a model's event log are read as its rows were: the same kinds of event are
    the targets of prediction, and the order of the rows stands for time if it did there.
    """
    reader_options: dict[str, Any] = {"columns": _parse_columns(options.columns)}
    if joined_to:
        event_log = joined_to.catalogue.log
        reader_options |= {"ordered": event_log.is_ordered, "target": event_log.kinds}
    for name in _READER_FLAGS:
        value = getattr(options, name, None)  # `predict` has only some of these flags.
        if value:
            reader_options[name] = value
    return reader_options


def _log_dropped_rows(data: Interactions) -> None:
    for note in data.notes:
        if note.lstrip().startswith("Dropped"):
            log.info("%s", note.strip())
