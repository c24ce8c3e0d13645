"""Find out whether a model can run some shapes, without its weights and without running it.

Concrete shapes go from node to node, along with the small tensors that the model computes from them.
Whatever depends on data is unknown, and a node with an unknown input is never blamed.

`graph.inference` would be too slow, and would miss faults. The planner tries many shapes (20 for a log of 30
shapes). On all-MiniLM-L6-v2 a try takes 4 ms here and 34 ms there, after 68 ms to load the graph. And ONNX's
inference follows too few values to see that 600 tokens run off that model's table of 512 positions.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner

from farm.models.onnx_file import open_model
from farm.records.profile import Sizes
from farm.records.signature import TensorSpec
from farm.shapes.dimensions import static_shape
from farm.shapes.space import Trial
from farm.workers.graph.propagation import compute_rules, layout_rules
from farm.workers.graph.propagation.lookups import find_lookups
from farm.workers.graph.propagation.onnx_rule import infer
from farm.workers.graph.propagation.symbols import CannotRunError, Node, Tensor, stored

_RULES = layout_rules.RULES | compute_rules.RULES
# What a rule raises when it cannot tell, or when a node is malformed, which is the parser's to report.
CANNOT_TELL = (
    *(LookupError, ValueError, TypeError, ArithmeticError, AttributeError, RuntimeError),
    *(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, onnx.defs.SchemaError),
)
_BYTES_PER_ELEMENT = 4

Tensors = dict[str, Tensor]  # those that are known
Results = Tensor | list[Tensor | None]


class Propagation:
    """Tries shapes on one model, for the planner. The file is read on the first call."""

    def __init__(self, path: Path, inputs: Sequence[TensorSpec]) -> None:
        self._path = path
        self._inputs = inputs

    def __call__(self, shapes: Sizes, values: Sizes) -> Trial:
        try:
            tensors = self.tensors(shapes, values)
        except CannotRunError as error:
            return Trial(str(error))
        computed = (tensors[name].size for name in self._graph.varying if name in tensors)
        return Trial(None, max(computed, default=0) * _BYTES_PER_ELEMENT)

    def tensors(self, shapes: Sizes, values: Sizes) -> Tensors:
        """Every tensor whose shape follows from the inputs'. Raises CannotRunError."""
        graph, fed = self._graph, {}
        for spec in self._inputs:
            dtype = graph.input_types.get(spec.name)
            shape = shapes.get(spec.name, static_shape(spec))
            if dtype and spec.name in values:
                content = np.array(values[spec.name]).astype(onnx.helper.tensor_dtype_to_np_dtype(dtype))
                content = content if shape is None else content.reshape(shape)
                fed[spec.name] = Tensor(dtype, content.shape, content)
            elif dtype and shape is not None:
                fed[spec.name] = Tensor(dtype, tuple(shape))
        with np.errstate(all="ignore"):
            return graph.run(fed)

    @cached_property
    def _graph(self) -> "_Graph":
        model = open_model(self._path)
        if model.functions:
            try:
                model = onnx.inliner.inline_local_functions(model)
            except CANNOT_TELL:
                model.ClearField("functions")
        opsets = opsets_of(model)
        with np.errstate(all="ignore"):
            return _Graph(model.graph, opsets, self._path.parent, {spec.name for spec in self._inputs})


class _Graph:
    """The nodes that the outputs need, in order, with all that no input decides worked out once."""

    def __init__(
        self, proto: onnx.GraphProto, opsets: Mapping[str, int], folder: Path, fed: set[str]
    ) -> None:
        self.input_types = {value.name: value.type.tensor_type.elem_type for value in proto.input}
        self.outputs = [value.name for value in proto.output]
        self._constants = {t.name: stored(t, folder) for t in proto.initializer if t.name not in fed}
        nodes = [read_node(node, opsets, folder) for node in proto.node]
        self._branches = {
            id(node): [
                _Graph(node.attributes[side], opsets, folder, set())
                for side in ("else_branch", "then_branch")
            ]
            for node in nodes
            if node.operator == "If" and node.attributes.keys() >= {"else_branch", "then_branch"}
        }
        self._steps: list[Node] = []
        self.varying: list[str] = []
        settled = set(self._constants) | {""}
        used = set(self.outputs)
        for node in in_order(nodes, self.outputs, self._needs):
            needs = self._needs(node)
            used.update(needs)
            if settled.issuperset(needs):
                settled.update(node.outputs)
                self._settle(node)
            else:
                self._steps.append(node)
                self.varying += node.outputs
        self.outer = used - settled - set(self.varying)
        self._lookups = list(find_lookups(self._steps))

    def run(self, outer: Tensors) -> Tensors:
        tensors = outer | self._constants
        for node in self._steps:
            self._apply(node, tensors)
        for lookup in self._lookups:
            lookup.check(tensors)
        return tensors

    def _settle(self, node: Node) -> None:
        try:
            self._apply(node, self._constants)
        except CannotRunError:  # no choice of shapes would fix it
            return

    def _apply(self, node: Node, tensors: Tensors) -> None:
        try:
            inputs = [tensors[name] if name else None for name in node.inputs]
            if node.operator == "If":
                results: Results = self._branch(node, tensors)
            else:
                results = follow_rule(node, inputs)
        except CANNOT_TELL:
            return
        if isinstance(results, Tensor):
            tensors[node.outputs[0]] = results
        else:
            tensors.update(
                (name, result) for name, result in zip(node.outputs, results, strict=False) if result
            )

    def _branch(self, node: Node, tensors: Tensors) -> list[Tensor | None]:
        branches, condition = self._branches[id(node)], tensors[node.inputs[0]].value
        if condition is not None:
            taken = branches[bool(condition.item())]
            return list(map(taken.run(tensors).get, taken.outputs))
        try:
            sides = [list(map(branch.run(tensors).get, branch.outputs)) for branch in branches]
        except CannotRunError:  # the data may never take that branch
            return []
        pairs = zip(*sides, strict=True)
        return [Tensor(a.dtype, a.shape) if a and b and a.shape == b.shape else None for a, b in pairs]

    def _needs(self, node: Node) -> list[str]:
        if node.operator != "If":
            return node.inputs
        return node.inputs + sorted(
            name for branch in self._branches.get(id(node), ()) for name in branch.outer
        )


def in_order(nodes: list[Node], outputs: list[str], needs: Callable[[Node], list[str]]) -> Iterator[Node]:
    """Depth first from the outputs, since a file's nodes may be unsorted or unused."""
    makers = {name: node for node in nodes for name in node.outputs if name}
    entered: set[int] = set()
    stack = [(makers[name], False) for name in reversed(outputs) if name in makers]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            yield node
        elif id(node) not in entered:
            entered.add(id(node))
            stack.append((node, True))
            stack += [(makers[name], False) for name in reversed(needs(node)) if name in makers]


def follow_rule(node: Node, inputs: Sequence[Tensor | None]) -> Results:
    rule: Callable[..., Results] = _RULES.get(node.operator) or infer
    try:
        return rule(node, *inputs)
    except CannotRunError as error:
        raise CannotRunError(f"{node} {error}") from None


def read_node(proto: onnx.NodeProto, opsets: Mapping[str, int], folder: Path) -> Node:
    domain = _domain(proto.domain)
    operator = f"{domain}.{proto.op_type}" if domain else proto.op_type
    opset = opsets.get(domain, 1) if domain != "com.microsoft" else opsets.get("", 1)
    return Node(proto, operator, proto.input[:], proto.output[:], opset, folder)


def opsets_of(model: onnx.ModelProto) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in model.opset_import}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name
