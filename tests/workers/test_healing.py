import pytest

from farm.records.spec import GraphOptions, VerifyOptions
from farm.workers.job import run_pipeline
from tests.support.bundles import OUTSIDER, bundle_task
from tests.support.engines import write_model
from tests.support.faulty import stack, weights
from tests.support.tasks import make_task

# With no samples to measure, the converter cannot know that this overflows fp16.
OVERFLOW = """k = Constant<value_float = 9000.0>()
    [up] u = Mul({0}, k) [square] s = Mul(u, k) [down] d = Div(s, k) {1} = Div(d, k)"""


def overflowing(folder, **verify):
    graph = stack(OVERFLOW.format("h12", "y")).replace("[n, 32]", "[4, 32]")
    model = write_model(folder / "model.onnx", graph, **weights())
    return make_task(
        folder / "out", model, graph=GraphOptions(precision="fp16"), verify=VerifyOptions(**verify)
    )


def test_an_overflow_is_healed_by_an_fp32_island_at_a_stated_cost(tmp_path):
    result = run_pipeline(overflowing(tmp_path))
    [cure], found = result.cures, result.verification
    assert (found.outcome, found.culprit) == ("passed", None)
    assert cure.name == "healed-fp32"
    assert cure.count < 15
    assert cure.cost.endswith("nodes run in fp32")
    assert "the first build failed, and was healed" in found.notes[-1]
    assert {"model.plan", "healed"} <= {file.name for file in (tmp_path / "out").iterdir()}
    assert not (tmp_path / "out" / "reproducer").exists()


@pytest.mark.parametrize(
    "wrapped",
    [
        """sum = ReduceSum<keepdims=0>(x) same = Equal(sum, sum)
        y = If(same) <then_branch = a () => (float[4, 32] r) { BODY },
            else_branch = b () => (float[4, 32] n) { n = Neg(x) }>""",
        """turns = Constant<value_int = 300>()
        y = Loop(turns, , x) <body = turn (int64 i, bool go, float[4, 32] state)
            => (bool on, float[4, 32] r) { on = Identity(go) BODY }>""",
    ],
)
def test_a_fault_inside_a_body_is_healed(tmp_path, wrapped):
    body = "m = MatMul(x, w) " + OVERFLOW.format("m", "r")
    graph = f"(float[4, 32] x) => (float[4, 32] y) {{ {wrapped.replace('BODY', body)} }}"
    model = write_model(tmp_path / "model.onnx", graph, w=next(iter(weights().values())))

    result = run_pipeline(make_task(tmp_path / "out", model, graph=GraphOptions(precision="fp16")))

    assert (result.verification.outcome, [cure.name for cure in result.cures]) == ("passed", ["healed-fp32"])


def test_without_healing_the_mismatch_stands(tmp_path):
    result = run_pipeline(overflowing(tmp_path, heal=False))
    assert (result.verification.outcome, result.cures) == ("mismatch", ())
    assert {"up", "square"} & set(result.verification.culprit.nodes)


def test_a_bundle_is_located_and_healed_too(tmp_path):
    graph = f"""(float[2,4,4] x) => (float[2,4,4] y) {{
        a = MatMul(x, w1)  t = Tanh(a)  b = Add(t, lift)  c = {OUTSIDER}(b)
        m = MatMul(c, w2) {OVERFLOW.format("m", "y")} }}"""
    options = {"options": {"precision": "fp16"}}
    unhealed = run_pipeline(bundle_task(tmp_path / "off", graph, verify=VerifyOptions(heal=False), **options))
    assert unhealed.verification.culprit.nodes[0] in ("to_s", "to_d", "to_y")
    result = run_pipeline(bundle_task(tmp_path / "on", graph, **options))
    assert (result.verification.outcome, [cure.name for cure in result.cures]) == ("passed", ["healed-fp32"])
    assert all((tmp_path / "on" / "out" / name).is_file() for name in result.partition.files)
