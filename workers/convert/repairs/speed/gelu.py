"""The error function slows a matmul's kernel by more than a sigmoid of a polynomial takes in its own."""

import math
from functools import partial

import onnx_ir as ir

from farm.workers.convert.rewriting import Builder, Context, Replacement, rewrite
from farm.workers.graph.nodes import attribute, input_at, made_by, required_inputs

# A minimax fit among the numbers that fp16 holds. Past 7 the polynomial would turn, and the result is 0 or 1.
_TERMS = (1.5947265625, 0.0743408203125, -0.0007681846618652344)
_LARGEST_SQUARE = 49

_gelu = partial(rewrite, name="faster-gelu", description="Gelu is computed from a sigmoid, to within 0.00004")


@_gelu(
    "Gelu",
    "com.microsoft::Gelu",
    when=lambda _, node: attribute(node, "approximate", "none") == "none" and _follows_matmul(node.inputs[0]),
)
def from_the_operator(node: ir.Node, b: Builder) -> Replacement:
    (x,) = required_inputs(node, 1)
    return b.Mul(x, _normal_distribution(b, x))


@_gelu("Add", when=lambda context, node: _follows_matmul(_argument(context, node)))
def from_its_parts(node: ir.Node, b: Builder) -> Replacement:
    x = _argument(b.context, node)
    return None if x is None else b.Mul(_normal_distribution(b, x), 2)


def _normal_distribution(b: Builder, x: ir.Value) -> ir.Value:
    square, (first, second, third) = b.Min(b.Mul(x, x), _LARGEST_SQUARE), _TERMS
    return b.Sigmoid(b.Mul(x, b.Add(b.Mul(b.Add(b.Mul(square, third), second), square), first)))


def _argument(context: Context, node: ir.Node) -> ir.Value | None:
    """The x of `erf(x / sqrt(2)) + 1`."""

    def is_number(value: ir.Value | None, number: float) -> bool:
        known = context.constant(value)
        return (
            known is not None
            and known.shape in ((), (1,))
            and math.isclose(known.item(), number, rel_tol=5e-4)
        )

    for term, one in (node.inputs, node.inputs[::-1]):
        erf = made_by(term, "Erf")
        if erf and (scaling := made_by(erf.inputs[0], "Div", "Mul")) and is_number(one, 1):
            factor = math.sqrt(2 if scaling.op_type == "Div" else 0.5)
            return scaling.inputs[0] if is_number(input_at(scaling, 1), factor) else None
    return None


def _follows_matmul(x: ir.Value | None) -> bool:
    if x is None or x.dtype != ir.DataType.FLOAT16:
        return False
    bias = made_by(x, "Add")
    return any(made_by(value, "MatMul", "Gemm") for value in (bias.inputs if bias else [x]))
