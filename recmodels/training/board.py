"""What TensorBoard shows of a run."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from recmodels.data.io.writing import printable
from recmodels.ops.devices import on_host
from recmodels.serving.recommender import Recommender
from recmodels.training.charts import draw
from recmodels.training.hparams import hparams_summaries

HISTOGRAMS_PER_STAGE = 10
HISTOGRAM_VALUES = 100_000
PROJECTED_ITEMS = 10_000  # the most popular; the projector runs in the browser


class Board(Callback):
    """Curves, throughput and histograms while training; then the finished model and its metrics."""

    def __init__(self, folder: Path) -> None:
        self.writer = SummaryWriter(str(folder), flush_secs=5, max_queue=1000)
        self._stage_offsets: dict[str, int] = {}  # stages share the validation curves, one after another
        self._validated_epochs = 0

    def on_train_epoch_start(self, trainer: Trainer, module: Any) -> None:
        self._started = time.perf_counter()

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        epoch, seconds = module.epochs_done, time.perf_counter() - self._started
        offset = self._stage_offsets.setdefault(module.key, self._validated_epochs)
        for name, value in module.metrics.items():
            if name.startswith("val/"):
                self._validated_epochs = offset + epoch
            self.writer.add_scalar(name, value, offset + epoch if name.startswith("val/") else epoch)
        self.writer.add_scalar(f"ratings_per_second/{module.stage.name}", module.n_rows / seconds, epoch)
        if epoch % max(1, module.stage.epochs // HISTOGRAMS_PER_STAGE) == 0:
            matrices = {name: tensor for name, tensor in module.model.state_dict().items() if tensor.ndim > 1}
            self._histograms(f"{module.stage.name}/", matrices, epoch)

    def show_model(self, recommender: Recommender) -> None:
        model, catalogue = recommender.model, recommender.catalogue
        for table_name, table in model.tables(catalogue.scale).items():
            self._histograms(f"final/{table_name}.", table, 0)
        for name, chart in model.charts().items():
            self.writer.add_figure(name, draw(name, chart), 0, close=False)
        vectors = model.item_vectors()
        if vectors is not None:
            shown = recommender.scorer.popular.share.argsort(descending=True, stable=True)[
                :PROJECTED_ITEMS
            ].cpu()
            titles, ids = catalogue.titles, catalogue.items.texts
            labels = [
                [printable((titles and titles[item]) or ids[item]), printable(ids[item])]
                for item in shown.tolist()
            ]
            self.writer.add_embedding(
                vectors.cpu()[shown], labels, tag="items", metadata_header=["title", "item"]
            )

    def show_result(self, settings: Mapping[str, Any], metrics: Mapping[str, float]) -> None:
        for summary in hparams_summaries(settings, metrics):
            self.writer.file_writer.add_summary(summary)  # type: ignore[attr-defined]
        for name, value in metrics.items():
            self.writer.add_scalar(name, value, 0)

    def close(self) -> None:
        self.writer.close()

    def _histograms(self, prefix: str, tensors: Mapping[str, Tensor], step: int) -> None:
        samples = {
            name: tensor.flatten()[:: tensor.numel() // HISTOGRAM_VALUES + 1]
            for name, tensor in tensors.items()
            if tensor.is_floating_point()
        }
        for name, sample in on_host(samples).items():
            if len(values := sample[torch.isfinite(sample)]):
                self.writer.add_histogram(prefix + name, values, step, bins=48)
