"""`farm run` and `farm bench` on a fetched folder, and the smallest install. A bundle needs no GPU for it."""

import json
import os
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

from farm import Engine, InputError
from farm.runtime.onnx_session import OnnxSession
from tests.support import bundles
from tests.support.engines import build_folder
from tests.support.serving_install import ROOT, documented, farm_in, make_site, run_in

[FEED] = bundles.matrices(2)
RUN = ("--samples", "x.npz", "--cpu")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fetched")
    task = bundles.bundle_task(folder, bundles.SANDWICH, bundles.matrices(1, 3))
    bundles.build_fetched(task)
    build_folder(folder / "plain", "(float[3] x) => (float[3] y) { y = Neg(x) }")
    return task


@pytest.fixture(autouse=True)
def fetched(built, private_home):
    shutil.copytree(built.folder, "out")
    shutil.copytree(built.folder.with_name("plain"), "plain")
    np.savez("x.npz", **FEED)


def assert_outputs(built):
    with np.load("outputs/x.npz") as outputs:
        for name, expected in OnnxSession(built.model).run(FEED).items():
            np.testing.assert_allclose(outputs[name], expected, atol=1e-5, strict=True)


@pytest.mark.parametrize("path", ["out", "./out", "out/", "out/manifest.json"])
def test_a_folder_runs_and_no_farm_is_made(cli, built, path):
    ran = cli("run", path, *RUN)
    assert (ran.status, ran.err, ran.out) == (0, "", "x.npz -> outputs/x.npz: y 2x4x4, early 2x4x4\n")
    assert_outputs(built)
    assert not Path(os.environ["FARM_HOME"]).exists()


def test_a_path_never_asks_the_database(cli, monkeypatch):
    monkeypatch.setenv("FARM_DATABASE_URL", "sqlite:///nowhere/farm.db")
    ran = cli("bench", "./out", "--cpu", "--seconds", "0.01", "--json")
    [timing] = ran.json
    assert (ran.err, timing["gpu"], list(timing["shapes"])) == ("", "onnxruntime on the CPU", ["x"])
    assert 0 < timing["median_ms"] <= timing["p99_ms"]


def test_a_bare_name_is_a_job_first_and_then_a_folder(cli, farm, built):
    assert (cli("run", "out", *RUN).status, cli("run", "out", *RUN).err) == (0, "")
    job = farm.submit(built.model, samples=["x.npz"], name="twin", fallback=True, verify="off").wait()
    shutil.copytree("plain", "twin")

    ran = cli("bench", "twin", "--cpu", "--seconds", "0.01")
    assert (ran.status, ran.err) == (
        0,
        f"warning: took twin for job {job.id}; for the folder, write ./twin\n",
    )
    assert not farm.job("twin").report.timings
    assert "only a bundle runs on the CPU" in cli("bench", "./twin", "--cpu").err


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("./missing", "missing does not exist"),
        ("./", "manifest.json"),
        ("./" + "n" * 300, "File name too long"),
        ("plain/model.plan", "only a bundle runs on the CPU"),
    ],
)
def test_what_cannot_run_is_explained(cli, path, words):
    ran = cli("bench", path, "--cpu")
    assert ran.status == 2
    assert words in ran.err and "hint:" in ran.err


def test_a_bundle_on_the_cpu_keeps_its_outputs_there():
    with Engine.load("out", device="cpu") as engine, pytest.raises(InputError, match="loaded on the CPU"):
        engine.run(FEED, on_device=True)


def test_the_manual_asks_for_the_versions_that_the_package_does():
    declared = map(
        Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    )
    versions = {requirement.name: requirement.specifier for requirement in declared}
    listed = [requirement for use in ("Engine", "bundles", "farm run") for requirement in documented(use)]
    assert [requirement.specifier for requirement in listed] == [versions[r.name] for r in listed]


def test_the_smallest_install_has_all_that_an_engine_imports(tmp_path):
    program = """
import pkgutil, importlib, farm.export.joining, farm.recorder, farm.runtime
for module in pkgutil.iter_modules(farm.runtime.__path__):
    importlib.import_module(f"farm.runtime.{module.name}")
for folder in ("plain", "out"):
    try:
        farm.Engine.load(folder, device=99)
    except farm.FarmError as error:
        print(error.code, error.message)
"""
    ran = run_in(make_site(tmp_path / "site", "Engine"), program)
    assert ran.stderr == ""
    plain, bundle = ran.stdout.splitlines()
    assert plain.startswith("no-gpu")
    assert bundle == "cannot-load out is a bundle, which needs onnxruntime"


def test_the_commands_run_a_folder_without_the_rest_of_the_farm(tmp_path, built):
    site = make_site(tmp_path / "site", "Engine", "bundles", "farm run")
    assert farm_in(site, "run", "out", *RUN).stderr == ""
    assert_outputs(built)
    assert "p99 ms" in farm_in(site, "bench", "out", "--cpu", "--seconds", "0.01").stdout
    assert "bench" in farm_in(site, "--help").stdout
    refused = farm_in(site, "jobs", "--json")
    assert (refused.returncode, json.loads(refused.stdout)["error"]["code"]) == (2, "missing-package")
    assert "without --no-deps" in refused.stderr
