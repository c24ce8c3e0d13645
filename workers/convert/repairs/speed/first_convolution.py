"""Tensor cores are slow on an image's three channels. With a stride of 2, each 2x2 block can be one pixel."""

import numpy as np
import onnx_ir as ir

from farm.workers.convert.repairs.precision.slots import HALVES
from farm.workers.convert.rewriting import Builder, Replacement, rewrite
from farm.workers.graph.nodes import attribute, input_at, rank_of, required_inputs, size_of, stored_tensor

_CHANNELS = 3


def _reads_an_image(node: ir.Node) -> bool:
    x = node.inputs[0]
    return (
        x is not None
        and x.dtype in HALVES
        and (rank_of(x), size_of(x, 1)) == (4, _CHANNELS)
        and list(attribute(node, "strides", ())) == [2, 2]
        and list(attribute(node, "dilations", (1, 1))) == [1, 1]
        and attribute(node, "group", 1) == 1
        and attribute(node, "auto_pad", "NOTSET") == "NOTSET"
    )


@rewrite(
    "Conv",
    name="faster-convolution",
    description="a strided convolution of three channels reads its image in blocks of 2x2",
    when=lambda _, node: _reads_an_image(node),
)
def convolve_blocks(node: ir.Node, b: Builder) -> Replacement:
    x, weights = required_inputs(node, 2)
    stored, pads = stored_tensor(weights), list(attribute(node, "pads", (0,) * 4))
    if stored is None:
        return None
    kernel, ends = stored.numpy(), []
    for axis in (2, 3):
        size, width, before = size_of(x, axis), kernel.shape[axis], pads[axis - 2]
        if size is None or width < 3:
            return None
        steps = (size + before + pads[axis] - width) // 2
        ends.append(2 * steps + width + width % 2 - size - before)
    if min(ends) < 0:
        return None
    kernel = np.pad(kernel, [(0, 0), (0, 1), *((0, width % 2) for width in kernel.shape[2:])])
    filters, channels, height, width = kernel.shape
    # SpaceToDepth orders its channels by the row in the block, the column, and then the old channel.
    blocks = kernel.reshape(filters, channels, height // 2, 2, width // 2, 2).transpose(0, 3, 5, 1, 2, 4)
    image = b.SpaceToDepth(b.Pad(x, [0, 0, *pads[:2], 0, 1, *ends]), blocksize=2)
    return b.Conv(image, blocks.reshape(filters, -1, height // 2, width // 2), input_at(node, 2))
