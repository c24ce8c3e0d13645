import numpy as np
import onnx
import pytest

from farm.errors import InputError, ModelError
from farm.records.profile import Bounds, describe
from farm.records.shape_request import Observation, ShapeRequest
from farm.records.spec import GraphOptions, VerifyOptions
from farm.runtime.onnx_session import OnnxSession
from farm.shapes.export import paddle_text
from farm.workers.job import run_pipeline
from tests.conftest import has_gpu
from tests.support.bundles import (
    CUT_CASES,
    LABELS,
    OUTSIDER,
    SANDWICH,
    ZOOM,
    build_around,
    bundle_task,
    layout,
    matrices,
    rows,
    write_example,
    zooms,
)
from tests.support.repairs import corpus_cases
from tests.support.tasks import corpus_task, make_task

THREE = ["tensorrt 3", "onnxruntime 1", "tensorrt 3"]


def build(*arguments, **options):
    result = run_pipeline(bundle_task(*arguments, **options))
    assert result.verification.outcome == "passed", result.verification
    assert not [note for note in result.verification.notes if "fits no profile" in note]
    return result


def profiles(result, part):
    return [describe(profile) for profile in result.partition.parts[part].profiles]


def reasons(result):
    return {name: group.reason for group in result.partition.outside for name in group.nodes}


def batches(low, opt, high):
    return {"x": Bounds(kind="shape", min=(low, 4, 4), opt=(opt, 4, 4), max=(high, 4, 4))}


def test_bundle_has_its_parts_files_shares_and_reasons(tmp_path):
    result = build(tmp_path, SANDWICH, matrices(1, 3, 6))
    partition, folder = result.partition, tmp_path / "out"
    assert layout(result) == THREE
    assert [tensor.name for tensor in partition.parts[2].inputs] == ["c", "early"]
    assert {str(f.relative_to(folder)) for f in folder.rglob("*") if f.is_file()} == set(partition.files)
    assert [name for name, kind in partition.files.items() if kind == "engine"] == [
        "part-1/model.plan",
        "part-3/model.plan",
    ]
    described = dict(partition.describe())
    assert described["in TensorRT"] == "6 of 7 nodes (85.7%), 100% of the weights"
    assert described["outside"].startswith("com.microsoft::SampleOp (to_c): TensorRT-RTX ")
    assert result.verification.level == ("engine" if has_gpu() else "graph")


def test_model_that_builds_whole_gives_a_plain_engine(tmp_path):
    task = bundle_task(tmp_path, SANDWICH.replace(OUTSIDER, "Neg"), matrices(1, 3))
    assert run_pipeline(task).partition is None
    assert (task.folder / "model.plan").is_file()


def test_refusal_without_the_flag_names_it(tmp_path):
    with pytest.raises(ModelError) as refusal:
        run_pipeline(make_task(tmp_path / "out", *write_example(tmp_path, SANDWICH, matrices(1))))
    assert "--fallback" in refusal.value.hint


@pytest.mark.parametrize("case", corpus_cases("refuse"))
def test_refused_corpus_case_gives_a_bundle_or_says_that_none_is_worth_it(tmp_path, case):
    task = corpus_task(tmp_path, case, graph=GraphOptions(fallback=True))
    if case == "if-rank-really-varies":
        assert run_pipeline(task).verification.outcome == "passed"
    else:
        with pytest.raises(ModelError, match="no segment is worth an engine"):
            run_pipeline(task)
        assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("case", CUT_CASES)
def test_bundle_matches_when_cut_among_awkward_tensors(tmp_path, case):
    result = build_around(corpus_task(tmp_path, case, graph=GraphOptions(fallback=True, min_segment=1)), 0.5)
    assert result.partition.nodes.in_tensorrt == result.partition.nodes.total - 1
    assert result.verification.outcome == "passed", result.verification.reason


def test_small_segments_stay_outside_and_the_hint_says_what_would_do(tmp_path):
    with pytest.raises(ModelError, match="its segment has 3 nodes, and --min-segment is 4") as refusal:
        build(tmp_path, SANDWICH, matrices(1, 3), options={"min_segment": 4})
    assert refusal.value.code == "no-segment"
    assert refusal.value.hint.endswith("--min-segment 3")


