"""After half precision missed its budget, build again with the fewest layers in fp32 that keep it."""

import shutil
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from farm.errors import ModelError
from farm.records.budget import LeftLayer, Measurement, Quantization
from farm.records.manifest import HEALED_FOLDER
from farm.runtime.onnx_session import OnnxRuntimeError
from farm.workers.healing import adopt
from farm.workers.pipeline.driver import Pipeline
from farm.workers.pipeline.stage import Host, SilentHost
from farm.workers.pipeline.task import BuildTask, Cure
from farm.workers.quantize.halves import HALVES, rank_layers
from farm.workers.quantize.search import FOR_THE_BUDGET, choose_layers
from farm.workers.verify.budget import Measured

_SCRATCH = "budgeting"


def keep_budget(pipeline: Pipeline, run: Callable[[Pipeline], Any]) -> None:
    """`run` takes a pipeline to its end. Each try is a whole build, so that a GPU's own rounding counts."""
    task, first = pipeline[BuildTask], pipeline[Measured].accuracy
    if task.spec.graph.precision not in HALVES or pipeline.result.cures:
        return
    scratch, attempts = task.folder / _SCRATCH, dict[frozenset[str], Pipeline]()

    def measure(left: Collection[str]) -> tuple[Measurement, ...]:
        if not left:
            return first.measurements
        cure = Cure("fp32", frozenset(node for layer in left for node in ranked.near[layer]))
        own = replace(task, folder=scratch / str(len(left)), cures=(cure,))
        own.folder.mkdir()
        attempt = Pipeline(pipeline.stages, own, SilentHost(pipeline[Host]))
        try:
            run(attempt)
        except ModelError as error:
            print(f"it does not build: {error.message}")
        if not (attempt.result.accuracy and attempt.result.cures):
            return first.measurements
        attempts[frozenset(left)] = attempt
        return attempt.result.accuracy.measurements

    pipeline[Host].begin("heal")
    scratch.mkdir()
    try:
        ranked = rank_layers(task, scratch)
        choice = choose_layers(measure, ranked.harms.__getitem__, ranked.shares)
        choice.require_budget(task.spec.graph.precision, len(ranked.shares))
        attempt = attempts[frozenset(choice.left)]
        adopt(attempt, pipeline, f"the first build missed its budget: {first.missed[0].describe()}")
        attempt[BuildTask].folder.rename(task.folder / HEALED_FOLDER)
    except OnnxRuntimeError as error:
        print(f"the layers cannot be ranked: {error}")
        return
    finally:
        shutil.rmtree(scratch)
    layers = Quantization(
        precision=task.spec.graph.precision,
        layers=len(ranked.shares),
        share=1 - sum(ranked.shares[name] for name in choice.left),
        samples=len(task.samples),
        left=tuple(LeftLayer(node=n, reason=FOR_THE_BUDGET, harm=harm) for n, harm in choice.left.items()),
    )
    pipeline.put(replace(pipeline[Measured], layers=layers))
