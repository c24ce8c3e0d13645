"""The roundings that a candidate is allowed."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np
import onnx_ir as ir

from farm.models.onnx_file import open_model
from farm.records.spec import BuildSpec
from farm.workers.convert.repairs.precision.flow import is_matmul
from farm.workers.graph.loading import load_graph
from farm.workers.graph.nodes import Array, all_values, attribute, input_at, made_by, source_of, stored_tensor

Precision = Literal["fp32", "tf32", "fp16", "bf16", "int8", "fp8"]
# Which inputs are the weight's codes and their scale. Without one, the scale is applied to the product.
_CODED_WEIGHTS = {
    **dict.fromkeys(("MatMulInteger", "ConvInteger"), (1, None)),
    **dict.fromkeys(("QLinearMatMul", "QLinearConv", "QGemm"), (3, 4)),
    "DynamicQuantizeMatMul": (1, 2),
    "MatMulIntegerToFloat": (1, 3),
}


@dataclass(frozen=True)
class Step:
    """How a candidate quantizes one tensor."""

    size: Array | None = None  # it broadcasts to the tensor; None where each run divides the tensor's range
    ends: tuple[Array, Array] | None = None  # the least and greatest value that has a code
    is_shared: bool = False  # all its readers get it so, and not only the matmuls

    @property
    def codes(self) -> float:
        """How many lie on the longer side of zero."""
        if self.ends is None or self.size is None or not self.size.all():
            return 127.0
        return float(np.max(np.abs(self.ends) / self.size))


@dataclass(frozen=True)
class Arithmetic:
    """What the model's own types and quantizers round comes on top of this."""

    precision: Precision = "fp32"
    on_gpu: bool = False
    hidden_tf32: bool = False  # only the matmuls inside recurrent layers and STFT round to TF32
    is_foreign: bool = False  # another tool made it, and may have left scores in half precision up to an NMS
    # For int8: the quantizers that are known, by tensor. None is a matmul's operand that stays a float.
    steps: Mapping[str, Step | None] = field(default_factory=dict)

    @classmethod
    def of(cls, spec: BuildSpec, *, on_gpu: bool) -> "Arithmetic":
        """A job never gets here with int8 or fp8: its task is for the quantized model by then."""
        if spec.graph.precision in ("fp16", "bf16", "int8", "fp8"):
            return cls(spec.graph.precision, on_gpu)
        if on_gpu and spec.builder.tf32:
            return cls("tf32", on_gpu)
        return cls("fp32", on_gpu, hidden_tf32=on_gpu and spec.splits_products)


def quantizer_steps(reference: Path, candidate: Path) -> dict[str, Step | None]:
    """The candidate's 8-bit quantizers that the reference lacks, by the reference's names for the tensors."""
    original, quantized = (load_graph(open_model(path), path, ()) for path in (reference, candidate))
    tensors = {value.name: value for value in all_values(original) if value.name}
    nodes, steps = list(quantized.graph.all_nodes()), dict[str, Step | None]()
    for names, step, axis in (found for node in nodes for found in _quantizers(node)):
        value = next(filter(None, (_counterpart(own, tensors) for own in names)), None)
        if value and value.name and not _is_quantized_already(value):
            steps[value.name] = _fitted(step, axis, names[-1], value)
    operands = (
        v.name for node in nodes if is_matmul(node) for v in node.inputs[:2] if v and v.name in tensors
    )
    return dict.fromkeys(filter(None, operands)) | steps if any(steps.values()) else {}


