"""The user's graph as numbered nodes, any of which can be written out as a model of their own."""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from farm.records.signature import Dimension
from farm.workers.graph.loading import save_graph
from farm.workers.graph.nodes import stored_tensor, subgraphs_of, with_bodies

Shapes = Mapping[ir.Value, Sequence[Dimension]]

_DRAWS = ("Random", "Bernoulli", "Multinomial", "Dropout")


@dataclass(frozen=True)
class Piece:
    """Some nodes, with all that they need."""

    own: tuple[int, ...]
    constants: tuple[int, ...]  # the nodes that compute its constants; other pieces may have them too
    weights: tuple[ir.Value, ...]
    inputs: tuple[ir.Value, ...]
    outputs: tuple[ir.Value, ...]


class Source:
    def __init__(self, model: ir.Model) -> None:
        _give_weight_outputs_a_node(model.graph)
        self.model = model
        self.nodes = list(model.graph)
        self.reads = [_reads(node) for node in self.nodes]
        self.makers = {value: number for number, node in enumerate(self.nodes) for value in node.outputs}
        self.readers: dict[ir.Value, list[int]] = {}
        for number, values in enumerate(self.reads):
            for value in values:
                self.readers.setdefault(value, []).append(number)
        # By name, with the nodes of a body counting as the node that holds it.
        self.numbers = {inner.name: n for n, node in enumerate(self.nodes) for inner in with_bodies(node)}

    def constant_nodes(self, blocked: Set[int] = frozenset()) -> set[int]:
        """Those that compute constants. They are copied, not cut, since TensorRT needs many as constants."""
        found: set[int] = set()
        for number, node in enumerate(self.nodes):
            is_fixed = all(v.is_initializer() or self.makers.get(v) in found for v in self.reads[number])
            is_result = any(value.is_graph_output() for value in node.outputs)
            if is_fixed and not (draws(node) or is_result or number in blocked):
                found.add(number)
        return found

    def sources(self, constants: Set[int]) -> dict[int, list[int]]:
        """For each node that is not among the constants, the others whose results it reads."""
        return {
            number: [self.makers[v] for v in values if v in self.makers and self.makers[v] not in constants]
            for number, values in enumerate(self.reads)
            if number not in constants
        }

    def piece(self, own: Sequence[int], constants: Set[int]) -> Piece:
        members, pending = set(own), list(reversed(own))
        given: dict[ir.Value, None] = {}
        while pending:
            for value in self.reads[pending.pop()]:
                maker = self.makers.get(value)
                if maker is not None and maker in constants and maker not in members:
                    members.add(maker)
                    pending.append(maker)
                elif maker not in members:
                    given[value] = None
        outputs = (
            value
            for number in own
            for value in self.nodes[number].outputs
            if value.is_graph_output() or not members.issuperset(self.readers.get(value, ()))
        )
        return Piece(
            own=tuple(own),
            constants=tuple(members.difference(own)),
            weights=tuple(value for value in given if value.is_initializer()),
            inputs=tuple(value for value in given if not value.is_initializer()),
            outputs=tuple(outputs),
        )

    def weights_of(self, piece: Piece) -> dict[ir.Value, int]:
        """The size in bytes of each stored tensor that a piece holds."""
        nodes = [inner for n in (*piece.own, *piece.constants) for inner in with_bodies(self.nodes[n])]
        values = [*piece.weights, *(node.outputs[0] for node in nodes if node.op_type == "Constant")]
        values += [v for node in nodes for body in subgraphs_of(node) for v in body.initializers.values()]
        tensors = ((value, stored_tensor(value)) for value in values)
        return {value: tensor.nbytes for value, tensor in tensors if tensor is not None}

    def extract(self, piece: Piece, shapes: Shapes) -> ir.Model:
        """A copy that shares the weights. An input that `shapes` leaves out may have any shape."""
        graph = ir.GraphView(
            piece.inputs,
            piece.outputs,
            nodes=[self.nodes[number] for number in sorted((*piece.own, *piece.constants))],
            initializers=piece.weights,
            opset_imports=dict(self.model.opset_imports),
            name=self.model.graph.name or "model",
        ).clone()
        for original, value in zip(piece.inputs, graph.inputs, strict=True):
            value.shape = ir.Shape(shapes[original]) if original in shapes else None
        for value in graph.outputs:
            value.shape = None
        return ir.Model(graph, ir_version=self.model.ir_version, producer_name="trt-farm")

    def write(self, piece: Piece, path: Path, shapes: Shapes) -> tuple[str, ...]:
        """Returns the names of the files."""
        path.parent.mkdir(parents=True, exist_ok=True)
        return save_graph(self.extract(piece, shapes), path)


def draws(node: ir.Node) -> bool:
    """Whether it may give other results each time."""
    return any(inner.op_type.startswith(_DRAWS) for inner in with_bodies(node))


def names_of(values: Iterable[ir.Value]) -> list[str]:
    return [value.name or "" for value in values]


def _reads(node: ir.Node) -> list[ir.Value]:
    """A node's inputs, and what its bodies take from the graph around them."""
    nodes = list(with_bodies(node))
    values = [value for inner in nodes for value in inner.inputs]
    values += [value for inner in nodes for body in subgraphs_of(inner) for value in body.outputs]
    return list(dict.fromkeys(value for value in values if value is not None and value.graph is node.graph))


def _give_weight_outputs_a_node(graph: ir.Graph) -> None:
    """Every output is then an input, or the result of one node and so of one part."""
    for index, weight in enumerate(list(graph.outputs)):
        if weight.is_initializer():
            name, weight.name = weight.name, f"{weight.name}/farm_weight"
            copy = ir.node("Identity", [weight], name=f"{name}/farm_copy")
            copy.outputs[0].name, copy.outputs[0].type = name, weight.type
            graph.append(copy)
            graph.outputs[index] = copy.outputs[0]
