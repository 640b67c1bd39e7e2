"""Lightning's own options, early stopping and resuming all work for models that learn by autograd."""

import sys
from pathlib import Path

import pytest
import torch
from lightning import Callback
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import recmodels
from recmodels.data.preparation import folds, with_validation
from recmodels.models.registry import recipe
from recmodels.training.checkpoints import ChecksummedCheckpointIO
from recmodels.training.loop import Loop
from recmodels.training.settings import TrainerSettings
from tests.models.test_autograd import Dropped
from tests.runs.test_processes import run
from tests.test_docs import example
from tests.training.test_shards import as_process

FRAME = recmodels.generate(users=90, items=60, ratings=1800).to_frame()
TRAIN = FRAME[FRAME.index % 5 > 0]
TEST = FRAME[::5]
OPTIONS = {"precision": "bf16-mixed", "gradient_clip_val": 0.001, "accumulate_grad_batches": 3}


def fold_of(columns=("user", "item", "rating")):
    train, test = (recmodels.read(rows[list(columns)]) for rows in (TRAIN, TEST))
    return with_validation(next(folds(train)), test)


class Recorder(Callback):
    """Records each batch, each step's gradient norm and largest gradient, and each epoch's metrics."""

    def __init__(self):
        self.batches = []
        self.norms = []
        self.largest = []
        self.metrics = []

    def on_train_start(self, trainer, module):
        for optimizer in trainer.optimizers:
            optimizer.register_step_post_hook(lambda *arguments: self.record(module.stage))

    def record(self, stage):
        gradient = torch.cat([part.grad.flatten() for part in stage.parameters()])
        self.norms.append(float(gradient.norm()))
        self.largest.append(float(gradient.abs().max()))

    def on_train_batch_start(self, trainer, module, batch, index):
        self.batches.append(batch)

    def on_train_epoch_end(self, trainer, module):
        self.metrics.append(dict(module.metrics))


def recorded_fit(**options):
    recorder = Recorder()
    trainer = {"callbacks": recorder, **options}
    recmodels.fit(Dropped, TRAIN, epochs=2, batch_size=150, exposure="none", device="cpu", trainer=trainer)
    return recorder


def test_each_epoch_has_every_row_once_in_a_new_order():
    keys = torch.cat([batch.pair_keys(60) for batch in recorded_fit().batches]).view(2, len(TRAIN))
    assert len(keys[0].unique()) == len(TRAIN)
    assert torch.equal(keys[0].unique(), keys[1].unique())
    assert not torch.equal(*keys)


def test_gradients_are_clipped_and_accumulated():
    plain = recorded_fit()
    clipped = recorded_fit(**OPTIONS)
    assert len(plain.norms) == 20
    assert len(clipped.norms) == 8
    assert min(plain.norms) > 0.01
    assert clipped.norms == pytest.approx([0.001] * 8, rel=1e-3)
    by_value = recorded_fit(gradient_clip_val=1e-4, gradient_clip_algorithm="value")
    assert by_value.largest == pytest.approx([1e-4] * 20)


@pytest.mark.parametrize("role", ["model", "source", "exposure"])
def test_mixed_precision_and_dropout_reach_only_the_training_steps(role):
    modes = set()  # of (gradients on, autocast on, training mode)

    class Probed(Dropped):
        def forward(self, users, items):
            modes.add((torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), self.training))
            return super().forward(users, items)

    recmodels.register("probed", Probed)
    name, choice, solver_part = {
        "model": ("probed", {}, lambda model: model.scorer.exposure),
        "source": ("hybrid", {"sources": ["probed"]}, lambda model: model.model.signals),
        "exposure": ("svdpp", {"exposure": "probed"}, lambda model: model.model),
    }[role]
    mixed, plain = (
        recmodels.fit(name, TRAIN, validation=TEST, device="cpu", trainer={"max_epochs": 2} | extra, **choice)
        for extra in (OPTIONS, {})
    )
    assert modes == {(True, True, True), (True, False, True), (False, False, False)}
    torch.testing.assert_close(
        solver_part(mixed).state_dict(), solver_part(plain).state_dict(), atol=0, rtol=0
    )
    assert not mixed.recommend().score.equals(plain.recommend().score)


@pytest.mark.parametrize("option", [*OPTIONS.items(), ("gradient_clip_algorithm", "value")])
def test_a_run_of_solvers_refuses_the_options(option):
    with pytest.raises(recmodels.UserError, match=f"trainer.{option[0]} must be .* only solvers"):
        recmodels.fit("svdpp", TRAIN, solver="adam", trainer=dict([option]))


