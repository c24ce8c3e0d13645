"""A branch that is not taken may not fit the call's shapes. It then gets tensors that it does fit."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from farm.records.profile import describe_inputs
from farm.workers.convert.idioms import either
from farm.workers.convert.observing import Run, observed_runs
from farm.workers.convert.repairs.control_flow.fitting import fitted_inputs
from farm.workers.convert.repairs.tensors.data_sizes import Flow
from farm.workers.convert.rewriting import Builder, Context
from farm.workers.convert.sizes import sizes_of
from farm.workers.graph.nodes import (
    is_ranked_tensor,
    is_removed,
    required_inputs,
    size_of,
    sizing_inputs,
    with_bodies,
)


@dataclass(frozen=True)
class Branch:
    """One that was copied out of its If."""

    taken_at: bool  # the condition's value
    nodes: list[ir.Node]  # with their guards
    results: Sequence[ir.Value]

    def readers(self) -> list[ir.Node]:
        return [inner for node in self.nodes if not is_removed(node) for inner in with_bodies(node)]

    def reads(self, context: Context) -> list[ir.Value]:
        """The tensors that it takes from outside, less the constant ones."""
        readers = self.readers()
        own = {None, *(value for node in readers for value in node.outputs)}
        found = dict.fromkeys(value for node in readers for value in node.inputs if value not in own)
        return [
            value
            for value in found
            if value and value.graph is context.model.graph and is_ranked_tensor(value)
            if not value.is_initializer() and context.constant(value) is None
        ]


def keep_running(
    context: Context, node: ir.Node, branch: Branch, valid: set[str], *, may_meet_nothing: bool
) -> bool:
    """False if the branch still fails on a requested case that the model runs, as those in `valid` do."""
    (condition,), flow, reads = required_inputs(node, 1), Flow(context), branch.reads(context)
    entered = [run for run in observed_runs(context, [condition, *reads], alone=True) if run.held]
    taking = {run.label for run in entered if bool(run.held[condition].item()) == branch.taken_at}
    failed = _failing(context, branch, entered)
    examples = [run for run in entered if run.label in taking - failed]
    is_by_shape = condition not in flow.data  # else no size can follow it
    if is_by_shape and examples and failed - taking:
        example = min(examples, key=lambda run: sum(array.size for array in run.held.values()))
        _stand_in(context, branch, condition, example, entered, flow)
        _record(context, node, branch)
        failed = _failing(context, branch, entered)
    if (failed - taking if is_by_shape else failed) and fit_nodes(context, node, branch):
        failed = _failing(context, branch, entered)
    if may_meet_nothing:  # onnxruntime fails on some empty selections, and the engine will have those padded
        return True
    if any(run.label in (failed - taking) & valid and not run.is_between for run in entered):
        return False
    doubtful = (failed - taking) & valid if is_by_shape else failed
    if run := next((run for run in entered if run.is_between and run.label in doubtful), None):
        shapes = describe_inputs({name: shape for name, shape in run.shapes.items() if shape}, {})
        context.warn(
            f"the engine computes both branches of If node {context.origin_of(node)[0]}, so it fails at "
            f"shapes that only one of them can run, such as {shapes}"
        )
    return True


def _record(context: Context, node: ir.Node, branch: Branch) -> None:
    for reader in branch.readers():
        _forget_sizes(reader)
    description = "a branch that is not taken gets tensors of a size that it can run"
    context.record("if-stand-ins", description, [node], cost="they are copied")
    context.infer()


def _failing(context: Context, branch: Branch, entered: Sequence[Run]) -> set[str]:
    ended = {run.label for run in observed_runs(context, branch.results, alone=True) if run.held}
    return {run.label for run in entered} - ended


def fit_nodes(context: Context, node: ir.Node, branch: Branch) -> bool:
    """Each node is made to take whatever it gets. False if none can be."""
    edits, flow = context.edits, Flow(context)
    for reader in branch.readers():
        b = context.builder(reader)
        is_by_shape = flow.sized.isdisjoint(reader.inputs) and flow.data.isdisjoint(sizing_inputs(reader))
        if changes := is_by_shape and fitted_inputs(b, reader):
            for index, value in changes.items():
                reader.replace_input_with(index, value)
            b.insert_before(reader)
        if context.edits != edits:
            _forget_sizes(reader)
    if context.edits != edits:
        _record(context, node, branch)
        return True
    return False


def _forget_sizes(node: ir.Node) -> None:
    """They are no longer those that their names say."""
    for value in node.outputs:
        if value.shape is not None:
            value.shape = ir.Shape([size_of(value, axis) for axis in range(len(value.shape))])


def _stand_in(
    context: Context, branch: Branch, condition: ir.Value, example: Run, runs: Sequence[Run], flow: Flow
) -> None:
    readers = set(branch.readers())
    first = next(node for node in context.model.graph if node in readers)
    b = context.builder(first)
    holds = b.Reshape(condition, b.vector())
    is_taken = holds if branch.taken_at else b.Not(holds)
    for value, wanted in example.held.items():
        seen = [run.held[value] for run in runs]
        if value not in flow.sized and any(array.shape != wanted.shape for array in seen):
            new = _resized(b, is_taken, value, wanted.shape)
        elif value not in flow.data and any(not np.array_equal(array, wanted) for array in seen):
            new = either(b, is_taken, value, b.constant(wanted))
        else:
            continue
        for reader, index in tuple(value.uses()):
            if reader in readers:
                reader.replace_input_with(index, new)
    b.insert_before(first)


def _resized(b: Builder, is_taken: ir.Value, value: ir.Value, shape: Sequence[int]) -> ir.Value:
    """Padded or cropped, unless the branch is taken."""
    zeros = [0] * len(shape)
    changes = [
        0 if size.known is not None else b.Where(is_taken, 0, b.Sub(wanted, size.vector()))
        for size, wanted in zip(sizes_of(b, value), shape, strict=True)
    ]
    resized = b.Pad(value, b.vector(zeros, *changes))
    resized.shape = ir.Shape([size_of(value, axis) for axis in range(len(shape))])
    return resized
