import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from farm import Engine
from farm.errors import InputError, ModelError
from farm.records.spec import GraphOptions
from farm.runtime.device_array import DeviceArray
from farm.runtime.onnx_session import OnnxSession
from farm.runtime.runner import Runner
from farm.runtime.timing import time_profiles
from tests.support.bundles import (
    CUT_CASES,
    LABELS,
    OUTSIDER,
    SANDWICH,
    ZOOM,
    build_around,
    build_fetched,
    bundle_task,
    layout,
    matrices,
    rows,
    two_loops_task,
    zooms,
)
from tests.support.repairs import corpus_cases
from tests.support.tasks import corpus_task

pytestmark = pytest.mark.gpu


def load(task):
    manifest = build_fetched(task)
    assert (manifest.verification.level, manifest.verification.outcome) == ("engine", "passed")
    assert not [note for note in manifest.verification.notes if "fits no profile" in note]
    return Engine.load(task.folder)


def assert_matches(task, feed, outputs):
    expected = OnnxSession(task.model, as_written=True).run(feed)
    assert list(outputs) == list(expected)
    for name, wanted in expected.items():
        assert (outputs[name].dtype.kind, outputs[name].shape) == (wanted.dtype.kind, wanted.shape)
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(outputs[name], wanted, rtol=1e-2, atol=1e-2)
        else:
            np.testing.assert_array_equal(outputs[name], wanted)


@pytest.fixture(scope="module")
def sandwich(tmp_path_factory):
    task = bundle_task(tmp_path_factory.mktemp("sandwich"), SANDWICH, matrices(1, 3, 6))
    load(task)
    return task


@pytest.mark.parametrize("least", [1, 3])
@pytest.mark.parametrize("case", corpus_cases("refuse"))
def test_refused_corpus_case_gives_a_bundle_that_matches_or_says_that_none_is_worth_it(tmp_path, case, least):
    task = corpus_task(tmp_path, case, graph=GraphOptions(fallback=True, min_segment=least))
    if case == "resize-scales-float-input" or (case, least) == ("string-labels", 3):
        with pytest.raises(ModelError, match="no segment is worth an engine"):
            build_fetched(task)
        return
    engine = load(task)
    for sample in task.samples:
        assert_matches(task, dict(np.load(sample)), engine.run(dict(np.load(sample))))
    assert set(engine.fallbacks.values()) == {0}


@pytest.mark.parametrize("case", CUT_CASES)
def test_bundle_matches_when_cut_among_awkward_tensors(tmp_path, case):
    task = corpus_task(tmp_path, case, graph=GraphOptions(fallback=True, min_segment=1))
    verification = build_around(task, 0.5).verification
    assert (verification.level, verification.outcome) == ("engine", "passed"), verification.reason


def test_shapes_inside_the_profiles_run_on_the_engines(sandwich):
    engine = Engine.load(sandwich.folder)
    for feed in matrices(1, 2, 5, 6):
        assert_matches(sandwich, feed, engine.run(feed))
    assert engine.fallbacks == {"part-1": 0, "part-3": 0}
    assert (sandwich.folder / "part-1" / "runtime.cache").is_file()


def test_shape_outside_the_profiles_runs_in_onnxruntime_and_is_counted(sandwich, caplog):
    engine = Engine.load(sandwich.folder)
    with caplog.at_level(logging.WARNING, "farm"):
        for feed in matrices(40, 2, 41):
            assert_matches(sandwich, feed, engine.run(feed))
    assert engine.fallbacks == {"part-1": 2, "part-3": 2}
    assert len(caplog.records) == 2


def test_only_the_segment_that_misses_falls_back(tmp_path):
    task = bundle_task(tmp_path, ZOOM, zooms((4, 2), (8, 2)))
    engine = load(task)
    for feed in zooms((8, 3), (8, 9)):
        assert_matches(task, feed, engine.run(feed))
    assert engine.fallbacks == {"part-1": 0, "part-3": 1}


def test_tensors_stay_on_the_gpu_between_engines(sandwich, monkeypatch):
    engine, fed, run = Engine.load(sandwich.folder), [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda self, feed, **rest: fed.append(feed) or run(self, feed, **rest))
    engine.run(*matrices(3))
    assert {name: type(value) for name, value in fed[1].items()} == {"c": np.ndarray, "early": DeviceArray}


@pytest.mark.parametrize("count", [3, 40])
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_gpu_tensors_give_their_own_kind(sandwich, library, count):
    module = pytest.importorskip(library)
    engine, (feed,) = Engine.load(sandwich.folder), matrices(count)
    x = module.as_tensor(feed["x"]).cuda() if library == "torch" else module.asarray(feed["x"])
    outputs = engine.run({"x": x})
    assert {type(value) for value in outputs.values()} == {type(x)}
    assert_matches(sandwich, feed, {name: np.array(value.tolist(), "f") for name, value in outputs.items()})
    assert_matches(sandwich, feed, engine.run({"x": x}, on_device=False))


