"""`farm diff`: what changed from one engine to another, and whether that is a regression."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

from farm.client import Job
from farm.diff import changes
from farm.diff.agreement import measure_agreement
from farm.diff.latency import is_slower, is_undecided, measure_latency
from farm.diff.samples import gather_samples
from farm.diff.sides import Device, Side
from farm.errors import InputError, listed
from farm.records.budget import Budget
from farm.records.difference import Difference, Latency
from farm.records.profile import describe_inputs
from farm.records.request import Request
from farm.runtime.driver import require_driver
from farm.runtime.errors import NoGpuError
from farm.settings import Settings

T = TypeVar("T")
Given = Job | str | os.PathLike[str]


def diff(
    before: Given,
    after: Given,
    *,
    fail_if_slower: float | None = None,
    budget: str | Sequence[str] = (),
    samples: Sequence[str | os.PathLike[str]] = (),
    seconds: float = 1.0,
    device: Device = 0,
) -> Difference:
    """Each engine is a job or a fetched folder. `fail_if_slower` is a share, as 0.05.

    A regression is returned, not raised. A gate that cannot be measured raises InputError.
    """
    budgets = [Budget.parse(text) for text in Request.of({"model": "", "budget": budget}).budget]
    limit, plugins = None if fail_if_slower is None else 1 + fail_if_slower, Settings.load().plugins
    warnings: list[str] = []

    def attempt(measure: Callable[[], T], what: str, flag: str, is_gate: bool) -> T | None:
        try:
            _require_same_inputs(*sides)
            return measure()
        except InputError as error:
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
        old, new = (side.manifest for side in sides)
        if device == "cpu" and (plain := [side.name for side in sides if not side.manifest.partition]):
            raise InputError(f"{plain[0]} is an engine, and only a bundle runs on the CPU", "drop --cpu")
        files = gather_samples(sides, list(map(Path, samples)), Path(folder, "samples"))
        lack = _lack_of_gpu(device)
        timed = attempt(time_them, "latency and memory were", "--fail-if-slower", limit is not None)
        agreement = attempt(
            lambda: measure_agreement(sides, None if lack else device, files, budgets, warnings.append),
            "the outputs were",
            "--budget",
            bool(budgets),
        )
    gpu, latency = timed or (None, [])
    failures = list(_too_slow(latency, limit))
    failures += [own.describe() for own in (agreement.budget if agreement else ()) if own.slack < 0]
    warnings += [
        f"at {_place(own)}, the timing is too noisy to tell; give more --seconds, or use an idle machine"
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


def _side(given: Given, scratch: Path, plugins: Sequence[Path]) -> Side:
    if isinstance(given, Job):
        return Side(given.id, given, scratch, plugins)
    return Side(os.fspath(given), Path(given), scratch, plugins)


def _lack_of_gpu(device: Device) -> NoGpuError | None:
    try:
        if device != "cpu":
            require_driver()
            from farm.runtime.cuda import open_gpu

            open_gpu(device)
    except NoGpuError as error:
        return error
    return None


def _require_same_inputs(before: Side, after: Side) -> None:
    old, new = ({tensor.name for tensor in side.manifest.inputs} for side in (before, after))
    if old != new:
        raise InputError(
            f"only one of the engines has the input {listed(sorted(old ^ new))}",
            "compare engines that take the same inputs",
        )


def _too_slow(latency: Sequence[Latency], limit: float | None) -> Iterator[str]:
    for own in latency if limit else ():
        if own.after is None:
            yield f"it no longer takes {_place(own)}"
        elif limit and own.ratio and is_slower(own, limit):
            yield f"it is {own.ratio - 1:.1%} slower at {_place(own)} (limit: {100 * (limit - 1):.4g}%)"


def _place(found: Latency) -> str:
    return describe_inputs(found.shapes, found.values)
