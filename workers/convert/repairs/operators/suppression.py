"""NonMaxSuppression as a loop. TensorRT-RTX cannot build its layer, and TensorRT's can drop boxes."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from farm.workers.convert.idioms import (
    DATA_DEPENDENT,
    FLOAT,
    INT32,
    INT64,
    any_of,
    as_data,
    in_slots,
    repeat_while,
)
from farm.workers.convert.rewriting import Builder, Context, rewrite
from farm.workers.convert.sizes import expand, positions, product, reshape, sizes_of
from farm.workers.graph.nodes import attribute, input_at, required_inputs, subgraphs_of

_MOST_CANDIDATES = 5000


def _layer_will_not_do(context: Context, node: ir.Node) -> bool:
    """TensorRT's layer looks only at an image's 5,000 best scores, over all classes, and without a threshold
    only at those above 0. See INMSLayer in include/NvInfer.h of github.com/NVIDIA/TensorRT."""
    if context.flavour == "rtx" or input_at(node, 4) is None:
        return True
    match required_inputs(node, 2)[1].shape:
        case ir.Shape(dims=(_, int(classes), int(boxes))):
            return classes * boxes > _MOST_CANDIDATES
    return True


@rewrite(
    "NonMaxSuppression",
    name="non-max-suppression",
    description="NonMaxSuppression became a loop that keeps one box of every class in each iteration",
    cost=f"one iteration for each box kept in the fullest class; {DATA_DEPENDENT}",
    when=_layer_will_not_do,
)
def non_max_suppression(node: ir.Node, b: Builder) -> ir.Value:
    kept, count = kept_boxes(node, b, *required_inputs(node, 2))
    return b.Slice(kept, [0], b.Min(as_data(b, count), b.size(kept, 0)), [0])


def kept_boxes(node: ir.Node, b: Builder, boxes: ir.Value, scores: ir.Value) -> tuple[ir.Value, ir.Value]:
    """A row for every score, with the node's result first, and the number of rows in that."""
    boxes, scores = b.cast(boxes, FLOAT), b.cast(scores, FLOAT)
    most, overlap, floor = (
        reshape(b, given) if (given := input_at(node, index)) else b.constant(default)
        for index, default in ((2, 0), (3, 0.0), (4, -np.inf))
    )
    sizes = batch, classes, count = sizes_of(b, scores, 3)
    # As [batch, classes, boxes], with each corner's two coordinates apart.
    edges = [expand(b, b.Unsqueeze(edge, [1]), *sizes) for edge in _edges(b, node, boxes)]
    numbers, last = positions(count, dtype=INT32), (count - 1).scalar(INT32)

    def keep_best(b: Builder, states: Sequence[ir.Value]) -> tuple[ir.Value, list[ir.Value]]:
        open_scores, kept_at, iteration = states
        is_open = b.Greater(open_scores, -np.inf)
        is_top = b.Equal(open_scores, b.ReduceMax(open_scores, [2]))
        best = b.ReduceMin(b.Where(is_top, numbers, last), [2])  # of equal scores the first wins
        is_best = b.And(is_open, b.Equal(numbers, best))
        kept = [b.GatherElements(edge, best, axis=2) for edge in edges]
        following = b.Add(iteration, 1)
        # The limit closes the boxes, since TensorRT-RTX 1.4 misses it in the loop's condition.
        is_near = b.Greater(overlap_of(b, edges, kept), overlap)
        closes = b.Or(b.Or(is_best, b.Not(b.Less(following, most))), is_near)
        open_scores = b.Where(closes, -np.inf, open_scores)
        go = any_of(b, b.Greater(open_scores, -np.inf))
        return go, [open_scores, b.Where(is_best, iteration, kept_at), following]

    is_candidate = b.And(b.Greater(scores, floor), b.Greater(most, 0))
    start = [b.Where(is_candidate, scores, -np.inf), expand(b, b.constant(-1), *sizes), b.constant(0)]
    kept_at = repeat_while(b, b.constant(True), start, keep_best)[1]
    total = product(b, sizes)
    kept_at = reshape(b, kept_at, batch * classes, count)
    is_kept = b.Greater(kept_at, -1)
    per_class = b.ReduceSum(b.cast(is_kept, INT32), [1])
    slots = b.Add(b.cast(b.Sub(b.CumSum(per_class, 0), per_class), INT64), kept_at)
    flat = in_slots(b, reshape(b, slots, total), reshape(b, is_kept, total), total)
    strides = b.vector((classes * count).value, count.value, 1)
    rows = b.Div(b.Unsqueeze(b.Slice(flat, [0], total.vector()), [1]), b.Max(strides, 1))
    rows = b.Mod(rows, b.Max(b.vector(*(size.value for size in sizes)), 1))
    return rows, reshape(b, b.cast(b.ReduceSum(per_class), INT64), 1)


def limit_to_what_is_read(context: Context) -> None:
    """Exporters let it keep every box, and then slice off the best few. Each box costs an iteration."""
    for node in context.nodes("NonMaxSuppression"):
        given, read = context.constant(input_at(node, 2)), _rows_read(context, node.outputs[0])
        if given is not None and read is not None and read < given.item():
            b = context.builder(node)
            node.replace_input_with(2, b.constant([read]))
            b.insert_before(node)
            context.record(
                "suppression-limit", "NonMaxSuppression stops at the last box that is read", [node]
            )


def _rows_read(context: Context, value: ir.Value) -> int | None:
    """How many of a tensor's first rows are read, if a Slice of them is all that it leads to."""
    uses = list(value.uses())
    if value.is_graph_output():
        handed_on = (
            result
            for node in (context.nodes("If") if not uses else ())
            for body in subgraphs_of(node)
            for own, result in zip(body.outputs, node.outputs, strict=True)
            if own is value
        )
        results = list(handed_on)
        return _rows_read(context, results[0]) if len(results) == 1 else None
    if len(uses) != 1 or uses[0].idx:
        return None
    reader = uses[0].node
    given = [
        None if (held := context.constant(v)) is None else held.ravel().tolist() for v in reader.inputs[1:]
    ]
    if reader.op_type == "Slice" and given[:1] == [[0]] and given[2:] in ([], [[0]], [[0], [1]]):
        return int(given[1][0]) if given[1] and given[1][0] > 0 else None
    keeps_rows = (
        reader.op_type in ("Cast", "Identity")
        or (reader.op_type == "Gather" and attribute(reader, "axis") == 1)
        or (reader.op_type == "Squeeze" and [1] in (*given, list(attribute(reader, "axes", ()))))
    )
    return _rows_read(context, reader.outputs[0]) if keeps_rows else None


def _edges(b: Builder, node: ir.Node, boxes: ir.Value) -> list[ir.Value]:
    """The two low edges of each box, then the two high ones."""
    first, second = b.Slice(boxes, [0], [2], [2]), b.Slice(boxes, [2], [4], [2])
    if attribute(node, "center_point_box"):
        half = b.Mul(second, 0.5)
        low, high = b.Sub(first, half), b.Add(first, half)
    else:
        low, high = b.Min(first, second), b.Max(first, second)
    return [b.Gather(corner, axis, axis=2) for corner in (low, high) for axis in (0, 1)]


def overlap_of(b: Builder, one: Sequence[ir.Value], other: Sequence[ir.Value]) -> ir.Value:
    """Intersection over union, of boxes that are given by their edges."""

    def area(box: Sequence[ir.Value]) -> ir.Value:
        return b.Mul(*(b.Max(b.Sub(box[axis + 2], box[axis]), 0) for axis in (0, 1)))

    shared = area([b.op("Max" if at < 2 else "Min", one[at], other[at]) for at in range(4)])
    union = b.Sub(b.Add(area(one), area(other)), shared)
    return b.Where(b.Greater(shared, 0), b.Div(shared, union), 0)
