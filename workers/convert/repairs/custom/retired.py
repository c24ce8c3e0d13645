"""Operators that ONNX had as experiments until opset 10, and that converters from Caffe and Core ML wrote."""

from functools import partial

import numpy as np
import onnx_ir as ir

from farm.workers.convert.repairs.custom.definitions import defines
from farm.workers.convert.rewriting import Builder, Context
from farm.workers.convert.sizes import known_rank, known_type, shape_from, size_along
from farm.workers.graph.nodes import attribute, required_inputs

_FIRST_WITH_STANDARD_MVN = 9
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


@_retired("ImageScaler")
def image_scaler(node: ir.Node, b: Builder) -> ir.Value:
    (x,), bias = required_inputs(node, 1), np.reshape(attribute(node, "bias", [0.0]), (-1, 1, 1))
    return b.Add(b.Mul(x, attribute(node, "scale", 1.0)), b.constant(bias, known_type(x)))


@_retired("Scale")
def scale(node: ir.Node, b: Builder) -> ir.Value:
    return b.Mul(node.inputs[0], attribute(node, "scale", 1.0))


@_retired("ScaledTanh")
def scaled_tanh(node: ir.Node, b: Builder) -> ir.Value:
    return b.Mul(b.Tanh(b.Mul(node.inputs[0], attribute(node, "beta"))), attribute(node, "alpha"))


@_retired("ParametricSoftplus")
def parametric_softplus(node: ir.Node, b: Builder) -> ir.Value:
    return b.Mul(b.Softplus(b.Mul(node.inputs[0], attribute(node, "beta"))), attribute(node, "alpha"))


@_retired("DynamicSlice")
def dynamic_slice(node: ir.Node, b: Builder) -> ir.Value:
    return b.Slice(*node.inputs)


def _is_the_experiment(context: Context, node: ir.Node) -> bool:
    return not node.domain and context.opset_as_read < _FIRST_WITH_STANDARD_MVN


@_retired("MeanVarianceNormalization", when=_is_the_experiment)
def normalize_images(node: ir.Node, b: Builder) -> ir.Value:
    """onnxruntime takes in the batch too, as the standard operator does."""
    (x,) = required_inputs(node, 1)
    axes = [axis for axis in range(known_rank(x)) if axis != 1 or attribute(node, "across_channels")]
    centred = b.Sub(x, b.ReduceMean(x, axes))
    deviation = b.Sqrt(b.ReduceMean(b.Mul(centred, centred), axes))
    return b.Div(centred, deviation) if attribute(node, "normalize_variance", 1) else centred
