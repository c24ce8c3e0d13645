import tracemalloc
from dataclasses import replace

import numpy as np
import onnx
import pytest

from farm.errors import InputError, ModelError
from farm.host import tensorrt_api
from farm.records.budget import Accuracy, Measurement
from farm.workers.convert import convert
from farm.workers.graph.reference import Reference
from farm.workers.job import run_pipeline
from farm.workers.quantize.holdout import split_samples
from farm.workers.verify.budget import Measured
from tests.support import quantizing as models
from tests.support.fused_examples import FUSED
from tests.support.quantizing import chain, quantized, rows, task_for
from tests.support.repairs import unhealed

HAS_INT8_CONVOLUTIONS = tensorrt_api.load("rtx").release >= (1, 7)


def unseen_error(original, made, feed=rows):
    runs = [Reference(path) for path in (original, made)]
    expected, actual = (
        np.concatenate([run.run(feed(seed))["y"] for seed in range(900, 908)]) for run in runs
    )
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def coded_layers(path):
    """The type of the codes of each layer that has Q/DQ on its input, and a scale for each output."""
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    makers = {node.output[0]: node for node in graph.node}
    stored = {w.name: w for w in graph.initializer}
    stored |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    found = []
    for node in (node for node in graph.node if node.op_type in ("MatMul", "Gemm", "Conv")):
        x, weights = (makers.get(name) for name in node.input[:2])
        if weights and weights.op_type == "DequantizeLinear":
            codes, scales, zeros = (onnx.numpy_helper.to_array(stored[name]) for name in weights.input)
            assert (x.op_type, makers[x.input[0]].op_type) == ("DequantizeLinear", "QuantizeLinear")
            assert scales.shape == (codes.shape[weights.attribute[0].i],) and not zeros.any()
            found.append(codes.dtype.name)
    return found


@pytest.mark.parametrize(
    ("precision", "codes", "most"), [("int8", "int8", 0.02), ("fp8", "float8_e4m3fn", 0.06)]
)
def test_a_model_is_quantized_built_and_measured(precision, codes, most, tmp_path):
    task = task_for(tmp_path, models.perceptron(), precision)
    result, graph = run_pipeline(task), task.folder / "quantized/model.onnx"
    assert coded_layers(graph) == [codes] * 2
    assert 0.001 < unseen_error(task.model, graph) < most
    assert (result.quantization.quantized, result.quantization.share, result.accuracy.samples) == (2, 1, 8)
    [found] = result.accuracy.measurements
    assert (found.output, found.measure, found.limit, found.rows) == ("y", "cosine", 0.99, 128)
    assert 0.99 < found.value < 1 and precision in [repair.name for repair in result.repairs]
    assert any("before sm89" in warning for warning in result.warnings) == (precision == "fp8")


def test_outlying_channels_cost_no_accuracy(tmp_path):
    task = task_for(tmp_path, models.with_outliers())
    assert unseen_error(task.model, quantized(task)[0].model) < 0.03  # one plain scale gives 0.7


def test_a_channel_that_was_quiet_on_the_samples_has_room_to_fire(tmp_path):
    def features(seed):
        """As before a classifier: each row has one loud channel, and the samples show only half of them."""
        x = np.abs(models.normal(seed, 2, models.WIDTH, scale=0.1))
        x[[0, 1], np.random.default_rng(seed).integers(0, 16, 2) + 16 * (seed >= 900)] = 5
        return {"x": x}

    task = task_for(tmp_path, chain("y = MatMul(x, a)"), feed=features, count=32)
    assert unseen_error(task.model, quantized(task)[0].model, features) < 0.05


@pytest.mark.skipif(not HAS_INT8_CONVOLUTIONS, reason="needs TensorRT-RTX 1.7")
def test_padded_grouped_and_one_dimensional_convolutions(tmp_path):
    task = task_for(tmp_path, models.convolutions(), feed=models.images)
    result, graph = run_pipeline(task), task.folder / "quantized/model.onnx"
    assert (coded_layers(graph), result.verification.outcome != "mismatch") == (["int8"] * 3, True)
    assert unseen_error(task.model, graph, models.images) < 0.04


