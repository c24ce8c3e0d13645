import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from farm import InputError
from farm.diff import diff
from farm.diff.latency import is_slower, is_undecided, regressions
from farm.diff.samples import gather_samples
from farm.diff.sides import Side
from farm.records.difference import Latency, Served
from tests.conftest import has_gpu
from tests.support import bundles, quantizing
from tests.support.engines import write_model
from tests.support.padding import text_feed

no_gpu = pytest.mark.skipif(has_gpu(), reason="needs a machine with no GPU")


@pytest.fixture
def jobs(farm):
    """One model's, which the farm has in its cache after the first test."""
    onnx.save(quantizing.perceptron(), "m.onnx")
    quantizing.write_samples(Path("samples"))
    request = {"model": "m.onnx", "samples": "samples", "target": "rtx"}
    own = {"plain": {}, "coded": {"precision": "int8", "budget": "error=0.05", "workspace": "2G"}}
    farm.submit_batch([request | options | {"name": name} for name, options in own.items()]).wait()
    return farm.job("plain"), farm.job("coded")


@pytest.fixture(scope="module")
def two_bundles(tmp_path_factory):
    """The second takes fewer shapes, and its first output is twice the first's."""
    folder, doubled = tmp_path_factory.mktemp("bundles"), bundles.SANDWICH.replace("Relu(e)", "Relu(f)")
    doubled = doubled.replace("y = Relu", "f = Add(e, e)  y = Relu")
    tasks = [
        bundles.bundle_task(folder / name, graph, bundles.matrices(*counts))
        for name, graph, counts in (("a", bundles.SANDWICH, (3, 3, 1)), ("b", doubled, (1,)))
    ]
    for task in tasks:
        bundles.build_fetched(task)
    return *(task.folder for task in tasks), folder / "a/given/samples"


def test_it_shows_what_changed(jobs, cli):
    ran = cli("diff", "plain", "coded", "--json", "--seconds", "0.01")
    found = ran.json
    options = {own["name"]: (own["before"], own["after"]) for own in found["options"]}

    assert (ran.status, found["passed"], found["before"]) == (0, True, "plain")
    assert options == {
        "precision": ("model", "int8"),
        "budget": (None, "error=0.05"),
        "workspace": (None, str(2 << 30)),
    }
    assert {"name": "int8", "before": None, "after": "2 times"} in found["repairs"]
    plans = [next(a.bytes for a in job.report.artifacts if a.kind == "engine") for job in jobs]
    assert found["engine_bytes"] == plans
    # On the samples that calibrated nothing, and so with the job's own figure.
    [output], [own] = found["agreement"]["outputs"], jobs[1].report.accuracy.measurements
    assert (found["agreement"]["samples"], output["error"]) == (8, pytest.approx(own.value, rel=0.05))

    text = cli("diff", "plain", "coded", "--seconds", "0.01").out
    assert "precision: model -> int8" in text and "y: error 0.0" in text and "regression" not in text


@pytest.mark.parametrize(("budget", "status"), [("error=5%", 0), ("y:cosine=0.999999", 1)])
def test_a_budget_is_a_gate(budget, status, jobs, cli):
    ran = cli("diff", "plain", "coded", "--budget", budget, "--seconds", "0.01")
    assert (ran.status, "regression: cosine of y is" in ran.out) == (status, bool(status))


def test_a_job_is_the_same_as_its_folder(jobs, cli):
    jobs[1].fetch("out", onnx=True)
    found = cli("diff", "coded", "./out", "--budget", "error=0", "--json", "--seconds", "0.01").json
    assert (found["passed"], found["options"], found["repairs"], found["checks"]) == (True, [], [], [])


def test_only_given_samples_are_used_if_there_are_any(jobs, tmp_path):
    sides = [Side(job.id, job, tmp_path) for job in jobs]
    [path] = gather_samples(sides, [Path("samples/3.npz")], tmp_path / "gathered", print)
    np.testing.assert_array_equal(np.load(path)["x"], quantizing.rows(3)["x"])


@no_gpu
def test_a_gate_that_cannot_be_measured_does_not_pass(jobs, cli):
    assert "latency and memory were not measured: there is no GPU" in cli("diff", "plain", "coded").err
    ran = cli("diff", "plain", "plain", "--fail-if-slower", "5%")
    assert (ran.status, "--fail-if-slower cannot be checked: there is no GPU" in ran.err) == (2, True)

    jobs[0].fetch("out", onnx=True)
    jobs[1].fetch("out")  # which leaves the other's graph behind
    ran = cli("diff", "plain", "./out", "--budget", "error=0.5")
    assert (ran.status, "./out lacks its converted graph" in ran.err) == (2, True)


def test_what_a_mask_hides_is_left_out(farm, cli, tmp_path):
    model = quantizing.encoder(tmp_path)
    onnx.save(model, "a.onnx")
    [last] = [node for node in model.graph.node if node.output[0] == "y"]
    last.output[0] = "unmasked"
    tail = """g () => () { shown = Cast<to=1>(mask)  axis = Constant<value_ints=[2]>()
        wide = Unsqueeze(shown, axis)  y = Mul(unmasked, wide) }"""
    model.graph.node.extend(onnx.parser.parse_graph(tail).node)
    onnx.save(model, "b.onnx")
    feed = text_feed(2, 8)
    feed["mask"][1, 3:] = 0
    farm.submit_batch(
        [{"model": f"{name}.onnx", "samples": feed, "name": f"masked-{name}"} for name in "ab"]
    ).wait()

    ran = cli("diff", "masked-a", "masked-b", "--budget", "error=0.005", "--seconds", "0.01")
    assert (ran.status, "model: SHA-256" in ran.out) == (0, True), ran.out


