"""`y[mask] = f(x[mask])` loses its NonZero only where f treats each selected row by itself."""

import numpy as np
import pytest

from farm.workers.convert.driver import opened
from farm.workers.convert.repairs.operators.masks import assign_with_where
from farm.workers.graph.reference import Reference
from tests.support.repair_cases import CASES
from tests.support.repairs import assert_same, text_task

GRAPH = """(float[n,3] x, bool[n] mask, float[n] other) => (float[n,3] y)
    <int64 zero = {{0}}, int64 one = {{1}}, int64[1] first = {{0}}, int64[1] second = {{1}},
     int64[1] last = {{-1}}, int64[1] none = {{-99}}, float[3] table = {{5, 6, 7}},
     int64[2] narrow = {{-1, 1}}, int64[2] same = {{-1, 3}},
     int64[4] above = {{1, 0, -1, 0}}, int64[4] left = {{0, 1, 0, -1}}> {{
    found = NonZero(mask)  at = Transpose(found)  r = GatherND(x, at)
    dims = Shape(r)  count = Gather(dims, zero)  width = Gather(dims, one)
    numbers = Range(zero, count, one)  down = Reshape(numbers, narrow)  size = Shape(down)
    zeros = Expand(first, size)  tops = ReduceMax<keepdims=0>(r, last)
    {}
    y = ScatterND(x, at, new) }}"""
SUM = "flat = Reshape(mask, last)  ones = Cast<to=7>(flat)  sum = ReduceSum(ones)"
# PyTorch writes to rows element by element.
WRITE_ELEMENTS = """column = Unsqueeze(mask, {})  whole = Shape<start=0>(x)
    spread = Expand(column, whole)
    again = NonZero(spread)  elements = Transpose(again)  values = Reshape(new, last)
    y = ScatterND(x, elements, values)"""
ROW_WISE = [
    "new = Softmax(r)",
    "m = ReduceMean(r, last)  new = Sub(r, m)",
    "w = Cast<to=1>(width)  new = Div(r, w)",
    "new = Slice(r, last, none, second, last)",
    "new = Pad(r, left)",
    "t = Tanh(r)  new = Reshape(t, same)",
    "new = Expand(table, dims)",
    "places = Cast<to=1>(at)  new = Add(r, places)",
    "i = Cast<to=7>(r)  new = Gather(table, i)",
    "i = Cast<to=7>(r)  new = GatherElements<axis=1>(r, i)",
    "to = Concat<axis=1>(down, zeros)  new = ScatterND(r, to, tops)",
    "m = ReduceMax(r, last)  i = Cast<to=7>(m)  new = ScatterElements<axis=1>(r, i, m)",
    f"{SUM}  row = Shape<start=1>(x)  wanted = Concat<axis=0>(sum, row)  new = Expand(r, wanted)",
]
MIXING = [
    "new = Softmax<axis=0>(r)",
    "new = Softmax<axis=-2>(r)",
    "new = CumSum(r, zero)",
    "m = ReduceMean(r, first)  new = Sub(r, m)",
    "m = ReduceMax(r)  new = Sub(r, m)",
    "c = Cast<to=1>(count)  new = Div(r, c)",
    "s = Size(r)  c = Cast<to=1>(s)  new = Div(r, c)",
    "c = Cast<to=1>(down)  new = Add(r, c)",
    "new = Slice(r, last, none, first, last)",
    "new = Pad(r, above)",
    "t = Transpose(r)  new = Reshape(t, dims)",
    "new = Gather(r, numbers)",
    "new = GatherElements(r, zeros)",
    "m = ReduceMax(r, last)  new = ScatterElements(r, zeros, m)",
    f"{SUM}  c = Cast<to=1>(sum)  new = Div(r, c)",
    "t = Gather(r, zero)  new = Add(r, t)",
    "o = Unsqueeze(other, last)  new = Add(r, o)",
    "new = Add(r, tops)",  # right only for three rows, or one
    "to = Concat<axis=1>(zeros, zeros)  new = ScatterND(r, to, tops)",
    "to = Concat<axis=1>(down, down)  new = ScatterND(r, to, tops)",
    "back = Sub(count, down)  to = Concat<axis=1>(back, zeros)  new = ScatterND(r, to, tops)",
    "rest = Not(mask)  f = NonZero(rest)  there = Transpose(f)  new = GatherND(x, there)",
]


def rewritten(task):
    """The graph's file, if no NonZero is left in it."""
    with opened(task) as context:
        assign_with_where(context)
        context.save(task.folder / "dense.onnx")
        assert bool(context.repairs) != bool(context.nodes("NonZero"))
        return task.folder / "dense.onnx" if context.repairs else None


def by_elements(body, axis):
    return GRAPH.format(body).replace("y = ScatterND(x, at, new)", WRITE_ELEMENTS.format(axis))


@pytest.mark.parametrize(
    "graph", [*map(GRAPH.format, ROW_WISE), by_elements(ROW_WISE[0], "last")], ids=[*ROW_WISE, "elements"]
)
def test_what_treats_each_row_by_itself_is_done_on_all_rows(tmp_path, graph):
    task = text_task(tmp_path, graph)
    original, dense = Reference(task.model), Reference(rewritten(task))
    random = np.random.default_rng(0)
    for flags in ([1], [0, 1, 1, 0, 1], [1, 1, 1], [0, 0]):
        mask = np.array(flags, bool)
        x = np.where(mask[:, None], random.uniform(-3, 3, (len(mask), 3)), 1e6).astype("f")
        feed = {"x": x, "mask": mask, "other": x[:, 0]}
        assert_same(dense.run(feed), original.run(feed) if mask.any() else {"y": x}, 1e-12)


@pytest.mark.parametrize("body", MIXING)
def test_what_mixes_or_counts_rows_is_left(tmp_path, body):
    assert rewritten(text_task(tmp_path, GRAPH.format(body))) is None


def test_a_mask_that_is_spread_over_columns_is_left(tmp_path):
    assert rewritten(text_task(tmp_path, by_elements(ROW_WISE[0], "first"))) is None


def test_a_spline_keeps_no_size_that_depends_on_the_data(tmp_path):
    assert rewritten(CASES["masked-rows"].task(tmp_path))
