"""`farm diff`: what changed from one engine to another, and whether that is a regression."""

import math
import os
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

from farm.client import Job
from farm.diff import changes
from farm.diff.agreement import Comparison
from farm.diff.latency import is_undecided, measure_latency, place_of, regressions
from farm.diff.samples import gather_samples
from farm.diff.sides import Device, Side
from farm.errors import InputError, JobFailedError, listed
from farm.records.budget import Budget
from farm.records.difference import Difference, Latency
from farm.runtime.driver import require_driver
from farm.runtime.errors import ExecutionError, NoGpuError
from farm.settings import Settings

T = TypeVar("T")
Place = str | os.PathLike[str]
Given = Job | Place


def diff(
    before: Given,
    after: Given,
    *,
    fail_if_slower: float | None = None,
    budget: str | Sequence[str] = (),
    samples: Place | Sequence[Place] = (),
    seconds: float = 1.0,
    device: Device = 0,
) -> Difference:
    """Each engine is a job or a fetched folder. `fail_if_slower` is a share, as 0.05.

    A regression is returned, not raised. A gate that cannot be measured raises InputError.
    """
    budgets = _budgets([budget] if isinstance(budget, str) else budget)
    paths = [Path(samples)] if isinstance(samples, str | os.PathLike) else list(map(Path, samples))
    for name, value in (("fail_if_slower", fail_if_slower or 0), ("seconds", seconds)):
        if not (isinstance(value, int | float) and 0 <= value < math.inf):
            raise InputError(f"{name} cannot be {value!r:.40}", "give a number that is not negative, as 0.05")
    limit, plugins = None if fail_if_slower is None else 1 + fail_if_slower, Settings.load().plugins
    warnings: list[str] = []

    def attempt(measure: Callable[[], T], what: str, flag: str, is_gate: bool) -> T | None:
        try:
            _require_same_inputs(*sides)
            return measure()
        except (InputError, ExecutionError) as error:
            if is_gate:
                message = f"{flag} cannot be checked: {error.message}"
                raise InputError(message, error.hint, code=error.code) from error
            warnings.append(f"{what} not measured: {error.message}")
            return None

    def time_them() -> tuple[str, list[Latency]]:
        if isinstance(lack, NoGpuError):
            raise lack
        return measure_latency(sides, device, files, seconds, limit)

    with TemporaryDirectory(prefix="farm-diff-") as folder, redirect_stdout(None):  # the stages' tools log
        sides = [_side(given, Path(folder), plugins) for given in (before, after)]
        try:
            old, new = (side.manifest for side in sides)
        except JobFailedError as error:  # whose exit status would be that of a regression
            raise InputError(error.message, error.hint, code=error.code) from error
        if device == "cpu" and (plain := [side.name for side in sides if not side.manifest.partition]):
            raise InputError(f"{plain[0]} is an engine, and only a bundle runs on the CPU", "drop --cpu")
        files = gather_samples(sides, paths, Path(folder, "samples"), warnings.append)
        lack = _lack_of_gpu(device)
        timed = attempt(time_them, "latency and memory were", "--fail-if-slower", limit is not None)
        comparison = Comparison(sides, budgets)
        compare = partial(comparison.measure, None if lack else device, files)
        agreement = attempt(compare, "the outputs were", "--budget", bool(budgets))
    gpu, latency = timed or (None, [])
    failures = list(regressions(latency, limit))
    failures += comparison.failures if budgets else []
    warnings += comparison.warnings
    if budgets and lack:
        warnings.append("the budget was measured on the graphs, and neither engine was run")
    warnings += [
        f"at {place_of(own)}, the timing is too noisy to tell; give more --seconds, or use an idle machine"
        for own in latency
        if is_undecided(own, limit)
    ]
    return Difference(
        before=sides[0].name,
        after=sides[1].name,
        passed=not failures,
        failures=tuple(failures),
        options=changes.changes(changes.options, old, new),
        repairs=changes.changes(changes.repairs, old, new),
        checks=changes.changes(changes.checks, old, new),
        engine_bytes=(changes.engine_bytes(old), changes.engine_bytes(new)),
        gpu=gpu,
        latency=tuple(latency),
        agreement=agreement,
        warnings=tuple(warnings),
    )


def _budgets(texts: Sequence[str]) -> list[Budget]:
    """An empty one is an error, since in CI it is a variable that was not set."""
    try:
        return [Budget.parse(part) for text in texts for part in text.split(",")]
    except ValueError as error:
        raise InputError(f"--budget: {error}", "`farm diff --help` lists the options") from None


def _side(given: Given, scratch: Path, plugins: Sequence[Path]) -> Side:
    if isinstance(given, Job):
        return Side(f"job {given.id}", given, scratch, plugins)
    return Side(os.fspath(given), Path(given), scratch, plugins)


def _lack_of_gpu(device: Device) -> NoGpuError | None:
    try:
        if device != "cpu":
            require_driver()
            from farm.runtime.cuda import open_gpu

            open_gpu(device)
    except NoGpuError as error:
        if device:  # it was asked for by its number
            raise
        return error
    return None


def _require_same_inputs(before: Side, after: Side) -> None:
    old, new = ({tensor.name for tensor in side.manifest.inputs} for side in (before, after))
    if old != new:
        raise InputError(
            f"only one of the engines has the input {listed(sorted(old ^ new))}",
            "compare engines that take the same inputs",
        )
