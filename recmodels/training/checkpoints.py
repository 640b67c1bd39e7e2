"""Writes Lightning's checkpoints atomically, and detects one that was damaged afterwards."""

import hashlib
import io
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import TorchCheckpointIO

from recmodels.atomic import replacing
from recmodels.errors import UserError, require

_DIGEST_BYTES = hashlib.sha256().digest_size


class ChecksummedCheckpointIO(TorchCheckpointIO):
    """Appends a SHA-256 digest of its content to each checkpoint, and checks that digest when loading."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        try:
            with replacing(Path(path)) as temporary_path, temporary_path.open("w+b") as file:
                torch.save(checkpoint, file)
                file.seek(0)
                digest = hashlib.file_digest(file, "sha256").digest()  # Reading leaves the file at its end.
                file.write(digest)
        except (OSError, RuntimeError) as error:  # `torch.save` turns an OSError into a RuntimeError.
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            reason = getattr(cause, "strerror", cause)
            raise UserError(
                f"Cannot write the checkpoint {path}: {reason}. The previous checkpoint is intact."
            ) from error

    def load_checkpoint(self, path: Any, *arguments: Any, **options: Any) -> dict[str, Any]:
        content = Path(path).read_bytes()
        digest = content[-_DIGEST_BYTES:]
        content = content[:-_DIGEST_BYTES]
        require(
            hashlib.sha256(content).digest() == digest,
            f"The checkpoint {path} is damaged. Delete it and those after it, and resume.",
        )
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
