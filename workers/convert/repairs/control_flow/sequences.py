"""TensorRT has no sequences or optionals. Each read of one is traced back to the tensors that went in."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from farm.workers.convert.repairs.control_flow.loops import (
    join_stack,
    state_as_scan_output,
    unroll,
)
from farm.workers.convert.repairs.control_flow.prepends import inserted_pieces, last_first
from farm.workers.convert.rewriting import Builder, Context, Replacement, always, rewrite
from farm.workers.graph.nodes import (
    FIRST_STATE,
    attribute,
    have_one_shape,
    input_at,
    made_by,
    rank_of,
    required_inputs,
    size_of,
    source_of,
)

_INT64 = ir.DataType.INT64
_MOST_PIECES = 1024


@dataclass(frozen=True)
class _Split:
    """A sequence that is the pieces of one tensor."""

    data: ir.Value
    axis: int
    sizes: ir.Value | None  # one size for all pieces, a vector of sizes, or None for single entries
    drops_axis: bool


@rewrite(
    *("SequenceAt", "SequenceLength", "ConcatFromSequence"),
    name="sequences",
    description="a sequence is replaced by the tensors in it",
    when=always,
)
def read_through_sequences(node: ir.Node, b: Builder) -> Replacement:
    (sequence,) = required_inputs(node, 1)
    if (split := _as_split(b.context, sequence)) and (result := _read_split(node, split, b)):
        return result
    items = _items(b.context, sequence, b)
    if items is None:
        return _join_before_the_last(node, b) if node.op_type == "ConcatFromSequence" else None
    if node.op_type == "SequenceLength":
        return b.constant(np.array(len(items), np.int64))
    if not items:
        return None
    if node.op_type == "ConcatFromSequence":
        axis = attribute(node, "axis")
        return b.Concat(
            *(b.Unsqueeze(v, [axis]) if attribute(node, "new_axis") else v for v in items), axis=axis
        )
    position = b.context.constant(node.inputs[1])
    if position is not None:
        return items[position.item()] if -len(items) <= position.item() < len(items) else None
    return _pick(b, items, required_inputs(node, 2)[1])


def _join_before_the_last(node: ir.Node, b: Builder) -> ir.Value | None:
    """For a sequence that a Loop fills, and that gets one more tensor afterwards."""
    append = made_by(source_of(required_inputs(node, 1)[0]), "SequenceInsert")
    if append is None or input_at(append, 2) is not None:
        return None
    (earlier, last), axis = required_inputs(append, 2), attribute(node, "axis")
    last = b.Unsqueeze(last, [axis]) if attribute(node, "new_axis") else last
    return b.Concat(*b.again(node, earlier), last, axis=axis)


def repair_loops_over_sequences(context: Context) -> None:
    """A Loop that appends to a sequence stacks its pieces instead, which TensorRT's loops can do."""
    if not context.nodes("Loop") or not context.is_refused():
        return
    context.prepare()
    for node in context.nodes("Loop"):
        states = [
            i for i, v in enumerate(node.inputs[FIRST_STATE:]) if v and isinstance(v.type, ir.SequenceType)
        ]
        if not states:
            continue
        if _stack_instead(context, node, states[0]):
            context.record(
                "sequence-in-loop",
                "what a Loop appends to a sequence is stacked instead",
                [node],
                assumption="each iteration appends a tensor of the same shape",
            )
        else:
            unroll(context, node)


@rewrite(
    *("OptionalHasElement", "OptionalGetElement"),
    name="optionals",
    description="an optional whose content is known is replaced by it",
    when=always,
)
def read_through_optionals(node: ir.Node, b: Builder) -> Replacement:
    held = input_at(node, 0)
    if held is not None and (maker := made_by(source_of(held), "Optional")):
        held = input_at(maker, 0)
    if held is not None and not isinstance(held.type, ir.TensorType | ir.SequenceType):
        return None
    return b.constant(np.array(held is not None)) if node.op_type == "OptionalHasElement" else held


def _stack_instead(context: Context, node: ir.Node, index: int) -> bool:
    pieces, is_front = inserted_pieces(context, node, index)
    b, first = context.builder(node), node.inputs[FIRST_STATE + index]
    items = _items(context, first, b) if pieces and first else None
    if items is None or (len(pieces) > 1 and not _may_be_alike(pieces)):
        b.discard()
        return False
    if len(pieces) == 1:
        results, stack = state_as_scan_output(b, node, index, pieces[0])
    else:
        inner = context.builder(node)
        together = inner.Concat(*(inner.Unsqueeze(piece, [0]) for piece in pieces), axis=0)
        inner.append_to(attribute(node, "body"))
        results, stack = state_as_scan_output(b, node, index, together)
        stack = join_stack(b, stack, 0, 0)
    if items:
        before = [b.Unsqueeze(item, [0]) for item in items]
        stack = b.Concat(*(before[::-1] if is_front else before), stack, axis=0)
    stack = last_first(b, stack) if is_front else stack
    results[index] = b.SplitToSequence(stack, axis=0, keepdims=0)
    b.replace(node, results)
    return True


def _may_be_alike(pieces: list[ir.Value]) -> bool:
    ranks = set(map(rank_of, pieces))
    sizes = ({size_of(piece, axis) for piece in pieces} - {None} for axis in range(rank_of(pieces[0]) or 0))
    return len(ranks) == 1 and None not in ranks and all(len(own) < 2 for own in sizes)


