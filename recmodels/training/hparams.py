"""A run's row in TensorBoard's HParams tab. `SummaryWriter.add_hparams` would start a second run for it."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, get_args

from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2
from torch.utils.tensorboard.summary import hparams

from recmodels.data.io.writing import printable
from recmodels.models.registry import FAMILIES

_FIRST_SETTINGS = ("data", "model.name", "model.rank", "model.epochs", "seed")
_FIRST_METRICS = (
    "val/rmse_final",
    "val/ndcg@10_final",
    "test/rmse",
    "test/ndcg@10",
    "fit_seconds",
    "test/mae",
    "test/recall@10",
)


def hparams_summaries(
    settings: Mapping[str, Any], metric_names: Iterable[str], varied: Collection[str] = ()
) -> list[Summary]:
    # TensorBoard takes its columns from any one run, so each run names those of every model.
    is_number = {name: type(value) in (int, float) for name, value in settings.items()} | {
        f"model.{name}": bool({int, float} & {field.annotation, *get_args(field.annotation)})
        for model in FAMILIES.values()
        for name, field in model.Settings.model_fields.items()
    }
    layout = api_pb2.Experiment()
    for name, numeric in is_number.items():
        kind = api_pb2.DATA_TYPE_FLOAT64 if numeric else api_pb2.DATA_TYPE_STRING
        layout.hparam_infos.add(
            name=name, type=kind, differs=name in (varied or _FIRST_SETTINGS)
        )  # those are ticked at first
    for name in dict.fromkeys([*_FIRST_METRICS, *metric_names]):
        layout.metric_infos.add().name.tag = name
    content = metadata.create_summary_metadata(plugin_data_pb2.HParamsPluginData(experiment=layout))

    values = {
        name: value if type(value) in (int, float) else printable(value)
        for name, value in settings.items()
        if value is not None
    }
    _, start, end = hparams(values, {})
    return [Summary(value=[Summary.Value(tag=metadata.EXPERIMENT_TAG, metadata=content)]), start, end]
