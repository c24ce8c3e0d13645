"""An If that TensorRT cannot build, or builds wrong, computes both of its branches and takes one result."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from farm.workers.convert.observing import observe
from farm.workers.convert.repairs.control_flow.branches import (
    depends_on_shapes_only,
    paired_results,
    ranks_differ,
    shapes_may_differ,
    sizes_differ,
    take_branch,
)
from farm.workers.convert.repairs.control_flow.guards import guarded_inputs
from farm.workers.convert.repairs.tensors.data_sizes import Flow
from farm.workers.convert.rewriting import Builder, Context
from farm.workers.graph.nodes import (
    Array,
    attribute,
    rank_of,
    reachable,
    remove_nodes,
    required_inputs,
    size_of,
    with_bodies,
)

# The builder makes a loop or a fused region of each, and loses track of one that is inside an If.
_SCOPED = frozenset({"Loop", "Scan", "LSTM", "GRU", "RNN", "Attention"})
_RESIZING = frozenset({"Slice", "Concat", "Pad", "Tile"})
_SCATTERS = frozenset({"Scatter", "ScatterElements", "ScatterND"})

Seen = dict[ir.Value, list[Array]]


@dataclass(frozen=True)
class _Hoisted:
    node: ir.Node
    pairs: list[tuple[ir.Value, ir.Value]]
    may_resize: bool


def compute_both_branches(context: Context) -> None:
    if not context.nodes("If"):
        return
    context.infer()
    if not _troubled(context, Flow(context)):
        return
    context.prepare()
    flow = Flow(context)
    nodes = _troubled(context, flow)
    by_shapes = [
        condition
        for node in nodes
        if (condition := required_inputs(node, 1)[0]) not in flow.data and depends_on_shapes_only(condition)
    ]
    before, edits = observe(context, by_shapes), context.edits
    for node in nodes:
        _settle(context, node, before)
    if context.edits != edits:
        return
    hoisted = [_hoist(context, node) for node in nodes]
    context.touch()
    results = [value for found in hoisted for pair in found.pairs for value in pair]
    # They have no readers yet, and would be dropped as dead code.
    for found in hoisted:
        _hold(context, found)
    context.infer()
    flow = Flow(context)
    is_open = any(
        _open_axes(*pair) and flow.sized.isdisjoint(pair) for found in hoisted for pair in found.pairs
    )
    seen = observe(context, [*results, *by_shapes]) if is_open or before else {}
    for found in hoisted:
        condition = required_inputs(found.node, 1)[0]
        if len(seen.get(condition, ())) < len(before.get(condition, ())):
            _block(context, found.node)
        else:
            _select(context, found, flow, seen)


def _troubled(context: Context, flow: Flow) -> list[ir.Node]:
    """Only the outermost: those inside them are looked at again once they are outside."""
    found: list[ir.Node] = []
    inside: set[ir.Node] = set()
    for node in context.nodes("If"):
        has_ranks = all(rank_of(value) is not None for pair in paired_results(node) for value in pair)
        if node in inside or node.name in context.blocked or ranks_differ(node) or not has_ranks:
            continue
        if _is_troubled(context, node, flow):
            found.append(node)
            inside.update(with_bodies(node))
    return found


def _is_troubled(context: Context, node: ir.Node, flow: Flow) -> bool:
    held = list(with_bodies(node))[1:]
    operators = {inner.op_type for inner in held}
    if operators & _SCOPED or operators >= {"Softmax", "MatMul"}:
        return True
    if context.flavour != "rtx":
        return False
    if sizes_differ(node) or (shapes_may_differ(node) and operators & _RESIZING):
        return True
    reads = [value for inner in (node, *held) for value in inner.inputs if value is not None]
    if not flow.sized.isdisjoint([*reads, *(value for inner in held for value in inner.outputs)]):
        return True
    behind = reachable(reads, lambda value: maker.inputs if (maker := value.producer()) else ())
    return any((maker := value.producer()) and maker.op_type in _SCATTERS for value in behind)


def _settle(context: Context, node: ir.Node, seen: Seen) -> None:
    (condition,) = required_inputs(node, 1)
    outcomes = {bool(array.item()) for array in seen.get(condition, ())}
    if (known := context.constant(condition)) is not None:
        take_branch(context, node, bool(known.item()), None)
    elif len(outcomes) == 1 and _is_the_same_throughout(condition):
        (taken,) = outcomes
        assumption = f"its condition is always {str(taken).lower()}, as it is for the given shapes"
        take_branch(context, node, taken, assumption)


def _is_the_same_throughout(condition: ir.Value) -> bool:
    """What holds at the extremes of a range holds inside it, if it asks only which of two sizes is greater."""
    behind = reachable(
        [condition], lambda v: n.inputs if (n := v.producer()) and n.op_type != "Shape" else ()
    )
    return not any((maker := v.producer()) and maker.op_type in ("Equal", "Mod", "Div") for v in behind)


def _hoist(context: Context, node: ir.Node) -> _Hoisted:
    b = context.builder(node)
    is_taken = b.Reshape(required_inputs(node, 1)[0], b.vector())
    sides, copies = [], []
    for side, runs in (("then", is_taken), ("else", b.Not(is_taken))):
        start = len(b.nodes)
        sides.append(b.inline(attribute(node, f"{side}_branch")))
        copies += [(inner, runs) for copy in b.nodes[start:] for inner in with_bodies(copy)]
    b.insert_before(node)
    data = Flow(context).data
    for copy, runs in copies:
        guard = context.builder(copy)
        for index, value in guarded_inputs(guard, copy, runs, data).items():
            copy.replace_input_with(index, value)
        guard.insert_before(copy)
    may_resize = any(copy.op_type in _RESIZING for copy, _ in copies)
    return _Hoisted(node, list(zip(*sides, strict=True)), may_resize)


def _hold(context: Context, found: _Hoisted) -> None:
    """Leave the If with branches that only hand the results on."""
    for index, side in enumerate(("then_branch", "else_branch")):
        b, old = context.builder(found.node), attribute(found.node, side)
        body = b.body([], [pair[index] for pair in found.pairs])
        found.node.attributes[side] = ir.AttrGraph(side, body)
        remove_nodes(list(old))


def _open_axes(then: ir.Value, other: ir.Value) -> list[int]:
    """The axes along which two results are not certain to have one size."""
    pairs = zip(then.shape or (), other.shape or (), strict=False)
    return [
        at for at, (one, two) in enumerate(pairs) if one != two or not (isinstance(one, int) or one.value)
    ]


def _select(context: Context, found: _Hoisted, flow: Flow, seen: Seen) -> None:
    b, results, assumption = context.builder(found.node), [], None
    is_taken = b.Reshape(required_inputs(found.node, 1)[0], b.vector())
    for then, other in found.pairs:
        axes = _open_axes(then, other)
        if axes and flow.sized.isdisjoint((then, other)):
            runs = list(zip(seen.get(then, ()), seen.get(other, ()), strict=True))
            differing = [
                axis
                for axis in axes
                if any(one.shape[axis] != two.shape[axis] for one, two in runs)
                or None not in (size_of(then, axis), size_of(other, axis))
                or (found.may_resize and not runs)
            ]
            assumption = "its branches give results of one size" if differing != axes else assumption
            axes = differing
        results.append(_either(b, is_taken, then, other, axes))
    b.replace(found.node, results)
    context.record(
        "if-both-branches",
        "an If computes both of its branches, and takes one result",
        [found.node],
        cost="the branch that is not taken runs too",
        assumption=assumption,
    )


def _either(b: Builder, is_taken: ir.Value, then: ir.Value, other: ir.Value, axes: Sequence[int]) -> ir.Value:
    """`axes` are those along which the two may differ in size."""
    if not axes and then.dtype == ir.DataType.BOOL:  # onnxruntime has no Where for them
        return b.Or(b.And(is_taken, then), b.And(b.Not(is_taken), other))
    if not axes:
        return b.Where(is_taken, then, other)
    if len(axes) > 1:
        flat = _either(b, is_taken, b.Reshape(then, [-1]), b.Reshape(other, [-1]), [0])
        columns = (
            b.Where(is_taken, b.size(then, axis), b.size(other, axis)) if axis in axes else b.size(then, axis)
            for axis in range(rank_of(then) or 0)
        )
        return b.Reshape(flat, b.vector(*columns), allowzero=1)
    (axis,) = axes
    sizes = b.size(then, axis), b.size(other, axis)
    start = b.Where(is_taken, 0, sizes[0])
    return b.Slice(b.Concat(then, other, axis=axis), start, b.Add(start, b.Where(is_taken, *sizes)), [axis])


def _block(context: Context, node: ir.Node) -> None:
    context.block(
        node,
        "TensorRT cannot build what its branches hold inside an If, and they cannot both be computed, since "
        "each runs only at some of the given shapes",
        "submit the shapes of each branch as a job of their own",
    )
