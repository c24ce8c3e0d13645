"""Build a model in other precisions too, and time the engines against one another on the job's traffic."""

import math
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from farm.errors import FarmError, InputError, ModelError
from farm.records.budget import FIRST_WITH_BF16, FIRST_WITH_FP8
from farm.records.manifest import ENGINE_FILE
from farm.records.precisions import Precisions, TriedPrecision
from farm.records.spec import Precision, VerifyOptions
from farm.runtime.errors import CannotLoadError, ExecutionError, GpuMemoryError, NoGpuError
from farm.runtime.turns import Ratio, Turns, ratio_of
from farm.workers.cases.traffic import Timed, typical_requests
from farm.workers.convert import BlockedError
from farm.workers.pipeline.driver import Pipeline
from farm.workers.pipeline.stage import Host, SilentHost
from farm.workers.pipeline.task import BuildTask, Conversion
from farm.workers.verify.candidates import Candidate, Engines

# From the most exact, which is kept where two are as fast. Each with the first card for it.
_CANDIDATES: dict[Precision, int] = {
    "fp32": 0,
    "fp16": 0,
    "bf16": FIRST_WITH_BF16,
    "fp8": FIRST_WITH_FP8,
    "int8": 0,
}
_SCRATCH = "choosing"
_ROUNDS = 40
_FASTER = 0.98  # a smaller gain is not worth any accuracy

Run = Callable[[Pipeline], Any]
Opener = Callable[[Pipeline], Candidate]


@dataclass(frozen=True)
class Raced:
    precisions: Precisions | None
    warnings: tuple[str, ...] = ()

    def findings(self) -> dict[str, Any]:
        return {"precisions": self.precisions, "warnings": self.warnings}


@dataclass(frozen=True)
class _Timing:
    gpu: str
    latency_ms: float  # of the first engine
    ratio: Ratio  # the last one's over that


def engines_of(built: Pipeline) -> Candidate:
    return Engines(built[BuildTask], built.result)


def choose_precision(pipeline: Pipeline, finish: Run, open_built: Opener = engines_of) -> None:
    """`finish` builds, checks and heals. The fastest engine within the budget becomes the pipeline's.

    Each meets the fastest so far, so that the GPU never holds more than two.
    """
    task, tried = pipeline[BuildTask], list[TriedPrecision]()
    best: Pipeline | None = None
    gpu, best_ms, traffic = "", 0.0, list[Timed]()
    warnings: list[str] = []
    pipeline[Host].begin("choose")
    for precision, first_card in _CANDIDATES.items():
        print(f"trying {precision}")
        if first_card > (task.target.capability or 0):
            reason = f"{task.target} is also for cards that lack it, those before sm{first_card}"
            reason = f"it needs sm{first_card} or later" if task.target.capability else reason
            tried.append(TriedPrecision(precision=precision, reason=reason))
            continue
        attempt = _attempt(pipeline, _in_precision(task, precision))
        own = _finished(attempt, finish, precision, is_first=not tried)
        if own.engine_bytes and (best or not own.reason):
            try:
                traffic = traffic or _traffic(attempt)
                timing = _race(best, best_ms, attempt, traffic, open_built)
            except (NoGpuError, CannotLoadError, ExecutionError) as error:
                own = own.model_copy(update={"reason": f"it could not be timed: {error.message}"})
                warnings.append(f"{precision} may be faster, but {own.reason}")
            else:
                # By the ratio, so that a clock which drifts between the races does not show in the table.
                latency = (best_ms or timing.latency_ms) * timing.ratio.value
                own = own.model_copy(update={"latency_ms": latency})
                if not own.reason and (best is None or timing.ratio.value < _FASTER):
                    gpu, best_ms, best, attempt = timing.gpu, latency, attempt, best or attempt
        if attempt is not best:
            shutil.rmtree(attempt[BuildTask].folder)
        print("  ".join(filter(None, (*own.cells(), own.reason))))
        tried.append(own)
    if best is None:
        raise ModelError(
            "no precision gives an engine that can be kept:"
            + "".join(f"\n{own.precision}: {own.reason}" for own in tried),
            "submit it with one --precision to see more, or loosen --budget",
            code="no-precision",
        )
    kept = best[BuildTask].folder
    for made in list(kept.iterdir()):
        made.replace(task.folder / made.name)
    shutil.rmtree(task.folder / _SCRATCH)
    pipeline.take_findings(best)
    table = Precisions(kept=kept.name, gpu=gpu, shapes=len(traffic), tried=tuple(tried))
    pipeline.put(Raced(table, tuple(warnings)))


