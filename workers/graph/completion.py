"""The shapes that ONNX's inference loses: in and after bodies, and where sizes are computed."""

from collections.abc import Callable, Sequence
from itertools import count

import onnx_ir as ir

from farm.workers.graph.constants import Constants
from farm.workers.graph.inference import OWN_SIZE, infer_node, merge_shape
from farm.workers.graph.nodes import (
    FIRST_STATE,
    attribute,
    input_at,
    made_by,
    rank_of,
    size_of,
    sizing_inputs,
    static_shape,
    stored_tensor,
    subgraphs_of,
    with_bodies,
)

Dimension = int | ir.SymbolicDim | None
Sizes = list[Dimension]
_DEEPEST = 16


def complete_shapes(model: ir.Model, *, name_sizes: bool = False) -> None:
    """With `name_sizes` each unknown size gets a name, which shows where it comes again."""
    _Completion(model, name_sizes).through(model.graph)


class _Completion:
    def __init__(self, model: ir.Model, name_sizes: bool) -> None:
        self._opsets, self._main = model.opset_imports, model.graph
        self._names = (f"{OWN_SIZE}{number}" for number in count()) if name_sizes else None
        self._is_behind = name_sizes  # whether ONNX knew less of some value than is known now

    def through(self, graph: ir.Graph) -> None:
        constants = Constants(self._opsets)  # anew each time, since what was supposed of a body may not hold
        for value in graph.inputs if graph is not self._main else ():
            self._name(value)
        for node in graph:
            if any(True for _ in subgraphs_of(node)) and not node.domain:
                self._is_behind = True
                {"If": self._if, "Loop": self._loop, "Scan": self._scan}.get(node.op_type, id)(node)
            elif all(static_shape(value) is not None and value.type for value in node.outputs):
                continue
            elif self._is_behind or any(value.shape is None for value in node.outputs):
                sizing = (
                    value for value in sizing_inputs(node) if value and self._names and value.producer()
                )
                known = {value: held for value in sizing if (held := constants.of(value)) is not None}
                infer_node(node, self._opsets, known)
                if (
                    not node.domain
                    and (rule := _RULES.get(node.op_type))
                    and (sizes := rule(node)) is not None
                ):
                    self._is_behind = True
                    for value in node.outputs:
                        merge_shape(value, ir.Shape(sizes))
            for value in node.outputs:
                self._name(value)

    def _name(self, value: ir.Value) -> None:
        if self._names and value.shape is not None and not all(map(_is_known, value.shape)):
            value.shape = ir.Shape([size if _is_known(size) else next(self._names) for size in value.shape])

    def _if(self, node: ir.Node) -> None:
        bodies = list(subgraphs_of(node))
        for body in bodies:
            self.through(body)
        for result, *pair in zip(node.outputs, *(body.outputs for body in bodies), strict=False):
            result.type = result.type or pair[0].type
            if (shared := _shared(pair[0].shape, pair[1].shape)) is not None:
                merge_shape(result, shared)

    def _loop(self, node: ir.Node) -> None:
        body: ir.Graph = attribute(node, "body")
        for parameter, dtype in zip(body.inputs, (ir.DataType.INT64, ir.DataType.BOOL), strict=False):
            parameter.type = parameter.type or ir.TensorType(dtype)
        firsts = node.inputs[FIRST_STATE:]
        states = self._settle(node, firsts, body.inputs[FIRST_STATE:], body.outputs[1:])
        for result, shape in zip(node.outputs, states, strict=False):
            merge_shape(result, shape)
        for result, piece in list(zip(node.outputs, body.outputs[1:], strict=False))[len(firsts) :]:
            merge_shape(result, None if piece.shape is None else ir.Shape([None, *piece.shape]))
        for result, last in zip(node.outputs, body.outputs[1:], strict=False):
            result.type = result.type or last.type

    def _scan(self, node: ir.Node) -> None:
        body: ir.Graph = attribute(node, "body")
        kept = len(node.inputs) - attribute(node, "num_scan_inputs")
        if self._opsets[""] < 9:  # it had a batch axis
            return
        length: Dimension = None
        for at, (given, row) in enumerate(zip(node.inputs[kept:], body.inputs[kept:], strict=False)):
            if given is not None and given.shape:
                sizes = list(given.shape)
                length = sizes.pop(_entry(attribute(node, "scan_input_axes"), at))
                merge_shape(row, ir.Shape(sizes))
        states = self._settle(node, node.inputs[:kept], body.inputs[:kept], body.outputs[:kept])
        for result, shape in zip(node.outputs, states, strict=False):
            merge_shape(result, shape)
        for at, (result, piece) in enumerate(zip(node.outputs[kept:], body.outputs[kept:], strict=False)):
            if piece.shape is not None:
                stacked: Sizes = list(piece.shape)
                stacked.insert(_entry(attribute(node, "scan_output_axes"), at) % (len(stacked) + 1), length)
                merge_shape(result, ir.Shape(stacked))

    def _settle(
        self,
        node: ir.Node,
        firsts: Sequence[ir.Value | None],
        states: Sequence[ir.Value],
        following: Sequence[ir.Value],
    ) -> list[ir.Shape | None]:
        """Suppose that the states keep their first shapes, and give up each size that the body may change."""
        body: ir.Graph = attribute(node, "body")
        inside = [
            value for inner in with_bodies(node) for graph in subgraphs_of(inner) for value in graph.inputs
        ]
        inside += [value for inner in body.all_nodes() for value in inner.outputs]
        before = {value: value.shape for value in inside}
        supposed = [first.shape if first is not None else None for first in firsts]
        while True:
            for first, state, shape in zip(firsts, states, supposed, strict=False):
                state.type = state.type or (first.type if first else None)
                merge_shape(state, shape)
            self.through(body)
            held = [_shared(shape, value.shape) for shape, value in zip(supposed, following, strict=False)]
            if list(map(_spelt, held)) == list(map(_spelt, supposed)):
                return held
            supposed = held
            for value, shape in before.items():
                value.shape = shape


