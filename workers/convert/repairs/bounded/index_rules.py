"""Operators that select or place entries. An index that does not count must never point outside."""

import onnx_ir as ir

from farm.workers.convert.idioms import INT64, extremes, from_the_start
from farm.workers.convert.repairs.bounded.counts import counted, number
from farm.workers.convert.repairs.bounded.knowledge import Knowledge
from farm.workers.convert.repairs.bounded.padded import (
    Padded,
    aligned,
    filled,
    fitted,
    live,
    merged,
    taken,
    with_shape,
)
from farm.workers.convert.repairs.bounded.rules import Result, as_size, rule
from farm.workers.convert.repairs.operators import nonzero, selection, suppression
from farm.workers.convert.repairs.operators.scatter import neutral_of
from farm.workers.convert.rewriting import Rewrite
from farm.workers.convert.sizes import Size, known_type, positions, product, reshape, shape_from, sizes_of
from farm.workers.graph.nodes import attribute, input_at, required_inputs, size_of

# These are the same repairs to the user, whether or not what follows them is padded.
LOWERINGS: dict[str, Rewrite] = {
    "NonZero": nonzero.compact_positions,
    "NonMaxSuppression": suppression.non_max_suppression,
    "Compress": selection.compress,
}


@rule("NonZero")
def find_nonzero(k: Knowledge, node: ir.Node) -> Result:
    b, (given,) = k.b, required_inputs(node, 1)
    x = k[given]
    if not x.rank:
        return None
    if (before := k.selections.get(given)) and before.value.graph is node.graph:
        return before
    flags = filled(b, x.holding(nonzero.as_mask(b, x.value)), 0)
    order, found = nonzero.set_positions_first(b, flags)
    count = counted(Size(b, found), product(b, sizes_of(b, x.value)))
    k.selections[given] = with_shape(nonzero.coordinates(b, order, x.value), [number(b, x.rank), count])
    return k.selections[given]


@rule("Compress")
def compress(k: Knowledge, node: ir.Node) -> Result:
    b, x, condition, axis = k.b, k[node.inputs[0]], k[node.inputs[1]], attribute(node, "axis")
    if node.inputs[1] not in k.data:
        return None
    order, found = nonzero.set_positions_first(b, filled(b, condition, 0))
    x = merged(b, x, 0, x.rank) if axis is None else x
    return taken(b, x, (axis or 0) % x.rank, order, counted(Size(b, found), condition.count(b, 0).room))


@rule("NonMaxSuppression")
def suppress(k: Knowledge, node: ir.Node) -> Result:
    b = k.b
    boxes, scores = aligned(b, (k[node.inputs[0]], 0), (k[node.inputs[1]], 0))
    boxes, scores = aligned(b, (boxes, 1), (scores, 2))
    lowest = extremes(known_type(scores.value))[0]
    kept, found = suppression.kept_boxes(node, b, filled(b, boxes, 0), filled(b, scores, lowest))
    batch, classes, each = sizes_of(b, scores.value)
    result = with_shape(kept, [counted(Size(b, found), batch * classes * each), number(b, 3)])
    limit = b.context.constant(input_at(node, 2))
    if limit is None or not 0 < limit.item() < 2**31:
        return result
    return fitted(b, result, 0, result.counts[0].within(batch * classes * each.at_most(int(limit.item()))))


@rule("TopK")
def top_k(k: Knowledge, node: ir.Node) -> Result:
    b, x, (asked,) = k.b, k[node.inputs[0]], k.entries(node.inputs[1])
    axis, shape = attribute(node, "axis", -1) % x.rank, x.shape(b)
    room = shape[axis].room
    shape[axis] = as_size(k, asked.within(asked.most.at_most(room) if asked.most else room))
    last = extremes(known_type(x.value))[0 if attribute(node, "largest", 1) else 1]
    return [
        with_shape(v, shape) for v in b.again(node, filled(b, x, last, [axis]), shape[axis].room.vector())
    ]


def _indices(k: Knowledge, x: Padded, axis: int, indices: Padded) -> ir.Value:
    b = k.b
    value = b.cast(indices.value, INT64)
    if axis in x.counts:
        value = from_the_start(b, value, x.counts[axis].actual)
        value = b.Max(b.Min(value, (x.counts[axis].room - 1).scalar()), 0)
    return filled(b, indices.holding(value), 0)


def _tuples(k: Knowledge, x: Padded, indices: Padded, first: int, depth: int) -> ir.Value:
    b = k.b
    value = b.cast(indices.value, INT64)
    if any(first <= axis < first + depth for axis in x.counts):
        sizes = shape_from(b, *(count.actual for count in x.shape(b)[first : first + depth]))
        value = b.Where(b.Less(value, 0), b.Add(value, sizes), value)
    return filled(b, indices.holding(value), 0)


