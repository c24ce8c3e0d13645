"""Triton's own reading of a config, and models that stretch the export."""

import importlib.util
import runpy
from functools import cache
from pathlib import Path

import numpy as np
from google.protobuf import text_format

from tests.support.bundles import OUTSIDER, write_example
from tests.support.engines import write_model
from tests.support.tasks import CORPUS

_TYPES = {"FLOAT": "TYPE_FP32", "HALF": "TYPE_FP16"}
_CORPUS_CASES = (
    "double-io-and-weights",
    "initializers-listed-as-inputs",
    "input-without-rank",
    "int16-audio-input",
    "kv-cache-coupled-lengths",
    "names-with-colons",
    "shape-tensor-reshape",
    "topk-argmax-int64",
    "uint8-input-cast-first",
    "unused-input",
)
_GRAPHS = {
    "static": ("(float[2,3] x) => (float[2,3] y) { y = Relu(x) }", {}),
    "rows": (
        "(float16[batch,seq] x, bool[batch] keep) => (float16[batch,seq] y, bool[batch] drop)"
        "{ y = Neg(x) drop = Not(keep) }",
        {
            "min_shapes": ["x:1x8,keep:1", "x:1x1,keep:1"],
            "opt_shapes": ["x:1x8,keep:1", "x:4x8,keep:4"],
            "max_shapes": ["x:1x8,keep:1", "x:16x32,keep:16"],
        },
    ),
    "echo": ("(float[n,3] x) => (float[n,3] x, float[n,3] y) { y = Neg(x) }", {"dims": {"n": (1, 2, 4)}}),
    "sizes": (
        "(float[n,3] x) => (float[n,3] y, int64[2] size) { y = Neg(x) size = Shape(x) }",
        {"dims": {"n": (1, 2, 4)}},
    ),
    "resized": (
        "(float[n,4] x) => (float[n,4] y, int64[2] size) { size = Shape(x) z = Neg(x) y = Reshape(z, size) }",
        {"dims": {"n": (1, 2, 4)}},
    ),
}
CASES = (*_GRAPHS, *_CORPUS_CASES)
# A bundle that tells how it was called: `rows` is the size of the batch. An index past 3 fails the call.
_TELLTALE = f"""(float[n,4,4] x, int16[n,k] index) => (float[n,4,4] y, float[n,k] picked, int64[n] rows) {{
    a = Abs(x)  b = Sqrt(a)  c = Add(b, lift)  y = {OUTSIDER}(c)
    size = Shape<end=1>(x)  rows = Expand(size, size)
    words = Constant<value = string[4] {{"1", "2", "3", "4"}}>()
    wide = Cast<to=7>(index)  word = Gather(words, wide)  picked = Cast<to=1>(word)
}}"""


def telltale_request(folder, **options):
    model, samples = write_example(folder, _TELLTALE, [telltale_feed(1, 1), telltale_feed(2, 3)])
    shapes = {"dims": {"n": (1, 2, 8), "k": (1, 2, 3)}}
    return {"model": model, "samples": samples, "fallback": True, "verify": "off"} | (options or shapes)


def telltale_feed(rows, indices=2, seed=0):
    random = np.random.default_rng([rows, seed])
    index = random.integers(0, 4, (rows, indices), np.int16)
    return {"x": random.random((rows, 4, 4), np.float32), "index": index}


def assert_answers(outputs, feed):
    np.testing.assert_allclose(outputs["y"], np.linalg.inv(np.sqrt(feed["x"]) + 5 * np.eye(4)), atol=1e-4)
    np.testing.assert_array_equal(outputs["picked"], feed["index"] + 1)


def requests_for_cases(folder):
    written = [
        {"model": write_model(folder / f"{name}.onnx", graph), "name": name, **options}
        for name, (graph, options) in _GRAPHS.items()
    ]
    from_corpus = [
        {"model": CORPUS / case / "model.onnx", "samples": [CORPUS / case / "samples"], "name": case}
        for case in _CORPUS_CASES
    ]
    return [request | {"target": "rtx", "verify": "off"} for request in written + from_corpus]


@cache
def _protobuf():
    # Run by its path: importing it would import tritonclient.grpc, which needs gRPC.
    [package] = importlib.util.find_spec("tritonclient").submodule_search_locations
    return runpy.run_path(str(Path(package, "grpc", "model_config_pb2.py")))


def read_config(folder):
    return text_format.Parse((Path(folder) / "config.pbtxt").read_bytes(), _protobuf()["ModelConfig"]())


def assert_describes(config, role, tensors):
    """What Triton checks as it loads. `tensors` maps a name to TensorRT's type, shape and is-shape-tensor."""
    listed = getattr(config, role)
    assert sorted(tensor.name for tensor in listed) == sorted(tensors)
    for tensor in listed:
        dtype, shape, is_shape_tensor = tensors[tensor.name]
        assert _protobuf()["DataType"].Name(tensor.data_type) == _TYPES.get(dtype.name, f"TYPE_{dtype.name}")
        assert tensor.is_shape_tensor == is_shape_tensor
        assert tensor.dims and 0 not in tensor.dims
        dims = [-1] * (config.max_batch_size > 0)
        dims += tensor.reshape.shape if tensor.HasField("reshape") else tensor.dims
        assert dims and len(dims) == len(shape)
        assert all(-1 in sizes or sizes[0] == sizes[1] for sizes in zip(dims, shape, strict=True))
