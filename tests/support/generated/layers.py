"""Steps whose results have shapes that follow from their inputs' shapes."""

import numpy as np

from tests.support.generated.writing import END, Tensor, step


def _is_static(size):
    return isinstance(size, int)


@step(3)
def unary(w, x):
    operators = (
        "Relu",
        "Tanh",
        "Sigmoid",
        "Abs",
        "Neg",
        "Erf",
        "Sin",
        "Softplus",
        "LeakyRelu",
        "HardSwish",
        "Elu",
    )
    return x.like(w.op(w.pick(*operators), x))


@step(3)
def pairwise(w, x):
    others = [tensor for tensor in w.pool if tensor.shape == x.shape and tensor != x]
    constant = w.normal(x.shape[-1]) if _is_static(x.shape[-1]) else 0.7
    return x.like(w.op(w.pick("Add", "Sub", "Mul", "Max", "Min"), x, w.pick(constant, *others)))


@step()
def where(w, x):
    return x.like(w.op("Where", w.op("Greater", x, 0.0), x, w.op("Mul", x, 0.25)))


@step(2)
def along_an_axis(w, x):
    axis = w.axis(x)
    if w.chance(0.3):
        return x.like(w.op("CumSum", x, axis, exclusive=w.between(0, 1), reverse=w.between(0, 1)))
    if w.chance(0.4):
        return x.like(w.op("Sub", x, w.op(w.pick("ReduceMean", "ReduceMax"), x, [axis])))
    return x.like(w.op(w.pick("Softmax", "LogSoftmax"), x, axis=axis))


@step()
def reduce(w, x):
    axis, keeps = w.axis(x), w.between(0, 1)
    operator = w.pick("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL2", "ReduceLogSumExp")
    return x.resized(w.op(operator, x, [axis], keepdims=keeps), axis, *[1] * keeps)


@step()
def layer_norm(w, x):
    if _is_static(x.shape[-1]) and x.shape[-1] > 2:
        return x.like(
            w.op("LayerNormalization", x, w.normal(x.shape[-1]), w.normal(x.shape[-1]), epsilon=0.01)
        )
    return None


@step(2)
def linear(w, x):
    if not _is_static(size := x.shape[-1]):
        return None
    weights = w.normal(units := w.pick(size, size, 4, 8), size)
    if x.rank == 2 and w.chance(0.4):
        name = w.op("Gemm", x, weights, w.normal(units), transB=1)
    elif w.chance(0.25):
        outer = w.pick("abc", "ABc")[: x.rank - 1]
        name = w.op("Einsum", x, weights, equation=f"{outer}i,oi->{outer}o")
    else:
        name = w.op("MatMul", x, weights.T.copy())
    return x.resized(name, x.rank - 1, units)


