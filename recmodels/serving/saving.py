"""The saved model: a manifest, tensors and id tables. Nothing in it is code, or names any."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from recmodels.atomic import replacing, set_aside
from recmodels.data.ids import Ids
from recmodels.data.indexed import Scale
from recmodels.data.preparation import Catalogue
from recmodels.errors import UserError, require
from recmodels.models.registry import family_class, family_of
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import restore
from recmodels.serving.scorer import Scorer

FORMAT_VERSION = 1
MANIFEST, TENSORS, IDS = "manifest.json", "tensors.safetensors", "ids.json"


def save(name: str, scorer: Scorer, catalogue: Catalogue, folder: Path) -> None:
    # Replacing the folder must never take anything else with it.
    is_ours = folder.is_dir() and {path.name for path in folder.iterdir()} <= {MANIFEST, TENSORS, IDS}
    require(
        is_ours or not folder.exists(),
        f"{folder} holds something other than a saved model. Choose another folder.",
    )
    state = _everything(scorer, catalogue.seen, catalogue.held_out).state_dict()
    ids = {
        "users": list(catalogue.users.texts),
        "items": list(catalogue.items.texts),
        "titles": catalogue.titles,
    }
    manifest: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "name": name,
        "scale": asdict(catalogue.scale),
        "parts": {
            role: {"family": family_of(part), "settings": asdict(part.settings)}
            for role, part in scorer.parts().items()
        },
    }
    with replacing(folder) as draft:
        draft.mkdir()
        (draft / TENSORS).write_bytes(tensor_bytes(state))
        (draft / IDS).write_text(json.dumps(ids), encoding="utf-8")
        manifest["sha256"] = _digests(draft, manifest)
        (draft / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")


def load(folder: Path) -> tuple[str, Scorer, Catalogue]:
    folder = find_model(folder)
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version = manifest["format_version"]
        require(
            version <= FORMAT_VERSION,
            f"The model in {folder} has format version {version}, and this recmodels reads up to "
            f"{FORMAT_VERSION}. Upgrade recmodels.",
        )
        recorded = manifest.pop("sha256")
        for file_name, digest in _digests(folder, manifest).items():
            require(
                digest == recorded[file_name],
                f"{folder / file_name} is truncated or was altered since it was saved.",
            )
        ids = json.loads((folder / IDS).read_bytes())
        parts: dict[str, Any] = {"bias": None, "exposure": None}
        parts |= {
            role: family_class(part["family"])(**part["settings"]) for role, part in manifest["parts"].items()
        }
        scorer, seen, held_out = Scorer(**parts), SparseRows(), SparseRows()
        restore(_everything(scorer, seen, held_out), safetensors.torch.load_file(folder / TENSORS))
        catalogue = Catalogue(
            Ids(ids["users"]), Ids(ids["items"]), Scale(**manifest["scale"]), seen, held_out, ids["titles"]
        )
        return manifest["name"], scorer, catalogue
    except UserError:
        raise
    except (
        OSError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RuntimeError,
        SafetensorError,
    ) as error:
        raise UserError(f"The model in {folder} is damaged: {error}") from error


def find_model(folder: Path) -> Path:
    for candidate in folder, folder / "model", set_aside(folder), set_aside(folder / "model"):
        if (candidate / MANIFEST).is_file():
            return candidate
    hint = (
        " The run is unfinished: train it again with resume=true."
        if (folder / "checkpoints").is_dir()
        else ""
    )
    raise UserError(f"There is no saved model in {folder}.{hint}")


def tensor_bytes(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """A safetensors file. That format refuses views and shared memory, so each tensor is copied."""
    copies = {
        key: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for key, tensor in tensors.items()
    }
    return safetensors.torch.save(copies, metadata)


def _everything(scorer: Scorer, seen: SparseRows, held_out: SparseRows) -> nn.Module:
    return nn.ModuleDict({**scorer.parts(), "seen": seen, "held_out": held_out})


def _digests(folder: Path, manifest: dict[str, Any]) -> dict[str, str]:
    """The manifest is hashed by content, so that a change of line ends or indentation does no harm."""
    digests = {MANIFEST: hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()}
    for file_name in TENSORS, IDS:
        with (folder / file_name).open("rb") as file:
            digests[file_name] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests
