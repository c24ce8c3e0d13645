"""A tensor that is kept at its greatest size. Along some axes only the first entries count."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce

import onnx_ir as ir

from farm.workers.convert.builder import Builder
from farm.workers.convert.idioms import as_data
from farm.workers.convert.repairs.bounded.counts import Count, axis_count, broadcast_of, total
from farm.workers.convert.sizes import Size, known_rank, known_type, positions, reshape
from farm.workers.graph.nodes import size_of

_TRIM = "/trim"  # ends the name of a Slice that gives a padded tensor its true size


@dataclass(frozen=True)
class Padded:
    """What lies beyond the counts may be anything, even NaN. Each axis is as long as its count's bound."""

    value: ir.Value
    counts: Mapping[int, Count] = field(default_factory=dict)  # of the axes that are padded

    @property
    def rank(self) -> int:
        return known_rank(self.value)

    def count(self, b: Builder, axis: int) -> Count:
        return self.counts.get(axis % self.rank) or axis_count(b, self.value, axis % self.rank)

    def shape(self, b: Builder) -> list[Count]:
        return [self.count(b, axis) for axis in range(self.rank)]

    def holding(self, value: ir.Value) -> "Padded":
        return Padded(value, self.counts)

    def moved(self, value: ir.Value, sources: Iterable[int | None]) -> "Padded":
        """`sources` has, for each axis of the new value, the axis of this one that it was."""
        kept = ((new, old) for new, old in enumerate(sources) if old is not None and old in self.counts)
        return Padded(value, {new: self.counts[old] for new, old in kept})


def with_shape(value: ir.Value, shape: Sequence[Count]) -> Padded:
    known = value.shape if value.shape is not None and len(value.shape) == len(shape) else [None] * len(shape)
    value.shape = ir.Shape(
        [old if c.room.known is None else c.room.known for c, old in zip(shape, known, strict=True)]
    )
    return Padded(value, {axis: count for axis, count in enumerate(shape) if not count.is_exact})


def live(b: Builder, x: Padded, axes: Iterable[int] | None = None) -> ir.Value | None:
    """A mask of the entries that count along these axes, or along all. None if all do."""
    masks = [
        b.Less(positions(x.counts[axis].room, x.rank - 1 - axis), x.counts[axis].actual.scalar())
        for axis in (x.counts if axes is None else axes)
        if axis in x.counts
    ]
    return reduce(b.And, masks) if masks else None


def filled(b: Builder, x: Padded, filler: float, axes: Iterable[int] | None = None) -> ir.Value:
    mask = live(b, x, axes)
    if mask is None:
        return x.value
    if x.value.dtype == ir.DataType.BOOL:  # onnxruntime has no Where for them
        result = b.Or(b.Not(mask), x.value) if filler else b.And(mask, x.value)
    else:
        result = b.Where(mask, x.value, b.constant(filler, known_type(x.value)))
    result.shape = x.value.shape
    return result


def taken(b: Builder, x: Padded, axis: int, places: ir.Value, count: Count) -> Padded:
    """The entries at these places along an axis, which may lie outside it where they do not count."""
    last = (x.count(b, axis).room - 1).scalar()
    return _with_axis(x, b.Gather(x.value, b.Max(b.Min(places, last), 0), axis=axis), axis, count)


def fitted(b: Builder, x: Padded, axis: int, count: Count) -> Padded:
    """The same first entries, with the room that another count has."""
    room, wanted = x.count(b, axis).room, count.room
    if room.value is wanted.value or (room.known is not None and room.known == wanted.known):
        return _with_axis(x, x.value, axis, count)
    if room.known is not None and wanted.known is not None and wanted.known < room.known:
        return _with_axis(x, b.Slice(x.value, [0], wanted.vector(), [axis]), axis, count)
    return taken(b, x, axis, positions(wanted), count)


def aligned(b: Builder, *places: tuple[Padded, int]) -> list[Padded]:
    """Tensors whose sizes along these axes must be equal, padded alike."""
    if not any(axis % x.rank in x.counts for x, axis in places):
        return [x for x, _ in places]
    counts = [x.count(b, axis) for x, axis in places]
    count = min(counts, key=lambda c: (not c.is_exact, c.room.known is None, c.room.known))
    return [
        x if own.is_exact else fitted(b, x, axis % x.rank, count)
        for (x, axis), own in zip(places, counts, strict=True)
    ]


