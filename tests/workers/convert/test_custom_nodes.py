import numpy as np
import onnx
import pytest

from farm.workers.convert import BlockedError, convert
from farm.workers.graph.reference import Reference
from tests.support.custom_cases import CUSTOM_CASES, fp4_weights_task
from tests.support.head_cases import HEAD_CASES
from tests.support.repairs import build, text_task


@pytest.mark.parametrize("name", CUSTOM_CASES | HEAD_CASES)
def test_the_reference_and_the_converted_graph_give_what_the_node_means(tmp_path, name):
    case = (CUSTOM_CASES | HEAD_CASES)[name]
    task = case.task(tmp_path)
    conversion = convert(task)
    for path in {conversion.reference_path(task), conversion.model_path(task)}:
        reference = Reference(path)
        assert reference.note is None
        for feed in case.feeds():
            for actual, expected in zip(reference.run(feed).values(), case.expected(**feed), strict=True):
                np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("target", "is_native"), [("rtx", False), ("rtx:sm120", True)])
def test_fp4_weights_stay_only_where_the_gpu_computes_with_them(tmp_path, target, is_native):
    task, weights = fp4_weights_task(tmp_path, target)
    conversion = convert(task)
    held = {tensor.data_type for tensor in onnx.load(conversion.model_path(task)).graph.initializer}
    assert (onnx.TensorProto.FLOAT4E2M1 in held) == is_native
    x = np.eye(32, dtype="f")
    np.testing.assert_allclose(Reference(conversion.reference_path(task)).run({"x": x})["y"], weights)


def test_an_aten_operator_without_a_definition_is_named(tmp_path):
    task = text_task(tmp_path, '(float[4] x) => (float[4] y) { [odd] y = ATen<operator="digamma">(x) }')
    with pytest.raises(BlockedError, match="ATen node odd: it is PyTorch's own digamma") as raised:
        convert(task)
    assert "--fallback" not in raised.value.hint


@pytest.mark.parametrize("name", HEAD_CASES)
def test_the_builder_takes_a_heads_plugin(tmp_path, name):
    conversion, _ = build(HEAD_CASES[name].task(tmp_path))
    assert conversion.repairs[0].name == "custom-node"


def test_a_plugins_node_with_other_attributes_is_named(tmp_path):
    graph = '(float[1,4,6] x) => (float[1,4,6] y) { [odd] y = GroupNormalizationPlugin<num_groups="two">(x) }'
    with pytest.raises(BlockedError, match="node odd: its inputs or attributes are not those"):
        convert(text_task(tmp_path, graph))
