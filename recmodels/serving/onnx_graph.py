"""A model's `forward` as an ONNX graph, from row numbers to what `predict` returns."""

import warnings
from importlib.util import find_spec

import torch
from torch import Tensor, nn

from recmodels.data.indexed import Scale
from recmodels.errors import require
from recmodels.models.base import Model


class _Predictor(nn.Module):
    def __init__(self, model: Model, scale: Scale) -> None:
        super().__init__()
        self.model, self.scale = model, scale

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        scores, scale = self.model(users, items).reshape(-1), self.scale
        return (
            (scores * scale.std + scale.mean).clamp(scale.low, scale.high)
            if self.model.scores_ratings
            else scores
        )


def onnx_bytes(name: str, model: Model, scale: Scale) -> bytes:
    """The inputs are int64 `users` and `items` of any one length, and the output is `scores`."""
    require(
        model.is_traceable,
        f"{name} has no ONNX form, since its scores need a user's whole history. Export it as parquet.",
    )
    require(find_spec("onnxscript"), "ONNX export needs the extra: pip install 'recmodels[onnx]'.")
    on_cpu = model.blank(model.settings, model.sizes)
    on_cpu.load_state_dict(model.state_dict())
    predictor, batch = _Predictor(on_cpu, scale).eval(), torch.export.Dim("pairs")
    example = tuple(torch.zeros(3, dtype=torch.int64) for _ in range(2))
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            predictor,
            example,
            input_names=["users", "items"],
            output_names=["scores"],
            dynamic_shapes=[{0: batch}, {0: batch}],
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    graph = program.model_proto
    for node in graph.graph.node:  # these hold stack traces, with paths of this machine
        del node.metadata_props[:]
    return graph.SerializeToString()
