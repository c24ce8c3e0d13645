"""A convolution whose kernel changes size from call to call, as where a tracker looks for a template."""

import onnx_ir as ir

from farm.workers.convert.idioms import clamp, is_inside
from farm.workers.convert.repairs.operators.pooling import same_padding
from farm.workers.convert.rewriting import Builder, rewrite
from farm.workers.convert.sizes import Size, positions, product, reshape, shape_from, sizes_of, with_trailing
from farm.workers.graph.nodes import attribute, input_at, rank_of, required_inputs, static_shape

_MOST_AXES = 3


@rewrite(
    "Conv",
    name="conv-by-gather",
    description="a Conv whose kernel varies in size became gathers and a matrix multiplication",
    cost="needs the input's memory once for each tap of the kernel",
)
def conv_by_gather(node: ir.Node, b: Builder) -> ir.Value | None:
    (x, weights), bias = required_inputs(node, 2), input_at(node, 2)
    axes = (rank_of(x) or 0) - 2
    if static_shape(weights) is not None or rank_of(weights) is None or not 0 < axes <= _MOST_AXES:
        return None
    (batch, _, *sizes), (filters, depth, *taps) = sizes_of(b, x), sizes_of(b, weights)
    strides, dilations = (attribute(node, name) or [1] * axes for name in ("strides", "dilations"))
    spans = [(count - 1) * dilation + 1 for count, dilation in zip(taps, dilations, strict=True)]
    pads = [Size(b, pad) for pad in attribute(node, "pads") or [0] * 2 * axes]
    if (mode := attribute(node, "auto_pad", "NOTSET")).startswith("SAME"):
        pairs = [same_padding(mode, *along) for along in zip(sizes, spans, strides, strict=True)]
        pads = [pair[side] for side in (0, 1) for pair in pairs]
    if any(pad.known != 0 for pad in pads):
        x = b.Pad(x, shape_from(b, 0, 0, *pads[:axes], 0, 0, *pads[axes:]))
    counts = [(sizes[a] + pads[a] + pads[axes + a] - spans[a]) // strides[a] + 1 for a in range(axes)]
    for a in reversed(range(axes)):
        places = b.Add(b.Mul(positions(taps[a], 1), dilations[a]), b.Mul(positions(counts[a]), strides[a]))
        x = b.Gather(x, places, axis=2 + a)
    x = b.Transpose(x, perm=[0, 1, *range(2, 2 + 2 * axes, 2), *range(3, 2 + 2 * axes, 2)])
    groups, inner = attribute(node, "group", 1), product(b, [depth, *taps])
    columns = reshape(b, x, batch, groups, inner, product(b, counts))
    y = b.MatMul(reshape(b, weights, groups, filters // groups, inner), columns)
    y = reshape(b, y, batch, filters, *counts)
    return y if bias is None else b.Add(y, with_trailing(b, bias, axes))


@rewrite(
    "ConvTranspose",
    name="conv-by-gather",
    description="a ConvTranspose whose kernel varies in size became a Conv of its input, spread out",
    cost="needs the output's memory once for each tap of the kernel",
)
def transposed_as_conv(node: ir.Node, b: Builder) -> ir.Value | None:
    (x, weights), bias = required_inputs(node, 2), input_at(node, 2)
    axes, groups = (rank_of(x) or 0) - 2, attribute(node, "group", 1)
    is_plain = "SAME" not in attribute(node, "auto_pad", "") and "output_shape" not in node.attributes
    if (
        static_shape(weights) is not None
        or rank_of(weights) is None
        or not (is_plain and 0 < axes <= _MOST_AXES)
    ):
        return None
    (_, _, *sizes), (depth, filters, *taps) = sizes_of(b, x), sizes_of(b, weights)
    strides, dilations = (attribute(node, name) or [1] * axes for name in ("strides", "dilations"))
    pads, extra = attribute(node, "pads") or [0] * 2 * axes, attribute(node, "output_padding") or [0] * axes
    for a in range(axes):
        reach, last = (taps[a] - 1) * dilations[a], (sizes[a] - 1) * strides[a]
        length = last + reach * 2 + (1 + extra[a] - pads[a] - pads[axes + a])
        places = b.Sub(positions(length), (reach - pads[a]).scalar())
        is_held = b.And(is_inside(b, places, last + 1), b.Equal(b.Mod(places, strides[a]), 0))
        held = b.Gather(x, clamp(b, b.Div(places, strides[a]), sizes[a]), axis=2 + a)
        x = b.Where(with_trailing(b, is_held, axes - 1 - a), held, 0)
        weights = b.Gather(weights, b.Sub((taps[a] - 1).scalar(), positions(taps[a])), axis=2 + a)
    grouped = reshape(b, weights, groups, depth // groups, filters, *taps)
    swapped = b.Transpose(grouped, perm=[0, 2, 1, *range(3, 3 + axes)])
    kernel = reshape(b, swapped, filters * groups, depth // groups, *taps)
    return b.Conv(x, kernel, bias, group=groups, dilations=dilations)
