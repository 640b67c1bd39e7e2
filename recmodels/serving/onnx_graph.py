"""A model's `forward` as an ONNX graph, from row numbers to what `predict` returns."""

import warnings
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn

from recmodels.data.indexed import Scale
from recmodels.errors import require
from recmodels.models.base import Model

_GRAPH = "model.onnx"
_WEIGHTS = f"{_GRAPH}.data"  # PyTorch's name for a graph's external data
_MOST_INLINE_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the nodes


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


class OnnxGraph:
    """The inputs are int64 `users` and `items` of any one length, and the output is `scores`.

    Weights that are too large for the graph's file go to a second one beside it.
    """

    def __init__(self, name: str, model: Model, scale: Scale) -> None:
        self._program = _traced(name, model, scale)
        weights = (value.const_value for value in self._program.model.graph.initializers.values())
        is_large = sum(tensor.nbytes for tensor in weights if tensor is not None) > _MOST_INLINE_BYTES
        # Each file, with the names that it holds.
        self.files: dict[str, list[str]] = {_GRAPH: ["users", "items", "scores"]}
        if is_large:
            self.files[_WEIGHTS] = []

    def save(self, folder: Path) -> None:
        if _WEIGHTS in self.files:
            self._program.save(folder / _GRAPH, external_data=True)
        else:
            (folder / _GRAPH).write_bytes(self._program.model_proto.SerializeToString())


def _traced(name: str, model: Model, scale: Scale) -> "torch.onnx.ONNXProgram":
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
    for node in program.model.graph:  # these hold stack traces, with paths of this machine
        node.metadata_props.clear()
    return program
