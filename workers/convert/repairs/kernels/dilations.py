"""TensorRT-RTX's builder takes a ConvTranspose that is strided or dilated, and not one that is both."""

import numpy as np
import onnx_ir as ir

from farm.workers.convert.rewriting import Builder, Context, Replacement, rewrite
from farm.workers.graph.nodes import attribute, input_at, required_inputs


def _is_both(context: Context, node: ir.Node) -> bool:
    steps = (max(attribute(node, name) or [1]) for name in ("strides", "dilations"))
    return context.flavour == "rtx" and min(steps) > 1


@rewrite(
    "ConvTranspose",
    name="dilated-kernel",
    description="a strided ConvTranspose got zeros between its taps, in the place of its dilation",
    cost="the zeros are multiplied too",
    when=_is_both,
)
def spread_kernels(node: ir.Node, b: Builder) -> Replacement:
    (x, given), dilations = required_inputs(node, 2), attribute(node, "dilations")
    if (weights := b.context.constant(given)) is None:
        return None
    spans = [(taps - 1) * step + 1 for taps, step in zip(weights.shape[2:], dilations, strict=True)]
    spread = np.zeros((*weights.shape[:2], *spans), weights.dtype)
    spread[:, :, *(slice(None, None, step) for step in dilations)] = weights
    return b.again(node, x, spread, input_at(node, 2), dilations=None, kernel_shape=spans)
