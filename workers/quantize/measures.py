"""Measure a budget: how far some outputs are from the model's own, sample by sample."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from farm.errors import InputError
from farm.records.budget import Budget, Measure, Measurement
from farm.records.profile import Bounds
from farm.records.signature import Signature
from farm.workers.cases.caches import find_cache
from farm.workers.cases.flow import Flow
from farm.workers.cases.making import Case, read_sample, verification_cases
from farm.workers.graph.nodes import Array
from farm.workers.pipeline.task import BuildTask, Conversion

DEFAULT_LIMIT = 0.99
_STANDARD_ERRORS = 2
_AMPLIFIED = 2
_TINY = 1e-300
_MASKED, _NOT_MASKED = -9e3, -1e3
# Two scores point one way or the other. If they spread evenly, an error of e flips about e/4 of the rows.
_LOSS_FOR_EACH_ERROR = 0.5


class Sums(NamedTuple):
    """Over an output's visible rows. Those of several samples add up."""

    rows: float = 0
    wide_rows: float = 0  # of more than one number, or of whole numbers
    cosines: float = 0
    agreements: float = 0
    firm_agreements: float = 0  # those that would be left if the error were larger, in either direction
    products: float = 0
    expected_squares: float = 0
    actual_squares: float = 0
    error_squares: float = 0
    offset_squares: float = 0  # the part of the error that moves all of a row alike
    level_squares: float = 0  # and that part of what was expected
    pairs: float = 0  # rows of just two numbers

    def value(self, measure: Measure) -> float:
        if measure == "error":
            return float(np.sqrt(self.error_squares / max(self.expected_squares, _TINY)))
        if measure == "top1":
            return self.agreements / max(self.rows, 1)
        if self.wide_rows:
            return self.cosines / self.rows
        # A score for each row: alone it would show only its sign, so all of them make one vector.
        return float(_cosines(self.products, self.expected_squares, self.actual_squares))


class Meter:
    def __init__(self, budgets: Sequence[Budget]) -> None:
        """Each budget names its output."""
        self._budgets = budgets
        self._sums: dict[tuple[str, int | None], list[Sums]] = {_rows_of(budget): [] for budget in budgets}

    def add(self, case: Case, expected: Mapping[str, Array], actual: Mapping[str, Array]) -> None:
        for (name, axis), sums in self._sums.items():
            sums.append(sums_of(expected[name], actual[name], case.visible(name, expected[name].shape), axis))

    @property
    def samples(self) -> int:
        """Those that had anything to measure."""
        return sum(any(own.rows for own in sample) for sample in zip(*self._sums.values(), strict=True))

    def measurements(self) -> tuple[Measurement, ...]:
        return tuple(map(self._measurement, self._budgets))

    def harm(self) -> float:
        """The outputs' relative error. Unlike a share of top classes, it moves with the smallest change."""
        squares = []
        for budget in self._budgets:
            total = Sums(*np.sum(self._sums[_rows_of(budget)], axis=0))
            error, size = total.error_squares, total.expected_squares
            if budget.measure == "top1":  # what all classes share changes no ranking
                error, size = max(error - total.offset_squares, 0), size - total.level_squares
            squares.append(error / max(size, _TINY))
        return float(np.sqrt(np.mean(squares)))

    def _measurement(self, budget: Budget) -> Measurement:
        name, measure = budget.output or "", budget.measure
        each = np.array(self._sums[_rows_of(budget)])
        total = Sums(*each.sum(axis=0).tolist())
        if not total.rows or (measure == "top1" and not total.wide_rows):
            lack = "one number in each row" if total.rows else "no finite value on the held-out samples"
            raise InputError(
                f"{measure} cannot be measured on the output {name}, which has {lack}",
                "give a budget that suits it, or name another output, as in --budget OUTPUT:error=0.02",
            )
        # The jackknife, since the rows of one sample are not independent.
        without = [Sums(*others).value(measure) for others in each.sum(axis=0) - each]
        margin = _STANDARD_ERRORS * float(np.std(without) * np.sqrt(len(each) - 1))
        if measure == "top1":  # a few rows that all agree have no spread, however narrowly they do
            margin = max(margin, (total.agreements - total.firm_agreements) / total.rows)
        elif measure == "cosine" and total.pairs:
            margin = max(margin, _LOSS_FOR_EACH_ERROR * total.value("error") - (1 - total.value("cosine")))
        return Measurement(
            output=name,
            measure=measure,
            limit=budget.limit,
            value=total.value(measure),
            rows=int(total.rows),
            margin=margin,
        )


def _rows_of(budget: Budget) -> tuple[str, int | None]:
    return budget.output or "", budget.axis


