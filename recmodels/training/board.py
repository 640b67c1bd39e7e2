"""Writes what TensorBoard shows of a run: curves, results, tables, histograms, charts and item factors.

A model trains in stages. A stage is one solver, which the Trainer runs as the `module` of the hooks below.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from recmodels.data.io.writing import printable
from recmodels.models.base import Chart
from recmodels.models.capabilities import charts, item_vectors
from recmodels.ops.devices import on_host
from recmodels.serving.recommender import Recommender
from recmodels.training.charts import draw_chart
from recmodels.training.headline import headline_scalars
from recmodels.training.validation import ListValidator, RatingValidator

# These limits trade detail for smaller logs that are quicker to write.
_HISTOGRAMS_PER_STAGE = 10
_MAX_HISTOGRAM_VALUES = 100_000
_HISTOGRAM_BINS = 48
_MAX_PROJECTED_ITEMS = 10_000  # The projector runs in the browser, so it gets only the most popular items.


class Board(Callback):
    """The TensorBoard log in `folder`. Give a Trainer both this callback and its `logger`, and then close it.

    Only curves and a few headline results are scalars, so that the first screen stays readable. The other
    numbers are in text tables under `tables/`. With `all_metrics`, they are scalars as well. Without
    `histograms`, the parameters' distributions are not logged during training.
    """

    def __init__(self, folder: Path, all_metrics: bool = False, histograms: bool = True) -> None:
        self.all_metrics = all_metrics
        self.histograms = histograms
        self.logger = _CurveLogger(folder, all_metrics)

    @property
    def writer(self) -> SummaryWriter:
        return self.logger.experiment

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.logger.one_epoch_stage = module.stage.name if module.stage.epochs == 1 else None

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        epoch = module.progress.epochs
        interval = max(1, module.stage.epochs // _HISTOGRAMS_PER_STAGE)
        if self.histograms and epoch % interval == 0:
            matrices = {
                name.removesuffix(".weight"): tensor
                for name, tensor in module.model.state_dict().items()
                if tensor.ndim > 1
            }
            self._add_histograms(f"{module.stage.name}/", matrices, epoch)

    @torch.no_grad()
    def show_model(self, recommender: Recommender) -> None:
        """Log a trained model's histograms, charts and item factors."""
        model = recommender.model
        # These are the named columns of factors and biases that the model exports, on the ratings' own scale.
        for name, table in model.tables(recommender.catalogue.scale).items():
            self._add_histograms(f"final/{name}.", table, 0)
        # A rating model may come with an exposure model, which predicts what a user will rate at all.
        for prefix, part in ("", model), ("exposure/", recommender.scorer.exposure):
            for name, chart in charts(part).items():
                self.writer.add_figure(prefix + name, draw_chart(prefix + name, chart), 0, close=False)
                if name == "worth":
                    self._add_ablation(prefix + name, chart)
        self._add_item_projection(recommender)

    def show_result(
        self, settings: Mapping[str, Any], metrics: Mapping[str, float], objective: str, k: int
    ) -> None:
        """Log a run's final metrics, and its settings as a row of the HParams tab.

        The `objective` is always a scalar, and so are the headline metrics of the lists of length `k`.
        """
        self._add_table("metrics", "metric", "value", metrics)
        scalars = headline_scalars(metrics, k, objective)
        # A validation curve samples the users, and leaves out what only a fallback baseline can score.
        # So the value on all the rows gets its own tag.
        curves = (*RatingValidator.names, *ListValidator.names_for(objective))
        for name, value in metrics.items():
            if self.all_metrics or name in curves:
                scalars[name] = value
        for name, value in scalars.items():
            self.writer.add_scalar(f"{name}_final" if name in curves else name, value, 0)
        self._add_hparams(settings)

    def close(self) -> None:
        if self.logger.single_numbers:
            self._add_table("training", "metric", "value", self.logger.single_numbers)
        self.writer.close()

    def _add_hparams(self, settings: Mapping[str, Any]) -> None:
        values = {
            name: value if type(value) in (int, float) else printable(value)
            for name, value in settings.items()
            if value is not None
        }
        # The first record lists the tab's columns. TensorBoard would take them from one arbitrary run, and
        # hide the settings that only other runs have. Without that record, it shows those of all the runs.
        _, *records = hparams(values, {})
        for record in records:
            self.writer.file_writer.add_summary(record)  # type: ignore[attr-defined]

    def _add_ablation(self, name: str, chart: Chart) -> None:
        """Log the hybrid model's chart "worth": how far its loss rises without each source of scores."""
        worth = dict(zip(chart.labels, chart.values.tolist(), strict=True))
        self._add_table(name, "source", "rise in the loss without it", worth)
        if self.all_metrics:
            for source, value in worth.items():
                self.writer.add_scalar(f"{name}/{source}", value, 0)

    def _add_table(self, tag: str, name_header: str, value_header: str, values: Mapping[str, float]) -> None:
        lines = [f"| {name_header} | {value_header} |", "|---|---:|"]
        for name, value in values.items():
            digits = 0 if float(value).is_integer() else 4
            lines.append(f"| `{name}` | {value:.{digits}f} |")
        self.writer.add_text(f"tables/{tag}", "\n".join(lines), 0)

    def _add_item_projection(self, recommender: Recommender) -> None:
        vectors = item_vectors(recommender.model)
        if vectors is None:
            return
        # An item's `share` is the fraction of the users who have it.
        by_popularity = recommender.scorer.popular.share.argsort(descending=True, stable=True)
        items = by_popularity[:_MAX_PROJECTED_ITEMS].cpu()
        titles = recommender.catalogue.titles
        ids = recommender.catalogue.items.strings
        labels = []
        for item in items.tolist():
            title = titles[item] if titles else None
            labels.append([printable(title or ids[item]), printable(ids[item])])
        self.writer.add_embedding(
            vectors.detach().cpu()[items], labels, tag="items", metadata_header=["title", "item"]
        )

    def _add_histograms(self, prefix: str, tensors: Mapping[str, Tensor], step: int) -> None:
        samples = {}
        for name, tensor in tensors.items():
            if tensor.is_floating_point():
                stride = tensor.numel() // _MAX_HISTOGRAM_VALUES + 1
                samples[name] = tensor.detach().flatten()[::stride]
        for name, sample in on_host(samples).items():
            values = sample[torch.isfinite(sample)]
            if len(values):
                self.writer.add_histogram(prefix + name, values, step, bins=_HISTOGRAM_BINS)


class _CurveLogger(TensorBoardLogger):
    """Logs the stages' curves, and collects for a table those of their metrics that are single numbers."""

    def __init__(self, folder: Path, all_metrics: bool) -> None:
        super().__init__(folder, name="", version="", default_hp_metric=False, flush_secs=5, max_queue=1000)
        self.all_metrics = all_metrics
        self.one_epoch_stage: str | None = None  # the running stage's name, if it has only one epoch
        self.single_numbers: dict[str, float] = {}

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        singles = {name: value for name, value in metrics.items() if self._is_single_number(name)}
        self.single_numbers |= singles
        if not self.all_metrics:
            metrics = {name: value for name, value in metrics.items() if name not in singles}
        super().log_metrics(metrics, step)

    def _is_single_number(self, name: str) -> bool:
        if name.endswith("/candidate_recall"):  # The hybrid's candidates are the same in every epoch.
            return True
        is_loss = name.endswith("loss")  # A loss is looked for among the curves, however short its stage is.
        return not is_loss and self.one_epoch_stage in name.split("/")