def _entry(listed: Sequence[int] | None, at: int) -> int:
    return listed[at] if listed else 0


def _is_known(size: Dimension) -> bool:
    return isinstance(size, int) or bool(size is not None and size.value)


def _spelt(shape: ir.Shape | None) -> list[object] | None:
    return None if shape is None else [getattr(size, "value", size) for size in shape]


def _shared(one: ir.Shape | None, other: ir.Shape | None) -> ir.Shape | None:
    if one is None or other is None or len(one) != len(other):
        return None
    return ir.Shape([size if size == same else None for size, same in zip(one, other, strict=True)])


def _numbers(value: ir.Value | None) -> list[int] | None:
    tensor = stored_tensor(value)
    return None if tensor is None or tensor.size > 64 else list(tensor.numpy().ravel().tolist())


def _entries(value: ir.Value | None, depth: int = 0) -> Sizes | None:
    """What a vector of sizes holds, as far as it is made of constants and of shapes."""
    if value is None or (numbers := _numbers(value)) is not None:
        return None if value is None else list(numbers or ())
    node = (
        made_by(value, "Shape", "Concat", "Gather", "Identity", "Unsqueeze", "Squeeze")
        if depth < _DEEPEST
        else None
    )
    source = node.inputs[0] if node else None
    if node and source and node.op_type == "Shape":
        if source.shape is not None:
            return [*source.shape[attribute(node, "start") : attribute(node, "end")]]
    elif node and node.op_type == "Concat":
        parts = [_entries(part, depth + 1) for part in node.inputs]
        if None not in parts:
            return [size for part in parts for size in part or ()]
    elif node and (entries := _entries(source, depth + 1)) is not None:
        if node.op_type != "Gather":
            return entries
        if (places := _numbers(node.inputs[1])) and all(-len(entries) <= at < len(entries) for at in places):
            return [entries[at] for at in places]
    shape = static_shape(value)
    return (
        [None] * (shape[0] if shape else 1)
        if shape is not None and len(shape) < 2 and sum(shape) < 64
        else None
    )


def _reshape(node: ir.Node) -> Sizes | None:
    wanted, x = _entries(input_at(node, 1)), node.inputs[0]
    if wanted is None:
        return None
    old: Sizes = list(x.shape) if x is not None and x.shape is not None else []
    copies = not attribute(node, "allowzero")
    sizes = [
        (old[at] if at < len(old) else None) if size == 0 and copies else size
        for at, size in enumerate(wanted)
    ]
    return [None if size == -1 else size for size in sizes]


