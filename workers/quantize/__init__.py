"""Quantize a model to int8 or fp8. The later stages build the result, and hold the engine to it."""

import shutil
from dataclasses import replace
from typing import Any

from farm.host.digests import hash_file
from farm.records.base import Record
from farm.records.budget import QUANTIZED, Quantization
from farm.records.manifest import QUANTIZED_FILE
from farm.records.results import Repair
from farm.records.signature import Signature
from farm.records.spec import StoredModel
from farm.workers.pipeline.stage import Stage
from farm.workers.pipeline.task import BuildTask
from farm.workers.quantize.holdout import has_samples_to_split, split_samples

_ORIGINAL_FILE = "unquantized/model.onnx"
_SCRATCH = "quantizing"


class Quantized(Record):
    """Files are named relative to the task's folder."""

    signature: Signature
    files: tuple[str, ...]
    quantization: Quantization
    repairs: tuple[Repair, ...] = ()

    def findings(self) -> dict[str, Any]:
        return {"quantization": self.quantization, "repairs": self.repairs}


def is_to_be_quantized(task: BuildTask) -> bool:
    return task.spec.graph.precision in QUANTIZED


def quantization_key(task: BuildTask) -> tuple[object, ...]:
    assert task.holdout is not None
    return "quantized", task.graph_key, task.holdout.digest, str(task.target.unpinned())


def quantize(task: BuildTask) -> Quantized:
    from farm.workers.quantize.quantizer import quantize_model

    scratch = task.folder / _SCRATCH
    scratch.mkdir(exist_ok=True)
    try:
        made = quantize_model(task, scratch, task.folder / QUANTIZED_FILE, task.folder / _ORIGINAL_FILE)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    files = tuple(str(path.relative_to(task.folder)) for path in made.files)
    return Quantized(
        signature=made.signature, files=files, quantization=made.quantization, repairs=made.repairs
    )


def take_quantized(task: BuildTask, quantized: Quantized) -> BuildTask:
    """The task for the quantized model, which has been cut and frozen already."""
    assert task.holdout is not None
    model, spec = task.folder / QUANTIZED_FILE, task.spec
    paths = [task.folder / name for name in quantized.files]
    files = {path.name: hash_file(path) for path in paths if path.parent == model.parent}
    changes = {
        "model": StoredModel(entry=model.name, files=files),
        "signature": quantized.signature,
        "graph": spec.graph.model_copy(
            update={"precision": "model", "outputs": (), "freeze": {}, "budget": ()}
        ),
    }
    original = task.folder / _ORIGINAL_FILE if _ORIGINAL_FILE in quantized.files else task.model
    return replace(
        task,
        spec=spec.model_copy(update=changes),
        model=model,
        holdout=replace(task.holdout, original=original),
        answers=(),  # they are the float model's
        answer_notes=("the reference is the quantized graph; the budget holds that to the model",),
    )


SPLIT = Stage("samples", split_samples, when=has_samples_to_split)
QUANTIZE = Stage("quantize", quantize, covers=quantization_key, when=is_to_be_quantized)
TAKE_QUANTIZED = Stage("quantize", take_quantized, when=is_to_be_quantized)
