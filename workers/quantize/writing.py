"""Put Q/DQ nodes on the two factors of a layer, which is where TensorRT fuses them."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np
import onnx_ir as ir

from farm.workers.convert.builder import Builder
from farm.workers.graph.nodes import attribute, input_at, required_inputs
from farm.workers.quantize.layers import Layer, Source
from farm.workers.quantize.scales import Format, Scaling, quantize_weights

Scalings = Mapping[Source, Scaling]


def write_quantized(layers: Iterable[Layer], scalings: Scalings, format_: Format) -> None:
    """Layers that read one tensor share its quantizer, so that TensorRT can still merge them."""
    inputs: dict[Source, ir.Value] = {}
    for layer in layers:
        b, scaling = layer.context.builder(layer.node), scalings[layer.source]
        if layer.source not in inputs:
            inputs[layer.source] = _rounded_input(b, layer, scaling, format_)
        b.replace(layer.node, [_product(b, layer, inputs[layer.source], scaling, format_, as_codes=True)])


def quantized_alone(scalings: Scalings, format_: Format, b: Builder, layer: Layer) -> ir.Value:
    scaling = scalings[layer.source]
    return _product(b, layer, _rounded_input(b, layer, scaling, format_), scaling, format_, as_codes=False)


def write_switches(layers: Iterable[Layer], lowered: Callable[[Builder, Layer], ir.Value]) -> dict[str, str]:
    """Each layer is `lowered` only while a new input is true. Returns the inputs' names, by layer."""
    switches = {}
    for layer in layers:
        node = layer.node
        b, on, off = (layer.context.builder(node) for _ in range(3))
        switch = b.parameter(ir.DataType.BOOL, ())
        layer.context.model.graph.inputs.append(switch)
        switches[layer.name] = switch.name or ""
        bodies = on.body([], [lowered(on, layer)]), off.body([], off.again(node, *node.inputs))
        for body in bodies:
            body.outputs[0].dtype, body.outputs[0].shape = ir.DataType.FLOAT, None
        b.replace(node, [b.If(switch, then_branch=bodies[0], else_branch=bodies[1])])
    return switches


def _rounded_input(b: Builder, layer: Layer, scaling: Scaling, format_: Format) -> ir.Value:
    x = required_inputs(layer.node, 1)[0]
    if scaling.shift.any():
        x = b.Sub(x, scaling.shift)
    if (scaling.factors != 1).any():
        x = b.Mul(x, (1 / scaling.factors).reshape(-1, *[1] * layer.window_rank))
    step, zero = b.constant(np.float32(scaling.step)), b.constant(np.zeros((), format_.dtype.numpy()))
    return b.DequantizeLinear(b.QuantizeLinear(x, step, zero), step, zero)


def _product(
    b: Builder, layer: Layer, x: ir.Value, scaling: Scaling, format_: Format, *, as_codes: bool
) -> ir.Value:
    node, found = layer.node, quantize_weights(layer, scaling, format_)
    if as_codes:
        zeros = np.zeros(found.steps.shape, found.codes.dtype)
        weights = b.DequantizeLinear(layer.laid_out(found.codes), found.steps, zeros, axis=layer.output_axis)
    else:  # the same numbers, which onnxruntime then need not work out in each run
        steps = found.steps.reshape(*found.codes.shape[:2], 1, 1)
        weights = b.constant(layer.laid_out(found.codes.astype(np.float32) * steps))
    own = input_at(node, 2)
    if layer.is_convolution:
        bias = layer.context.constant(own)
        return b.again(node, x, weights, found.bias if bias is None else found.bias + bias)[0]
    return b.Add(b.again(node, x, weights, own)[0], found.bias * np.float32(attribute(node, "alpha", 1)))
