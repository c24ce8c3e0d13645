import numpy as np
import pytest

from farm.records.spec import GraphOptions
from farm.workers.convert import BlockedError
from farm.workers.convert.diagnosis.causes import plain_words
from tests.support.bundles import write_example
from tests.support.repairs import build, text_task
from tests.support.tasks import make_task

MANY_FAULTS = """(float[1,1,4,4] x, float[4] scales, float[1,1,2,2,2,2] big, bool c)
    => (float[] a, float[] b, float[] d, float[] e, int64[1] fine) <int64[1] flat = {-1}> {
    clean = Relu(x)
    [first] u = custom.Warp(clean)  [second] a = custom.Warp(u)
    [grow] b = Resize(clean, , scales)
    [conv4d] d = Conv(big, big)
    e = If(c) <then_branch = t () => (float[1,1,4,4] p) { [inner] p = custom.Blur(clean) },
               else_branch = f () => (float[1,1,4,4] q) { q = Neg(clean) }>
    row = Reshape(x, flat)  fine = ArgMax(row) }"""


def blocked(task):
    with pytest.raises(BlockedError) as raised:
        build(task)
    return raised.value


def test_every_blocker_is_listed_at_once_by_operator(tmp_path, capfd):
    error = blocked(text_task(tmp_path, MANY_FAULTS))
    assert {blocker.operator: blocker.nodes for blocker in error.blockers} == {
        "custom::Warp": ("first", "second"),
        "Resize": ("grow",),
        "Conv": ("conv4d",),
        "custom::Blur": ("inner",),
    }
    assert "rank-raised" in [repair.name for repair in error.repairs]
    assert "--freeze scales=VALUE" in error.hint
    assert not any(noise in str(error) for noise in ("false", "CUDA", "Cuda", ".cpp", "Error Code", "farm_"))
    assert capfd.readouterr() == ("", "")


def test_the_cut_that_is_offered_builds(tmp_path):
    hint = blocked(text_task(tmp_path / "whole", MANY_FAULTS)).hint
    names = tuple(hint.rpartition("--outputs ")[2].split()[0].split(","))
    assert set(names) == {"clean", "fine"}
    conversion, _ = build(text_task(tmp_path / "cut", MANY_FAULTS, graph=GraphOptions(outputs=names)))
    assert tuple(tensor.name for tensor in conversion.signature.outputs) == names


def test_a_fault_behind_an_unknown_operator_is_found(tmp_path):
    graph = (
        """(float[2] x) => (float[] y) { u = custom.Warp(x)  [late] y = MelWeightMatrix(u, u, u, u, u) }"""
    )
    assert [b.operator for b in blocked(text_task(tmp_path, graph)).blockers] == [
        "custom::Warp",
        "MelWeightMatrix",
    ]


def test_a_sequence_output_is_named(tmp_path):
    error = blocked(
        text_task(tmp_path, "(float[2] x) => (seq(float[2]) y) { r = Relu(x)  y = SequenceConstruct(r) }")
    )
    assert (error.blockers[0].operator, error.blockers[0].nodes) == ("output", ("y",))
    assert "--outputs r" in error.hint


def test_a_growing_state_that_the_body_reads_is_refused(tmp_path):
    graph = """(float[2] x, int64 iterations) => (float[?] y) {
        [decode] y = Loop(iterations, , x) <body = step (int64 i, bool go, float[?] s)
            => (bool on, float[?] t) {
            on = Identity(go)  sum = ReduceSum(s)  t = Concat<axis=0>(s, sum) }> }"""
    error = blocked(text_task(tmp_path, graph))
    assert [(b.operator, b.nodes) for b in error.blockers] == [("Loop", ("decode",))]
    assert "changes shape between iterations" in error.message
    assert "--freeze iterations=VALUE" in error.hint
    build(text_task(tmp_path / "frozen", graph, graph=GraphOptions(freeze={"iterations": "4"})))


def test_an_output_whose_rank_varies_is_refused(tmp_path):
    feeds = [{"x": np.ones((rows, 1, 3), np.float32)} for rows in (1, 2)]
    error = blocked(text_task(tmp_path, "(float[n,1,3] x) => (float[] y) { y = Squeeze(x) }", feeds))
    assert "rank varies" in error.message


