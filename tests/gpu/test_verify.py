import numpy as np
import pytest

from farm import Engine
from farm.host.tensorrt_api import ContextFactory
from farm.records.manifest import ENGINE_FILE, RUNTIME_CACHE_FILE
from farm.records.shape_request import ShapeRequest
from farm.records.spec import VerifyOptions
from farm.runtime.cuda import open_gpu
from farm.runtime.loading import LoadedEngine
from farm.runtime.runner import Runner
from farm.workers.cases import making
from farm.workers.job import run_pipeline
from tests.support.engines import as_given, between, build_folder, write_model
from tests.support.repairs import unhealed
from tests.support.tasks import make_task
from tests.support.verifying import verify_engine

pytestmark = pytest.mark.gpu

ENCODER = """(int64[b, s] ids, int64[b, s] mask) => (float[b, s, 32] hidden, int64[b, s] best) {
    embedded = Gather(table, ids)
    last = Constant<value = int64[1] {2}>()
    column = Unsqueeze(mask, last)
    kept = Cast<to = 1>(column)
    masked = Mul(embedded, kept)
    hidden = MatMul(masked, w)
    best = ArgMax<axis = 2, keepdims = 0>(hidden)
}"""
RANDOM = np.random.default_rng(0)
WEIGHTS = {
    "table": RANDOM.standard_normal((50, 32), np.float32),
    "w": RANDOM.standard_normal((32, 32), np.float32),
}
PROFILES = [
    dict.fromkeys(("ids", "mask"), between((2, 8))),
    dict.fromkeys(("ids", "mask"), between((1, 1), (8, 256)).model_copy(update={"opt": (4, 16)})),
]


def verify(
    folder,
    graph=ENCODER,
    profiles=PROFILES,
    weights=WEIGHTS,
    *,
    original=None,
    samples=(),
    target="rtx",
    **spec,
):
    """`original` is the graph and weights that the engine is held to, if not those it was built from."""
    task, manifest = build_folder(folder, graph, profiles, weights=weights, target=target)
    model = write_model(folder / "original.onnx", original[0], **original[1]) if original else task.model
    for number, sample in enumerate(samples):
        np.savez(folder / f"{number}.npz", **sample)
    task = make_task(folder, model, sorted(folder.glob("*.npz")), **spec)
    return verify_engine(task, as_given(task), manifest)


def sample(*shape):
    return {"ids": RANDOM.integers(0, 50, shape), "mask": np.ones(shape, np.int64)}


def test_a_right_engine_passes_on_its_samples_and_every_corner(tmp_path):
    verification = verify(tmp_path, samples=[sample(2, 8), sample(3, 5), sample(9, 5)])
    assert (verification.level, verification.outcome, verification.cases) == ("engine", "passed", 6)
    assert [output.name for output in verification.outputs] == ["hidden", "best"]
    assert verification.outputs[0].max_abs_error < 0.05
    assert "sample 2 was not run: it fits no profile" in verification.notes


def test_an_engine_built_from_altered_weights_is_caught(tmp_path):
    altered = WEIGHTS["w"].copy()
    altered[3, 7] += 0.5
    verification = verify(tmp_path, weights=WEIGHTS | {"w": altered}, original=(ENCODER, WEIGHTS))
    assert verification.outcome == "mismatch"
    assert "output hidden" in verification.reason
    assert verification.outputs[0].max_abs_error > 0.5
    assert not (tmp_path / RUNTIME_CACHE_FILE).exists()


def test_the_users_tolerances_decide(tmp_path):
    altered = {"weights": WEIGHTS | {"w": WEIGHTS["w"] * 1.1}, "original": (ENCODER, WEIGHTS)}
    assert verify(tmp_path / "default", **altered).outcome == "mismatch"
    assert verify(tmp_path / "loose", **altered, verify=VerifyOptions(rtol=0.2)).outcome == "passed"


def test_a_nan_that_the_reference_lacks_is_caught(tmp_path):
    graph = "(float[64] x) => (float[64] y) {{ y = {}(x) }}"
    verification = verify(tmp_path, graph.format("Sqrt"), [], {}, original=(graph.format("Abs"), {}))
    assert verification.outcome == "mismatch"
    assert "NaN" in verification.reason


