"""Make the nodes of a branch safe to run when it is not taken. No guard changes a result of one that is."""

import onnx_ir as ir

from farm.workers.convert.builder import Builder
from farm.workers.convert.idioms import INT64
from farm.workers.convert.repairs.control_flow.loops import runs_to_its_count
from farm.workers.graph.nodes import (
    attribute,
    input_at,
    made_by,
    rank_of,
    required_inputs,
    size_of,
    upstream_of,
)

_MEASURING = ("Shape", "Size")

Changes = dict[int, ir.Value]  # a node's new inputs, by position


def guarded_inputs(b: Builder, node: ir.Node, is_taken: ir.Value, data: set[ir.Value]) -> Changes:
    """`data` has the values that shapes alone do not decide. A guard must not add a size to them."""
    operator, given = node.op_type, required_inputs(node, len(node.inputs))
    if operator in ("Gather", "GatherElements", "ScatterElements"):
        return _kept_inside(b, given[0], given[1], [attribute(node, "axis", 0)])
    if operator in ("GatherND", "ScatterND") and (depth := size_of(given[1], -1)):
        first = attribute(node, "batch_dims", 0)
        return _kept_inside(b, given[0], given[1], list(range(first, first + depth)))
    if operator == "RoiAlign":
        return {2: b.Mul(given[2], b.cast(is_taken, given[2].dtype))}
    if operator in ("Div", "Mod") and given[1].dtype and not given[1].dtype.is_floating_point():
        return (
            {}
            if b.context.constant(given[1]) is not None
            else {1: b.Where(b.Equal(given[1], 0), 1, given[1])}
        )
    if operator == "TopK" and size_of(given[0], axis := attribute(node, "axis", -1)) is None:
        return {1: b.Min(given[1], b.size(given[0], axis))}
    if operator == "Range" and _is_computed(given[1], data):
        # One element, since onnxruntime aborts on an empty batch in some layers.
        return {1: b.Where(is_taken, given[1], b.Add(given[0], given[2]))}
    if operator == "ConstantOfShape" and given[0] in data:
        return {0: b.Max(given[0], 0)}
    return _stopped(b, node, is_taken, data) if operator == "Loop" else {}


def _is_computed(size: ir.Value, data: set[ir.Value]) -> bool:
    """Whether it may be of any size. One that is read off a tensor's shape must stay equal to that."""
    behind = upstream_of(size, _MEASURING)
    return size in data and not any(source in data and made_by(source, *_MEASURING) for source in behind)


def _kept_inside(b: Builder, x: ir.Value, indices: ir.Value, axes: list[int]) -> Changes:
    is_checked = b.context.constant(indices) is not None and None not in (size_of(x, axis) for axis in axes)
    if is_checked:
        return {}
    sizes = b.sizes(x, axes)
    sizes = b.Squeeze(sizes, [0]) if len(axes) == 1 or rank_of(indices) == 0 else sizes
    return {1: b.Max(b.Min(b.cast(indices, INT64), b.Sub(sizes, 1)), b.Neg(sizes))}


def _stopped(b: Builder, node: ir.Node, is_taken: ir.Value, data: set[ir.Value]) -> Changes:
    """A loop that the data ends might not end at all on the data of the other branch."""
    count, condition = input_at(node, 0), input_at(node, 1)
    if condition is not None and not runs_to_its_count(b.context, node):
        return {1: b.And(condition, is_taken)}
    return (
        {0: b.Mul(count, b.cast(is_taken, INT64))} if count is not None and _is_computed(count, data) else {}
    )
