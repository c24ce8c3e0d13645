"""Rank the layers by the harm that quantizing them does, and leave the fewest that keep the budget."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from farm.errors import ModelError
from farm.records.budget import Budget, Measurement
from farm.workers.graph.nodes import Array
from farm.workers.graph.reference import Reference
from farm.workers.quantize.measures import Cases, Meter

LEAST_SHARE = 0.5  # of the layers' work. With less, the engine is not of the precision that was asked for.
FOR_THE_BUDGET = "to keep the budget"
_ROUNDING = 1e-9
_RANKING_SAMPLES = 4


class Probe:
    """Runs the model with any choice of its layers in the lower precision."""

    def __init__(
        self, model: Path, switches: Mapping[str, str], cases: Cases, budgets: Sequence[Budget]
    ) -> None:
        self._reference = Reference(model)
        self._folder = model.parent
        self._switches = switches
        self._cases = cases
        self._budgets = budgets
        self._outputs = list(dict.fromkeys(budget.output or "" for budget in budgets))
        self._answers: dict[Path, Path] = {}

    def measure(self, quantized: Collection[str], samples: Sequence[Path]) -> Meter:
        meter = Meter(self._budgets)
        for path, case in zip(samples, self._cases.of(samples), strict=True):
            meter.add(case, self._expected(path, case.feed), self._run(case.feed, quantized))
        return meter

    def harm(self, samples: Sequence[Path], layer: str) -> float:
        return self.measure({layer}, samples[:_RANKING_SAMPLES]).harm()

    def _run(self, feed: Mapping[str, Array], quantized: Collection[str]) -> dict[str, Array]:
        switches = {switch: np.array(layer in quantized) for layer, switch in self._switches.items()}
        return self._reference.run({**feed, **switches})

    def _expected(self, sample: Path, feed: Mapping[str, Array]) -> dict[str, Array]:
        """Kept on disk, so that memory does not grow with the samples."""
        if sample not in self._answers:
            self._answers[sample] = self._folder / f"answers-{len(self._answers)}.npz"
            outputs = self._run(feed, ())
            arrays = (outputs[name] for name in self._outputs)
            np.savez(
                self._answers[sample],
                *(a if a.dtype.isbuiltin == 1 else a.astype(np.float32) for a in arrays),
            )
        with np.load(self._answers[sample]) as file:
            return dict(zip(self._outputs, file.values(), strict=True))


@dataclass(frozen=True)
class Choice:
    left: dict[str, float]  # each layer's harm, the worst first
    measurements: tuple[Measurement, ...]

    @property
    def slack(self) -> float:
        return min(found.slack for found in self.measurements)

    @property
    def safety(self) -> float:
        """What is left of the slack after the margin."""
        return min(found.slack - found.margin for found in self.measurements)

    def require_budget(self, precision: str, layers: int) -> None:
        if missed := "; ".join(found.describe() for found in self.measurements if found.slack < 0):
            raise ModelError(
                f"the budget cannot be kept with half of the work or more in {precision}. "
                f"At best, with {layers - len(self.left)} of {layers} layers in {precision}, {missed}",
                "loosen --budget, or use a higher --precision",
                code="over-budget",
            )


def choose_layers(
    measure: Callable[[Collection[str]], tuple[Measurement, ...]],
    harm_of: Callable[[str], float],
    shares: Mapping[str, float],
) -> Choice:
    """`measure` is given the layers to leave in fp32. If no choice keeps the budget, this gives the best."""
    harms: dict[str, float] = {}
    tried: list[Choice] = []

    @cache
    def leaving(count: int) -> Choice:
        left = dict(list(harms.items())[:count])
        found = measure(left)
        print(f"with {count} layer(s) left in fp32: {'; '.join(own.describe() for own in found)}")
        tried.append(Choice(left, found))
        return tried[-1]

    if leaving(0).safety >= 0:
        return leaving(0)
    alone, spare = {name: harm_of(name) for name in shares}, sum(shares.values()) - LEAST_SHARE
    for name in sorted(alone, key=alone.__getitem__, reverse=True):
        if shares[name] <= spare + _ROUNDING:
            harms[name] = alone[name]
            spare -= shares[name]
    too_few, enough = 0, len(harms)
    wanted = min(leaving(enough).safety, 0)  # where no choice has the whole margin, as much as can be had

    def keeps(choice: Choice) -> bool:
        return choice.slack >= 0 and choice.safety >= wanted

    if keeps(leaving(0)):
        return leaving(0)
    if not keeps(leaving(enough)):
        return max(tried, key=lambda choice: choice.slack)
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if keeps(leaving(middle)) else (middle, enough)
    return leaving(enough)
