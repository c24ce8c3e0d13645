"""Whether a computation on selected rows treats each by itself, and so can be given other rows as well.

It may not mix rows, nor let their number or order into its results. PyTorch writes `x[..., 0] = c` with both,
as a scatter whose addresses count the rows, so sizes and row numbers are followed to where they are used.
"""

from collections.abc import Container, Iterable, Sequence
from enum import Enum, auto

import numpy as np
import onnx_ir as ir

from farm.workers.convert.rewriting import Context
from farm.workers.graph.nodes import (
    ELEMENTWISE,
    REDUCTIONS,
    attribute,
    input_at,
    made_by,
    operator_of,
    rank_of,
    size_of,
)

# Not Div, Mod or Pow on integers: they could meet a zero that the mask was there to keep from them.
BY_ELEMENT = {*ELEMENTWISE, "Add", "Sub", "Mul", "Max", "Min", "Clip", "Cast", "Where", "Identity"}
BY_ELEMENT |= {"Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "And", "Or"}
ON_FLOATS = ("Div", "Pow")
# No products: on all rows they could cost more than the waits that they save.
_DEFAULT_AXES = {"Softmax": -1, "LogSoftmax": -1, "LayerNormalization": -1, "TopK": -1}
_DEFAULT_AXES |= {"ArgMax": 0, "ArgMin": 0, "Gather": 0, "Split": 0}
_AXES_INPUTS = {"CumSum": 1, "Slice": 3, "Squeeze": 1, "Unsqueeze": 1} | dict.fromkeys(REDUCTIONS, 1)


class Rows(Enum):
    """A tensor with one row for each that was selected. Of several operands, the last in this list wins."""

    ALIKE = auto()  # all rows are the same
    DATA = auto()  # each follows from its own selected row
    NUMBERS = auto()  # each holds its own number
    ADDRESSES = auto()  # for ScatterND, each inside its own row
    MIXED = auto()  # only its shape may be used


Sizes = tuple[bool, ...]  # a few integers, and whether each is the number of rows
Kind = Rows | Sizes | None  # None is whatever does not depend on which rows there are


class _MixesRowsError(Exception):
    pass


def is_row_wise(
    context: Context,
    nodes: Sequence[ir.Node],
    selections: Container[ir.Value],
    counts: Iterable[ir.Value],
    result: ir.Value,
) -> bool:
    """`nodes` lead, in order, from the `selections`, which hold the rows' coordinates, to the `result`.

    `counts` hold the number of rows.
    """
    walk = _Walk(context, selections)
    walk.kinds |= dict.fromkeys(counts, (True,))
    try:
        for node in nodes:
            walk.kinds |= dict.fromkeys(node.outputs, walk.kind_from(node))
    except _MixesRowsError:
        return False
    return walk.kind_of(result) in (Rows.DATA, Rows.ALIKE)


def is_by_element(node: ir.Node) -> bool:
    dtype = node.outputs[0].dtype
    is_float = dtype is not None and dtype.is_floating_point()
    return operator_of(node) in BY_ELEMENT or (operator_of(node) in ON_FLOATS and is_float)


class _Walk:
    def __init__(self, context: Context, selections: Container[ir.Value]) -> None:
        self._context = context
        self._selections = selections
        self.kinds: dict[ir.Value, Kind] = {}

    def kind_of(self, value: ir.Value | None) -> Kind:
        return None if value is None else Rows.DATA if value in self._selections else self.kinds.get(value)

    def kind_from(self, node: ir.Node) -> Kind:
        kinds = [self.kind_of(value) for value in node.inputs]
        if not any(kinds):
            return None
        _require(not node.domain and None not in map(rank_of, node.outputs))
        if node.op_type == "Shape":
            counts = (isinstance(kinds[0], Rows) and not axis for axis in range(_rank(node.inputs[0])))
            return _sizes(list(counts)[attribute(node, "start", 0) : attribute(node, "end")])
        if any(isinstance(kind, tuple) for kind in kinds):
            return self._from_sizes(node, kinds)
        return self._from_rows(node, kinds)

    def _from_sizes(self, node: ir.Node, kinds: list[Kind]) -> Kind:
        first, last = kinds[0], kinds[-1]
        starts_with_rows = isinstance(last, tuple) and not any(last[1:])
        match node.op_type:
            case "ConstantOfShape" if starts_with_rows:
                return Rows.ALIKE
            case "Expand" if starts_with_rows and _rank(node.outputs[0]) == size_of(node.inputs[1], 0):
                _require(self._lines_up(node.inputs[0], node))
                return first or Rows.ALIKE
            case "Reshape" if starts_with_rows and first in (Rows.ALIKE, Rows.DATA, Rows.NUMBERS):
                return first
            case "Range" if kinds == [None, (True,), None]:
                _require(self._numbers(node, 0) == [0] and self._numbers(node, 2) == [1])
                return Rows.NUMBERS
        _require(_rank(node.outputs[0]) <= 1 and not any(isinstance(kind, Rows) for kind in kinds))
        if node.op_type == "Concat":
            lengths = [size_of(value, 0) for value in node.inputs]
            _require(None not in lengths)
            parts = (
                k if isinstance(k, tuple) else (False,) * (n or 0)
                for k, n in zip(kinds, lengths, strict=True)
            )
            return tuple(is_count for part in parts for is_count in part)
        # PyTorch's `expand` first looks for a -1 among its sizes.
        if node.op_type == "Where" and kinds[:2] == [None, None]:
            _require(self._finds_no_count(made_by(node.inputs[0], "Equal"), node.inputs[2]))
            return last
        if node.op_type == "Equal" and self._finds_no_count(node, node.inputs[0]):
            return None
        _require(not any(kinds[1:]))
        counts = np.array(first)
        match node.op_type:
            case "Identity" | "Squeeze" | "Unsqueeze" | "Reshape":
                return first
            case "Cast" if node.outputs[0].dtype in (ir.DataType.INT32, ir.DataType.INT64):
                return first
            case "Gather":
                return _sizes(counts.take(self._numbers(node, 1), mode="wrap").tolist())
            case "Slice" if input_at(node, 4) is None or self._numbers(node, 4) == [1]:
                return _sizes(counts[self._numbers(node, 1)[0] : self._numbers(node, 2)[0]].tolist())
        raise _MixesRowsError

    def _from_rows(self, node: ir.Node, kinds: list[Kind]) -> Kind:
        first, operator = kinds[0], node.op_type
        merged = max((kind for kind in kinds if isinstance(kind, Rows)), key=lambda kind: kind.value)
        plain = merged if merged in (Rows.ALIKE, Rows.DATA) else Rows.MIXED
        rank = _rank(node.inputs[0])
        if is_by_element(node):
            _require(all(self._lines_up(value, node) for value in node.inputs if value is not None))
            return plain
        match operator:
            case "GatherND" if first is None and node.inputs[1] in self._selections:
                _require(not attribute(node, "batch_dims"))
                return Rows.DATA
            case "Gather" if first is None:  # a lookup in a table
                _require(attribute(node, "axis", 0) % rank == 0)
                return plain
            case "ScatterND" if kinds[1] is Rows.ADDRESSES:
                _require({first, kinds[2]} <= {Rows.ALIKE, Rows.DATA})
                return Rows.DATA
            case "Concat" | "GatherElements" | "ScatterElements" if all(kinds):
                axis = attribute(node, "axis", 0) % rank
                _require(axis > 0)
                is_address = first is Rows.NUMBERS and set(kinds[1:]) == {Rows.ALIKE}
                is_address &= operator == "Concat" and axis == rank - 1 and size_of(node.inputs[0], axis) == 1
                return Rows.ADDRESSES if is_address else plain
        _require(not any(kinds[1:]) and self._leaves_first_axis(node, rank))
        return first if first is Rows.NUMBERS and operator in ("Reshape", "Unsqueeze") else plain

    def _leaves_first_axis(self, node: ir.Node, rank: int) -> bool:
        operator = node.op_type
        if operator in _DEFAULT_AXES:
            return bool(attribute(node, "axis", _DEFAULT_AXES[operator]) % rank)
        if operator in _AXES_INPUTS:
            axes = self._numbers(node, _AXES_INPUTS[operator])
            return bool(axes) and all(axis % max(rank, _rank(node.outputs[0])) for axis in axes)
        if operator == "Transpose":
            return bool(attribute(node, "perm", [rank - 1])[0] == 0)
        if operator == "Pad" and input_at(node, 3) is None:
            return not any(self._numbers(node, 1)[::rank])
        if operator == "Reshape":
            count, *row = self._numbers(node, 1) or [1]
            before = [size_of(node.inputs[0], axis) or -1 for axis in range(1, rank)]
            is_same_size = min(row + before, default=1) > 0 and np.prod(row) == np.prod(before)
            return bool(is_same_size if count == -1 else count == 0 and not attribute(node, "allowzero"))
        return False

    def _lines_up(self, operand: ir.Value | None, node: ir.Node) -> bool:
        """Whether broadcasting gives each row of the result its own row of an operand, or the same to all."""
        missing = _rank(node.outputs[0]) - _rank(operand)
        if kind := self.kind_of(operand):
            return isinstance(kind, Rows) and not missing
        return missing > 0 or size_of(operand, 0) == 1

    def _finds_no_count(self, equal: ir.Node | None, sizes: ir.Value | None) -> bool:
        if equal is None or equal.inputs[0] is not sizes or size_of(equal.outputs[0], 0) != size_of(sizes, 0):
            return False
        return max(self._numbers(equal, 1), default=0) < 0

    def _numbers(self, node: ir.Node, index: int) -> list[int]:
        known = self._context.constant(input_at(node, index))
        if known is None:
            raise _MixesRowsError
        return list(known.ravel().tolist())


def _sizes(counts: Sequence[bool]) -> Sizes | None:
    return tuple(counts) if any(counts) else None


def _rank(value: ir.Value | None) -> int:
    rank = rank_of(value)
    if rank is None:
        raise _MixesRowsError
    return rank


def _require(holds: bool) -> None:
    if not holds:
        raise _MixesRowsError
