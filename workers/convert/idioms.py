"""Small computations that several lowerings need, in forms that every TensorRT builds."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from farm.workers.convert.builder import Builder
from farm.workers.convert.sizes import Size, expand, known_type, positions

BOOL, FLOAT, INT32, INT64 = ir.DataType.BOOL, ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT64
DATA_DEPENDENT = "the output's size depends on the data, so the engine waits for the GPU there"

Step = Callable[[Builder, Sequence[ir.Value]], tuple[ir.Value, Sequence[ir.Value]]]


def widened(b: Builder, value: ir.Value) -> ir.Value:
    """In a type that TensorRT can compute in, and sum in without loss: 32 bits at least."""
    dtype = known_type(value)
    if dtype.is_floating_point():
        return value if dtype.bitwidth >= 32 else b.cast(value, FLOAT)
    return b.cast(value, INT32 if dtype.bitwidth < 32 or dtype == INT32 else INT64)


def opaque(b: Builder, value: ir.Value) -> ir.Value:
    """The same floats, by way of the plainest step that TensorRT neither drops nor sees through."""
    return b.Where(b.IsNaN(value), np.nan, value)


def extremes(dtype: ir.DataType) -> tuple[float, float]:
    """Values that none of the type is below, and above."""
    return (-np.inf, np.inf) if dtype.is_floating_point() else (int(dtype.min), int(dtype.max))


def clamp(b: Builder, index: ir.Value, size: Size) -> ir.Value:
    return b.Max(b.Min(index, (size - 1).scalar(known_type(index))), 0)


def is_inside(b: Builder, index: ir.Value, size: Size) -> ir.Value:
    return b.And(b.Greater(index, -1), b.Less(index, size.scalar(known_type(index))))


def floor_divide(b: Builder, dividend: ir.Value, divisor: ir.Value | int) -> ir.Value:
    """Of integers. ONNX's Div rounds towards zero."""
    return b.Div(b.Sub(dividend, b.Mod(dividend, divisor)), divisor)


def any_of(b: Builder, mask: ir.Value) -> ir.Value:
    """False for an empty mask too."""
    return b.Greater(b.ReduceSum(b.cast(mask, INT32), keepdims=0), 0)


def either(b: Builder, condition: ir.Value, then: ir.Value, other: ir.Value) -> ir.Value:
    if then.dtype == BOOL:  # onnxruntime has no Where for them
        return b.Or(b.And(condition, then), b.And(b.Not(condition), other))
    return b.Where(condition, then, other)


def in_slots(b: Builder, slots: ir.Value, chosen: ir.Value, length: Size) -> ir.Value:
    """The positions of a vector's chosen entries, each in its slot. A spare last slot takes the rest."""
    blank = expand(b, b.constant(0), length + 1)
    return b.ScatterElements(blank, b.Where(chosen, slots, length.scalar()), positions(length))


def place(b: Builder, slots: ir.Value, chosen: ir.Value, length: Size, count: ir.Value) -> ir.Value:
    """The positions of the `count` chosen entries of a vector, each put in its slot.

    A Slice is the one layer through which TensorRT-RTX gives a tensor a size that depends on the data.
    """
    placed = in_slots(b, slots, chosen, length)
    count = b.Reshape(b.cast(count, INT64), [1])
    # TensorRT computes a size on the host if it can, and wants the inputs there. A scatter stops it.
    return b.Slice(placed, [0], b.ScatterElements(count, np.zeros(1, np.int64), count), [0])


def repeat_while(b: Builder, go: ir.Value, states: Sequence[ir.Value], step: Step) -> Sequence[ir.Value]:
    """A Loop over states that keep their shapes. `step` gives whether to go on, and the next states."""
    inner = b.context.builder(b.origin)
    counter, going = inner.parameter(INT64, []), inner.parameter(BOOL, [])
    carried = [inner.parameter(known_type(state), state.shape) for state in states]
    again, following = step(inner, carried)
    body = inner.body([counter, going, *carried], [again, *following])
    results = b.multi("Loop", len(states), None, go, *states, body=body)
    for result, state in zip(results, states, strict=True):
        result.type, result.shape = state.type, state.shape
    return results


def as_data(b: Builder, value: ir.Value) -> ir.Value:
    """The same numbers, behind a layer that TensorRT never evaluates on the host.

    TensorRT traces each size back through simple layers. Where that reaches an input of static shape, it
    wants the input as a shape tensor: an integer whose range is in the profile.
    """
    return b.Squeeze(b.CumSum(b.Unsqueeze(value, [0]), 0), [0])


def channels_first(b: Builder, x: ir.Value, rank: int) -> ir.Value:
    return b.Transpose(x, perm=[0, rank - 1, *range(1, rank - 1)])


def channels_last(b: Builder, x: ir.Value, rank: int) -> ir.Value:
    return b.Transpose(x, perm=[0, *range(2, rank), 1])


def add_bias(b: Builder, x: ir.Value, bias: ir.Value | None) -> ir.Value:
    return x if bias is None else b.Add(x, bias)


def from_the_start(b: Builder, index: ir.Value, size: Size) -> ir.Value:
    """An index that may count from the end."""
    return b.Where(b.Less(index, 0), b.Add(index, size.scalar()), index)
