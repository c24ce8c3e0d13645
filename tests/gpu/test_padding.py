from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from farm import Engine, Farm, InputError, ShapeRecorder
from farm.records.manifest import MANIFEST_FILE, Manifest
from farm.records.padding import Cut, Fill, PaddedDimension, Step, grow
from farm.runtime.padding import pad_feed
from farm.workers.graph.reference import Reference
from tests.support.embedded import write_model
from tests.support.engines import between
from tests.support.padding import natural_lengths, text_feed, traffic_of, write_encoder
from tests.support.shapes import write_log

pytestmark = pytest.mark.gpu

SHAPES = [(1 + number % 4, length) for number, length in enumerate(natural_lengths(500, most=96))]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("padded")
    write_log(folder / "log.jsonl", [seen.to_json() for seen in traffic_of(SHAPES)])
    model = write_encoder(folder / "m.onnx")
    options = {"pad": "auto", "max_profiles": 5, "verify": "require"}
    job = Farm(home=folder / "home").submit(model, samples=[folder / "log.jsonl", text_feed(2, 9)], **options)
    job.wait().fetch(folder / "out")
    return folder / "out", Reference(model)


def check(engine, reference, feed, move=lambda array: array, back=np.asarray):
    actual = back(engine.run({name: move(array) for name, array in feed.items()})["y"])
    np.testing.assert_allclose(actual, reference.run(feed)["y"], atol=0.05, strict=True)


def test_every_request_replays_a_graph_that_was_captured_at_load(built):
    engine = Engine.load(built[0])
    contexts = engine._runner.contexts
    assert (list(engine.padding), [bool(c.graphs) for c in contexts.values()]) == (
        ["batch", "seq"],
        [True] * 4,
    )
    graphs = [dict(context.replays.graphs) for context in contexts.values()]
    with ThreadPoolExecutor(4) as pool:
        feeds = (text_feed(batch, length) for batch in range(1, 5) for length in range(1, 97))
        list(pool.map(lambda feed: check(engine, built[1], feed), feeds))
    assert [context.replays.graphs for context in contexts.values()] == graphs
    with pytest.raises(InputError, match="no profile fits"):
        engine.run(text_feed(1, 97))


def test_device_tensors_are_padded_on_the_device(built):
    torch, cupy, engine = pytest.importorskip("torch"), pytest.importorskip("cupy"), Engine.load(built[0])
    for shape in [*SHAPES[:40], (4, 96), (1, 1)]:
        feed = text_feed(*shape)
        check(engine, built[1], feed, lambda a: torch.from_numpy(a).cuda(), lambda t: t.cpu().numpy())
        check(engine, built[1], feed, cupy.asarray, cupy.asnumpy)
    assert len(engine._runner.contexts) == 4


def test_the_plan_serves_every_shape_without_padding_too(built, tmp_path):
    (tmp_path / "model.plan").symlink_to(built[0] / "model.plan")
    manifest = Manifest.read(built[0] / MANIFEST_FILE)
    manifest.model_copy(update={"padding": {}}).write(tmp_path / MANIFEST_FILE)
    engine = Engine.load(tmp_path)
    for shape in [*SHAPES[:3], (1, 1), (4, 96)]:
        check(engine, built[1], text_feed(*shape))


def test_the_recorder_sees_the_callers_shapes(built, tmp_path):
    recorder = ShapeRecorder(tmp_path / "seen.jsonl", shape_tensors=())
    Engine.load(built[0], recorder=recorder).run(text_feed(3, 11))
    recorder.close()
    [line] = (tmp_path / "seen.jsonl").read_text().splitlines()
    assert "[3,11]" in line.replace(" ", "")


@pytest.mark.parametrize(
    ("onnx_type", "dtype", "rows", "columns"),
    [("float", "float32", 0, 0), ("float", "float32", -1e4, -1e4), ("float", "float32", None, 2),
     ("float16", "float16", 1, 1), ("int64", "int64", 1, 1), ("int64", "int64", -1, -1)],
)  # fmt: skip
@pytest.mark.parametrize("depth", [1, 8192])
def test_the_engine_gets_the_very_fills_that_were_proven(load, onnx_type, dtype, rows, columns, depth):
    torch = pytest.importorskip("torch")
    tensor = f"{onnx_type}[n, t, t, {depth}]"
    graph = f"({tensor} x) => ({tensor} whole, {tensor} y) {{ whole = Neg(x) y = Add(x, x) }}"
    padding = {
        name: PaddedDimension(
            sizes=(size,),
            inputs={"x": Fill(axes=axes, value=value)},
            outputs={"y": tuple(Cut(axis=axis) for axis in axes)},
        )
        for name, size, axes, value in (("n", 4, (0,), rows), ("t", 6, (1, 2), columns))
    }
    largest = (4, 6, 6, depth)
    engine = load(
        graph, [{"x": between(largest)}, {"x": between((1, 1, 1, depth), largest)}], padding=padding
    )
    for n, t in ((4, 6), (3, 6), (4, 5), (2, 3), (1, 1), (1, 6)):
        x = np.random.default_rng(n).integers(2, 99, (n, t, t, depth)).astype(dtype)
        steps = [Step(padding["n"], n, 4), Step(padding["t"], t, 6)]
        whole = pad_feed({"x": x}, grow({"x": x.shape}, steps))["x"]
        for given in (x, torch.from_numpy(x).cuda()):
            for on_device in (False, True):
                results = engine.run({"x": given}, on_device=on_device)
                results = {k: torch.as_tensor(v, device="cuda").cpu().numpy() for k, v in results.items()}
                np.testing.assert_array_equal(results["whole"], -whole, strict=True)
                np.testing.assert_array_equal(results["y"], 2 * x, strict=True)


def test_half_precision_tensors_go_in_and_out_as_they_are(farm, tmp_path):
    torch = pytest.importorskip("torch")
    job = farm.submit(
        write_model(tmp_path / "m.onnx"), dims={"batch": "1:8"}, io_precision="bf16", pad="batch"
    )
    job.wait().fetch(tmp_path / "out")
    x = torch.rand(3, 8).bfloat16()
    y = Engine.load(tmp_path / "out").run({"x": x.cuda()})["y"]
    expected = Reference(tmp_path / "m.onnx").run({"x": x.float().numpy()})["y"]
    assert y.dtype == torch.bfloat16
    np.testing.assert_allclose(y.float().cpu(), expected, atol=0.05)
