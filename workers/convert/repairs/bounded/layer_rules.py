"""Layers that slide along an axis. What lies beyond the count is made what their own edge would hold."""

import onnx_ir as ir

from farm.workers.convert.idioms import FLOAT, INT32, extremes, widened
from farm.workers.convert.repairs.bounded.compute_rules import mean_of, on_other_input, with_counts
from farm.workers.convert.repairs.bounded.counts import Count, number
from farm.workers.convert.repairs.bounded.knowledge import Knowledge
from farm.workers.convert.repairs.bounded.padded import Padded, aligned, filled, taken, with_shape
from farm.workers.convert.repairs.bounded.rules import Result, as_size, rule
from farm.workers.convert.repairs.operators.resize import Stretch, resampled
from farm.workers.convert.sizes import expand, known_type, positions, sizes_of, with_trailing
from farm.workers.graph.nodes import attribute, input_at, is_used, required_inputs, size_of, static_shape

_LENGTHS, _STATES = 4, (5, 6)  # among the inputs of a recurrent layer


@rule("DepthToSpace", "SpaceToDepth", "GroupNormalization", "LRN")
def by_image(k: Knowledge, node: ir.Node) -> Result:
    x = k[node.inputs[0]]
    return _like(k, node, x.value, x, dict(x.counts)) if x.counts.keys() == {0} else None


@rule("GlobalAveragePool", "GlobalMaxPool")
def pool_globally(k: Knowledge, node: ir.Node) -> Result:
    b, x = k.b, k[node.inputs[0]]
    axes = range(2, x.rank)
    if node.op_type == "GlobalMaxPool":
        value = b.ReduceMax(filled(b, x, extremes(known_type(x.value))[0], axes), list(axes))
    else:
        value = mean_of(b, x, axes)
    return x.moved(value, [0, 1])


@rule("InstanceNormalization")
def normalize_instances(k: Knowledge, node: ir.Node) -> Result:
    b, x = k.b, k[node.inputs[0]]
    if x.counts.keys() == {0} or 1 in x.counts:
        return by_image(k, node)
    axes, wide = range(2, x.rank), x.holding(widened(b, x.value))
    centred = b.Sub(wide.value, mean_of(b, wide, axes))
    variance = mean_of(b, x.holding(b.Mul(centred, centred)), axes)
    y = b.Div(centred, b.Sqrt(b.Add(variance, attribute(node, "epsilon", 1e-5))))
    scale, shift = (with_trailing(b, value, x.rank - 2) for value in required_inputs(node, 3)[1:])
    return with_counts(b.Add(b.Mul(b.cast(y, x.value.dtype), scale), shift), x.rank, dict(x.counts))


@rule("Conv", "ConvTranspose", "MaxPool", "AveragePool")
def slide(k: Knowledge, node: ir.Node) -> Result:
    b, x, is_pool = k.b, k[node.inputs[0]], node.op_type.endswith("Pool")
    along = [axis for axis in x.counts if axis > 1]
    counts = _counts_after(k, node, x, along)
    if counts is None or (1 in counts and not is_pool) or any(map(is_used, node.outputs[1:])):
        return None
    edge = extremes(known_type(x.value))[0] if node.op_type == "MaxPool" else 0
    value = filled(b, x, edge, along)
    if node.op_type != "AveragePool" or attribute(node, "count_include_pad") or not along:
        return _like(k, node, value, x, counts)
    ones = expand(b, b.constant(1, known_type(x.value)), 1, 1, *sizes_of(b, x.value)[2:])
    shares = b.again(node, filled(b, x.holding(ones), 0, along))[0]
    return with_counts(
        b.Div(b.again(node, value)[0], b.Where(b.Greater(shares, 0), shares, 1)), x.rank, counts
    )


def _counts_after(k: Knowledge, node: ir.Node, x: Padded, along: list[int]) -> dict[int, Count] | None:
    b, counts = k.b, dict(x.counts)
    taps = attribute(node, "kernel_shape") or (static_shape(input_at(node, 1)) or ())[2:]
    is_plain = "SAME" not in attribute(node, "auto_pad", "") and "output_shape" not in node.attributes
    if along and not (taps and is_plain and not attribute(node, "ceil_mode")):
        return None
    pads = attribute(node, "pads") or [0] * 2 * len(taps)
    for axis in along:
        stride, dilation, extra = (
            (attribute(node, name) or [default] * x.rank)[axis - 2]
            for name, default in (("strides", 1), ("dilations", 1), ("output_padding", 0))
        )
        gained = sum(pads[axis - 2 :: len(taps)]) - (taps[axis - 2] - 1) * dilation - 1 + stride
        if node.op_type == "ConvTranspose":
            counts[axis] = as_size(k, counts[axis] * number(b, stride) + number(b, extra - gained))
        elif (gained, stride) != (0, 1):
            counts[axis] = as_size(k, counts[axis] + number(b, gained)) // number(b, stride)
    return counts