def sums_of(expected: Array, actual: Array, visible: Array | None = None, axis: int | None = None) -> Sums:
    """A row runs along the last axis. One that is not finite, or of another shape, counts as all wrong."""
    is_whole = expected.dtype.kind in "iub"
    wanted = expected.astype(np.float64)
    got = actual.astype(np.float64) if actual.shape == expected.shape else np.full(wanted.shape, np.nan)
    shown: Array = np.isfinite(wanted) & (True if visible is None else visible)
    if is_whole:  # each is a class of its own
        count, same = int(shown.sum()), int((shown & (wanted == got)).sum())
        return Sums(count, count, same, same, same, same, count, count, count - same)
    if np.max(wanted, initial=-np.inf, where=shown) > _NOT_MASKED:  # a mask's fill would drown all else
        shown = shown & ~((wanted < _MASKED) & (got < _MASKED))
    if axis is not None:
        if axis >= wanted.ndim:
            raise InputError(
                f"a budget asks for axis {axis} of an output with {wanted.ndim} axes", "count the axes from 0"
            )
        shown, wanted, got = (np.moveaxis(array, axis, -1) for array in (shown, wanted, got))
    width = next((size for size in reversed(wanted.shape[1:] or wanted.shape) if size != 1), 1)
    if not shown.any():
        return Sums()
    used = np.reshape(shown, (-1, width)).any(axis=1)
    shown, wanted, got = (np.asarray(array).reshape(-1, width)[used] for array in (shown, wanted, got))
    is_sound: Array = np.asarray((np.isfinite(got) | ~shown).all(axis=1))
    wanted, got = np.where(shown, wanted, 0), np.where(shown & is_sound[:, None], got, 0)
    best = np.where(shown, wanted, -np.inf).argmax(axis=1)

    def agreements(gain: float) -> int:
        moved = np.where(shown, wanted + gain * (got - wanted), -np.inf)
        return int(np.sum((moved.argmax(axis=1) == best) & is_sound))

    products, squares, own_squares = (
        (a * b).sum(axis=1) for a, b in ((wanted, got), (wanted,) * 2, (got,) * 2)
    )
    offsets, levels = (
        (np.square(a.sum(axis=1)) / shown.sum(axis=1)).sum() * (width > 1) for a in (wanted - got, wanted)
    )
    return Sums(
        len(wanted),
        len(wanted) * (width > 1),
        (_cosines(products, squares, own_squares) * is_sound).sum(),
        agreements(1),
        (agreements(_AMPLIFIED) + agreements(-_AMPLIFIED)) / 2,
        products.sum(),
        squares.sum(),
        own_squares.sum(),
        np.square(wanted - got).sum(),
        offsets,
        levels,
        len(wanted) * (width == 2),
    )


def _cosines(products: Array | float, squares: Array | float, other_squares: Array | float) -> Array:
    cosines = products / np.maximum(np.sqrt(squares * other_squares), _TINY)
    return np.where(squares + other_squares == 0, 1.0, np.clip(cosines, -1, 1))


def budgets_by_output(given: Sequence[Budget], signature: Signature, model: Path | None) -> list[Budget]:
    """One that names no output is for all that it suits, but for a KV cache. One that names it wins."""
    types = {tensor.name: tensor.dtype for tensor in signature.outputs}
    cache = set(find_cache(signature, Flow(model)).outputs.values() if model else ())

    def suited(measure: Measure) -> list[str]:
        kinds = ("float", "int", "bool") if measure == "top1" else ("float",)
        return [name for name, dtype in types.items() if any(kind in dtype for kind in kinds)]

    def usual(measure: Measure) -> list[str]:
        return [name for name in suited(measure) if name not in cache] or suited(measure)

    default = Budget(measure="cosine" if suited("cosine") else "top1", limit=DEFAULT_LIMIT)
    chosen: dict[tuple[str, Measure], Budget] = {}
    for budget in sorted(given or [default], key=lambda budget: budget.output is not None):
        budget.require_output(types)
        names = (
            [n for n in suited(budget.measure) if n == budget.output]
            if budget.output
            else usual(budget.measure)
        )
        if not names:
            raise InputError(
                f"--budget {budget}: {budget.output or 'the model'} has no values of a type that suits it",
                "cosine and error need floats, and top1 also takes whole numbers",
            )
        chosen |= {(name, budget.measure): budget.model_copy(update={"output": name}) for name in names}
    return list(chosen.values())


def doubts_about(budgets: Sequence[Budget], signature: Signature, *, is_default: bool) -> Iterator[str]:
    """Where a budget may say less than the user takes it to."""
    for tensor in signature.outputs:
        name, own = tensor.name, [budget for budget in budgets if budget.output == tensor.name]
        if not own and is_default and any(kind in tensor.dtype for kind in ("int", "bool")):
            yield f"the budget says nothing of the output {name}; add --budget {name}:top1=0.99 for it"
        is_image = len(tensor.shape or ()) >= 4 and "float" in tensor.dtype
        for budget in (b for b in own if is_image and b.measure == "top1" and b.axis is None):
            yield (
                f"top1 takes the last axis of {name} for its classes; if they are on axis 1, write "
                f"--budget {budget.model_copy(update={'axis': 1})}"
            )


class Cases:
    """Samples that know which positions their masks hide. Each is read when it is run, and then dropped."""

    def __init__(self, task: BuildTask, conversion: Conversion) -> None:
        self._inputs = conversion.signature.inputs
        one = replace(task, samples=task.samples[:1], answers=())
        feed = read_sample(one.samples[0], self._inputs)
        shapes = {tensor.name: feed[tensor.name].shape for tensor in self._inputs if tensor.is_dynamic}
        profile = {name: Bounds(kind="shape", min=s, opt=s, max=s) for name, s in shapes.items()}
        self._visibility = next(verification_cases(one, conversion, [profile], None)).visibility

    def of(self, paths: Iterable[Path]) -> Iterator[Case]:
        for path in paths:
            yield Case("a sample", partial(read_sample, path, self._inputs), visibility=self._visibility)
