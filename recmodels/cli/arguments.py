"""Declares the commands, their flags and their help. It imports nothing heavy, so `--help` is instant."""

import re
from argparse import ArgumentParser
from typing import Any

# Hydra parses the arguments of `train` and `tune`, so their help is written by hand.
# "The papers" are the four that the library implements, which docs/papers.md lists.
TRAIN_HELP = """\
usage: recmodels train [-m] [KEY=VALUE ...]

Train a model, test it, and save it in a run folder. With no arguments, train svdpp on generated data.

model:
  model=NAME              svdpp, hybrid, sasrec, kmeans_svdpp, r_crbm, tag_r_crbm, dpf, tucker, dgd, ...
  model.SETTING=VALUE     one of the model's settings, such as model.rank=32
  model.sources=[NAME]    further models whose scores the hybrid weighs; also exposure.sources
  exposure=NAME           the click model that orders a rating model's lists: hybrid, ease, ials or none
  exposure.SETTING=VALUE  one of that model's settings
  repeats=true            also learn, test and list the items that a user already has
  init=RUN                start from a trained run, on data that has grown

data:
  data.path=FILE          your table of user, item[, rating][, time][, event]
  data=PRESET             a MovieLens data set instead, such as data=ml-1m
  data.layout=KIND        rows, lists or matrix; see also data.columns, data.missing and data.time_format
  data.ordered=true       the order of the rows is real: it breaks ties in time, or stands for time
  data.target=[KIND]      the kinds of event to predict, such as buy; the others are only inputs
  data.test_path=FILE     test on this table; likewise tags_path, genome_path, trust_path and events_path
  data.items_path=FILE    the items' titles and attributes; likewise data.users_path
  data.item_types.COLUMN=TYPE
                          category, number, date, list or text; likewise data.user_types
  split=KIND              auto (by time, if there is any), random, temporal, user_temporal, last, kfold, none

run:
  output_dir=FOLDER       the default is a new folder in runs/; with resume=true, continue a stopped run
  refit=false             save the tested model, instead of training again on every row
  all_metrics=true        print every metric, and log each one to TensorBoard as a scalar
  trainer.NAME=VALUE      Lightning's options, such as accelerator, devices and max_epochs
  seed=N                  the seed of the split and of training
  experiment=NAME         run one of the papers' studies instead

Hydra:
  -m model=a,b seed=0,1   sweep, with one run for each combination
  --cfg job               print every setting and stop
  --config-dir FOLDER     find more presets, as in FOLDER/model/NAME.yaml
  --config-path RUN --config-name config
                          repeat a run

docs/settings.md lists every setting."""

TUNE_HELP = """\
usage: recmodels tune [KEY=VALUE ...]

Search a model's settings on the validation rows, and train the best ones as the run FOLDER/best.
It takes the keys of recmodels train. The search starts from the settings that you give.

  trials=N              the number of trials (default 20)
  objective=METRIC      the default is val/rmse, or val/ndcg@10 for a click model
  fixed=[model.rank]    settings that keep their given value
  output_dir=FOLDER     repeat the command with this folder to continue a stopped search"""

# A flag with these options takes one or more values, and may be repeated.
_MANY: dict[str, Any] = {"nargs": "+", "action": "extend"}


def parser() -> ArgumentParser:
    """Return the parser of every command but `train` and `tune`, which it only lists in its help."""
    root = ArgumentParser(prog="recmodels", description="Train recommender models, and use them.")
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands.add_parser("train", help="train, test and save a model")
    commands.add_parser("tune", help="search a model's settings, and train the best")
    for name, summary, add_arguments in (
        ("doctor", "check and time this machine's devices", None),
        ("recommend", "list the best items for users or a group", _add_recommend_arguments),
        ("predict", "score the user, item pairs in a table", _add_predict_arguments),
        ("similar", "list the items most like some items", _add_similar_arguments),
        ("audience", "list the users who are most likely to choose an item", _add_audience_arguments),
        ("serve", "answer requests over HTTP, and reload the model when it changes", _add_serve_arguments),
        ("groups", "list each user's clusters or groups", _add_groups_arguments),
        ("evaluate", "measure errors and ranking on a table of test rows", _add_evaluate_arguments),
        ("update", "take new rows, items or users into a model, without retraining", _add_update_arguments),
        ("export", "write the learned factors, keyed by id", _add_export_arguments),
        ("compare", "set runs side by side, and say which differences are real", _add_compare_arguments),
    ):
        command = commands.add_parser(name, help=summary, description=summary)
        if add_arguments:
            add_arguments(command)
    return root


