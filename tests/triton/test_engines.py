"""A real Triton beside a GPU answers tritonclient from exported engines."""

import base64

import numpy as np
import pytest
import tritonclient.grpc as grpc_client
from tritonclient.utils import InferenceServerException

from farm.workers.graph.reference import Reference
from tests.support.engines import write_model
from tests.support.padding import WIDTH, natural_lengths, text_feed, traffic_of, write_encoder
from tests.support.shapes import write_log
from tests.triton.server import waiting_for

pytestmark = pytest.mark.gpu

LONGEST = 96


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoder") / "m.onnx")


@pytest.fixture(scope="module")
def padded(farm, encoder):
    shapes = [(1 + n % 4, length) for n, length in enumerate(natural_lengths(500, most=LONGEST))]
    log = encoder.with_name("log.jsonl")
    write_log(log, [seen.to_json() for seen in traffic_of(shapes)])
    job = farm.submit(encoder, samples=[log, text_feed(2, 9)], pad="auto", max_profiles=5, verify="require")
    assert list(job.wait().report.padding) == ["batch", "seq"]
    return job


@pytest.fixture(scope="module")
def check(encoder):
    reference = Reference(encoder)
    return lambda y, feed: np.testing.assert_allclose(y, reference.run(feed)["y"], atol=0.05, strict=True)


def test_a_padded_model_answers_at_every_length(triton, export, padded, check):
    name = export(triton, padded)
    triton.load(name)
    for length in range(1, LONGEST + 1):
        feed = text_feed(1 + length % 4, length)
        check(triton.infer(name, feed)["y"], feed)
    with pytest.raises(InferenceServerException, match="no profile fits ids 1x97"):
        triton.infer(name, text_feed(1, LONGEST + 1))


def test_requests_of_different_lengths_are_batched(triton, export, padded, check):
    name = export(triton, padded)
    triton.load(name, waiting_for(4))
    feeds = [text_feed(1, length, seed) for seed, length in enumerate(natural_lengths(64, most=LONGEST))]
    for outputs, feed in zip(triton.infer_at_once(name, feeds), feeds, strict=True):
        check(outputs["y"], feed)
    assert triton.calls(name, 64) == 16


def test_tensors_in_cuda_shared_memory(triton, export, padded, check):
    cupy = pytest.importorskip("cupy")
    name, feed, client = export(triton, padded), text_feed(3, 21), triton.client
    triton.load(name)
    tensors = {tensor: grpc_client.InferInput(tensor, (3, 21), "INT64") for tensor in feed}
    tensors["y"] = grpc_client.InferRequestedOutput("y")
    with cupy.cuda.using_allocator(None):  # a handle stands for a whole allocation
        arrays = {tensor: cupy.asarray(array) for tensor, array in feed.items()}
        arrays["y"] = cupy.zeros((3, 21, WIDTH), np.float32)
    cupy.cuda.runtime.deviceSynchronize()
    for tensor, array in arrays.items():
        handle = base64.b64encode(cupy.cuda.runtime.ipcGetMemHandle(array.data.ptr))
        client.register_cuda_shared_memory(tensor, handle, 0, array.nbytes)
        tensors[tensor].set_shared_memory(tensor, array.nbytes)
    try:
        client.infer(name, [tensors["ids"], tensors["mask"]], outputs=[tensors["y"]], client_timeout=60)
    finally:
        client.unregister_cuda_shared_memory()
    check(arrays["y"].get(), feed)


def test_the_gpu_takes_its_own_engine_or_the_one_for_all(triton, export, farm, tmp_path):
    model = write_model(tmp_path / "m.onnx", "(double[3] x, double k) => (double[3] y) { y = Mul(x, k) }")
    jobs = [farm.submit(model, target=target, verify="off") for target in ("rtx", "rtx:sm89")]
    name = export(triton, *jobs)
    triton.load(name)
    y = triton.infer(name, {"x": np.array([1.0, 2, 3]), "k": np.array([2.0])})["y"]
    np.testing.assert_array_equal(y, np.array([2.0, 4, 6]), strict=True)
