"""How far the second engine's outputs are from the first's."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from farm.diff.sides import Device, Side, sizes_of
from farm.errors import InputError, listed
from farm.records.budget import Budget, Measurement
from farm.records.difference import Agreement, OutputDifference
from farm.records.signature import Signature
from farm.runtime.onnx_session import OnnxRuntimeError
from farm.workers.cases.making import Case, read_sample
from farm.workers.graph.nodes import Array
from farm.workers.quantize.measures import Cases, Meter, budgets_by_output

_ANY_VALUE = (Budget(measure="error", limit=1), Budget(measure="cosine", limit=0))
_ANY_CLASS = (Budget(measure="top1", limit=0),)


class Comparison:
    """Without a budget, what would be a failure is a warning."""

    def __init__(self, sides: Sequence[Side], budgets: Sequence[Budget]) -> None:
        self.warnings: list[str] = []
        self.failures: list[str] = [] if budgets else self.warnings
        self._sides, self._budgets = sides, budgets

    def measure(self, device: Device | None, samples: Sequence[Path]) -> Agreement:
        """With no device, each engine's graph runs in its place. InputError says why nothing is measured."""
        if not samples:
            raise InputError("there are no samples", "pass real inputs with --samples")
        signature = _with_texts_as_classes(self._sides[0].signature)
        shared = self._shared_outputs()
        gates = {budget: Meter([budget]) for budget in self._asked(signature) if budget.output in shared}
        shown = {
            t.name: Meter([budget.model_copy(update={"output": t.name}) for budget in kinds])
            for t in signature.outputs
            if t.name in shared and (kinds := _measures_for(t.dtype))
        }
        fitting, reshaped = self._fitting(samples), set[str]()
        for case, expected, actual in self._outputs(device, fitting):
            reshaped |= {name for name in shown if expected[name].shape != actual[name].shape}
            for meter in (*gates.values(), *shown.values()):
                meter.add(case, expected, actual)
        measured = tuple(self._measured(gates, reshaped))
        if self._budgets and not (measured or self.failures):
            raise InputError("no output can be measured so", "give other samples, or another --budget")
        self.failures += [found.describe() for found in measured if found.slack < 0]
        return Agreement(
            level="engine" if isinstance(device, int) else "graph",
            samples=len(fitting),
            outputs=tuple(_difference(name, meter) for name, meter in shown.items()),
            budget=measured,
        )

    def _asked(self, signature: Signature) -> list[Budget]:
        if not self._budgets:
            return []
        side = self._side_with_graph()
        return budgets_by_output(self._budgets, signature, side.graph if side else None)

    def _shared_outputs(self) -> set[str]:
        old, new = ({tensor.name for tensor in side.manifest.outputs} for side in self._sides)
        named = {budget.output for budget in self._budgets}
        if lost := [name for name in sorted(old - new) if named & {name, None}]:
            self.failures.append(f"it no longer gives {listed(lost)}")
        return old & new

    def _fitting(self, samples: Sequence[Path]) -> list[Path]:
        takers = {}
        for path in samples:
            sizes = sizes_of(self._sides, read_sample(path, self._sides[0].manifest.inputs))
            takers[path] = [side.profile_for(*sizes) is not None for side in self._sides]
        if not (fitting := [path for path, takes in takers.items() if all(takes)]):
            raise InputError("no sample fits both engines", "pass inputs that both take with --samples")
        if lost := sum(old and not new for old, new in takers.values()):
            self.failures.append(f"it no longer takes {lost} of the {len(samples)} samples")
        if others := len(samples) - len(fitting) - lost:
            self.warnings.append(f"the baseline does not take {others} of the {len(samples)} samples")
        return fitting

    def _outputs(
        self, device: Device | None, samples: Sequence[Path]
    ) -> Iterator[tuple[Case, dict[str, Array], dict[str, Array]]]:
        sides = self._sides
        try:
            runs = [side.open_graph() if device is None else side.open(device).run for side in sides]
            for case in self._cases(samples):
                old, new = (run(side.in_own_types(case.feed)) for side, run in zip(sides, runs, strict=True))
                for name in [n for n in old.keys() & new.keys() if np.asarray(old[n]).dtype.kind in "OUS"]:
                    old[name], new[name] = _as_classes(old[name], new[name])
                yield case, old, new
        except OnnxRuntimeError as error:
            raise InputError(f"onnxruntime does not run a graph: {error}", "use a GPU") from error

    def _cases(self, samples: Sequence[Path]) -> Iterator[Case]:
        if side := self._side_with_graph():
            return Cases(side.task(samples), side.conversion()).of(samples)
        inputs = self._sides[0].manifest.inputs
        if any("mask" in tensor.name.lower() for tensor in inputs):
            self.warnings.append(
                "positions that a mask hides are measured too, as neither engine has its graph"
            )
        return (Case("a sample", partial(read_sample, path, inputs)) for path in samples)

    def _side_with_graph(self) -> Side | None:
        """Only a graph shows masks and caches. A renamed tensor could not be followed in it."""
        plain = (s for s in self._sides if all(own.name == own.engine_name for own in s.manifest.bindings))
        return next((side for side in plain if side.graph), None)

    def _measured(self, gates: Mapping[Budget, Meter], reshaped: set[str]) -> Iterator[Measurement]:
        for budget, meter in gates.items():
            if budget.output in reshaped:
                self.failures.append(f"{budget.output} has another shape")
                continue
            try:
                yield from meter.measurements()
            except InputError as error:
                if budget in self._budgets:  # the user named this output
                    raise
                self.warnings.append(error.message)


def _with_texts_as_classes(signature: Signature) -> Signature:
    outputs = (
        t.model_copy(update={"dtype": "int64"}) if t.dtype == "string" else t for t in signature.outputs
    )
    return signature.model_copy(update={"outputs": tuple(outputs)})


def _as_classes(old: Array, new: Array) -> tuple[Array, Array]:
    codes = np.unique(np.concatenate([own.astype(str).ravel() for own in (old, new)]), return_inverse=True)[1]
    return codes[: old.size].reshape(old.shape), codes[old.size :].reshape(new.shape)


def _measures_for(dtype: str) -> tuple[Budget, ...]:
    return _ANY_VALUE if "float" in dtype else _ANY_CLASS if "int" in dtype or dtype == "bool" else ()


def _difference(name: str, meter: Meter) -> OutputDifference:
    with suppress(InputError):  # the baseline gave no finite value
        return OutputDifference(name=name, **{found.measure: found.value for found in meter.measurements()})
    return OutputDifference(name=name)
