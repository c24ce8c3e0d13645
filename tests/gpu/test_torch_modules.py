"""A live module and a .pt2 file each give an engine with a dynamic batch. tests/frontends has the rest."""

import sys

import numpy as np
import pytest

from farm import Engine, Farm

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("kind", ["module", "pt2"])
def test_the_engine_gives_pytorchs_results(farm, monkeypatch, kind):
    torch = pytest.importorskip("torch")
    pytest.importorskip("onnxscript")
    monkeypatch.setenv("FARM_TORCH_PYTHON", sys.executable)
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.ReLU(), torch.nn.Flatten()
    module, example = torch.nn.Sequential(*layers, torch.nn.Linear(288, 5)).eval(), torch.randn(2, 3, 8, 8)
    if kind == "pt2":
        program = torch.export.export(module, (example,), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
        torch.export.save(program, "model.pt2")
        job = Farm().submit("model.pt2", dims={"batch": (1, 4, 8)})
    else:
        job = Farm().submit(module, samples=example, dims={"batch": (1, 4, 8)})

    checked = job.wait().report.verification
    assert (checked.level, checked.outcome, "PyTorch" in checked.notes[0]) == ("engine", "passed", True)
    images = torch.randn(7, 3, 8, 8)
    engine = Engine.load(job.fetch("out"))
    found = engine.run({engine.inputs[0].name: images.numpy()})["output"]
    np.testing.assert_allclose(found, module(images).detach(), atol=5e-3)
