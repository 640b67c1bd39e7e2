"""A stage that has run to its end is saved only if that is much quicker than training it again."""

from pathlib import Path

import pytest

from recmodels.training import callbacks

SETTINGS = "data.generate.ratings=3000", "model.epochs=6", "trainer.accelerator=cpu", "output_dir=run"


@pytest.fixture(autouse=True)
def writing_is_slow(monkeypatch):
    monkeypatch.setattr(callbacks, "_ALWAYS_SAVED_BYTES", 0)
    monkeypatch.setattr(callbacks, "_MAX_BYTES_PER_TRAINING_SECOND", 0)


def checkpoints():
    return {path.name for path in Path("run/checkpoints").rglob("*.ckpt")}


def test_quick_stages_are_replayed_to_the_same_model(command):
    assert "The run took" in command("train", *SETTINGS).err
    assert not checkpoints()
    whole = Path("run/model/tensors.safetensors").read_bytes()

    command("train", *SETTINGS, "overwrite=true", "trainer.max_epochs=5", "exposure=auto")
    assert "model-0.ckpt" in checkpoints()  # The limit cut that stage short.
    command("train", *SETTINGS, "resume=true")
    assert Path("run/model/tensors.safetensors").read_bytes() == whole
