"""How far the second engine's outputs are from the first's."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from farm.diff.sides import Device, Feed, Side, sizes_of
from farm.errors import InputError, listed
from farm.records.budget import Budget
from farm.records.difference import Agreement, OutputDifference
from farm.runtime.onnx_session import OnnxRuntimeError
from farm.workers.cases.making import Case, read_sample
from farm.workers.quantize.measures import Cases, Meter, budgets_by_output

_ANY_VALUE = (Budget(measure="error", limit=1), Budget(measure="cosine", limit=0))
_ANY_CLASS = (Budget(measure="top1", limit=0),)


def measure_agreement(
    sides: Sequence[Side],
    device: Device | None,
    samples: Sequence[Path],
    budgets: Sequence[Budget],
    warn: Callable[[str], None],
) -> Agreement:
    """With no device, each engine's graph runs in its place. InputError says why it cannot be measured."""
    before, after = sides
    if not samples:
        raise InputError("there are no samples", "pass real inputs with --samples")
    asked = budgets_by_output(budgets, before.signature, before.graph) if budgets else []
    shared = {tensor.name for tensor in after.manifest.outputs}
    if lost := [budget.output or "" for budget in asked if budget.output not in shared]:
        raise InputError(f"{after.name} lacks {listed(lost)}", "name another output: --budget OUTPUT:...")
    shown = {
        t.name: Meter([b.model_copy(update={"output": t.name}) for b in kinds])
        for t in before.manifest.outputs
        if t.name in shared and (kinds := _measures_for(t.dtype))
    }
    gate, count = Meter(asked), 0
    try:
        runs = [side.open_graph() if device is None else side.open(device).run for side in sides]
        for case in _cases(sides, samples, warn):
            expected, actual = (_run(side, run, case.feed) for side, run in zip(sides, runs, strict=True))
            for meter in (gate, *shown.values()):
                meter.add(case, expected, actual)
            count += 1
    except OnnxRuntimeError as error:
        raise InputError(f"onnxruntime does not run a graph: {error}", "use a machine with a GPU") from error
    if not count:
        raise InputError("no sample fits both engines", "pass inputs that both take with --samples")
    if count < len(samples):
        warn(f"{len(samples) - count} of the samples are left out, as an engine does not take them")
    return Agreement(
        level="engine" if isinstance(device, int) else "graph",
        samples=count,
        outputs=tuple(_difference(name, meter) for name, meter in shown.items()),
        budget=gate.measurements(),
    )


def _measures_for(dtype: str) -> tuple[Budget, ...]:
    return _ANY_VALUE if "float" in dtype else _ANY_CLASS if "int" in dtype or dtype == "bool" else ()


def _difference(name: str, meter: Meter) -> OutputDifference:
    with suppress(InputError):  # it was empty in every sample
        return OutputDifference(name=name, **{found.measure: found.value for found in meter.measurements()})
    return OutputDifference(name=name)


def _run(side: Side, run: Callable[[Feed], dict[str, Any]], feed: Feed) -> dict[str, Any]:
    return run(side.in_own_types(feed))


def _cases(sides: Sequence[Side], samples: Sequence[Path], warn: Callable[[str], None]) -> Iterator[Case]:
    inputs = sides[0].manifest.inputs
    fitting = [
        path
        for path in samples
        if (sizes := sizes_of(sides, read_sample(path, inputs)))
        and all(side.profile_for(*sizes) is not None for side in sides)
    ]
    # Only a graph tells which positions a mask hides. A renamed tensor could not be followed in it.
    side = next((own for own in sides if _keeps_names(own) and own.graph), None)
    if side and fitting:
        return Cases(side.task(fitting), side.conversion()).of(fitting)
    if any("mask" in tensor.name.lower() for tensor in inputs):
        warn("positions that a mask hides are measured too, as neither engine came with its graph")
    return (Case("a sample", partial(read_sample, path, inputs)) for path in fitting)


def _keeps_names(side: Side) -> bool:
    return all(binding.name == binding.engine_name for binding in side.manifest.bindings)