def _quantizers(node: ir.Node) -> Iterator[tuple[list[ir.Value], Step, int]]:
    """The tensors that may bear the reference's name, their step, and the axis of its channels."""
    operator, first = node.op_type, node.inputs[0] if node.inputs else None
    if operator.startswith("DynamicQuantize") and first:
        yield [first], Step(), 0
    if operator in _CODED_WEIGHTS:
        weight, scale = (input_at(node, index) if index else None for index in _CODED_WEIGHTS[operator])
        size = _stored(scale) if scale else _weight_scale(node.outputs[0])
        if weight and stored_tensor(weight) is not None and size is not None:
            yield [weight], Step(size), 0 if "Conv" in operator or attribute(node, "transB") else -1
    if operator in ("QuantizeLinear", "DequantizeLinear") and first:
        source = first if operator == "QuantizeLinear" else source_of(first, ("QuantizeLinear",))
        if step := _static_step(node, source):
            yield (
                [source] if operator == "QuantizeLinear" else [*node.outputs, source],
                step,
                attribute(node, "axis", 1),
            )


def _static_step(node: ir.Node, source: ir.Value) -> Step | None:
    size, zero = (_stored(input_at(node, index)) for index in (1, 2))
    coded = node.inputs[0] if node.op_type == "DequantizeLinear" else node.outputs[0]
    named = attribute(node, "output_dtype") if node.op_type == "QuantizeLinear" else None
    dtype = (
        ir.DataType(named or (coded and coded.dtype) or ir.DataType.UINT8).numpy()
        if zero is None
        else zero.dtype
    )
    if size is None or dtype not in (np.int8, np.uint8) or attribute(node, "block_size"):
        return None
    if stored_tensor(source) is not None:  # a weight's range is known, so none of it may be cut off
        return Step(size)
    codes, offset = np.iinfo(dtype), np.float32(0 if zero is None else zero)
    is_shared = source is coded or all(n.op_type in ("QuantizeLinear", "Shape") for n in source.consumers())
    return Step(size, ((codes.min - offset) * size, (codes.max - offset) * size), is_shared)


def _weight_scale(product: ir.Value) -> Array | None:
    """The integer product is cast, and multiplied by the product of its operands' scales."""
    for cast in product.consumers():
        for scaling in cast.outputs[0].consumers():
            for scales in filter(None, (made_by(value, "Mul") for value in scaling.inputs)):
                return next((scale for scale in map(_stored, scales.inputs) if scale is not None), None)
    return None


def _counterpart(value: ir.Value, tensors: Mapping[str, ir.Value]) -> ir.Value | None:
    """Quantizers keep a tensor's name, and add to that of a weight."""
    name, codes = value.name or "", stored_tensor(value)
    if codes is None:
        return tensors.get(name)
    named = (tensors.get(name[:length]) for length in range(len(name), 0, -1))
    return next(
        (v for v in named if (weight := stored_tensor(v)) is not None and weight.size == codes.size), None
    )


def _is_quantized_already(value: ir.Value) -> bool:
    is_codes = value.dtype is not None and not value.dtype.is_floating_point()
    is_read = any(reader.op_type.endswith("QuantizeLinear") for reader in value.consumers())
    return is_codes or is_read or made_by(value, "DequantizeLinear") is not None


def _fitted(step: Step, axis: int, own: ir.Value, value: ir.Value) -> Step:
    """Lay a scale for each channel along the reference's axis. Where that is unknown, the largest serves."""
    if step.size is None:
        return step
    size, codes, weight = np.abs(step.size).astype(np.float32), stored_tensor(own), stored_tensor(value)
    if size.size > 1 and codes is not None and weight is not None:
        shape, wanted = codes.shape.numpy(), weight.shape.numpy()
        if wanted in (shape, shape[::-1]) and size.size == shape[axis]:
            size = size.reshape([-1 if n == axis % len(shape) else 1 for n in range(len(shape))])
            return Step(size if wanted == shape else size.T)
    ends = step.ends and (np.array(step.ends[0].min(), np.float32), np.array(step.ends[1].max(), np.float32))
    return replace(step, size=np.array(size.max()), ends=ends)


def _stored(value: ir.Value | None) -> Array | None:
    tensor = stored_tensor(value)
    return None if tensor is None else tensor.numpy()