def test_the_profiles_of_both_are_timed(two_bundles, cli):
    first, second, samples = two_bundles
    flags = ("--cpu", "--seconds", "0.01", "--samples", samples, "--fail-if-slower", "5000%")
    ran = cli("diff", second, first, *flags, "--json")
    rows = {own["shapes"]["x"][0]: own for own in ran.json["latency"]}

    assert (ran.status, set(rows), ran.json["agreement"]["samples"]) == (0, {1, 3}, 3)
    assert rows[3]["interval"][0] <= rows[3]["ratio"] <= rows[3]["interval"][1]
    errors = {own["name"]: own["error"] for own in ran.json["agreement"]["outputs"]}
    assert errors == {"y": pytest.approx(0.5), "early": 0}
    assert cli("diff", first, second, *flags).out.endswith("no regression\n")


def test_a_lost_shape_is_a_regression():
    served = Served(profile=0, median_ms=1, activation_bytes=0)
    rows = [Latency(shapes={"x": (3, 4)}, before=served), Latency(shapes={"x": (9, 4)}, after=served)]
    assert list(regressions(rows, 1.05)) == ["it no longer takes x 3x4"]


def test_lost_outputs_and_samples_are_regressions_and_an_empty_output_is_none(farm, cli, tmp_path):
    body = "{ y = Neg(x)  z = Abs(x)  none = Slice(x, first, first) }"
    every = "float[n,4] y, float[n,4] z, float[?,4] none"
    for name, outputs, counts in (
        ("all", every, (1, 2, 3)),
        ("less", "float[n,4] y, float[?,4] none", (1, 2)),
    ):
        model = write_model(
            tmp_path / f"{name}.onnx", f"(float[n,4] x) => ({outputs}) {body}", first=np.array([0])
        )
        farm.submit(model, samples=bundles.rows(*counts), name=f"gives-{name}").wait()

    found = cli(
        "diff", "gives-all", "gives-less", "--budget", "error=0.01", "--json", "--seconds", "0.01"
    ).json
    assert found["failures"] == ["it no longer gives z", "it no longer takes 1 of the 3 samples"]
    assert cli("diff", "gives-less", "gives-all", "--budget", "error=0.01", "--seconds", "0.01").status == 0


def test_texts_are_timed_on_samples_and_compared_as_classes(cli, tmp_path):
    graph = """(float[n,4] x, string[n] word) => (string[n] label, float[n,4] y) {
        a = MatMul(x, w1)  b = Tanh(a)  y = Neg(b)  label = %s }"""
    feeds = [feed | {"word": np.array(["ant", ""])} for feed in bundles.rows(2)]
    for name, last in (("a", "Identity(word)"), ("b", "StringConcat(word, word)")):
        bundles.build_fetched(bundles.bundle_task(tmp_path / name, graph % last, feeds))
    flags = ("diff", "a/out", "b/out", "--cpu", "--seconds", "0.01", "--fail-if-slower", "5000%")

    assert "no inputs to time them on" in cli(*flags).err
    found = cli(*flags, "--samples", "a/given/samples", "--budget", "top1=1", "--json").json
    assert (len(found["latency"]), found["failures"]) == (1, ["top1 of label is 0.5 (budget: at least 1.0)"])
    assert cli("run", "b/out", "--cpu", "--samples", "a/given/samples").status == 0
    assert np.load("outputs/0.npz")["label"].tolist() == ["antant", ""]


@pytest.mark.parametrize("options", [{"fail_if_slower": -1}, {"fail_if_slower": "5%"}, {"seconds": np.nan}])
def test_the_function_checks_its_numbers(options):
    with pytest.raises(InputError, match="cannot be"):
        diff("a", "b", **options)


@pytest.mark.parametrize(
    ("interval", "slower", "undecided"),
    [((1.06, 1.2), True, False), ((1.04, 1.2), False, True), ((0.9, 1.05), False, False)],
)
def test_only_an_interval_past_the_limit_fails(interval, slower, undecided):
    found = Latency(shapes={}, ratio=sum(interval) / 2, interval=interval)
    assert (is_slower(found, 1.05), is_undecided(found, 1.05)) == (slower, undecided)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["a", "a", "--fail-if-slower", "0.05"], "is not a percentage"),
        (["a", "a", "--budget", "fast"], "is not cosine=0.99"),
        (["a", "a", "--budget", ""], "is not cosine=0.99"),
        (["a", "a", "--cpu", "--samples", "words.npz"], "and the model takes float32"),
        (["a", "a", "--seconds", "0"], "out of range"),
        (["a", "./missing"], "missing does not exist"),
        (["a", "./"], "manifest.json"),
        (["a", "a", "--cpu", "--budget", "error=0.1"], "there are no samples"),
        (["a", "a", "--cpu", "--budget", "z:error=0.1", "--samples", "x.npz"], "has no output z"),
    ],
)
def test_bad_input_is_explained(arguments, words, two_bundles, cli):
    shutil.copytree(two_bundles[0], "a")
    np.savez("x.npz", **bundles.matrices(1)[0])
    np.savez("words.npz", x=np.full((1, 4, 4), "ant"))
    ran = cli("diff", "--seconds", "0.01", *arguments)
    assert (ran.status, words in ran.err, "hint:" in ran.err) == (2, True, True), ran.err