@step()
def attend(w, x):
    if x.rank < 2:
        return None
    keys = w.op("Transpose", w.op("Tanh", x), perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
    return x.like(w.op("MatMul", w.op("Softmax", w.op("Mul", w.op("MatMul", x, keys), 0.3)), x))


@step(1.5)
def convolve(w, x):
    if x.rank < 3 or not _is_static(channels := x.shape[1]):
        return None
    axes, taps, stride = x.rank - 2, w.pick(1, 3), w.pick(1, 1, 2)
    weights = w.normal(filters := w.pick(channels, 4), channels, *[taps] * axes)
    name = w.op("Conv", x, weights, pads=[taps // 2] * 2 * axes, strides=[stride] * axes)
    return Tensor(name, (x.shape[0], filters, *(s if stride == 1 else w.changed(s) for s in x.shape[2:])))


@step()
def pool(w, x):
    if (axes := x.rank - 2) < 1:
        return None
    stride = w.pick(1, 2)
    name = w.op(
        w.pick("MaxPool", "AveragePool"),
        x,
        kernel_shape=[3] * axes,
        pads=[1] * 2 * axes,
        strides=[stride] * axes,
    )
    return Tensor(name, (*x.shape[:2], *(s if stride == 1 else w.changed(s) for s in x.shape[2:])))


@step(0.5)
def resize(w, x):
    if x.rank < 3:
        return None
    name = w.op("Resize", x, None, [1.0, 1.0] + [2.0] * (x.rank - 2), mode=w.pick("nearest", "linear"))
    return Tensor(name, (*x.shape[:2], *map(w.changed, x.shape[2:])))


@step(1.5)
def recur(w, x):
    if x.rank != 3 or not _is_static(size := x.shape[2]):
        return None
    operator, gates = w.pick(("LSTM", 4), ("GRU", 3), ("RNN", 1))
    units = w.pick(size, 8)
    weights = (w.normal(gates * units, width)[None] for width in (size, units))
    return x.resized(w.op("Squeeze", w.op(operator, x, *weights, hidden_size=units), [1]), 2, units)


@step()
def transpose(w, x):
    order = w.random.permutation(x.rank).tolist()
    return Tensor(w.op("Transpose", x, perm=order), tuple(x.shape[axis] for axis in order))


@step()
def reshape(w, x):
    axis = w.axis(x)
    if w.chance(0.3):
        return x.resized(w.op("Unsqueeze", x, [axis]), axis, 1, x.shape[axis])
    if w.chance(0.4):
        return x.like(w.op("Reshape", w.op("Tanh", w.op("Reshape", x, [-1])), w.op("Shape", x)))
    rest = x.shape[axis:]
    size = int(np.prod(rest)) if all(map(_is_static, rest)) else w.changed(*rest)
    return Tensor(w.op("Reshape", x, [0] * axis + [-1]), (*x.shape[:axis], size))


@step(1.5)
def cut(w, x):
    axis = w.axis(x)
    if w.chance(0.3):
        return x.like(w.op("Slice", x, [-1], [-END], [axis], [-1]))
    half = w.vector(w.op("Div", w.op("Add", w.size(x, axis), 1), 2))
    start, end, stride = w.pick(([0], [3], 1), ([-2], [END], 1), ([0], [END], 2), ([0], half, 1))
    return x.resized(w.op("Slice", x, start, end, [axis], [stride]), axis, w.changed(x.shape[axis]))


@step(1.5)
def grow(w, x):
    axis, kind = w.axis(x), w.pick("Concat", "Tile", "Pad")
    if kind == "Concat":
        name = w.op(kind, x, w.op("Sigmoid", x), axis=axis)
    elif kind == "Tile":
        name = w.op(kind, x, [1 + (at == axis) for at in range(x.rank)])
    else:
        name = w.op(kind, x, [1, 2], None, [axis], mode=w.pick("constant", "edge"))
    size = x.shape[axis]
    return x.resized(
        name, axis, (size + 3 if kind == "Pad" else 2 * size) if _is_static(size) else w.changed(size)
    )


@step()
def best(w, x):
    axis = w.axis(x)
    count = w.op("Min", w.vector(w.size(x, axis)), [3])
    values, _ = w.op("TopK", x, count, outputs=2, axis=axis, largest=w.between(0, 1))
    return x.resized(values, axis, w.changed(x.shape[axis]))


@step()
def scatter(w, x):
    places = w.op("Range", 0, w.size(x, 0), 1)
    if w.chance(0.4):
        every_other = w.op("Slice", places, [0], [END], [0], [2])
        updates = w.op("Neg", w.op("Gather", x, every_other))
        return x.like(w.op("ScatterND", x, w.op("Unsqueeze", every_other, [1]), updates))
    halves = w.op("Unsqueeze", w.op("Div", places, 2), [1])
    return x.like(w.op("ScatterND", x, halves, w.op("Tanh", x), reduction=w.pick("add", "max", "mul")))


@step(0.5)
def through_a_sequence(w, x):
    pieces = w.op("SequenceConstruct", x, w.op("Tanh", x))
    return x.like(w.op("Add", w.op("SequenceAt", pieces, 0), w.op("SequenceAt", pieces, -1)))
