"""A Loop that appends in some iterations, as a greedy decoder does, appends an empty piece in the rest."""

from dataclasses import dataclass

import onnx_ir as ir

from farm.workers.convert.repairs.control_flow.branches import paired_results
from farm.workers.convert.repairs.control_flow.hoisting import hoist, selected
from farm.workers.convert.rewriting import Builder, Context, Replacement, rewrite
from farm.workers.graph.nodes import (
    FIRST_STATE,
    attribute,
    is_ranked_tensor,
    made_by,
    rank_of,
    reachable,
    required_inputs,
    source_of,
)


@dataclass(frozen=True)
class _Append:
    node: ir.Node  # a Concat or a SequenceInsert
    pieces: tuple[ir.Value | None, ir.Value | None]  # what each branch appends


@rewrite(
    "Concat", name="loop-append", description="what a Loop appends to its state is joined after the loop"
)
def _append_once(node: ir.Node, b: Builder) -> Replacement:
    state, *pieces = node.inputs
    return b.again(node, state, *b.again(node, *pieces))


def append_one_piece(context: Context) -> None:
    """The other repairs know only a Concat of a state and one piece."""

    def wanted() -> list[ir.Node]:
        joins = context.nodes("Concat") if context.nodes("Loop") else []
        return [node for node in joins if len(node.inputs) > 2 and _gives_next_state(context, node)]

    if wanted():
        context.prepare()
        for node in wanted():
            _append_once.apply(context, node)


def _gives_next_state(context: Context, node: ir.Node) -> bool:
    def results(value: ir.Value) -> list[ir.Value]:
        choice = made_by(value := source_of(value), "If")
        return [value, *(paired_results(choice)[value.index() or 0] if choice else ())]

    loop, index = _loop_of(context, node) or (None, 0)
    return bool(loop and node.outputs[0] in reachable([attribute(loop, "body").outputs[1 + index]], results))


def append_in_every_iteration(context: Context) -> None:
    if not (context.nodes("If") and context.nodes("Loop")):
        return
    context.infer()
    while _innermost(context):
        context.prepare()
        if (node := _innermost(context)) is None:
            return
        pairs = hoist(context, node).pairs
        context.infer()
        b = context.builder(node)
        is_taken = b.Reshape(required_inputs(node, 1)[0], b.vector())
        results = [
            _append_if(context, b, append, is_taken)
            if (append := _append_of(*pair))
            else selected(b, is_taken, *pair)
            for pair in pairs
        ]
        b.replace(node, results)
        context.record(
            "conditional-append",
            "a Loop that appends in some iterations appends an empty piece in the others",
            [node],
            cost="each iteration makes its piece",
        )
        context.infer()


def _innermost(context: Context) -> ir.Node | None:
    def is_wanted(node: ir.Node) -> bool:
        found = [(_append_of(*pair), pair) for pair in paired_results(node)]
        appends = [append.node for append, _ in found if append]
        others = [pair for append, pair in found if not append]
        has_ranks = all(is_ranked_tensor(one) and rank_of(one) == rank_of(two) for one, two in others)
        return bool(appends) and has_ranks and all(_is_known(context, append) for append in appends)

    return next(filter(is_wanted, reversed(context.nodes("If"))), None)


def _append_of(then: ir.Value, other: ir.Value) -> _Append | None:
    nodes = [made_by(source_of(value), "Concat", "SequenceInsert") for value in (then, other)]
    nodes = [node if node and len(node.inputs) == 2 else None for node in nodes]
    starts = {
        source_of(required_inputs(n, 1)[0] if n else v) for n, v in zip(nodes, (then, other), strict=True)
    }
    found = [node for node in nodes if node]
    if len(starts) > 1 or len({attribute(node, "axis") for node in found}) != 1:
        return None
    first, second = (node.inputs[1] if node else None for node in nodes)
    return (
        _Append(found[0], (first, second)) if len({rank_of(node.inputs[1]) for node in found}) == 1 else None
    )


def _is_known(context: Context, append: ir.Node) -> bool:
    """Whether it adds to a Loop's state, along an axis that is known."""
    if _loop_of(context, append) is None or rank_of(append.inputs[1]) is None:
        return False
    return append.op_type == "Concat" or _joiner_of(context, append) is not None


def _loop_of(context: Context, append: ir.Node) -> tuple[ir.Node, int] | None:
    state = source_of(required_inputs(append, 1)[0])
    for loop in context.nodes("Loop"):
        if state in (states := list(attribute(loop, "body").inputs[FIRST_STATE:])):
            return loop, states.index(state)
    return None


def _joiner_of(context: Context, append: ir.Node) -> ir.Node | None:
    """The ConcatFromSequence that alone reads the sequence, which must start empty."""
    loop, index = _loop_of(context, append) or (None, 0)
    if loop is None or not made_by(loop.inputs[FIRST_STATE + index], "SequenceEmpty"):
        return None
    readers = loop.outputs[index].consumers()
    is_alone = len(readers) == 1 and not loop.outputs[index].is_graph_output()
    return readers[0] if is_alone and readers[0].op_type == "ConcatFromSequence" else None


def _append_if(context: Context, b: Builder, append: _Append, is_taken: ir.Value) -> ir.Value:
    earlier, piece = required_inputs(append.node, 2)
    joiner = _joiner_of(context, append.node) if append.node.op_type == "SequenceInsert" else None
    if all(append.pieces):
        either = selected(b, is_taken, *(own for own in append.pieces if own))
        return b.again(append.node, source_of(earlier), either)[0]
    axis = attribute(joiner or append.node, "axis")
    if joiner and attribute(joiner, "new_axis"):  # a stack has no place for an empty piece
        piece = b.Unsqueeze(piece, [axis])
        joiner.attributes["new_axis"] = ir.AttrInt64("new_axis", 0)
    lengths = b.size(piece, axis), b.constant([0])
    length = b.Where(is_taken, *(lengths if append.pieces[0] else lengths[::-1]))
    return b.again(append.node, source_of(earlier), b.Slice(piece, [0], length, [axis]))[0]
