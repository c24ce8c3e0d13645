"""The layers of a model: its matrix multiplications and convolutions that have weights."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np
import onnx_ir as ir

from farm.workers.convert.context import Context
from farm.workers.convert.repairs import fused
from farm.workers.convert.repairs.precision.flow import is_matmul
from farm.workers.convert.repairs.precision.widening import widen
from farm.workers.convert.repairs.quantized.pairs import lacks_int8_convolutions
from farm.workers.graph.facts import HIDDEN_MATMULS
from farm.workers.graph.nodes import (
    REARRANGING,
    Array,
    attribute,
    input_at,
    made_by,
    operator_of,
    required_inputs,
    source_of,
    stored_tensor,
    with_bodies,
)
from farm.workers.graph.opsets import WORKING_OPSET
from farm.workers.graph.weightless import in_memory

Source = tuple[str, int]  # a tensor's name, and the axis of its channels
_MOST_TURNS = 1000  # a Loop that only its condition ends is written with a huge count


@dataclass(frozen=True)
class Layer:
    context: Context
    node: ir.Node
    size: int  # of its weights
    obstacle: str | None = None  # why it cannot be quantized

    @property
    def name(self) -> str:
        return self.node.name or ""

    @property
    def is_convolution(self) -> bool:
        return self.node.op_type == "Conv"

    @property
    def source(self) -> Source:
        return required_inputs(self.node, 1)[0].name or "", 1 if self.is_convolution else -1

    @property
    def output_axis(self) -> int:
        """Of the weights."""
        return 0 if self.is_convolution or attribute(self.node, "transB") else 1

    @property
    def window_rank(self) -> int:
        return self._stored().ndim - 2

    def work(self, rows: float) -> float:
        """Its multiplications, for an input with that many places."""
        strides = attribute(self.node, "strides", ()) if self.is_convolution else ()
        loops = (loop for loop in self.context.nodes("Loop") if self.node in with_bodies(loop))
        counts = (self.context.constant(input_at(loop, 0)) for loop in loops)
        turns = math.prod(min(int(count.item()), _MOST_TURNS) for count in counts if count is not None)
        return self.size * rows * max(turns, 1) / math.prod(strides)

    def weights(self) -> Array:
        """By group, output channel, input channel and place in the window."""
        stored = self._stored()
        groups, by_output = attribute(self.node, "group", 1), stored.T if self.output_axis else stored
        return by_output.reshape(groups, len(by_output) // groups, by_output.shape[1], -1)

    def laid_out(self, weights: Array) -> Array:
        """The inverse of `weights`."""
        by_output = weights.reshape(-1, *weights.shape[2:])
        if self.is_convolution:
            return by_output.reshape(self._stored().shape)
        return np.ascontiguousarray(by_output[..., 0].T if self.output_axis else by_output[..., 0])

    def _stored(self) -> Array:
        weights = _constant(self.context, self.node.inputs[1])
        assert weights is not None
        return weights


def expose_layers(context: Context, opset: int = WORKING_OPSET) -> None:
    """Take layers out of fused operators, and compute in fp32: Q/DQ nodes in an fp16 graph have given NaN."""
    for run in fused.PASSES:
        run(context)
    widen(context)
    context.prepare(opset)


def shares_of_work(layers: Sequence[Layer], rows: Mapping[Source, int]) -> dict[str, float]:
    """An input whose rows were not counted is taken to have the usual number."""
    usual = median(rows.values()) if rows else 1
    work = {layer.name: layer.work(max(rows.get(layer.source, usual), 1)) for layer in layers}
    total = sum(work.values())
    return {name: own / total for name, own in work.items()}


def find_layers(context: Context) -> Iterator[Layer]:
    for node in context.nodes():
        if is_matmul(node) or node.op_type in HIDDEN_MATMULS:
            factors = [_constant(context, value) for value in node.inputs[:2]]
            sizes = [factor.size for factor in factors if factor is not None]
            if len(sizes) == 1 and sizes[0]:
                yield Layer(context, node, sizes[0], _obstacle(context, node, factors[-1]))


def _obstacle(context: Context, node: ir.Node, weights: Array | None) -> str | None:
    operator, bias = operator_of(node), input_at(node, 2)
    if node.graph is not context.model.graph:
        return "inside an If, Loop or Scan"
    if operator not in ("MatMul", "Gemm", "Conv"):
        return f"since {operator} is not quantized"
    if weights is None or attribute(node, "transA") or (operator != "Conv" and weights.ndim != 2):
        return "since it does not multiply its input by one matrix"
    if _codes_behind(node.inputs[1]):
        return "since its weights are quantized already"
    if weights.dtype != np.float32:
        return f"since it computes in {weights.dtype.name}, and not in float32"
    if not np.isfinite(weights).all():
        return "since its weights are not all finite"
    if operator != "Conv":
        return None
    if bias is not None and context.constant(bias) is None:
        return "since its bias is computed"
    precision = context.task.spec.graph.precision
    if precision == "int8" and lacks_int8_convolutions(context):
        return "since TensorRT-RTX has no int8 convolution before 1.7"
    return "since fp8 convolutions have given wrong results" if precision == "fp8" else None


def _constant(context: Context, value: ir.Value | None) -> Array | None:
    """Folding stops short of a table of embeddings, which a language model's last layer reads transposed."""
    if (node := made_by(value, "Transpose")) and (table := stored_tensor(node.inputs[0])) is not None:
        return in_memory(table).numpy().transpose(attribute(node, "perm"))
    tensor = stored_tensor(value) or _codes_behind(value)
    return context.constant(value) if tensor is None else in_memory(tensor).numpy()


def _codes_behind(value: ir.Value | None) -> ir.TensorProtocol | None:
    node = value and made_by(source_of(value, REARRANGING | {"Cast"}), "DequantizeLinear")
    return stored_tensor(node.inputs[0]) if node else None
