"""Whole detectors and generated models. Each is tried in a process of its own, which a bad engine may end."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu


def benchmark(name, *arguments, **environment):
    command = [sys.executable, "-m", f"benchmarks.{name}", *map(str, arguments)]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=os.environ | environment, capture_output=True, text=True
    )
    print(done.stdout)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.skipif(not find_spec("torchvision"), reason="pip install torchvision")
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("ssdlite320_mobilenet_v3_large", []),
        ("fasterrcnn_mobilenet_v3_large_320_fpn", []),
        ("maskrcnn_resnet50_fpn", ["--fallback"]),
    ],
)
def test_whole_detector_is_verified(tmp_path, name, flags):
    benchmark("detectors", tmp_path, name, "--quick", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    assert "engine passed" in benchmark("model_trials", tmp_path / name, "--seconds", 900, *flags)


@pytest.mark.parametrize("first", range(5000, 5032, 8))
def test_no_generated_model_is_wrong_and_passed(first):
    printed = benchmark("generated_models", "--first", first, "--count", 8, "--processes", 1, "--seconds", 60)
    assert "engine passed" in printed
