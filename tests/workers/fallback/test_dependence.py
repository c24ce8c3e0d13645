import onnx
import onnx.parser
import onnx_ir as ir

from farm.workers.fallback.dependence import Dependence, sizes_from_data
from farm.workers.graph.source import Source, names_of

SPEECH = """(float[n] x, int64[1] width) => (float[?] y, float[?] z, float[n] back)
    <int64 zero = {0}, int64 one = {1}, int64[1] first = {0}> {
    whole = Ceil(x)  each = Cast<to=7>(whole)  total = ReduceSum<keepdims=0>(each)
    frames = Range(zero, total, one)  f = Cast<to=1>(frames)
    size = Unsqueeze(total, first)  same = Reshape(f, size)
    measured = Shape(same)  y = Expand(same, measured)
    z = ConstantOfShape(width)
    found = NonZero(x)  places = Transpose(found)  taken = GatherND(x, places)
    back = ScatterND(x, places, taken)
}"""


def source_of(graph):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> model {graph}')
    return Source(ir.from_proto(onnx.shape_inference.infer_shapes(model)))


def test_shapes_follow_the_data_from_where_it_decides_a_size_until_a_scatter():
    source = source_of(SPEECH)
    found = Dependence(source, range(len(source.nodes)), source.model.graph.inputs[:1])
    assert set(names_of(found.sized)) == {"frames", "f", "same", "y", "found", "places", "taken"}
    assert "measured" in names_of(found.data)


def test_a_size_is_cut_once_where_it_first_becomes_a_small_integer():
    source = source_of(SPEECH)
    assert names_of(sizes_from_data(source, source.piece(range(len(source.nodes)), set()))) == ["total"]