@pytest.mark.parametrize(
    "choice",
    [
        "model=mine model.batch_size=150 model.epochs=4 exposure=none",
        "model=bias exposure=mine exposure.batch_size=150 exposure.epochs=4",
        "model=hybrid model.sources=[{name:mine,batch_size:150,epochs:4}]",
    ],
)
def test_a_run_with_accumulation_resumes_exactly(command, choice):
    recmodels.register("mine", Dropped)
    FRAME.to_csv("rows.csv", index=False)
    options = (f"trainer.{name}={value}" for name, value in OPTIONS.items())
    line = "train", "data.path=rows.csv", "trainer.accelerator=cpu", *choice.split(), *options
    command(*line, "output_dir=whole")
    command(*line, "output_dir=resumed", "trainer.max_epochs=2")
    weights = [Path(run, "model/tensors.safetensors") for run in ("whole", "resumed")]
    assert weights[0].read_bytes() != weights[1].read_bytes()
    command(*line, "output_dir=resumed", "resume=true")
    assert weights[0].read_bytes() == weights[1].read_bytes()


@pytest.mark.parametrize(
    ("rating", "objective", "followed", "best"),
    [
        (["rating"], "", "val/rmse", min),
        (["rating"], "val/mae", "val/mae", min),
        (["rating"], "val/ndcg@10", "val/rmse", min),
        ([], "", "val/ndcg@10", max),
        ([], "val/recall@20", "val/recall@20", max),
        ([], "val/coverage@10", "val/ndcg@10", max),
    ],
)
def test_early_stopping_keeps_the_best_epoch_by_the_objective(rating, objective, followed, best):
    fold = fold_of(["user", "item", *rating])
    recorder = Recorder()
    loop = Loop(objective=objective, callbacks=[recorder])
    loop.train(recipe(Dropped, epochs=200, learning_rate=0.2), fold.training, fold.validation)
    curve = [metrics[followed] for metrics in recorder.metrics]
    assert len(curve) < 100
    assert loop.done["adam"].kept_epoch == curve.index(best(curve)) + 1


def test_the_commands_objective_is_a_curve_that_agrees_with_the_report(command):
    recmodels.register("mine", Dropped)
    FRAME[["user", "item"]].to_csv("rows.csv", index=False)
    settings = "model=mine model.epochs=3 objective=val/recall@20 evaluation.k=20 trainer.accelerator=cpu"
    command("train", "data.path=rows.csv", *settings.split(), "output_dir=run")
    events = EventAccumulator("run/tensorboard").Reload()
    curve = events.Scalars("val/recall@20")
    (final,) = events.Scalars("val/recall@20_final")
    assert len(curve) == 3
    assert curve[-1].value == pytest.approx(final.value, abs=1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "choice",
    [
        "model=mine model.epochs=60 model.learning_rate=0.2 exposure=none",
        "model=svdpp model.epochs=60 exposure=mine exposure.epochs=60 exposure.learning_rate=0.2",
    ],
)
def test_two_processes_stop_early_together_and_refit_afresh(command, choice):
    Path("mine.py").write_text(example("mine"))
    FRAME.to_csv("rows.csv", index=False)
    line = "train data.path=rows.csv trainer.accelerator=cpu trainer.devices=2 output_dir=run"
    run(sys.executable, "mine.py", *line.split(), *choice.split())
    role = "model" if "model=mine" in choice else "exposure"
    first, last = (
        ChecksummedCheckpointIO().load_checkpoint(f"run/checkpoints/{fit}/{role}-0.ckpt")["progress"]
        for fit in (".", "refit")
    )
    assert last["epochs"] == first["kept_epoch"] < first["epochs"]


def test_two_processes_divide_the_rows():
    data = fold_of().training
    model = recipe(Dropped).build(data.sizes)
    shards = []
    for rank in 0, 1:
        with as_process(rank, 2):
            shards.append(next(model.stages(data)).examples.pair_keys(60))
    assert len(shards[0]) == len(data.rows) // 2
    assert torch.equal(torch.cat(shards), data.rows.pair_keys(60))


class Bag(recmodels.SequenceModel):
    """Predicts the next item from the sum of the earlier items' embeddings."""

    def __init__(self, settings, sizes):
        super().__init__(settings, sizes)
        self.items = torch.nn.Embedding(sizes.items + 1, 4, padding_idx=self.padding)

    def next_logits(self, items):
        return self.items(items).sum(1) @ self.items.weight[:-1].T


@pytest.mark.cuda
@pytest.mark.parametrize("home", ["cpu", "cuda:0"])
@pytest.mark.parametrize("family", [Dropped, Bag, "sasrec"])
def test_a_step_on_a_gpu_makes_no_host_wait(family, home, host_waits):
    waits = []

    class Waits(Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            assert outputs["loss"].is_cuda
            waits.append(host_waits())

    fold = fold_of(["user", "item", "time"])
    loop = Loop(0, TrainerSettings(max_epochs=1), callbacks=[Waits()])
    data = fold.training.to(home)
    validation = fold.validation.to(home)
    model = loop.train(recipe(family, batch_size=300), data, validation, step_device=torch.device("cuda:0"))
    assert len(waits) > 2
    assert len(set(waits)) == 1
    assert model.score_users(data.rows.users[:3]).device == torch.device(home)
