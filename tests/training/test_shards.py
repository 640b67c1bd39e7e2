"""Each of several processes holds only its shard of the ratings. tests/runs has tests with real processes."""

from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from lightning import Callback

import recmodels
from recmodels.data.preparation import partitions
from recmodels.data.splits import Split
from recmodels.models.registry import recipe
from recmodels.ops import shards
from recmodels.ops.sparse import offsets_of
from recmodels.training import fitting
from recmodels.training.loop import Loop
from recmodels.training.settings import TrainerSettings
from recmodels.training.warm_start import earlier_models

FOLD = partitions(recmodels.generate(users=400, items=300, ratings=60_000), Split(kind="random"))[0].inner()
FAMILIES = [
    ("svdpp", {"rank": 2}),
    ("svdpp", {"rank": 2, "likelihood": "probit"}),
    ("svdpp", {"rank": 2, "solver": "adam"}),
    ("r_crbm", {"hidden": 2}),
    ("dpf", {"rank": 1, "periods": 2}),
    ("tucker", {"rank": 1, "periods": 2}),
    ("tucker", {"rank": 1, "solver": "sgd"}),
]


@contextmanager
def as_process(rank, n_processes):
    """Pretend to be one process of several, whose peers add nothing to any sum."""
    group = {
        "is_initialized": lambda: True,
        "get_world_size": lambda: n_processes,
        "get_rank": lambda: rank,
        "all_reduce": lambda statistic: None,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shards, "dist", type("Group", (), group | {"is_available": dist.is_available}))
        yield


class Holdings(Callback):
    """Records how many bytes each stage holds beside the model, and the devices that both are on."""

    def __init__(self):
        self.bytes = {}
        self.devices = {}

    def on_train_epoch_end(self, trainer, module):
        model_tensors = tensors_of(module.model)
        stage_tensors = tensors_of(module.stage)
        self.devices[module.key] = {tensor.device.type for tensor in (*model_tensors, *stage_tensors)}
        if module.device.type == "cpu":
            sizes = {
                tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes()
                for tensor in stage_tensors
            }
            for tensor in model_tensors:
                sizes.pop(tensor.untyped_storage().data_ptr(), None)
            self.bytes[module.key] = sum(sizes.values())


def tensors_of(owner):
    """Return the tensors that `owner` holds, looking inside containers, modules and this package's objects.

    A sparse matrix's cached `plans` are skipped, since they are partly on the host by design.
    """
    found = {}
    waiting = [owner]
    while waiting:
        thing = waiting.pop()
        if id(thing) in found:
            continue
        found[id(thing)] = thing
        if isinstance(thing, list | tuple | dict):
            waiting += thing.values() if isinstance(thing, dict) else thing
        elif isinstance(thing, torch.nn.Module) or type(thing).__module__.startswith("recmodels."):
            waiting += [part for name, part in vars(thing).items() if name != "plans"]
    return [thing for thing in found.values() if isinstance(thing, torch.Tensor)]


def fitted(name, settings, device="cpu", **options):
    """Return a model after one epoch of each stage, and what its stages held."""
    holdings = Holdings()
    loop = Loop(0, TrainerSettings(max_epochs=1), callbacks=[holdings])
    return fitting.fit_fold(recipe(name, **settings), FOLD, loop, torch.device(device), **options), holdings


@pytest.mark.parametrize(("name", "settings"), FAMILIES)
def test_each_of_two_processes_holds_at_most_60_percent(name, settings):
    whole = fitted(name, settings, exposure="none")[1].bytes
    for rank in 0, 1:
        with as_process(rank, 2):
            held = fitted(name, settings, exposure="none")[1].bytes
        assert all(0.4 < held[stage] / whole[stage] <= 0.6 for stage in whole), (held, whole)


@pytest.mark.parametrize("degrees", [[5, 0, 0], [0, 0, 9], [1], [0], [3, 3, 3, 100, 3, 0]])
@pytest.mark.parametrize("count", [2, 3, 8])
def test_shards_cover_every_row_once(degrees, count):
    rows = []
    for rank in range(count):
        with as_process(rank, count):
            rows += range(len(degrees))[shards.shard_by_entries(offsets_of(torch.tensor(degrees)))]
    assert rows == list(range(len(degrees)))


@pytest.mark.cuda
@pytest.mark.parametrize(("name", "settings"), FAMILIES)
def test_only_stages_go_to_a_gpu_that_lacks_room_for_all_rows(name, settings, monkeypatch):
    monkeypatch.setattr(fitting, "free_bytes", lambda device: 2**20)
    with as_process(1, 2):
        first, _ = fitted(name, settings, "cuda:0")
        model, holdings = fitted(name, settings, "cuda:0", earlier=earlier_models(first, FOLD))
    assert set().union(*holdings.devices.values()) == {"cuda"}
    assert model.scorer.device.type == "cpu"
    assert model.scorer.exposure is None


@pytest.mark.cuda
@pytest.mark.parametrize(("free", "device_type"), [(2**34, "cuda"), (2**20, "cpu")])
def test_a_process_serves_from_its_gpu_if_all_rows_fit(monkeypatch, free, device_type):
    monkeypatch.setattr(fitting, "free_bytes", lambda device: free)
    with as_process(0, 2):
        model, holdings = fitted("svdpp", {"rank": 2}, "cuda:0")
    assert holdings.devices["gibbs"] == {"cuda"}
    assert holdings.devices["exposure signals"] == {device_type} == {model.scorer.device.type}
    assert len(model.recommend(1)) == 10
