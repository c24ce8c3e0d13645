import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from farm.errors import ModelError
from farm.models.graph_protos import graph_protos
from farm.workers.convert import convert
from farm.workers.convert.repairs.precision import narrowing
from farm.workers.job import run_pipeline
from tests.support.precision_examples import OVERFLOWING, SCAN, SENSITIVE, SQUARES, W, X, around
from tests.support.quantized_examples import EXACT
from tests.support.rewrites import converted_nodes, floats, written
from tests.support.tasks import corpus_task
from tests.support.verifying import compare_graphs

HALF = {"fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}
PLAIN = around("a = Add(h, bias) r = Relu(a)", bias=floats(16))
NATIVE_HALF = written(
    "(float16[n, 16] x) => (float16[n, 16] y) { [matmul] h = MatMul(x, w) y = Relu(h) }",
    {"x": floats(2, 16).astype(np.float16)},
    w=W.astype(np.float16),
)


def result_types(task, conversion):
    """Each node's name, or else its operator, to the type of its first result. Types must be consistent."""
    model = onnx.load(conversion.model_path(task))
    model = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    graphs = list(graph_protos(model.graph))
    types = {v.name: v.type.tensor_type.elem_type for g in graphs for v in (*g.value_info, *g.output)}
    # A node that is taken out of a branch gets a longer name.
    nodes = [n for g in graphs for n in g.node]
    copies = {n.name.partition("/farm")[0]: types[n.output[0]] for n in nodes if n.op_type != "Cast"}
    return copies | {key: types[n.output[0]] for n in nodes for key in (n.name, n.op_type)}


def outcome(task, conversion):
    return compare_graphs(task, conversion, ()).outcome


@pytest.mark.parametrize("precision", HALF)
def test_the_inside_is_half_and_the_edges_keep_their_types(precision, tmp_path):
    task = PLAIN.task(tmp_path, precision)
    conversion = convert(task)
    graph = onnx.load(conversion.model_path(task)).graph
    assert [node.op_type for node in graph.node] == ["Cast", "MatMul", "Add", "Relu", "MatMul", "Cast"]
    assert {weight.data_type for weight in graph.initializer} == {HALF[precision]}
    assert [*graph.input, *graph.output] == [*PLAIN.model.graph.input, *PLAIN.model.graph.output]
    assert ([repair.name for repair in conversion.repairs], conversion.warnings) == ([precision], ())


@pytest.mark.parametrize("precision", HALF)
@pytest.mark.parametrize("name", SENSITIVE)
def test_nodes_known_to_need_fp32_keep_it(name, precision, tmp_path):
    task = SENSITIVE[name].task(tmp_path / "unseen", precision, samples=False)
    conversion = convert(task)
    types = result_types(task, conversion)
    assert (types["subject"], types["last"]) == (TensorProto.FLOAT, HALF[precision])
    checked = SENSITIVE[name].task(tmp_path / "unseen", precision)
    assert outcome(checked, conversion) == "passed"


@pytest.mark.parametrize("name", sorted(SENSITIVE.keys() - {"layer-norm"}))
@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
def test_the_graph_check_sees_what_goes_wrong_without_that(name, tmp_path, monkeypatch):
    monkeypatch.setattr(narrowing, "sensitive_nodes", lambda *_: {})
    conversion = convert(SENSITIVE[name].task(tmp_path, "fp16", samples=False))
    assert outcome(SENSITIVE[name].task(tmp_path, "fp16"), conversion) == "mismatch"


@pytest.mark.parametrize("name", SQUARES)
def test_squares_under_a_root_or_a_logarithm_keep_fp32(name, tmp_path, monkeypatch):
    task = SQUARES[name].task(tmp_path, "fp16")
    conversion = convert(task)
    types = result_types(task, conversion)
    assert (types["subject"], types["first"]) == (TensorProto.FLOAT, TensorProto.FLOAT16)
    assert outcome(task, conversion) == "passed"

    monkeypatch.setattr(narrowing, "sensitive_nodes", lambda *_: {})
    assert outcome(task, convert(task)) == "mismatch"


def test_a_square_that_no_root_takes_back_runs_in_fp16(tmp_path):
    task = around("kept = Relu(h) [subject] r = Mul(kept, kept)").task(tmp_path, "fp16")
    assert result_types(task, convert(task))["subject"] == TensorProto.FLOAT16


@pytest.mark.usefixtures("loops_kept")
@pytest.mark.parametrize("name", OVERFLOWING)
def test_nodes_that_overflow_on_the_samples_keep_fp32(name, tmp_path):
    task = OVERFLOWING[name].task(tmp_path, "fp16")
    conversion = convert(task)
    types = result_types(task, conversion)
    assert (types["subject"], types["MatMul"]) == (TensorProto.FLOAT, TensorProto.FLOAT16)
    assert "subject" in next(repair.nodes for repair in conversion.repairs if repair.name == "fp32-range")
    assert outcome(task, conversion) == "passed"


def test_a_scan_builds_with_its_body_in_half_precision(tmp_path):
    result = run_pipeline(SCAN.task(tmp_path, "fp16"))
    assert (result.warnings, result.verification.outcome) == ((), "passed")


@pytest.mark.parametrize("precision", HALF)
def test_an_integer_result_stays_exact(precision, tmp_path):
    task = EXACT["matmul-integer"].task(tmp_path, precision)
    assert outcome(task, convert(task)) == "passed"


def test_bf16_spares_the_operators_that_tensorrt_lacks_in_it(tmp_path):
    text = "(float[n, 2, 4, 4] x) => (float[n, 2, 4, 4] y) { up = ConvTranspose(x, k) y = Conv(up, k) }"
    result = run_pipeline(
        written(text, {"x": floats(1, 2, 4, 4)}, k=floats(2, 2, 3, 3)).task(tmp_path, "bf16")
    )
    assert {"bf16", "fp32-kernels"} <= {repair.name for repair in result.repairs}


def test_without_samples_the_range_is_a_stated_assumption(tmp_path):
    (repair,) = convert(PLAIN.task(tmp_path, "fp16", samples=False)).repairs
    assert "--samples" in repair.assumption


def test_a_tiny_epsilon_does_not_become_zero(tmp_path):
    example = around(
        "a = Relu(h) [subject] safe = Add(a, epsilon) r = Div(a, safe)", epsilon=np.float32(1e-12)
    )
    task = example.task(tmp_path, "fp16")
    assert result_types(task, convert(task))["Div"] == TensorProto.FLOAT


def test_sizes_computed_in_floats_stay_exact(tmp_path):
    example = around(
        """length = Shape<start = 1, end = 2>(h)
        real = Cast<to = 1>(length)
        [subject] same = Mul(real, one)
        end = Cast<to = 7>(same)
        r = Slice(h, start, end, axis)""",
        {"x": floats(1, 2049, 16)},
        one=np.float32(1),
        start=[0],
        axis=[1],
    )
    task = example.task(tmp_path, "fp16")
    assert outcome(task, convert(task)) == "passed"


@pytest.mark.parametrize(
    "rest", ["far = Greater(real, limit) y = Cast<to = 7>(far)", "y = CastLike(real, position)"]
)
def test_positions_stay_exact_in_a_model_with_no_matmul(rest, tmp_path):
    text = f"(int64[n] position) => (int64[n] y) {{ real = Cast<to = 1>(position) {rest} }}"
    task = written(text, {"position": np.arange(4090, 4100)}, limit=np.float32(4096)).task(tmp_path, "fp16")
    assert "fp16" not in [repair.name for repair in convert(task).repairs]


def test_weights_are_converted_one_at_a_time(tmp_path):
    layers = " ".join(f"h{index + 1} = MatMul(h{index}, w{index})" for index in range(16))
    weights = {f"w{index}": floats(1024, 1024, scale=0.03) for index in range(16)}
    example = written(f"(float[n, 1024] h0) => (float[n, 1024] h16) {{ {layers} }}", {}, **weights)
    task = example.task(tmp_path, "fp16", samples=False)
    tracemalloc.start()
    convert(task)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * weights["w0"].nbytes


def test_a_stretch_between_fp32_nodes_is_not_worth_two_casts(tmp_path):
    body = "a = LayerNormalization(h, gain) [subject] b = Relu(a) r = LayerNormalization(b, gain)"
    task = around(body, gain=floats(16)).task(tmp_path, "fp16")
    assert [node.op_type for node in converted_nodes(task, convert(task))].count("Cast") == 4


def test_an_output_that_is_also_read_inside_keeps_its_name_and_type(tmp_path):
    text = (
        "(float[n, s, 16] x) => (float[n, s, 16] h, float[n, s, 16] y) { h = MatMul(x, w) y = MatMul(h, w) }"
    )
    result = run_pipeline(written(text, X, w=W).task(tmp_path, "fp16"))
    assert [(tensor.name, tensor.dtype) for tensor in result.outputs] == [("h", "float32"), ("y", "float32")]
    assert (result.bindings, result.verification.outcome) == ((), "passed")


def test_a_request_that_changes_nothing_is_announced(tmp_path):
    text = "(float[n, s, 16] x) => (float[n, s, 16] y) { y = LayerNormalization(x, gain) }"
    (warning,) = convert(written(text, X, gain=floats(16)).task(tmp_path, "fp16")).warnings
    assert "--precision fp16 had no effect" in warning and "normalizations" in warning


def test_symmetric_pairs_pass_through(tmp_path):
    task = EXACT["conv-symmetric"].task(tmp_path, "fp16")
    conversion = convert(task)
    kinds = [node.op_type for node in converted_nodes(task, conversion) if node.op_type != "Constant"]
    assert kinds[:3] == ["QuantizeLinear", "DequantizeLinear", "DequantizeLinear"] and "Cast" not in kinds
    assert "Q/DQ" in conversion.warnings[0]


@pytest.mark.parametrize("name", ["dynamic-matmul", "gemm-to-float"])
def test_emulated_integer_matmuls_run_in_fp16_without_overflow(name, tmp_path):
    task = EXACT[name].task(tmp_path, "fp16")
    conversion = convert(task)
    types = result_types(task, conversion)
    assert types.get("MatMul", types.get("Gemm")) == TensorProto.FLOAT16
    assert outcome(task, conversion) == "passed"


@pytest.mark.parametrize("precision", ["model", "fp16"])
def test_a_half_precision_model_is_left_alone(precision, tmp_path):
    conversion = convert(NATIVE_HALF.task(tmp_path, precision))
    assert (conversion.model_file, conversion.warnings) == (None, ())


def test_fp32_widens_a_half_precision_model(tmp_path):
    task = NATIVE_HALF.task(tmp_path, "fp32")
    conversion = convert(task)
    types = result_types(task, conversion)
    assert (types["matmul"], types["Cast"]) == (TensorProto.FLOAT, TensorProto.FLOAT16)
    assert outcome(task, conversion) == "passed"


def test_fp32_leaves_a_single_precision_model_alone(tmp_path):
    assert convert(PLAIN.task(tmp_path, "fp32")).model_file is None


def test_an_fp16_norm_is_widened_without_a_flag(tmp_path):
    task = corpus_task(tmp_path, "fp16-layernorm-overflow")
    conversion = convert(task)
    types = result_types(task, conversion)
    assert {types[kind] for kind in ("Pow", "ReduceMean", "Sqrt", "Div")} == {TensorProto.FLOAT}
    assert outcome(task, conversion) == "passed"


def test_bf16_is_refused_for_a_gpu_without_it(tmp_path):
    with pytest.raises(ModelError, match="rtx:sm75 has no bf16"):
        convert(PLAIN.task(tmp_path, "bf16", target="rtx:sm75"))
