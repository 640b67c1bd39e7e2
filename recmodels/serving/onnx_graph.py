"""A model as an ONNX graph: from row numbers to what `predict` returns, or its own `Graph`."""

import warnings
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn

from recmodels.data.indexed import Scale
from recmodels.errors import require
from recmodels.models.base import Graph, Model
from recmodels.models.capabilities import HasGraph

_GRAPH = "model.onnx"
_WEIGHTS = f"{_GRAPH}.data"  # PyTorch's name for a graph's external data
_MOST_INLINE_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the nodes


_PAIRS = Graph(
    "forward", {side: torch.zeros(3, dtype=torch.int64) for side in ("users", "items")}, ("pairs",), "scores"
)


class _Exported(nn.Module):
    def __init__(self, model: Model, graph: Graph, scale: Scale) -> None:
        super().__init__()
        self.model = model
        self.graph = graph
        self.scale = scale

    def forward(self, *arguments: Tensor) -> Tensor:
        if self.graph is not _PAIRS:
            return getattr(self.model, self.graph.method)(*arguments)
        scores, scale = self.model(*arguments).reshape(-1), self.scale
        if not self.model.scores_ratings:
            return scores
        return (scores * scale.std + scale.mean).clamp(scale.low, scale.high)


class OnnxGraph:
    """For pairs, the inputs are int64 `users` and `items` of any one length, and the output is `scores`.

    Weights that are too large for the graph's file go to a second one beside it.
    """

    def __init__(self, name: str, model: Model, scale: Scale) -> None:
        graph = model.graph() if isinstance(model, HasGraph) else _PAIRS
        self._program = _traced(name, model, graph, scale)
        weights = (value.const_value for value in self._program.model.graph.initializers.values())
        is_large = sum(tensor.nbytes for tensor in weights if tensor is not None) > _MOST_INLINE_BYTES
        # Each file, with the names that it holds.
        self.files: dict[str, list[str]] = {_GRAPH: [*graph.example, graph.output]}
        if is_large:
            self.files[_WEIGHTS] = []

    def save(self, folder: Path) -> None:
        if _WEIGHTS in self.files:
            self._program.save(folder / _GRAPH, external_data=True)
        else:
            (folder / _GRAPH).write_bytes(self._program.model_proto.SerializeToString())


def _traced(name: str, model: Model, graph: Graph, scale: Scale) -> "torch.onnx.ONNXProgram":
    require(
        model.is_traceable or graph is not _PAIRS,
        f"{name} has no ONNX form, since its scores need a user's whole history. Export it as parquet.",
    )
    require(find_spec("onnxscript"), "ONNX export needs the extra: pip install 'recmodels[onnx]'.")
    on_cpu = model.blank(model.settings, model.sizes)
    on_cpu.load_state_dict(model.state_dict())
    dimensions = dict(enumerate(map(torch.export.Dim, graph.dimensions)))
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            _Exported(on_cpu, graph, scale).eval(),
            tuple(graph.example.values()),
            input_names=list(graph.example),
            output_names=[graph.output],
            dynamic_shapes=(tuple(dimensions for _ in graph.example),),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph:  # these hold stack traces, with paths of this machine
        node.metadata_props.clear()
    return program
