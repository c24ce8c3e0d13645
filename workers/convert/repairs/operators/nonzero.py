"""NonZero, which TensorRT-RTX lacks. PyTorch exports every `x[mask]` through it."""

import onnx_ir as ir

from farm.workers.convert.idioms import as_data
from farm.workers.convert.rewriting import Builder, Context, Replacement, rewrite
from farm.workers.graph.nodes import rank_of, required_inputs

_INT32, _INT64 = ir.DataType.INT32, ir.DataType.INT64


def lacks_nonzero(context: Context, node: ir.Node) -> bool:
    # TensorRT-RTX 1.4 parses it, and then has no kernel for it.
    return context.flavour == "rtx" or bool(context.refusal(node))


@rewrite(
    "NonZero",
    name="nonzero",
    description="NonZero is computed by a running sum, a scatter and a slice",
    cost="the GPU waits for the host once for each, to learn the result's length",
    when=lacks_nonzero,
)
def compact_positions(node: ir.Node, b: Builder) -> Replacement:
    (data,) = required_inputs(node, 1)
    if not rank_of(data) or data.dtype is None:
        return None
    ordered, count = set_positions_first(b, as_mask(b, data))
    return b.Slice(coordinates(b, ordered, data), [0], b.Min(as_data(b, count), b.size(ordered, 0)), [1])


def set_positions_first(b: Builder, mask: ir.Value) -> tuple[ir.Value, ir.Value]:
    """All positions in the flattened mask, with those that are set first, and how many these are."""
    flags = b.Reshape(mask, [-1])
    ones = b.cast(flags, _INT32)
    positions = b.arange(b.size(flags, 0))
    before = b.cast(b.Sub(b.CumSum(ones, 0), ones), _INT64)
    count = b.cast(b.ReduceSum(ones), _INT64)
    # The unset positions go behind the set ones, so that no two are written to one place.
    places = b.Where(flags, before, b.Add(count, b.Sub(positions, before)))
    return b.ScatterElements(positions, places, positions), count


def as_mask(b: Builder, data: ir.Value) -> ir.Value:
    return data if data.dtype == ir.DataType.BOOL else b.Not(b.Equal(data, 0))


def coordinates(b: Builder, positions: ir.Value, data: ir.Value) -> ir.Value:
    """Positions in the flattened `data` as NonZero gives them: one row for each axis."""
    rows = []
    for axis in range((rank_of(data) or 0) - 1, 0, -1):
        size = b.Max(b.size(data, axis), 1)
        outer = b.Div(positions, size)
        rows.append(b.Sub(positions, b.Mul(outer, size)))
        positions = outer
    return b.Concat(*(b.Unsqueeze(row, [0]) for row in (positions, *rows[::-1])), axis=0)