@rule("Gather")
def gather(k: Knowledge, node: ir.Node) -> Result:
    b, x, indices = k.b, k[node.inputs[0]], k[node.inputs[1]]
    axis, shape = attribute(node, "axis", 0) % x.rank, x.shape(b)
    shape[axis : axis + 1] = indices.shape(b)
    return with_shape(b.Gather(x.value, _indices(k, x, axis, indices), axis=axis), shape)


@rule("GatherND")
def gather_tuples(k: Knowledge, node: ir.Node) -> Result:
    b, x, indices, batch = k.b, k[node.inputs[0]], k[node.inputs[1]], attribute(node, "batch_dims", 0)
    if (depth := size_of(indices.value, -1)) is None:
        return None
    for axis in range(batch):
        x, indices = aligned(b, (x, axis), (indices, axis))
    value = b.again(node, x.value, _tuples(k, x, indices, batch, depth))[0]
    return with_shape(value, indices.shape(b)[:-1] + x.shape(b)[batch + depth :])


def _no_larger(k: Knowledge, small: Padded, large: Padded, but: int) -> Padded:
    for axis in small.counts.keys() - {but}:
        count, room = small.counts[axis], large.count(k.b, axis).room
        small = (
            small
            if count.room.value is room.value
            else fitted(k.b, small, axis, count.within(count.room.at_most(room)))
        )
    return small


@rule("GatherElements")
def gather_elements(k: Knowledge, node: ir.Node) -> Result:
    x = k[node.inputs[0]]
    axis = attribute(node, "axis", 0) % x.rank
    indices = _no_larger(k, k[node.inputs[1]], x, axis)
    return indices.holding(k.b.GatherElements(x.value, _indices(k, x, axis, indices), axis=axis))


@rule("ScatterElements", "ScatterND")
def scatter(k: Knowledge, node: ir.Node) -> Result:
    """An update that does not count goes to a spare last place or, in a reduction, is made neutral."""
    b, (x, indices, updates) = k.b, (k[value] for value in node.inputs)
    by_element, reduction = node.op_type == "ScatterElements", attribute(node, "reduction", "none")
    axis, depth = attribute(node, "axis", 0) % x.rank, 1 if by_element else size_of(indices.value, -1)
    if depth is None or reduction == "mean":
        return None
    leading = indices.rank - (not by_element)
    for shared in range(leading):
        indices, updates = aligned(b, (indices, shared), (updates, shared))
    if by_element:
        indices, updates = _no_larger(k, indices, x, axis), _no_larger(k, updates, x, axis)
    for trailing in range(leading - updates.rank, 0):
        x, updates = aligned(b, (x, trailing), (updates, trailing))
    places = _indices(k, x, axis, indices) if by_element else _tuples(k, x, indices, 0, depth)
    counts, room = live(b, indices), x.count(b, axis).room
    if counts is None:
        return x.holding(b.again(node, x.value, places, updates.value)[0])
    first = 1 if by_element else [1] + [0] * (depth - 1)
    if reduction != "none":  # spread out, since the busiest place decides how long a reduction takes
        sizes = sizes_of(b, places)[:leading]
        spread = reshape(b, positions(product(b, sizes)), *sizes, *[1] * (not by_element))
        places = b.Where(counts, places, b.Mul(b.Mod(spread, room.at_least(1).scalar()), first))
        neutral = filled(b, updates, neutral_of(reduction, known_type(x.value)))
        return x.holding(b.again(node, x.value, places, neutral)[0])
    places = b.Where(counts, places, b.Mul(room.scalar(), first))
    longer = b.Concat(x.value, b.Slice(x.value, [0], [1], [axis]), axis=axis)
    written = b.again(node, longer, places, updates.value)[0]
    return with_shape(b.Slice(written, [0], room.vector(), [axis]), x.shape(b))


@rule("RoiAlign")
def roi_align(k: Knowledge, node: ir.Node) -> Result:
    b, images = k.b, k[node.inputs[0]]
    boxes, owners = aligned(b, (k[node.inputs[1]], 0), (k[node.inputs[2]], 0))
    if images.counts:
        return None
    sizes = [number(b, attribute(node, name, 1)) for name in ("output_height", "output_width")]
    value = b.again(node, images.value, filled(b, boxes, 0), filled(b, owners, 0))[0]
    return with_shape(value, [boxes.count(b, 0), images.count(b, 1), *sizes])


@rule("OneHot")
def one_hot(k: Knowledge, node: ir.Node) -> Result:
    x = k[node.inputs[0]]
    if node.inputs[1] in k.data:
        return None
    sources: list[int | None] = list(range(x.rank))
    sources.insert(attribute(node, "axis", -1) % (x.rank + 1), None)
    return x.moved(k.b.again(node, filled(k.b, x, 0), *node.inputs[1:])[0], sources)
