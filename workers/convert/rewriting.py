"""How a repair is declared and run. Each is a pass over the graph, and most replace one node at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import ModuleType

import onnx_ir as ir

from farm.workers.convert.builder import Builder
from farm.workers.convert.context import Context
from farm.workers.graph.inference import infer_node
from farm.workers.graph.nodes import is_removed, is_used, operator_of

# A repair takes all that it is declared with from here.
__all__ = [
    "Builder",
    "CannotRepairError",
    "Context",
    "Pass",
    "Replacement",
    "always",
    "in_one_walk",
    "replace_node",
    "rewrite",
]

# Passes run again and again, until none of them edits the graph.
Pass = Callable[[Context], None]
Replacement = ir.Value | Sequence[ir.Value | None] | None
NodeRewrite = Callable[[ir.Node, Builder], Replacement]
Condition = Callable[[Context, ir.Node], bool]


class CannotRepairError(Exception):
    """Raised by a rewrite: the node cannot be built, or would be built wrong."""

    def __init__(self, cause: str, way_out: str = "") -> None:
        super().__init__(cause)
        self.cause = cause
        self.way_out = way_out


def always(_: Context, __: ir.Node) -> bool:
    return True


@dataclass(frozen=True)
class Rewrite:
    """What `@rewrite` makes. Calling it runs it as a pass."""

    function: NodeRewrite
    operators: tuple[str, ...]
    name: str
    description: str
    cost: str | None
    assumption: str | None
    when: Condition | None

    def __call__(self, context: Context) -> None:
        _walk(context, [self])

    def may_apply(self, context: Context) -> bool:
        """A first look, which leaves a healthy model as it is."""
        if self.when is None:
            return context.is_refused() and bool(context.nodes(*self.operators))
        return any(self.when(context, node) for node in context.nodes(*self.operators))

    def wants(self, context: Context, node: ir.Node) -> bool:
        return self.when(context, node) if self.when else bool(context.refusal(node))

    def apply(self, context: Context, node: ir.Node) -> None:
        """Replace this node and record it. A pass that picks nodes by the whole graph calls this itself."""
        if node in context.cured("without", self.name):
            description = f"the repair {self.name} is left out where it made the engine wrong"
            context.record(f"healed-without-{self.name}", description, [node])
        elif replace_node(context, node, self.function):
            context.record(self.name, self.description, [node], cost=self.cost, assumption=self.assumption)


def rewrite(
    *operators: str,
    name: str,
    description: str,
    cost: str | None = None,
    assumption: str | None = None,
    when: Condition | None = None,
) -> Callable[[NodeRewrite], Rewrite]:
    """Declare a repair by a function that gives new values for a node's outputs, or None to leave it.

    The function sees the nodes of these operators (or of all) that the parser refuses. For what parses and
    then fails or is wrong, `when` picks the nodes instead. It is also asked of healthy models, before types
    and shapes are inferred and the opset is raised, so it should look at little more than attributes.
    """
    return lambda function: Rewrite(function, operators, name, description, cost, assumption, when)


def in_one_walk(*modules: ModuleType, wait_for_types: bool = False) -> Pass:
    """One pass for all the rewrites in these modules. A node goes to the first that wants it.

    With `wait_for_types`, a node whose input has no known type is left for a later pass.
    """
    rewrites = [found for module in modules for found in vars(module).values() if isinstance(found, Rewrite)]
    return partial(_walk, rewrites=rewrites, wait_for_types=wait_for_types)


def _walk(context: Context, rewrites: Sequence[Rewrite], wait_for_types: bool = False) -> None:
    if not any(found.may_apply(context) for found in rewrites):
        return
    context.prepare()
    edits, nodes = context.edits, context.nodes()
    by_operator = {
        operator: [found for found in rewrites if operator in found.operators or not found.operators]
        for operator in set(map(operator_of, nodes))
    }
    for node in nodes:
        if is_removed(node):
            continue
        if context.edits != edits and any(v.shape is None or v.type is None for v in node.outputs):
            infer_node(node, context.model.opset_imports)
        if wait_for_types and any(value is not None and value.dtype is None for value in node.inputs):
            continue
        for found in by_operator[operator_of(node)]:
            if found.wants(context, node):
                found.apply(context, node)
                break


def replace_node(context: Context, node: ir.Node, function: NodeRewrite) -> bool:
    builder = context.builder(node)
    try:
        result = function(node, builder)
    except CannotRepairError as error:
        context.block(node, error.cause, error.way_out)
        result = None
    if result is None:
        builder.discard()
        return False
    results = [result] if isinstance(result, ir.Value) else list(result)
    results += [None] * (len(node.outputs) - len(results))
    if any(new is None and is_used(old) for old, new in zip(node.outputs, results, strict=False)):
        raise ValueError(f"a repair gave no value for an output of {node.name} that is used")
    builder.replace(node, results)
    return True
