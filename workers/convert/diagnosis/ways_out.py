"""Flags that get round blocked nodes, worked out from the graph so that they can be pasted."""

import json
import shlex
from collections.abc import Sequence

import onnx_ir as ir

from farm.runtime.onnx_session import OnnxRuntimeError
from farm.workers.convert.context import Context
from farm.workers.convert.diagnosis.blockers import BlockedNode
from farm.workers.convert.opening import opened
from farm.workers.convert.parser import INPUT_TYPES
from farm.workers.graph.nodes import operator_of, reachable, static_shape, upstream_of, with_bodies
from farm.workers.graph.reference import Reference
from farm.workers.graph.segments import cut
from farm.workers.graph.source import Source
from farm.workers.pipeline.task import BuildTask

_RUNNABLE = "runnable.onnx"
_MOST_CUT_TENSORS = 8
_MOST_FROZEN_ELEMENTS = 16


def inputs_to_freeze(context: Context, nodes: Sequence[ir.Node]) -> list[str]:
    """Where a blocked node's parameters come from small inputs alone, fixing those makes them constants."""
    inputs: dict[ir.Value, None] = {}
    for node in nodes:
        if "::" in operator_of(node):
            continue
        for parameter in node.inputs[node.op_type not in ("If", "Loop") :]:
            behind = (
                [v for v in upstream_of(parameter, ("Shape",)) if v.is_graph_input()] if parameter else []
            )
            if all(_is_small(value) for value in behind):
                inputs.update(dict.fromkeys(behind))
    if not inputs:
        return []
    sample = next(context.samples(), {})
    values = (
        json.dumps(sample[v.name].tolist(), separators=(",", ":")) if v.name in sample else "VALUE"
        for v in inputs
    )
    flags = " ".join(
        f"--freeze {shlex.quote(f'{v.name}={text}')}" for v, text in zip(inputs, values, strict=True)
    )
    return [f"if it never changes, fix the input: {flags}"]


def _is_small(value: ir.Value) -> bool:
    shape = static_shape(value)
    return shape is not None and len(shape) <= 1 and sum(shape) <= _MOST_FROZEN_ELEMENTS


def places_to_cut(context: Context, nodes: Sequence[ir.Node], blocked: Sequence[BlockedNode]) -> list[str]:
    """The last tensors before the blocked nodes, by the names that they have in the user's model."""
    graph = context.model.graph
    bad_outputs = {found.name for found in blocked if found.operator == "output"}
    after = set(nodes) | {n for v in graph.outputs if v.name in bad_outputs and (n := v.producer())}
    if not after:
        return []
    # Of the values that are computed from the inputs' values, and not from weights and shapes alone.
    depths = dict.fromkeys(graph.inputs, 0)
    for node in graph:
        sources = [value for inner in with_bodies(node) for value in inner.inputs if value is not None]
        above = [depths[source] for source in sources if source in depths]
        if node in after or any(source.producer() in after for source in sources):
            after.add(node)
        elif above and node.op_type not in ("Shape", "Size"):
            depths.update(dict.fromkeys(node.outputs, max(above) + 1))
    last = [
        value
        for value, depth in depths.items()
        if depth
        and value.dtype in INPUT_TYPES
        and not context.is_made_name(value.name)
        and _leads_out(context, value, after)
    ]
    deepest = sorted(last, key=depths.__getitem__)[-_MOST_CUT_TENSORS:]
    names = ",".join(value.name or "" for value in last if value in deepest)
    return [f"to build the part before these nodes, add --outputs {shlex.quote(names)}"] if names else []


def _leads_out(context: Context, value: ir.Value, after: set[ir.Node]) -> bool:
    """Whether the value is an output, or feeds what is cut off, directly or through the farm's own nodes."""

    def own_results(source: ir.Value) -> list[ir.Value]:
        return [v for node in source.consumers() for v in node.outputs if context.is_made_name(v.name)]

    readers = (node for source in reachable([value], own_results) for node in source.consumers())
    return value.is_graph_output() or any(n in after or n.graph is not context.model.graph for n in readers)


def would_make_a_bundle(task: BuildTask, blocked: Sequence[BlockedNode]) -> bool:
    """Whether onnxruntime can load the model, and enough of it is left for an engine."""
    if any(tensor.dtype in ("sequence", "map", "optional") for tensor in task.spec.signature.inputs):
        return False
    with opened(task) as context:
        context.infer()
        source, names = Source(context.model), {found.name for found in blocked if found.node}
        outside = {source.numbers[name] for name in names if name in source.numbers}
        sources = source.sources(source.constant_nodes(outside))
        if not any(s.is_engine for s in cut(sources, outside, least=task.spec.graph.min_segment).segments):
            return False
        if context.repairs:
            context.save(context.scratch / _RUNNABLE)
        try:
            # ONNX's own evaluator, which leaves a note, may give the answers. It cannot run a bundle.
            return Reference(context.scratch / _RUNNABLE if context.repairs else task.model).note is None
        except OnnxRuntimeError:
            return False