def test_only_the_harmful_layer_stays_in_fp32(tmp_path):
    task = task_for(tmp_path, models.with_a_fragile_layer(), "int8", "error=0.04")
    made, result = quantized(task)
    [left] = result.quantization.left
    assert (left.node, left.reason, left.harm > 0.1) == ("frail", "to keep the budget", True)
    assert (coded_layers(made.model), result.quantization.share) == (["int8"] * 3, 0.75)
    assert unseen_error(task.model, made.model) < 0.04


def test_an_impossible_budget_fails_with_the_best_figure(tmp_path):
    with pytest.raises(ModelError, match=r"with 2 of 4 layers in int8, error of y is 0\.0\d+ ") as raised:
        quantized(task_for(tmp_path, models.with_a_fragile_layer(), "int8", "error=0.001"))
    assert raised.value.code == "over-budget"


def test_half_precision_leaves_the_harmful_layer_in_fp32(tmp_path):
    task = task_for(tmp_path, models.with_a_fragile_layer(), "bf16", "error=0.02")
    result = run_pipeline(task)
    assert [(layer.node, layer.harm > 0.05) for layer in result.quantization.left] == [("frail", True)]
    assert [cure.nodes for cure in result.cures] == [("big", "h", "frail")]
    assert 0.001 < result.accuracy.measurements[0].value < 0.02
    assert {path.name for path in task.folder.iterdir() if path.is_dir()} == {"healed"}


def test_half_precision_fails_a_budget_that_it_cannot_keep(tmp_path):
    task = task_for(tmp_path, chain("y = MatMul(x, a)"), "fp16", "error=0.0001")
    with pytest.raises(ModelError, match=r"with 1 of 1 layers in fp16, error of y is 0\.000[2-9]"):
        run_pipeline(task)
    with pytest.raises(ModelError, match=r"graph does not keep the budget: error of y is 0\.000[2-9]"):
        run_pipeline(unhealed(task))


@pytest.mark.parametrize(("rows", "warned"), [(59, True), (60, False)])
def test_top1_on_few_rows_gets_a_warning(rows, warned):
    found = Measurement(output="y", measure="top1", limit=0.95, value=1, rows=rows)
    warnings = Measured(Accuracy(level="graph", samples=rows, measurements=(found,))).findings()["warnings"]
    assert ["that takes 60" in warning for warning in warnings] == [True] * warned


def test_masked_positions_are_left_out(tmp_path):
    task = task_for(tmp_path, models.encoder(tmp_path), feed=models.texts)
    [found] = run_pipeline(task).accuracy.measurements
    masks = [np.load(path)["mask"] for path in split_samples(task).holdout.held_out]
    assert found.rows == np.sum(masks) < np.size(masks)


def test_the_judge_is_given_the_quantized_graph_and_the_budget_the_cut_model(tmp_path):
    task = task_for(tmp_path, models.perceptron(), outputs=("h",), io_precision="fp16")
    made, result = quantized(task)
    conversion = convert(made)
    assert coded_layers(conversion.reference_path(made)) == ["int8"]
    assert (coded_layers(made.holdout.original), list(Reference(made.holdout.original).run(rows(0)))) == (
        [],
        ["h"],
    )
    assert [repair.name for repair in result.repairs] == ["outputs", "int8"]
    assert [(tensor.name, tensor.dtype) for tensor in conversion.signature.outputs] == [("h", "float16")]


def test_tied_weights_are_a_layer(tmp_path):
    task = task_for(tmp_path, chain("p = MatMul(x, a) tied = Transpose(a) y = MatMul(p, tied)"), count=8)
    made = quantized(task)[0].model
    assert (coded_layers(made), unseen_error(task.model, made) < 0.04) == (["int8"] * 2, True)


def test_a_bundle_is_quantized_and_measured(tmp_path):
    body = "p = MatMul(x, a) h = Relu(p) s = Cast<to=8>(h) f = Cast<to=1>(s) q = MatMul(f, b) y = Tanh(q)"
    result = run_pipeline(task_for(tmp_path, chain(body), count=8, fallback=True, min_segment=1))
    assert [part.is_engine for part in result.partition.parts] == [True, False, True]
    assert (result.quantization.quantized, result.verification.outcome) == (2, "passed")
    assert 0.99 < result.accuracy.measurements[0].value < 1


def test_a_layer_inside_a_fused_operator_is_found(tmp_path):
    example = next(own for own in FUSED.values() if own.model.graph.node[0].op_type == "FusedGemm")

    def feed(seed):
        return {name: models.normal(seed, *array.shape) for name, array in example.feed.items()}

    assert coded_layers(
        quantized(task_for(tmp_path, example.model, "int8", "error=1", feed=feed))[0].model
    ) == ["int8"]


