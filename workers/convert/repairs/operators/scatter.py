"""Scatter with a reduction. TensorRT's own scatter only overwrites."""

from collections.abc import Sequence

import onnx_ir as ir

from farm.workers.convert.idioms import (
    INT32,
    INT64,
    any_of,
    clamp,
    extremes,
    floor_divide,
    from_the_start,
    is_inside,
    repeat_while,
    widened,
)
from farm.workers.convert.rewriting import Builder, CannotRepairError, always, rewrite
from farm.workers.convert.sizes import (
    Size,
    expand,
    known_rank,
    known_type,
    positions,
    product,
    reshape,
    size_along,
    sizes_of,
)
from farm.workers.graph.nodes import attribute, required_inputs, size_of

_OPERATORS = {
    "add": ("Add", "ReduceSum"),
    "mean": ("Add", "ReduceSum"),
    "mul": ("Mul", "ReduceProd"),
    "max": ("Max", "ReduceMax"),
    "min": ("Min", "ReduceMin"),
}
_FEW_TARGETS = 32  # up to here, every update is compared with every target


@rewrite(
    "ScatterND",
    "ScatterElements",
    name="scatter-reduction",
    description="a scatter with a reduction became plain scatters, gathers and sums",
    cost=f"with over {_FEW_TARGETS} targets, a loop that runs once for each update of the busiest target",
)
def scatter_reduction(node: ir.Node, b: Builder) -> ir.Value | None:
    reduction = attribute(node, "reduction", "none")
    if reduction not in _OPERATORS:
        return None
    given, indices, updates = required_inputs(node, 3)
    sizes = sizes_of(b, given)
    if node.op_type == "ScatterND":
        targets, count, depth = _rows_addressed(b, b.cast(indices, INT64), sizes)
    else:
        axis = attribute(node, "axis", 0) % len(sizes)
        targets, count, depth = _elements_addressed(b, b.cast(indices, INT64), sizes, axis)
    length, width = product(b, sizes[:depth]), product(b, sizes[depth:])
    rows = reshape(b, widened(b, given), length, width)
    updates = reshape(b, widened(b, updates), count, width)
    combine = _all_at_once if length.known is not None and length.known <= _FEW_TARGETS else _in_rounds
    result = combine(b, reduction, rows, targets, updates)
    if reduction == "mean":
        one = b.constant(1, rows.dtype)
        terms = combine(b, "add", expand(b, one, length, 1), targets, expand(b, one, count, 1))
        result = (
            b.Div(result, terms) if known_type(rows).is_floating_point() else floor_divide(b, result, terms)
        )
    return b.cast(reshape(b, result, *sizes), given.dtype)


@rewrite(
    "TensorScatter",
    name="tensor-scatter",
    description="TensorScatter became a gather and a select, since TensorRT's layer works only in place",
    cost="the cache is copied in each call",
    when=always,
)
def tensor_scatter(node: ir.Node, b: Builder) -> ir.Value:
    cache, update, *starts = required_inputs(node, 3)
    sizes = sizes_of(b, cache)
    axis = attribute(node, "axis", -2) % len(sizes)
    source, length = positions(sizes[axis], len(sizes) - 1 - axis), size_along(b, update, axis)
    if starts:
        source = b.Sub(source, reshape(b, starts[0], sizes[0], *[1] * (len(sizes) - 1)))
    if attribute(node, "mode") == "circular":
        source = b.Mod(source, sizes[axis].scalar())
    written = b.GatherElements(update, expand(b, clamp(b, source, length), *sizes), axis=axis)
    return b.Where(is_inside(b, source, length), written, cache)


def _rows_addressed(b: Builder, indices: ir.Value, sizes: list[Size]) -> tuple[ir.Value, Size, int]:
    """The row that each update goes to, the number of updates, and how many axes count rows."""
    depth = size_of(indices, -1)
    if depth is None:
        raise CannotRepairError(
            "TensorRT cannot scatter with a reduction, and the indices' last size is not static",
            "export the model with that size fixed",
        )
    count = product(b, sizes_of(b, indices)[:-1])
    tuples, rows = reshape(b, indices, count, depth), expand(b, b.constant(0), count)
    for axis, size in enumerate(sizes[:depth]):
        rows = b.Add(b.Mul(rows, size.scalar()), from_the_start(b, b.Gather(tuples, axis, axis=1), size))
    return rows, count, depth


def _elements_addressed(
    b: Builder, indices: ir.Value, sizes: list[Size], axis: int
) -> tuple[ir.Value, Size, int]:
    rank, extents = known_rank(indices), sizes_of(b, indices)
    flat = b.constant(0)
    for at, size in enumerate(sizes):
        coordinate = from_the_start(b, indices, size) if at == axis else positions(extents[at], rank - 1 - at)
        flat = b.Add(b.Mul(flat, size.scalar()), coordinate)
    count = product(b, extents)
    return reshape(b, flat, count), count, rank


def neutral_of(reduction: str, dtype: ir.DataType) -> float:
    lowest, highest = extremes(dtype)
    return {"mul": 1, "max": lowest, "min": highest}.get(reduction, 0)


def _neutral(b: Builder, reduction: str, dtype: ir.DataType) -> ir.Value:
    return b.constant(neutral_of(reduction, dtype), dtype)


def _with_neutral_row(b: Builder, reduction: str, updates: ir.Value) -> ir.Value:
    row = expand(b, _neutral(b, reduction, known_type(updates)), 1, size_along(b, updates, 1))
    return b.Concat(updates, row, axis=0)


def _all_at_once(
    b: Builder, reduction: str, rows: ir.Value, targets: ir.Value, updates: ir.Value
) -> ir.Value:
    # Not a matmul with the mask: that would spread a NaN to every row, and round to TF32.
    pairwise, reduce = _OPERATORS[reduction]
    hits = b.Equal(positions(size_along(b, rows, 0), 2), b.Unsqueeze(targets, [1]))
    spread = b.Where(hits, updates, _neutral(b, reduction, known_type(rows)))
    return b.op(pairwise, rows, b.op(reduce, spread, [1], keepdims=0))


def _in_rounds(b: Builder, reduction: str, rows: ir.Value, targets: ir.Value, updates: ir.Value) -> ir.Value:
    """In each round the waiting updates write their numbers to their targets. Whichever stays is applied."""
    length, count = size_along(b, rows, 0), size_along(b, updates, 0)
    numbers, padded = positions(count, dtype=INT32), _with_neutral_row(b, reduction, updates)
    nobody = count.scalar(INT32)
    done, end = length.scalar(), length.vector()  # an applied update aims at a spare last row

    def apply(b: Builder, states: Sequence[ir.Value]) -> tuple[ir.Value, list[ir.Value]]:
        total, waiting, winners = states
        # Cleared anew: TensorRT scatters in place, even into a tensor from outside the loop.
        winners = b.ScatterND(b.Max(winners, nobody), b.Unsqueeze(waiting, [1]), numbers)
        total = b.op(_OPERATORS[reduction][0], total, b.Gather(padded, b.Slice(winners, [0], end)))
        waiting = b.Where(b.Equal(b.Gather(winners, waiting), numbers), done, waiting)
        return any_of(b, b.Less(waiting, done)), [total, waiting, winners]

    # An index out of range is an error in ONNX. Here it must not keep the loop going for ever.
    waiting = b.Where(is_inside(b, targets, length), targets, done)
    return repeat_while(b, b.constant(True), [rows, waiting, expand(b, nobody, length + 1)], apply)[0]
