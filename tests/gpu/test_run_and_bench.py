"""The whole path, from the command line: submit, verify, fetch, run, bench."""

import json
import subprocess
import sys

import numpy as np
import pytest

from farm import Engine
from tests.support.engines import build_folder, write_model
from tests.support.serving_install import farm_in, make_site, run_in

pytestmark = pytest.mark.gpu

WEIGHT = np.random.default_rng(0).standard_normal((16, 4), np.float32)


def farm(*arguments, status=0):
    command = [sys.executable, "-c", "from farm.cli import main; main()", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout) if "--json" in arguments else done.stdout + done.stderr


def test_submit_run_and_bench(tmp_path):
    write_model(
        tmp_path / "m.onnx", "(float[n, 16] x) => (float[n, 4] file) { file = MatMul(x, w) }", w=WEIGHT
    )
    (tmp_path / "in").mkdir()
    samples = {"small": np.ones((2, 16), np.float32), "large": np.full((9, 16), 0.5, np.float32)}
    for name, x in samples.items():
        np.savez(tmp_path / "in" / name, x=x)
    [job] = farm("submit", "m.onnx", "--samples", "in", "--verify", "require", "-o", "out", "--json")
    assert (job["verification"]["level"], job["verification"]["outcome"]) == ("engine", "passed")
    assert job["target"] != "rtx" or (tmp_path / "out" / "runtime.cache").exists()
    assert Engine.load("out").run({"x": samples["small"]})["file"].shape == (2, 4)

    written = farm("run", "m", "--samples", "in", "-o", "results", "--json")
    assert [row["shapes"] for row in written] == [{"file": [9, 4]}, {"file": [2, 4]}]
    for name, x in samples.items():
        with np.load(tmp_path / "results" / f"{name}.npz") as outputs:
            np.testing.assert_allclose(outputs["file"], x @ WEIGHT, atol=0.02)
    np.save(tmp_path / "huge.npy", np.ones((500, 16), np.float32))
    assert "huge.npy: no profile fits x 500x16" in farm("run", "m", "--samples", "huge.npy", status=2)

    assert "p99 ms" in farm("bench", "m", "--seconds", "0.05")
    timings = farm("bench", "m", "--seconds", "0.05", "--json")
    assert [timing["profile"] for timing in timings] == list(range(len(job["profiles"])))
    assert all(0 < timing["median_ms"] <= timing["p99_ms"] for timing in timings)
    assert farm("status", "m", "--json")["timings"] == timings


def test_the_smallest_install_serves_a_folder(tmp_path):
    build_folder(tmp_path / "out", "(float[3] x) => (float[3] y) { y = Neg(x) }")
    program = "from farm import Engine; print(Engine.load('out').run({'x': [1, 2, 3]})['y'].tolist())"
    ran = run_in(make_site(tmp_path / "engine", "Engine"), program)
    assert ran.stdout == "[-1.0, -2.0, -3.0]\n", ran.stderr

    site = make_site(tmp_path / "commands", "Engine", "farm run")
    np.save("x.npy", np.ones(3, np.float32))
    assert farm_in(site, "run", "out", "--samples", "x.npy").stderr == ""
    assert np.load("outputs/x.npz")["y"].tolist() == [-1] * 3
    [timing] = json.loads(farm_in(site, "bench", "out", "--seconds", "0.05", "--json").stdout)
    assert timing["shapes"] == {"x": [3]}
    assert not (tmp_path / "home").exists()
