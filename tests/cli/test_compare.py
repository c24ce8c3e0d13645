"""`farm compare` without a GPU."""

import shlex

import numpy as np
import onnx
import pytest

from tests.conftest import has_gpu
from tests.support.comparing import write_layers, write_samples
from tests.support.embedded import write_model


@pytest.fixture
def reference(tmp_path):
    return write_layers(tmp_path / "reference.onnx")


@pytest.fixture
def samples(tmp_path):
    return write_samples(tmp_path / "samples")


def test_an_equal_graph_passes_on_the_samples_alone(cli, reference, samples, tmp_path):
    ran = cli("compare", reference, write_layers(tmp_path / "same.onnx"), "--samples", samples, "--json")

    assert (ran.status, ran.json["outcome"], ran.json["level"], ran.json["cases"]) == (
        0,
        "passed",
        "graph",
        2,
    )
    assert ran.json["culprit"] is None


def test_shape_flags_add_generated_cases(cli, reference, samples):
    ran = cli("compare", reference, reference, "--samples", samples, "--dim", "batch=1:4:9", "--json")

    assert ran.status == 0 and ran.json["cases"] > 3


def test_a_static_model_needs_no_samples_and_a_dynamic_one_asks_for_shapes(cli, reference, tmp_path):
    static = write_layers(tmp_path / "static.onnx", batch=4)

    assert cli("compare", static, static).status == 0
    ran = cli("compare", reference, reference)
    assert ran.status == 2 and "--samples" in ran.err


def test_a_wrong_weight_is_named_and_its_reproducer_shows_it(cli, reference, samples, tmp_path, monkeypatch):
    wrong = write_layers(tmp_path / "wrong.onnx", scaled=1.15)

    ran = cli("compare", reference, wrong, "--samples", samples, "-o", "out", "--json")

    assert (ran.status, ran.json["outcome"]) == (1, "mismatch")
    assert ran.json["culprit"]["nodes"] == ["matmul1"] and ran.json["culprit"]["confirmed"]
    assert all((tmp_path / "out" / name).is_file() for name in ran.json["culprit"]["reproducer"])
    monkeypatch.chdir(tmp_path / "out" / "reproducer")
    again = cli(*shlex.split((tmp_path / "out/reproducer/README.txt").read_text().splitlines()[-1])[1:])
    assert again.status == 1 and "does not match" in again.out and "matmul1 (MatMul)" in again.out


def test_tolerances_that_are_given_decide(cli, reference, samples, tmp_path):
    wrong = write_layers(tmp_path / "wrong.onnx", scaled=1.01)

    assert cli("compare", reference, wrong, "--samples", samples).status == 1
    assert cli("compare", reference, wrong, "--samples", samples, "--rtol", 0.1, "--atol", 0.1).status == 0


@pytest.mark.parametrize("kind", ["fp16", "bf16", "int8"])
def test_the_precision_is_the_candidates_own_unless_one_is_named(cli, reference, samples, tmp_path, kind):
    given = ("compare", reference, write_layers(tmp_path / "coarse.onnx", kind=kind), "--samples", samples)

    ran = cli(*given, "--json")

    assert (ran.status, ran.json["precision"]) == (0, kind)
    assert ran.json["notes"][0].startswith(f"{kind} rounding is allowed for, since the candidate")
    assert cli(*given, "--precision", "fp32", "--json").json["outcome"] == "mismatch"


def test_an_overflow_in_half_precision_is_not_hidden(cli, tmp_path):
    head = '<ir_version: 10, opset_import: ["": 18]> g (float[4, 8] x) => (float[4, 8] y)'
    body = "{{ h = Cast<to={0}>(x) c = Constant<value_float=6e4>() k = Cast<to={0}>(c) "
    body += "a = Mul(h, k) b = Div(a, k) y = Cast<to=1>(b) }}"
    for name, to in (("wide.onnx", 1), ("half.onnx", 10)):
        onnx.save(onnx.parser.parse_model(head + body.format(to)), tmp_path / name)
    np.savez("x.npz", x=np.full((4, 8), 3, np.float32))

    ran = cli("compare", "wide.onnx", "half.onnx", "--samples", "x.npz", "--json")

    assert ran.json["outcome"] == "mismatch" and "infinite" in ran.json["reason"]


