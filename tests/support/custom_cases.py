"""Custom nodes in the forms that the corpus lacks, each with its results worked out in NumPy."""

from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx

from tests.support.repairs import text_task
from tests.support.tasks import make_task


@dataclass(frozen=True)
class CustomCase:
    graph: str
    shapes: dict  # "n" takes each batch size
    expected: Callable  # from the inputs to the outputs, in order
    opset: int = 17

    def feeds(self):
        random = np.random.default_rng(0)
        return [
            {
                name: _fill(random, name, [batch if size == "n" else size for size in shape])
                for name, shape in self.shapes.items()
            }
            for batch in (1, 3, 2)
        ]

    def task(self, folder):
        return text_task(folder, self.graph, self.feeds(), opset=self.opset)


def _fill(random, name, shape):
    if name == "boxes":
        low = random.uniform(-0.1, 0.4, [*shape[:-1], 2])
        return np.concatenate([low, low + random.uniform(0.4, 0.8, low.shape)], -1).astype("f")
    if name == "ids":
        return random.integers(0, 5, shape)
    return random.normal(size=shape).astype("f")


def _greedy(boxes, scores, most, limit, *, each=None, by_class=True, extra=0):
    """For one image: boxes are [anchors, classes, 4], and a score of -inf is no candidate."""

    def area(low, high):
        return np.prod(np.maximum(high - low + extra, 0))

    def overlap(one, other):
        shared = area(np.maximum(one[:2], other[:2]), np.minimum(one[2:], other[2:]))
        return shared / (area(one[:2], one[2:]) + area(other[:2], other[2:]) - shared)

    places = [(a, c) for c in range(scores.shape[1]) for a in np.argsort(-scores[:, c])[:each]]
    kept = []
    for place in sorted((p for p in places if scores[p] > -np.inf), key=lambda p: -scores[p]):
        rivals = (other for other in kept if other[1] == place[1] or not by_class)
        if all(overlap(boxes[place], boxes[other]) < limit for other in rivals):
            kept.append(place)
    return kept[:most]


def _rows(images, most, fill):
    return np.array([[*rows, *[fill] * (most - len(rows))] for rows in images])


def _detections(boxes, scores, most, limit, **options):
    """The count, boxes, scores, classes and anchors, with -1 for the last two where there is no box."""
    boxes = np.broadcast_to(boxes, (*scores.shape, 4))
    kept = [_greedy(*image, most, limit, **options) for image in zip(boxes, scores, strict=True)]
    return (
        np.array([[len(places)] for places in kept]),
        _rows([[boxes[n][p] for p in places] for n, places in enumerate(kept)], most, np.zeros(4)),
        _rows([[scores[n][p] for p in places] for n, places in enumerate(kept)], most, 0),
        *(_rows([[p[at] for p in places] for places in kept], most, -1) for at in (1, 0)),
    )


def _passing(scores, floor, background):
    return np.where((scores > floor) & (np.arange(scores.shape[2]) != background), scores, -np.inf)


def _efficient(deltas, scores, boxes):
    centres, sizes = (
        deltas[..., :2] * boxes[..., 2:] + boxes[..., :2],
        boxes[..., 2:] * np.exp(deltas[..., 2:]),
    )
    corners = np.concatenate([centres - sizes / 2, centres + sizes / 2], -1)[:, :, None]
    *found, classes, _ = _detections(
        corners, _passing(1 / (1 + np.exp(-scores)), 0.7, 0), 6, 0.1, by_class=False
    )
    return *found, np.maximum(classes, 0)


def _mmdeploy(boxes, scores):
    _, corners, kept, classes, anchors = _detections(boxes, _passing(scores, 0.6, 1), 5, 0.4, each=5)
    index = np.where(classes < 0, -1, classes * boxes.shape[1] + anchors)
    return np.concatenate([corners.clip(0, 1), kept[..., None]], -1), classes, index


def _normalized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def _bags(table, ids):
    return [np.stack([table[ids[:2]].mean(0), np.zeros(3), table[ids[2:]].mean(0)])]


def _shifted_by_a_pixel(x, w):
    """Every tap is moved one column to the right."""
    padded = np.pad(x, [(0, 0), (0, 0), (0, 0), (0, 1)])[..., 1:]
    windows = np.lib.stride_tricks.sliding_window_view(padded, (2, 2), (2, 3))[:, :, ::2, ::2]
    return [np.einsum("nchwij,ocij->nohw", windows, w)]


