"""`farm diff`."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from farm.cli.engine_source import Cpu, Device, check_seconds, find_job
from farm.cli.job_views import show_rows
from farm.cli.options import Json
from farm.cli.output import print_json, say, table, warn
from farm.errors import InputError
from farm.records.difference import Agreement, Change, Difference, Latency
from farm.records.profile import describe_inputs
from farm.settings import Settings
from farm.units import counted, format_size

_MOST_OUTPUTS = 8


def diff(
    before: Annotated[
        str, typer.Argument(metavar="BEFORE", help="The baseline: a job, or a fetched folder.")
    ],
    after: Annotated[str, typer.Argument(metavar="AFTER", help="The job or folder to hold to it.")],
    fail_if_slower: Annotated[
        str | None, typer.Option(metavar="N%", help="Exit with 1 if a profile is slower by more than this.")
    ] = None,
    budget: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[OUTPUT:]MEASURE=X",
            help="Exit with 1 unless the outputs keep cosine, top1 or error against BEFORE's.",
        ),
    ] = None,
    samples: Annotated[
        list[Path] | None, typer.Option(metavar="PATH", help="Real inputs; the jobs' own by default.")
    ] = None,
    seconds: Annotated[float, typer.Option(metavar="S", help="How long to time each profile, at least.")] = 1,
    device: Device = 0,
    cpu: Cpu = False,
    as_json: Json = False,
) -> None:
    """Show what changed between two engines, and fail if the second is slower or less exact."""
    from farm.diff import diff as find_difference

    check_seconds(seconds)
    share, settings = None if fail_if_slower is None else _share(fail_if_slower), Settings.load()
    given = {name: find_job(name, settings) or name for name in dict.fromkeys((before, after))}
    found = find_difference(
        given[before],
        given[after],
        fail_if_slower=share,
        budget=budget or (),
        samples=samples or (),
        seconds=seconds,
        device="cpu" if cpu else device,
    ).model_copy(update={"before": before, "after": after})
    if as_json:
        print_json(found)
    else:
        _show(found, is_gate=share is not None or bool(budget))
    raise typer.Exit(not found.passed)


def _share(text: str) -> float:
    if not (match := re.fullmatch(r"\s*(\d{1,6}(?:\.\d*)?|\.\d+)\s*%\s*", text)):
        raise InputError(
            f"--fail-if-slower {text!r:.40} is not a percentage", "write it with its sign, as 5%"
        )
    return float(match[1]) / 100


def _show(found: Difference, *, is_gate: bool) -> None:
    say(f"{found.before} -> {found.after}", style="bold")
    old, new = found.engine_bytes
    show_rows(
        [
            ("options", _changed(found.options)),
            ("repairs", _changed(found.repairs)),
            ("checks", _changed(found.checks)),
            ("size", f"{format_size(old)} -> {format_size(new)} ({new / max(old, 1) - 1:+.1%})"),
            *([("outputs", "\n".join(_agreement(found.agreement)))] if found.agreement else []),
        ]
    )
    if found.latency:
        say(f"\n{found.gpu}, NumPy in to NumPy out, in turns")
        table(("shapes", "profile", "median ms", "change", "activations"), map(_latency, found.latency))
    warn(found.warnings)
    for failure in found.failures:
        say(f"regression: {failure}", style="red")
    if is_gate and found.passed:
        say("no regression", style="green")


def _changed(changes: Sequence[Change]) -> str:
    lines = (f"{own.name}: {own.before or 'none'} -> {own.after or 'none'}" for own in changes)
    return "\n".join(lines) or "the same"


def _agreement(found: Agreement) -> Iterator[str]:
    worst = sorted(found.outputs, key=lambda own: -(own.error or 0) - (own.top1 not in (None, 1)))
    for own in worst[:_MOST_OUTPUTS]:
        figures = (f"{name} {value:.4g}" for name, value in own if isinstance(value, float))
        yield f"{own.name}: {', '.join(figures) or 'the baseline has no finite value'}"
    if len(worst) > _MOST_OUTPUTS:
        yield f"and {len(worst) - _MOST_OUTPUTS} more, which are nearer"
    yield from (own.describe() for own in found.budget)
    where = "the engines" if found.level == "engine" else "their graphs on the CPU, and not on the engines"
    yield f"measured with {counted(found.samples, 'sample')}, on {where}"


def _latency(found: Latency) -> tuple[str, ...]:
    both, change = (found.before, found.after), ""
    if found.ratio and found.interval:
        change = "{:+.1%} ({:+.1%} to {:+.1%})".format(*(own - 1 for own in (found.ratio, *found.interval)))
    return (
        describe_inputs(found.shapes, found.values),
        " -> ".join(str(own.profile) if own else "none" for own in both),
        " -> ".join(f"{own.median_ms:.3f}" if own else "none" for own in both),
        change,
        " -> ".join(format_size(own.activation_bytes) if own else "none" for own in both),
    )
