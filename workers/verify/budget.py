"""Measure what was built against its budget: the engine where one ran, and otherwise its graph."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from farm.errors import InputError, ModelError
from farm.records.budget import Accuracy, Measurement, Quantization
from farm.records.results import BuildResult
from farm.runtime.onnx_session import OnnxRuntimeError
from farm.units import counted
from farm.workers.graph.reference import Reference
from farm.workers.pipeline.stage import Host, Stage
from farm.workers.pipeline.task import BuildTask, Built, Conversion
from farm.workers.quantize.measures import Cases, Meter, budgets_by_output, doubts_about
from farm.workers.verify.candidates import Candidate, ConvertedGraphs, Engines


@dataclass(frozen=True)
class Measured:
    accuracy: Accuracy
    layers: Quantization | None = None  # where some had to leave half precision
    doubts: tuple[str, ...] = ()

    def findings(self) -> dict[str, Any]:
        warnings = (*filter(None, map(_doubt, self.accuracy.measurements)), *self.doubts)
        layers = {"quantization": self.layers} if self.layers else {}
        return {"accuracy": self.accuracy, "warnings": warnings, **layers}


def _doubt(found: Measurement) -> str | None:
    if found.measure == "top1" and found.limit < 1 and found.rows < _rows_needed(found):
        return (
            f"top1={found.limit} was measured on {counted(found.rows, 'row')} of {found.output}, too few to "
            f"show that it holds on other inputs; that takes {_rows_needed(found):,}, so give more samples"
        )
    if 0 <= found.slack < found.margin:
        return (
            f"{found.measure}={found.limit} holds for {found.output} on the held-out samples, but on other "
            f"inputs it may be {found.margin:.2g} worse; give more samples, or use a higher --precision"
        )
    return None


def _rows_needed(found: Measurement) -> int:
    """The rule of three: if n rows all agree, up to 3/n of others may not, at a confidence of 95%."""
    return round(3 / (1 - found.limit))


def has_budget(task: BuildTask, result: BuildResult) -> bool:
    return task.holdout is not None and result.verification.outcome != "mismatch"


def measure_budget(
    task: BuildTask, host: Host, conversion: Conversion, built: Built, result: BuildResult
) -> Measured:
    """A budget that is missed is returned, not raised."""
    on_gpu = result.verification.level == "engine" and result.verification.cases > 0
    with host.gpu() if on_gpu else nullcontext():
        # Kernels for each sample's own shape would take half a second each to compile.
        candidate = (
            Engines(task, result, specializes=False)
            if on_gpu
            else ConvertedGraphs(task, conversion, built, result)
        )
        try:
            return _measure(task, conversion, candidate)
        except OnnxRuntimeError as error:
            raise ModelError(
                f"the budget cannot be measured, since onnxruntime does not run the samples: {error}",
                "check the samples, or drop --budget",
                code="not-compared",
            ) from error


def _measure(task: BuildTask, conversion: Conversion, candidate: Candidate) -> Measured:
    assert task.holdout is not None
    original = task.holdout.original or conversion.reference_path(task)
    meter = Meter(budgets := budgets_by_output(task.holdout.budgets, conversion.signature, original))
    cases = Cases(task, conversion.model_copy(update={"reference_file": str(original.absolute())}))
    reference, samples = Reference(original), 0
    candidate.open()
    for case in filter(candidate.takes, cases.of(task.holdout.held_out)):
        meter.add(case, reference.run(case.feed), candidate.runs(case)[""])
        samples += 1
    if not samples:
        raise InputError("no held-out sample fits the engine's profiles", "give samples of those shapes")
    doubts = list(doubts_about(budgets, conversion.signature, is_default=not task.holdout.budgets))
    if empty := samples - meter.samples:
        doubts.append(f"the model gives no finite result for {empty} of the {samples} held-out samples")
    accuracy = Accuracy(level=candidate.level, samples=meter.samples, measurements=meter.measurements())
    return Measured(accuracy, doubts=tuple(doubts))


def require_budget(result: BuildResult) -> None:
    if result.accuracy and (missed := result.accuracy.missed):
        what = "engine" if result.accuracy.level == "engine" else "converted graph"
        raise ModelError(
            f"the {what} does not keep the budget: {'; '.join(found.describe() for found in missed)}",
            "loosen --budget, or use a higher --precision",
            code="over-budget",
        )


MEASURE = Stage("verify", measure_budget, when=has_budget)
