"""Models that parse, and then fail in the builder."""

import pytest

from farm.workers.job import run_pipeline
from tests.support.bundles import bundle_task, layout, matrices, two_loops_task


def test_nodes_without_a_kernel_are_found_and_the_rest_is_kept(tmp_path, capsys):
    graph = """(float[n,4,4] x) => (float[n,4,4] y) {
        a = Neg(x)  b = Tanh(a)  c = Exp(b)  first = MatMul(c, w1)
        d = Neg(first)  e = Tanh(d)  f = Exp(e)  second = MatMul(f, w2)
        g = Neg(second)  h = Tanh(g)  y = Exp(h) }"""
    result = run_pipeline(bundle_task(tmp_path, graph, matrices(1, 3), target="rtx:sm75"))
    if result.partition is None:
        pytest.skip("unlike 1.7, this TensorRT-RTX has an fp32 matrix product for sm75")
    assert layout(result) == ["tensorrt 3", "onnxruntime 1"] * 2 + ["tensorrt 3"]
    assert [group.nodes for group in result.partition.outside] == [("to_first", "to_second")]
    assert result.verification.outcome == "passed"
    assert capsys.readouterr().out.count("it does not build") == 1


@pytest.mark.usefixtures("loops_kept")
def test_node_that_fails_only_in_company_starts_the_next_engine(tmp_path):
    result = run_pipeline(two_loops_task(tmp_path))
    assert [part.runs_in for part in result.partition.parts] == ["tensorrt", "tensorrt"]
    assert result.partition.outside == ()
    assert result.verification.outcome == "passed"
