"""Loops whose state changes shape. TensorRT's loops keep each shape the same in every iteration."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from farm.workers.convert.builder import Builder
from farm.workers.convert.context import Context
from farm.workers.graph.nodes import (
    FIRST_STATE,
    attribute,
    input_at,
    is_removed,
    made_by,
    rank_of,
    reachable,
    size_of,
    source_of,
    subgraphs_of,
)

_MOST_UNROLLED_NODES = 5000
# The state keeps its size through these operators on single elements.
_KEEP_SIZE = ("Identity", "Cast", "Add", "Sub", "Mul", "Div", "Relu", "Tanh")


def repair_growing_loops(context: Context) -> None:
    if not context.nodes("Loop"):
        return
    context.infer()
    if not any(_growing_states(context, node) for node in context.nodes("Loop")):
        return
    context.prepare()
    for node in context.nodes("Loop"):
        body: ir.Graph = attribute(node, "body")
        if is_removed(node) or not (growing := _growing_states(context, node)):
            continue
        if _collect_after_the_loop(context, node, growing[0]):
            context.record("loop-append", "what a Loop appends to its state is joined after the loop", [node])
        elif not unroll(context, node):
            context.block(
                node,
                f"its state {body.inputs[FIRST_STATE + growing[0]].name} changes shape between "
                "iterations, which TensorRT's loops do not allow, and their number is not a small constant",
                "export the loop's body and loop in the caller, or write into a state of fixed size",
            )


def constant_count(context: Context, node: ir.Node) -> int | None:
    """Of a Loop's iterations."""
    count = context.constant(input_at(node, 0))
    return max(int(count.item()), 0) if count is not None and runs_to_its_count(context, node) else None


def unroll(context: Context, node: ir.Node) -> bool:
    body: ir.Graph = attribute(node, "body")
    iterations, states = constant_count(context, node) or 0, list(node.inputs[FIRST_STATE:])
    if not 0 < iterations * sum(1 for _ in body.all_nodes()) <= _MOST_UNROLLED_NODES:
        return False
    b = context.builder(node)
    scanned = []
    for iteration in range(iterations):
        _, *results = one_iteration(b, node, b.constant(np.array(iteration, np.int64)), states)
        states[:], rest = results[: len(states)], results[len(states) :]
        scanned.append([b.Unsqueeze(value, [0]) for value in rest])
    b.replace(node, [*states, *(b.Concat(*pieces, axis=0) for pieces in zip(*scanned, strict=True))])
    context.record(
        "loop-unrolled",
        "a Loop with a constant number of iterations is written out",
        [node],
        cost="the engine holds a copy of the body for each iteration",
    )
    return True


def one_iteration(
    b: Builder, node: ir.Node, number: ir.Value, states: Sequence[ir.Value | None]
) -> list[ir.Value]:
    """A copy of a Loop's body. It gives whether to go on, the next states, and what is to be stacked."""
    return b.inline(attribute(node, "body"), number, b.constant(np.array(True)), *states)


def runs_to_its_count(context: Context, node: ir.Node) -> bool:
    """Whether the loop's condition never ends it early."""
    if input_at(node, 1) is None:
        return True
    first = context.constant(node.inputs[1])
    return first is not None and bool(first.all()) and keeps_condition(context, node)


def keeps_condition(context: Context, node: ir.Node) -> bool:
    """Whether an iteration that has begun always allows the next."""
    body: ir.Graph = attribute(node, "body")
    later = context.constant(body.outputs[0])
    return source_of(body.outputs[0]) is body.inputs[1] or (later is not None and bool(later.all()))


