"""Exports a model as an ONNX graph."""

import warnings
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn

from recmodels.data.indexed import Scale
from recmodels.errors import require
from recmodels.models.base import Graph, Model
from recmodels.models.capabilities import HasGraph

_GRAPH_FILE = "model.onnx"
_WEIGHTS_FILE = f"{_GRAPH_FILE}.data"  # This is PyTorch's name for a graph's external data.
_MAX_INLINE_BYTES = 2**31 - 2**24  # Protobuf allows 2 GiB in a file. This leaves 16 MiB for the nodes.
# PyTorch 2.6 cannot trace a slice of an unbounded axis, and would export that axis with a static length.
_MAX_AXIS_LENGTH = 2**31

# This is the graph of any model that does not declare its own.
_PAIR_GRAPH = Graph(
    method="forward",
    example={side: torch.zeros(3, dtype=torch.int64) for side in ("users", "items")},
    dimensions=("pairs",),
    output="scores",
)


class _ExportedModule(nn.Module):
    """Calls the graph's method of a model. Predicted ratings are converted back to the data's own scale."""

    def __init__(self, model: Model, graph: Graph, scale: Scale) -> None:
        super().__init__()
        self.model = model
        self.graph = graph
        self.scale = scale

    def forward(self, *arguments: Tensor) -> Tensor:
        if self.graph is not _PAIR_GRAPH:
            return getattr(self.model, self.graph.method)(*arguments)
        scores = self.model(*arguments).reshape(-1)
        if not self.model.scores_ratings:  # The scores only rank items, and are not standardized ratings.
            return scores
        ratings = scores * self.scale.std + self.scale.mean
        return ratings.clamp(self.scale.low, self.scale.high)


class OnnxGraph:
    """A model that has been traced to ONNX and is ready to be saved.

    Unless the model declares its own `Graph`, the inputs are the int64 indices `users` (n,) and `items` (n,),
    and the output `scores` (n,) is what `Recommender.predict` returns. Weights that are too large for the
    graph's file go to a second file beside it.

    Attributes:
        files: The files that `save` will write, each with the names of the inputs and outputs that it holds.
    """

    def __init__(self, name: str, model: Model, scale: Scale) -> None:
        graph = model.graph() if isinstance(model, HasGraph) else _PAIR_GRAPH
        self._program = _trace(name, model, graph, scale)
        weights = [value.const_value for value in self._program.model.graph.initializers.values()]
        n_bytes = sum(tensor.nbytes for tensor in weights if tensor is not None)
        self.files: dict[str, list[str]] = {_GRAPH_FILE: [*graph.example, graph.output]}
        if n_bytes > _MAX_INLINE_BYTES:
            self.files[_WEIGHTS_FILE] = []

    def save(self, folder: Path) -> None:
        if _WEIGHTS_FILE in self.files:
            self._program.save(folder / _GRAPH_FILE, external_data=True)
        else:
            (folder / _GRAPH_FILE).write_bytes(self._program.model_proto.SerializeToString())


def _trace(name: str, model: Model, graph: Graph, scale: Scale) -> "torch.onnx.ONNXProgram":
    """Trace a copy of the model on the CPU. Errors call the model `name`."""
    require(
        model.is_traceable or graph is not _PAIR_GRAPH,
        f"{name} has no ONNX form, since its scores need a user's whole history. Export it as parquet.",
    )
    require(find_spec("onnxscript"), "ONNX export needs the extra: pip install 'recmodels[onnx]'.")
    cpu_model = model.blank(model.settings, model.sizes)  # This builds an untrained model on the CPU.
    cpu_model.load_state_dict(model.state_dict())
    dimensions = [torch.export.Dim(dimension, max=_MAX_AXIS_LENGTH) for dimension in graph.dimensions]
    dynamic_axes = dict(enumerate(dimensions))
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            _ExportedModule(cpu_model, graph, scale).eval(),
            tuple(graph.example.values()),
            input_names=list(graph.example),
            output_names=[graph.output],
            dynamic_shapes=(tuple(dynamic_axes for _ in graph.example),),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # The metadata holds stack traces, which would reveal local paths.
    return program
