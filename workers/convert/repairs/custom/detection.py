"""The plugins that end a detector. Each gives a fixed number of the best boxes that do not overlap.

Their meaning is that of plugin/efficientNMSPlugin and plugin/batchedNMSPlugin in github.com/NVIDIA/TensorRT,
and of csrc/mmdeploy/backend_ops/tensorrt/batched_nms in github.com/open-mmlab/mmdeploy.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from farm.workers.convert.idioms import FLOAT, INT32, INT64, any_of, repeat_while
from farm.workers.convert.repairs.custom.definitions import defines, setting
from farm.workers.convert.repairs.operators.suppression import overlap_of
from farm.workers.convert.rewriting import Builder, CannotRepairError
from farm.workers.convert.sizes import Size, expand, known_type, positions, reshape, size_along, sizes_of
from farm.workers.graph.nodes import input_at, rank_of, required_inputs, size_of

_EFFICIENT_CANDIDATES = 5000
_suppression = partial(
    defines, cost="a loop, with one iteration for each box that is kept in the fullest image"
)

Edges = Sequence[ir.Value]  # the two low edges of each box, then the two high ones


@dataclass(frozen=True)
class _Boxes:
    """Each is [batch, boxes], and `corners` has a last axis of 4. A score of -inf marks no box."""

    corners: ir.Value
    scores: ir.Value
    classes: ir.Value
    anchors: ir.Value


@_suppression("EfficientNMS_TRT")
def efficient_nms(node: ir.Node, b: Builder) -> list[ir.Value]:
    given, logits = required_inputs(node, 2)
    scores, floor = _scores(b, logits), setting(node, "score_threshold", 0.5)
    if setting(node, "score_activation"):
        with np.errstate(divide="ignore"):
            floor = float(np.log(np.float64(max(floor, 0))) - np.log(np.float64(max(1 - floor, 0))))
    batch, anchors, classes = sizes_of(b, scores, 3)
    scores = _open(b, scores, b.GreaterOrEqual(scores, floor), setting(node, "background_class", -1))
    total = anchors * classes
    best, places = b.multi(
        "TopK", 2, reshape(b, scores, batch, total), total.at_most(_EFFICIENT_CANDIDATES).vector()
    )
    anchor = b.Div(places, classes.scalar())
    found = _candidates(
        b, _decoded(b, node, given), best, b.Sub(places, b.Mul(anchor, classes.scalar())), anchor
    )
    limit = setting(node, "iou_threshold", 0.5)

    def overlaps(b: Builder, one: Edges, other: Edges) -> ir.Value:
        return b.GreaterOrEqual(overlap_of(b, _ordered(b, one), _ordered(b, other)), limit)

    most, by_class = setting(node, "max_output_boxes", 100), not setting(node, "class_agnostic")
    kept, is_kept = _keep(b, found, most, overlaps, by_class=by_class)
    scores = b.Sigmoid(kept.scores) if setting(node, "score_activation") else kept.scores
    return [
        b.ReduceSum(b.cast(is_kept, INT32), [1]),
        b.cast(b.Where(b.Unsqueeze(is_kept, [2]), kept.corners, 0), known_type(given)),
        b.cast(b.Where(is_kept, scores, 0), known_type(given)),
        b.cast(b.Where(is_kept, kept.classes, 0), INT32),
    ]


@_suppression("TRTBatchedNMS")
def mmdeploy_batched_nms(node: ir.Node, b: Builder) -> list[ir.Value]:
    names = ("background_label_id", "topk", "keep_topk", "score_threshold", "iou_threshold", "clip_boxes")
    kept, is_kept = _batched(b, node, names, overlap_of)
    boxes = required_inputs(node, 1)[0]
    rows = b.Concat(kept.corners, b.Unsqueeze(kept.scores, [2]), axis=2)
    # Where each class has boxes of its own, they are numbered class by class.
    is_shared = b.Equal(size_along(b, boxes, 2).scalar(), 1)
    index = b.Add(kept.anchors, b.Where(is_shared, 0, b.Mul(kept.classes, size_along(b, boxes, 1).scalar())))
    return [
        b.cast(rows, known_type(boxes)),
        *(b.cast(b.Where(is_kept, v, -1), INT32) for v in (kept.classes, index)),
    ]


@_suppression("BatchedNMS_TRT", "BatchedNMSDynamic_TRT")
def batched_nms(node: ir.Node, b: Builder) -> list[ir.Value]:
    # Boxes in pixels include their last row and column.
    extra = float(not setting(node, "isNormalized", 1) and setting(node, "caffeSemantics", 1))

    def overlap(b: Builder, one: Edges, other: Edges) -> ir.Value:
        grown = (
            [*box[:2], *(b.Add(edge, extra) for edge in box[2:])]
            for box in (_ordered(b, one), _ordered(b, other))
        )
        return overlap_of(b, *grown)

    names = ("backgroundLabelId", "topK", "keepTopK", "scoreThreshold", "iouThreshold", "clipBoxes")
    kept, is_kept = _batched(b, node, names, overlap)
    floats = (kept.corners, kept.scores, b.Where(is_kept, kept.classes, -1))
    dtype = known_type(required_inputs(node, 1)[0])
    return [b.ReduceSum(b.cast(is_kept, INT32), [1]), *(b.cast(value, dtype) for value in floats)]


def _batched(
    b: Builder, node: ir.Node, names: Sequence[str], overlap: Callable[[Builder, Edges, Edges], ir.Value]
) -> tuple[_Boxes, ir.Value]:
    """Only the best few of each class take part. A place with no box has zeros for its corners and score."""
    background, each, most, floor, limit, clips = map(setting, [node] * 6, names, (0, 0, 0, 0.0, 0.0, 1))
    if most <= 0:
        raise CannotRepairError(f"its {names[2]} is {most}, and must be the number of boxes that it gives")
    boxes, given = required_inputs(node, 2)
    scores = _scores(b, given)
    batch, anchors, classes = sizes_of(b, scores, 3)
    count = anchors.at_most(each) if each > 0 else anchors
    by_class = b.Transpose(_open(b, scores, b.Greater(scores, floor), background), perm=[0, 2, 1])
    best, places = b.multi("TopK", 2, by_class, count.vector())
    labels = expand(b, positions(classes, 1), batch, classes, count)
    best, labels, places = (reshape(b, value, batch, classes * count) for value in (best, labels, places))
    found = _candidates(b, b.cast(boxes, FLOAT), best, labels, places)
    kept, is_kept = _keep(b, found, most, lambda b, one, other: b.Greater(overlap(b, one, other), limit))
    corners = b.Where(b.Unsqueeze(is_kept, [2]), b.Clip(kept.corners, 0, 1) if clips else kept.corners, 0)
    return _Boxes(corners, b.Where(is_kept, kept.scores, 0), kept.classes, kept.anchors), is_kept


def _scores(b: Builder, given: ir.Value) -> ir.Value:
    """As [batch, anchors, classes]. They may come with a fourth axis of size 1."""
    if rank_of(given) == 4:
        given = b.Squeeze(given, [3 if size_of(given, 3) == 1 else 2])
    return b.cast(given, FLOAT)


def _open(b: Builder, scores: ir.Value, passes: ir.Value, background: int) -> ir.Value:
    if background >= 0:
        passes = b.And(passes, b.Not(b.Equal(positions(size_along(b, scores, 2)), background)))
    return b.Where(passes, scores, -np.inf)


def _decoded(b: Builder, node: ir.Node, given: ir.Value) -> ir.Value:
    """Corners, as [batch, anchors, 1 or classes, 4]."""
    boxes = b.cast(given if rank_of(given) == 4 else b.Unsqueeze(given, [2]), FLOAT)
    is_centred = setting(node, "box_coding")

    def halves(value: ir.Value) -> list[ir.Value]:
        return [b.Slice(value, [start], [start + 2], [3]) for start in (0, 2)]

    first, second = halves(boxes)
    if (anchors := input_at(node, 2)) is not None:
        one, two = halves(b.Unsqueeze(b.cast(anchors, FLOAT), [2]))
        if is_centred:
            first, second = b.Add(b.Mul(first, two), one), b.Mul(two, b.Exp(second))
        else:
            first, second = (b.Add(b.op(end, first, second), b.op(end, one, two)) for end in ("Min", "Max"))
    if is_centred:
        first, second = b.Sub(first, b.Mul(second, 0.5)), b.Add(first, b.Mul(second, 0.5))
    return b.Concat(first, second, axis=3)


def _candidates(
    b: Builder, boxes: ir.Value, scores: ir.Value, classes: ir.Value, anchors: ir.Value
) -> _Boxes:
    batch, count, kinds, _ = sizes_of(b, boxes, 4)
    rows = b.Add(b.Mul(anchors, kinds.scalar()), b.Min(classes, (kinds - 1).scalar()))
    corners = _rows(b, reshape(b, boxes, batch, count * kinds, 4), rows)
    return _Boxes(corners, scores, classes, anchors)


def _rows(b: Builder, corners: ir.Value, places: ir.Value) -> ir.Value:
    return b.GatherElements(corners, expand(b, b.Unsqueeze(places, [2]), *sizes_of(b, places, 2), 4), axis=1)


def _ordered(b: Builder, box: Edges) -> Edges:
    return [b.op(end, box[axis], box[axis + 2]) for end in ("Min", "Max") for axis in (0, 1)]


def _keep(
    b: Builder,
    found: _Boxes,
    most: int,
    overlaps: Callable[[Builder, Edges, Edges], ir.Value],
    *,
    by_class: bool = True,
) -> tuple[_Boxes, ir.Value]:
    """The first `most` boxes that greedy suppression keeps in each image, and which places have one."""
    batch, count = sizes_of(b, found.scores, 2)
    numbers = positions(count, dtype=INT32)
    slots, classes = positions(Size(b, most)), b.cast(found.classes, INT32)
    edges = [b.Gather(found.corners, at, axis=2) for at in range(4)]

    # The scores are no state: TensorRT-RTX overwrites the tensor that a state starts as.
    def keep_best(b: Builder, states: Sequence[ir.Value]) -> tuple[ir.Value, list[ir.Value]]:
        penalties, places, slot = states
        scores = b.Add(found.scores, penalties)
        is_left, best = b.Greater(b.ReduceMax(scores, [1]), -np.inf), b.cast(b.ArgMax(scores, axis=1), INT32)
        closes = overlaps(b, edges, [b.GatherElements(edge, best, axis=1) for edge in edges])
        if by_class:
            closes = b.And(closes, b.Equal(classes, b.GatherElements(classes, best, axis=1)))
        following = b.Add(slot, 1)
        closes = b.Or(b.Or(closes, b.Equal(numbers, best)), b.Not(b.Less(following, most)))
        places = b.Where(b.And(b.Equal(slots, slot), is_left), best, places)
        go = any_of(b, b.And(b.Not(closes), b.Greater(scores, -np.inf)))
        return go, [b.Where(closes, -np.inf, penalties), places, following]

    start = [
        expand(b, b.constant(0.0), batch, count),
        expand(b, b.constant(-1, INT32), batch, most),
        b.constant(0),
    ]
    kept_at = repeat_while(b, b.constant(True), start, keep_best)[1]
    places = b.cast(b.Max(kept_at, 0), INT64)
    rest = (b.GatherElements(value, places, axis=1) for value in (found.scores, found.classes, found.anchors))
    return _Boxes(_rows(b, found.corners, places), *rest), b.Greater(kept_at, -1)
