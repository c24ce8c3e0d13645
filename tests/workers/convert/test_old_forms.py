import numpy as np
import pytest

from farm.errors import ModelError
from farm.workers.convert import convert
from farm.workers.graph import opsets
from farm.workers.graph.reference import Reference
from farm.workers.job import run_pipeline
from tests.support.repairs import assert_same, text_task, unhealed

_IMAGE = {"x": np.random.default_rng(0).normal(size=(2, 2, 10, 10)).astype("f")}


def _repaired(folder, nodes, opset, constants=""):
    """NonZero needs a repair, for which the opset is raised. It came with opset 9."""
    last = "z = NonZero(x)" if opset > 8 else "size = Shape(x)  z = Unsqueeze<axes=[1]>(size)"
    graph = f"(float[2,2,10,10] x) => (float[?,?,?,?] y, int64[4,?] z) {constants} {{ {nodes}  {last} }}"
    return text_task(folder, graph, [_IMAGE], opset=opset)


def _tensorflows(rounding):
    node = f'y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn"{rounding}>(x, region, scales)'
    return node, 11, "<float[0] region = {}, float[4] scales = {1, 1, 0.7, 1.5}>"


_UNEVEN = ("y = Resize(x, scales)", 10, "<float[4] scales = {1, 1, 0.7, 1.5}>")


@pytest.mark.parametrize(
    "case",
    [
        _UNEVEN,
        ("s = Abs(scales)  y = Resize(x, s)", *_UNEVEN[1:]),
        _tensorflows(""),
        _tensorflows(', nearest_mode="floor"'),
        ("d, mask = Dropout(x)  y = Neg(d)", 9),
        (
            "a = ImageScaler<scale=0.5, bias=[1.0, 2.0]>(x)  c = Crop<border=[1,2,3,0]>(a)"
            "  y = Affine<alpha=2.0, beta=1.0>(c)",
            9,
        ),
        ("y = Crop<border=[1,2,0,0], scale=[3,4]>(x)", 9),
        ("t = ScaledTanh<alpha=2.0, beta=0.5>(x)  y = ParametricSoftplus<alpha=0.3, beta=2.0>(t)", 8),
        (
            "t = Scale<scale=3.0>(x)"
            "  y = MeanVarianceNormalization<across_channels=1, normalize_variance=0>(t)",
            8,
        ),
        ("y = MeanVarianceNormalization(x)", 8),
        ("y = DynamicSlice(x, start, end)", 9, "<int64[3] start = {0, 1, 2}, int64[3] end = {1, 2, 7}>"),
    ],
)
def test_raising_the_opset_keeps_the_meaning(tmp_path, case):
    task = _repaired(tmp_path, *case)
    converted = Reference(convert(task).model_path(task))
    assert_same(converted.run(_IMAGE), Reference(task.model).run(_IMAGE), 1e-5)


def test_a_shrinking_resize_is_repaired_in_a_model_that_parses(tmp_path):
    graph = f"(float[2,2,10,10] x) => (float[?,?,?,?] y) {_UNEVEN[2]} {{ {_UNEVEN[0]} }}"
    result = run_pipeline(text_task(tmp_path, graph, [_IMAGE], opset=10))
    assert result.verification.outcome == "passed" and result.repairs[0].name == "resize-rounding"


def test_a_meaning_that_the_upgrade_changes_is_not_taken_for_noise(tmp_path, monkeypatch):
    monkeypatch.setattr(opsets, "after_upgrade", lambda *_: None)
    assert run_pipeline(unhealed(_repaired(tmp_path, *_UNEVEN))).verification.outcome == "mismatch"


def test_the_node_that_cannot_be_raised_is_named(tmp_path):
    nodes, opset, constants = _tensorflows(', mode="linear"')
    with pytest.raises(ModelError, match="cannot be raised: Resize node stretch: "):
        convert(_repaired(tmp_path, f"n = Neg(x)  [stretch] {nodes}", opset, constants))
