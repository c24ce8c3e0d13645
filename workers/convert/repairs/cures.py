"""Repairs that no rule asks for: verification found a fault, and these are tried on the nodes around it."""

import onnx_ir as ir

from farm.workers.convert.idioms import opaque
from farm.workers.convert.repairs.precision.retype import retype
from farm.workers.convert.repairs.precision.slots import FLOATS, HALVES, float_slots, working_type
from farm.workers.convert.rewriting import Builder, Context, Replacement, rewrite
from farm.workers.graph.nodes import stored_tensor, subgraphs_of

# The graph builds without them, so they may be left out where they do harm.
OPTIONAL_REPAIRS = ("unfused-join", "signed-product")


def widen_for_cures(context: Context) -> None:
    """The narrowing has passed these nodes over. Those that the model itself has in half are left to do."""
    if not context.cured("fp32"):
        return
    context.prepare()
    types = {node: working_type(node, float_slots(node, context.opset)) for node in context.cured("fp32")}
    retype(context.model, {node: ir.DataType.FLOAT for node, dtype in types.items() if dtype in HALVES})
    if nodes := [node for node, dtype in types.items() if dtype]:
        floats = sum(
            bool(float_slots(node, context.opset)) and node.op_type != "Cast" for node in context.nodes()
        )
        description = "nodes that were too far off in half precision run in fp32"
        context.record(
            "healed-fp32", description, nodes, cost=f"{len(nodes):,} of {floats:,} nodes run in fp32"
        )


@rewrite(
    name="healed-unfused",
    description="nodes whose fused kernel was wrong are kept apart from those before them",
    cost="up to one more kernel for each",
)
def _unfused(node: ir.Node, b: Builder) -> Replacement:
    """Only one input is made opaque, for the reason that `unfused-join` gives."""
    computed = (v for v in node.inputs if v and v.dtype in FLOATS and stored_tensor(v) is None)
    if (first := next(computed, None)) is None or any(True for _ in subgraphs_of(node)):
        return None
    screened = opaque(b, first)
    return b.again(node, *(screened if value is first else value for value in node.inputs))


def unfuse_for_cures(context: Context) -> None:
    if context.cured("unfused"):
        context.prepare()
    for node in context.cured("unfused"):
        _unfused.apply(context, node)


def record_unspecialized(context: Context) -> None:
    """The graph stays as it is. The manifest tells `Engine`."""
    if any(cure.kind == "unspecialized" for cure in context.task.cures):
        description = "TensorRT-RTX's kernels for single shapes were wrong, so only its general ones run"
        context.record("healed-unspecialized", description, cost="shapes inside a range may run slower")