def _expand(node: ir.Node) -> Sizes | None:
    wanted, x = _entries(node.inputs[1]), node.inputs[0]
    if wanted is None or x is None or x.shape is None:
        return None
    rank = max(len(wanted), len(x.shape))
    old: Sizes = [*[1] * (rank - len(x.shape)), *x.shape]
    new: Sizes = [*[1] * (rank - len(wanted)), *wanted]
    return [
        other if one == 1 else one if other in (1, one) or isinstance(one, int) else None
        for one, other in zip(old, new, strict=True)
    ]


def _others_kept(node: ir.Node, axes: Sequence[int] | None) -> Sizes | None:
    x = node.inputs[0]
    if x is None or not x.shape:
        return None
    changed = range(len(x.shape)) if axes is None else {axis % len(x.shape) for axis in axes}
    return [None if axis in changed else size for axis, size in enumerate(x.shape)]


def _slice(node: ir.Node) -> Sizes | None:
    starts, ends, steps = (_numbers(input_at(node, index)) for index in (1, 2, 4))
    axes = _numbers(node.inputs[3]) if input_at(node, 3) else None
    if input_at(node, 3) is None and (length := size_of(input_at(node, 1), 0)) is not None:
        axes = list(range(length))
    if axes and starts and ends and steps:  # a reversal keeps its size
        columns = zip(axes, starts, ends, steps, strict=False)
        axes = [axis for axis, start, end, step in columns if (start, step) != (-1, -1) or end > 1 - 2**31]
    return _others_kept(node, axes)


def _pad(node: ir.Node) -> Sizes | None:
    pads, rank = _entries(input_at(node, 1)), rank_of(node.inputs[0])
    axes = _numbers(node.inputs[3]) if input_at(node, 3) else range(rank or 0)
    if pads is None or axes is None or len(pads) != 2 * len(axes):
        return _others_kept(node, None)
    return _others_kept(node, [axis for at, axis in enumerate(axes) if pads[at :: len(axes)] != [0, 0]])


def _tile(node: ir.Node) -> Sizes | None:
    repeats = _entries(node.inputs[1])
    return _others_kept(node, [at for at, times in enumerate(repeats) if times != 1] if repeats else None)


def _compress(node: ir.Node) -> Sizes | None:
    return _others_kept(node, [attribute(node, "axis")]) if "axis" in node.attributes else [None]


def _window(node: ir.Node) -> Sizes | None:
    """A convolution or pool whose padding makes up for its window keeps its input's sizes."""
    x, weights = node.inputs[0], input_at(node, 1)
    taps = attribute(node, "kernel_shape") or (static_shape(weights) or ())[2:]
    if x is None or x.shape is None or not taps or len(taps) != len(x.shape) - 2:
        return None
    strides, dilations = (attribute(node, name) or [1] * len(taps) for name in ("strides", "dilations"))
    pads, is_same = attribute(node, "pads") or [0] * 2 * len(taps), "SAME" in attribute(node, "auto_pad", "")
    keeps = (
        strides[a] == 1 and (is_same or sum(pads[a :: len(taps)]) == (taps[a] - 1) * dilations[a])
        for a in range(len(taps))
    )
    return _others_kept(node, [1, *(axis for axis, is_kept in enumerate(keeps, 2) if not is_kept)])


def _range(node: ir.Node) -> Sizes | None:
    counts_up = _numbers(node.inputs[0]) == [0] and _numbers(node.inputs[2]) == [1]
    return (counts_up and stored_tensor(node.inputs[1]) is None and _entries(node.inputs[1])) or [None]


_RULES: dict[str, Callable[[ir.Node], Sizes | None]] = {
    "Reshape": _reshape,
    "Expand": _expand,
    "ConstantOfShape": lambda node: _entries(node.inputs[0]),
    "Slice": _slice,
    "Pad": _pad,
    "Tile": _tile,
    "Range": _range,
    "Compress": _compress,
    "TopK": lambda node: _others_kept(node, [attribute(node, "axis", -1)]),
    "Resize": lambda node: _others_kept(node, None),
    **dict.fromkeys(("Conv", "MaxPool", "AveragePool"), _window),
}
