"""What a graph says about its valid inputs, and about how closely its outputs can be compared."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import onnx.inliner
import onnx_ir as ir

from farm.models.onnx_file import open_model
from farm.workers.graph.inference import infer_model
from farm.workers.graph.loading import make_names_unique, read_graph
from farm.workers.graph.nodes import (
    all_values,
    attribute,
    input_at,
    made_by,
    reachable,
    size_of,
    source_of,
    stored_tensor,
    subgraphs_of,
)

Shape = tuple[int, ...]

_KEEP_ORDER = {"Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten"}
_KEEP_SHAPE = {"Cast", "Identity", "DequantizeLinear"}
_MOVE_VALUES = _KEEP_ORDER | {"Transpose", "Expand", "Slice", "Tile", "Split", "Gather", "Concat"}
_READ_ONLY_SHAPE = {"Shape", "Size"}
_RANDOM = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
_RANDOM |= {"Bernoulli", "Multinomial"}
_RANKING = {"ArgMax", "ArgMin", "TopK"}
_SELECTING = {"NonZero", "NonMaxSuppression", "Compress", "Unique"}
_PICKING = _SELECTING | {"TopK"}
STEPS = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal", "Floor", "Ceil", "Round", "Sign"}
STEPS |= {"Hardmax", "Mod", "ThresholdedRelu", "Shrink"} | _RANKING | _SELECTING
_GIVE_SIZES = STEPS | {"Cast", "CastLike", "Bernoulli", "Multinomial", "Range", "Resize", "Upsample"}
HIDDEN_MATMULS = ("RNN", "GRU", "LSTM", "STFT")  # TensorRT makes their matmuls, so none can be split
_QUANTIZED = ("Quantize", "QLinear", "Integer", "QAttention", "QGemm")
_NEED_POSITIVE = {("Log", 0), ("Sqrt", 0), ("Pow", 0), ("Reciprocal", 0), ("Div", 1), ("Mod", 1)}
_NEED_POSITIVE |= {("Range", 2), ("Resize", 2), ("TopK", 1), ("Loop", 0), ("Tile", 1)}
_LAYERS = frozenset({"Attention", "Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"})
_INDEXING = {"Gather", "GatherElements", "GatherND", "GatherBlockQuantized"}
_INDEXING |= {"Scatter", "ScatterElements", "ScatterND"}
_EMBEDDING_TABLES = {0: 2, 1: 4, 8: 3}  # EmbedLayerNormalization: where each kind of id has its table


@dataclass(frozen=True)
class IndexUse:
    """An input's values are positions in `table`."""

    table: str
    axis: int | None  # None where the input's last axis holds one coordinate for each leading axis
    distinct: bool = False  # a scatter, whose result is undefined if a position repeats


@dataclass(frozen=True)
class Ranking:
    """An output holds the positions of the best scores along an axis."""

    positions: str  # as the ranking node gives them
    axis: int
    ordered: bool


