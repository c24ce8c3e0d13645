"""Jobs, as text for people."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from farm.cli.output import STATE_STYLES, print_error, say, table, warn
from farm.cli.verdicts import verdict_rows
from farm.records.budget import Accuracy, Quantization
from farm.records.manifest import ENGINE_FILE, MANIFEST_FILE
from farm.records.padding import Padding, describe_padding
from farm.records.profile import Profile, describe
from farm.records.reports import AttemptReport, BatchSummary, JobReport, JobStatus
from farm.records.results import Repair, Verification
from farm.records.signature import TensorSpec
from farm.units import counted, format_duration, format_size

_MOST_ALIKE_LISTED = 4


def label(status: JobStatus) -> str:
    return f"{status.id} {status.name} {status.target}"


def outcome(status: JobStatus) -> str:
    return "cached" if status.cached else status.state


def tally(statuses: Sequence[JobStatus]) -> str:
    return _counted(Counter(map(outcome, statuses)))


def warn_of_absent_jobs(batches: Iterable[BatchSummary]) -> None:
    for batch in batches:
        of_all = f"of the {batch.size:,} jobs of {batch.id}"
        if missing := batch.jobs.get("missing"):
            cause = "are missing, as when a submit is cut short"
            warn([f"{missing:,} {of_all} {cause}. Submit it again: what it built is cached."])
        if batch.removed:
            warn([f"`farm gc` removed {batch.removed:,} {of_all}, which had {_counted(batch.jobs)}."])


def _counted(counts: Mapping[str, int]) -> str:
    others = [kind for kind in ("cancelled", "missing", "running", "queued", "submitting") if kind in counts]
    kinds = ("succeeded", "cached", "failed", *others)
    return ", ".join(f"{counts.get(kind, 0)} {'built' if kind == 'succeeded' else kind}" for kind in kinds)


def show_table(reports: Sequence[JobReport]) -> None:
    rows = [
        (
            report.id,
            report.name,
            report.target,
            outcome(report),
            report.stage or (report.error.code if report.error else _checked_in_short(report)),
            format_duration(report.seconds),
            f"{report.created_at.astimezone():%m-%d %H:%M}",
            report.submitter,
        )
        for report in reports
    ]
    columns = ["JOB", "NAME", "TARGET", "STATE", "DETAIL", "TIME", "SUBMITTED", "BY"]
    shown = None if len({report.submitter for report in reports}) > 1 else -1
    table(columns[:shown], [row[:shown] for row in rows])


def show_batch(reports: Sequence[JobReport], batch: BatchSummary | None, folder: Path | None = None) -> None:
    show_table(reports)
    for report in reports:
        if report.error or report.warnings or report.waiting:
            say(f"\n{label(report)}", style="bold")
            _show_problems(report)
    say(f"\n{batch.id}: {_counted(batch.jobs)}" if batch else f"\n{tally(reports)}", style="bold")
    if folder:
        say(f"wrote a folder for each engine in {folder}")
    elif batch and any(report.state == "succeeded" for report in reports):
        say(f"next: farm fetch {batch.id} -o engines")


def show_result(report: JobReport, folder: Path | None) -> None:
    """What `submit` and `wait` end with."""
    _show(report, _result_rows(report))
    if folder:
        files = f"{folder / ENGINE_FILE} and {folder / MANIFEST_FILE}"
        say(f"wrote a bundle in {folder}" if report.partition else f"wrote {files}")
    elif report.state == "succeeded":
        say(f"next: farm fetch {report.id} -o out")


def show_status(report: JobReport) -> None:
    rows = [("model", report.source), *([("batch", report.batch)] if report.batch else [])]
    rows += [("by", report.submitter)] if report.submitter else []
    for role, tensors in (("input", report.inputs), ("output", report.outputs)):
        rows += tensor_rows(role, {t.name: f"{t.dtype} {t.describe_shape()}" for t in tensors})
    rows += _result_rows(report)
    rows += [("note", note) for note in report.verification.notes]
    rows += [(f"attempt {attempt.number}", _attempt(attempt)) for attempt in report.history]
    rows += [
        (f"timing {t.profile}", f"{t.median_ms:.3f} ms median, {t.p99_ms:.3f} ms p99 on {t.gpu}")
        for t in report.timings
    ]
    _show(report, iter(rows + [("pinned", "yes")] * report.pinned))


def show_rows(rows: Iterable[tuple[str, str]]) -> None:
    for name, text in rows:
        say(f"  {name:<10} " + text.replace("\n", "\n" + " " * 13))


def tensor_rows(role: str, tensors: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Each name with its description. A KV cache's layers, which differ only in a number, share a row."""
    alike: dict[tuple[str, str], list[str]] = {}
    for name, text in tensors.items():
        alike.setdefault((re.sub(r"[0-9]+", "N", name), text), []).append(name)
    for name, text in tensors.items():
        names = alike[re.sub(r"[0-9]+", "N", name), text]
        if len(names) <= _MOST_ALIKE_LISTED:
            yield role, f"{name} {text}"
        elif name == names[0]:
            yield role, f"{name} {text}, and {len(names) - 1} more up to {names[-1]}"