@rule("Resize")
def resize(k: Knowledge, node: ir.Node) -> Result:
    """To given sizes, or by a whole factor, where a pixel's place does not depend on the size."""
    b, x, scales = k.b, k[node.inputs[0]], k.b.context.constant(input_at(node, 2))
    if "axes" in node.attributes:
        return None
    if size_of(input_at(node, 3), 0) == x.rank:
        return _resize_to_sizes(k, node, x)
    if scales is None or scales.size != x.rank:
        return None
    counts, mode = dict(x.counts), attribute(node, "coordinate_transformation_mode", "half_pixel")
    for axis, count in x.counts.items():
        if (factor := float(scales[axis])) == 1:
            continue
        is_plain = mode in ("half_pixel", "pytorch_half_pixel", "asymmetric") and factor.is_integer()
        if not is_plain or attribute(node, "exclude_outside"):
            return None
        if attribute(node, "mode", "nearest") != "nearest" or attribute(node, "nearest_mode") != "floor":
            x = taken(b, x, axis, b.Min(positions(count.room), (count.actual - 1).scalar()), count)
        counts[axis] = count * number(b, int(factor))
    return _like(k, node, x.value, x, counts)


def _resize_to_sizes(k: Knowledge, node: ir.Node, x: Padded) -> Result:
    b, shape, stretches = k.b, k.entries(node.inputs[3]), []
    if attribute(node, "antialias") or attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch":
        return None
    for axis, (old, new) in enumerate(zip(x.shape(b), shape, strict=True)):
        if not (new.equals(old) or new.is_exact):
            return None
        scale = b.Div(new.actual.scalar(FLOAT), old.actual.at_least(1).scalar(FLOAT))
        stretches.append(
            Stretch(axis, axis, old.actual, new.actual, b.constant(1.0) if new.equals(old) else scale)
        )
    return with_shape(resampled(b, node, x.value, stretches), shape)


@rule("ReverseSequence")
def reverse(k: Knowledge, node: ir.Node) -> Result:
    """The lengths keep it within the entries that count."""
    b, (batch, time) = k.b, (attribute(node, "batch_axis", 1), attribute(node, "time_axis", 0))
    x, lengths = aligned(b, (k[node.inputs[0]], batch), (k[node.inputs[1]], 0))
    kept = b.Max(b.Min(filled(b, lengths, 0), x.count(b, time).room.scalar()), 0)
    return with_shape(b.again(node, x.value, kept)[0], x.shape(b))


@rule("RNN", "GRU", "LSTM")
def recur(k: Knowledge, node: ir.Node) -> Result:
    b, x, inputs = k.b, k[node.inputs[0]], [*node.inputs, *[None] * 7][: max(len(node.inputs), 5)]
    if attribute(node, "layout") or 2 in x.counts:
        return None
    for index, axis in ((_LENGTHS, 0), *((index, 1) for index in _STATES)):
        if (given := input_at(node, index)) is not None:
            x, own = aligned(b, (x, 1), (k[given], axis))
            inputs[index] = filled(b, own, 1)
    looks_back = attribute(node, "direction", "forward") != "forward" or any(map(is_used, node.outputs[1:]))
    if 0 in x.counts and looks_back and inputs[_LENGTHS] is None:
        inputs[_LENGTHS] = expand(b, x.counts[0].actual.at_least(1).scalar(INT32), x.count(b, 1).room)
    if any(value in k.padded for value in inputs[1:]):
        return None
    steps, *states = b.again(node, filled(b, x, 0), *inputs[1:])
    return [x.moved(steps, [0, None, 1]), *(x.moved(state, [None, 1]) for state in states)]


def _like(k: Knowledge, node: ir.Node, value: ir.Value, x: Padded, counts: dict[int, Count]) -> Result:
    results = on_other_input(k, node, value)
    return with_counts(results[0], x.rank, counts) if results else None
