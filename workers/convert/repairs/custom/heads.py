"""Plugins inside a detector's heads.

Their meaning is that of csrc/mmdeploy/backend_ops/tensorrt in github.com/open-mmlab/mmdeploy, and of
plugin/multiscaleDeformableAttnPlugin in github.com/NVIDIA/TensorRT.
"""

from functools import reduce
from itertools import product as combinations

import onnx_ir as ir

from farm.workers.convert.idioms import FLOAT, INT64, clamp
from farm.workers.convert.repairs.custom.definitions import defines, setting
from farm.workers.convert.repairs.operators.interpolation import linear_taps
from farm.workers.convert.rewriting import Builder, CannotRepairError
from farm.workers.convert.sizes import (
    expand,
    known_rank,
    known_type,
    positions,
    product,
    reshape,
    size_along,
    sizes_of,
    with_trailing,
)
from farm.workers.graph.nodes import attribute, required_inputs


@defines("GatherTopk")
def gather_top_k(node: ir.Node, b: Builder) -> ir.Value:
    x, places = required_inputs(node, 2)
    rank, sizes = known_rank(places), sizes_of(b, x)
    spread = with_trailing(b, b.cast(places, INT64), len(sizes) - rank)
    return b.GatherElements(x, expand(b, spread, *sizes_of(b, places), *sizes[rank:]), axis=rank - 1)


@defines("GridPriorsTRT")
def grid_priors(node: ir.Node, b: Builder) -> ir.Value:
    """The anchors, moved to each pixel. Of the other two inputs only the lengths count."""
    anchors, *sides = required_inputs(node, 3)
    (rows, columns), dtype = (size_along(b, side, 0) for side in sides), known_type(anchors)
    down, right = setting(node, "stride_h", 1), setting(node, "stride_w", 1)
    moved = b.Add(anchors, b.Mul(positions(columns, 2, dtype), [right, 0, right, 0]))
    moved = b.Add(moved, b.Mul(positions(rows, 3, dtype), [0, down, 0, down]))
    return reshape(b, moved, product(b, [rows, columns, size_along(b, anchors, 0)]), 4)


@defines("MMCVRoiAlign", "MMCVRoIAlign")
def roi_align(node: ir.Node, b: Builder) -> ir.Value:
    _require_average(attribute(node, "mode", "avg") == "avg")
    x, rows = required_inputs(node, 2)  # each row is the image's number, then a box
    scale, is_aligned = setting(node, "spatial_scale", 1.0), setting(node, "aligned", 1)
    return _pooled(b, node, x, rows, b.Slice(rows, [1], [5], [1]), scale, is_aligned)


@defines("MMCVMultiLevelRoiAlign", cost="each box is pooled at every level")
def roi_align_by_level(node: ir.Node, b: Builder) -> ir.Value:
    """A box takes the next coarser level each time that its side doubles."""
    _require_average(setting(node, "pool_mode", 0) != 0)
    rows, *levels = required_inputs(node, len(node.inputs))
    low, high = (b.Slice(rows, [start], [start + 2], [1]) for start in (1, 3))
    sides = b.Sub(high, low)
    side = b.Sqrt(b.ReduceProd(b.cast(sides, FLOAT), [1]))
    doubled = with_trailing(b, b.Add(b.Div(side, setting(node, "finest_scale", 56)), 1e-6), 2)
    if (factor := setting(node, "roi_scale_factor", -1.0)) > 0:
        centre, half = b.Mul(b.Add(low, high), 0.5), b.Sub(b.Mul(b.Add(sides, 1), factor / 2), 0.5)
        low, high = b.Sub(centre, half), b.Add(centre, half)
    boxes, is_aligned = b.Concat(low, high, axis=1), setting(node, "aligned", 0)
    result, *coarser = (
        _pooled(b, node, x, rows, boxes, 1 / stride, is_aligned, samples=2)
        for x, stride in zip(levels, attribute(node, "featmap_strides"), strict=True)
    )
    for level, pooled in enumerate(coarser, 1):
        result = b.Where(b.GreaterOrEqual(doubled, 2**level), pooled, result)
    return result


def _require_average(is_average: bool) -> None:
    if not is_average:
        raise CannotRepairError(
            "its maximum is another than that of ONNX's RoiAlign", "export it with mode avg"
        )


def _pooled(
    b: Builder,
    node: ir.Node,
    x: ir.Value,
    rows: ir.Value,
    boxes: ir.Value,
    scale: float,
    is_aligned: int,
    samples: int = 0,
) -> ir.Value:
    return b.RoiAlign(
        *(x, boxes, b.cast(b.Gather(rows, 0, axis=1), INT64)),
        output_height=setting(node, "output_height", 7),
        output_width=setting(node, "output_width", 7),
        spatial_scale=scale,
        sampling_ratio=max(setting(node, "sampling_ratio", samples), 0),
        coordinate_transformation_mode="half_pixel" if is_aligned else "output_half_pixel",
    )


@defines("MultiscaleDeformableAttnPlugin_TRT", "MMCVMultiScaleDeformableAttention")
def deformable_attention(node: ir.Node, b: Builder) -> ir.Value:
    """Each query and head sums some points of each level's map. The maps lie one after another."""
    values, shapes, starts, places, weights = required_inputs(node, 5)
    batch, pixels, heads, depth = sizes_of(b, values, 4)
    _, queries, _, levels, points = sizes_of(b, weights, 5)
    height, width = (b.Slice(b.cast(shapes, FLOAT), [at], [at + 1], [1]) for at in (0, 1))
    taps = []
    for at, size in ((1, height), (0, width)):
        along = linear_taps(b, b.Sub(b.Mul(b.Gather(b.cast(places, FLOAT), at, axis=5), size), 0.5))
        inside = [b.And(b.Greater(place, -1), b.Less(place, size)) for place, _ in along]
        taps.append([[b.Where(own, part, 0) for part in tap] for own, tap in zip(inside, along, strict=True)])
    table = reshape(b, values, product(b, [batch, pixels, heads]), depth)
    first, terms = b.Mul(positions(batch, 4), pixels.scalar()), []
    for (row, down), (column, right) in combinations(*taps):
        pixel = b.Add(
            b.cast(b.Add(b.Mul(row, width), column), INT64), b.Unsqueeze(b.cast(starts, INT64), [1])
        )
        entry = b.Add(b.Mul(b.Add(first, clamp(b, pixel, pixels)), heads.scalar()), positions(heads, 2))
        share = b.Mul(b.Mul(down, right), b.cast(weights, FLOAT))
        entry, share = (reshape(b, own, batch, queries, heads, levels * points) for own in (entry, share))
        terms.append(b.Mul(b.cast(b.Gather(table, entry), FLOAT), b.Unsqueeze(share, [4])))
    y = b.cast(b.ReduceSum(reduce(b.Add, terms), [3], keepdims=0), known_type(values))
    return y if node.op_type.endswith("_TRT") else reshape(b, y, batch, queries, heads * depth)