def _add_recommend_arguments(command: ArgumentParser) -> None:
    _add_run_and_device(command)
    _add_output(command)
    whom = command.add_mutually_exclusive_group(required=True)
    whom.add_argument("--user", **_MANY, metavar="ID", help="these users")
    whom.add_argument("--all", action="store_true", help="every user")
    whom.add_argument(
        "--history", metavar="FILE", help="new users, from a table of [user,] item[, rating][, time]"
    )
    whom.add_argument("--group", metavar="ID,ID,...", help="one list for these users together")
    whom.add_argument(
        "--all-groups", action="store_true", help="one list for each group that the model found"
    )
    command.add_argument("-k", type=int, default=10, help="items per list (default 10)")
    command.add_argument(
        "--rank-by",
        choices=["relevance", "rating"],
        default="relevance",
        help="relevance puts first what a user is likely to choose and then to like",
    )
    command.add_argument(
        "--strategy",
        choices=["average", "least_misery", "fair"],
        default="average",
        help="how a group's list combines its members' scores",
    )
    command.add_argument("--weights", metavar="N,N,...", help="how much each member of --group counts")
    command.add_argument("--member-scores", action="store_true", help="for --group: add each member's score")
    _add_where(command)
    seen = _add_seen_flags(command)
    seen.add_argument("--only-seen", action="store_true", help="list only seen items")
    _add_new_item_flags(command)
    command.add_argument("--candidates", metavar="FILE", help="choose only among these [user,] item rows")
    command.add_argument(
        "--keep-all", action="store_true", help="order all the candidates, seen and unknown ones too"
    )
    _add_diversity_flags(command)
    command.add_argument("--exclude", metavar="FILE", help="never list these [user,] item rows")
    command.add_argument(
        "--explain",
        type=int,
        nargs="?",
        const=3,
        default=0,
        metavar="N",
        help="name the N history items that count most",
    )
    _add_reader_flags(command)


def _add_predict_arguments(command: ArgumentParser) -> None:
    _add_run_and_device(command)
    _add_output(command)
    command.add_argument("pairs", metavar="PAIRS", help="a table of user, item[, time]")
    _add_layout_flags(command)


def _add_similar_arguments(command: ArgumentParser) -> None:
    _add_run_and_device(command)
    _add_output(command)
    which = command.add_mutually_exclusive_group(required=True)
    which.add_argument("--item", **_MANY, metavar="ID", help="these items")
    which.add_argument("--all", action="store_true", help="every item")
    command.add_argument(
        "--by", choices=["model", "baskets"], default="model", help="baskets lists what is bought together"
    )
    _add_diversity_flags(command)
    _add_new_item_flags(command)
    _add_where(command)
    command.add_argument("-k", type=int, default=10, help="items per list (default 10)")


def _add_audience_arguments(command: ArgumentParser) -> None:
    _add_run_and_device(command)
    _add_output(command)
    command.add_argument("--item", **_MANY, required=True, metavar="ID", help="these items")
    command.add_argument("-k", type=int, default=100, help="users per item (default 100)")
    _add_seen_flags(command)


def _add_serve_arguments(command: ArgumentParser) -> None:
    _add_run_and_device(command, default_device="cpu")
    command.add_argument(
        "--host", default="127.0.0.1", help="any address but the default 127.0.0.1 needs RECMODELS_API_KEY"
    )
    command.add_argument("--port", type=int, default=8000, help="the default is 8000")
    command.add_argument(
        "--workers", type=int, default=1, help="the number of processes, each with its own copy of the model"
    )
    command.add_argument("--no-api-key", action="store_true", help="let anyone who can reach --host call it")


def _add_groups_arguments(command: ArgumentParser) -> None:
    _add_run_and_device(command)
    _add_output(command)
    view = command.add_mutually_exclusive_group()
    view.add_argument("--describe", action="store_true", help="say what sets each group apart")
    view.add_argument("--history", metavar="FILE", help="assign the new users of this table to groups")
    _add_reader_flags(command)


def _add_evaluate_arguments(command: ArgumentParser) -> None:
    _add_run_and_device(command)
    _add_output(command)
    command.add_argument("file", metavar="FILE", help="the test rows")
    command.add_argument(
        "-k", type=int, action="append", help="the length of the lists (default 10); it may be repeated"
    )
    command.add_argument("--per-user", action="store_true", help="give a row for each test user")
    command.add_argument(
        "--relevant-from",
        type=float,
        metavar="RATING",
        help="the lowest relevant rating; the default is the median training rating",
    )
    _add_reader_flags(command)