def test_weight_that_onnxruntime_reads_counts_as_outside(tmp_path):
    graph = f"""(float[n,4,4] x) => (float[n,4,4] y) {{
        a = MatMul(x, w1)  b = MatMul(a, w2)  c = Add(b, lift)  d = {OUTSIDER}(c)  y = MatMul(d, w2) }}"""
    result = build(tmp_path, graph, matrices(2))
    assert layout(result) == ["tensorrt 3", "onnxruntime 2"]
    assert (result.partition.weight_bytes.in_tensorrt, result.partition.weight_bytes.total) == (128, 192)
    assert reasons(result)["to_y"] == "its segment has 1 node, and --min-segment is 3"


def test_constants_are_copied_into_each_part_that_needs_them(tmp_path):
    graph = SANDWICH.replace("a = MatMul(x, w1)", "w = Transpose(w1)  a = MatMul(x, w)").replace("w2", "w")
    result = build(tmp_path, graph, matrices(2))
    assert layout(result) == THREE
    assert not any(tensor.name == "w" for part in result.partition.parts for tensor in part.inputs)


def test_given_ranges_reach_every_engine_without_samples(tmp_path):
    result = build(tmp_path, SANDWICH, shapes=ShapeRequest(profiles=(batches(1, 4, 32), batches(64, 64, 64))))
    assert profiles(result, 2) == [
        "c [64, 4, 4], early [64, 4, 4]",
        "c [1..32, 4, 4] (opt 4x4x4), early [1..32, 4, 4] (opt 4x4x4)",
    ]


def test_max_that_would_be_slow_to_run_is_worked_out(tmp_path, monkeypatch):
    ran, run = [], OnnxSession.run
    monkeypatch.setattr(OnnxSession, "run", lambda self, feed: ran.append(len(feed["x"])) or run(self, feed))
    shapes, off = ShapeRequest(profiles=(batches(1, 4, 2_100_000),)), VerifyOptions(mode="off")
    task = bundle_task(tmp_path, SANDWICH.replace(OUTSIDER, "Neg"), shapes=shapes, verify=off)
    assert build_around(task, 0.5).partition.parts[2].profiles[0]["c"].max == (2_100_000, 4, 4)
    assert ran == [1, 4]


def test_logged_shapes_beyond_the_samples_reach_every_engine(tmp_path):
    seen = tuple(Observation(shapes={"x": (count, 4, 4)}) for count in (2, 9, 50))
    result = build(tmp_path, SANDWICH, matrices(9), shapes=ShapeRequest(observations=seen))
    assert profiles(result, 2) == ["c [2..50, 4, 4] (opt 9x4x4), early [2..50, 4, 4] (opt 9x4x4)"]


def test_static_model_has_static_engines(tmp_path):
    result = build(tmp_path, SANDWICH.replace("[n,", "[2,"))
    assert [part.profiles for part in result.partition.parts] == [(), (), ()]


def test_dynamic_model_without_shapes_is_asked_for_them(tmp_path):
    with pytest.raises(InputError, match="no shapes were given"):
        build(tmp_path, SANDWICH)


def test_size_that_follows_the_data_gets_room(tmp_path):
    result = build(tmp_path, ZOOM, zooms((4, 2), (8, 2)))
    assert profiles(result, 0) == ["x [1, 2, 4..8, 4..8] (opt 1x2x8x8)"]
    assert profiles(result, 2) == ["d [1, 2, 8..32, 8..32] (opt 1x2x16x16)"]


def test_cut_shapes_follow_paddles_rule(tmp_path):
    graph = f"""(float[n,4,4] x) => (float[n,4,4] y) {{
        size = Shape(x)  mean = ReduceMean<keepdims=0>(x)  ids = ArgMax<axis=2>(x)  f = Cast<to=1>(ids)
        a = Mul(f, mean)  wide = Expand(a, size)  b = Add(wide, lift)
        c = {OUTSIDER}(b)
        d = Mul(c, mean)  e = GatherElements<axis=2>(d, ids)  y = Expand(e, size) }}"""
    result = build(tmp_path, graph, matrices(2, 3))
    first, second = result.partition.shapes[:2]
    assert (first.shapes["mean"], first.values["size"]) == ((), (2, 4, 4))
    assert (len(first.values["ids"]), "ids" in second.values) == (8, False)
    assert result.partition.parts[2].profiles[0]["size"].max == (3, 4, 4)
    text = " ".join(paddle_text(result.partition.shapes).split())
    assert 'name: "mean" min_shape: 1 max_shape: 1 opt_shape: 1' in text
    assert "min_value: 2 min_value: 4 min_value: 4 max_value: 3" in text


