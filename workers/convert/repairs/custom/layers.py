"""Plugins of TensorRT, MMCV and MMDeploy that are one layer of a network."""

import numpy as np
import onnx_ir as ir

from farm.workers.convert.idioms import FLOAT
from farm.workers.convert.repairs.custom.definitions import defines, setting
from farm.workers.convert.rewriting import Builder, CannotRepairError
from farm.workers.convert.sizes import known_rank, known_type, with_trailing
from farm.workers.graph.nodes import attribute, input_at, rank_of, required_inputs

_FIRST_WITH_DEFORM_CONV = 19
FIRST_WITH_VOLUMES = 20  # in GridSample


@defines(
    "MMCVDeformConv2d", "MMCVModulatedDeformConv2d", "ModulatedDeformConv2d", opset=_FIRST_WITH_DEFORM_CONV
)
def deformable_convolution(node: ir.Node, b: Builder) -> ir.Value:
    x, offsets, *rest = required_inputs(node, 5)
    mask = rest.pop(0) if "Modulated" in node.op_type else None
    weights, bias = rest[0], rest[1] if len(rest) > 1 else None

    def pair(name: str, default: int) -> list[int]:
        return list(np.broadcast_to(attribute(node, name, default), 2))

    return b.DeformConv(
        *(x, weights, offsets, bias, mask),
        strides=pair("stride", 1),
        pads=pair("padding", 0) * 2,
        dilations=pair("dilation", 1),
        group=setting(node, "groups", setting(node, "group", 1)),
        offset_group=setting(node, "deform_groups", setting(node, "deformable_group", 1)),
    )


def sample_grid(b: Builder, x: ir.Value, grid: ir.Value, mode: int, padding: int, corners: int) -> ir.Value:
    """The modes are numbered as in PyTorch."""
    if mode not in range(3) or padding not in range(3):
        raise CannotRepairError(f"it has an unknown interpolation ({mode}) or padding ({padding})")
    names = ("linear", "nearest", "cubic")
    return b.GridSample(
        x,
        grid,
        mode=names[mode] if mode else None,  # older parsers misread the default's name
        padding_mode=("zeros", "border", "reflection")[padding],
        align_corners=corners,
    )


@defines("grid_sampler", opset=FIRST_WITH_VOLUMES)
def grid_sampler(node: ir.Node, b: Builder) -> ir.Value:
    x, grid = required_inputs(node, 2)
    mode, padding, corners = (
        setting(node, name, 0) for name in ("interpolation_mode", "padding_mode", "align_corners")
    )
    return sample_grid(b, x, grid, mode, padding, corners)


@defines("TRTInstanceNormalization", "MMCVInstanceNormalization", "InstanceNormalization_TRT")
def instance_norm(node: ir.Node, b: Builder) -> ir.Value:
    """TensorRT's own plugin has its weights as attributes, and may end in a leaky ReLU."""
    x, *weights = required_inputs(node, 3)
    for name in () if weights else ("scales", "bias"):
        given = attribute(node, name)
        weights.append(b.constant(given.numpy() if hasattr(given, "numpy") else given, known_type(x)))
    y = b.InstanceNormalization(x, *weights, epsilon=setting(node, "epsilon", 1e-5))
    return b.LeakyRelu(y, alpha=setting(node, "alpha", 0.0)) if setting(node, "relu") else y


def normalize_groups(
    b: Builder, x: ir.Value, groups: int, epsilon: float, scale: ir.Value | None, shift: ir.Value | None
) -> ir.Value:
    ones, zeros = np.ones(groups, np.float32), np.zeros(groups, np.float32)
    grouped = b.Reshape(b.cast(x, FLOAT), [0, groups, -1])
    y = b.Reshape(b.InstanceNormalization(grouped, ones, zeros, epsilon=epsilon), b.Shape(x))
    for operator, weights in (("Mul", scale), ("Add", shift)):
        if weights is not None:
            weights = weights if rank_of(weights) == 1 else b.Reshape(weights, [-1])
            y = b.op(operator, y, with_trailing(b, b.cast(weights, FLOAT), known_rank(x) - 2))
    y = b.cast(y, known_type(x))
    y.shape = x.shape
    return y


@defines("GroupNormalizationPlugin")
def group_norm(node: ir.Node, b: Builder) -> ir.Value:
    (x,), groups = required_inputs(node, 1), setting(node, "num_groups", 1)
    return normalize_groups(b, x, groups, setting(node, "eps", 1e-5), input_at(node, 1), input_at(node, 2))
