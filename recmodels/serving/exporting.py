"""Exports what a model has learned as plain tables, which other tools can read without recmodels.

A `Scorer` holds the model, and may pair a rating model with an exposure model, which predicts whether a user
will rate an item at all. Top-k lists are then ordered by relevance, which combines that exposure with the
chance of a rating above the mean. A `Catalogue` holds the ids, the scale of the ratings and the events.
"""

import json
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow
import pyarrow.parquet
import torch
from torch import Tensor

from recmodels.atomic import replacing_files
from recmodels.data.catalogue import Catalogue
from recmodels.data.io.writing import write_table
from recmodels.errors import require
from recmodels.models.base import Table, user_and_item_tables
from recmodels.models.capabilities import HasRetrievalFactors
from recmodels.ranking.features import MIN_EXPOSURE, MIN_LIKED, RATING_NOISE
from recmodels.ranking.sources import ScoresLogOdds
from recmodels.serving.frames import table_columns, table_frame, vocabulary_of
from recmodels.serving.onnx_graph import OnnxGraph
from recmodels.serving.requests import ListOptions
from recmodels.serving.retrieval import LIST_LENGTH, retrieval_vectors
from recmodels.serving.saving import write_tensors
from recmodels.serving.scorer import Scorer

Format = Literal["parquet", "npz", "safetensors", "csv", "onnx"]

_DESCRIPTION_FILE = "export.json"


def tables(scorer: Scorer, catalogue: Catalogue) -> dict[str, Table]:
    """Return the model's tables by name, with those of its exposure model and any retrieval vectors."""
    all_tables = scorer.model.tables(catalogue.scale)
    user_counts, item_counts = catalogue.event_counts
    for name, counts in ("users", user_counts[: scorer.model.sizes.users]), ("items", item_counts):
        if not counts.all():
            all_tables[name]["is_new"] = counts == 0  # These are known by their attributes alone.
    if scorer.exposure is not None:
        for name, table in scorer.exposure.tables(catalogue.scale).items():
            all_tables[f"exposure_{name}"] = table
    ordering_model = scorer.model if scorer.exposure is None else scorer.exposure
    if isinstance(ordering_model, HasRetrievalFactors):
        all_tables |= _retrieval_tables(ordering_model, scorer, catalogue, item_counts)
    return all_tables


def _retrieval_tables(
    model: HasRetrievalFactors, scorer: Scorer, catalogue: Catalogue, item_counts: Tensor
) -> dict[str, Table]:
    """Return vectors for an inner-product index. As in top-k lists, items with no events are left out."""
    # Each user's vector is fitted to reproduce the top-k list that they get under the default options.
    everyone = scorer.query(torch.arange(scorer.model.sizes.users, device=scorer.device))
    default_rules = ListOptions().rules([], catalogue)
    top_items = scorer.chain().lists(everyone, default_rules, LIST_LENGTH).items
    user_vectors, item_vectors = retrieval_vectors(model.retrieval_factors(), top_items)
    # The matrix `f` is exported as the columns f0, f1, ...
    vectors = user_and_item_tables({"f": user_vectors}, {"f": item_vectors})
    items = {name: column[item_counts.to(column.device) > 0] for name, column in vectors["items"].items()}
    return {"retrieval_users": vectors["users"], "retrieval_items": items}


def export(name: str, scorer: Scorer, catalogue: Catalogue, folder: Path, format: Format) -> None:
    """Write a file for each of `tables`, and `export.json`. Only files of an earlier export are replaced."""
    graph = OnnxGraph(name, scorer.model, catalogue.scale) if format == "onnx" else None
    suffix = format if graph is None else "parquet"
    table_by_file = {
        f"{table_name}.{suffix}": table for table_name, table in tables(scorer, catalogue).items()
    }
    columns_by_file = {file_name: list(table) for file_name, table in table_by_file.items()}
    if graph is not None:
        columns_by_file |= graph.files
    description = _description(name, scorer, catalogue, list(table_by_file))
    description["files"] = columns_by_file

    require(folder.is_dir() or not folder.exists(), f"Cannot export to {folder}: it is a file.")
    earlier_files = _files_of_earlier_exports(folder)
    for file_name in {*columns_by_file, _DESCRIPTION_FILE} - earlier_files:
        require(
            not (folder / file_name).exists(),
            f"{folder / file_name} is not from an export. Choose another folder.",
        )
    # Earlier tables in this format are removed, because they would be mistaken for the new model's. An ONNX
    # graph and its weights (.data) are removed with the Parquet tables, whose row numbers it takes as input.
    # Other formats are left alone.
    replaced_suffixes = (".parquet", ".onnx", ".data") if suffix == "parquet" else (f".{suffix}",)
    obsolete_files = {file_name for file_name in earlier_files if Path(file_name).suffix in replaced_suffixes}
    remaining_files = earlier_files - obsolete_files - {_DESCRIPTION_FILE}
    if remaining_files:
        description["earlier_files"] = sorted(remaining_files)

    with replacing_files(folder, obsolete_files) as draft:
        (draft / _DESCRIPTION_FILE).write_text(json.dumps(description, indent=2) + "\n", encoding="utf-8")
        if graph is not None:
            graph.save(draft)
        for file_name, table in table_by_file.items():
            _write(table, catalogue, draft / file_name)