def test_a_missing_output_is_a_mismatch_and_another_input_an_error(cli, reference, samples, tmp_path):
    ran = cli("compare", reference, write_layers(tmp_path / "a.onnx", output="z"), "--samples", samples)
    assert ran.status == 1 and "it is missing" in ran.out and "lacks the candidate's output(s) z" in ran.out

    ran = cli("compare", reference, write_layers(tmp_path / "b.onnx", input="image"), "--samples", samples)
    assert ran.status == 2 and "needs the input(s) image, and the reference has x" in ran.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing.onnx"], "nothing.onnx is not a file or folder"),
        (["samples"], "has no manifest.json"),
        (["empty.plan"], "is empty"),
        (["samples/0.npz"], "ONNX"),
        (["reference.onnx", "--precision", "fp4"], "give one of fp32, tf32, fp16, bf16, int8"),
        (["reference.onnx", "--rtol", "-1"], "rtol cannot be"),
        (["reference.onnx", "-o", "reference.onnx"], "is not a folder"),
    ],
)
def test_bad_arguments(cli, reference, samples, tmp_path, arguments, message):
    (tmp_path / "empty.plan").touch()

    ran = cli("compare", reference, *arguments, "--samples", samples)

    assert ran.status == 2 and message in ran.err


@pytest.mark.skipif(has_gpu(), reason="a GPU would run the engine")
class TestEnginesWithoutAGpu:
    def test_a_job_or_folder_falls_back_to_its_converted_graph(self, cli, farm, reference, samples, tmp_path):
        job = farm.submit(reference, samples=samples, precision="fp16", outputs="act1").wait()

        ran = cli("compare", reference, job.id, "--json")

        assert (ran.status, ran.json["level"], ran.json["precision"]) == (0, "graph", "fp16")
        assert [output["name"] for output in ran.json["outputs"]] == ["act1"]
        assert any("the engine was not run" in note for note in ran.json["notes"])
        other = write_layers(tmp_path / "other.onnx", scaled=1.15)
        assert cli("compare", other, job.id, "--json").json["culprit"]["nodes"] == ["matmul1"]

        folder = job.fetch(tmp_path / "engine")
        (folder / "converted.onnx").write_bytes(reference.read_bytes())  # as an earlier job may leave
        ran = cli("compare", reference, folder, "--json")
        assert (ran.status, ran.json["outcome"]) == (1, "not-run") and "--onnx" in ran.json["reason"]
        before = sorted(job.fetch(folder, onnx=True).rglob("*"))
        assert cli("compare", reference, folder).status == 0
        assert sorted(folder.rglob("*")) == before
        assert "its own profiles" in cli("compare", reference, folder, "--dim", "batch=1:2:3").err

        plan = (folder / "model.plan").read_bytes()
        (tmp_path / "bare").write_bytes(plan)
        ran = cli("compare", reference, "bare", "--json")
        assert (ran.status, ran.json["outcome"]) == (1, "not-run") and "no GPU" in ran.json["reason"]
        (folder / "model.plan").write_bytes(plan[::-1])
        assert "not the file that its manifest describes" in cli("compare", reference, folder).err

    def test_an_engine_of_the_reference_itself_is_not_passed_unseen(self, cli, farm, tmp_path):
        model = write_model(tmp_path / "plain.onnx", batch=2)
        job = farm.submit(model).wait()

        ran = cli("compare", model, job.id, "--json")

        assert (ran.status, ran.json["outcome"]) == (1, "not-run")
        assert cli("compare", write_model(tmp_path / "other.onnx", batch=2), job.id).status == 1
