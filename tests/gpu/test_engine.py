import gc
import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from farm import Engine, InputError, ShapeRecorder
from farm.runtime.errors import ExecutionError, GpuMemoryError
from tests.support.engines import between, build_folder

pytestmark = pytest.mark.gpu

WEIGHTS = {name: np.random.default_rng(ord(name)).standard_normal((64, 64), np.float32) / 8 for name in "uvw"}
LAYERS = """(float[n, 64] x) => (float[n, 64] y) {
    a = MatMul(x, u) b = Tanh(a) c = MatMul(b, v) d = Softmax(c) e = MatMul(d, w) y = Add(e, a) }"""
PROFILES = [{"x": between((4, 64))}, {"x": between((1024, 64))}, {"x": between((1, 64), (65536, 64))}]


def check(engine, rows, seed):
    x = np.random.default_rng(seed).standard_normal((rows, 64), np.float32)
    a = x @ WEIGHTS["u"]
    d = np.exp(np.tanh(a) @ WEIGHTS["v"])
    expected = d / d.sum(1, keepdims=True) @ WEIGHTS["w"] + a
    np.testing.assert_allclose(engine.run({"x": x})["y"], expected, atol=2e-2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("layers")
    build_folder(path, LAYERS, PROFILES, weights=WEIGHTS)
    return path


def test_each_profile_gets_a_context_on_first_use_and_exact_ones_replay(folder):
    engine = Engine.load(folder / "model.plan", warm=False)
    contexts = engine._runner.contexts
    assert not contexts
    for rows, used in ((4, [0]), (1024, [0, 1]), (5, [0, 1, 2])):
        for seed in range(4):
            check(engine, rows, seed)
        assert list(contexts) == used
    for seed, rows in enumerate([4, 900, 1024, 4, 30000, 1024, 1] * 4):  # all in the same activation memory
        check(engine, rows, seed)
    assert [bool(context.graphs) for context in contexts.values()] == [True, True, False]


def test_exact_profiles_are_warm_at_load_and_a_range_is_not(folder):
    contexts = Engine.load(folder)._runner.contexts
    assert {index: bool(context.graphs) for index, context in contexts.items()} == {0: True, 1: True}


def test_a_range_replays_while_its_shape_stays(folder):
    engine = Engine.load(folder)
    context = engine._runner.prepare(2)
    for rows in (5, 900, 5):
        check(engine, rows, 0)
        assert not context.graphs
        for seed in range(120):  # past the end of the first graph
            check(engine, rows, seed)
            check(engine, 4, seed)  # another profile, in the same activation memory
        assert context.graphs == 1


def test_a_range_replays_for_each_value_of_a_shape_tensor(load):
    graph = "(float[n] x, int64[2] shape) => (float[a, b] y) { r = Reshape(x, shape) y = Transpose(r) }"
    engine = load(graph, [{"x": between((4,), (64,)), "shape": between((2, 2), (8, 8), "values")}])
    for shape in ((3, 8), (4, 6), (3, 8)):
        for seed in range(40):
            x = np.arange(24, dtype=np.float32) + seed
            np.testing.assert_array_equal(engine.run({"x": x, "shape": shape})["y"], x.reshape(shape).T)


def test_a_shape_that_fits_no_profile_shows_the_nearest_and_is_counted(folder, tmp_path):
    recorder = ShapeRecorder(tmp_path / "shapes.jsonl")
    engine = Engine.load(folder, recorder=recorder)
    check(engine, 4, 0)
    for _ in range(2):
        with pytest.raises(InputError, match=r"x 70000x64; the nearest is profile 2: x \[1..65536, 64\]"):
            engine.run({"x": np.zeros((70000, 64), np.float32)})
    recorder.close()
    counts = Counter()
    for line in map(json.loads, (tmp_path / "shapes.jsonl").read_text().splitlines()):
        counts[tuple(line["shapes"]["x"])] += line.get("count", 1)
    assert counts == {(4, 64): 1, (70000, 64): 2}


def test_changing_shapes_does_not_grow_host_memory(folder):
    engine = Engine.load(folder)
    feeds = [{"x": np.ones((rows, 64), np.float32)} for rows in (3, 5, 9)]
    sizes = []
    for calls in (2100, 4000):
        for number in range(calls):
            engine.run(feeds[number % 3])
        sizes.append(psutil.Process().memory_info().rss)
    assert sizes[1] - sizes[0] < 4 << 20  # without new contexts it is over 10 MiB
    check(engine, 7, 0)


def test_a_renewal_that_fails_leaves_the_engine_usable(folder, monkeypatch):
    engine = Engine.load(folder)
    check(engine, 5, 0)
    factory = engine._runner.engine.factories[2]
    factory.shape_changes_allowed = 1
    with monkeypatch.context() as patch:
        patch.setattr(factory, "create", lambda _: None)
        with pytest.raises(ExecutionError, match="could not make an execution context"):
            check(engine, 6, 0)
    for rows in (1024, 5, 6):
        check(engine, rows, 1)


def test_threads_share_an_engine(folder):
    engines = [Engine.load(folder), Engine.load(folder)]
    with ThreadPoolExecutor(8) as pool:
        calls = [pool.submit(check, engines[n % 2], (4, 1024, 7, 300, 4)[n % 5], n) for n in range(600)]
    assert [call.exception() for call in calls if call.exception()] == []


def test_one_engine_is_captured_while_another_runs(tmp_path):
    """TensorRT-RTX records one event for all engines, and a process that lets the two overlap dies."""
    steps = " ".join(f"a{n} = MatMul(x{n}, u) x{n + 1} = Softmax(a{n})" for n in range(40))
    graph = f"(float[n, 64] x0) => (float[n, 64] x40) {{ {steps} }}"
    profiles = [{"x0": between((4, 64))}, {"x0": between((1, 64), (64, 64))}]
    build_folder(tmp_path, graph, profiles, weights={"u": WEIGHTS["u"]})
    captured, running = Engine.load(tmp_path), Engine.load(tmp_path)
    feed, done = {"x0": np.ones((4, 64), np.float32)}, threading.Event()
    expected, context = captured.run(feed)["x40"], captured._runner.contexts[0]

    def keep_running():
        while not done.is_set():
            running.run({"x0": np.ones((5, 64), np.float32)})

    running._runner.prepare(1).replays = None
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(keep_running)
        try:
            for _ in range(500):
                context._drop_graphs()
                while context.replays and not context.graphs:
                    captured.run(feed)
                np.testing.assert_array_equal(captured.run(feed)["x40"], expected)
        finally:
            done.set()
    assert (other.exception(), bool(context.replays)) == (None, True)


def test_control_flow_in_an_exact_profile_follows_the_data(load):
    engine = load(
        """(float[4] x) => (float[4] y) {
            zero = Constant<value = float {0}>()
            total = ReduceSum<keepdims = 0>(x)
            positive = Greater(total, zero)
            y = If(positive) <
                then_branch = a () => (float[4] t) { t = Add(x, x) },
                else_branch = b () => (float[4] e) { e = Abs(x) }>
        }"""
    )
    values = [1, 2, 3, -1, 4, -2]
    assert [engine.run({"x": np.full(4, value, np.float32)})["y"][0] for value in values] == [
        2,
        4,
        6,
        1,
        8,
        2,
    ]


def test_a_loop_in_an_exact_profile_follows_the_data(load):
    engine = load(
        """(float[1] x) => (float[1] y) {
            most = Constant<value = int64 {100}>()
            go = Constant<value = bool {1}>()
            y = Loop(most, go, x) <body = b (int64 i, bool c, float[1] v) => (bool more, float[1] w) {
                w = Add(v, v)
                limit = Constant<value = float {100}>()
                total = ReduceSum<keepdims = 0>(w)
                more = Less(total, limit)
            }>
        }"""
    )
    assert [engine.run({"x": [start]})["y"][0] for start in (1.0, 3.0, 60.0, 5.0, 1.0)] == [
        128,
        192,
        120,
        160,
        128,
    ]


def test_random_numbers_are_not_frozen_into_a_graph(load):
    graph = "(float[n] x) => (float[n] y) { noise = RandomUniformLike(x) y = Add(x, noise) }"
    engine = load(graph, [{"x": between((64,))}, {"x": between((1,), (65,))}])
    exact, ranged = ({engine.run({"x": np.zeros(n, "f")})["y"].tobytes() for _ in range(6)} for n in (64, 65))
    assert len(exact) == len(ranged)


def test_an_engine_that_does_not_load_is_refused_with_the_line_that_makes_the_right_one(tmp_path):
    from farm.runtime.cuda import open_gpu

    build_folder(tmp_path, LAYERS, PROFILES, weights=WEIGHTS)
    plan = tmp_path / "model.plan"
    plan.write_bytes(bytes(8) + plan.read_bytes()[8:])
    with pytest.raises(InputError, match="cannot load the engine on") as refusal:
        Engine.load(tmp_path)
    assert "farm submit model.onnx --target" in refusal.value.hint
    assert f":sm{open_gpu(0).capability}" in refusal.value.hint


@pytest.mark.parametrize("target", ["rtx:sm75", "rtx:sm89", "rtx:sm120"])
def test_an_engine_for_another_gpu_runs_right_or_is_refused(tmp_path, target):
    build_folder(tmp_path, "(float[2] x) => (float[2] y) { y = Neg(x) }", target=target)
    try:
        engine = Engine.load(tmp_path)
    except InputError as refusal:
        print(refusal)
        assert (refusal.code, f"was built for {target}" in refusal.message) == ("wrong-gpu", True)
    else:
        assert engine.run({"x": [1, 2]})["y"].tolist() == [-1, -2]


def test_a_gpu_that_is_not_there(folder):
    with pytest.raises(InputError, match="there is no GPU 99"):
        Engine.load(folder, device=99)


def test_a_cuda_status_becomes_an_error():
    from farm.runtime.cuda import open_gpu
    from farm.runtime.memory import DeviceBlock

    with open_gpu(0), pytest.raises(GpuMemoryError, match="cuMemAlloc failed: out of memory"):
        DeviceBlock(open_gpu(0), 1 << 44)


def test_closing_frees_the_engine_at_once(folder):
    import weakref

    gc.disable()
    try:
        with Engine.load(folder) as engine:
            check(engine, 4, 0)
            check(engine, 9000, 0)
            parts = [weakref.ref(part) for part in (engine._runner.engine, engine._runner._activations)]
        assert [part() for part in parts] == [None, None]
    finally:
        gc.enable()
    with pytest.raises(InputError, match="closed"):
        check(engine, 4, 0)
