"""Operators that make, move or cut tensors."""

from functools import reduce

import onnx_ir as ir

from farm.workers.convert.builder import Builder
from farm.workers.convert.repairs.bounded.counts import Count, combined, constant_of, counted, number, total
from farm.workers.convert.repairs.bounded.knowledge import Knowledge
from farm.workers.convert.repairs.bounded.padded import (
    Padded,
    aligned,
    broadcast,
    divided,
    fitted,
    merged,
    taken,
    with_shape,
)
from farm.workers.convert.repairs.bounded.rules import Result, as_size, numbers_at, rule
from farm.workers.convert.sizes import Size, expand, known_type, positions, shape_from, with_trailing
from farm.workers.graph.nodes import attribute, input_at, required_inputs, size_of, sizing_inputs

_THE_END = 2**31 - 1  # exporters write this or more for a slice that has no end


@rule("Shape", "Size")
def measure(k: Knowledge, node: ir.Node) -> Result:
    b, shape = k.b, k[node.inputs[0]].shape(k.b)
    if node.op_type == "Size":
        return Padded(total(b, shape).actual.scalar())
    return Padded(
        shape_from(b, *(c.actual for c in shape[attribute(node, "start") : attribute(node, "end")]))
    )


@rule("Transpose")
def transpose(k: Knowledge, node: ir.Node) -> Result:
    x = k[node.inputs[0]]
    order = attribute(node, "perm") or range(x.rank)[::-1]
    return x.moved(k.b.Transpose(x.value, perm=order), order)


@rule("Squeeze")
def squeeze(k: Knowledge, node: ir.Node) -> Result:
    x, given = k[node.inputs[0]], numbers_at(k, node, 1)
    if given is None:
        return None
    axes = [axis % x.rank for axis in given]
    for axis in x.counts.keys() & axes:
        x = fitted(k.b, x, axis, number(k.b, 1))
    return x.moved(k.b.Squeeze(x.value, axes), (axis for axis in range(x.rank) if axis not in axes))


@rule("Unsqueeze")
def unsqueeze(k: Knowledge, node: ir.Node) -> Result:
    x, given = k[node.inputs[0]], numbers_at(k, node, 1) or []
    rank, old = x.rank + len(given), iter(range(x.rank))
    axes = [axis % rank for axis in given]
    return x.moved(
        k.b.Unsqueeze(x.value, axes), [None if axis in axes else next(old) for axis in range(rank)]
    )


@rule("Flatten")
def flatten(k: Knowledge, node: ir.Node) -> Result:
    x, axis = k[node.inputs[0]], attribute(node, "axis", 1)
    axis += x.rank * (axis < 0)
    return merged(k.b, merged(k.b, x, axis, x.rank), 0, axis)


