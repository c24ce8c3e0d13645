"""Pad a node's inputs to sizes that it takes. Where they have such sizes already, nothing is added."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from farm.workers.convert.builder import Builder
from farm.workers.convert.repairs.control_flow.guards import Changes
from farm.workers.convert.sizes import Size, known_rank, product, shape_from, size_along, size_in, sizes_of
from farm.workers.graph.nodes import (
    PAIRWISE,
    attribute,
    input_at,
    rank_of,
    required_inputs,
    size_of,
    static_shape,
)


def fitted_inputs(b: Builder, node: ir.Node) -> Changes:
    operator, given = node.op_type, required_inputs(node, len(node.inputs))
    if any(rank_of(value) is None for value in given):
        return {}
    if operator == "Reshape":
        return _reshapable(b, node, *given)
    if operator == "Concat":
        rank, changes = known_rank(given[0]), dict(enumerate(given))
        for axis in set(range(rank)) - {attribute(node, "axis") % rank}:
            changes |= _levelled(b, {at: (value, axis) for at, value in changes.items()})
        return {at: value for at, value in changes.items() if value is not given[at]}
    if operator == "MatMul":
        return _levelled(b, {0: (given[0], -1), 1: (given[1], -min(known_rank(given[1]), 2))})
    if operator in ("Conv", "MaxPool", "AveragePool"):
        return _at_least(b, given[0], _windows(node))
    if operator == "Pad" and attribute(node, "mode") == "reflect" and input_at(node, 3) is None:
        pads = b.context.constant(given[1])
        return {} if pads is None else _at_least(b, given[0], dict(enumerate(pads.reshape(2, -1).max(0) + 1)))
    return _broadcastable(b, given) if operator in PAIRWISE else {}


def _longer(b: Builder, value: ir.Value, axis: int, more: ir.Value) -> ir.Value:
    rank = known_rank(value)
    padded = b.Pad(value, b.vector([0] * (rank + axis % rank), more, [0] * (rank - 1 - axis % rank)))
    padded.shape = ir.Shape([None if at == axis % rank else size_of(value, at) for at in range(rank)])
    return padded


def _are_equal(places: Sequence[tuple[ir.Value, int]]) -> bool:
    sizes = {(value.shape or ())[axis] for value, axis in places}
    return len(places) < 2 or (len(sizes) == 1 and sizes != {ir.SymbolicDim(None)})


def _levelled(b: Builder, places: Mapping[int, tuple[ir.Value, int]]) -> Changes:
    if _are_equal(list(places.values())):
        return {}
    sizes = {at: b.size(*place) for at, place in places.items()}
    wanted = b.Max(*sizes.values())
    return {at: _longer(b, *places[at], b.Sub(wanted, size)) for at, size in sizes.items()}


def _windows(node: ir.Node) -> dict[int, int]:
    """By axis, the least size that a window fits."""
    taps = attribute(node, "kernel_shape") or (static_shape(input_at(node, 1)) or ())[2:]
    dilations, pads = attribute(node, "dilations") or [1] * len(taps), attribute(node, "pads") or ()
    if "SAME" in attribute(node, "auto_pad", ""):
        return {}
    spans = ((count - 1) * dilation + 1 for count, dilation in zip(taps, dilations, strict=True))
    return {2 + at: span - sum(pads[at :: len(taps)]) for at, span in enumerate(spans)}


def _at_least(b: Builder, given: ir.Value, least: Mapping[int, int]) -> Changes:
    x = given
    for axis, size in least.items():
        if size > 1 and size_of(x, axis) is None:
            x = _longer(b, x, axis, b.Max(b.Sub(int(size), b.size(x, axis)), 0))
    return {} if x is given else {0: x}


def _broadcastable(b: Builder, given: list[ir.Value]) -> Changes:
    changes: Changes = {}
    for axis in range(-1, -1 - max(rank_of(value) or 0 for value in given), -1):
        having = [at for at, v in enumerate(given) if (rank_of(v) or 0) >= -axis and size_of(v, axis) != 1]
        if _are_equal([(given[at], axis) for at in having]):
            continue
        own = [size_along(b, given[at], axis).vector() for at in having]
        wanted = b.Max(*(b.Where(b.Equal(size, 1), 0, size) for size in own))
        for at, size in zip(having, own, strict=True):
            missing = b.Where(b.Equal(size, 1), 0, b.Sub(wanted, size))
            changes[at] = _longer(b, changes.get(at, given[at]), axis, missing)
    return changes


def _reshapable(b: Builder, node: ir.Node, x: ir.Value, target: ir.Value) -> Changes:
    if (rank := size_of(target, 0)) is None or None not in map(static_shape, (x, node.outputs[0])):
        return {}
    own, asked = (
        sizes_of(b, x, rank_of(x)) if rank_of(x) else [],
        [size_in(b, target, at) for at in range(rank)],
    )
    if not attribute(node, "allowzero"):
        asked[: len(own)] = [
            Size(b, b.folded(b.Where(b.Equal(size.vector(), 0), kept.vector(), size.vector())))
            for size, kept in zip(asked, own, strict=False)
        ]
    count, signed = product(b, own), product(b, asked).vector()  # below 0 if a size is left open
    step = Size(b, b.Abs(signed)).at_least(1)
    wanted = b.Where(b.Less(signed, 0), ((count + step - 1) // step * step).vector(), signed)
    flat = b.Pad(b.Reshape(x, count.vector(), allowzero=1), b.vector(0, b.Sub(wanted, count.vector())))
    return {0: flat, 1: b.folded(shape_from(b, *asked))}
