import math

import numpy as np
import pytest

from farm.records.spec import GraphOptions
from farm.workers.convert import convert
from farm.workers.convert.context import Context
from farm.workers.convert.repairs.speed import is_among
from farm.workers.graph.reference import Reference
from farm.workers.job import run_pipeline
from tests.support.repairs import assert_same, text_task, unhealed
from tests.support.speed_examples import FORMS, example_task


@pytest.mark.parametrize("name", FORMS)
def test_a_faster_form_is_taken_only_where_it_is_equal(name, tmp_path):
    repair, count, *_ = FORMS[name]
    task = example_task(name, tmp_path)
    conversion, feed = convert(task), dict(np.load(task.samples[0]))
    assert sum(found.count for found in conversion.repairs if found.name == repair) == count
    if "keep" in feed:
        feed["keep"][0] = False
    assert_same(Reference(conversion.model_path(task)).run(feed), Reference(task.model).run(feed), 3e-3)


@pytest.mark.parametrize(
    ("name", "kernel", "is_there"), [("attention", b"_gemm_mha_v2", True), ("gelu spelt out", b"Erf", False)]
)
def test_the_engine_gets_the_faster_kernel(name, kernel, is_there, tmp_path):
    task = unhealed(example_task(name, tmp_path))
    assert run_pipeline(task).verification.outcome == "passed"
    assert (kernel in (task.folder / "model.plan").read_bytes()) == is_there


def test_only_a_form_beside_the_culprit_is_suspected(tmp_path):
    task = example_task("attention", tmp_path)
    repair = next(found for found in convert(task).repairs if found.name == "faster-attention")
    nodes = {node.op_type: node for node in Context(task).nodes()}
    assert [is_among(repair, [nodes[operator]]) for operator in ("Softmax", "Transpose")] == [True, False]


def test_a_job_that_keeps_its_types_keeps_its_graph(tmp_path):
    assert not convert(example_task("attention", tmp_path, "model")).repairs


def test_gelu_is_right_for_every_half_precision_number(tmp_path):
    graph = "(float16[63488, 1] x) => (float16[63488, 1] y) <float[1, 1] one = {1}> {"
    graph += " w = Cast<to=10>(one) h = MatMul(x, w) y = Gelu(h) }"
    task = text_task(tmp_path, graph, opset=20, graph=GraphOptions(precision="fp16"))
    conversion, every = convert(task), np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    x = every[np.isfinite(every)].reshape(-1, 1)
    exact = np.vectorize(lambda n: n * math.erfc(-n / math.sqrt(2)) / 2)(x.astype(np.float64))
    assert "faster-gelu" in {repair.name for repair in conversion.repairs}
    found = Reference(conversion.model_path(task)).run({"x": x})["y"]
    np.testing.assert_allclose(found, exact, rtol=2**-11, atol=4e-5)