def _add_update_arguments(command: ArgumentParser) -> None:
    _add_run_and_device(command)
    command.add_argument("rows", nargs="?", metavar="ROWS", help="a table of user, item[, rating][, time]")
    command.add_argument("--items", metavar="FILE", help="titles and attributes of new or known items")
    command.add_argument("--users", metavar="FILE", help="attributes of new or known users")
    for side in "item", "user":
        command.add_argument(
            f"--{side}-types",
            type=_parse_column_types,
            metavar="COLUMN=TYPE,...",
            help=f"the attributes' types, as data.{side}_types",
        )
    command.add_argument("--output", required=True, metavar="FOLDER", help="where the new model is saved")
    _add_reader_flags(command)


def _add_export_arguments(command: ArgumentParser) -> None:
    _add_run_and_device(command)
    command.add_argument("folder", metavar="FOLDER", help="where the tables are written")
    command.add_argument(
        "--format", choices=["parquet", "npz", "safetensors", "csv", "onnx"], default="parquet"
    )


def _add_compare_arguments(command: ArgumentParser) -> None:
    command.add_argument("run", nargs="+", metavar="RUN", help="a run folder, or a folder of runs")
    _add_output(command)
    command.add_argument("--plot", metavar="FILE", help="also draw a .png, .svg or .pdf")


def _add_run_and_device(command: ArgumentParser, default_device: str = "auto") -> None:
    command.add_argument("run", metavar="RUN", help="a run folder, or its model/ folder")
    command.add_argument("--device", default=default_device, help="auto, cpu, cuda or cuda:N")


def _add_output(command: ArgumentParser) -> None:
    command.add_argument(
        "--output", metavar="FILE", help="write .csv, .jsonl or .parquet instead of printing"
    )


def _add_layout_flags(command: ArgumentParser) -> None:
    """Add the flags that say how to read a table of pairs."""
    command.add_argument(
        "--columns", metavar="ROLE=HEADER,...", help="each role's column, as in user=Customer,item=SKU"
    )
    command.add_argument(
        "--time-format", metavar="PATTERN", help="a strptime pattern, or s, ms, us, ns, excel"
    )
    command.add_argument("--layout", choices=["rows", "lists", "matrix"], help="the layout, as data.layout")


def _add_reader_flags(command: ArgumentParser) -> None:
    """Add the flags that say how to read a table of interactions, which may have ratings."""
    _add_layout_flags(command)
    command.add_argument("--ordered", action="store_true", help="the order of the rows is real")
    command.add_argument("--missing", **_MANY, metavar="VALUE", help="the values that mean unrated")
    command.add_argument("--scale", nargs=2, type=float, metavar=("LOW", "HIGH"), help="the ratings' range")
    command.add_argument("--drop-invalid", action="store_true", help="drop the rows with an unreadable cell")


def _add_where(command: ArgumentParser) -> None:
    command.add_argument(
        "--where",
        **_MANY,
        metavar="CONDITION",
        help="conditions on the items' attributes, as in genres=Comedy 'year>=1990'",
    )


def _add_seen_flags(command: ArgumentParser) -> Any:
    """Add the flags for items that a user already has, and return their mutually exclusive group."""
    seen = command.add_mutually_exclusive_group()
    # With neither flag, `include_seen` is None, and the model's own default applies.
    seen.add_argument(
        "--include-seen",
        action="store_const",
        const=True,
        help="allow items that a user or a member has seen; the default for a model of repeats=true",
    )
    seen.add_argument(
        "--exclude-seen", dest="include_seen", action="store_const", const=False, help="leave out seen items"
    )
    return seen


def _add_new_item_flags(command: ArgumentParser) -> None:
    new = command.add_mutually_exclusive_group()
    new.add_argument("--new-items", action="store_true", help="list only items that have no interactions")
    new.add_argument("--include-new", action="store_true", help="let such items compete with the others")


def _add_diversity_flags(command: ArgumentParser) -> None:
    command.add_argument(
        "--max-per",
        **_MANY,
        metavar="ATTRIBUTE=N",
        help="list at most N items with one value of an attribute",
    )
    command.add_argument(
        "--diversity",
        type=float,
        default=0.0,
        metavar="0..1",
        help="how strongly to prefer items that are unlike those above them",
    )


def _parse_column_types(text: str) -> dict[str, str]:
    # A date's pattern may hold a comma, so a comma starts another column only where NAME= follows it.
    types = {}
    for assignment in re.split(r",(?=[^,=]+=)", text):
        column, _, column_type = assignment.partition("=")
        types[column.strip()] = column_type.strip()
    return types
