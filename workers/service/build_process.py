"""The child process of one build: all native code runs here, so that a crash costs nothing else."""

import faulthandler
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from farm.errors import FarmError, MachineError
from farm.host import locks, tensorrt_api
from farm.records.capabilities import Gpu
from farm.records.results import Failure
from farm.workers.job import run_job
from farm.workers.pipeline.driver import Pipeline
from farm.workers.pipeline.stage import Host, Stage
from farm.workers.pipeline.task import BuildTask, Built, Imported
from farm.workers.service.admission import gpu_lock
from farm.workers.service.channel import Channel, Ending
from farm.workers.service.reuse import BUSY
from farm.workers.stages import STAGES

_MERGED_TIMING_CACHE = "merged.timing"


@dataclass(frozen=True)
class Placement:
    gpu: Gpu | None
    shares_timings: bool


def run_build(task: BuildTask, placement: Placement, channel: Channel, log: int) -> None:
    _isolate(task, placement, log)
    pipeline = Pipeline(STAGES, task, _FarmHost(task, placement, channel))
    fault: FarmError | None = None
    try:
        tensorrt_api.load(task.target.flavour).echo = True
        run_job(pipeline)
    except FarmError as error:
        fault = error
    except MemoryError:
        fault = MachineError(
            "the build ran out of memory", "give the worker more memory", code="out-of-memory"
        )
    except OSError as error:
        fault = MachineError(f"the worker's disk failed the build: {error}", "make room under its FARM_HOME")
    except Exception as error:
        traceback.print_exc()
        hint = "this is a bug in trt-farm: please report it, with the output of `farm logs`"
        fault = FarmError(
            f"the build met an unexpected {type(error).__name__}: {error}", hint, code="internal"
        )
    sys.stdout.flush()
    failure = Failure.of(fault) if fault else None
    ending = Ending(failure=failure, is_machine_fault=isinstance(fault, MachineError), result=pipeline.result)
    channel.send(["end", ending])


def _isolate(task: BuildTask, placement: Placement, log: int) -> None:
    for descriptor in (1, 2):
        os.dup2(log, descriptor)
    sys.stdout = sys.stderr = os.fdopen(log, "w", buffering=1, encoding="utf-8", errors="backslashreplace")
    faulthandler.enable()
    for name in [name for name in os.environ if name.startswith(("FARM_", "AWS_"))]:
        del os.environ[name]
    if placement.gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = placement.gpu.uuid
    # Whatever a library leaves behind goes with the build's folder.
    os.environ["TMPDIR"] = tempfile.tempdir = str(task.folder.parent)
    with suppress(OSError):  # if memory runs out, the kernel should pick a build and not the worker
        Path("/proc/self/oom_score_adj").write_text("1000")


class _FarmHost(Host):
    def __init__(self, task: BuildTask, placement: Placement, channel: Channel) -> None:
        self._task = task
        self._placement = placement
        self._call = channel.call
        self._stage = ""

    def begin(self, stage: str) -> None:
        if stage != self._stage:
            self._stage = stage
            self._call("begin", stage)

    def cached(self, stage: Stage, task: BuildTask, key: str, make: Callable[[], Any]) -> Any:
        if stage.makes is Built:
            return self._engine(key) or make()
        if task.folder == self._task.folder:
            self.begin(stage.name)  # to wait for another build's work is part of the stage
        folder = str(task.folder.relative_to(self._task.folder))
        while (found := self._call("find_conversion", key, folder)) == BUSY:
            time.sleep(0.05)
        if found:
            print(
                f"using the {'ONNX model' if stage.makes is Imported else 'conversion'} of an earlier build"
            )
            return stage.makes.model_validate(found)
        made = make()
        self._call("share_conversion", key, folder, made)
        return made

    def _engine(self, key: str) -> Built | None:
        """If the engine exists already and is to be verified, it is now in the task's folder."""
        if not self._call("find_engine", key, self._task.spec.verify.mode != "off"):
            return None
        print("using the engine of an earlier build")
        return Built()

    @contextmanager
    def timing_caches(self) -> Iterator[tuple[list[Path], Path | None]]:
        placement, folder, toolchain = self._placement, self._task.folder, self._task.toolchain
        if not (placement.shares_timings and toolchain):
            yield [], None
            return
        card = placement.gpu.name if placement.gpu else str(self._task.target.unpinned())
        key = f"{toolchain.flavour} {toolchain.version} {card}"
        known = [folder / name for name in self._call("get_timing_caches", key)]
        print(f"starting from {len(known)} timing cache(s) for {key}")
        yield known, folder / _MERGED_TIMING_CACHE
        self._call("share_timing_cache", key, _MERGED_TIMING_CACHE)

    @contextmanager
    def gpu(self, *, alone: bool = False) -> Iterator[None]:
        # A trt build has its GPU to itself already.
        gpu = self._placement.gpu if self._task.target.flavour == "rtx" else None
        with locks.lock(gpu_lock(gpu), shared=not alone) if gpu else nullcontext():
            yield
