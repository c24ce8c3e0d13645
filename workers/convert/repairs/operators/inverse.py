"""onnxruntime's Inverse, by Gauss-Jordan elimination with partial pivoting."""

from collections.abc import Sequence

import onnx_ir as ir

from farm.workers.convert.idioms import repeat_while, widened
from farm.workers.convert.rewriting import Builder, always, rewrite
from farm.workers.convert.sizes import expand, known_type, positions, product, reshape, sizes_of
from farm.workers.graph.nodes import required_inputs

_LARGEST_WRITTEN_OUT = 6


@rewrite(
    "com.microsoft::Inverse",
    name="inverse",
    description="Inverse became Gauss-Jordan elimination",
    cost="one pass over the matrices for each of their rows",
    when=always,
)
def inverse(node: ir.Node, b: Builder) -> ir.Value:
    return inverse_of(b, *required_inputs(node, 1))


def inverse_of(b: Builder, given: ir.Value) -> ir.Value:
    sizes = sizes_of(b, given)
    batch, order = product(b, sizes[:-2]), sizes[-1] if sizes[-1].known else sizes[-2]
    x, rows = reshape(b, widened(b, given), batch, order, order), positions(order, 1)
    identity = expand(b, b.cast(b.Equal(rows, positions(order)), known_type(x)), batch, order, order)
    both, count = reshape(b, b.Concat(x, identity, axis=2), batch, order, order * 2), order.scalar()

    def eliminate(b: Builder, states: Sequence[ir.Value]) -> tuple[ir.Value, list[ir.Value]]:
        both, at = states  # `at` is a vector of one, so that the gathers keep their axes
        candidates = b.Where(b.Less(rows, at), -1, b.Abs(b.Gather(both, at, axis=2)))
        is_pivot = b.Equal(rows, b.ArgMax(candidates, axis=1))
        pivot = b.ReduceSum(b.Where(is_pivot, both, 0), [1])
        pivot = b.Div(pivot, b.Gather(pivot, at, axis=2))
        swapped = b.Where(is_pivot, b.Gather(both, at, axis=1), both)
        cleared = b.Sub(swapped, b.Mul(b.Gather(swapped, at, axis=2), pivot))
        following = b.Add(at, 1)
        return b.Less(b.Squeeze(following, [0]), count), [
            b.Where(b.Equal(rows, at), pivot, cleared),
            following,
        ]

    if order.known is not None and order.known <= _LARGEST_WRITTEN_OUT:
        for at in range(order.known):
            both = eliminate(b, [both, b.constant([at])])[1][0]
    else:
        both = repeat_while(b, b.constant(True), [both, b.constant([0])], eliminate)[0]
    right = b.Slice(both, order.vector(), (order * 2).vector(), [2])
    return b.cast(reshape(b, right, *sizes), known_type(given))
