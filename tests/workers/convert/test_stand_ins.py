import numpy as np
import pytest

from farm.runtime.onnx_session import OnnxRuntimeError
from farm.workers.convert import BlockedError, convert
from farm.workers.graph.reference import Reference
from tests.support.branch_cases import BRANCH_CASES
from tests.support.flow_cases import branches
from tests.support.repairs import assert_same, build, repair_names, text_task

_DOUBLED = branches("p = Concat<axis=1>(x, r)", "q = Neg(x)", before="r = Slice(x, first, three)")


def _feed(size, flag):
    return {"x": np.random.default_rng(size).normal(size=(size, 4)).astype("f"), "flag": np.array(flag)}


@pytest.mark.parametrize("name", BRANCH_CASES)
def test_the_converted_graph_runs_at_every_size_that_the_original_runs(tmp_path, name):
    case = BRANCH_CASES[name]
    task = case.task(tmp_path)
    conversion, _ = build(task)
    assert case.repair in repair_names(conversion) and not conversion.warnings
    original, converted = Reference(task.model), Reference(conversion.model_path(task))
    for size in range(min(case.sizes), max(case.sizes) + 1):
        for feed in (_feed(size, False), _feed(size, True)):
            try:
                expected = original.run(feed)
            except OnnxRuntimeError:
                assert feed["flag"] and size % 2
            else:
                assert_same(converted.run(feed), expected, 1e-6)


def test_a_branch_under_a_flag_that_no_guard_helps_is_named(tmp_path):
    with pytest.raises(BlockedError, match=r"If node .* cannot both be computed") as raised:
        convert(text_task(tmp_path, _DOUBLED, [_feed(3, True), _feed(5, False)]))
    assert "--freeze" in raised.value.hint


def test_shapes_between_the_samples_that_fail_are_warned_of(tmp_path):
    graph = branches("a, b = Split<num_outputs=2>(x)  p = Concat<axis=1>(a, b)", "q = Neg(x)")
    [warning] = convert(text_task(tmp_path, graph, [_feed(4, True), _feed(8, False)])).warnings
    assert "fails at shapes that only one of them can run, such as x 5x4" in warning
