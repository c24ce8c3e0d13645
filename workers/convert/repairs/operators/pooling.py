"""Pooling that TensorRT lacks (dilations, indices, any p, huge windows, unpooling) or gets wrong."""

import math
from dataclasses import dataclass

import onnx_ir as ir

from farm.workers.convert.idioms import INT64, clamp, extremes, is_inside, widened
from farm.workers.convert.rewriting import Builder, CannotRepairError, Context, rewrite
from farm.workers.convert.sizes import (
    Size,
    expand,
    known_rank,
    known_type,
    positions,
    product,
    reshape,
    shape_from,
    size_along,
    size_in,
    sizes_of,
    with_trailing,
)
from farm.workers.graph.nodes import attribute, input_at, is_used, required_inputs, size_of

_POOLS = ("MaxPool", "AveragePool", "LpPool")
_MOST_TAPS = 128


@dataclass(frozen=True)
class _Window:
    """How a pool's window moves along one axis."""

    axis: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def after_with_ceiling(self) -> int:
        """The padding with which rounding down gives the windows of ceil_mode, for every input size.

        ONNX leaves out a window that would start in the padding.
        """
        return min(self.after + self.stride - 1, self.span - 1)


def _windows(node: ir.Node) -> list[_Window]:
    kernel = attribute(node, "kernel_shape", ())
    count = len(kernel)
    strides, dilations = (attribute(node, name) or [1] * count for name in ("strides", "dilations"))
    pads = attribute(node, "pads") or [0] * 2 * count
    columns = zip(kernel, strides, dilations, pads[:count], pads[count:], strict=False)
    return [_Window(axis, *column) for axis, column in enumerate(columns, 2)]


def _rounds_up(node: ir.Node) -> bool:
    return bool(attribute(node, "ceil_mode")) and attribute(node, "auto_pad", "NOTSET") == "NOTSET"


def _ceiling_goes_wrong(context: Context, node: ir.Node) -> bool:
    """TensorRT keeps a last window that starts in the padding, and counts what overhangs the padding."""
    if not _rounds_up(node):
        return False
    for window in _windows(node):
        size = size_of(node.inputs[0], window.axis)
        padded = None if size is None else size + window.before + window.after
        overhang = window.stride - 1 if padded is None else (window.span - padded) % window.stride
        if window.after + overhang >= window.span or (overhang and attribute(node, "count_include_pad")):
            return True
    return False


@rewrite(
    *_POOLS,
    name="pool-ceil-mode",
    description="ceil_mode became padding, since TensorRT treats the last window in another way than ONNX",
    when=_ceiling_goes_wrong,
)
def pool_ceil_mode(node: ir.Node, b: Builder) -> list[ir.Value]:
    (x,), windows = required_inputs(node, 1), _windows(node)
    if attribute(node, "count_include_pad") and any(window.dilation > 1 for window in windows):
        raise CannotRepairError(
            "ONNX and onnxruntime disagree on the divisor of a dilated average that overhangs its padding",
            "export the model without ceil_mode or count_include_pad, and with a Pad where one is meant",
        )
    before, after = [w.before for w in windows], [w.after_with_ceiling for w in windows]
    changed = {"ceil_mode": None, "pads": before + after}
    if attribute(node, "count_include_pad"):
        counted = [min(w.after, w.after_with_ceiling) for w in windows]
        if any(before + counted):
            x = b.Pad(x, [0, 0, *before, 0, 0, *counted])
        overhang = [whole - part for whole, part in zip(after, counted, strict=True)]
        changed |= {"count_include_pad": None, "pads": [0] * len(windows) + overhang}
    return list(b.again(node, x, **changed))


def _counts_uneven_padding(context: Context, node: ir.Node) -> bool:
    """TensorRT leaves out of the divisor what one side is padded more than the other."""
    if not attribute(node, "count_include_pad") or _ceiling_goes_wrong(context, node):
        return False
    if attribute(node, "auto_pad", "NOTSET").startswith("SAME"):
        return any(window.stride > 1 or window.span % 2 == 0 for window in _windows(node))
    return any(window.before != window.after for window in _windows(node))


@rewrite(
    "AveragePool",
    name="pool-uneven-padding",
    description="an average's padding became a Pad, since TensorRT miscounts padding that is uneven",
    when=_counts_uneven_padding,
)
def pool_uneven_padding(node: ir.Node, b: Builder) -> ir.Value:
    (x,), windows = required_inputs(node, 1), _windows(node)
    pads = [_padding(b, node, window, size_along(b, x, window.axis)) for window in windows]
    padded = b.Pad(x, shape_from(b, 0, 0, *(pair[0] for pair in pads), 0, 0, *(pair[1] for pair in pads)))
    dropped = dict.fromkeys(("auto_pad", "ceil_mode", "count_include_pad", "pads"))
    return b.again(node, padded, **dropped)[0]


def _is_too_wide(node: ir.Node) -> bool:
    """The parser refuses a window of 100,000 elements. TensorRT-RTX takes smaller ones, and then crashes."""
    taps = attribute(node, "kernel_shape", ())
    return max(taps, default=0) > _MOST_TAPS or math.prod(taps) > _MOST_TAPS**2