def test_a_corner_that_the_model_rejects_is_no_mismatch_and_one_that_only_the_engine_rejects_is(tmp_path):
    graph = "(float[n] x) => (float[a, b] y) { y = Reshape(x, size) }"
    profiles = [{"x": between((3,), (8,))}]
    pairs = {"size": np.array([-1, 2])}
    verification = verify(tmp_path / "model", graph, profiles, pairs)
    assert verification.outcome == "passed"
    assert "profile 0 at min (x 3) was not run: onnxruntime rejects it" in verification.notes[0]
    verification = verify(
        tmp_path / "engine", graph, profiles, pairs, original=(graph, {"size": np.array([-1, 1])})
    )
    assert verification.outcome == "mismatch"
    assert "profile 0 at min (x 3): the model cannot run" in verification.reason


def test_where_the_reference_costs_too_much_the_engine_runs_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(making, "_MAX_OPERATIONS", 1e6)
    verification = verify(tmp_path)
    assert (verification.outcome, verification.cases) == ("passed", 6)
    [note] = (note for note in verification.notes if note.startswith("profile 1 at max"))
    assert note.endswith("ran, and was not compared: the reference would cost too much")


def test_an_engine_that_does_not_load_is_not_run(tmp_path):
    task, manifest = build_folder(tmp_path, ENCODER, PROFILES, weights=WEIGHTS)
    plan = tmp_path / ENGINE_FILE
    plan.write_bytes(bytes(8) + plan.read_bytes()[8:])
    verification = verify_engine(task, as_given(task), manifest)
    assert (verification.level, verification.outcome) == ("none", "not-run")
    assert "cannot load the engine" in verification.reason


def test_the_kernels_are_stored_and_used_only_when_they_fit(tmp_path, monkeypatch):
    verify(tmp_path)
    cache, feeds = tmp_path / RUNTIME_CACHE_FILE, [sample(2, 8), sample(3, 5)]
    good, loads, load = cache.read_bytes(), [], ContextFactory.load_kernels
    monkeypatch.setattr(ContextFactory, "load_kernels", lambda *args: loads.append(load(*args)) or loads[-1])
    monkeypatch.setattr(ContextFactory, "borrow_kernels", lambda *_: None)
    for content, parts_used in (
        (good, 2),
        (good.replace(b'"gpu":"', b'"gpu":"other ', 1), 0),
        (good[:-9], 1),
    ):
        cache.write_bytes(content)
        loads.clear()
        engine = Engine.load(tmp_path)
        cache.unlink()
        for feed in feeds:
            assert_encodes(engine, feed)
        assert loads == [True] * parts_used


def test_a_profile_waits_for_its_own_kernels_alone(tmp_path):
    assert verify(tmp_path, samples=[sample(2, 8), sample(3, 5)]).outcome == "passed"
    for profile, feed in enumerate([sample(2, 8), sample(3, 5)]):
        engine = Engine.load(tmp_path, warm=False)
        assert_encodes(engine, feed)
        assert list(engine._runner.engine.factories) == [profile]


def assert_encodes(engine, feed):
    expected = WEIGHTS["table"][feed["ids"]] @ WEIGHTS["w"]
    np.testing.assert_allclose(engine.run(feed)["hidden"], expected, atol=0.05)


def test_a_fault_of_the_specialized_kernels_alone_is_caught_and_healed(tmp_path, monkeypatch):
    run = Runner.run

    def wrong_if_specialized(self, *arguments, **options):
        outputs = run(self, *arguments, **options)
        return outputs if self._specialization == "NONE" else {name: 2 * y for name, y in outputs.items()}

    monkeypatch.setattr(Runner, "run", wrong_if_specialized)
    model = write_model(tmp_path / "model.onnx", "(float[n, 32] x) => (float[n, 32] y) { y = Tanh(x) }")
    shapes = ShapeRequest(profiles=({"x": between((1, 32), (4, 32))},))
    found = run_pipeline(unhealed(make_task(tmp_path / "off", model, shapes=shapes))).verification
    assert (found.outcome, "with specialized kernels" in found.reason) == ("mismatch", True)
    result = run_pipeline(make_task(tmp_path / "on", model, shapes=shapes))
    assert (result.verification.outcome, result.specialize) == ("passed", False)
    assert [cure.name for cure in result.cures] == ["healed-unspecialized"]
    engine = LoadedEngine(tmp_path / "on" / ENGINE_FILE, result, "rtx", open_gpu(0))
    x = np.ones((2, 32), np.float32)
    np.testing.assert_allclose(Runner(engine).run({"x": x})["y"], np.tanh(x), rtol=1e-3)
