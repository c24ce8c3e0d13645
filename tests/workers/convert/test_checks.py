"""The network check, and the comparison of graphs."""

import numpy as np
import pytest

from farm.errors import ModelError
from farm.workers.convert.network import Network
from farm.workers.convert.network_check import check_network
from tests.support.engines import as_given, write_model
from tests.support.repairs import build, text_task
from tests.support.tasks import corpus_task
from tests.support.verifying import compare_graphs

RELU = "(float[2,3] x) => (float[2,3] y) { y = Relu(x) }"


def against(tmp_path, graph, other):
    task = text_task(tmp_path, graph)
    write_model(task.folder / "other.onnx", other)
    return task, as_given(task).model_copy(update={"model_file": "other.onnx"})


def test_a_changed_type_is_a_binding(tmp_path):
    conversion, _ = build(corpus_task(tmp_path, "double-io-and-weights"))
    assert [(b.role, b.name, b.engine_dtype) for b in conversion.bindings] == [
        ("input", "x", "float32"),
        ("output", "y", "float32"),
    ]


def test_an_input_that_the_parser_drops_is_noticed(tmp_path):
    task = corpus_task(tmp_path, "input-name-collides-with-weight")
    with pytest.raises(ModelError, match="input bias is missing"):
        check_network(as_given(task), Network(task, task.model))


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ("(float[2,3] x) => (int32[2,3] y) { y = Cast<to=6>(x) }", "y is int32, and should be float32"),
        ("(float[6] x) => (float[6] y) { y = Relu(x) }", r"input x has the shape \[6\]"),
        ("(float[2,3] x) => (float[2,3] z) { z = Relu(x) }", "y is missing; it has an output z"),
    ],
)
def test_a_network_that_differs_fails(tmp_path, other, words):
    task, conversion = against(tmp_path, RELU, other)
    with pytest.raises(ModelError, match=words):
        check_network(conversion, Network(task, conversion.model_path(task)))


def test_a_wrongly_declared_output_follows_the_graph(tmp_path):
    conversion, _ = build(text_task(tmp_path, "(float[2,3] x) => (float[6] y) { y = Relu(x) }"))
    assert conversion.signature.outputs[0].shape == (2, 3)
    assert "declares output y as [6]" in conversion.warnings[0]


def test_a_wrong_repair_is_a_mismatch_without_any_samples(tmp_path):
    verification = compare_graphs(*against(tmp_path, RELU, RELU.replace("Relu", "Abs")), [])
    assert (verification.level, verification.outcome) == ("graph", "mismatch")


def test_a_model_that_onnxruntime_lacks_is_not_compared(tmp_path):
    verification = compare_graphs(*against(tmp_path, RELU.replace("Relu", "custom.Warp"), RELU), [])
    assert verification.outcome == "not-compared"
    assert "cannot load the original" in verification.reason


def test_an_assumption_from_the_samples_is_recorded(tmp_path):
    conversion, _ = build(corpus_task(tmp_path, "squeeze-without-axes-batch-one"))
    assert "drops the axes [0, 1]" in conversion.repairs[0].assumption


def test_a_mask_is_not_made_dense_across_elements(tmp_path):
    graph = """(float[n] x) => (float[n] y) <float zero = {0}, int64 axis = {0}> {
        mask = Greater(x, zero)  found = NonZero(mask)  at = Transpose(found)  picked = GatherND(x, at)
        sums = CumSum(picked, axis)  y = ScatterND(x, at, sums) }"""
    task = text_task(tmp_path, graph, [{"x": np.array([1, -5, 2], np.float32)[:size]} for size in (2, 3)])
    conversion, profiles = build(task)
    assert [repair.name for repair in conversion.repairs] == ["nonzero", "bounded-sizes"]
    assert compare_graphs(task, conversion, profiles).outcome == "passed"


def test_only_the_dimension_that_the_parser_needs_is_made_static(tmp_path):
    graph = "(float[n,1,8] x, float[1,1,k] kernel) => (float[n,1,?] y) { y = Conv(x, kernel) }"
    task = text_task(tmp_path, graph, [{"x": np.ones((2, 1, 8), "f"), "kernel": np.ones((1, 1, 3), "f")}])
    conversion, _ = build(task)
    assert [tensor.shape for tensor in conversion.signature.inputs] == [("n", 1, 8), (1, 1, 3)]
    assert [repair.assumption for repair in conversion.repairs] == ["dimension 2 of kernel is always 3"]


EMPTY_BATCH = "(float[0,4] x) => (float[0,4] y) { y = Relu(x) }"


@pytest.mark.parametrize(("rows", "shape"), [((1, 5), (None, 4)), ((0, 5), (None, 4)), ((0,), (0, 4))])
def test_a_size_of_zero_is_dynamic_unless_the_samples_have_no_other(tmp_path, rows, shape):
    conversion, profiles = build(
        text_task(tmp_path, EMPTY_BATCH, [{"x": np.ones((n, 4), "f")} for n in rows])
    )
    assert [tensor.shape for tensor in (*conversion.signature.inputs, *conversion.signature.outputs)] == [
        shape
    ] * 2
    assert max((profile["x"].max[0] for profile in profiles), default=0) == max(rows)


def test_an_engine_that_would_fit_no_sample_is_not_built(tmp_path):
    graph, feeds = EMPTY_BATCH.replace("0", "1"), [{"x": np.ones((n, 4), "f")} for n in (2, 5, 1)]
    with pytest.raises(ModelError, match=r"fit none of the samples: the first has x 2x4"):
        build(text_task(tmp_path / "none", graph, feeds[:2]))
    assert build(text_task(tmp_path / "one", graph, feeds))[0].signature.inputs[0].shape == (1, 4)
