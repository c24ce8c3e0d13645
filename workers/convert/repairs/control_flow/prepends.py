"""A Loop that adds to the front of its state, as a backward pass does, or to a sequence several times."""

import onnx_ir as ir

from farm.workers.convert.repairs.control_flow.loops import join_stack, state_as_scan_output
from farm.workers.convert.repairs.tensors.data_sizes import Flow
from farm.workers.convert.rewriting import Builder, Context
from farm.workers.convert.sizes import positions, size_along
from farm.workers.graph.nodes import (
    FIRST_STATE,
    attribute,
    input_at,
    rank_of,
    required_inputs,
)


def join_prepended_pieces(context: Context) -> None:
    if not (context.nodes("Loop") and _first_prepend(context)):
        return
    context.prepare()
    while found := _first_prepend(context):
        loop, index, join = found
        b, piece = context.builder(loop), required_inputs(join, 1)[0]
        axis = attribute(join, "axis") % (rank_of(piece) or 1)
        results, stack = state_as_scan_output(b, loop, index, piece)
        joined = join_stack(b, last_first(b, stack), 0, axis)
        results[index] = b.Concat(joined, loop.inputs[FIRST_STATE + index], axis=axis)
        b.replace(loop, results)
        context.record("loop-append", "what a Loop appends to its state is joined after the loop", [loop])
        context.infer()


def _first_prepend(context: Context) -> tuple[ir.Node, int, ir.Node] | None:
    for loop in context.nodes("Loop"):
        for index in range(len(loop.inputs) - FIRST_STATE):
            joins = _chain(loop, index, "Concat", 1)
            if len(joins) == 1 and len(joins[0].inputs) == 2:
                context.infer()
                if rank_of(piece := joins[0].inputs[0]) and piece not in Flow(context).sized:
                    return loop, index, joins[0]
    return None


def inserted_pieces(context: Context, loop: ir.Node, index: int) -> tuple[list[ir.Value], bool]:
    """What one iteration puts at one end of a sequence, in turn, and whether that end is the front."""
    inserts = _chain(loop, index, "SequenceInsert", 0)
    pieces, places = ([input_at(node, at) for node in inserts] for at in (1, 2))
    is_front = any(places)
    if is_front and not all(place and context.constant(place) == 0 for place in places):
        return [], is_front
    is_ragged = (is_front or len(pieces) > 1) and not Flow(context).sized.isdisjoint(pieces)
    return [] if is_ragged else [piece for piece in pieces if piece], is_front


def _chain(loop: ir.Node, index: int, operator: str, position: int) -> list[ir.Node]:
    """The nodes that lead from a state to the next through one of their inputs, if no other reads it."""
    body, found = attribute(loop, "body"), []
    value, result = body.inputs[FIRST_STATE + index], body.outputs[1 + index]
    while value is not result:
        if len(value.uses()) != 1 or value.is_graph_output():
            return []
        [(node, at)] = value.uses()
        if node.graph is not body or (node.op_type, at) not in ((operator, position), ("Identity", 0)):
            return []
        found += [node] * (node.op_type == operator)
        value = node.outputs[0]
    return found if not result.uses() and list(body.outputs).count(result) == 1 else []


def last_first(b: Builder, stack: ir.Value) -> ir.Value:
    count = size_along(b, stack, 0)
    return b.Gather(stack, b.Sub((count - 1).scalar(), positions(count)))
