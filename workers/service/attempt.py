"""One attempt at a build, from a claim to its outcome."""

import logging
import random
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from farm.db import claims
from farm.errors import FarmError, MachineError, UnreachableError
from farm.frontends.catalog import FRONTENDS
from farm.frontends.environments import Environment
from farm.host import locks
from farm.host.digests import hash_file
from farm.records.base import digest_of
from farm.records.capabilities import Gpu, Route
from farm.records.manifest import (
    CONVERTED_FILE,
    ENGINE_FILE,
    HEALED_FOLDER,
    MANIFEST_FILE,
    QUANTIZED_FILE,
    RUNTIME_CACHE_FILE,
    Manifest,
)
from farm.records.results import Artifact, BuildResult, Failure, Verification
from farm.records.spec import BuildSpec
from farm.workers.pipeline.task import BuildTask
from farm.workers.service.admission import gpu_lock
from farm.workers.service.blame import judge
from farm.workers.service.build_process import Placement, run_build
from farm.workers.service.events import event
from farm.workers.service.heartbeat import Heartbeat
from farm.workers.service.reuse import Reuse
from farm.workers.service.watching import ClaimLostError, WatchedBuild
from farm.workers.service.worker import SlotGroup, Worker

T = TypeVar("T")
_LEASES_OF_PATIENCE = 4


