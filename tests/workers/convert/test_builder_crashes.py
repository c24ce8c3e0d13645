"""A real crash of TensorRT-RTX's builder, with the repair that would avoid it left out."""

from dataclasses import replace

import pytest

from farm.records.spec import GraphOptions
from farm.workers.convert import BlockedError
from farm.workers.job import run_pipeline
from farm.workers.pipeline.task import Cure
from tests.support import bundles

TWINS = """(float[3,4,4] x) => (float[3,4,4] y) <float none = {0}> {
    p = MatMul(x, w1)  sum = ReduceSum<keepdims=0>(p)  flag = Greater(sum, none)
    a = Tanh(p)  b = Tanh(p)  c = Where(flag, a, b)  d = MatMul(c, w2)  e = Neg(d)  y = Relu(e) }"""


def task_for(folder, **changes):
    task = bundles.bundle_task(folder, TWINS, bundles.matrices(3))
    spec = task.spec.model_copy(update={"graph": GraphOptions()} | changes)
    cures = (Cure("without", frozenset({"to_c"}), "twin-results"),)
    return replace(task, spec=spec, cures=cures, builds_apart=True)


def test_a_crash_is_a_refusal_that_names_its_node(tmp_path):
    with pytest.raises(BlockedError) as raised:
        run_pipeline(task_for(tmp_path))
    [blocker] = raised.value.blockers
    assert (blocker.nodes, blocker.cause.endswith("it crashes (Segmentation fault)")) == (("to_c",), True)
    assert "--fallback" in raised.value.hint


def test_a_bundle_goes_around_it(tmp_path):
    result = run_pipeline(task_for(tmp_path, graph=GraphOptions(fallback=True, min_segment=2)))
    assert result.verification.outcome == "passed" and "tensorrt" in bundles.layout(result)[-1]
