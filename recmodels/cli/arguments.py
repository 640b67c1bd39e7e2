"""The commands, their flags and their help."""

import argparse
import re
from typing import Any

TRAIN_HELP = """\
usage: recmodels train [-m] [KEY=VALUE ...]

Train a model, test it, and save it in a run folder. With no arguments: svdpp on generated demo data.

  model=NAME            svdpp, hybrid, kmeans_svdpp, r_crbm, tag_r_crbm, dpf, tucker, dgd, wpa_fcm, ...
  model.SETTING=VALUE   such as model.rank=32
  exposure.SETTING=VALUE  of the hybrid that orders a rating model's lists; or exposure=ease, ials or none
  model.sources=[NAME]  further models whose scores the hybrid weighs; also exposure.sources
  data.path=FILE        your table of user, item[, rating][, time][, event]; or a MovieLens preset: data=ml-1m
  data.layout=KIND      rows, lists or matrix; also data.columns, data.missing and data.time_format
  data.ordered=true     the order of the rows is real: it breaks ties in time, or stands for time
  data.target=[KIND]    the kinds of event to predict, such as buy; the others are signals
  repeats=true          learn, test and list the items that a user already has, too
  data.test_path=FILE   also tags_path, genome_path, trust_path and events_path
  data.items_path=FILE  titles and attributes of items; also users_path
  data.item_types.COLUMN=TYPE  category, number, date, list or text; also user_types
  split=KIND            auto (by time, if there is any), random, temporal, user_temporal, last, kfold or none
  init=RUN              start from a trained run, on data that has grown
  refit=false           save the tested model, instead of training again on every row
  output_dir=FOLDER     by default a new folder in runs/; with resume=true, go on with a stopped run
  trainer.NAME=VALUE    Lightning's options, such as accelerator, devices and max_epochs
  seed=N
  experiment=NAME       one of the papers' studies
  -m model=a,b seed=0,1 a Hydra sweep: one run for each combination
  --cfg job             print every setting and stop
  --config-dir FOLDER   more presets, as in FOLDER/model/NAME.yaml
  --config-path RUN --config-name config   repeat a run

docs/settings.md lists every setting."""

TUNE_HELP = """\
usage: recmodels tune [KEY=VALUE ...]

Search a model's settings on the validation rows, and train the best ones as the run FOLDER/best.
It takes the keys of recmodels train. Settings that you give are where the search starts.

  trials=N              how many settings to try (default 20)
  objective=METRIC      by default val/rmse, or val/ndcg@10 for a click model
  fixed=[model.rank]    settings to leave as they are
  output_dir=FOLDER     repeat the command to go on with a stopped search"""