@rule("Reshape")
def reshape(k: Knowledge, node: ir.Node) -> Result:
    """The axes that stay at either end are left alone. Those between become one, and are divided again."""
    b, x = k.b, k[node.inputs[0]]
    old, new = x.shape(b), k.entries(node.inputs[1])
    if not attribute(node, "allowzero"):
        new = [old[axis] if count.known == 0 else count for axis, count in enumerate(new)]
    start = end = 0
    while start < min(len(old), len(new)) and old[start].equals(new[start]):
        start += 1
    while start + end < min(len(old), len(new)) and old[-1 - end].equals(new[-1 - end]):
        end += 1
    x = merged(b, x, start, len(old) - end)
    whole, parts = x.count(b, start), new[start : len(new) - end]
    fixed = total(b, (part for part in parts if part.is_exact and part.known != -1))
    rest = total(b, (part for part in parts if part.known != -1))
    room = (whole // fixed).room
    sizes = [
        whole // rest if part.known == -1 else part.within(part.most.at_most(room) if part.most else room)
        for part in parts
    ]
    if (
        sum(not size.is_exact for size in sizes) == 1
        and rest.known == 1
        and -1 not in (p.known for p in parts)
    ):
        sizes = [size if size.is_exact else whole for size in sizes]
    return divided(b, x, start, [as_size(k, size) for size in sizes])


@rule("ConstantOfShape")
def constant_of_shape(k: Knowledge, node: ir.Node) -> Result:
    shape = [as_size(k, count) for count in k.entries(node.inputs[0])]
    return with_shape(k.b.again(node, shape_from(k.b, *(count.room for count in shape)))[0], shape)


@rule("Expand")
def expand_to(k: Knowledge, node: ir.Node) -> Result:
    b, shape = k.b, [as_size(k, count) for count in k.entries(node.inputs[1])]
    like = with_shape(expand(b, b.constant(0), *(count.room for count in shape)), shape)
    (x, like), counts = broadcast(b, [k[node.inputs[0]], like])
    rank = max(x.rank, like.rank)
    value = b.Expand(x.value, shape_from(b, *(count.room for count in like.shape(b))))
    value.shape = value.shape or ir.Shape([None] * rank)
    return Padded(value, {rank + axis: count for axis, count in counts.items()})


@rule("Range")
def count_up(k: Knowledge, node: ir.Node) -> Result:
    b, (start, limit, delta) = k.b, required_inputs(node, 3)
    step = b.context.constant(delta)
    if step is None or step.dtype.kind != "i" or step <= 0:
        return None
    span = k.entries(limit)[0] - k.entries(start)[0]
    count = as_size(
        k, span if step == 1 else as_size(k, span + number(b, int(step) - 1)) // number(b, int(step))
    )
    return with_shape(b.Add(b.Mul(positions(count.room, dtype=known_type(start)), delta), start), [count])


@rule("Tile")
def tile(k: Knowledge, node: ir.Node) -> Result:
    b, x = k.b, k[node.inputs[0]]
    for axis, times in enumerate(k.entries(node.inputs[1])):
        if times.known != 1:
            size = x.count(b, axis)
            count = size * as_size(k, times)
            x = taken(b, x, axis, b.Mod(positions(count.room), size.actual.at_least(1).scalar()), count)
    return x


@rule("Concat")
def concat(k: Knowledge, node: ir.Node) -> Result:
    b, given = k.b, [k[value] for value in node.inputs]
    axis = attribute(node, "axis") % given[0].rank
    pieces = [x for x in given if size_of(x.value, axis) != 0] or given[:1]
    for other in set(range(given[0].rank)) - {axis}:
        pieces = aligned(b, *((x, other) for x in pieces))
    if len(pieces) == 1:
        return pieces[0]
    counts, shape = [x.count(b, axis) for x in pieces], pieces[0].shape(b)
    shape[axis] = reduce(Count.__add__, counts)
    joined = with_shape(b.Concat(*(x.value for x in pieces), axis=axis), shape)
    if all(count.is_exact for count in counts[:-1]):
        return joined
    # Each place skips the padding of the pieces that end at or before it.
    lengths = shape_from(b, *(count.actual for count in counts))
    gaps, places = (
        b.Sub(shape_from(b, *(count.room for count in counts)), lengths),
        positions(shape[axis].room),
    )
    skipped = b.Where(b.Less(b.Unsqueeze(places, [1]), b.CumSum(lengths, 0)), 0, gaps)
    return taken(b, joined, axis, b.Add(places, b.ReduceSum(skipped, [1], keepdims=0)), shape[axis])


@rule("Split")
def split(k: Knowledge, node: ir.Node) -> Result:
    b, x = k.b, k[node.inputs[0]]
    axis, sizes = attribute(node, "axis", 0) % x.rank, input_at(node, 1)
    if axis not in x.counts and sizes not in k.data:
        return [x.holding(value) for value in b.again(node, x.value, sizes)]
    if sizes is None:
        return None
    start, pieces = number(b, 0), []
    for size in k.entries(sizes):
        pieces.append(_cut(k, x, axis, start, start + size, 1))
        start += size
    return pieces


@rule("Slice")
def cut(k: Knowledge, node: ir.Node) -> Result:
    x, starts, ends = k[node.inputs[0]], k.entries(node.inputs[1]), k.entries(node.inputs[2])
    axes, steps = numbers_at(k, node, 3) or range(len(starts)), numbers_at(k, node, 4) or [1] * len(starts)
    gives_a_size = any(node.outputs[0] in sizing_inputs(reader) for reader in node.outputs[0].consumers())
    if gives_a_size and x.rank == 1 and steps == [1] and constant_of((ends[0] - starts[0]).terms) == 1:
        # It cannot be empty then, as with an entry of EmbeddingBag's offsets.
        return taken(k.b, x, 0, _place(starts[0], x.count(k.b, 0)).vector(), number(k.b, 1))
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        x = _cut(k, x, axis % x.rank, start, end, step)
    return x


def _cut(k: Knowledge, x: Padded, axis: int, start: Count, end: Count, step: int) -> Padded:
    b, size = k.b, x.count(k.b, axis)
    if size.is_exact and start.is_exact and end.is_exact:
        value = b.Slice(x.value, start.actual.vector(), end.actual.vector(), [axis], [step])
        value.shape = value.shape or ir.Shape([None] * x.rank)
        return x.holding(value)
    if start.known == 0 and step == 1 and ((end.known or 0) >= _THE_END or end.equals(size)):
        return x
    width = constant_of((end - start).terms) or 0
    spare = constant_of(combined((size.terms, 1), (k.highest(end), -1)))
    if step > 0 and width > 0 and start.is_natural and spare is not None and spare >= 0:
        first, count = start.actual, number(b, -(-width // step))  # a window that never overhangs
    else:
        low, high = (0, size.actual) if step > 0 else (-1, size.actual - 1)
        first, last = (
            _place(start, size).at_least(0).at_most(high),
            _place(end, size).at_least(low).at_most(high),
        )
        span = (last - first if step > 0 else first - last).at_least(0)
        room = _widest(size, start, end, width) if step > 0 else size.room
        count = counted(*((length + (abs(step) - 1)) // abs(step) for length in (span, room)))
    if start.known == 0 and step == 1:
        return fitted(b, x, axis, count)
    return taken(b, x, axis, b.Add(b.Mul(positions(count.room), step), first.scalar()), count)


def _place(index: Count, size: Count) -> Size:
    """An index that may count from the end."""
    b, given = index.actual.b, index.actual
    if index.known is not None:
        given = Size(b, max(-_THE_END, min(index.known, _THE_END)))
        return given if index.is_natural else given + size.actual
    if index.is_natural:
        return given
    return given + Size(b, b.Where(b.Less(given.vector(), 0), size.actual.vector(), 0))


def _widest(size: Count, start: Count, end: Count, width: int) -> Size:
    if 0 < width < _THE_END // 2:
        return Size(size.room.b, min(width, size.room.known or width))
    if start.known is not None and start.known < 0:
        return size.room.at_most(-start.known)
    return size.room.at_most(end.most) if end.is_natural and end.most else size.room


@rule("Pad")
def pad(k: Knowledge, node: ir.Node) -> Result:
    b, x, pads = k.b, k[node.inputs[0]], k.entries(node.inputs[1])
    mode = attribute(node, "mode", "constant")
    axes = [axis % x.rank for axis in numbers_at(k, node, 3) or range(x.rank)]
    given = input_at(node, 2)
    filler = b.Reshape(given, b.vector()) if given else b.constant(0, known_type(x.value))
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        if before.known == after.known == 0:
            continue
        size = x.count(b, axis)
        count = as_size(k, size + before + after)
        places = b.Sub(positions(count.room), before.actual.scalar())
        if mode != "constant":
            cut = [(number(b, 0) - side).actual.at_least(0) for side in (before, after)]  # which comes first
            left = _folded_back(b, mode, b.Sub(places, cut[0].scalar()), size.actual - cut[0] - cut[1])
            x = taken(b, x, axis, b.Add(left, cut[0].scalar()), count)
            continue
        is_kept = b.And(b.Greater(places, -1), b.Less(places, size.actual.scalar()))
        x = taken(b, x, axis, places, count)
        x = with_shape(b.Where(with_trailing(b, is_kept, x.rank - 1 - axis), x.value, filler), x.shape(b))
    return x


def _folded_back(b: Builder, mode: str, places: ir.Value, size: Size) -> ir.Value:
    last = (size - 1).scalar()
    if mode == "wrap":
        return b.Mod(places, size.at_least(1).scalar())
    return b.Min(places, last) if mode == "edge" else b.Sub(last, b.Abs(b.Sub(last, b.Abs(places))))