def test_values_of_a_shape_tensor_input_are_followed_across_the_cut(tmp_path):
    graph = f"""(float[4,4] x, int64[3] size) => (float[?,4,4] y) {{
        a = Tanh(x)  wide = Expand(a, size)  b = Add(wide, lift)  c = {OUTSIDER}(b)
        d = Tanh(c)  e = Neg(d)  y = Exp(e) }}"""
    seen = tuple(Observation(shapes={"x": (4, 4), "size": (3,)}, values={"size": (n, 4, 4)}) for n in (2, 7))
    result = build(tmp_path, graph, shapes=ShapeRequest(observations=seen))
    assert profiles(result, 2) == ["c [2..7, 4, 4] (opt 7x4x4)"]


def test_strings_stay_outside(tmp_path):
    result = build(tmp_path, LABELS, rows(1, 5))
    assert layout(result) == ["tensorrt 3", "onnxruntime 1"]
    assert "strings" in reasons(result)["to_label"]


def test_model_that_takes_strings_is_cut_by_its_samples(tmp_path):
    graph = """(string[n] word) => (float[n,4] y) {
        ids = ai.onnx.ml.LabelEncoder<keys_strings=["a","b"], values_int64s=[1,2], default_int64=0>(word)
        a = Gather(w1, ids)  b = MatMul(a, w2)  y = Softmax(b) }"""
    result = build(tmp_path, graph, [{"word": np.array(list(text))} for text in ("ab", "bcaab")])
    assert layout(result) == ["onnxruntime 1", "tensorrt 3"]


def test_map_output_is_compared(tmp_path):
    graph = """(float[n,4] x) => (seq(map(int64, float)) y) {
        a = MatMul(x, w1)  b = MatMul(a, w2)  c = Softmax(b)
        y = ai.onnx.ml.ZipMap<classlabels_int64s=[0,1,2,3]>(c) }"""
    assert layout(build(tmp_path, graph, rows(1, 5))) == ["tensorrt 3", "onnxruntime 1"]


def test_sequence_never_crosses_into_an_engine(tmp_path):
    graph = f"""(float[n,4,4] x) => (float[n,4,4] y) {{
        a = Tanh(x)  t = Tanh(a)  b = Add(t, lift)  list = SequenceConstruct(a, b)
        one = Constant<value_int=1>()  taken = SequenceAt(list, one)  c = {OUTSIDER}(taken)
        more = SequenceInsert(list, c)  all = ConcatFromSequence<axis=0, new_axis=1>(more)
        zero = Constant<value_ints=[0]>()  d = ReduceSum<keepdims=0>(all, zero)  e = Neg(d)  y = Tanh(e) }}"""
    result = build(tmp_path, graph, matrices(1, 3))
    ends = [t for part in result.partition.parts if part.is_engine for t in (*part.inputs, *part.outputs)]
    assert {tensor.dtype for tensor in ends} == {"float32"}
    assert "is not a tensor" in reasons(result)["to_list"]


def test_node_with_a_blocked_body_goes_outside_with_what_the_body_reads(tmp_path):
    graph = f"""(float[n,4,4] x, bool flag) => (float[n,4,4] y) {{
        a = Neg(x)  early = Tanh(a)  b = Add(early, lift)
        c = If(flag) <then_branch = yes () => (float[n,4,4] r) {{ r = {OUTSIDER}(b) }},
                      else_branch = no () => (float[n,4,4] s) {{ s = Neg(early) }}>
        d = Tanh(c)  e = Neg(d)  y = Exp(e) }}"""
    feeds = [feed | {"flag": np.array(len(feed["x"]) > 1)} for feed in matrices(1, 3)]
    result = build(tmp_path, graph, feeds)
    assert layout(result) == THREE
    assert {tensor.name for tensor in result.partition.parts[1].inputs} == {"flag", "b", "early"}


