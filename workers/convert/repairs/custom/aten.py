"""PyTorch's own operators, which its exporter leaves in a model under `ONNX_ATEN_FALLBACK`."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from farm.workers.convert.idioms import INT64, widened
from farm.workers.convert.repairs.custom.definitions import defines
from farm.workers.convert.repairs.custom.layers import FIRST_WITH_VOLUMES, normalize_groups, sample_grid
from farm.workers.convert.repairs.operators.inverse import inverse_of
from farm.workers.convert.rewriting import Builder, CannotRepairError, Replacement
from farm.workers.convert.sizes import known_rank, known_type, positions, reshape, size_along
from farm.workers.graph.nodes import attribute, input_at, is_used, made_by, required_inputs

# By PyTorch's own numbers.
_SCALAR_TYPES = {
    number: ir.DataType[name]
    for number, name in enumerate(("UINT8", "INT8", "INT16", "INT32", "INT64", "FLOAT16", "FLOAT", "DOUBLE"))
}


class _Call:
    """The exporter writes an argument that is no tensor either as an attribute, or as a constant input."""

    def __init__(self, node: ir.Node, b: Builder) -> None:
        self.node, self.b = node, b
        self.x = required_inputs(node, 1)[0]
        self._next = 1

    def tensor(self) -> ir.Value | None:
        value, self._next = input_at(self.node, self._next), self._next + 1
        return None if made_by(value, "Optional") else value

    def required(self) -> ir.Value:
        if (value := self.tensor()) is None:
            raise CannotRepairError(f"it lacks its input {self._next}")
        return value

    def setting(self, name: str, default: Any = None) -> Any:
        if name in self.node.attributes:
            return attribute(self.node, name)
        given = self.tensor()
        known = self.b.context.constant(given)
        if known is None and (given is not None or default is None):
            raise CannotRepairError(f"its argument {name} is not a constant")
        return default if known is None else known.tolist()


def _layer_norm(call: _Call, b: Builder) -> ir.Value:
    shape, scale, shift = call.setting("normalized_shape"), call.tensor(), call.tensor()
    scale = scale or b.Expand(b.constant(1, known_type(call.x)), list(shape))
    return b.LayerNormalization(call.x, scale, shift, axis=-len(shape), epsilon=call.setting("eps", 1e-5))


def _group_norm(call: _Call, b: Builder) -> ir.Value:
    groups, scale, shift = call.setting("num_groups"), call.tensor(), call.tensor()
    return normalize_groups(b, call.x, groups, call.setting("eps", 1e-5), scale, shift)


def _grid_sampler(call: _Call, b: Builder) -> ir.Value:
    grid = call.required()
    mode, padding, corners = map(call.setting, ("interpolation_mode", "padding_mode", "align_corners"))
    return sample_grid(b, call.x, grid, mode, padding, corners)


def _unfold(call: _Call, b: Builder) -> ir.Value:
    rank = known_rank(call.x)
    axis, size, step = call.setting("dimension") % rank, call.setting("size"), call.setting("step")
    starts = b.Mul(positions((size_along(b, call.x, axis) - size) // step + 1, 1), step)
    windows = b.Gather(call.x, b.Add(starts, list(range(size))), axis=axis)
    return b.Transpose(windows, perm=[*range(axis + 1), *range(axis + 2, rank + 1), axis + 1])


def _embedding_bag(call: _Call, b: Builder) -> ir.Value:
    ids, offsets = (b.cast(call.required(), INT64) for _ in range(2))
    _, mode, _ = (call.setting(name, 0) for name in ("scale_grad_by_freq", "mode", "sparse"))
    weights = call.tensor()
    has_end, padding = call.setting("include_last_offset", 0), call.setting("padding_idx", -1)
    if any(map(is_used, call.node.outputs[1:])):
        raise CannotRepairError("the model reads the results that it keeps for training")
    ends = offsets if has_end else b.Concat(offsets, b.size(ids, 0), axis=0)
    starts, ends = b.Slice(ends, [0], [-1]), b.Slice(ends, [1], [2**62])
    places, dtype = positions(size_along(b, ids, 0), 1), known_type(call.x)
    holds = b.And(
        b.GreaterOrEqual(places, b.Unsqueeze(starts, [1, 2])), b.Less(places, b.Unsqueeze(ends, [1, 2]))
    )
    holds = b.And(holds, b.Unsqueeze(b.Not(b.Equal(ids, padding)), [1])) if padding >= 0 else holds
    rows = (
        b.Gather(call.x, ids) if weights is None else b.Mul(b.Gather(call.x, ids), b.Unsqueeze(weights, [1]))
    )
    counts = b.ReduceSum(b.cast(holds, dtype), [1], keepdims=0)
    if mode == 2:
        greatest = b.ReduceMax(b.Where(holds, rows, float("-inf")), [1], keepdims=0)
        return b.Where(b.Greater(counts, 0), greatest, 0)
    sums = b.ReduceSum(b.Where(holds, rows, 0), [1], keepdims=0)
    return b.Div(sums, b.Max(counts, 1)) if mode == 1 else sums


def _roll(call: _Call, b: Builder) -> ir.Value:
    x, shifts, axes = call.x, call.setting("shifts"), call.setting("dims")
    if not axes:
        raise CannotRepairError("it rolls the flattened tensor", "give `dims` to torch.roll")
    for shift, axis in zip(shifts, axes, strict=True):
        size = size_along(b, x, axis)
        x = b.Gather(x, b.Mod(b.Sub(positions(size), shift), size.at_least(1).scalar()), axis=axis)
    return x


def _cumsum(call: _Call, b: Builder) -> ir.Value:
    """Unless it is given a type, PyTorch sums booleans and all integers in int64."""
    x, axis, asked = call.x, call.setting("dim"), call.setting("dtype", -1)
    if asked not in (-1, *_SCALAR_TYPES):
        raise CannotRepairError(f"it sums in PyTorch's type number {asked}")
    if asked >= 0:
        return b.cast(b.CumSum(widened(b, b.cast(x, _SCALAR_TYPES[asked])), axis), _SCALAR_TYPES[asked])
    return b.CumSum(x if x.dtype is None or x.dtype.is_floating_point() else b.cast(x, INT64), axis)


def _triangle(call: _Call, b: Builder) -> ir.Value:
    given = call.tensor() or b.constant(attribute(call.node, "diagonal", 0))
    diagonal = b.folded(reshape(b, b.cast(given, INT64)))
    return b.Trilu(call.x, diagonal, upper=attribute(call.node, "operator") == "triu")


_OPERATORS: dict[str, Callable[[_Call, Builder], ir.Value]] = {
    "layer_norm": _layer_norm,
    "group_norm": _group_norm,
    "grid_sampler": _grid_sampler,
    "unfold": _unfold,
    "embedding_bag": _embedding_bag,
    "roll": _roll,
    "triu": _triangle,
    "tril": _triangle,
    "cumsum": _cumsum,
    "inverse": lambda call, b: inverse_of(b, call.x),
    "linalg_inv": lambda call, b: inverse_of(b, call.x),
    "silu": lambda call, b: b.Mul(call.x, b.Sigmoid(call.x)),
    "mish": lambda call, b: b.Mish(call.x),
    "hardswish": lambda call, b: b.HardSwish(call.x),
    "expm1": lambda call, b: b.Mul(b.Tanh(b.Mul(call.x, 0.5)), b.Add(b.Exp(call.x), 1)),
}


@defines(
    "ATen",
    name="aten",
    description="an operator of PyTorch's is written in standard ones",
    opset=FIRST_WITH_VOLUMES,
)
def aten(node: ir.Node, b: Builder) -> Replacement:
    operator = attribute(node, "operator")
    if operator not in _OPERATORS:
        raise CannotRepairError(
            f"it is PyTorch's own {operator}, of which the farm has no definition",
            "export the model at a later opset, without ONNX_ATEN_FALLBACK",
        )
    return _OPERATORS[operator](_Call(node, b), b)