def _files_of_earlier_exports(folder: Path) -> set[str]:
    """Return the files that the folder's `export.json` lists. A user's own `items.csv` is not among them."""
    try:
        description = json.loads((folder / _DESCRIPTION_FILE).read_bytes())
        listed = {_DESCRIPTION_FILE, *description["files"], *description.get("earlier_files", ())}
        return listed & {path.name for path in folder.iterdir()}
    except (OSError, ValueError, LookupError, TypeError):
        return set()


def _description(name: str, scorer: Scorer, catalogue: Catalogue, file_names: list[str]) -> dict[str, object]:
    """Return the formulas and constants with which a reader can compute scores from the tables."""
    scale = catalogue.scale
    description: dict[str, object] = {
        "model": name,
        "global_mean": scale.mean,
        "formula": scorer.model.formula,
    }
    # A time_ table holds terms of the score that apply only in a period of time.
    if any(file_name.startswith("time_") for file_name in file_names):
        description["time_formula"] = (
            "for a pair with a time t, in microseconds since 1970, add to the sum of biases and factors "
            "the term of each time_ table's row, if any, that has its user or item and start <= t < end"
        )
    kinds = scorer.model.sizes.kinds.names  # the kinds of event, such as view and buy
    if kinds:
        description["kinds"] = list(kinds)
    if scorer.model.scores_ratings:
        description |= {"rating_std": scale.std, "rating_low": scale.low, "rating_high": scale.high}
    if scorer.exposure is not None:
        description["exposure_formula"] = f"in the exposure_ tables: {scorer.exposure.formula}"
        description["rating_noise"] = RATING_NOISE * scale.std
        chance_liked = "normal_cdf((score - global_mean) / rating_noise)"
        if isinstance(scorer.exposure, ScoresLogOdds):
            description["relevance_formula"] = f"exposure + liking * log(max({chance_liked}, {MIN_LIKED}))"
            description["liking"] = scorer.exposure.liking  # the weight of log P(liked)
        else:
            description["relevance_formula"] = f"max(exposure, min_exposure) * {chance_liked}"
            description["min_exposure"] = MIN_EXPOSURE
    return description


def _write(table: Table, catalogue: Catalogue, path: Path) -> None:
    """Write a table in the format of the path's suffix. npz and safetensors keep each matrix whole."""
    if path.suffix == ".parquet":
        columns = table_columns(table, catalogue)
        # Trying dictionary encoding on floats, which hardly ever repeat, would take half of the time.
        repeating = [name for name, column in columns.items() if column.dtype.kind != "f"]
        pyarrow.parquet.write_table(pyarrow.table(columns), path, use_dictionary=repeating)
        return
    if path.suffix == ".csv":
        write_table(table_frame(table, catalogue), path)
        return
    id_columns = {}
    tensors = {}
    for name, values in table.items():
        vocabulary = vocabulary_of(name, catalogue)  # the ids that the column indexes, if any
        if vocabulary:
            id_columns[name] = vocabulary.take(values)
        else:
            tensors[name] = values.detach()
    if path.suffix == ".npz":
        # NumPy would pickle an array of objects.
        arrays = {name: ids.astype(str) if ids.dtype == object else ids for name, ids in id_columns.items()}
        arrays |= {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
        np.savez(path, **arrays)  # type: ignore[arg-type]
    else:
        metadata = {name: json.dumps(ids.tolist()) for name, ids in id_columns.items()}
        write_tensors(tensors, path, metadata)
