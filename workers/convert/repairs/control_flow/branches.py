"""An engine's If gives one shape from both branches. Exporters write others, as for squeeze(dim)."""

import onnx_ir as ir

from farm.workers.convert.observing import observe
from farm.workers.convert.repairs.tensors.data_sizes import Flow
from farm.workers.convert.rewriting import Context
from farm.workers.graph.nodes import (
    attribute,
    have_one_shape,
    is_removed,
    made_by,
    rank_of,
    required_inputs,
    size_of,
    source_of,
    stored_tensor,
    upstream_of,
    with_bodies,
)


def settle_branches(context: Context) -> None:
    if not context.nodes("If"):
        return
    context.infer()
    if not context.is_refused() and not any(_may_be_settled(context, node) for node in context.nodes("If")):
        return
    context.prepare()
    _shape_placeholders(context)
    edits = context.edits
    undecided = []
    for node in context.nodes("If"):
        if is_removed(node):
            continue
        condition = context.constant(node.inputs[0])
        if condition is not None and (context.is_refused() or shapes_may_differ(node)):
            take_branch(context, node, bool(condition.item()), None)
        elif _ranks_may_differ(node) and node.name not in context.blocked:
            undecided.append(node)
    if context.edits != edits:
        return  # what was settled may settle the rest in the next round
    seen = observe(context, [required_inputs(node, 1)[0] for node in undecided], alone=True)
    data = Flow(context).data if undecided else set()
    for node in undecided:
        if is_removed(node):  # it was in a branch that is settled, and its copy waits for the next round
            continue
        (condition_value,) = required_inputs(node, 1)
        outcomes = {bool(array.item()) for array in seen.get(condition_value, ())}
        if len(outcomes) == 1 and condition_value not in data and depends_on_shapes_only(condition_value):
            (taken,) = outcomes
            assumption = f"its condition is always {str(taken).lower()}, as it is for the given shapes"
            take_branch(context, node, taken, assumption)
        elif ranks_differ(node) and (outcomes or context.edits == edits):
            _block(context, node, both_taken=len(outcomes) > 1)


def _shape_placeholders(context: Context) -> None:
    """Around `break` and `continue`, TorchScript gives a scalar 0 for a result that nothing will read."""
    for node in reversed(context.nodes("If")):
        if node.graph is context.model.graph:
            continue
        for index, pair in enumerate(paired_results(node)):
            for side, (own, other) in zip(("then_branch", "else_branch"), (pair, pair[::-1]), strict=True):
                held = stored_tensor(source_of(own))
                if held is None or held.shape.rank() or not rank_of(other):
                    continue
                if held.dtype != ir.DataType.BOOL and held.numpy().any():
                    continue
                b, branch = context.builder(node), attribute(node, side)
                sizes = [size_of(other, axis) or 1 for axis in range(rank_of(other) or 0)]
                shaped = b.Expand(b.constant(held.numpy().item(), other.dtype or held.dtype), sizes)
                b.append_to(branch)
                branch.outputs[index] = shaped
                context.record(
                    "if-placeholder",
                    "a scalar 0 or flag in one branch of an If gets the rank of the other branch's result",
                    [node],
                    assumption="its shape does not matter, as in the break and continue of TorchScript",
                )
                context.infer()


def paired_results(node: ir.Node) -> list[tuple[ir.Value, ir.Value]]:
    then, otherwise = (attribute(node, f"{side}_branch").outputs for side in ("then", "else"))
    return list(zip(then, otherwise, strict=True))


def ranks_differ(node: ir.Node) -> bool:
    return any(len({rank_of(value) for value in pair} - {None}) > 1 for pair in paired_results(node))


def _ranks_may_differ(node: ir.Node) -> bool:
    """An If whose branches differ in rank has no rank, so the one around it does not show that it differs."""
    return any(ranks_differ(inner) for inner in with_bodies(node) if inner.op_type == "If")


def sizes_differ(node: ir.Node) -> bool:
    return any(
        len({size_of(value, axis) for value in pair} - {None}) > 1
        for pair in paired_results(node)
        for axis in range(rank_of(pair[0]) or 0)
    )


def shapes_may_differ(node: ir.Node) -> bool:
    return not all(have_one_shape(*pair) for pair in paired_results(node))


def _may_be_settled(context: Context, node: ir.Node) -> bool:
    return _ranks_may_differ(node) or (
        shapes_may_differ(node) and context.constant(node.inputs[0]) is not None
    )


def depends_on_shapes_only(value: ir.Value) -> bool:
    return not any(
        made_by(source, "If", "Loop", "Scan") or (source.producer() is None and source.const_value is None)
        for source in upstream_of(value, ("Shape", "Size"))
    )


def take_branch(context: Context, node: ir.Node, then: bool, assumption: str | None) -> None:
    b = context.builder(node)
    b.replace(node, b.inline(attribute(node, "then_branch" if then else "else_branch")))
    context.record(
        "if-settled", "an If is replaced by the one branch that it takes", [node], assumption=assumption
    )


def _block(context: Context, node: ir.Node, *, both_taken: bool) -> None:
    then, otherwise = next(
        ranks for pair in paired_results(node) if len(set(ranks := [rank_of(v) for v in pair]) - {None}) > 1
    )
    taken = "the given shapes take both" if both_taken else "the given shapes do not settle which is taken"
    context.block(
        node,
        f"its branches give ranks {then} and {otherwise}, {taken}, and a tensor in an engine has one rank",
        "give shapes that all take one branch (often: a batch that is always 1, or never 1), or export the "
        "model without the squeeze(dim) of a dynamic dimension that makes such an If",
    )