@pytest.mark.parametrize("count", [3, 40])
def test_outputs_go_to_the_device_when_asked_and_can_be_fed_back(sandwich, count):
    engine, (feed,) = Engine.load(sandwich.folder), matrices(count)
    outputs = engine.run(feed, on_device=True)
    assert_matches(sandwich, feed, {name: value.numpy() for name, value in outputs.items()})
    again = engine.run({"x": outputs["early"]}, on_device=False)
    assert_matches(sandwich, {"x": outputs["early"].numpy()}, again)


def test_threads_get_their_own_results(sandwich):
    engine, feeds = Engine.load(sandwich.folder), matrices(1, 3, 6, 9) * 20
    with ThreadPoolExecutor(8) as pool:
        for feed, outputs in zip(feeds, list(pool.map(engine.run, feeds)), strict=True):
            assert_matches(sandwich, feed, outputs)
    assert engine.fallbacks == {"part-1": 20, "part-3": 20}


def test_static_bundle_replays_on_new_data(tmp_path):
    task = bundle_task(tmp_path, SANDWICH.replace("[n,", "[2,"))
    engine = load(task)
    feeds = [{"x": np.random.default_rng(seed).normal(size=(2, 4, 4)).astype("f")} for seed in range(8)]
    for feed, outputs in zip(feeds, list(map(engine.run, feeds)), strict=True):
        assert_matches(task, feed, outputs)


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({}, "no value was given for x"),
        ({"x": np.ones((2, 4, 4), "f"), "z": 1}, "no input z"),
        ({"x": np.ones((2, 4, 5), "f")}, r"x has shape \[2, 4, 5\]"),
        ({"x": np.full((2, 4, 4), "a")}, "do not fit the model's type"),
    ],
)
def test_bad_inputs_are_errors_and_are_not_counted(sandwich, feed, message):
    engine = Engine.load(sandwich.folder)
    with pytest.raises(InputError, match=message):
        engine.run(feed)
    assert not any(engine.fallbacks.values())


def test_strings_come_out_on_the_host(tmp_path):
    task = bundle_task(tmp_path, LABELS, rows(1, 5))
    engine, (feed,) = load(task), rows(4)
    assert_matches(task, feed, engine.run(feed))
    outputs = engine.run(feed, on_device=True)
    assert (outputs["label"].dtype.kind, type(outputs["scores"])) == ("U", DeviceArray)


def test_shape_tensors_and_scalars_cross_a_cut(tmp_path):
    graph = f"""(float[n,4,4] x) => (float[?,?] y, int64[3] size, float[n,4,4] x) {{
        size = Shape(x)  total = ReduceMean<keepdims=0>(x)  a = Mul(x, total)
        same = Reshape(a, size)  b = Add(same, lift)
        c = {OUTSIDER}(b)
        first = Constant<value = int64[2] {{0, 1}}>()  two = Gather(size, first)
        filled = Expand(total, two)  axes = Constant<value = int64[1] {{2}}>()
        sums = ReduceSum<keepdims=0>(c, axes)  y = Add(sums, filled)
    }}"""
    task = bundle_task(tmp_path, graph, matrices(1, 6))
    engine = load(task)
    for feed in matrices(2, 6, 9):
        outputs = engine.run(feed)
        assert_matches(task, feed, outputs)
        assert outputs["x"] is not feed["x"]
    assert engine.fallbacks == {"part-1": 1, "part-3": 1}


@pytest.mark.usefixtures("loops_kept")
def test_engines_that_follow_one_another_pass_on_their_tensors(tmp_path):
    task = two_loops_task(tmp_path)
    engine = load(task)
    for feed in rows(2, 3, 4, 5):
        assert_matches(task, feed, engine.run(feed))
    assert engine.fallbacks == {"part-1": 0, "part-2": 0}


def test_half_precision_bundle_passes_its_check(tmp_path):
    manifest = build_fetched(bundle_task(tmp_path, SANDWICH, matrices(1, 6), options={"precision": "fp16"}))
    assert layout(manifest) == ["tensorrt 3", "onnxruntime 1", "tensorrt 3"]
    assert (manifest.verification.level, manifest.verification.outcome) == ("engine", "passed")


def test_bundle_can_be_timed(sandwich):
    (timing,) = time_profiles(Engine.load(sandwich.folder)._runner, 0.05)
    assert timing.median_ms > 0
    assert timing.shapes["x"][1:] == (4, 4)
