"""How exports are cached and handed to a worker. A few lines stand in for PyTorch; tests/frontends has it."""

import json
import os
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

from farm.frontends.torch_process import TorchProcess
from farm.submit.export_cache import ExportCache
from tests.support.embedded import write_model
from tests.support.repositories import write_repository


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """What the front end was asked. Its model is y = relu(x @ w), and it is wrong for inputs of sevens."""
    import onnx

    graph = write_model(tmp_path / "exported.onnx")
    weight, asked = onnx.numpy_helper.to_array(onnx.load(graph).graph.initializer[0]), []

    def call(_, function, model, folder, sample=None, shapes=None, **others):
        asked.append(function.partition(".")[2])
        if asked[-1] == "export":
            Path(folder, "model.onnx").write_bytes(graph.read_bytes())
        elif shapes:
            assert shapes == {"x": (2, 8)}  # small, and inside the profile
            np.savez(Path(folder, "sample.npz"), x=np.ones(shapes["x"], np.float32))
        else:
            x = np.load(sample)["x"]
            np.savez(Path(folder, "answers.npz"), y=np.maximum(x @ weight, 0) + (x == 7))

    monkeypatch.setenv("FARM_TORCH_PYTHON", sys.executable)
    monkeypatch.setattr(TorchProcess, "version", str(tmp_path))
    monkeypatch.setattr(TorchProcess, "call", call)
    write_repository(tmp_path / "repo", {}, {"tokenizer.json": "its own"})
    return asked


def test_one_export_serves_every_target_and_its_tokenizer_comes_along(farm, cli, calls, tmp_path):
    line = ("submit", "repo", "--dim", "batch=1:3:4", "--json")
    [first] = cli(*line, "-o", "out").json
    assert calls == ["export", "make_up", "answer"]
    assert (first["verification"]["outcome"], "PyTorch" in first["verification"]["notes"][0]) == (
        "passed",
        True,
    )
    assert (tmp_path / "out/tokenizer.json").read_text() == '"its own"'
    assert json.loads((tmp_path / "out/manifest.json").read_text())["origin"]["task"] == "feature-extraction"

    assert cli(*line).json[0]["cached"]
    again = shlex.split(farm.job(first["id"]).command())[1:]
    assert cli(*again, "--dry-run", "--json").json[0]["action"] == "cached"
    assert cli(*line, "--target", "rtx:sm89", "--dry-run").json[0]["action"] == "build"
    assert len(calls) == 3

    (tmp_path / "repo/model.safetensors").write_text("trained further")
    cli(*line, "--dry-run")
    assert calls.count("export") == 2

    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/config.json").write_text("mine")
    assert "would replace it" in cli("fetch", first["id"], "-o", "mine").err
    assert (tmp_path / "mine/config.json").read_text() == "mine"


def test_a_graph_that_differs_from_the_front_ends_answers_is_a_mismatch(farm, cli, calls):
    np.savez("sevens.npz", x=np.full((1, 8), 7, np.float32))
    assert cli("submit", "repo", "--samples", "sevens.npz", "--json").json[0]["error"]["code"] == "mismatch"


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("repo", "farm frontend install torch"),
        ("m.pt2", "farm frontend install torch"),
        ("m.onnx --samples texts.txt --preprocessor repo", "farm frontend install torch"),
        ("m.onnx --samples texts.txt", "add --preprocessor hf://OWNER/REPO"),
        ("m.onnx --task fill-mask", "--task is for a transformers model"),
        ("repo --part decoder", "has no parts"),
    ],
)
def test_what_is_lacking_is_named(cli, tmp_path, line, said):
    write_repository(tmp_path / "repo", {})
    write_model(tmp_path / "m.onnx")
    (tmp_path / "m.pt2").touch()
    (tmp_path / "texts.txt").write_text("Good morning\n")
    ran = cli("submit", *line.split(), "--dry-run")
    assert (ran.status, said in " ".join(ran.err.split())) == (2, True), ran.err


def test_the_cache_remakes_what_was_damaged_and_drops_what_is_oldest(tmp_path):
    cache, made = ExportCache(tmp_path / "exports", most_bytes=1500), []

    def get(key):
        return cache.get(key, lambda folder: made.append(key) or (folder / "file").write_text("x" * 1000))[0]

    (get("a") / "file").write_text("cut")
    for file in get("a").iterdir():
        os.utime(file, (0, 0))
    get("b"), get("b"), get("c")
    assert (made, sorted(path.name for path in cache.folder.glob("*/"))) == (["a", "a", "b", "c"], ["b", "c"])
