"""Forms that TensorRT-RTX runs faster in half precision. A job that keeps its types keeps its graph too."""

from farm.workers.convert.repairs.speed import attention, first_convolution, gelu
from farm.workers.convert.rewriting import Context, in_one_walk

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


def _is_asked_for(context: Context) -> bool:
    return context.flavour == "rtx" and context.task.spec.graph.precision in ("fp16", "bf16")
