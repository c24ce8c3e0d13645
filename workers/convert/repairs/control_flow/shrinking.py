"""A Loop whose state loses entries, as in NMS written by hand. It keeps its first size, and gets a count."""

import numpy as np
import onnx_ir as ir

from farm.workers.convert.idioms import INT64
from farm.workers.convert.repairs.control_flow.loops import unroll
from farm.workers.convert.rewriting import Builder, Context
from farm.workers.graph.nodes import (
    ELEMENTWISE,
    FIRST_STATE,
    attribute,
    input_at,
    made_by,
    rank_of,
    reachable,
    required_inputs,
    size_of,
    source_of,
    static_shape,
    subgraphs_of,
)

_THE_END = 2**31 - 1
_KEEPING = frozenset({*ELEMENTWISE, "Identity", "Cast", "Clip", "Softmax", "LogSoftmax", "CumSum"})
_SCALING = ("Add", "Sub", "Mul", "Div", "Pow", "Min", "Max")
_BETWEEN = ("Identity", "Cast", "Squeeze", "Unsqueeze", "Reshape", "Transpose", "Gather", "Add", "Sub")


def count_shrinking_states(context: Context) -> None:
    if not context.nodes("Loop"):
        return
    context.infer()
    while _first_shrinking(context):
        context.prepare()
        if (found := _first_shrinking(context)) is None:
            return
        if not unroll(context, found[0]):
            _with_counts(context, *found)
        context.infer()


def _first_shrinking(context: Context) -> tuple[ir.Node, dict[int, list[int]]] | None:
    """A Loop, and by state the axes that shrink."""
    for node in context.nodes("Loop"):
        body = attribute(node, "body")
        states = zip(node.inputs[FIRST_STATE:], body.inputs[FIRST_STATE:], body.outputs[1:], strict=False)
        cut = {
            n: _cut_axes(context, state, later, rank_of(first))
            for n, (first, state, later) in enumerate(states)
        }
        if any(cut.values()):
            return node, {index: axes for index, axes in cut.items() if axes}
    return None


def _cut_axes(context: Context, state: ir.Value, later: ir.Value, rank: int | None) -> list[int]:
    """Empty, unless the next state is made of this one by steps that add no entry."""
    axes, is_plain = set[int](), bool(rank)

    def sources(value: ir.Value) -> list[ir.Value | None]:
        nonlocal is_plain
        node = value.producer()
        if value is state:
            return []
        if node and node.op_type == "If":
            return [branch.outputs[value.index() or 0] for branch in subgraphs_of(node)]
        if node and node.op_type in _SCALING:
            wide = [own for own in node.inputs if not _is_one_number(own)]
            if len(wide) == 1 or not any(own and source_of(own, _KEEPING) is state for own in wide):
                return list(wide)
        elif node and (own := [] if node.op_type in _KEEPING else _cut_by(context, node)) is not None:
            axes.update(axis % (rank or 1) for axis in own)
            return [node.inputs[0]]
        is_plain = False
        return []

    reachable([later], sources)
    return sorted(axes) if is_plain else []


def _is_one_number(value: ir.Value | None) -> bool:
    shape = static_shape(value)
    return shape is not None and set(shape) <= {1}


def _cut_by(context: Context, node: ir.Node) -> list[int] | None:
    if node.op_type == "Compress":
        return (
            None
            if attribute(node, "axis") is None and rank_of(node.inputs[0]) != 1
            else [attribute(node, "axis", 0)]
        )
    if node.op_type in ("Gather", "GatherND"):
        places = required_inputs(node, 2)[1]
        is_list = rank_of(places) == 1 if node.op_type == "Gather" else size_of(places, -1) == 1
        is_selection = made_by(source_of(places, _BETWEEN), "NonZero", "NonMaxSuppression")
        return [attribute(node, "axis", 0)] if is_list and is_selection else None
    if node.op_type != "Slice" or len(node.inputs) < 3:
        return None
    starts, ends, axes, steps = (context.constant(input_at(node, index)) for index in range(1, 5))
    if input_at(node, 3) and axes is None:
        return None
    if starts is not None and ends is not None and (steps is None or (np.abs(steps) == 1).all()):
        is_all, is_reversed = (starts == 0) & (ends >= _THE_END), (starts == -1) & (ends <= -_THE_END)
        if (is_all | is_reversed).all():
            return []
    return list(range(size_of(node.inputs[1], 0) or 1)) if axes is None else axes.ravel().tolist()


def _with_counts(context: Context, node: ir.Node, cut: dict[int, list[int]]) -> None:
    body, b, inner = attribute(node, "body"), context.builder(node), context.builder(node)
    firsts = [value for value in node.inputs[FIRST_STATE:] if value]
    parameters = [inner.parameter_like(value) for value in body.inputs]
    counts = {index: inner.parameter(INT64, [len(axes)]) for index, axes in cut.items()}
    given = list(parameters)
    for index, axes in cut.items():
        room = parameters[FIRST_STATE + index]
        room.type, room.shape = firsts[index].type, firsts[index].shape
        given[FIRST_STATE + index] = _first_entries(inner, room, counts[index], axes)
    goes_on, *results = inner.inline(body, *given)
    later_counts = [inner.sizes(results[index], axes) for index, axes in cut.items()]
    for index, axes in cut.items():
        room = inner.sizes(firsts[index], axes)
        missing = inner.Sub(room, inner.sizes(results[index], axes))
        padded = inner.Pad(results[index], inner.vector([0] * len(axes), missing), None, axes)
        results[index] = _first_entries(inner, padded, room, axes)
    kept = len(firsts)
    outputs = [goes_on, *results[:kept], *later_counts, *results[kept:]]
    made = list(
        b.multi(
            "Loop",
            len(outputs) - 1,
            *node.inputs,
            *(b.sizes(firsts[index], axes) for index, axes in cut.items()),
            body=inner.body([*parameters, *counts.values()], outputs),
        )
    )
    for count, (index, axes) in zip(made[kept:], cut.items(), strict=False):
        count.type, count.shape = counts[index].type, counts[index].shape
        made[index].type, made[index].shape = firsts[index].type, firsts[index].shape
        made[index] = _first_entries(b, made[index], count, axes)
    b.replace(node, [*made[:kept], *made[kept + len(cut) :]])
    context.record(
        "loop-shrinking",
        "a Loop's state that loses entries keeps its first size, with a count",
        [node],
        cost="each iteration does the work of the first",
    )


def is_refilled(state: ir.Value) -> bool:
    """Whether it is padded back to its first size, as those here are."""
    cut = made_by(source_of(state), "Slice")
    return bool(cut and made_by(cut.inputs[0], "Pad"))


def _first_entries(b: Builder, value: ir.Value, counts: ir.Value, axes: list[int]) -> ir.Value:
    return b.Slice(value, [0] * len(axes), counts, axes)