class GraphFacts:
    """Read from the graph alone: the weights stay on disk."""

    def __init__(self, path: Path) -> None:
        proto = open_model(path)
        # Unlike that of `onnx-ir`, this inliner passes over a function of another opset, and does not fail.
        self._proto = onnx.inliner.inline_local_functions(proto) if proto.functions else proto
        del self._proto.graph.value_info[:]  # it holds for the shapes that the model was exported with
        model = self._read()
        self._nodes = list(model.graph.all_nodes())
        self._values = {value.name: value for value in all_values(model)}
        self._downstream = Downstream(model.graph)

    @cached_property
    def multiplied_weights(self) -> int:
        """How many weights there are, less those in tables that are only looked up."""
        return sum(
            tensor.size
            for value, tensor in self._constants.items()
            if any(node.op_type not in _INDEXING for node, _ in _readers(value))
        )

    @cached_property
    def layers(self) -> int:
        """How many matmuls and convolutions there are."""
        return sum(node.op_type in _LAYERS for node in self._nodes)

    @cached_property
    def random(self) -> set[str]:
        """The tensors that depend on a random operator."""
        return self._downstream_of(lambda node: node.op_type in _RANDOM or _drops_out(node))

    @cached_property
    def has_sizes_by_chance(self) -> bool:
        """Whether any tensor's shape may depend on a random operator."""
        sizing = (node for node in self._nodes if node.op_type in _GIVE_SIZES)
        return any(value.name in self.random for node in sizing for value in node.outputs)

    @cached_property
    def quantized(self) -> set[str]:
        """The tensors that depend on a quantized operator."""
        return self._downstream_of(is_quantized)

    def is_picked(self, name: str) -> bool:
        """Whether the data may decide which rows a tensor has, or their order."""
        return name in self._picked

    def pickers_behind(self, name: str) -> frozenset[ir.Node]:
        """The nodes that decide it."""
        makers = (value.producer() for value in reachable([self._values[name]], _computed_with))
        return frozenset(node for node in makers if node and node.op_type in _PICKING)

    def ranking_behind(self, output: str) -> Ranking | None:
        value = source_of(self._values[output], _KEEP_ORDER) if output in self._values else None
        node = made_by(value, *_RANKING)
        if node is None or value is not node.outputs[-1]:
            return None
        axis = attribute(node, "axis", -1 if node.op_type == "TopK" else 0)
        return Ranking(node.outputs[-1].name or "", axis, bool(attribute(node, "sorted", 1)))

    def needs_positive(self, name: str) -> bool:
        return any((node.op_type, position) in _NEED_POSITIVE for node, position in self._uses(name))

    def is_inverted(self, name: str) -> bool:
        return any(node.op_type == "Inverse" for node, _ in self._uses(name))

    def index_uses(self, name: str) -> list[IndexUse]:
        uses = []
        for node, position in self._uses(name):
            if node.op_type in _INDEXING and position == 1:
                axis = None if node.op_type.endswith("ND") else attribute(node, "axis", 0)
                uses.append(IndexUse(_input_name(node, 0), axis, node.op_type.startswith("Scatter")))
            elif node.op_type == "RoiAlign" and position == 2:
                uses.append(IndexUse(_input_name(node, 0), 0))
            elif node.op_type.endswith("EmbedLayerNormalization") and position in _EMBEDDING_TABLES:
                uses.append(IndexUse(_input_name(node, _EMBEDDING_TABLES[position]), 0))
        return uses

    def shape_of(self, name: str, inputs: Mapping[str, Shape]) -> tuple[int | None, ...] | None:
        """A tensor's shape when the inputs have these, as far as it can be told."""
        if name not in self._values:
            return None
        source = source_of(self._values[name], _KEEP_SHAPE)
        if source.name and source.name in inputs:
            return inputs[source.name]
        if source in self._constants:
            return tuple(self._constants[source].shape.numpy())
        model = self._read()  # afresh, since inference keeps the sizes that it found before
        for value in model.graph.inputs:
            if value.name and value.name in inputs:
                value.shape = ir.Shape(inputs[value.name])
        model.graph.sort()
        infer_model(model)
        found = next(value for value in all_values(model) if value.name == source.name)
        if found.shape is None:
            return None
        return tuple(size_of(found, axis) or None for axis in range(len(found.shape)))

    def _read(self) -> ir.Model:
        model = read_graph(self._proto)
        make_names_unique(model)
        return model

    @cached_property
    def _picked(self) -> set[str]:
        return self._downstream_of(lambda node: node.op_type in _PICKING)

    @cached_property
    def _constants(self) -> dict[ir.Value, ir.TensorProtocol]:
        return {v: tensor for v in self._values.values() if (tensor := stored_tensor(v)) is not None}

    def _uses(self, name: str) -> Iterator[tuple[ir.Node, int]]:
        """The nodes that get a tensor's values unchanged, however rearranged."""

        def rearranged(value: ir.Value) -> list[ir.Value]:
            return [result for node, at in _readers(value) if _moves(node, at) for result in node.outputs]

        holders = reachable([self._values[name]], rearranged) if name in self._values else []
        return (use for value in holders for use in _readers(value) if not _moves(*use))

    def _downstream_of(self, matches: Callable[[ir.Node], bool]) -> set[str]:
        return self._downstream.names(
            value for node in self._nodes if matches(node) for value in node.outputs
        )


class Downstream:
    """What is computed from some tensors' values, in bodies too. A look at a shape does not count."""

    def __init__(self, graph: ir.Graph) -> None:
        # Each output of a body, to the If, Loop or Scan that hands it on.
        self._owners = {
            v: node for node in graph.all_nodes() for body in subgraphs_of(node) for v in body.outputs
        }

    def of(self, sources: Iterable[ir.Value]) -> set[ir.Value]:
        return set(reachable(sources, self._computed_from))

    def names(self, sources: Iterable[ir.Value]) -> set[str]:
        return {value.name for value in self.of(sources) if value.name}

    def _computed_from(self, value: ir.Value) -> Iterator[ir.Value]:
        if value in self._owners:
            yield from self._owners[value].outputs
        for node, _ in _readers(value):
            yield from node.outputs
            yield from (parameter for body in subgraphs_of(node) for parameter in body.inputs)


def is_quantized(node: ir.Node) -> bool:
    """Whether it makes codes, or computes with them. Weights that are only stored as codes round nothing."""
    return any(part in node.op_type for part in _QUANTIZED) and node.op_type != "GatherBlockQuantized"


def _readers(value: ir.Value) -> list[tuple[ir.Node, int]]:
    return [use for use in value.uses() if use.node.op_type not in _READ_ONLY_SHAPE]


def _computed_with(value: ir.Value) -> list[ir.Value | None]:
    if (node := value.producer()) is None or node.op_type in _READ_ONLY_SHAPE:
        return []
    return [*node.inputs, *(result for body in subgraphs_of(node) for result in body.outputs)]


def _moves(node: ir.Node, position: int) -> bool:
    return node.op_type in _MOVE_VALUES and (position == 0 or node.op_type == "Concat")


def _input_name(node: ir.Node, index: int) -> str:
    value = input_at(node, index)
    return (value and value.name) or ""


def _drops_out(node: ir.Node) -> bool:
    if node.op_type != "Dropout" or input_at(node, 2) is None:
        return False
    training = stored_tensor(node.inputs[2])
    return training is None or bool(training.numpy())