def plan_rows(
    profiles: Sequence[Profile],
    repairs: Sequence[Repair],
    cures: Sequence[Repair] = (),
    padding: Padding | None = None,
    inputs: Sequence[TensorSpec] = (),
) -> Iterator[tuple[str, str]]:
    for index, profile in enumerate(profiles):
        yield f"profile {index}", describe(profile, inputs)
    yield from (("padding", line) for line in describe_padding(padding or {}))
    for repair in repairs:
        times = f" ({repair.count} times)" if repair.count > 1 else ""
        yield "cure" if repair in cures else "repair", repair.description + times
        nodes = ", ".join(repair.nodes) + (", ..." if repair.count > len(repair.nodes) > 0 else "")
        notes = (("at", nodes * (repair in cures)), ("cost", repair.cost), ("assumes", repair.assumption))
        yield from (("", f"{kind}: {text}") for kind, text in notes if text)


def budget_rows(
    quantization: Quantization | None, accuracy: Accuracy | None = None
) -> Iterator[tuple[str, str]]:
    for name, found in (("quantized", quantization), ("budget", accuracy)):
        if found:
            yield name, "\n".join(found.describe())


def describe_verification(check: Verification) -> str:
    if check.outcome == "not-run":
        return "built, not run" + (f": {check.reason}" if check.reason else "")
    on_gpu = check.level == "engine"
    subject = f"the engine, on {check.gpu or 'a GPU'}," if on_gpu else "built, not run; the converted graph"
    if check.outcome == "not-compared":
        return f"{subject} could not be compared with the model: {check.reason}"
    if check.outcome == "mismatch":
        return f"{subject} does not match the model"
    worst = max((output.max_abs_error or 0 for output in check.outputs), default=0)
    return f"{subject} matches the model in {counted(check.cases, 'case')} (largest error {worst:.2g})"


def _show(report: JobReport, rows: Iterator[tuple[str, str]]) -> None:
    state = "succeeded, from the cache" if report.cached else report.state
    stage = f" ({report.stage})" if report.stage else ""
    heading = f"{label(report)}: {state}{stage}, {format_duration(report.seconds)}"
    say(heading, style=STATE_STYLES[report.state])
    show_rows(rows)
    _show_problems(report)
    if report.error:
        say(f"log:   farm logs {report.id}")


def _result_rows(report: JobReport) -> Iterator[tuple[str, str]]:
    yield from plan_rows(report.profiles, report.repairs, report.cures, report.padding, report.inputs)
    yield from budget_rows(report.quantization, report.accuracy)
    if report.precisions:
        yield "precisions", "\n".join(report.precisions.describe())
    for artifact in report.artifacts:
        if artifact.name == ENGINE_FILE and report.toolchain:
            flavour = "TensorRT-RTX" if report.toolchain.flavour == "rtx" else "TensorRT"
            card = f", built on {report.toolchain.card}" if report.toolchain.card else ""
            added = report.further_profile_bytes
            further = f" (about {format_size(added)} for the profiles after the first)" if added else ""
            yield (
                "engine",
                f"{format_size(artifact.bytes)}{further}, {flavour} {report.toolchain.version}{card}",
            )
    if report.partition:
        yield from report.partition.describe()
    if report.artifacts or report.verification.outcome != "not-run":
        yield "check", describe_verification(report.verification)
        yield from verdict_rows(report.verification)


def _show_problems(report: JobReport) -> None:
    if report.waiting:
        say(f"waiting: {report.waiting}", style="yellow")
    warn(report.warnings, stderr=False)
    if report.error:
        print_error(report.error, stderr=False)


def _attempt(attempt: AttemptReport) -> str:
    stages = (
        s.name if s.seconds is None else f"{s.name} {format_duration(s.seconds)}" for s in attempt.stages
    )
    ending = attempt.error.code if attempt.error else attempt.outcome or "running"
    return f"{ending} on {attempt.worker}: {', '.join(stages)}".removesuffix(": ")


def _checked_in_short(report: JobReport) -> str:
    if report.state != "succeeded":
        return "no worker" if report.waiting else ""
    check = report.verification
    if check.outcome == "passed":
        healed = ", healed" if report.cures else ""
        return ("verified" if check.level == "engine" else "graph checked, not run") + healed
    return "not compared" if check.outcome == "not-compared" else "built, not run"
