"""Forms of Resize that TensorRT lacks: antialiasing, cropping, symmetric centres and kept aspect ratios."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from farm.workers.convert.idioms import FLOAT, INT64, clamp, is_inside
from farm.workers.convert.repairs.operators.interpolation import cubic_weight, linear_weight
from farm.workers.convert.rewriting import Builder, CannotRepairError, Context, rewrite
from farm.workers.convert.sizes import (
    Size,
    known_rank,
    known_type,
    positions,
    size_in,
    sizes_of,
    with_trailing,
)
from farm.workers.graph.nodes import attribute, input_at, required_inputs, size_of

_CROP = "tf_crop_and_resize"


@dataclass(frozen=True)
class Stretch:
    """What happens to one axis."""

    axis: int
    entry: int  # its place in the node's `scales`, `sizes` and `roi`
    old: Size
    new: Size
    scale: ir.Value


@rewrite(
    "Resize",
    name="resize-by-gather",
    description="a Resize that TensorRT lacks became a Gather and a weighted sum for each axis",
    cost="slower than TensorRT's own Resize",
)
def resize_by_gather(node: ir.Node, b: Builder) -> ir.Value | None:
    (given,), scales = required_inputs(node, 1), input_at(node, 2)
    if not _needs_gathers(node):
        return None
    if scales is not None and scales.is_graph_input() and size_of(scales, 0) != 0:
        raise CannotRepairError(
            f"the floating-point input {scales.name} decides a shape, which only integers can do",
            f"fix it with --freeze {scales.name}=VALUE, or export the model with `sizes` instead",
        )
    return resampled(b, node, given, _stretches(b, node, sizes_of(b, given)))


def resampled(b: Builder, node: ir.Node, given: ir.Value, stretches: list[Stretch]) -> ir.Value:
    mapping, dtype = attribute(node, "coordinate_transformation_mode", "half_pixel"), known_type(given)
    is_nearest = attribute(node, "mode", "nearest") == "nearest"
    x, outside = given if is_nearest else b.cast(given, FLOAT), []
    for stretch in reversed(stretches):
        if mapping != _CROP and _is_unchanged(b.context, node, stretch):
            continue
        centres, trailing = _centres(b, node, stretch, len(stretches)), known_rank(given) - 1 - stretch.axis
        if is_nearest:
            x = b.Gather(
                x, clamp(b, b.cast(_nearest(b, node, centres), INT64), stretch.old), axis=stretch.axis
            )
        else:
            places, weights = _filter(b, node, stretch, centres)
            terms = b.Mul(b.Gather(x, places, axis=stretch.axis), with_trailing(b, weights, trailing))
            x = b.ReduceSum(terms, [stretch.axis + 1], keepdims=0)
        if mapping == _CROP:
            beyond = b.Or(b.Less(centres, 0), b.Greater(centres, (stretch.old - 1).scalar(FLOAT)))
            outside.append(with_trailing(b, beyond, trailing))
    for mask in outside:
        x = b.Where(mask, attribute(node, "extrapolation_value", 0.0), x)
    if not is_nearest and not dtype.is_floating_point():
        x = b.Clip(b.Round(x), dtype.min, dtype.max)
    return b.cast(x, dtype)


@rewrite("Resize", name="resize-axes", description="a Resize's `axes` became a scale for every axis")
def resize_all_axes(node: ir.Node, b: Builder) -> ir.Value | None:
    (x,), axes, scales = required_inputs(node, 1), attribute(node, "axes"), input_at(node, 2)
    if not axes or scales is None or size_of(scales, 0) == 0 or _needs_gathers(node):
        return None
    rank = known_rank(x)
    entries = np.full(rank, len(axes))
    entries[list(axes)] = range(len(axes))
    spread = b.Gather(b.Concat(scales, [1.0], axis=0), entries)
    return b.again(node, x, None, b.folded(spread), axes=None)[0]


def _needs_gathers(node: ir.Node) -> bool:
    return (
        bool(attribute(node, "antialias"))
        or attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch"
        or attribute(node, "coordinate_transformation_mode") in (_CROP, "half_pixel_symmetric")
    )


def _stretches(b: Builder, node: ir.Node, old: list[Size]) -> list[Stretch]:
    axes = [axis % len(old) for axis in attribute(node, "axes") or range(len(old))]
    asked, policy = input_at(node, 3), attribute(node, "keep_aspect_ratio_policy", "stretch")
    if asked is None or size_of(asked, 0) == 0:
        scales = [b.Gather(node.inputs[2], entry) for entry in range(len(axes))]
        new = [_whole(b, b.Mul(old[a].scalar(FLOAT), scale)) for a, scale in zip(axes, scales, strict=True)]
    else:
        new = [size_in(b, asked, entry) for entry in range(len(axes))]
        scales = [b.Div(n.scalar(FLOAT), old[a].scalar(FLOAT)) for a, n in zip(axes, new, strict=True)]
        if policy != "stretch":
            scales = [b.op("Min" if policy == "not_larger" else "Max", *scales)] * len(axes)
            new = [_whole(b, b.Add(b.Mul(old[axis].scalar(FLOAT), scales[0]), 0.5)) for axis in axes]
    return [Stretch(axis, entry, old[axis], new[entry], scales[entry]) for entry, axis in enumerate(axes)]


def _whole(b: Builder, number: ir.Value) -> Size:
    return size_in(b, b.cast(b.Floor(number), INT64))


def _is_unchanged(context: Context, node: ir.Node, stretch: Stretch) -> bool:
    scale = context.constant(stretch.scale)
    if scale is not None:
        return bool(scale == 1)
    source, result = required_inputs(node, 1)[0].shape, node.outputs[0].shape
    size = None if source is None else source[stretch.axis]
    is_named = isinstance(size, ir.SymbolicDim) and size.value is not None
    return is_named and result is not None and result[stretch.axis] == size


def _centres(b: Builder, node: ir.Node, stretch: Stretch, entries: int) -> ir.Value:
    """Where in the input each output pixel lies."""
    mapping = attribute(node, "coordinate_transformation_mode", "half_pixel")
    pixels, scale = positions(stretch.new, dtype=FLOAT), stretch.scale
    old, new = stretch.old.scalar(FLOAT), stretch.new.scalar(FLOAT)
    last, gaps = b.Sub(old, 1), b.Max(b.Sub(new, 1), 1)
    if mapping == "asymmetric":
        return b.Div(pixels, scale)
    if mapping == "align_corners":
        return b.Div(b.Mul(pixels, last), gaps)
    if mapping == _CROP:
        roi = b.cast(required_inputs(node, 2)[1], FLOAT)
        start, end = b.Gather(roi, stretch.entry), b.Gather(roi, stretch.entry + entries)
        along = b.Where(b.Greater(new, 1), b.Div(pixels, gaps), 0.5)
        return b.Mul(b.Add(start, b.Mul(along, b.Sub(end, start))), last)
    centres = b.Sub(b.Div(b.Add(pixels, 0.5), scale), 0.5)
    if mapping == "half_pixel_symmetric":
        return b.Add(centres, b.Mul(b.Sub(old, b.Div(new, scale)), 0.5))
    return b.Where(b.Greater(new, 1), centres, 0) if mapping == "pytorch_half_pixel" else centres


def _nearest(b: Builder, node: ir.Node, centres: ir.Value) -> ir.Value:
    rule = attribute(node, "nearest_mode", "round_prefer_floor")
    # A centre on a boundary must fall to the side that the rule names, however the GPU rounded it.
    slack = b.Mul(b.Add(b.Abs(centres), 1), 3e-7)
    if rule.startswith("round"):
        slack = b.Add(slack, 0.5)
    return (
        b.Ceil(b.Sub(centres, slack))
        if rule in ("ceil", "round_prefer_floor")
        else b.Floor(b.Add(centres, slack))
    )


def _filter(b: Builder, node: ir.Node, stretch: Stretch, centres: ir.Value) -> tuple[ir.Value, ir.Value]:
    """The input pixels under each output pixel's filter, and their weights, as [pixels, taps]."""
    is_cubic = attribute(node, "mode") == "cubic"
    narrowing = b.Min(stretch.scale, 1) if attribute(node, "antialias") else b.constant(1.0)
    reach = _whole(b, b.Ceil(b.Div(2.0 if is_cubic else 1.0, narrowing)))
    centres = b.Unsqueeze(centres, [1])
    places = b.Add(b.Floor(centres), b.Sub(positions(reach * 2, dtype=FLOAT), (reach - 1).scalar(FLOAT)))
    distance = b.Mul(b.Sub(places, centres), narrowing)
    weights = (
        cubic_weight(b, distance, attribute(node, "cubic_coeff_a", -0.75))
        if is_cubic
        else linear_weight(b, distance)
    )
    if attribute(node, "exclude_outside"):
        weights = b.Where(is_inside(b, places, stretch.old), weights, 0)
    weights = b.Div(weights, b.ReduceSum(weights, [1]))
    return b.cast(clamp(b, places, stretch.old), INT64), weights