def _to_fp4(x):
    blocks = x.reshape(len(x), -1, 16)
    steps = (np.abs(blocks).max(-1, keepdims=True) / (6 * 0.125)).astype(ml_dtypes.float8_e4m3fn).astype(
        "f"
    ) * 0.125
    return [((blocks / steps).astype(ml_dtypes.float4_e2m1fn).astype("f") * steps).reshape(x.shape)]


CUSTOM_CASES = {
    "efficient-nms-that-decodes": CustomCase(
        """(float[n,14,4] deltas, float[n,14,3] scores, float[1,14,4] boxes)
            => (int32[n,1] count, float[n,6,4] corners, float[n,6] kept, int32[n,6] classes) {
            count, corners, kept, classes = EfficientNMS_TRT<score_threshold=0.7, iou_threshold=0.1,
                box_coding=1,
                max_output_boxes=6, background_class=[0], score_activation=1, class_agnostic=1>(deltas,
                    scores, boxes) }""",
        {"deltas": ("n", 14, 4), "scores": ("n", 14, 3), "boxes": (1, 14, 4)},
        _efficient,
    ),
    "mmdeploy-nms-with-boxes-by-class": CustomCase(
        """(float[n,12,3,4] boxes, float[n,12,3] scores)
            => (float[n,5,5] dets, int32[n,5] labels, int32[n,5] index) {
            dets, labels, index = custom.TRTBatchedNMS<background_label_id=1, num_classes=3, topk=5,
                keep_topk=5,
                score_threshold=0.6, iou_threshold=0.4, is_normalized=1, clip_boxes=1,
                    return_index=1>(boxes, scores) }""",
        {"boxes": ("n", 12, 3, 4), "scores": ("n", 12, 3)},
        _mmdeploy,
    ),
    "tensorrt-batched-nms-in-pixels": CustomCase(
        """(float[n,12,1,4] boxes, float[n,12,2] scores)
            => (int32[n,1] count, float[n,7,4] corners, float[n,7] kept, float[n,7] classes) {
            count, corners, kept, classes = BatchedNMSDynamic_TRT<shareLocation=1, backgroundLabelId=-1,
                numClasses=2,
                topK=12, keepTopK=7, scoreThreshold=0.1, iouThreshold=0.7, isNormalized=0,
                    clipBoxes=0>(boxes, scores) }""",
        {"boxes": ("n", 12, 1, 4), "scores": ("n", 12, 2)},
        lambda boxes, scores: _detections(boxes, _passing(scores, 0.1, -1), 7, 0.7, extra=1)[:4],
    ),
    "aten-cumsum-of-flags": CustomCase(
        """(float[n,600] x) => (int64[n,600] y) <float none = {0}> {
            above = Greater(x, none)  flags = Cast<to=2>(above)
            y = ATen<operator="cumsum", dim=1>(flags) }""",
        {"x": ("n", 600)},
        lambda x: [np.cumsum(x > 0, axis=1)],
    ),
    "instance-norm-with-a-leaky-relu": CustomCase(
        """(float[n,2,5,3] x) => (float[n,2,5,3] y) {
            y = InstanceNormalization_TRT<epsilon=1e-5, scales=[2.0, 2.0], bias=[0.5, 0.5], relu=1,
                alpha=0.1>(x) }""",
        {"x": ("n", 2, 5, 3)},
        lambda x: [np.maximum(y := 2 * _normalized(x, (2, 3)) + 0.5, 0.1 * y)],
    ),
    "deformable-convolution": CustomCase(
        """(float[n,2,6,6] x, float[3,2,2,2] w) => (float[n,3,3,3] y)
            <float[8,1,1] right = {0, 1, 0, 1, 0, 1, 0, 1}, int64[3] grid = {8, 3, 3}> {
            batch = Shape<end=1>(x)  size = Concat<axis=0>(batch, grid)  offsets = Expand(right, size)
            y = custom.MMCVDeformConv2d<stride=[2,2], padding=[0,0], dilation=[1,1], groups=1,
                deform_groups=1>(x, offsets, w) }""",
        {"x": ("n", 2, 6, 6), "w": (3, 2, 2, 2)},
        _shifted_by_a_pixel,
    ),
    "aten-one-after-another": CustomCase(
        """(float[n,4,6] x) => (float[n,4,2,3] y) <int64[1] by = {2}, int64[1] last = {-1}> {
            g = ATen<operator="group_norm", num_groups=2, eps=1e-5>(x)  r = ATen<operator="roll">(g, by, last)
            t = ATen<operator="triu">(r)  y = ATen<operator="unfold", dimension=2, size=3, step=2>(t) }""",
        {"x": ("n", 4, 6)},
        lambda x: [
            np.triu(np.roll(_normalized(x.reshape(-1, 2, 12), 2).reshape(x.shape), 2, -1))[
                ..., [[0, 1, 2], [2, 3, 4]]
            ]
        ],
        opset=11,
    ),
    "aten-embedding-bag": CustomCase(
        """(float[5,3] table, int64[6] ids) => (float[3,3] y) <int64[3] offsets = {0, 2, 2}> {
            y, a, b, c = ATen<operator="embedding_bag", scale_grad_by_freq=0, mode=1, sparse=0,
                include_last_offset=0>(table, ids, offsets) }""",
        {"table": (5, 3), "ids": (6,)},
        _bags,
    ),
    "inverse-in-a-loop": CustomCase(
        '(float[n,9,9] x) => (float[n,9,9] y) { y = ATen<operator="inverse">(x) }',
        {"x": ("n", 9, 9)},
        lambda x: [np.linalg.inv(x)],
    ),
    "activations-in-fp4": CustomCase(
        """(float[n,32] x) => (float[n,32] y) <float overall = {0.125}> {
            codes, scales = custom.TRT_FP4DynamicQuantize<axis=-1, block_size=16, scale_type=17>(x, overall)
            steps = DequantizeLinear(scales, overall)
                y = DequantizeLinear<axis=-1, block_size=16>(codes, steps) }""",
        {"x": ("n", 32)},
        _to_fp4,
        opset=21,
    ),
    "aten-sum-in-floats-and-triangle-by-size": CustomCase(
        """(int64[n,4] ids) => (float[n,4] y) <int64 axis = {1}, int64 as_float = {6}, int64 two = {2}> {
            s = ATen<operator="cumsum">(ids, axis, as_float)  k = CastLike(two, s)  half = Div(s, k)
            size = Size(ids)  rest = Div(size, two)  y = ATen<operator="tril">(half, rest) }""",
        {"ids": ("n", 4)},
        lambda ids: [np.tril(ids.cumsum(1) / 2, ids.size // 2)],
    ),
    "settings-written-as-lists": CustomCase(
        """(float[n,4,6] x) => (float[n,4,6] y) {
            y = GroupNormalizationPlugin<num_groups=[2], eps=[1e-5]>(x) }""",
        {"x": ("n", 4, 6)},
        lambda x: [_normalized(x.reshape(-1, 2, 12), 2).reshape(x.shape)],
    ),
    "batch-norm-of-mxnet": CustomCase(
        """(float[n,2,3] x) => (float[n,2,3] y) <float[2] k = {1, 4}, float[2,3] m = {1, 4, 1, 4, 4, 9}> {
            t = BatchNormalization<spatial=0, epsilon=0.0>(x, k, k, k, k)
            y = BatchNormalization<spatial=0, epsilon=0.0>(t, m, m, m, m) }""",
        {"x": ("n", 2, 3)},
        lambda x: [
            ((x - [[1], [4]]) * [[1], [2]] + [[1], [4]] - (m := np.array([[1, 4, 1], [4, 4, 9]]))) * m**0.5
            + m
        ],
        opset=7,
    ),
    "opset-6-with-a-dynamic-batch": CustomCase(
        """(float[n,3,4] x, float[3] k) => (float[n,3,4] y) {
            s = Mul<broadcast=1, axis=1>(x, k)  p = PRelu(s, k)  y = Add<broadcast=1>(p, x) }""",
        {"x": ("n", 3, 4), "k": (3,)},
        lambda x, k: [np.where((s := x * k[:, None]) > 0, s, s * k[:, None]) + x],
        opset=6,
    ),
}


def fp4_weights_task(folder, target="rtx"):
    """NVFP4 as ModelOpt writes it, and the weights that it stands for."""
    random = np.random.default_rng(0)
    codes = random.uniform(-6, 6, (32, 16)).astype(ml_dtypes.float4_e2m1fn)
    scales = random.uniform(1, 9, (2, 16)).astype(ml_dtypes.float8_e4m3fn)
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 21, "trt": 1]> model (float[n,32] x) => (float[n,16] y)
        <float overall = {0.25}> { steps = trt.DequantizeLinear(scales, overall)
            w = trt.DequantizeLinear<axis=0, block_size=16>(codes, steps)  y = MatMul(x, w) }"""
    )
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (codes, scales), ("codes", "scales")))
    onnx.save(model, folder / "model.onnx")
    samples = [folder / f"{rows}.npz" for rows in (1, 5)]
    for path in samples:
        np.savez(path, x=random.normal(size=(int(path.stem), 32)).astype("f"))
    weights = codes.astype("f") * np.repeat(scales.astype("f") * 0.25, 16, axis=0)
    return make_task(folder / "build", folder / "model.onnx", samples, target), weights
