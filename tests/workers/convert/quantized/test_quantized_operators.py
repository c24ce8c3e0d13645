import numpy as np
import pytest

from farm.host import tensorrt_api
from farm.workers.convert import convert
from farm.workers.job import run_pipeline
from tests.support.quantized_examples import EXACT, ROUNDED, SCALARS, TIES, W
from tests.support.rewrites import (
    Fed,
    assert_conversion_matches,
    converted_nodes,
    floats,
    integers,
    one_node,
    written,
)
from tests.support.tasks import corpus_task
from tests.support.verifying import compare_graphs

HAS_INT8_CONVOLUTIONS = not tensorrt_api.load("rtx").version.startswith(("1.4.", "1.5.", "1.6."))


@pytest.mark.parametrize("name", EXACT)
def test_emulation_gives_the_same_results(name, tmp_path):
    assert_conversion_matches(EXACT[name], tmp_path, atol=1e-4)


@pytest.mark.parametrize("name", ROUNDED)
def test_emulation_gives_codes_within_one_step(name, tmp_path):
    _, conversion = assert_conversion_matches(ROUNDED[name], tmp_path, atol=1)
    assert "int8's speed" in conversion.repairs[0].cost


@pytest.mark.parametrize("name", TIES)
def test_ties_round_as_in_the_original(name, tmp_path):
    assert_conversion_matches(TIES[name], tmp_path, atol=0)


def operators_after(example, folder):
    task = example.task(folder)
    return [node.op_type for node in converted_nodes(task, convert(task))]


@pytest.mark.skipif(not HAS_INT8_CONVOLUTIONS, reason="needs TensorRT-RTX 1.7")
@pytest.mark.parametrize("name", ["conv-symmetric", "conv-centred"])
def test_symmetric_pairs_keep_int8_and_only_their_bias_becomes_float(name, tmp_path):
    operators = operators_after(EXACT[name], tmp_path)
    assert (operators.count("QuantizeLinear"), operators.count("DequantizeLinear")) == (1, 2)


@pytest.mark.parametrize("name", SCALARS)
def test_a_quantized_scalar_builds(name, tmp_path):
    result = run_pipeline(SCALARS[name].task(tmp_path))
    assert "quantized-weight" in [repair.name for repair in result.repairs]
    assert (result.verification.outcome, result.warnings) == ("passed", ())


def test_a_symmetric_model_goes_to_the_parser_untouched(tmp_path):
    text = """(float[n, 16] x) => (float[n, 8] y) {
        q = QuantizeLinear(x, scale, zero)
        rows = DequantizeLinear(q, scale, zero)
        weights = DequantizeLinear(w, scale, zero)
        y = MatMul(rows, weights)
    }"""
    example = written(text, {"x": floats(2, 16)}, 13, w=W, scale=np.float32(0.02), zero=np.int8(0))
    assert convert(example.task(tmp_path)).model_file is None


@pytest.mark.parametrize("name", ["int4", "int4-zero-points"])
def test_4_bit_weights_stay_at_4_bits_in_half_precision(name, tmp_path):
    task = EXACT[name].task(tmp_path, "fp16")
    conversion = convert(task)
    assert "DequantizeLinear" in [node.op_type for node in converted_nodes(task, conversion)]
    assert compare_graphs(task, conversion, ()).outcome == "passed"


def test_4_bit_weights_become_floats_in_full_precision(tmp_path):
    assert "DequantizeLinear" not in operators_after(EXACT["int4-pair"], tmp_path)


def test_no_integer_tensor_is_left_between_emulated_nodes(tmp_path):
    assert "Cast" not in operators_after(EXACT["pair-around-pool"], tmp_path)


@pytest.mark.parametrize("by_column", [False, True])
def test_dynamic_lstm_is_as_close_as_its_own_rounding(by_column, tmp_path):
    shape = (2, 32) if by_column else (2,)
    scaling = (
        np.abs(floats(*shape, scale=0.002)) + np.float32(0.002),
        integers(np.int8, *shape, low=0, high=0),
    )
    weights = [integers(np.int8, 2, rows, 32, low=-64, high=63) for rows in (16, 8)]
    inputs = Fed(floats(5, 2, 16), (0,)), *weights, floats(2, 64), *[None] * 4, *scaling, *scaling
    example = one_node("DynamicQuantizeLSTM", *inputs, hidden_size=8, direction="bidirectional")
    _, conversion = assert_conversion_matches(example, tmp_path, atol=0.01)
    assert "results differ a little" in conversion.repairs[0].cost


@pytest.mark.parametrize(
    "case",
    [
        "dynamic-quantize-matmul-integer",
        "qdq-asymmetric-uint8",
        "qdq-uint8-zero-point-0",
        "quantized-embedding-gather",
        "qlinear-conv",
    ],
)
def test_corpus_case_builds_and_states_its_cost(case, tmp_path):
    result = run_pipeline(corpus_task(tmp_path, case))
    assert result.verification.outcome == "passed"
    assert any("int8's speed" in (repair.cost or "") for repair in result.repairs)
