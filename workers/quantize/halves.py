"""Rank a model's layers by the harm that fp16 or bf16 does in each."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from farm.workers.convert.builder import Builder
from farm.workers.convert.opening import opened
from farm.workers.convert.repairs.precision.flow import is_matmul
from farm.workers.graph.reference import Reference
from farm.workers.pipeline.task import BuildTask, Conversion
from farm.workers.quantize.layers import Layer, expose_layers, find_layers, shares_of_work
from farm.workers.quantize.measures import Cases, budgets_by_output
from farm.workers.quantize.search import Probe
from farm.workers.quantize.writing import write_switches

HALVES = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}
_STEPS_AROUND = 2


@dataclass(frozen=True)
class Ranked:
    """By the names of the user's nodes."""

    shares: dict[str, float]  # of the work
    harms: dict[str, float]
    near: dict[str, set[str]]  # the nodes that go to fp32 with a layer, or they would round its ends


def rank_layers(task: BuildTask, scratch: Path) -> Ranked:
    """Raises `OnnxRuntimeError` if the model does not run."""
    assert task.holdout is not None
    floats, switched = scratch / "float.onnx", scratch / "probe.onnx"
    with opened(replace(task, spec=task.spec.with_graph(io_precision=None))) as context:
        expose_layers(context)
        context.save(floats)
        layers = [layer for layer in find_layers(context) if not layer.obstacle]
        names = {layer.name: context.origin_of(layer.node)[0] for layer in layers}
        near = {names[own.name]: {context.origin_of(n)[0] for n in _near(own.node)} for own in layers}
        cases = Cases(task, Conversion(signature=context.signature, reference_file=str(floats.absolute())))
        sources = {layer.source for layer in layers}
        seen = Reference(floats, also=list({name for name, _ in sources})).run(
            next(cases.of(task.samples)).feed
        )
        work = shares_of_work(layers, {(n, axis): seen[n].size // seen[n].shape[axis] for n, axis in sources})
        switches = write_switches(layers, partial(_in_half, HALVES[task.spec.graph.precision]))
        context.save(switched)
    probe = Probe(
        switched, switches, cases, budgets_by_output(task.holdout.budgets, context.signature, floats)
    )
    ranked = Ranked(dict.fromkeys(names.values(), 0.0), dict.fromkeys(names.values(), 0.0), near)
    for layer, name in names.items():  # a fused operator may hold several layers
        ranked.shares[name] += work[layer]
        ranked.harms[name] = max(ranked.harms[name], probe.harm(task.samples, layer))
    return ranked


def _near(layer: ir.Node) -> set[ir.Node]:
    nodes = {layer}
    for _ in range(_STEPS_AROUND):
        nodes |= {n for own in nodes for n in (*own.predecessors(), *own.successors()) if not is_matmul(n)}
    return nodes


def _in_half(half: ir.DataType, b: Builder, layer: Layer) -> ir.Value:
    def rounded(value: ir.Value) -> ir.Value:
        return b.Cast(b.Cast(value, to=half), to=ir.DataType.FLOAT)

    return rounded(b.again(layer.node, *(value and rounded(value) for value in layer.node.inputs))[0])
