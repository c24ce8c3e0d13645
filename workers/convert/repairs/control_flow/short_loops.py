"""TensorRT-RTX builds some Loops with a constant count into engines that are wrong or crash."""

import onnx_ir as ir

from farm.workers.convert.context import Context
from farm.workers.convert.repairs.control_flow.loops import constant_count, unroll
from farm.workers.graph.nodes import attribute, is_removed, stored_tensor

# Beyond these, the build takes longer or the engine grows, so the Loop is written out only as a cure.
_MOST_NODES = 500
_MOST_COPIED_BYTES = 16 << 20


def unroll_short_loops(context: Context) -> None:
    """The farm's own Loops stay, since they have run on a GPU."""
    if context.flavour != "rtx" or not context.nodes("Loop"):
        return
    context.infer()
    if not (context.cured("unrolled") or any(_is_short(context, node) for node in context.nodes("Loop"))):
        return
    context.prepare()
    for node in context.nodes("Loop"):
        if is_removed(node):
            continue
        if _is_short(context, node):
            unroll(context, node)
        elif node in context.cured("unrolled") and unroll(context, node):
            context.record("healed-unrolled", "a Loop whose engine was wrong is written out", [node])


def _is_short(context: Context, node: ir.Node) -> bool:
    if context.origin_of(node)[1] != "Loop" or not (count := constant_count(context, node)):
        return False
    nodes = list(attribute(node, "body").all_nodes())
    weights = filter(None, map(stored_tensor, {value for own in nodes for value in own.inputs}))
    copied = (count - 1) * sum(weight.nbytes for weight in weights)
    return count * len(nodes) <= _MOST_NODES and copied <= _MOST_COPIED_BYTES
