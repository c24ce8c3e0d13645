"""Rewrite a graph to fp16 or bf16, but for the nodes that need single precision."""

from collections import defaultdict

import numpy as np
import onnx_ir as ir

from farm.runtime.onnx_session import OnnxRuntimeError
from farm.workers.convert.context import Context
from farm.workers.convert.repairs.precision.flow import Flow, float_inputs, float_outputs, is_matmul
from farm.workers.convert.repairs.precision.islands import isolated_nodes
from farm.workers.convert.repairs.precision.ranges import measure_peaks
from farm.workers.convert.repairs.precision.retype import retype
from farm.workers.convert.repairs.precision.sensitive import Reason, sensitive_nodes
from farm.workers.convert.repairs.precision.slots import float_slots, working_type

_FP16 = np.finfo(np.float16)
_HEADROOM = 4  # other inputs may go this much further than the samples did


def narrow(context: Context, half: ir.DataType) -> None:
    context.prepare()
    precision, flow = context.task.spec.graph.precision, Flow(context.model)
    types = {node: working_type(node, float_slots(node, context.opset)) for node in flow.nodes}
    kept = sensitive_nodes(flow, half)
    cured = set(context.cured("fp32"))
    candidates = {
        node: half for node, dtype in types.items() if dtype and node not in kept and node not in cured
    }
    assumption = None
    if half == ir.DataType.FLOAT16 and any(types[node] != half for node in candidates):
        outliers, assumption = _out_of_range(context, list(candidates))
        kept |= dict.fromkeys(outliers, Reason.RANGE)
        candidates = {node: half for node in candidates if node not in kept}
    for node in isolated_nodes(flow, candidates):
        if types[node] != half:
            del candidates[node]

    kept = {node: reason for node, reason in kept.items() if types[node]}
    chosen = candidates | dict.fromkeys(kept, ir.DataType.FLOAT)
    changes = {node: dtype for node, dtype in chosen.items() if dtype != types[node]}
    _announce_shortfall(context, flow, candidates, kept)
    if not changes:
        return
    retype(context.model, changes)
    if narrowed := [node for node in candidates if node in changes]:
        ends = "" if context.task.spec.graph.io_precision else "; inputs and outputs keep their types"
        description = f"nodes run in {precision}{ends}"
        context.record(precision, description, narrowed, cost="results are less exact", assumption=assumption)
    by_reason = defaultdict(list)
    for node, reason in kept.items():
        by_reason[reason].append(node)
    for reason, nodes in by_reason.items():
        context.record(f"fp32-{reason.name.lower()}", f"{reason.value} stay in fp32", nodes)


def _out_of_range(context: Context, nodes: list[ir.Node]) -> tuple[list[ir.Node], str]:
    """The nodes that read or write a tensor that fp16 cannot hold, and what is assumed of the others."""
    unmeasured = "no value passes 65,504, the largest in fp16; "
    if not context.task.samples:
        return [], unmeasured + "with --samples the farm measures that"
    tensors = {node: (*float_inputs(node), *float_outputs(node)) for node in nodes}
    try:
        peaks = measure_peaks(context, {value.name or "" for values in tensors.values() for value in values})
    except OnnxRuntimeError as error:
        context.warn(f"the samples could not be checked for values that overflow fp16: {error}")
        return [], unmeasured + "this could not be measured"
    outside = {
        name
        for name, peak in peaks.items()
        if peak > float(_FP16.max) / _HEADROOM or 0 < peak < float(_FP16.smallest_normal)
    }
    outliers = [node for node in nodes if any(value.name in outside for value in tensors[node])]
    return outliers, f"no value grows past {_HEADROOM} times its peak on the samples"


def _announce_shortfall(
    context: Context, flow: Flow, narrowed: dict[ir.Node, ir.DataType], kept: dict[ir.Node, Reason]
) -> None:
    precision = context.task.spec.graph.precision
    matmuls = [node for node in flow.nodes if is_matmul(node)]
    missed = [node for node in matmuls if node not in narrowed]
    reasons = ", ".join(dict.fromkeys(kept[node].value for node in missed or kept if node in kept))
    why = f" (kept in fp32: {reasons})" if reasons else ""
    if not narrowed:
        context.warn(
            f"--precision {precision} had no effect: no node of this model can run in {precision}{why}"
        )
    elif 2 * len(missed) > len(matmuls):
        context.warn(
            f"--precision {precision} had little effect: {len(missed)} of {len(matmuls)} matmuls "
            f"and convolutions do not run in {precision}{why}"
        )