def time_against_fp16(pipeline: Pipeline, task: BuildTask, run: Run, open_built: Opener = engines_of) -> None:
    """For a quantized engine. `task` is the float model's. The rival is only timed, and so not checked."""
    precision, half = task.spec.graph.precision, _in_precision(task, "fp16")
    spec = half.spec.with_graph(budget=()).model_copy(update={"verify": VerifyOptions(mode="off")})
    pipeline[Host].begin("choose")
    print("building it in fp16 too, to time both")
    rival = _attempt(pipeline, replace(half, spec=spec, holdout=None))
    try:
        run(rival)
        traffic = _traffic(rival)
        timing = _time([rival, pipeline], traffic, open_built)
        latencies = timing.latency_ms, timing.latency_ms * timing.ratio.value
        tried = tuple(
            _described(built, name).model_copy(update={"latency_ms": latency})
            for built, name, latency in zip((rival, pipeline), ("fp16", precision), latencies, strict=True)
        )
    except FarmError as error:
        pipeline.put(Raced(None, (f"the engine was not timed against fp16: {_first_line(error)}",)))
        return
    finally:
        shutil.rmtree(task.folder / _SCRATCH)
    slower = (
        f"this {precision} engine is slower than fp16 on {timing.gpu}: {latencies[1]:.3f} ms against "
        f"{latencies[0]:.3f} ms. --precision auto keeps the fastest within the budget"
    )
    table = Precisions(kept=precision, gpu=timing.gpu, shapes=len(traffic), tried=tried)
    pipeline.put(Raced(table, (slower,) * (timing.ratio.low > 1)))


def _in_precision(task: BuildTask, precision: Precision) -> BuildTask:
    spec = task.spec.with_graph(precision=precision)
    return replace(task, spec=spec, folder=task.folder / _SCRATCH / precision)


def _attempt(pipeline: Pipeline, task: BuildTask) -> Pipeline:
    task.folder.mkdir(parents=True)
    return Pipeline(pipeline.stages, task, SilentHost(pipeline[Host]))


def _finished(attempt: Pipeline, finish: Run, precision: str, *, is_first: bool) -> TriedPrecision:
    """One that misses its budget is still described, since the table is to show what it would gain."""
    task, reason = attempt[BuildTask], None
    assert task.holdout is not None
    try:
        task.spec.graph.require_samples(len(task.holdout.calibration + task.holdout.held_out))
        finish(attempt)
    except (ModelError, InputError, ExecutionError) as error:
        if is_first and isinstance(error, BlockedError | InputError):  # no other precision would mend it
            raise
        reason = _first_line(error)
    found = attempt.result
    if found.verification.outcome == "mismatch":
        reason = f"it does not give the model's results: {found.verification.reason}"
    if found.accuracy is None:
        return TriedPrecision(precision=precision, reason=reason or "its budget was not measured")
    reason = "it misses the budget" if found.accuracy.missed else reason
    return _described(attempt, precision).model_copy(update={"reason": reason})


def _described(built: Pipeline, precision: str) -> TriedPrecision:
    result, folder = built.result, built[BuildTask].folder
    files = result.partition.files if result.partition else {ENGINE_FILE: "engine"}
    return TriedPrecision(
        precision=precision,
        engine_bytes=sum((folder / name).stat().st_size for name, kind in files.items() if kind == "engine"),
        measurements=result.accuracy.measurements if result.accuracy else (),
    )


def _traffic(built: Pipeline) -> list[Timed]:
    return typical_requests(built[BuildTask], built[Conversion], built.result.profiles)


def _race(
    best: Pipeline | None, best_ms: float, rival: Pipeline, traffic: Sequence[Timed], open_built: Opener
) -> _Timing:
    if best:
        with suppress(GpuMemoryError):  # then each has the GPU to itself
            return _time([best, rival], traffic, open_built)
    alone = _time([rival], traffic, open_built)
    return replace(alone, ratio=Ratio(0, alone.latency_ms / best_ms, math.inf)) if best else alone


def _time(built: Sequence[Pipeline], traffic: Sequence[Timed], open_built: Opener) -> _Timing:
    with built[0][Host].gpu(alone=True):
        candidates = [open_built(own) for own in built]
        for own, candidate in zip(built, candidates, strict=True):
            if (accuracy := own.result.accuracy) and accuracy.level != candidate.level:
                raise CannotLoadError("it did not run on the GPU when it was checked")
            candidate.open()
        times = np.zeros((_ROUNDS, len(built)))
        for feed, share in traffic:
            times += share * Turns([partial(own.serve, feed) for own in candidates]).take(_ROUNDS)
    return _Timing(
        candidates[0].gpu or "the CPU", 1e3 * float(np.median(times[:, 0])), ratio_of(times[:, [0, -1]])
    )


def _first_line(error: FarmError) -> str:
    return error.message.partition("\n")[0]
