"""Steps that hold other steps."""

from onnx import TensorProto, helper

from tests.support.generated.writing import Tensor, step


def _condition(w, x):
    kind = w.pick("flag", "data", "shape")
    if kind == "data":
        return w.op("Greater", w.op("Sin", w.op("ReduceSum", x, keepdims=0)), 0.1)
    return "flag" if kind == "flag" else w.op("Greater", w.size(x, w.axis(x)), w.between(1, 6))


def _scalar(name, dtype):
    return helper.make_tensor_value_info(name, dtype, [])


@step(5)
def branch(w, x):
    if not w.may_nest:
        return None
    condition, may_differ, graphs, shapes = _condition(w, x), w.chance(0.3), {}, []
    for side in ("then_branch", "else_branch"):
        with w.body() as nodes:
            length = w.between(side == "then_branch", 2)
            y = w.chain(x, length, lambda y: y.rank == x.rank) if may_differ else w.same_shape(x, length)
            y = y.like(w.op("Identity", y))
        graphs[side] = helper.make_graph(nodes, w.fresh(side), [], [y.declared()])
        shapes.append(y.shape)
    shape = tuple(one if one == other else w.fresh("?") for one, other in zip(*shapes, strict=True))
    return Tensor(w.op("If", condition, **graphs), shape)


def _loop(w, count, first, turn, *, may_end=False, stacks=False):
    """`turn` makes the next state from the iteration's number and the state."""
    number, going, state = w.fresh("turn"), w.fresh("going"), first.like(w.fresh("state"))
    with w.body() as nodes:
        w.pool.append(state)
        following = first.like(w.op("Tanh", turn(number, state)))
        if may_end:
            again = w.op("Greater", w.op("Sin", w.op("ReduceSum", following, keepdims=0)), -0.5)
        else:
            again = w.op("Identity", going)
        pieces = [first.like(w.op("Neg", following))] if stacks else []
    inputs = [_scalar(number, TensorProto.INT64), _scalar(going, TensorProto.BOOL), state.declared()]
    outputs = [_scalar(again, TensorProto.BOOL), *(t.declared() for t in (following, *pieces))]
    body = helper.make_graph(nodes, w.fresh("body"), inputs, outputs)
    name = w.op("Loop", count, True, first, outputs=1 + stacks, body=body)[-1]
    return Tensor(name, (w.fresh("?" if may_end else "d"), *first.shape)) if stacks else first.like(name)


@step(2)
def repeat(w, x):
    if not w.may_nest:
        return None
    count = w.pick(2, 3, None) or w.op("Min", w.size(x, w.axis(x)), 4)

    def turn(number, state):
        return w.same_shape(state, w.between(1, 2))

    return _loop(w, count, x, turn, may_end=w.chance(0.25), stacks=w.chance(0.25))


@step(2)
def walk_along(w, x):
    """Each iteration reads a place, a window that may overhang, or all that came before."""
    if not w.may_nest or x.rank < 2:
        return None
    axis, kind = w.axis(x), w.pick("gather", "one", "window", "prefix")
    first = x.resized(w.op("ReduceSum", w.op("Tanh", x), [axis], keepdims=0), axis)

    def turn(number, state):
        at = w.vector(number)
        if kind == "gather":
            piece = w.op("Gather", x, number, axis=axis)
        else:
            end = w.op("Add", at, [3 if kind == "window" else 1])
            piece = w.op("Slice", x, [0] if kind == "prefix" else at, end, [axis])
            operator = "Squeeze" if kind == "one" else w.pick("ReduceSum", "ReduceMean", "ReduceMax")
            piece = w.op(operator, piece, [axis], **({} if kind == "one" else {"keepdims": 0}))
        return w.same_shape(state.like(w.op("Add", state, piece)), w.between(0, 1))

    return _loop(w, w.size(x, axis), first, turn, stacks=w.chance(0.4))


@step(0.7)
def scan(w, x):
    if not w.may_nest or x.rank < 2:
        return None
    first = x.resized(w.op("ReduceSum", w.op("Tanh", x), [0], keepdims=0), 0)
    state, row = first.like(w.fresh("state")), first.like(w.fresh("row"))
    with w.body() as nodes:
        following = first.like(
            w.op("Tanh", w.same_shape(first.like(w.op("Add", state, row)), w.between(0, 1)))
        )
        piece = first.like(w.op("Neg", following))
    ends = ([tensor.declared() for tensor in pair] for pair in ((state, row), (following, piece)))
    body = helper.make_graph(nodes, w.fresh("body"), *ends)
    return x.like(w.op("Scan", first, x, outputs=2, body=body, num_scan_inputs=1)[1])