def test_a_failure_that_names_no_node_is_traced_to_one(tmp_path):
    graph = """(float[n,4,4] x) => (float[n,4,4] y) {
        a = Neg(x)  b = Tanh(a)  c = Exp(b)  [product] d = MatMul(c, x)  e = Neg(d)  f = Tanh(e)
            y = Add(f, a) }"""
    task = text_task(tmp_path, graph, [{"x": np.ones((n, 4, 4), "f")} for n in (1, 3)], target="rtx:sm75")
    try:
        build(task)
    except BlockedError as error:
        assert [(b.operator, b.nodes) for b in error.blockers] == [("MatMul", ("product",))]
        assert "--outputs a,c" in error.hint
        assert "--fallback" in error.hint
    else:
        pytest.skip("unlike 1.7, this TensorRT-RTX has an fp32 matrix product for sm75")


@pytest.mark.parametrize(
    ("before", "operator", "is_hinted"),
    [
        ("a = Neg(x)  b = Tanh(a)  c = Exp(b)", "com.microsoft.SampleOp", True),
        ("c = Exp(x)", "com.microsoft.SampleOp", False),  # too little is left for an engine
        ("a = Neg(x)  b = Tanh(a)  c = Exp(b)", "com.microsoft.NoSuchThing", False),
    ],
)
def test_fallback_is_hinted_only_where_it_would_work(tmp_path, before, operator, is_hinted):
    model, samples = write_example(
        tmp_path, f"(float[2] x) => (float[2] y) {{ {before}  y = {operator}(c) }}"
    )
    assert ("--fallback" in blocked(make_task(tmp_path / "out", model, samples)).hint) == is_hinted


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('(antialias == 0) && "Antialiasing is not supported."', "Antialiasing is not supported"),
        ('Assertion failed: mode == "none": No reductions here.', "No reductions here"),
        (
            "[checkMacros.cpp::catchCudaError::229] Error Code 1: Cuda Runtime (In catchCudaError)",
            "",
        ),
        (
            "Invalid Node - n\nITensor::get: Error Code 3: API Usage Error (n: too few. In f at /b.cpp:8)",
            "n: too few",
        ),
        ("ITensor::get: Error Code 3: API Usage Error (question: too few. In f at /b.cpp:8)", "too few"),
    ],
)
def test_tensorrts_words_lose_their_noise(text, words):
    assert plain_words(text) == words


def test_a_map_output_is_named(tmp_path):
    graph = """(float[1,2] x) => (seq(map(int64, float)) y) {
        p = Softmax(x)  y = ai.onnx.ml.ZipMap<classlabels_int64s=[0,1]>(p) }"""
    error = blocked(text_task(tmp_path, graph))
    assert [blocker.operator for blocker in error.blockers] == ["output", "ai.onnx.ml::ZipMap"]
    assert all(words in error.hint for words in ("zipmap=False", "--outputs p"))


def test_a_predicted_length_is_named_with_every_resize_that_gets_it(tmp_path):
    graph = """(float[n] x) => (float[1,1,?] y) <int64 zero = {0}, int64 one = {1}, int64[2] behind = {1,2},
        float[3] scales = {1,1,2}, float[1,4,1] w = {1,2,3,4}, int64[1] second = {1}> {
        size = Abs(x)  whole = Ceil(size)  each = Cast<to=7>(whole)  total = ReduceSum<keepdims=0>(each)
        [frames] r = Range(zero, total, one)  f = Cast<to=1>(r)  u = Unsqueeze(f, behind)
        all = LSTM<hidden_size=1>(u, w, w)  s = Squeeze(all, second)  c = Transpose<perm=[1,2,0]>(s)
        [up] longer = Resize(c, , scales)  [again] y = Resize(longer, , scales) }"""
    error = blocked(text_task(tmp_path, graph, [{"x": np.ones(size, np.float32)} for size in (1, 5)]))
    assert [(b.operator, b.nodes) for b in error.blockers] == [
        ("Range", ("frames",)),
        ("Resize", ("up", "again")),
    ]
