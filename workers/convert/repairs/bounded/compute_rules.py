"""Operators that compute. What does not count is made neutral before anything sums or compares across it."""

from collections.abc import Sequence

import onnx_ir as ir

from farm.workers.convert.builder import Builder
from farm.workers.convert.idioms import extremes
from farm.workers.convert.repairs.bounded.counts import Count, total
from farm.workers.convert.repairs.bounded.knowledge import Knowledge
from farm.workers.convert.repairs.bounded.padded import Padded, aligned, broadcast, filled
from farm.workers.convert.repairs.bounded.rules import Result, numbers_at, rule
from farm.workers.convert.sizes import known_type
from farm.workers.graph.nodes import (
    ELEMENTWISE,
    PAIRWISE,
    REDUCTIONS,
    attribute,
    input_at,
    required_inputs,
    size_of,
)


def on_other_input(k: Knowledge, node: ir.Node, x: ir.Value) -> list[ir.Value] | None:
    """The node on another first input, if no other input is padded."""
    return None if any(v in k.padded for v in node.inputs[1:]) else list(k.b.again(node, x, *node.inputs[1:]))


def with_counts(value: ir.Value, rank: int, counts: dict[int, Count]) -> Padded:
    value.shape = value.shape or ir.Shape([None] * rank)
    return Padded(value, {axis % rank: count for axis, count in counts.items()})


@rule(*ELEMENTWISE, "BitwiseNot", "Cast", "Clip", "Identity", "Trilu", "BatchNormalization", "Dropout")
def by_element(k: Knowledge, node: ir.Node) -> Result:
    x = k[node.inputs[0]]
    results = None if attribute(node, "training_mode") else on_other_input(k, node, x.value)
    return [x.holding(value) for value in results or ()]


@rule("CastLike")
def cast_like(k: Knowledge, node: ir.Node) -> Result:
    x = k[node.inputs[0]]
    return x.holding(k.b.cast(x.value, known_type(required_inputs(node, 2)[1])))


@rule(*PAIRWISE)
def pairwise(k: Knowledge, node: ir.Node) -> Result:
    operands, counts = broadcast(k.b, [k[value] for value in node.inputs])
    values = [x.value for x in operands]
    if node.op_type in ("Div", "Mod") and not known_type(values[1]).is_floating_point():
        values[1] = filled(k.b, operands[1], 1)
    return with_counts(k.b.again(node, *values)[0], max(x.rank for x in operands), counts)


@rule(*REDUCTIONS, "ArgMax", "ArgMin")
def reduction(k: Knowledge, node: ir.Node) -> Result:
    b, x, operator = k.b, k[node.inputs[0]], node.op_type
    given = [attribute(node, "axis", 0)] if operator.startswith("Arg") else numbers_at(k, node, 1)
    if (not given and attribute(node, "noop_with_empty_axes")) or attribute(node, "select_last_index"):
        return None
    axes, dtype = [axis % x.rank for axis in given or range(x.rank)], known_type(x.value)
    lowest, highest = (0, 1) if dtype == ir.DataType.BOOL else extremes(dtype)
    neutral = {"Max": lowest, "LogSumExp": lowest, "Min": highest, "Prod": 1}
    if operator == "ReduceMean" and x.counts.keys() & axes:
        value = mean_of(b, x, axes, attribute(node, "keepdims"))
    else:
        value = filled(b, x, neutral.get(operator.removeprefix("Reduce").removeprefix("Arg"), 0), axes)
        value = b.again(node, value, *node.inputs[1:])[0]
    kept = [None if axis in axes else axis for axis in range(x.rank)]
    return x.moved(value, kept if attribute(node, "keepdims", 1) else [a for a in kept if a is not None])


def mean_of(b: Builder, x: Padded, axes: Sequence[int], keepdims: int | None = None) -> ir.Value:
    sums = b.ReduceSum(filled(b, x, 0, axes), list(axes), keepdims=keepdims)
    terms = total(b, (x.count(b, axis) for axis in axes)).actual.at_least(1)
    return b.Div(sums, terms.scalar(known_type(x.value)))


@rule("Softmax", "LogSoftmax", "Hardmax", "LpNormalization", "CumSum")
def along_one_axis(k: Knowledge, node: ir.Node) -> Result:
    x = k[node.inputs[0]]
    (axis,) = numbers_at(k, node, 1) or [attribute(node, "axis", -1)]
    neutral = extremes(known_type(x.value))[0] if node.op_type.endswith("max") else 0
    return x.holding(k.b.again(node, filled(k.b, x, neutral, [axis % x.rank]), *node.inputs[1:])[0])


@rule("LayerNormalization", "RMSNormalization")
def normalize(k: Knowledge, node: ir.Node) -> Result:
    x = k[node.inputs[0]]
    if any(axis >= attribute(node, "axis", -1) % x.rank for axis in x.counts):
        return None
    results = on_other_input(k, node, x.value)
    return [x.holding(value) for value in results or ()]


@rule("MatMul")
def multiply(k: Knowledge, node: ir.Node) -> Result:
    b, left, right = k.b, k[node.inputs[0]], k[node.inputs[1]]
    inner = max(right.rank - 2, 0)
    left, right = aligned(b, (left, -1), (right, inner))
    (left, right), counts = broadcast(b, [left, right], spare=2)
    value = b.MatMul(filled(b, left, 0, [left.rank - 1]), filled(b, right, 0, [inner]))
    batch = [counts.get(axis) for axis in range(-max(left.rank, right.rank), -2)]
    rows = [left.counts.get(left.rank - 2)] if left.rank > 1 else []
    shape = [*batch, *rows, *([right.counts.get(right.rank - 1)] if right.rank > 1 else [])]
    return with_counts(value, len(shape), {axis: count for axis, count in enumerate(shape) if count})


@rule("Gemm")
def gemm(k: Knowledge, node: ir.Node) -> Result:
    b, rows, columns = k.b, attribute(node, "transA", 0), 1 - attribute(node, "transB", 0)
    left, right = aligned(b, (k[node.inputs[0]], 1 - rows), (k[node.inputs[1]], 1 - columns))
    counts = {axis: c for axis, c in enumerate((left.counts.get(rows), right.counts.get(columns))) if c}
    if (bias := input_at(node, 2)) and (
        bias in k.padded or any(size_of(bias, a - 2) not in (None, 1) for a in counts)
    ):
        return None
    factors = filled(b, left, 0, [1 - rows]), filled(b, right, 0, [1 - columns])
    return with_counts(b.again(node, *factors, bias)[0], 2, counts)


@rule("Einsum")
def einsum(k: Knowledge, node: ir.Node) -> Result:
    sources, arrow, result = attribute(node, "equation").replace(" ", "").partition("->")
    if not arrow or "." in sources:
        return None
    labels, operands, counts = sources.split(","), [k[value] for value in node.inputs], {}
    for label in dict.fromkeys(sources.replace(",", "")):
        places = [(at, own.index(label)) for at, own in enumerate(labels) if label in own]
        for (at, axis), x in zip(
            places, aligned(k.b, *((operands[at], axis) for at, axis in places)), strict=True
        ):
            operands[at] = x
            if axis in x.counts and label in result:
                counts[result.index(label)] = x.counts[axis]
    return with_counts(k.b.again(node, *(filled(k.b, x, 0) for x in operands))[0], len(result), counts)
