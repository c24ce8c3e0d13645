import gc
import os

import ml_dtypes  # noqa: F401
import numpy as np
import pytest

from farm import InputError
from farm.records.signature import Binding, TensorSpec
from farm.runtime import staging
from tests.support.engines import between

pytestmark = pytest.mark.gpu

TYPES = {"float32": "float", "float16": "float16", "bfloat16": "bfloat16", "int64": "int64"}
TYPES |= {"int32": "int32", "uint8": "uint8", "bool": "bool"}
DOUBLE = "(float[n, m] x) => (float[n, m] y) { y = Add(x, x) }"
WIDE = [{"x": between((0, 1), (2048, 2048))}]


def random(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


@pytest.mark.parametrize("dtype", TYPES)
def test_a_round_trip_is_bit_exact(load, dtype):
    graph = f"({TYPES[dtype]}[n] x) => ({TYPES[dtype]}[n] y) {{ y = Identity(x) }}"
    engine = load(graph, [{"x": between((64,))}, {"x": between((0,), (1 << 22,))}])
    for size in (64, 64, 64, 0, 1, 1000, 3_000_001):
        bits = np.random.default_rng(size).integers(0, 2 if dtype == "bool" else 256, size * 8, np.uint8)
        x = bits.view(dtype)[:size]
        y = engine.run({"x": x})["y"]
        assert (y.dtype, y.shape) == (x.dtype, x.shape)
        assert y.tobytes() == x.tobytes()


def test_zero_d_tensors(load):
    engine = load("(float a, int64 b) => (float c, int64 d) { c = Add(a, a) d = Add(b, b) }")
    for a, b in (
        (np.array(1.5, np.float32), np.array(2**40)),
        (np.float32(1.5), np.int64(2**40)),
        (1.5, 2**40),
    ):
        outputs = engine.run({"a": a, "b": b})
        assert (outputs["c"].shape, outputs["c"], outputs["d"]) == ((), 3.0, 2**41)


def test_any_layout_in_memory(load):
    engine = load(DOUBLE, WIDE)
    for x in (random(8, 6), random(2000, 1500)):
        for view in (x.T, x[::2, 1:], x[::-1], np.broadcast_to(x[0], x.shape), x.astype(">f4"), x[:0], x[:1]):
            np.testing.assert_array_equal(engine.run({"x": view})["y"], view * 2)


def test_a_large_input_arrives_whole_by_any_number_of_threads(load):
    engine, x = load(DOUBLE, WIDE), random(2000, 1500)
    for step in range(20):
        for view in (x + step, (x - step).T):
            np.testing.assert_array_equal(engine.run({"x": view})["y"], view * 2)


def test_a_result_is_never_overwritten_and_outlives_its_engine(load, monkeypatch):
    monkeypatch.setattr(staging, "_PINNED_RESULTS", 8 << 20)
    engine = load(DOUBLE, [{"x": between((512, 512))}, *WIDE])
    feeds = [random(*shape) + step for step in range(12) for shape in ((2, 2), (512, 512))]
    views = [engine.run({"x": x})["y"][1:] for x in feeds]
    engine.close()
    gc.collect()
    for x, view in zip(feeds, views, strict=True):
        np.testing.assert_array_equal(view, x[1:] * 2)
        view += 1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_result_can_be_read_in_a_forked_child(load):
    x = random(512, 512)
    y = load(DOUBLE, WIDE).run({"x": x})["y"]
    if not (child := os.fork()):
        os._exit(0 if np.array_equal(y, x * 2) else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_shape_tensors_choose_the_profile_by_their_values(load):
    engine = load(
        "(float[24] x, int64[2] size) => (float[a, b] y) { z = Add(x, x) y = Reshape(z, size) }",
        [
            {"size": between((4, 6), kind="values")},
            {"size": between((1, 1), (12, 12), "values").model_copy(update={"opt": (2, 12)})},
        ],
    )
    for step, size in enumerate([(4, 6), (2, 12), (4, 6), (12, 2), (4, 6), (2, 12), (4, 6)]):
        x = random(24) + step
        np.testing.assert_array_equal(engine.run({"x": x, "size": np.array(size)})["y"], x.reshape(size) * 2)
    with pytest.raises(InputError, match=r"no profile fits .*size = \[24, 1\]"):
        engine.run({"x": x, "size": [24, 1]})
    with pytest.raises(InputError, match="the model cannot run"):
        engine.run({"x": x, "size": [5, 5]})
    assert engine.run({"x": x, "size": [3, 8]})["y"].shape == (3, 8)


def test_a_shape_as_an_output(load):
    engine = load(
        "(float[n, m] x) => (int64[2] size, float[n, m] y) { size = Shape(x) y = Neg(x) }",
        [{"x": between((2, 3))}, *WIDE],
    )
    shapes = [(2, 3), (5, 7), (2, 3), (2, 3), (1, 1), (5, 7)]
    assert [tuple(engine.run({"x": random(*shape)})["size"]) for shape in shapes] == shapes


@pytest.mark.parametrize("on_device", [False, True])
def test_an_output_whose_shape_depends_on_the_data(load, on_device):
    engine = load(
        """(float[n] x) => (float[k] y, float[n] z) {
            zero = Constant<value = float {0}>()
            start = Constant<value = int64[1] {0}>()
            positive = Greater(x, zero)
            ones = Cast<to = 7>(positive)
            count = ReduceSum(ones)
            first = Slice(x, start, count)
            y = Add(first, first)
            z = Neg(x)
        }""",
        [{"x": between((4,))}, {"x": between((1,), (100_000,))}],
    )
    for profile in (0, 1):  # so that contexts are renewed on the way
        engine._runner.prepare(profile)._factory.shape_changes_allowed = 2
    calls = [(4, 1), (4, 3), (4, 0), (4, 4), (9, 5), (90_000, 80_000), (9, 7), (2, 1)]
    feeds = [count - np.arange(size, dtype=np.float32) for size, count in calls]
    results = [engine.run({"x": x}, on_device=on_device) for x in feeds]
    for x, outputs in zip(feeds, results, strict=True):
        y, z = (array.numpy() if on_device else array for array in outputs.values())
        np.testing.assert_array_equal(y, 2 * x[x > 0])
        np.testing.assert_array_equal(z, -x)


def test_the_caller_sees_the_models_names_and_types(load):
    engine = load(
        "(float[3] x, int32[3] k) => (float[3] x_out, int32[3] j) { x_out = Identity(x) j = Neg(k) }",
        inputs=tuple(
            TensorSpec(name=n, dtype=t, shape=(3,))
            for n, t in (("x", "float64"), ("k", "int16"), ("unread", "float32"))
        ),
        outputs=tuple(TensorSpec(name=n, dtype=t, shape=(3,)) for n, t in (("x", "float64"), ("j", "int16"))),
        bindings=(Binding(role="output", name="x", engine_name="x_out", engine_dtype="float32"),),
    )
    feed = {"x": np.array([1.0, 2.5, -3.0]), "k": np.array([1, -2, 300], np.int16)}
    on_device = {name: array.numpy() for name, array in engine.run(feed, on_device=True).items()}
    for outputs in (engine.run(feed), engine.run(feed | {"unread": random(3)}), on_device):
        assert list(outputs) == ["x", "j"]
        np.testing.assert_array_equal(outputs["x"], feed["x"], strict=True)
        np.testing.assert_array_equal(outputs["j"], -feed["k"], strict=True)


def test_bad_inputs_are_named_and_leave_the_engine_usable(load):
    engine = load(
        "(int32[n, 2] ids, int32[n, 2] mask) => (int32[n, 2] y) { y = Mul(ids, mask) }",
        [{"ids": between((1, 2), (8, 2)), "mask": between((1, 2), (8, 2))}],
    )
    good = np.full((3, 2), 3, np.int32)
    for feed, message in [
        (good, "passed by name"),
        ({"ids": good}, "no value was given for mask"),
        ({"ids": good, "Mask": good}, "did you mean mask"),
        ({"ids": good[0], "mask": good}, r"ids has shape \[2\], and the engine takes \[\?, 2\]"),
        ({"ids": good + 0.5, "mask": good}, "float64 values that do not fit"),
        ({"ids": good.astype(np.int64) << 40, "mask": good}, "int64 values that do not fit"),
        ({"ids": "text", "mask": good}, "do not fit"),
        ({"ids": good[:2], "mask": good}, "the model cannot run"),
    ]:
        with pytest.raises(InputError, match=message):
            engine.run(feed)
        assert (engine.run({"ids": good.tolist(), "mask": good})["y"] == 9).all()