def _as_split(context: Context, sequence: ir.Value) -> _Split | None:
    if (node := made_by(source_of(sequence), "SplitToSequence")) is None:
        return None
    (data,), sizes = required_inputs(node, 1), input_at(node, 1)
    rank = rank_of(data)
    if not rank or (sizes is not None and rank_of(sizes) is None):
        return None
    if rank_of(sizes) == 0 and context.constant(sizes) == 1:
        sizes = None  # onnxruntime heeds keepdims here too, and PyTorch's unbind relies on that
    drops_axis = sizes is None and not attribute(node, "keepdims", 1)
    if (filler := made_by(sizes, "ConstantOfShape")) and (each := attribute(filler, "value")) is not None:
        sizes = None if each.numpy().item() == 1 else sizes
    return _Split(data, attribute(node, "axis", 0) % rank, sizes, drops_axis)


def _read_split(node: ir.Node, split: _Split, b: Builder) -> ir.Value | None:
    if node.op_type == "SequenceLength":
        return b.Squeeze(_count(split, b), [0])
    if node.op_type == "SequenceAt":
        return _piece(split, required_inputs(node, 2)[1], b)
    rank = rank_of(split.data) or 0
    axis, new_axis = attribute(node, "axis"), attribute(node, "new_axis", 0)
    if not split.drops_axis:
        return split.data if not new_axis and axis % rank == split.axis else None
    if not new_axis:
        return join_stack(b, split.data, split.axis, axis % (rank - 1))
    order = [other for other in range(rank) if other != split.axis]
    order.insert(axis % rank, split.axis)
    return b.Transpose(split.data, perm=order)


def _count(split: _Split, b: Builder) -> ir.Value:
    total = b.size(split.data, split.axis)
    if split.sizes is None:
        return total
    if rank_of(split.sizes) == 1:
        return b.size(split.sizes, 0)
    step = b.cast(split.sizes, _INT64)
    return b.Div(b.Add(total, b.Sub(step, 1)), step)


def _piece(split: _Split, position: ir.Value, b: Builder) -> ir.Value:
    index = b.Reshape(b.cast(position, _INT64), [1])
    index = b.Where(b.Less(index, 0), b.Add(index, _count(split, b)), index)
    if split.sizes is None:  # a Gather, since its shape does not depend on the position
        piece = b.Gather(split.data, b.Squeeze(index, [0]), axis=split.axis)
        return piece if split.drops_axis else b.Unsqueeze(piece, [split.axis])
    size = b.cast(split.sizes, _INT64)
    if rank_of(size) == 0:
        start, step, total = b.Mul(index, size), b.context.constant(size), size_of(split.data, split.axis)
        if step and total and total % step == 0 and b.context.constant(start) is None:
            return b.Gather(split.data, b.Add(start, np.arange(int(step))), axis=split.axis)
    else:
        pieces = b.arange(b.size(size, 0))
        start = b.ReduceSum(b.Where(b.Less(pieces, index), size, 0))
        size = b.Gather(size, index)
    end = b.Add(start, size)
    return b.Slice(split.data, b.folded(start), b.folded(end), [split.axis])


def _items(context: Context, sequence: ir.Value, b: Builder) -> list[ir.Value] | None:
    """The tensors in a sequence, if their number is known before the model runs."""
    edits = []  # a chain of appends can be longer than Python's stack
    while node := made_by(source_of(sequence), "SequenceInsert", "SequenceErase"):
        edits.append(node)
        (sequence,) = required_inputs(node, 1)
    items = _first_items(context, source_of(sequence), b)
    for node in reversed(edits):
        is_insert = node.op_type == "SequenceInsert"
        given = input_at(node, 2 if is_insert else 1)
        position = context.constant(given)
        if items is None or (given is not None and position is None):
            return None
        index = len(items) - (not is_insert) if position is None else position.item()
        if not -len(items) <= index < len(items) + is_insert:
            return None
        if is_insert:
            items.insert(index, required_inputs(node, 2)[1])
        else:
            del items[index]
    return items


def _first_items(context: Context, sequence: ir.Value, b: Builder) -> list[ir.Value] | None:
    node = sequence.producer()
    if node is None:
        return None
    if node.op_type in ("SequenceConstruct", "SequenceEmpty"):
        return required_inputs(node, len(node.inputs))
    if node.op_type == "SequenceMap":
        return _mapped(context, node, sequence, b)
    split = _as_split(context, sequence)
    count = context.constant(_count(split, b)) if split else None
    if split is None or count is None or count.item() > _MOST_PIECES:
        return None
    return [_piece(split, b.constant(np.array(index)), b) for index in range(count.item())]


def _mapped(context: Context, node: ir.Node, result: ir.Value, b: Builder) -> list[ir.Value] | None:
    body: ir.Graph = attribute(node, "body")
    given = required_inputs(node, len(node.inputs))
    lists = {v: _items(context, v, b) for v in given if not isinstance(v.type, ir.TensorType)}
    known = {value: items for value, items in lists.items() if items is not None}
    if len(known) < len(lists) or len(set(map(len, known.values()))) != 1:
        return None
    calls = ([known[v][at] if v in known else v for v in given] for at in range(len(known[given[0]])))
    return [b.inline(body, *inputs)[result.index() or 0] for inputs in calls]


def _pick(b: Builder, items: list[ir.Value], position: ir.Value) -> ir.Value | None:
    """An item by a position that only a run knows. That needs items of one shape."""
    if not all(have_one_shape(items[0], item) for item in items):
        return None
    index = b.Reshape(b.cast(position, _INT64), np.zeros(0, np.int64))
    return b.Gather(b.Concat(*(b.Unsqueeze(item, [0]) for item in items), axis=0), b.Mod(index, len(items)))
