"""What the pass knows: which tensors are padded, and the counts that small integer tensors hold."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np
import onnx_ir as ir

from farm.workers.convert.builder import Builder
from farm.workers.convert.idioms import INT32, INT64
from farm.workers.convert.repairs.bounded.counts import Count, combined, exact, number, total
from farm.workers.convert.repairs.bounded.padded import Padded
from farm.workers.convert.rewriting import CannotRepairError
from farm.workers.convert.sizes import Size, size_in
from farm.workers.graph.nodes import (
    REARRANGING,
    attribute,
    input_at,
    made_by,
    rank_of,
    required_inputs,
    static_shape,
)

_MOST_ENTRIES = 16
_DEEPEST = 48
_NO_BOUND = 1 << 20  # a clip at a greater number only guards against overflow
_PAIRWISE: dict[str, Callable[[Count, Count], Count]] = {
    "Add": Count.__add__,
    "Sub": Count.__sub__,
    "Mul": Count.__mul__,
    "Min": Count.at_most,
    "Max": Count.at_least,
}
_REDUCING = {"ReduceSum": "Add", "ReduceProd": "Mul", "ReduceMin": "Min", "ReduceMax": "Max"}
# No entry of the result is above the greatest of the first input, rounded up.
_NO_GREATER = REARRANGING | {"Cast", "Ceil", "Floor", "Round", "Expand", "Slice", "Gather", "GatherElements"}
_NO_GREATER |= {"ReduceMax", "ReduceMin", "ReduceMean"}
_WITHIN_ONE = ("Sigmoid", "HardSigmoid", "Tanh", "Softmax", "Softsign", "Sin", "Cos", "Erf", "Sign")


class Knowledge:
    def __init__(self, b: Builder, data: set[ir.Value]) -> None:
        self.b = b
        self.data = data  # the values that shapes alone do not decide
        self.padded: dict[ir.Value, Padded] = {}  # by the value that each stands for
        self.counters: dict[Hashable, Count | None] = {}  # each Loop's counter, and its last value
        self.selections: dict[ir.Value, Padded] = {}  # NonZero's results by its input: exporters repeat it
        self._entries: dict[ir.Value, list[Count]] = {}

    def __getitem__(self, value: ir.Value | None) -> Padded:
        assert value is not None
        return self.padded.get(value) or Padded(value)

    def forget_entries(self) -> None:
        """Their nodes may have been discarded, or lie in a body that the next node is outside of."""
        self._entries.clear()

    def entries(self, value: ir.Value | None, depth: int = 0) -> list[Count]:
        if value is None or not _is_small(value) or value in self.padded:
            raise CannotRepairError("the number of its sizes is not known")
        if value not in self._entries:
            self._entries[value] = self._derive(value, depth + 1) or self._opaque(value, depth + 1)
        return self._entries[value]

    def highest(self, count: Count) -> Mapping[Hashable, int]:
        """A count's terms in the last iteration of each Loop."""
        parts = (
            (last.terms if times > 0 and (last := self.counters.get(unknown)) else {unknown: 1}, times)
            for unknown, times in count.terms.items()
        )
        return combined(*parts)

    def _opaque(self, value: ir.Value, depth: int) -> list[Count]:
        b, indices = self.b, range(math.prod(static_shape(value) or ()))
        if value not in self.data:
            return [exact(size_in(b, value, at), (value, "at", at), is_natural=False) for at in indices]
        if value in self.counters:
            last = self.counters[value]
            return [Count(size_in(b, value), replace(last.most) if last and last.most else None, {value: 1})]
        most = self._bound(value, depth)
        return [
            Count(size_in(b, value, at), most, {(value, "at", at): 1}, is_natural=False) for at in indices
        ]

    def _derive(self, value: ir.Value, depth: int) -> list[Count] | None:
        b, node = self.b, value.producer()
        if value not in self.data and (known := b.context.constant(value)) is not None:
            return [number(b, int(entry)) for entry in known.ravel()]
        if node is None or node.domain or depth > _DEEPEST:
            return None
        operator, given = node.op_type, required_inputs(node, len(node.inputs))
        if operator in ("Shape", "Size") and rank_of(self[given[0]].value) is not None:
            shape = self[given[0]].shape(b)
            return (
                [total(b, shape)]
                if operator == "Size"
                else shape[attribute(node, "start") : attribute(node, "end")]
            )
        if operator == "Where":
            return self._selected(node, depth)
        operator = "Cast" if operator == "CastLike" else operator
        operands = given if operator in (*_PAIRWISE, "Concat", "Div") else given[:1]
        if not operands or not all(_is_small(v) and v not in self.padded for v in operands):
            return None
        lists = [self.entries(operand, depth) for operand in operands]
        if operator in (*REARRANGING, "Cast", "Concat"):
            return [entry for entries in lists for entry in entries]
        if operator in _PAIRWISE:
            return [reduce(_PAIRWISE[operator], column) for column in _columns(lists)]
        if operator == "Div" and all(count.is_natural for entries in lists for count in entries):
            return [dividend // divisor for dividend, divisor in _columns(lists)]
        if operator in _REDUCING and lists[0] and static_shape(value) in ((), (1,)):
            return [reduce(_PAIRWISE[_REDUCING[operator]], lists[0])]
        places = [b.context.constant(other) for other in given[1:]]
        if rank_of(given[0]) != 1 or any(found is None for found in places):
            return None
        numbers = [np.ravel(found).tolist() for found in places if found is not None]
        if operator == "Gather":
            return [lists[0][at] for at in numbers[0]]
        if operator == "Slice" and input_at(node, 4) is None:
            return lists[0][numbers[0][0] : numbers[1][0]]
        return lists[0][numbers[0][0] : numbers[1][0] : numbers[-1][0]] if operator == "Slice" else None

    def _selected(self, node: ir.Node, depth: int) -> list[Count] | None:
        """PyTorch's expand replaces each -1 among its sizes by 1, and no true size is -1."""
        test = made_by(node.inputs[0], "Equal")
        given = [*required_inputs(test, 2), *required_inputs(node, 3)[1:]] if test else []
        if not given or not all(_is_small(v) and v not in self.padded for v in given):
            return None
        chosen = []
        for one, other, if_equal, otherwise in _columns([self.entries(value, depth) for value in given]):
            if one.known is not None and other.known is not None:
                chosen.append(if_equal if one.known == other.known else otherwise)
            elif one.is_natural and (other.known or 0) < 0:
                chosen.append(otherwise)
            else:
                return None
        return chosen

    def _most(self, value: ir.Value, depth: int) -> Size | None:
        """A whole number that no entry of any tensor is above."""
        if value not in self.data and (known := self.b.context.constant(value)) is not None:
            most = float(known.max(initial=0))
            return Size(self.b, math.ceil(most)) if most < _NO_BOUND else None
        if not _is_small(value) or value in self.padded:
            return self._bound(value, depth + 1)
        return _greatest([count.most for count in self.entries(value, depth)])

    def _bound(self, value: ir.Value, depth: int) -> Size | None:
        b, node = self.b, value.producer()
        magnitude = made_by(value, "Abs", "Neg")
        if value.dtype == ir.DataType.BOOL or made_by(
            magnitude.inputs[0] if magnitude else value, *_WITHIN_ONE
        ):
            return Size(b, 1)
        if node is None or depth > _DEEPEST:
            return None
        operator, given = node.op_type, required_inputs(node, len(node.inputs))
        if operator in ("ArgMax", "ArgMin"):
            return self[given[0]].count(b, attribute(node, "axis", 0)).room - 1
        if operator == "Clip":
            return self._most(high, depth) if (high := input_at(node, 2)) else None
        if operator in _NO_GREATER:
            return self._most(given[0], depth)
        if operator in ("ReduceSum", "CumSum") and (each := self._most(given[0], depth)):
            return each.at_least(0) * total(b, self[given[0]].shape(b)).room
        if operator not in ("Min", "Max", "Where", "Concat", "Add", "Mul"):
            return None
        bounds = [self._most(operand, depth) for operand in given[operator == "Where" :]]
        found = [bound for bound in bounds if bound]
        if operator == "Min":
            return reduce(Size.at_most, found) if found else None
        if len(found) < len(bounds) or operator not in ("Add", "Mul"):
            return _greatest(bounds)
        if operator == "Add":
            return found[0] + found[1]
        is_scaled = any((c := b.context.constant(v)) is not None and (c >= 0).all() for v in given)
        return found[0].at_least(0) * found[1].at_least(0) if is_scaled else None


def _is_small(value: ir.Value) -> bool:
    shape = static_shape(value)
    is_vector = shape is not None and math.prod(shape) == max(shape, default=1) <= _MOST_ENTRIES
    return is_vector and value.dtype in (INT32, INT64)


def _columns(lists: Sequence[list[Count]]) -> list[tuple[Count, ...]]:
    length = max(map(len, lists))
    return list(zip(*(entries * length if len(entries) == 1 else entries for entries in lists), strict=False))


def _greatest(bounds: Sequence[Size | None]) -> Size | None:
    found = [bound for bound in bounds if bound]
    return reduce(Size.at_least, found) if found and len(found) == len(bounds) else None