def _column_types(text: str) -> dict[str, str]:
    """A comma starts another column only where a name and = follow, since a date's pattern may hold one."""
    pairs = [part.partition("=") for part in re.split(r",(?=[^,=]+=)", text)]
    return {column.strip(): kind.strip() for column, _, kind in pairs}


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(prog="recmodels", description="Train recommender models, and use them.")
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands.add_parser("train", help="train, test and save a model")
    commands.add_parser("tune", help="search a model's settings, and train the best")
    summary = "check and time this machine's devices"
    commands.add_parser("doctor", help=summary, description=summary)

    def command(
        name: str, summary: str, *, runs: str | None = None, prints: bool = True
    ) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.add_argument("run", nargs=runs, metavar="RUN", help="a run folder, or its model/ folder")
        if prints:
            sub.add_argument(
                "--output", metavar="FILE", help="write .csv, .jsonl or .parquet instead of printing"
            )
        if not runs:
            sub.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
        return sub

    def reads_a_table(sub: argparse.ArgumentParser, *, ratings: bool = True) -> None:
        sub.add_argument(
            "--columns", metavar="ROLE=HEADER,...", help="as data.columns, such as user=Customer,item=SKU"
        )
        sub.add_argument("--time-format", metavar="PATTERN", help="as data.time_format")
        sub.add_argument("--layout", choices=["rows", "lists", "matrix"], help="as data.layout")
        if ratings:
            sub.add_argument("--ordered", action="store_true", help="as data.ordered")
            sub.add_argument(
                "--missing", nargs="+", action="extend", metavar="VALUE", help="what means unrated"
            )
            sub.add_argument("--scale", nargs=2, type=float, metavar=("LOW", "HIGH"), help="as data.scale")
            sub.add_argument(
                "--drop-invalid", action="store_true", help="drop the rows with an unreadable cell"
            )

    def lists_seen_items(sub: argparse.ArgumentParser) -> Any:
        seen = sub.add_mutually_exclusive_group()
        seen.add_argument(
            "--include-seen",
            action="store_const",
            const=True,
            help="allow what a user or a member has seen; the default for a model of repeats=true",
        )
        seen.add_argument(
            "--exclude-seen", dest="include_seen", action="store_const", const=False, help="leave that out"
        )
        return seen

    def lists_new_items(sub: argparse.ArgumentParser) -> None:
        new = sub.add_mutually_exclusive_group()
        new.add_argument("--new-items", action="store_true", help="only items that have no rows")
        new.add_argument("--include-new", action="store_true", help="let those compete with the others")

    def varies_lists(sub: argparse.ArgumentParser) -> None:
        sub.add_argument(
            "--max-per",
            nargs="+",
            action="extend",
            metavar="ATTRIBUTE=N",
            help="at most N items with one value",
        )
        sub.add_argument(
            "--diversity",
            type=float,
            default=0.0,
            metavar="0..1",
            help="trade rank for unlikeness to the items above",
        )

    recommend = command("recommend", "list the best items for users or a group")
    whom = recommend.add_mutually_exclusive_group(required=True)
    whom.add_argument("--user", nargs="+", action="extend", metavar="ID")
    whom.add_argument("--all", action="store_true", help="every user")
    whom.add_argument(
        "--history", metavar="FILE", help="new users, from a table of [user,] item[, rating][, time]"
    )
    whom.add_argument("--group", metavar="ID,ID,...", help="one list for these users together")
    whom.add_argument(
        "--all-groups", action="store_true", help="one list for each group that the model found"
    )
    recommend.add_argument("-k", type=int, default=10, help="items per list (default 10)")
    recommend.add_argument(
        "--rank-by",
        choices=["relevance", "rating"],
        default="relevance",
        help="relevance: likely to be picked, and then liked",
    )
    recommend.add_argument(
        "--strategy", choices=["average", "least_misery", "fair"], default="average", help="for groups"
    )
    recommend.add_argument("--weights", metavar="N,N,...", help="how much each member of --group counts")
    recommend.add_argument(
        "--member-scores", action="store_true", help="for --group: add each member's score"
    )
    recommend.add_argument(
        "--where",
        nargs="+",
        action="extend",
        metavar="CONDITION",
        help="on items' attributes, as in genres=Comedy 'year>=1990'",
    )
    seen = lists_seen_items(recommend)
    seen.add_argument("--only-seen", action="store_true", help="keep to that")
    lists_new_items(recommend)
    recommend.add_argument("--candidates", metavar="FILE", help="choose only among these [user,] item rows")
    recommend.add_argument(
        "--keep-all", action="store_true", help="order all the candidates, seen and unknown ones too"
    )
    varies_lists(recommend)
    recommend.add_argument("--exclude", metavar="FILE", help="never these [user,] item rows")
    recommend.add_argument(
        "--explain",
        type=int,
        nargs="?",
        const=3,
        default=0,
        metavar="N",
        help="name the N history items that count most",
    )
    reads_a_table(recommend)

    predict = command("predict", "score the user, item pairs in a table")
    predict.add_argument("pairs", metavar="PAIRS")
    reads_a_table(predict, ratings=False)

    similar = command("similar", "list the items most like some items")
    which = similar.add_mutually_exclusive_group(required=True)
    which.add_argument("--item", nargs="+", action="extend", metavar="ID")
    which.add_argument("--all", action="store_true", help="every item")
    similar.add_argument(
        "--by", choices=["model", "baskets"], default="model", help="baskets: what is bought together"
    )
    varies_lists(similar)
    lists_new_items(similar)
    similar.add_argument("--where", nargs="+", action="extend", metavar="CONDITION", help="as for recommend")
    similar.add_argument("-k", type=int, default=10)

    audience = command("audience", "list the users who are most likely to take an item")
    audience.add_argument("--item", nargs="+", action="extend", required=True, metavar="ID")
    audience.add_argument("-k", type=int, default=100, help="users per item (default 100)")
    lists_seen_items(audience)

    serve = command("serve", "answer requests over HTTP, and follow the folder's model", prints=False)
    serve.add_argument("--host", default="127.0.0.1", help="any other address needs RECMODELS_API_KEY")
    serve.add_argument("--port", type=int, default=8000)
    serve.add_argument(
        "--workers", type=int, default=1, help="processes, each with its own copy of the model"
    )
    serve.add_argument("--no-api-key", action="store_true", help="let anyone who can reach --host call it")
    serve.set_defaults(device="cpu")

    groups = command("groups", "list each user's clusters or groups")
    view = groups.add_mutually_exclusive_group()
    view.add_argument("--describe", action="store_true", help="say what sets each group apart")
    view.add_argument("--history", metavar="FILE", help="place the new users of this table")
    reads_a_table(groups)

    evaluate = command("evaluate", "measure errors and ranking on a table of test rows")
    evaluate.add_argument("file", metavar="FILE")
    evaluate.add_argument(
        "-k", type=int, action="append", help="length of the lists (default 10); may be repeated"
    )
    evaluate.add_argument("--per-user", action="store_true", help="a row for each test user")
    evaluate.add_argument(
        "--relevant-from", type=float, metavar="RATING", help="default: the median training rating"
    )
    reads_a_table(evaluate)

    update = command("update", "take new rows, items or users into a model, without retraining", prints=False)
    update.add_argument("rows", nargs="?", metavar="ROWS", help="a table of user, item[, rating][, time]")
    update.add_argument("--items", metavar="FILE", help="titles and attributes of new or known items")
    update.add_argument("--users", metavar="FILE", help="attributes of new or known users")
    for side in "item", "user":
        update.add_argument(
            f"--{side}-types", type=_column_types, metavar="COLUMN=TYPE,...", help=f"as data.{side}_types"
        )
    update.add_argument("--output", required=True, metavar="FOLDER", help="where the new model is saved")
    reads_a_table(update)

    export = command("export", "write the learned factors, keyed by id", prints=False)
    export.add_argument("folder", metavar="FOLDER")
    export.add_argument(
        "--format", choices=["parquet", "npz", "safetensors", "csv", "onnx"], default="parquet"
    )

    compare = command("compare", "set runs side by side, and say which differences are real", runs="+")
    compare.add_argument("--plot", metavar="FILE", help="also draw a .png, .svg or .pdf")
    return root