@rewrite(
    *_POOLS,
    name="pool-by-gather",
    description="a pool with dilations, indices, another norm or a huge window became gathers and reductions",
    cost="slower than TensorRT's own pooling",
    when=lambda context, node: (
        (context.flavour == "rtx" and _is_too_wide(node)) or bool(context.refusal(node))
    ),
)
def pool_by_gather(node: ir.Node, b: Builder) -> list[ir.Value] | None:
    (given,), windows = required_inputs(node, 1), _windows(node)
    has_indices = len(node.outputs) > 1 and is_used(node.outputs[1])
    power = attribute(node, "p", 2)
    if _ceiling_goes_wrong(b.context, node):
        return None  # `pool_ceil_mode` has refused it
    is_plain = power in (1, 2) and all(window.dilation == 1 for window in windows)
    if is_plain and not has_indices and not _is_too_wide(node):
        return [b.op(node.op_type, given, **node.attributes)] if len(node.outputs) > 1 else None
    x, sizes = widened(b, given), sizes_of(b, given, len(windows) + 2)
    if node.op_type == "LpPool":
        x = b.Pow(b.Abs(x), float(power))
    origins = reshape(b, positions(product(b, sizes)), *sizes) if has_indices else None
    for window in reversed(windows):
        places, counted = _places(b, node, window, sizes[window.axis])
        size, trailing, over = sizes[window.axis], len(sizes) - 1 - window.axis, [window.axis + 1]
        inside, places = with_trailing(b, is_inside(b, places, size), trailing), clamp(b, places, size)
        taps = b.Gather(x, places, axis=window.axis)
        if node.op_type == "MaxPool":
            x = b.ReduceMax(b.Where(inside, taps, extremes(known_type(x))[0]), over, keepdims=0)
        else:
            x = b.ReduceSum(b.Where(inside, taps, 0), over, keepdims=0)
        if node.op_type == "AveragePool":
            x = b.Div(x, with_trailing(b, b.ReduceSum(b.cast(counted, x.dtype), [1], keepdims=0), trailing))
        if origins is not None:  # of equal values the first wins
            is_best = b.And(inside, b.Not(b.Less(taps, b.Unsqueeze(x, over))))
            candidates = b.Where(is_best, b.Gather(origins, places, axis=window.axis), ir.DataType.INT32.max)
            origins = b.ReduceMin(candidates, over, keepdims=0)
    if node.op_type == "LpPool":
        x = b.Pow(x, 1 / power)
    if origins is None:
        return [b.cast(x, given.dtype)]
    return [
        b.cast(x, given.dtype),
        _column_major(b, origins, sizes) if attribute(node, "storage_order") else origins,
    ]


@rewrite(
    "GlobalLpPool",
    name="global-norm",
    description="GlobalLpPool with an odd p was written out, since the parser leaves out the absolute value",
    when=lambda _, node: attribute(node, "p", 2) % 2 != 0,
)
def global_norm(node: ir.Node, b: Builder) -> ir.Value:
    (x,), power = required_inputs(node, 1), float(attribute(node, "p"))
    total = b.ReduceSum(b.Pow(b.Abs(widened(b, x)), power), list(range(2, known_rank(x))))
    return b.cast(b.Pow(total, 1 / power), x.dtype)


@rewrite("MaxUnpool", name="max-unpool", description="MaxUnpool became a scatter into zeros")
def max_unpool(node: ir.Node, b: Builder) -> ir.Value:
    (x, indices), windows, asked = required_inputs(node, 2), _windows(node), input_at(node, 2)
    given = sizes_of(b, x, len(windows) + 2)
    sizes = given[:2] + [
        size_in(b, asked, w.axis) if asked else (given[w.axis] - 1) * w.stride + (w.taps - w.before - w.after)
        for w in windows
    ]
    zeros = expand(b, b.constant(0, known_type(x)), product(b, sizes))
    count = product(b, given)
    return reshape(b, b.ScatterND(zeros, reshape(b, indices, count, 1), reshape(b, x, count)), *sizes)


def _padding(b: Builder, node: ir.Node, window: _Window, size: Size) -> tuple[Size, Size]:
    mode = attribute(node, "auto_pad", "NOTSET")
    if not mode.startswith("SAME"):
        return Size(b, window.before), Size(b, window.after)
    return same_padding(mode, size, window.span, window.stride)


def same_padding(mode: str, size: Size, span: Size | int, stride: int) -> tuple[Size, Size]:
    total = ((size - 1) // stride * stride + span - size).at_least(0)
    before = (total + int(mode == "SAME_LOWER")) // 2
    return before, total - before


def _places(b: Builder, node: ir.Node, window: _Window, size: Size) -> tuple[ir.Value, ir.Value]:
    """Where each tap of each window falls, as [windows, taps], and whether an average counts it."""
    before, after = _padding(b, node, window, size)
    reach = size + before + (window.after_with_ceiling if _rounds_up(node) else after)
    count = (reach + (window.stride - window.span)) // window.stride
    offsets = list(range(0, window.span, window.dilation))
    padded = b.Add(b.Mul(positions(count, 1), window.stride), offsets)
    places = b.Sub(padded, before.scalar())
    if attribute(node, "count_include_pad"):
        return places, is_inside(b, padded, size + before + after)
    return places, is_inside(b, places, size)


def _column_major(b: Builder, flat: ir.Value, sizes: list[Size]) -> ir.Value:
    within = b.constant(0, INT64)
    for size in reversed(sizes[2:]):
        within = b.Add(b.Mul(within, size.scalar()), b.Mod(flat, size.scalar()))
        flat = b.Div(flat, size.scalar())
    return b.Add(b.Mul(flat, product(b, sizes[2:]).scalar()), within)
