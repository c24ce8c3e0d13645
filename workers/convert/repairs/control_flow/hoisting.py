"""An If that TensorRT cannot build, or builds wrong, computes both of its branches and takes one result."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from farm.workers.convert.idioms import either
from farm.workers.convert.observing import Run, observe, observed_runs
from farm.workers.convert.repairs.control_flow.branches import (
    paired_results,
    ranks_differ,
    shapes_may_differ,
    sizes_differ,
    take_branch,
)
from farm.workers.convert.repairs.control_flow.guards import guarded_inputs
from farm.workers.convert.repairs.control_flow.stand_ins import Branch, fit_nodes, keep_running
from farm.workers.convert.repairs.tensors.data_sizes import Flow
from farm.workers.convert.rewriting import Builder, Context
from farm.workers.graph.nodes import (
    attribute,
    is_ranked_tensor,
    made_by,
    rank_of,
    remove_nodes,
    required_inputs,
    source_of,
    upstream_of,
    with_bodies,
)

# The builder makes a loop or a fused region of each, and loses track of one that is inside an If.
_SCOPED = frozenset({"Loop", "Scan", "LSTM", "GRU", "RNN", "Attention", "NonMaxSuppression"})
_RESIZING = frozenset({"Slice", "Concat", "Pad", "Tile"})
_PASSING = frozenset({"Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze"})
_COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_UNNAMED = ir.SymbolicDim(None)


@dataclass(frozen=True)
class Hoisted:
    node: ir.Node
    branches: list[Branch]

    @property
    def pairs(self) -> list[tuple[ir.Value, ir.Value]]:
        then, other = self.branches
        return list(zip(then.results, other.results, strict=True))


def compute_both_branches(context: Context) -> None:
    if not context.nodes("If"):
        return
    context.infer()
    if not _troubled(context):
        return
    context.prepare()
    nodes, edits = _troubled(context), context.edits
    conditions = [required_inputs(node, 1)[0] for node in nodes]
    alone, flow = observe(context, conditions, alone=True), Flow(context)
    for node, condition in zip(nodes, conditions, strict=True):
        _settle(context, node, {bool(held.item()) for held in alone.get(condition, ())}, flow.data)
    if context.edits != edits:
        return
    valid = {run.label for run in _whole_runs(context) if run.held}
    sized = flow.sized if context.flavour == "rtx" else set()
    selective = [_may_meet_nothing(node, sized) for node in nodes]
    hoisted = [hoist(context, node) for node in nodes]
    context.infer()
    after = _whole_runs(context)
    all_run = len(after) >= len(valid) and all(run.held for run in after)
    fit = [
        all_run or _keep_both_running(context, found, valid, may_meet_nothing)
        for found, may_meet_nothing in zip(hoisted, selective, strict=True)
    ]
    for found, can_both_run in zip(hoisted, fit, strict=True):
        if can_both_run:
            _select(context, found)
        else:
            _block(context, found.node)


def _whole_runs(context: Context) -> list[Run]:
    return observed_runs(context, context.model.graph.outputs[:1])


def _keep_both_running(context: Context, found: Hoisted, valid: set[str], may_meet_nothing: bool) -> bool:
    if found.node.graph is context.model.graph:
        keep = partial(keep_running, context, found.node, valid=valid, may_meet_nothing=may_meet_nothing)
        return all(map(keep, found.branches))
    # What is in a body cannot be watched, so only the whole model's runs tell of it.
    if any(not run.held and run.label in valid for run in _whole_runs(context)):
        for branch in found.branches:
            fit_nodes(context, found.node, branch)
    return True


def _may_meet_nothing(node: ir.Node, sized: set[ir.Value]) -> bool:
    """Whether onnxruntime may fail on an empty selection in it. The engine will have that padded."""
    behind = upstream_of(required_inputs(node, 1)[0], ("Shape", "Size"))
    readers = [*(made_by(value, "Shape", "Size") for value in behind)]
    readers += [inner for inner in with_bodies(node) if inner.op_type in ("GRU", "LSTM")]
    return any(reader and reader.inputs[0] in sized for reader in readers)


def _troubled(context: Context) -> list[ir.Node]:
    """Only the outermost: those inside them are looked at again once they are outside."""
    found: list[ir.Node] = []
    inside: set[ir.Node] = set()
    for node in context.nodes("If"):
        has_ranks = all(is_ranked_tensor(value) for pair in paired_results(node) for value in pair)
        if node in inside or node.name in context.blocked or ranks_differ(node) or not has_ranks:
            continue
        if _is_troubled(context, node):
            found.append(node)
            inside.update(with_bodies(node))
    return found


def _is_troubled(context: Context, node: ir.Node) -> bool:
    """TensorRT-RTX builds even a plain If into an engine that may crash, or read what was never written."""
    operators = {inner.op_type for inner in with_bodies(node)}
    may_resize = sizes_differ(node) or (shapes_may_differ(node) and bool(operators & _RESIZING))
    return context.flavour == "rtx" or may_resize or bool(operators & _SCOPED)


def _settle(context: Context, node: ir.Node, outcomes: set[bool], data: set[ir.Value]) -> None:
    (condition,) = required_inputs(node, 1)
    if (known := context.constant(condition)) is not None:
        take_branch(context, node, bool(known.item()), None)
    elif len(outcomes) == 1 and condition not in data and _is_the_same_throughout(context, condition):
        (taken,) = outcomes
        assumption = f"its condition is always {str(taken).lower()}, as it is for the given shapes"
        take_branch(context, node, taken, assumption)


def _is_the_same_throughout(context: Context, condition: ir.Value) -> bool:
    """What holds at both ends of a range holds inside it, if it only compares a size with a number."""
    test = made_by(source_of(condition, _PASSING | {"Not"}), *_COMPARISONS)
    operands = (
        [value for value in required_inputs(test, 2) if context.constant(value) is None] if test else []
    )
    if len(operands) != 1 or context.task.spec.shapes.headroom or context.task.spec.shapes.pad:
        return False
    measure = made_by(source_of(operands[0], _PASSING | {"Gather", "Slice"}), "Shape")
    sizes = (required_inputs(measure, 1)[0].shape or ()) if measure else [None]
    named = {size for value in context.model.graph.inputs for size in value.shape or () if size != _UNNAMED}
    return bool(sizes) and all(isinstance(size, int) or size in named for size in sizes)


def hoist(context: Context, node: ir.Node) -> Hoisted:
    b = context.builder(node)
    is_taken = b.Reshape(required_inputs(node, 1)[0], b.vector())
    found, flags = Hoisted(node, []), (is_taken, b.Not(is_taken))
    for side in ("then", "else"):
        start = len(b.nodes)
        results = b.inline(attribute(node, f"{side}_branch"))
        found.branches.append(Branch(side == "then", b.nodes[start:], results))
    b.insert_before(node)
    data = Flow(context).data
    for branch, runs in zip(found.branches, flags, strict=True):
        for copy in branch.readers():
            guard = context.builder(copy)
            for index, value in guarded_inputs(guard, copy, runs, data).items():
                copy.replace_input_with(index, value)
            branch.nodes.extend(guard.nodes)
            guard.insert_before(copy)
    _hold(context, found)
    return found


def _hold(context: Context, found: Hoisted) -> None:
    """Leave the If with branches that only hand the results on, which would otherwise be dead code."""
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


def _select(context: Context, found: Hoisted) -> None:
    b = context.builder(found.node)
    is_taken = b.Reshape(required_inputs(found.node, 1)[0], b.vector())
    b.replace(found.node, [selected(b, is_taken, *pair) for pair in found.pairs])
    context.record(
        "if-both-branches",
        "an If computes both of its branches, and takes one result",
        [found.node],
        cost="the branch that is not taken runs too",
    )


def selected(b: Builder, is_taken: ir.Value, then: ir.Value, other: ir.Value) -> ir.Value:
    return _either(b, is_taken, then, other, _open_axes(then, other))


def _either(b: Builder, is_taken: ir.Value, then: ir.Value, other: ir.Value, axes: Sequence[int]) -> ir.Value:
    """`axes` are those along which the two may differ in size."""
    if not axes:
        return either(b, is_taken, then, other)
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
        "submit each branch as a job of its own: with its shapes, or with --freeze if an input decides",
    )
