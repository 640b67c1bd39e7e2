"""What TensorBoard shows of a run."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from recmodels.data.io.writing import printable
from recmodels.models.capabilities import charts, item_vectors
from recmodels.ops.devices import on_host
from recmodels.serving.recommender import Recommender
from recmodels.training.charts import draw
from recmodels.training.hparams import hparams_summaries
from recmodels.training.validation import Errors, ListQuality

HISTOGRAMS_PER_STAGE = 10
HISTOGRAM_VALUES = 100_000
PROJECTED_ITEMS = 10_000  # the most popular; the projector runs in the browser


class Board(Callback):
    """Beside its `logger`'s curves: histograms while training, then the finished model and its metrics."""

    def __init__(self, folder: Path) -> None:
        self.logger = TensorBoardLogger(
            folder, name="", version="", default_hp_metric=False, flush_secs=5, max_queue=1000
        )

    @property
    def writer(self) -> SummaryWriter:
        return self.logger.experiment

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        epoch = module.progress.epochs
        if epoch % max(1, module.stage.epochs // HISTOGRAMS_PER_STAGE) == 0:
            matrices = {
                name.removesuffix(".weight"): tensor
                for name, tensor in module.model.state_dict().items()
                if tensor.ndim > 1
            }
            self._histograms(f"{module.stage.name}/", matrices, epoch)

    @torch.no_grad()
    def show_model(self, recommender: Recommender) -> None:
        model, catalogue = recommender.model, recommender.catalogue
        for table_name, table in model.tables(catalogue.scale).items():
            self._histograms(f"final/{table_name}.", table, 0)
        beside = {f"exposure/{name}": chart for name, chart in charts(recommender.scorer.exposure).items()}
        for name, chart in (charts(model) | beside).items():
            self.writer.add_figure(name, draw(name, chart), 0, close=False)
        vectors = item_vectors(model)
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
                vectors.detach().cpu()[shown], labels, tag="items", metadata_header=["title", "item"]
            )

    def show_result(
        self,
        settings: Mapping[str, Any],
        metrics: Mapping[str, float],
        objective: str,
        varied: Collection[str] = (),
    ) -> None:
        # The curves keep their names. They leave out fallbacks, and sample the users.
        curves = *Errors.names, *ListQuality.names_for(objective)
        metrics = {f"{name}_final" if name in curves else name: value for name, value in metrics.items()}
        for name, value in metrics.items():
            self.writer.add_scalar(name, value, 0)
        for summary in hparams_summaries(settings, metrics, varied):
            self.writer.file_writer.add_summary(summary)  # type: ignore[attr-defined]

    def close(self) -> None:
        self.writer.close()

    def _histograms(self, prefix: str, tensors: Mapping[str, Tensor], step: int) -> None:
        samples = {
            name: tensor.detach().flatten()[:: tensor.numel() // HISTOGRAM_VALUES + 1]
            for name, tensor in tensors.items()
            if tensor.is_floating_point()
        }
        for name, sample in on_host(samples).items():
            if len(values := sample[torch.isfinite(sample)]):
                self.writer.add_histogram(prefix + name, values, step, bins=48)
