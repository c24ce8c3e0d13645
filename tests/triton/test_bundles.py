"""A real Triton answers tritonclient from exported bundles. On the CPU, onnxruntime runs all their parts."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from tritonclient.utils import InferenceServerException

from tests.support import bundles
from tests.support.engines import write_model
from tests.support.triton import assert_answers, telltale_feed, telltale_request
from tests.triton.server import PACKAGES, Triton, type_name, waiting_for

ON_CPU = ("KIND_GPU", "KIND_CPU")
ODD_NAME = "a\"}\n\\ # ''' <i> é"
NUMBERS = ["bool", "float16", "float32", "float64", ml_dtypes.bfloat16]
NUMBERS += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
ECHO = """
import triton_python_backend_utils as triton
from farm.export.triton_tensors import read_input, write_output
from farm.records.signature import TensorSpec

class TritonPythonModel:
    def execute(self, requests):
        spec = TensorSpec(name="any", dtype="numbers", shape=None)
        arrays = {tensor.name(): read_input(tensor, spec, None) for tensor in requests[0].inputs()}
        assert all(array.dtype.name == name for name, array in arrays.items())
        return [triton.InferenceResponse([write_output(name, array.T) for name, array in arrays.items()])]
"""


@pytest.fixture(params=["KIND_CPU", pytest.param("KIND_GPU", marks=pytest.mark.gpu)])
def kind(request):
    return "KIND_GPU", request.param


@pytest.fixture(scope="module")
def telltale(farm, tmp_path_factory):
    return farm.submit(**telltale_request(tmp_path_factory.mktemp("telltale")))


def test_requests_are_joined_and_each_gets_its_own_answer_or_error(triton, export, telltale, kind):
    name = export(triton, telltale)
    triton.load(name, kind, waiting_for(6))

    feeds = [telltale_feed(rows) for rows in (1, 3, 2)]
    for outputs, feed in zip(triton.infer_at_once(name, feeds), feeds, strict=True):
        assert_answers(outputs, feed)
        assert outputs["rows"].tolist() == [[6]] * len(feed["x"])

    feeds[1]["index"][0, 0] = 9
    first, refused, last = triton.infer_at_once(name, feeds)
    assert_answers(first, feeds[0])
    assert_answers(last, feeds[2])
    assert refused.status() == "StatusCode.INVALID_ARGUMENT"
    assert "the model cannot run these inputs" in refused.message()

    assert list(triton.infer(name, telltale_feed(6), outputs=["picked"])) == ["picked"]


def test_a_ragged_batch_is_joined_by_shape(triton, export, telltale):
    name = export(triton, telltale)
    triton.load(name, ON_CPU, waiting_for(4), ('name: "index"', 'name: "index" allow_ragged_batch: true'))
    feeds = [telltale_feed(1, indices, seed) for seed, indices in enumerate((2, 3, 2, 2))]
    answers = triton.infer_at_once(name, feeds)
    for outputs, feed in zip(answers, feeds, strict=True):
        assert_answers(outputs, feed)
    assert ([outputs["rows"].item() for outputs in answers], triton.calls(name, 4)) == ([3, 1, 3, 3], 1)


def test_scalars_odd_names_and_an_input_that_is_an_output(triton, export, farm, tmp_path, kind):
    graph = f"""(float[n,4,4] x, double k) => (float[n,4,4] x, float[n,4,4] y, double total) {{
        a = Abs(x)  b = Sqrt(a)  c = Add(b, lift)  y = {bundles.OUTSIDER}(c)  total = Add(k, k)
    }}"""
    feeds = [feed | {"k": np.array(1.0)} for feed in bundles.matrices(1, 2)]
    path, samples = bundles.write_example(tmp_path, graph, feeds)
    model = onnx.load(path)
    model.graph.output[2].name = model.graph.node[-1].output[0] = ODD_NAME
    onnx.save(model, path)
    name = export(triton, farm.submit(path, samples=samples, fallback=True, verify="off"))
    triton.load(name, kind)

    outputs = triton.infer(name, {"x": feeds[1]["x"], "k": np.array([1.25])})
    assert (outputs[ODD_NAME].tolist(), outputs[ODD_NAME].dtype) == ([2.5], np.float64)
    np.testing.assert_array_equal(outputs["x"], feeds[1]["x"])


@pytest.mark.parametrize("shape", [(2, 3), (0, 3)])
def test_every_type_of_number_goes_in_and_out(triton, shape):
    feed = {np.dtype(t).name: np.arange(np.prod(shape)).reshape(shape).astype(t) for t in NUMBERS}
    (triton.repository / "echo" / "1").mkdir(parents=True, exist_ok=True)
    (triton.repository / "echo" / "1" / "model.py").write_text(ECHO)
    tensors = [
        f'{role} {{ name: "{name}" data_type: TYPE_{type_name(array)} dims: [-1, -1] }}\n'
        for role in ("input", "output")
        for name, array in feed.items()
    ]
    (triton.repository / "echo" / "config.pbtxt").write_text('backend: "python"\n' + "".join(tensors))
    triton.load("echo")

    outputs = triton.infer("echo", feed)
    for name, array in feed.items():
        assert outputs[name].shape == shape[::-1]
        assert outputs[name].astype(array.dtype).tobytes() == array.T.tobytes()


@pytest.fixture(scope="module")
def labels(farm, tmp_path_factory):
    graph = bundles.LABELS.replace(
        "(float[n,4] x) => (", "(float[n,4] x, string[n] tag) => (string[n] same, "
    )
    graph = graph.replace("label = Gather", "same = Identity(tag)  label = Gather")
    feeds = [feed | {"tag": np.array(["a"] * len(feed["x"]))} for feed in bundles.rows(1, 4)]
    model, samples = bundles.write_example(tmp_path_factory.mktemp("labels"), graph, feeds)
    return farm.submit(model, samples=samples, fallback=True, verify="off")


def test_strings_are_refused_by_a_triton_that_would_garble_them(triton, export, labels):
    with pytest.raises(InferenceServerException, match="garbles them under NumPy 2"):
        triton.load(export(triton, labels), ON_CPU)


@pytest.mark.skipif(not (PACKAGES / "numpy1").exists(), reason="this Triton's strings need NumPy 1")
def test_strings_go_in_and_out(export, labels):
    with Triton(first_on_path=[PACKAGES / "numpy1"]) as triton:
        name = export(triton, labels)
        triton.load(name, ON_CPU, waiting_for(4))
        [two, one] = bundles.rows(2, 1)
        feeds = [
            two | {"tag": np.array([["é".encode()], [b""]], object)},
            one | {"tag": np.array([[b"\xff"]], object)},
            one | {"tag": np.array([[b"last"]], object)},
        ]
        first, refused, last = triton.infer_at_once(name, feeds)

    best = (two["x"] @ bundles.weights()["w1"]).argmax(1)
    assert first["label"].ravel().tolist() == [[b"ant", b"bee", b"cow", b"doe"][index] for index in best]
    assert first["same"].tolist() + last["same"].tolist() == [["é".encode()], [b""], [b"last"]]
    assert "tag holds bytes that are not text" in refused.message()


def test_a_model_that_cannot_load_says_why(triton, export, farm, tmp_path):
    model = write_model(tmp_path / "m.onnx", "(float[3] x) => (float[3] y) { y = Neg(x) }")
    with pytest.raises(InferenceServerException, match="only a bundle runs on the CPU"):
        triton.load(export(triton, farm.submit(model, target="rtx", verify="off")), ON_CPU)
