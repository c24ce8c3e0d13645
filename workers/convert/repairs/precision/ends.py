"""`--io-precision`: the model's float32 inputs and outputs take a half-precision type."""

import numpy as np
import onnx_ir as ir

from farm.errors import InputError, ModelError
from farm.records.signature import TensorSpec
from farm.records.spec import IoPrecision
from farm.runtime.onnx_session import OnnxRuntimeError
from farm.workers.convert.context import Context
from farm.workers.convert.repairs.precision.retype import Names
from farm.workers.graph.reference import Reference

_TYPES = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}
_LARGEST_FP16 = float(np.finfo(np.float16).max)
_MASKING = -1e9  # a score this low stands for minus infinity, and may become it


def narrow_ends(context: Context, precision: IoPrecision) -> None:
    half, signature = _TYPES[precision], context.signature
    names = {t.name for t in (*signature.inputs, *signature.outputs) if t.dtype == "float32"}
    if not names:
        raise InputError(
            f"--io-precision {precision} has no effect: the model has no float32 input or output", "drop it"
        )
    if precision == "fp16":
        _require_range(context, names)
    context.prepare()
    graph, fresh = context.model.graph, Names(context.model)
    for value in (value for value in graph.inputs if value.name in names):
        cast, readers = fresh.cast(value, ir.DataType.FLOAT), list(value.uses())
        value.type = ir.TensorType(half)
        for reader, index in readers:
            if reader is not cast:
                reader.replace_input_with(index, cast.outputs[0])
        graph.append(cast)
    for index, value in enumerate(graph.outputs):
        if value.name in names and not value.is_graph_input():
            cast = fresh.cast(value, half)
            graph.append(cast)
            _rename(value, cast.outputs[0], fresh)
            graph.outputs[index] = cast.outputs[0]
    graph.sort()

    def narrowed(tensors: tuple[TensorSpec, ...]) -> tuple[TensorSpec, ...]:
        return tuple(
            t.model_copy(update={"dtype": half.numpy().name}) if t.name in names else t for t in tensors
        )

    ends = {"inputs": narrowed(signature.inputs), "outputs": narrowed(signature.outputs)}
    context.signature = signature.model_copy(update=ends)
    context.record("io-precision", f"float32 inputs and outputs become {precision}", sorted(names))


def _rename(old: ir.Value, new: ir.Value, fresh: Names) -> None:
    name, old.name = old.name, fresh.like(f"{old.name}_fp32")
    new.name = name


def _require_range(context: Context, names: set[str]) -> None:
    """The reference has the same types, so verification would see the same infinities on both sides."""
    if not context.task.samples:
        return
    path = context.path
    if context.repairs:
        context.save(path := context.scratch / "before-narrowing.onnx")
    try:
        reference = Reference(path)
        for sample in context.samples():
            for name, array in (sample | reference.run(sample)).items():
                held = array[np.isfinite(array) & (array > _MASKING)] if name in names else np.zeros(0)
                if (peak := float(np.abs(held).max(initial=0))) > _LARGEST_FP16:
                    raise ModelError(
                        f"{name} reaches {peak:.3g} on the samples, and fp16 holds at most 65,504",
                        "use --io-precision bf16, or drop it",
                        code="unsupported-precision",
                    )
    except OnnxRuntimeError as error:
        context.warn(f"the inputs and outputs could not be checked for values that overflow fp16: {error}")
