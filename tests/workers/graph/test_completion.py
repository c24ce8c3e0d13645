import onnx.parser
import onnx_ir as ir

from farm.workers.graph.bisection import bisect
from farm.workers.graph.completion import complete_shapes
from farm.workers.graph.inference import infer_model


def shapes(following):
    text = f"""<ir_version: 10, opset_import: ["": 18]> model (float[n,4] x, int64 turns)
        => (float[] y, float[] all) {{
        y, all = Loop(turns, , x) <body = turn (int64 i, bool go, float[] s)
            => (bool on, float[] t, float[] piece) {{
            on = Identity(go)  t = {following}  piece = Neg(x) }}> }}"""
    model = ir.serde.deserialize_model(onnx.parser.parse_model(text))
    infer_model(model)
    complete_shapes(model)
    return [[getattr(size, "value", size) for size in value.shape] for value in model.graph.outputs]


def test_a_state_keeps_the_sizes_that_the_body_leaves_alone():
    assert shapes("Tanh(s)") == [["n", 4], [None, "n", 4]]


def test_a_size_that_the_body_changes_is_not_taken_from_the_first_state():
    assert shapes("Concat<axis=1>(s, x)")[0] == ["n", None]


def test_bisection_passes_over_places_that_cannot_be_told():
    assert bisect(100, lambda place: place >= 37) == (36, 37)
    assert bisect(100, lambda place: None if place in (36, 50) else place >= 37) == (35, 37)
    assert bisect(100, lambda place: False) == (99, 100)