class Attempt:
    def __init__(self, worker: Worker, group: SlotGroup, claim: claims.Claim, folder: Path) -> None:
        self._worker = worker
        self._group = group
        self._claim = claim
        self._folder = folder
        self._out = folder / "out"
        self._heartbeat = Heartbeat(worker, claim)
        self._reuse = Reuse(worker, claim, self._out)

    def run(self) -> None:
        claim, heartbeat = self._claim, self._heartbeat
        event("started", job=claim.job_id, attempt=claim.attempt, target=claim.spec.get("target"))
        heartbeat.log(f"attempt {claim.attempt} on {self._worker.name}\n")
        with heartbeat:
            outcome = self._outcome()
            with suppress(ClaimLostError):
                outcome = self._patiently(judge, self._worker, self._group, claim, outcome, self._folder)
        if outcome.failure:
            heartbeat.log(f"error: {outcome.failure.message}\n")
        state = self._patiently(
            claims.finish, self._worker.database, claim, outcome, heartbeat.last_progress()
        )
        event(
            {"queued": "will-retry", None: "abandoned"}.get(state, state or ""),
            level=logging.WARNING if outcome.failure else logging.INFO,
            job=claim.job_id,
            seconds=round(time.monotonic() - heartbeat.started, 2),
            code=outcome.failure and outcome.failure.code,
            error=outcome.failure and outcome.failure.message,
        )

    def _outcome(self) -> claims.Outcome:
        try:
            return self._build()
        except FarmError as error:
            may_retry = isinstance(error, MachineError | UnreachableError)
            return claims.Outcome(failure=Failure.of(error), may_retry=may_retry)
        except OSError as error:
            message = f"worker {self._worker.name} could not run the build: {error.strerror or error}"
            failure = Failure(
                code="machine", message=message, hint="make room under its FARM_HOME, then `farm retry`"
            )
        except Exception as error:
            self._heartbeat.log(traceback.format_exc())
            hint = "this is a bug in trt-farm: please report it, with the output of `farm logs`"
            failure = Failure(code="internal", message=f"the worker met an unexpected {error!r}", hint=hint)
        return claims.Outcome(failure=failure, may_retry=True)

    def _build(self) -> claims.Outcome:
        heartbeat, reuse = self._heartbeat, self._reuse
        heartbeat.begin("download")
        spec = BuildSpec.model_validate(self._claim.spec)
        task, placement = self._patiently(self._download, spec), self._place(spec)

        calls: dict[str, Callable[..., Any]] = {
            n: partial(self._patiently, getattr(reuse, n)) for n in reuse.CALLS
        }
        watched = WatchedBuild(
            heartbeat, self._claim.timeout, frozen_limit=self._worker.settings.lease_seconds
        )
        ending = watched.run(partial(run_build, task, placement), calls | {"begin": heartbeat.begin})
        result = ending.result.model_copy(update={"toolchain": task.toolchain})
        was_wrong = bool(result.cures) or result.verification.outcome == "mismatch"
        wrong_key = reuse.engine_key if was_wrong else None
        if ending.failure:
            may_retry = ending.is_machine_fault
            return claims.Outcome(result, ending.failure, may_retry=may_retry, wrong_engine_key=wrong_key)

        heartbeat.begin("upload")
        if result.cures:  # the engine that was found in the cache, if any, is not the one that passed
            reuse.earlier = reuse.engine_key = None
        earlier = reuse.earlier
        now = datetime.now(UTC).isoformat(timespec="seconds")
        worker, built_at = (
            (earlier.result.worker, earlier.result.built_at) if earlier else (self._worker.name, now)
        )
        result = result.model_copy(update={"worker": worker, "built_at": built_at})
        return claims.Outcome(
            result,
            _mismatch(result.verification, self._claim.job_id),
            artifacts=self._upload(spec, result),
            engine_key=None if result.partition else reuse.engine_key,
            wrong_engine_key=wrong_key,
            reused=earlier is not None,
            seconds=earlier.seconds if earlier else time.monotonic() - heartbeat.started,
        )

    def _place(self, spec: BuildSpec) -> Placement:
        gpus, target = self._group.capabilities.gpus, spec.parsed_target
        gpu = self._group.gpu or _quietest([gpu for gpu in gpus if gpu.runs(target)] or list(gpus))
        shares_timings = self._worker.settings.timing_cache in ("all", target.flavour)
        return Placement(gpu, shares_timings)

    def _download(self, spec: BuildSpec) -> BuildTask:
        worker, folder = self._worker, self._folder / "model"
        self._out.mkdir(exist_ok=True)
        model = folder / spec.model.entry
        for name, blob in spec.model.files.items():
            if not (folder / name).resolve().is_relative_to(folder.resolve()):
                raise FarmError(f"the model lists a file outside its folder: {name!r}", "submit it again")
            if len(spec.model.files) == 1 and not spec.model.frontend:  # a framework goes by file names
                model = worker.readable(blob, model)
            else:
                worker.download(blob, folder / name)
        samples = [worker.readable(b, self._folder / f"sample-{i}.npz") for i, b in enumerate(spec.samples)]
        plugins = worker.settings.plugins if self._group.flavour == "trt" else ()
        frontend = spec.model.frontend
        python = (
            Environment(worker.settings.frontends_folder, FRONTENDS[frontend]).python if frontend else None
        )
        toolchain = self._group.capabilities.toolchain_for(Route.of(spec))
        answers = [worker.readable(b, self._folder / f"answers-{i}.npz") for i, b in enumerate(spec.answers)]
        task = BuildTask(spec, model, tuple(samples), self._out, plugins, python, toolchain=toolchain)
        task = replace(task, builds_apart=self._claim.follows_crash)
        return replace(task, answers=tuple(answers), answer_notes=spec.answer_notes)

    def _upload(self, spec: BuildSpec, result: BuildResult) -> list[Artifact]:
        earlier = self._reuse.earlier
        files = (
            {a.name: a for a in earlier.artifacts if a.kind in ("engine", "runtime-cache")} if earlier else {}
        )
        made = {RUNTIME_CACHE_FILE: "runtime-cache"} | ({} if earlier else {ENGINE_FILE: "engine"})
        if result.partition:
            made = dict(result.partition.files)
        if culprit := result.verification.culprit:
            made |= dict.fromkeys(culprit.reproducer, "reproducer")
        # The graphs of a second build did not come through the cache.
        graph, unshared = spec.graph, [f"{HEALED_FOLDER}/{CONVERTED_FILE}"]
        if graph.precision == "auto" and result.precisions:
            graph = graph.model_copy(update={"precision": result.precisions.kept})
            unshared += [CONVERTED_FILE, QUANTIZED_FILE]
        made |= {
            str(f.relative_to(self._out)): "onnx" for name in unshared for f in self._out.glob(f"{name}*")
        }
        new = [
            Artifact.of(k, n, hash_file(self._out / n)) for n, k in made.items() if (self._out / n).exists()
        ]
        files |= {artifact.name: artifact for artifact in (*new, *self._reuse.converted)}
        beside = spec.origin.files if spec.origin else {}
        files = {name: Artifact.of("preprocessor", name, blob) for name, blob in beside.items()} | files
        model = spec.model
        Manifest(
            **dict(result),
            target=spec.target,
            source=self._claim.source,
            model_sha256=model.files[model.entry].sha256 if len(model.files) == 1 else digest_of(model),
            model=model,
            origin=spec.origin,
            graph=graph,
            builder=spec.builder,
            artifacts=tuple(files.values()),
        ).write(self._out / MANIFEST_FILE)
        new.append(Artifact.of("manifest", MANIFEST_FILE, hash_file(self._out / MANIFEST_FILE)))
        self._patiently(
            partial(self._worker.archive.keep, may_move=True), {self._out / a.name: a for a in new}
        )
        return [*files.values(), new[-1]]

    def _patiently(self, action: Callable[..., T], *arguments: Any) -> T:
        """Wait out a restart of the database or the store, rather than throw the attempt's work away."""
        deadline = time.monotonic() + _LEASES_OF_PATIENCE * self._worker.settings.lease_seconds
        while True:
            asked = time.monotonic()
            try:
                return action(*arguments)
            except UnreachableError as error:
                if time.monotonic() > deadline or error.code == "wrong-store":
                    raise
                if self._heartbeat.is_lost:
                    raise ClaimLostError from error
                event("waiting", level=logging.WARNING, job=self._claim.job_id, error=error.message)
                time.sleep(1)
                self._heartbeat.outage_seconds += time.monotonic() - asked


def _quietest(gpus: list[Gpu]) -> Gpu | None:
    free = [gpu for gpu in gpus if not locks.is_held(gpu_lock(gpu))]
    return random.choice(free or gpus) if gpus else None


def _mismatch(verification: Verification, job_id: str) -> Failure | None:
    if verification.outcome != "mismatch":
        return None
    what = "engine" if verification.level == "engine" else "converted graph"
    message = f"the {what} does not give the model's results: {verification.reason}"
    hint = "try --precision fp32 or --no-tf32, or set --rtol and --atol if this error is acceptable"
    if (culprit := verification.culprit) and culprit.confirmed:
        message += f"\nit first goes wrong at {culprit.describe()}"
    if culprit and culprit.reproducer:
        hint += f"\n`farm fetch {job_id} --reproducer -o DIR` writes a small model that shows it"
    return Failure(code="mismatch", message=message, hint=hint)
