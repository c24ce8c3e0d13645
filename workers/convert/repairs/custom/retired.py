"""Operators that ONNX had as experiments until opset 10, and that converters from Caffe and Core ML wrote."""

from functools import partial

import numpy as np
import onnx_ir as ir

from farm.workers.convert.repairs.custom.definitions import defines
from farm.workers.convert.rewriting import Builder
from farm.workers.convert.sizes import known_type, shape_from, size_along
from farm.workers.graph.nodes import attribute, required_inputs

_FIRST_WITHOUT = 10
_retired = partial(
    defines,
    name="retired-operator",
    description="an operator that ONNX has dropped is written out",
    when=lambda _, node: not node.domain,
)


@_retired("Affine")
def affine(node: ir.Node, b: Builder) -> ir.Value:
    return b.Add(b.Mul(node.inputs[0], attribute(node, "alpha", 1.0)), attribute(node, "beta", 0.0))


@_retired("Crop")
def crop(node: ir.Node, b: Builder) -> ir.Value:
    """To `scale` rows and columns if it has that, and else up to the far borders."""
    (x,), (left, top, right, bottom) = required_inputs(node, 1), attribute(node, "border")
    if kept := attribute(node, "scale"):
        return b.Slice(x, [top, left], [top + kept[0], left + kept[1]], [2, 3])
    return b.Slice(
        x, [top, left], shape_from(b, size_along(b, x, 2) - bottom, size_along(b, x, 3) - right), [2, 3]
    )


# TensorRT takes it, and so does onnxruntime as long as the opset is not raised.
@_retired("ImageScaler", when=lambda context, _: context.opset >= _FIRST_WITHOUT)
def image_scaler(node: ir.Node, b: Builder) -> ir.Value:
    (x,), bias = required_inputs(node, 1), np.reshape(attribute(node, "bias", [0.0]), (-1, 1, 1))
    return b.Add(b.Mul(x, attribute(node, "scale", 1.0)), b.constant(bias, known_type(x)))