def test_outputs_that_are_inputs_or_weights_and_inputs_that_nothing_reads(tmp_path):
    graph = SANDWICH.replace("x) => (", "x, float[2] idle) => (float[n,4,4] x, float[4,4] w1, ")
    result = build(tmp_path, graph, [feed | {"idle": np.ones(2, "f")} for feed in matrices(1, 3)])
    assert [output.name for output in result.verification.outputs] == ["x", "w1", "y", "early"]


def test_types_that_tensorrt_lacks_cross_a_cut_in_wider_ones(tmp_path):
    graph = f"""(float[n,4,4] x) => (float[n,4,4] y) {{
        a = Abs(x)  small = Cast<to=5>(a)  f = Cast<to=1>(small)  t = Tanh(f)  b = Add(t, lift)
        c = {OUTSIDER}(b)
        ids = Cast<to=5>(c)  sum = Add(ids, small)  y = Cast<to=1>(sum) }}"""
    result = build(tmp_path, graph, matrices(1, 3))
    assert [(b.name, b.engine_dtype) for b in result.partition.parts[2].bindings] == [("small", "int32")]


def test_options_apply_to_the_bundle(tmp_path):
    options = {"outputs": ("e",), "precision": "fp16", "min_segment": 2}
    result = build(tmp_path, SANDWICH, matrices(1, 3), options=options)
    assert layout(result) == ["tensorrt 3", "onnxruntime 1", "tensorrt 2"]
    assert [tensor.name for tensor in result.outputs] == ["e"]
    assert result.verification.outputs[0].max_abs_error > 1e-6
    assert {tensor.dtype for part in result.partition.parts for tensor in part.inputs} == {"float32"}


@pytest.mark.parametrize("opset", [9, onnx.defs.onnx_opset_version()])
def test_old_and_new_opsets(tmp_path, opset):
    assert layout(build(tmp_path, SANDWICH.replace("Tanh", "Abs"), matrices(1, 3), opset=opset)) == THREE


def test_operator_that_onnxruntime_lacks_too_is_explained(tmp_path):
    with pytest.raises(ModelError, match=r"onnxruntime, which cannot load it.*Magic"):
        build(tmp_path, SANDWICH.replace(OUTSIDER, "acme.Magic"), matrices(1))


def test_verification_can_be_turned_off_or_made_too_strict(tmp_path):
    off = bundle_task(tmp_path / "off", SANDWICH, matrices(2), verify=VerifyOptions(mode="off"))
    assert run_pipeline(off).verification.level == "none"
    strict = VerifyOptions(rtol=0, atol=1e-9)
    task = bundle_task(tmp_path / "on", SANDWICH, matrices(2), options={"precision": "fp16"}, verify=strict)
    assert run_pipeline(task).verification.outcome == "mismatch"


def test_output_that_the_model_itself_does_not_determine_is_not_called_wrong(tmp_path):
    def verification(name, factor, **tolerances):
        graph = SANDWICH.replace(
            "y = Relu(e)", f"k = Constant<value_float={factor}>()  f = Mul(e, k)  y = Sin(f)"
        )
        options = {"options": {"precision": "bf16"}, "verify": VerifyOptions(**tolerances)}
        return run_pipeline(bundle_task(tmp_path / name, graph, matrices(9), **options)).verification

    chaotic = verification("chaotic", "1e8")
    assert (chaotic.outcome, "too sensitive to compare" in chaotic.reason) == ("not-compared", True)
    assert {tensor.outcome for tensor in chaotic.inner} == {"passed"}
    assert verification("only-too-much-for-bf16", "1e3").outcome == "not-compared"
    assert verification("held-to-a-tolerance", "1e8", atol=0.1).outcome == "mismatch"


def test_required_verification_fails_without_a_gpu(tmp_path):
    if has_gpu():
        pytest.skip("needs a machine without a GPU")
    with pytest.raises(ModelError, match="--verify require cannot be met"):
        build(tmp_path, SANDWICH, matrices(2), verify=VerifyOptions(mode="require"))
