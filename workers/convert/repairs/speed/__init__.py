"""Forms that TensorRT-RTX runs faster in half precision. A job that keeps its types keeps its graph too."""

from collections.abc import Sequence

import onnx_ir as ir

from farm.records.results import Repair
from farm.workers.convert.repairs.speed import attention, first_convolution, gelu
from farm.workers.convert.rewriting import Context, in_one_walk

_IN_EVERY_BLOCK = {"faster-attention": ("Softmax",), "faster-gelu": ("Gelu", "Erf")}

_simplify_attention = in_one_walk(attention)
_rewrite_layers = in_one_walk(gelu, first_convolution)


def before_precision(context: Context) -> None:
    """These change the sizes of values, which the narrowing measures."""
    if _is_asked_for(context):
        context.prepare()
        _simplify_attention(context)


def after_precision(context: Context) -> None:
    """These are for the nodes that did become half precision."""
    if _is_asked_for(context):
        context.prepare()
        _rewrite_layers(context)


def is_among(repair: Repair, nodes: Sequence[ir.Node]) -> bool:
    """Whether it is one of these repairs, and changed some of these nodes of the user's model."""
    operators = _IN_EVERY_BLOCK.get(repair.name, ())  # a repair names only its first few nodes
    return repair.name.startswith("faster-") and any(
        node.op_type in operators or node.name in repair.nodes for node in nodes
    )


def _is_asked_for(context: Context) -> bool:
    return context.flavour == "rtx" and context.task.spec.graph.precision in ("fp16", "bf16")
