"""PyTorch exports attention with two details that cost TensorRT a slower kernel and a copy of the keys."""

import math

import numpy as np
import onnx_ir as ir

from farm.workers.convert.rewriting import Builder, Context, Replacement, rewrite
from farm.workers.graph.nodes import REARRANGING, made_by, required_inputs, source_of, static_shape

_MOVING = REARRANGING | {"Expand", "Slice"}


@rewrite(
    "MatMul",
    name="faster-attention",
    description="attention scales its scores, and not its keys",
    when=lambda _, node: bool(_scaling(node.inputs[1])) and _feeds_softmax(node),
)
def scale_the_scores(node: ir.Node, b: Builder) -> Replacement:
    operands = required_inputs(node, 2)
    parts = [_scaling(value) or (value, None) for value in operands]
    first, *others = (scale for _, scale in parts if scale is not None)
    scale = b.folded(b.Mul(first, *others) if others else first)
    return b.Mul(b.MatMul(*(value for value, _ in parts)), scale)


@rewrite(
    "Where",
    name="faster-attention",
    description="attention does not look for NaN behind a finite mask",
    assumption="attention's scores are finite",
    when=lambda context, node: _is_idle_guard(context, node),
)
def drop_the_guard(node: ir.Node, b: Builder) -> Replacement:
    """It is there for a row that is all minus infinity."""
    return node.inputs[2]


def _scaling(value: ir.Value | None) -> tuple[ir.Value, ir.Value] | None:
    """A tensor and the one number that it is multiplied by."""
    if node := made_by(value, "Mul"):
        operands = required_inputs(node, 2)
        for tensor, scale in (operands, operands[::-1]):
            if (shape := static_shape(scale)) is not None and len(shape) < 2 and math.prod(shape) == 1:
                return tensor, scale
    return None


def _feeds_softmax(node: ir.Node) -> bool:
    readers = node.successors()
    return len(readers) == 1 and (
        readers[0].op_type == "Softmax" or (readers[0].op_type == "Add" and _feeds_softmax(readers[0]))
    )


def _is_idle_guard(context: Context, node: ir.Node) -> bool:
    condition, _, weights = required_inputs(node, 3)
    test, softmax = made_by(condition, "IsNaN"), made_by(weights, "Softmax")
    # In half precision a finite mask and a score can add up to minus infinity.
    if not (test and softmax and test.inputs[0] is weights and weights.dtype == ir.DataType.FLOAT):
        return False
    if static_shape(node.inputs[1]) not in ((), (1,)):
        return False
    if not (masking := made_by(softmax.inputs[0], "Add")):
        return _is_score(softmax.inputs[0])
    terms = required_inputs(masking, 2)
    return any(_is_score(scores) and _is_finite(context, mask) for scores, mask in (terms, terms[::-1]))


def _is_score(value: ir.Value | None) -> bool:
    scaled = _scaling(value)
    return made_by(scaled[0] if scaled else value, "MatMul") is not None


def _is_finite(context: Context, mask: ir.Value) -> bool:
    source = source_of(mask, _MOVING)
    choice = made_by(source, "Where")
    known = (context.constant(value) for value in (choice.inputs[1:] if choice else [source]))
    return all(array is not None and np.isfinite(array).all() for array in known)
