"""QuantizeLinear and DequantizeLinear. TensorRT runs the symmetric ones; the others are emulated."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from farm.workers.convert.repairs.fused.support import MICROSOFT, known_rank
from farm.workers.convert.repairs.quantized import codes
from farm.workers.convert.repairs.quantized.codes import FLOAT, SPEED_COST
from farm.workers.convert.rewriting import Builder, CannotRepairError, Context, always, rewrite
from farm.workers.graph.nodes import attribute, input_at, required_inputs, static_shape, stored_tensor

QUANTIZERS = ("QuantizeLinear", MICROSOFT + "QuantizeLinear")
DEQUANTIZERS = ("DequantizeLinear", MICROSOFT + "DequantizeLinear")

_emulated_pair = partial(
    rewrite,
    name="quantized-pair",
    description="Q/DQ nodes that TensorRT would refuse or alter are emulated",
    cost=SPEED_COST,
    when=always,
)
_TYPE = ir.DataType
_NATIVE = frozenset({_TYPE.INT8, _TYPE.INT4})
_LAST_WITHOUT_INT8_CONVOLUTIONS = (1, 6)


def code_type(node: ir.Node) -> ir.DataType | None:
    zero = input_at(node, 2)
    if zero is not None:
        return tensor.dtype if (tensor := stored_tensor(zero)) is not None else zero.dtype
    if node.op_type == "QuantizeLinear":
        return _TYPE(attribute(node, "output_dtype") or _TYPE.UINT8)
    source = required_inputs(node, 1)[0]
    producer = source.producer()
    return code_type(producer) if producer and producer.op_type == "QuantizeLinear" else source.dtype


def _is_symmetric(context: Context, node: ir.Node) -> bool:
    """Whether TensorRT takes the node's own parameters."""
    dtype, scale, zero = code_type(node), node.inputs[1], input_at(node, 2)
    if dtype not in _NATIVE:
        return False
    if zero is not None and ((offsets := context.constant(zero)) is None or offsets.any()):
        return False
    if attribute(node, "block_size") and dtype == _TYPE.INT4:  # a block's scale may be negative
        return stored_tensor(scale) is not None
    steps = context.constant(scale)
    return steps is not None and bool((steps > 0).all())


def _needs_missing_kernel(context: Context, dequantizer: ir.Node) -> bool:
    """What TensorRT-RTX parses, and then cannot build or run."""
    if context.flavour != "rtx":
        return False
    if code_type(dequantizer) == _TYPE.INT4:
        return not codes.runs_in_half(context, dequantizer.inputs[1])
    readers = {reader.op_type for reader in dequantizer.outputs[0].consumers()}
    return lacks_int8_convolutions(context) and not readers.isdisjoint({"Conv", "ConvTranspose"})


def lacks_int8_convolutions(context: Context) -> bool:
    return context.flavour == "rtx" and context.parser.tensorrt.release <= _LAST_WITHOUT_INT8_CONVOLUTIONS


def _is_float(node: ir.Node) -> bool:
    """Codes of a float type cannot be emulated, so the parser is their judge."""
    return (dtype := code_type(node)) is not None and dtype.is_floating_point()


def _is_foreign_quantizer(context: Context, node: ir.Node) -> bool:
    is_paired = all(
        reader.op_type == "DequantizeLinear" and not _is_foreign_dequantizer(context, reader)
        for reader in node.outputs[0].consumers()
    )
    return not _is_float(node) and not (is_paired and _is_symmetric(context, node))


def _is_foreign_dequantizer(context: Context, node: ir.Node) -> bool:
    source = required_inputs(node, 1)[0]
    # The parser gives a stored scalar a dimension first, and the builder allows nothing between it and a DQ.
    if (stored := stored_tensor(source)) is not None and not stored.shape.rank():
        return True
    producer = source.producer()
    is_direct = producer is None or producer.op_type in ("Constant", "QuantizeLinear")
    is_native = is_direct and _is_symmetric(context, node) and not _needs_missing_kernel(context, node)
    return not _is_float(node) and not is_native


def _spread(b: Builder, node: ir.Node, parameter: ir.Value) -> ir.Value:
    """A scale or zero point in a shape that broadcasts against the node's input."""
    x, axis, block = required_inputs(node, 1)[0], attribute(node, "axis", 1), attribute(node, "block_size")
    shape = static_shape(parameter)
    if shape in ((), (1,)):
        return b.Reshape(parameter, np.zeros(0, np.int64)) if shape else parameter
    if block:
        blocks = b.Div(b.arange(b.size(x, axis)), block)
        return b.Gather(parameter, blocks, axis=axis)
    trailing = -axis - 1 if axis < 0 else known_rank(x) - axis - 1
    return b.Reshape(parameter, [-1] + [1] * trailing) if trailing > 0 else parameter


def _parameters(b: Builder, node: ir.Node) -> tuple[ir.Value, ir.Value | None]:
    scale, zero = required_inputs(node, 2)[1], codes.zero_of(b, input_at(node, 2))
    return _spread(b, node, b.cast(scale, FLOAT)), None if zero is None else _spread(b, node, zero)


@_emulated_pair(*QUANTIZERS, when=_is_foreign_quantizer)
def quantize(node: ir.Node, b: Builder) -> ir.Value:
    dtype = code_type(node)
    if dtype is None:
        raise CannotRepairError("the type of its zero point is not known")
    scale, zero = _parameters(b, node)
    x = b.cast(required_inputs(node, 1)[0], FLOAT)
    steps = codes.steps_of(b, x, scale) if dtype.bitwidth <= 8 else b.Div(x, scale)
    return codes.to_codes(b, steps, zero, dtype)


def dequantized(node: ir.Node, b: Builder) -> ir.Value:
    x, scale = required_inputs(node, 2)
    dtype = _TYPE(attribute(node, "output_dtype") or scale.dtype or FLOAT)
    return b.cast(codes.dequantize(b, x, *_parameters(b, node)), dtype)


def _is_foreign_weight(context: Context, node: ir.Node) -> bool:
    return stored_tensor(node.inputs[0]) is not None and _is_foreign_dequantizer(context, node)


dequantize_weight = rewrite(
    *DEQUANTIZERS,
    name="quantized-weight",
    description="quantized weights and biases that TensorRT would refuse are stored as floats",
    when=_is_foreign_weight,
)(dequantized)
dequantize = _emulated_pair(*DEQUANTIZERS, when=_is_foreign_dequantizer)(dequantized)


@rewrite(
    "DynamicQuantizeLinear",
    name="dynamic-quantization",
    description="quantization to each tensor's own range is emulated",
    cost=SPEED_COST,
    when=always,
)
def dynamic_quantize(node: ir.Node, b: Builder) -> Sequence[ir.Value]:
    quantized, scale, zero = codes.quantize_dynamically(b, *required_inputs(node, 1))
    return quantized, scale, codes.as_integers(b, zero, _TYPE.UINT8)
