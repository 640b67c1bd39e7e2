"""Lightning's checkpoints, written whole or not at all, with a checksum at the end of the file."""

import hashlib
import io
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import TorchCheckpointIO

from recmodels.atomic import replacing
from recmodels.errors import UserError, require

_DIGEST_BYTES = 32


class CheckedFiles(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        try:
            with replacing(Path(path)) as draft, draft.open("w+b") as file:
                torch.save(checkpoint, file)
                file.seek(0)
                file.write(hashlib.file_digest(file, "sha256").digest())
        except (OSError, RuntimeError) as error:  # PyTorch turns the first into the second
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            reason = getattr(cause, "strerror", cause)
            raise UserError(
                f"Cannot write the checkpoint {path}: {reason}. The earlier one is whole."
            ) from error

    def load_checkpoint(self, path: Any, *arguments: Any, **options: Any) -> dict[str, Any]:
        content = Path(path).read_bytes()
        content, digest = content[:-_DIGEST_BYTES], content[-_DIGEST_BYTES:]
        require(
            hashlib.sha256(content).digest() == digest,
            f"The checkpoint {path} is damaged. Delete it and those after it, and resume.",
        )
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
