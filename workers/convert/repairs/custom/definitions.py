"""How a custom node is defined. Like TensorRT's parser, this goes by its type and ignores its domain."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import onnx_ir as ir

from farm.workers.convert.rewriting import (
    Builder,
    CannotRepairError,
    Condition,
    Context,
    NodeRewrite,
    Replacement,
    always,
    replace_node,
)
from farm.workers.graph.inference import infer_node
from farm.workers.graph.nodes import attribute, is_removed
from farm.workers.graph.opsets import WORKING_OPSET


@dataclass(frozen=True)
class _Definition:
    function: NodeRewrite
    name: str
    description: str
    cost: str | None
    opset: int
    when: Condition
    is_native: Condition


_DEFINITIONS: dict[str, list[_Definition]] = {}


def _has_plugin(context: Context, node: ir.Node) -> bool:
    return context.flavour == "trt" and context.parser.refusal(node, context.model) is None


def defines(
    *op_types: str,
    name: str = "custom-node",
    description: str = "a plugin's node is written in standard operators",
    cost: str | None = None,
    opset: int = WORKING_OPSET,
    when: Condition = always,
    is_native: Condition = _has_plugin,
) -> Callable[[NodeRewrite], NodeRewrite]:
    """`when` tells the nodes apart from others of their type. An engine keeps one that `is_native`."""

    def declare(function: NodeRewrite) -> NodeRewrite:
        for op_type in op_types:
            found = _Definition(function, name, description, cost, opset, when, is_native)
            _DEFINITIONS.setdefault(op_type, []).append(found)
        return function

    return declare


def setting(node: ir.Node, name: str, default: Any = None) -> Any:
    """A plugin reads a list's first number, and some exporters write `background_class=[-1]`."""
    found = attribute(node, name, default)
    if isinstance(found, ir.TensorProtocol):
        found = found.numpy().ravel().tolist()
    return found[0] if isinstance(found, tuple | list) else found


def has_definition(operator: str) -> bool:
    return operator.rpartition("::")[2] in _DEFINITIONS


def define_custom_nodes(context: Context, *, keep_native: bool) -> None:
    # A standard operator that has a definition here needs it only beside a custom one, or for its type.
    operators = [operator for operator in context.operators if has_definition(operator)]
    if set(operators) <= {"QuantizeLinear", "DequantizeLinear"} and not context.may_have(
        ir.DataType.FLOAT4E2M1
    ):
        return

    def definition_of(node: ir.Node) -> _Definition | None:
        found = next((d for d in _DEFINITIONS.get(node.op_type, ()) if d.when(context, node)), None)
        return None if found is None or (keep_native and found.is_native(context, node)) else found

    wanted = (
        [found for node in context.nodes(*operators) if (found := definition_of(node))] if operators else []
    )
    if not wanted:
        return
    context.prepare(max(found.opset for found in wanted))
    for node in context.nodes():
        if is_removed(node):
            continue
        if (found := definition_of(node)) is None:
            if any(value.type is None or value.shape is None for value in node.outputs):
                infer_node(node, context.model.opset_imports)  # the custom nodes before it hid its types
        elif replace_node(context, node, partial(_defined, found)):
            context.record(found.name, found.description, [node], cost=found.cost)


def _defined(definition: _Definition, node: ir.Node, b: Builder) -> Replacement:
    """A custom node has no schema, so nothing has checked it yet."""
    try:
        return definition.function(node, b)
    except (TypeError, ValueError, IndexError) as error:
        raise CannotRepairError(
            f"its inputs or attributes are not those that {node.op_type} is known to take ({error})",
            "export it with the code of the project that it comes from",
        ) from error
