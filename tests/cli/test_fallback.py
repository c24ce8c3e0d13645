import json
import shutil

import numpy as np
import pytest

from farm import Engine
from farm.errors import InputError
from tests.conftest import has_gpu
from tests.support.bundles import SANDWICH, matrices, write_example


@pytest.fixture
def fetched(farm, cli, tmp_path):
    """The job is built once, and found in the cache from then on."""
    model, _ = write_example(tmp_path / "given", SANDWICH, matrices(1, 3, 6))
    ran = cli("submit", model, "--samples", "given/samples", "--fallback", "-o", "out", "--json")
    assert ran.status == 0, ran.err
    return ran.json[0]


def test_job_shows_its_shares_and_reasons_and_exports_its_cut_shapes(fetched, cli, tmp_path):
    assert fetched["partition"]["nodes"] == {"in_tensorrt": 6, "total": 7}
    assert fetched["verification"]["outcome"] == "passed"
    assert all((tmp_path / "out" / name).is_file() for name in fetched["partition"]["files"])
    shown = " ".join(cli("status", fetched["id"]).out.split())
    assert "6 of 7 nodes (85.7%), 100% of the weights" in shown
    assert "com.microsoft::SampleOp (to_c)" in shown
    assert cli("shapes", "export", "--job", fetched["id"], "-o", "cuts.pbtxt").status == 0
    exported = " ".join((tmp_path / "cuts.pbtxt").read_text().split())
    assert 'name: "c" min_shape: 1 min_shape: 4 min_shape: 4 max_shape: 6' in exported


@pytest.mark.parametrize("name", ["part-1/model.onnx", "part-2/model.onnx", "part-3/model.plan"])
def test_missing_or_cut_file_is_found_on_loading(fetched, tmp_path, name):
    file = tmp_path / "out" / name
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(InputError, match=f"{name} is not the file that the manifest describes"):
        Engine.load("out")
    shutil.rmtree(file.parent)
    with pytest.raises(InputError, match="does not exist") as refusal:
        Engine.load("out/manifest.json")
    assert "farm fetch" in refusal.value.hint


def test_a_fetch_over_a_bundle_removes_its_files_and_none_of_the_users(fetched, cli, tmp_path):
    out = tmp_path / "out"
    (out / "part-1" / "notes.txt").write_text("mine")
    (out / "part-1" / "model.onnx").write_text("edited")
    feed = {tensor["name"]: tensor for tensor in fetched["partition"]["parts"][2]["inputs"]}
    sizes = {name: [size if isinstance(size, int) else 2 for size in t["shape"]] for name, t in feed.items()}
    np.savez(tmp_path / "part.npz", **{name: np.ones(shape, np.float32) for name, shape in sizes.items()})
    ran = cli("submit", out / "part-3" / "model.onnx", "--samples", "part.npz", "-o", "out")
    assert ran.status == 0, ran.err
    left = {str(path.relative_to(out)) for path in out.rglob("*")} - {"runtime.cache"}
    assert left == {
        *("manifest.json", "model.plan"),
        *("part-1", "part-1/notes.txt", "part-1/model.onnx"),
        *("part-3", "part-3/model.onnx"),
    }
    assert cli("fetch", fetched["id"], "-o", "out").status == 0
    assert not (out / "model.plan").exists()


def test_manifest_cannot_point_outside_its_folder(fetched, tmp_path):
    file = tmp_path / "out" / "manifest.json"
    manifest = json.loads(file.read_text())
    manifest["partition"]["parts"][0]["name"] = "../given"
    file.write_text(json.dumps(manifest))
    with pytest.raises(InputError, match="outside its folder"):
        Engine.load("out")


def test_a_second_target_reuses_the_conversions_of_the_segments(farm, tmp_path):
    model, samples = write_example(tmp_path / "given", SANDWICH, matrices(2, 5))
    options = {"samples": samples, "fallback": True, "precision": "fp16"}
    first, second = (farm.submit(model, target=t, **options).wait() for t in ("rtx:sm86", "rtx:sm89"))
    assert [job.logs().count("using the conversion of an earlier build") for job in (first, second)] == [0, 2]
    assert second.report.repairs == first.report.repairs
    assert second.report.verification == first.report.verification or has_gpu()
    other = farm.submit(model, target="rtx:sm89", **options | {"precision": "bf16"}).wait()
    assert "of an earlier build" not in other.logs()
