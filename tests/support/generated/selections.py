"""Steps with a size that depends on the data."""

import numpy as np
from onnx import TensorProto

from tests.support.generated.writing import Tensor, step


def _scores(w, x, axis):
    """One number for each place along an axis."""
    others = [at for at in range(x.rank) if at != axis]
    return w.op("ReduceSum", x, others, keepdims=0) if others else x.name


def _mask(w, x, axis):
    return w.op("Greater", w.op("Sin", w.op("Add", _scores(w, x, axis), 0.3)), -0.4)


@step(1.5)
def select(w, x):
    axis = w.axis(x)
    mask = _mask(w, x, axis)
    if w.chance(0.3):
        name = w.op("Compress", x, mask, axis=axis)
    elif axis == 0 and w.chance(0.5):
        name = w.op("GatherND", x, w.op("Transpose", w.op("NonZero", mask)))
    else:
        name = w.op("Gather", x, w.op("Squeeze", w.op("NonZero", mask), [0]), axis=axis)
    return x.resized(name, axis, w.fresh("?"))


@step()
def assign_to_some(w, x):
    places = w.op("Transpose", w.op("NonZero", _mask(w, x, 0)))
    chosen = x.resized(w.op("GatherND", x, places), 0, w.fresh("?"))
    return x.like(w.op("ScatterND", x, places, w.same_shape(chosen, 1)))


@step(0.7)
def first_few(w, x):
    axis = w.axis(x)
    count = w.op("ReduceSum", w.op("Cast", _mask(w, x, axis), to=TensorProto.INT64))
    return x.resized(w.op("Slice", x, [0], w.op("Max", count, [1]), [axis]), axis, w.fresh("?"))


@step(0.5)
def repeat_each(w, x):
    """A speech model's length regulator."""
    axis = w.axis(x)
    lengths = w.op("Ceil", w.op("Add", w.op("Abs", w.op("Sin", _scores(w, x, axis))), 0.45))
    lengths = w.op("Clip", lengths, 1.0, 3.0) if w.chance(0.5) else lengths
    ends = w.op("CumSum", w.op("Cast", lengths, to=TensorProto.INT64), 0)
    frames = w.op("Range", 0, w.op("ReduceMax", ends, keepdims=0), 1)
    passed = w.op("Cast", w.op("GreaterOrEqual", w.op("Unsqueeze", frames, [1]), ends), to=TensorProto.INT64)
    return x.resized(
        w.op("Gather", x, w.op("ReduceSum", passed, [1], keepdims=0), axis=axis), axis, w.fresh("?")
    )


@step(0.7)
def suppress(w, x):
    scores = w.op("Unsqueeze", _scores(w, x, 0), [0, 1])
    places = w.op("Cast", w.op("Range", 0, w.size(x, 0), 1), to=TensorProto.FLOAT)
    boxes = w.op("Add", w.op("Unsqueeze", places, [0, 2]), np.array([0, 0, 5, 6], "f"))
    floor = [[-0.3]] if w.chance(0.5) else []
    kept = w.op("NonMaxSuppression", boxes, scores, [w.pick(3, 2**62)], [0.45], *floor)
    return x.resized(w.op("Gather", x, w.op("Gather", kept, 2, axis=1)), 0, w.fresh("?"))


@step(0.5)
def align(w, x):
    if x.rank != 4:
        return None
    boxes = np.array([[0.2, 0.3, 2.4, 2.1], [1.1, 0.2, 2.7, 1.9]], "f")
    name = w.op("RoiAlign", x, boxes, [0, 0], output_height=2, output_width=3, sampling_ratio=w.pick(0, 2))
    return Tensor(name, (2, x.shape[1], 2, 3))
