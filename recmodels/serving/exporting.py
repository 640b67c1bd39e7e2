"""What a model learned, as tables that other tools read as they are."""

import json
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from recmodels.atomic import replacing_files
from recmodels.data.catalogue import Catalogue
from recmodels.data.io.writing import write_table
from recmodels.errors import require
from recmodels.models.base import Table, keyed
from recmodels.models.capabilities import HasRetrievalFactors
from recmodels.ranking.features import MIN_EXPOSURE, MIN_LIKED, RATING_NOISE
from recmodels.ranking.sources import ScoresLogOdds
from recmodels.serving.frames import table_frame, vocabulary_of
from recmodels.serving.onnx_graph import OnnxGraph
from recmodels.serving.requests import Limits
from recmodels.serving.retrieval import LIST_LENGTH, retrieval_vectors
from recmodels.serving.saving import write_tensors
from recmodels.serving.scorer import Scorer

Format = Literal["parquet", "npz", "safetensors", "csv", "onnx"]


def tables(scorer: Scorer, catalogue: Catalogue) -> dict[str, Table]:
    found = scorer.model.tables(catalogue.scale)
    user_counts, item_counts = catalogue.event_counts
    for name, counts in ("users", user_counts[: scorer.model.sizes.users]), ("items", item_counts):
        if not counts.all():
            found[name]["is_new"] = counts == 0  # placed by its attributes alone
    if scorer.exposure is not None:
        found |= {
            f"exposure_{name}": table for name, table in scorer.exposure.tables(catalogue.scale).items()
        }
    if isinstance(clicks := scorer.exposure or scorer.model, HasRetrievalFactors):
        everyone = scorer.query(torch.arange(scorer.model.sizes.users, device=scorer.device))
        lists = scorer.chain().lists(everyone, Limits().rules([], catalogue), LIST_LENGTH).items
        vectors = keyed(*({"f": side} for side in retrieval_vectors(clicks.retrieval_factors(), lists)))
        vectors["items"] = {
            name: column[item_counts.to(column.device) > 0] for name, column in vectors["items"].items()
        }
        found |= {f"retrieval_{name}": table for name, table in vectors.items()}
    return found


def export(name: str, scorer: Scorer, catalogue: Catalogue, folder: Path, format: Format) -> None:
    graph = OnnxGraph(name, scorer.model, catalogue.scale) if format == "onnx" else None
    suffix = "parquet" if graph else format
    files = {f"{table_name}.{suffix}": table for table_name, table in tables(scorer, catalogue).items()}
    contents = {file: list(table) for file, table in files.items()} | (graph.files if graph else {})
    description = _description(name, scorer, catalogue, list(files)) | {"files": contents}
    require(folder.is_dir() or not folder.exists(), f"Cannot export to {folder}: it is a file.")
    earlier = _exported_before(folder)
    for file_name in {*contents, "export.json"} - earlier:
        require(
            not (folder / file_name).exists(),
            f"{folder / file_name} is not from an export. Choose another folder.",
        )
    # Tables in another format are a separate export. One left in this format would pass for the new model's.
    # The graph goes by the rows of the Parquet tables.
    replaced = (".parquet", ".onnx", ".data") if suffix == "parquet" else (f".{suffix}",)
    obsolete = {file_name for file_name in earlier if Path(file_name).suffix in replaced}
    if left_over := earlier - {*obsolete, "export.json"}:
        description["earlier_files"] = sorted(left_over)
    with replacing_files(folder, obsolete) as draft:
        (draft / "export.json").write_text(json.dumps(description, indent=2) + "\n", encoding="utf-8")
        if graph:
            graph.save(draft)
        for file_name, table in files.items():
            _write(table, catalogue, draft / file_name)


def _exported_before(folder: Path) -> set[str]:
    """The files that may be replaced. A user's own items.csv is not among them."""
    try:
        description = json.loads((folder / "export.json").read_bytes())
        names = {"export.json", *description["files"], *description.get("earlier_files", ())}
        return names & {path.name for path in folder.iterdir()}
    except (OSError, ValueError, LookupError, TypeError):
        return set()


def _description(name: str, scorer: Scorer, catalogue: Catalogue, names: list[str]) -> dict[str, object]:
    scale = catalogue.scale
    description: dict[str, object] = {
        "model": name,
        "global_mean": scale.mean,
        "formula": scorer.model.formula,
    }
    if any(table.startswith("time_") for table in names):
        description["time_formula"] = (
            "for a pair with a time t, in microseconds since 1970, add to the sum of biases and factors "
            "the term of each time_ table's row, if any, that has its user or item and start <= t < end"
        )
    if kinds := scorer.model.sizes.kinds.names:
        description["kinds"] = list(kinds)
    if scorer.model.scores_ratings:
        description |= {"rating_std": scale.std, "rating_low": scale.low, "rating_high": scale.high}
    if scorer.exposure is not None:
        liked = "normal_cdf((score - global_mean) / rating_noise)"
        description |= {
            "exposure_formula": f"in the exposure_ tables: {scorer.exposure.formula}",
            "rating_noise": RATING_NOISE * scale.std,
        }
        if isinstance(scorer.exposure, ScoresLogOdds):
            description["relevance_formula"] = f"exposure + liking * log(max({liked}, {MIN_LIKED}))"
            description["liking"] = scorer.exposure.liking
        else:
            description["relevance_formula"] = f"max(exposure, min_exposure) * {liked}"
            description["min_exposure"] = MIN_EXPOSURE
    return description


def _write(table: Table, catalogue: Catalogue, path: Path) -> None:
    if path.suffix in (".parquet", ".csv"):
        write_table(table_frame(table, catalogue), path)
        return
    # The array formats keep each matrix whole.
    ids = {
        name: known.take(values)
        for name, values in table.items()
        if (known := vocabulary_of(name, catalogue))
    }
    numbers = {name: values.detach() for name, values in table.items() if name not in ids}
    if path.suffix == ".npz":
        arrays = {
            name: column.astype(str) if column.dtype == object else column for name, column in ids.items()
        }
        np.savez(path, **arrays, **{name: values.cpu().numpy() for name, values in numbers.items()})  # type: ignore[arg-type]
    else:
        write_tensors(numbers, path, {name: json.dumps(column.tolist()) for name, column in ids.items()})