def state_as_scan_output(
    b: Builder, node: ir.Node, index: int, piece: ir.Value
) -> tuple[list[ir.Value | None], ir.Value]:
    """The Loop again, without one state, and stacking `piece` instead. Returns its results, and the stack."""
    body: ir.Graph = attribute(node, "body")
    inner = b.context.builder(node)
    dropped = body.inputs[FIRST_STATE + index]
    kept = [value for value in body.inputs if value is not dropped]
    inputs = [inner.parameter_like(value) for value in kept]
    values: dict[ir.Value, ir.Value | None] = dict(zip(kept, inputs, strict=True))
    values[dropped] = node.inputs[FIRST_STATE + index]  # only the dead append still reads it
    outputs = _without(inner.copy(body, values), 1 + index)
    new_body = inner.body(inputs, [*outputs, values.get(piece) or piece])
    *results, stack = b.multi(
        "Loop", len(node.outputs), *_without(node.inputs, FIRST_STATE + index), body=new_body
    )
    stack.type = piece.type
    stack.shape = None if piece.shape is None else ir.Shape([None, *piece.shape])
    return [*results[:index], None, *results[index:]], stack


def sole_append(node: ir.Node, index: int, operator: str) -> ir.Node | None:
    """The node that makes the next state from this one, if nothing else in the body reads either."""
    body: ir.Graph = attribute(node, "body")
    state, result = body.inputs[FIRST_STATE + index], body.outputs[1 + index]
    append = made_by(source_of(result), operator)
    if append is None or len(append.inputs) != 2 or append.inputs[0] is not state:
        return None
    while result is not append.outputs[0]:
        link = result.producer()
        assert link is not None and link.inputs[0] is not None
        if (result.uses() and result.is_graph_output()) or len(result.uses()) > 1:
            return None
        result = link.inputs[0]
    readers = len(result.uses()) + list(body.outputs).count(result)
    return append if len(state.uses()) == 1 and readers == 1 and not state.is_graph_output() else None


def _growing_states(context: Context, node: ir.Node) -> list[int]:
    body: ir.Graph = attribute(node, "body")
    first = node.inputs[FIRST_STATE:]
    trial = context.builder(node)  # one iteration, written out only for the shapes that it gives
    second = trial.copy(body, dict(zip(body.inputs[FIRST_STATE:], first, strict=False)))[1:]
    trial.discard()
    return [
        index
        for index, (before, after) in enumerate(zip(first, second, strict=False))
        if _is_appended_to(body.inputs[FIRST_STATE + index], body.outputs[1 + index])
        or any(len({size_of(before, a), size_of(after, a)} - {None}) > 1 for a in range(rank_of(before) or 0))
    ]


def _is_appended_to(state: ir.Value, later: ir.Value) -> bool:
    """In any branch, and after any number of other appends."""

    def parts(value: ir.Value) -> Sequence[ir.Value | None]:
        if choice := made_by(value, "If"):
            return [branch.outputs[value.index() or 0] for branch in subgraphs_of(choice)]
        if maker := made_by(value, "Concat"):
            return maker.inputs
        return [source] if (source := source_of(value, _KEEP_SIZE)) is not value else []

    joins = (made_by(value, "Concat") for value in reachable([later], parts))
    return any(join and len(join.inputs) > 1 and state in reachable(join.outputs, parts) for join in joins)


def _collect_after_the_loop(context: Context, node: ir.Node, index: int) -> bool:
    append = sole_append(node, index, "Concat")
    piece = append.inputs[1] if append else None
    rank = rank_of(piece)
    if append is None or piece is None or rank is None:
        return False
    b, axis = context.builder(node), attribute(append, "axis") % rank
    results, stack = state_as_scan_output(b, node, index, piece)
    results[index] = b.Concat(node.inputs[FIRST_STATE + index], join_stack(b, stack, 0, axis), axis=axis)
    b.replace(node, results)
    return True


def join_stack(b: Builder, stack: ir.Value, stacked_on: int, axis: int) -> ir.Value:
    """Concatenate, along their `axis`, the tensors that lie side by side along `stacked_on`."""
    order = [other for other in range(rank_of(stack) or 0) if other != stacked_on]
    joined = b.Mul(b.size(stack, stacked_on), b.size(stack, order[axis]))
    shape = b.vector(b.sizes(stack, order[:axis]), joined, b.sizes(stack, order[axis + 1 :]))
    order.insert(axis, stacked_on)
    return b.Reshape(b.Transpose(stack, perm=order), shape, allowzero=1)


def _without(items: Sequence[ir.Value | None], index: int) -> list[ir.Value]:
    return [*items[:index], *items[index + 1 :]]  # type: ignore[list-item]
