"""Take a model through the converter and the builder, and hold the result to onnxruntime."""

import csv
from dataclasses import replace

import numpy as np
import onnx
import onnx.parser

from farm.host import tensorrt_api
from farm.records.manifest import MANIFEST_FILE, Manifest
from farm.records.results import Toolchain
from farm.workers.graph.reference import Reference
from farm.workers.job import run_pipeline
from farm.workers.pipeline.driver import Pipeline
from farm.workers.pipeline.stage import Host
from farm.workers.pipeline.task import Conversion
from farm.workers.stages import STAGES
from farm.workers.verify import VERIFY
from tests.support.tasks import CORPUS, make_task


def corpus_cases(*expected, corpus=CORPUS):
    with (corpus / "cases.tsv").open(encoding="utf-8") as file:
        return [row["case"] for row in csv.DictReader(file, delimiter="\t") if row["expected"] in expected]


def text_task(folder, text, feeds=(), *, opset=18, **spec):
    """A task for a model in ONNX's text syntax, with these feeds as its samples."""
    folder.mkdir(parents=True, exist_ok=True)
    header = f'<ir_version: 10, opset_import: ["": {opset}, "ai.onnx.ml": 3, "custom": 1]>'
    onnx.save(onnx.parser.parse_model(f"{header} model {text}"), folder / "model.onnx")
    samples = [folder / f"sample{index}.npz" for index in range(len(feeds))]
    for path, feed in zip(samples, feeds, strict=True):
        np.savez(path, **feed)
    return make_task(folder / "build", folder / "model.onnx", samples, **spec)


def build(task):
    """Leaves an engine and its manifest in the task's folder. Returns the conversion and the profiles."""
    pipeline = Pipeline(STAGES, task, Host())
    profiles, conversion = pipeline.run(before=VERIFY).profiles, pipeline[Conversion]
    Manifest(
        inputs=conversion.signature.inputs,
        outputs=conversion.signature.outputs,
        bindings=conversion.bindings,
        profiles=profiles,
        toolchain=Toolchain(flavour="rtx", version=tensorrt_api.load("rtx").version, converter=1),
        target="rtx",
        source=task.model.name,
        model_sha256="0" * 64,
        model=task.spec.model,
    ).write(task.folder / MANIFEST_FILE)
    return conversion, profiles


def repair_names(conversion):
    return {repair.name for repair in conversion.repairs} - {"opset"}


def assert_same(actual, expected, tolerance):
    assert set(actual) == set(expected)
    for name, wanted in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (wanted.dtype, wanted.shape), name
        if wanted.dtype.kind == "f":
            scale = max(1.0, float(np.abs(wanted).max(initial=0)))
            np.testing.assert_allclose(
                actual[name], wanted, rtol=tolerance, atol=tolerance * scale, err_msg=name
            )
        else:
            np.testing.assert_array_equal(actual[name], wanted, err_msg=name)


def unhealed(task):
    """A cure would hide that a repair is wrong."""
    verify = task.spec.verify.model_copy(update={"heal": False})
    return replace(task, spec=task.spec.model_copy(update={"verify": verify}))


def assert_verified(task):
    found = run_pipeline(unhealed(task)).verification
    assert (found.level, found.outcome) == ("engine", "passed"), found.reason
    return found


def assert_engine_matches(task, tolerance=5e-3):
    """The built engine gives the original's names, types, shapes and values on every sample."""
    from farm import Engine

    engine = Engine.load(task.folder)
    assert task.samples
    for sample, expected in zip(task.samples, expected_results(task), strict=True):
        assert_same(engine.run(dict(np.load(sample))), expected, tolerance)


def expected_results(task):
    """For each sample. They lie beside a model that onnxruntime cannot run."""
    if stored := sorted(task.model.parent.glob("expected/*.npz")):
        return [dict(np.load(path)) for path in stored]
    original = Reference(task.model)
    return [original.run(dict(np.load(sample))) for sample in task.samples]