def test_no_sample_both_calibrates_and_is_held_out(tmp_path):
    task = task_for(tmp_path, models.perceptron(), feed=lambda seed: rows(seed // 2))
    holdout = split_samples(task).holdout
    contents = [path.read_bytes() for path in (*holdout.calibration, *holdout.held_out)]
    assert len(contents) == len(set(contents)) == 8
    assert split_samples(replace(task, samples=task.samples[::-1])).holdout.digest == holdout.digest


def test_ten_times_the_samples_take_no_more_memory(tmp_path):
    def peak(count):
        def feed(seed):
            return {"x": models.normal(seed, 512, models.WIDTH)}

        task = task_for(tmp_path / str(count), models.perceptron(), feed=feed, count=count)
        tracemalloc.start()
        try:
            quantized(task)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    quantized(task_for(tmp_path, models.perceptron()))  # imports
    assert peak(80) - peak(8) < 8 * 512 * models.WIDTH * 4  # 8 of the 72 further samples


BODY = "p = MatMul(x, a) y = If(on) <then_branch = t () => (float[n, 32] u) { u = MatMul(p, b) }, "
BODY += "else_branch = e () => (float[n, 32] v) { v = MatMul(p, c) }>"
CODED = "q = QuantizeLinear(x, step) h = DequantizeLinear(q, step) y = MatMul(h, a)"


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (chain("y = Relu(x)"), {}, "has no matrix multiplication"),
        (chain(BODY, on=np.array(True)), {}, "only 33% .* inside an If"),
        (chain(CODED, step=np.float32(1)), {}, "quantized already"),
        (models.convolutions(), {"precision": "fp8", "feed": models.images}, "fp8 convolutions"),
        (models.perceptron(), {"precision": "fp8", "target": "rtx:sm86"}, "has no fp8"),
        (models.perceptron(), {"feed": lambda seed: {"x": rows(seed)["x"] * np.inf}}, "no finite input"),
        (models.perceptron(), {"count": 7}, "at least 8 different samples with data, and has 7"),
    ],
)
def test_a_float_engine_is_never_called_quantized(model, options, message, tmp_path):
    with pytest.raises((ModelError, InputError), match=message):
        quantized(task_for(tmp_path, model, **options))


@pytest.mark.parametrize(
    ("rest", "weights", "reason"),
    [
        (
            "w = DequantizeLinear(codes, step) y = MatMul(p, w)",
            {"codes": np.ones((32, 320), np.int8), "step": np.float32(0.1)},
            "only 9% .* quantized already",
        ),
        (
            """y = Loop(turns, , p) <body = turn (int64 i, bool go, float[n,32] s)
                => (bool on, float[n,32] t) { on = Identity(go) t = MatMul(s, b) }>""",
            {"turns": np.array(49)},
            "only 2% .* inside an If, Loop",
        ),
    ],
)
def test_work_that_stays_in_floats_counts_in_full(tmp_path, rest, weights, reason):
    with pytest.raises(ModelError, match=reason):
        quantized(task_for(tmp_path, chain(f"p = MatMul(x, a) {rest}", "float[n, ?] y", **weights)))


def test_an_output_that_the_default_budget_leaves_out_is_named(tmp_path):
    model = chain("y = MatMul(x, a) label = ArgMax<axis=1>(y)", "float[n, 32] y, int64[n, 1] label")
    assert "--budget label:top1=0.99" in run_pipeline(task_for(tmp_path, model)).warnings[0]


def test_samples_without_a_finite_result_are_not_counted(tmp_path):
    def feed(seed):
        x = rows(seed)["x"]
        x[:, 0] = np.sign(x[:, 0]) * (1, np.nan, 3e38)[seed % 3]
        return {"x": x}

    result = run_pipeline(task_for(tmp_path, models.perceptron(), "int8", "cosine=0", feed=feed, count=24))
    assert result.accuracy.samples < 12 and any("no finite result" in own for own in result.warnings)


def test_a_random_output_has_no_budget(tmp_path):
    with pytest.raises(ModelError, match="output y is random"):
        quantized(task_for(tmp_path, chain("p = MatMul(x, a) r = RandomNormalLike(p) y = Add(p, r)")))