def broadcast(
    b: Builder, operands: Sequence[Padded], spare: int = 0
) -> tuple[list[Padded], dict[int, Count]]:
    """Operands that broadcast as the unpadded ones would, but for their last `spare` axes.

    Returns them, and the counts of the result by axes that count from the end.
    """
    operands, counts = list(operands), {}
    for axis in range(-max(x.rank for x in operands), -spare):
        having = [at for at, x in enumerate(operands) if x.rank >= -axis]
        if not any(operands[at].rank + axis in operands[at].counts for at in having):
            continue
        own = {at: operands[at].count(b, axis) for at in having}
        count = reduce(_broadcast_count, own.values())
        for at in having:
            x = operands[at]
            if own[at].is_exact:
                continue
            if own[at].equals(count) or own[at].room.known == 1:
                operands[at] = fitted(b, x, x.rank + axis, count)
            else:  # it may have one entry, which then stands for all
                places = b.Min(positions(count.room), (own[at].actual - 1).scalar())
                operands[at] = taken(b, x, x.rank + axis, places, count)
        if not count.is_exact:
            counts[axis] = count
    return operands, counts


def _broadcast_count(one: Count, other: Count) -> Count:
    if one.known == 1 or other.known == 1:
        return other if one.known == 1 else one
    if one.known is not None or other.known is not None:
        return other if one.known is None else one
    if one.equals(other):
        return one
    b = one.actual.b
    if other.is_exact:
        one, other = other, one
    is_single = b.Equal(one.actual.vector(), 1)
    actual = Size(b, b.Where(is_single, other.actual.vector(), one.actual.vector()))
    if not one.is_exact:
        return broadcast_of(one, other, actual, one.room.at_least(other.room))
    return broadcast_of(
        one, other, actual, Size(b, b.Where(is_single, other.room.vector(), one.room.vector()))
    )


def merged(b: Builder, x: Padded, start: int, stop: int) -> Padded:
    """These axes as one, with the entries that count at its start."""
    shape = x.shape(b)
    parts = shape[start:stop]
    count = total(b, parts)
    shape[start:stop] = [count]
    result = with_shape(reshape(b, x.value, *(c.room for c in shape)), shape)
    if _is_contiguous(parts):
        return result
    rest, places, stride = positions(count.room), b.constant(0), Size(b, 1)
    for part in reversed(parts):
        size = part.actual.at_least(1).scalar()
        outer = b.Div(rest, size)
        places = b.Add(places, b.Mul(b.Sub(rest, b.Mul(outer, size)), stride.scalar()))
        rest, stride = outer, stride * part.room
    return taken(b, result, start, places, count)


def divided(b: Builder, x: Padded, axis: int, parts: Sequence[Count]) -> Padded:
    """One axis as several."""
    shape, count = x.shape(b), total(b, parts)
    if _is_contiguous(parts):
        x = fitted(b, x, axis, count)
    else:
        places = b.constant(0)
        for at, part in enumerate(parts):
            places = b.Add(b.Mul(places, part.actual.scalar()), positions(part.room, len(parts) - 1 - at))
        x = taken(b, x, axis, reshape(b, places, count.room), count)
    shape[axis : axis + 1] = parts
    return with_shape(reshape(b, x.value, *(c.room for c in shape)), shape)


def _is_contiguous(parts: Sequence[Count]) -> bool:
    return all(part.is_exact for part in [part for part in parts if part.known != 1][1:])


def trimmed(b: Builder, x: Padded) -> ir.Value:
    """At its true size, which TensorRT learns only by waiting for the GPU."""
    if not x.counts:
        return x.value
    axes = sorted(x.counts)
    ends = as_data(b, b.vector(*(x.counts[axis].actual.value for axis in axes)))
    value = b.Slice(x.value, [0] * len(axes), b.Min(ends, b.sizes(x.value, axes)), axes)
    node = value.producer()
    assert node is not None
    if origin := b.context.origins.get(node.name or ""):
        b.context.origins[f"{node.name}{_TRIM}"] = origin
    node.name = f"{node.name}{_TRIM}"
    value.shape = ir.Shape([None if a in x.counts else size_of(x.value, a) for a in range(x.rank)])
    return value


def is_trim(node: ir.Node) -> bool:
    return node.op_type == "Slice" and (node.name or "").endswith(_TRIM)


def _with_axis(x: Padded, value: ir.Value, axis: int, count: Count) -> Padded:
    if value is not x.value:
        assert x.value.shape is not None
        value.shape = ir.Shape([count.room.known if at == axis else s for at, s in enumerate(x.value.shape)])
    others = {at: kept for at, kept in x.counts.items() if at != axis}
    return Padded(value, others if count.is_exact else others | {axis: count})
