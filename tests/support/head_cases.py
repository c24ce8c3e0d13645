"""The plugins inside a detector's heads, each with its results worked out one element at a time."""

import itertools
import math

import numpy as np

from tests.support.custom_cases import CustomCase

_LEVELS, _STARTS = ((3, 4), (2, 2)), (0, 12)
_BOXES = [[0, 1, 2, 6, 5], [0, 2, 1, 14, 13], [0, 3, 4, 9, 15]]


def _between_pixels(image, row, column):
    """Zeros lie around the image."""
    total = np.zeros(image.shape[2:])
    for y, x in itertools.product(range(image.shape[0]), range(image.shape[1])):
        total += image[y, x] * max(1 - abs(row - y), 0) * max(1 - abs(column - x), 0)
    return total


def _attended(values, places, weights):
    found = np.zeros((*weights.shape[:3], values.shape[3]))
    for image, query, head, level, point in np.ndindex(weights.shape):
        (height, width), start = _LEVELS[level], _STARTS[level]
        pixels = values[image, start : start + height * width, head].reshape(height, width, -1)
        x, y = places[image, query, head, level, point] * 0.4 + 0.5
        sample = _between_pixels(pixels, y * height - 0.5, x * width - 0.5)
        found[image, query, head] += sample * weights[image, query, head, level, point]
    return found


def _deformable_attention(operator, shape, expected):
    return CustomCase(
        f"""(float[n,16,2,3] values, float[n,5,2,2,3,2] places, float[n,5,2,2,3] weights)
            => (float[{shape}] y) <int32[2,2] shapes = {{3, 4, 2, 2}}, int32[2] starts = {{0, 12}},
            float k = {{0.4}}, float half = {{0.5}}> {{
            near = Mul(places, k)  centred = Add(near, half)
            y = custom.{operator}(values, shapes, starts, centred, weights) }}""",
        {"values": ("n", 16, 2, 3), "places": ("n", 5, 2, 2, 3, 2), "weights": ("n", 5, 2, 2, 3)},
        expected,
    )


def _pooled_by_level(fine, coarse):
    found = np.zeros((len(_BOXES), 3, 2, 2))
    for number, (_, left, top, right, bottom) in enumerate(_BOXES):
        level = min(max(int(math.log2(math.sqrt((right - left) * (bottom - top)) / 4)), 0), 1)
        image, stride = (fine, coarse)[level][0].transpose(1, 2, 0), 2**level
        for y, x in np.ndindex(4, 4):
            row, column = top + (bottom - top) * (y + 0.5) / 4, left + (right - left) * (x + 0.5) / 4
            found[number, :, y // 2, x // 2] += (
                _between_pixels(image, row / stride - 0.5, column / stride - 0.5) / 4
            )
    return [found]


def _priors(x, anchors):
    pixels = np.ndindex(x.shape)
    return [np.concatenate([anchors + np.tile([column * 8, row * 4], 2) for row, column in pixels])]


HEAD_CASES = {
    "deformable-attention": _deformable_attention(
        "MultiscaleDeformableAttnPlugin_TRT", "n,5,2,3", lambda **feed: [_attended(**feed)]
    ),
    "deformable-attention-of-mmdeploy": _deformable_attention(
        "MMCVMultiScaleDeformableAttention", "n,5,6", lambda **feed: [_attended(**feed).reshape(-1, 5, 6)]
    ),
    "roi-align-by-level": CustomCase(
        f"""(float[1,3,16,16] fine, float[1,3,8,8] coarse) => (float[3,3,2,2] y)
            <float[3,5] rows = {{{", ".join(map(str, np.ravel(_BOXES)))}}}> {{
            y = custom.MMCVMultiLevelRoiAlign<output_height=2, output_width=2, pool_mode=1, sampling_ratio=2,
                finest_scale=4, featmap_strides=[1.0, 2.0], aligned=1>(rows, fine, coarse) }}""",
        {"fine": (1, 3, 16, 16), "coarse": (1, 3, 8, 8)},
        _pooled_by_level,
    ),
    "grid-priors": CustomCase(
        """(float[n,5] x, float[3,4] anchors) => (float[?,4] y) {
            h = Shape<end=1>(x)  w = Shape<start=1>(x)
            rows = ConstantOfShape(h)  columns = ConstantOfShape(w)
            y = custom.GridPriorsTRT<stride_h=4, stride_w=8>(anchors, rows, columns) }""",
        {"x": ("n", 5), "anchors": (3, 4)},
        _priors,
    ),
    "gather-of-the-best": CustomCase(
        "(float[n,5,4] x, int64[n,3] ids) => (float[n,3,4] y) { y = custom.GatherTopk(x, ids) }",
        {"x": ("n", 5, 4), "ids": ("n", 3)},
        lambda x, ids: [x[np.arange(len(x))[:, None], ids]],
    ),
}
