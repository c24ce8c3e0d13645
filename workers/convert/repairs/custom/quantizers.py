"""The quantizers that ModelOpt and Transformer Engine write in the domain `trt`, and 4-bit floats."""

from functools import partial

import numpy as np
import onnx_ir as ir

from farm.workers.convert.idioms import FLOAT
from farm.workers.convert.repairs.custom.definitions import defines
from farm.workers.convert.repairs.quantized import pairs
from farm.workers.convert.rewriting import Builder, Context
from farm.workers.convert.sizes import known_rank, known_type, reshape, sizes_of
from farm.workers.graph.nodes import attribute, input_at, required_inputs, static_shape, stored_tensor

_FP4, _FP8 = ir.DataType.FLOAT4E2M1, ir.DataType.FLOAT8E4M3FN
_FIRST_WITH_FP8, _FIRST_WITH_BLOCKS = 19, 21
_FIRST_CAPABILITY_WITH_FP4 = 100
_DYNAMIC_FP4 = "TRT_FP4DynamicQuantize"
_EMULATED = "farm.emulated_fp4"

_standard = partial(
    defines,
    name="standard-quantizer",
    description="TensorRT's own quantizers became ONNX's, which onnxruntime can run",
    is_native=lambda context, node: False,
)


def _has_fp4(context: Context, _: ir.Node) -> bool:
    return (context.task.target.capability or 0) >= _FIRST_CAPABILITY_WITH_FP4


_emulated = partial(
    defines,
    name="fp4-emulated",
    description="4-bit floats are emulated, since only Blackwell computes with them",
    cost="the weights take the memory of floats; a target of sm100 or later keeps them at 4 bits",
    opset=_FIRST_WITH_BLOCKS,
    is_native=_has_fp4,
)


def _is_of_fp4(context: Context, node: ir.Node) -> bool:
    """Whether it dequantizes 4-bit floats, or the scales of their blocks."""
    source = required_inputs(node, 1)[0]
    if (maker := source.producer()) and (maker.op_type == _DYNAMIC_FP4 or maker.meta.get(_EMULATED)):
        return True
    readers = (reader for reader, index in node.outputs[0].uses() if index == 1)
    if any(reader.op_type == "DequantizeLinear" and _is_of_fp4(context, reader) for reader in readers):
        return True
    return (tensor := stored_tensor(source)) is not None and tensor.dtype == _FP4


_emulated("DequantizeLinear", when=_is_of_fp4)(pairs.dequantized)


@_emulated(_DYNAMIC_FP4)
def quantize_to_fp4(node: ir.Node, b: Builder) -> list[ir.Value]:
    """The codes and each block's scale, both as floats. The node's input scales those scales."""
    given, overall = required_inputs(node, 2)
    axis, block = attribute(node, "axis", 1) % known_rank(given), attribute(node, "block_size", 16)
    sizes, overall = sizes_of(b, given), b.cast(overall, FLOAT)
    outer = [*sizes[:axis], sizes[axis] // block]
    blocks = reshape(b, b.cast(given, FLOAT), *outer, block, *sizes[axis + 1 :])
    wanted = b.Div(b.ReduceMax(b.Abs(blocks), [axis + 1]), b.Mul(overall, 6.0))
    scales = _rounded(b, wanted, mantissa=3, least=-6, most=448)
    steps = b.Mul(scales, overall)
    codes = _rounded(b, b.Div(blocks, b.Where(b.Greater(steps, 0), steps, 1)), mantissa=1, least=0, most=6)
    results = [reshape(b, codes, *sizes), reshape(b, scales, *outer, *sizes[axis + 1 :])]
    for value in results:
        maker = value.producer()
        assert maker is not None
        maker.meta[_EMULATED] = True
    return results


def _rounded(b: Builder, x: ir.Value, *, mantissa: int, least: int, most: float) -> ir.Value:
    """To the nearest float with these bits of mantissa, whose least exponent is `least`."""
    size, step = b.Abs(x), b.constant(2.0 ** (least - mantissa))
    for exponent in range(least + 1, int(np.log2(most)) + 1):
        step = b.Where(b.Less(size, 2.0**exponent), step, 2.0 ** (exponent - mantissa))
    return b.Clip(b.Mul(b.Round(b.Div(x, step)), step), -most, most)


def _standard_form(node: ir.Node, b: Builder, dtype: ir.DataType | None) -> ir.Value:
    x, scale = required_inputs(node, 2)
    settings = {name: attribute(node, name) for name in ("axis", "block_size")}
    zero = input_at(node, 2)
    if zero is None and dtype and (shape := static_shape(scale)) is not None:
        zero = b.constant(ir.tensor(np.zeros(shape, dtype.numpy())))
    if node.op_type.endswith("DequantizeLinear"):
        return b.DequantizeLinear(x, scale, zero, **settings)
    # TensorRT's take a scale of another type than the input's.
    return b.QuantizeLinear(b.cast(x, known_type(scale)), scale, zero, **settings)


@_standard("TRT_FP8QuantizeLinear", "TRT_FP8DequantizeLinear", opset=_FIRST_WITH_FP8)
def fp8_pair(node: ir.Node, b: Builder) -> ir.Value:
    return _standard_form(node, b, _FP8)


@_standard("TRT_INT4QuantizeLinear", "TRT_INT4DequantizeLinear", opset=_FIRST_WITH_BLOCKS)
def int4_pair(node: ir.Node, b: Builder) -> ir.Value:
    return _standard_form(node, b, ir.DataType.INT4 if node.op_type == "TRT_INT4QuantizeLinear" else None)


@_standard(
    "QuantizeLinear", "DequantizeLinear", opset=_FIRST_WITH_BLOCKS, when=lambda _, node: node.domain == "trt"
)
def pair(node: ir.Node, b: Builder) -> ir.Value:
    return _standard_form(node, b, None)
