"""Find how a dimension can be padded, and show in the reference that no result changes."""

from bisect import bisect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice, pairwise

import numpy as np

from farm.records.padding import Cut, Padded, PaddedDimension, Router, Shape, Step
from farm.records.profile import counted_by_value
from farm.runtime.onnx_session import OnnxRuntimeError
from farm.runtime.padding import corner
from farm.shapes.padding import span
from farm.shapes.planner import Demand
from farm.shapes.space import Box, Point, moved
from farm.shapes.steps import Axes
from farm.workers.graph.propagation import Propagation, Tensors
from farm.workers.graph.propagation.symbols import CannotRunError, Tensor
from farm.workers.pad.cuts import fit_cuts
from farm.workers.pad.fills import likely_fills
from farm.workers.pad.trials import Trials, UnsafeError

_FIRST_SIZES = 4  # at which fills are tried
_SIZES_FOR_A_STRIDE = 40
_MOST_SIZES = 1024  # that are followed through the graph
_MOST_UNLIKE = 32
_SPARE_OPERATIONS = 1e11  # about two seconds of one core, for sizes that nothing points to
_MOST_REQUESTS = 64


class Proof:
    def __init__(self, trials: Trials, demand: Demand, propagation: Propagation) -> None:
        self._trials, self._demand, self._propagation = trials, demand, propagation
        self._space, self._base = demand.space, demand.small_point
        self._found: dict[str, PaddedDimension] = {}

    def prove(self, dimensions: Mapping[str, Axes], boxes: Sequence[Box]) -> dict[str, PaddedDimension]:
        """Raises `UnsafeError` for the first dimension that fails."""
        exact = [box.max for box in boxes if box.min == box.max]
        padding = {
            name: self.find(name, axes, boxes).model_copy(
                update={"sizes": tuple(sorted({point[axes[0]] for point in exact}))}
            )
            for name, axes in dimensions.items()
        }
        for name, axes in dimensions.items():
            if not exact:
                raise UnsafeError(name, "no exact profile would be faster than the range")
            for step in self._steps(padding[name], axes, span(boxes, axes)[0]):
                self._require(name, moved(self._base, axes, step.size), [step])
        for point, padded in self._requests(padding, dimensions, boxes):
            self._require(_last_grown(padding, padded), point, padded.steps)
        self._try_samples(padding, boxes)
        return padding

    def _try_samples(self, padding: Mapping[str, PaddedDimension], boxes: Sequence[Box]) -> None:
        profiles, spare = list(map(self._space.profile, boxes)), _SPARE_OPERATIONS
        router, counted = Router(profiles, padding), counted_by_value(profiles)
        for number, sample in enumerate(self._trials.generator.samples):
            shapes = {name: array.shape for name, array in sample.items()}
            values = {name: tuple(map(int, sample[name].flat)) for name in counted if name in sample}
            if spare > 0 and (padded := router.route(shapes, values)) and padded.steps:
                spare -= self._operations(boxes[padded.profile].max)
                if change := self._trials.change_in_sample(sample, padded):
                    name = _last_grown(padding, padded)
                    raise _changed(name, f"in sample {number}, {change}", padded.steps)

    def find(self, name: str, axes: Axes, boxes: Sequence[Box]) -> PaddedDimension:
        """The fills and cuts that keep the results at a few small sizes."""
        if name not in self._found:
            try:
                self._trials.reference  # noqa: B018
            except OnnxRuntimeError as error:
                raise UnsafeError(name, f"onnxruntime cannot load the model to prove it: {error}") from error
            self._found[name] = self._search(name, axes, *span(boxes, axes))
        return self._found[name]

    def _search(self, name: str, axes: Axes, low: int, high: int) -> PaddedDimension:
        if any(tensor.dtype == "string" for tensor in self._trials.signature.inputs):
            raise UnsafeError(name, "the model takes text, which cannot be made up to prove it")
        if any(len({point[axis] for axis in axes}) > 1 for point in self._demand.points):
            raise UnsafeError(name, "its axes do not always have the same size")
        if low == high:
            raise UnsafeError(name, f"it is always {low} in the shapes that you gave")
        if random := [
            t.name for t in self._trials.signature.outputs if t.name in self._trials.generator.facts.random
        ]:
            raise UnsafeError(name, f"output {random[0]} is random, so no two runs can be compared")
        seen = sorted({point[axes[0]] for point in self._demand.points})
        sizes = (n for n in sorted({low, low + 2, low + 7, *seen[:_FIRST_SIZES], high}) if low <= n <= high)
        points = ((n, moved(self._base, axes, n)) for n in sizes)
        runs = (
            (n, self._trials.output_shapes(self._space.inputs(p))) for n, p in points if self._space.runs(p)
        )
        shapes = dict(islice(((size, found) for size, found in runs if found), _FIRST_SIZES))
        if len(shapes) < 2:
            fault = self._space.fault(moved(self._base, axes, self._base[axes[0]] + 1))
            raise UnsafeError(name, "the model does not run when it alone grows" + f": {fault}" * bool(fault))
        outputs, (*smaller, top) = self._cuts(name, axes, shapes, high), shapes
        places: dict[str, tuple[int, ...]] = {}
        for slot in self._space.slots:
            if own := tuple(axis - slot.start for axis in axes if slot.start <= axis < slot.stop):
                places[slot.tensor.name] = own
        first = None
        for inputs in likely_fills(places, self._trials.signature, self._trials.generator):
            dimension = PaddedDimension(sizes=(), inputs=inputs, outputs=outputs)
            try:
                for size in reversed(smaller):
                    point = moved(self._base, axes, size)
                    self._require(name, point, [Step(dimension, size, top)], is_thorough=True)
            except UnsafeError as error:
                first = first or error
            else:
                return dimension
        assert first is not None
        raise UnsafeError(name, f"{first.reason}, and no other fill keeps the results", is_a_change=True)

    def _cuts(
        self, name: str, axes: Axes, shapes: Mapping[int, Mapping[str, Shape]], high: int
    ) -> dict[str, tuple[Cut, ...]]:
        more = [*range(min(shapes), min(min(shapes) + _SIZES_FOR_A_STRIDE, high)), high]
        followed, cuts = cache(lambda size: self._tensors(axes, size) or {}), {}
        for output in shapes[min(shapes)]:
            own = {size: found[output] for size, found in shapes.items()}
            cut = fit_cuts(own)
            if cut is not None and (not cut or any(one != Cut(axis=one.axis) for one in cut)):
                sizes = more if cut else [high]  # a stride shows only over many sizes
                cut = fit_cuts({n: followed(n)[output].shape for n in sizes if output in followed(n)} | own)
            if cut is None and output in followed(high):  # else the data decides it, and it is kept whole
                raise UnsafeError(name, f"the shape of output {output} does not follow it by a simple rule")
            cuts[output] = cut or ()
        return {output: cut for output, cut in cuts.items() if cut}

    def _steps(self, dimension: PaddedDimension, axes: Axes, low: int) -> Iterator[Step]:
        """Both sides of every step, all that is cheap, and of the rest those that the graph treats apart."""
        tops = dimension.sizes
        edges = {n for below, top in pairwise((low - 1, *tops)) for n in (below, below + 1, top - 1)}
        spread = np.linspace(low, tops[-1], _MOST_SIZES).round().astype(int).tolist()
        sizes = (n for n in dict.fromkeys([*sorted(edges), *spread]) if low <= n < tops[-1])
        steps = [Step(dimension, n, tops[bisect(tops, n)]) for n in sizes]
        spare, unlike, left = _SPARE_OPERATIONS, _MOST_UNLIKE, []
        for step in steps:
            spare -= 0 if step.size in edges else self._operations(moved(self._base, axes, step.padded))
            if step.size in edges or spare > 0:
                yield step
            else:
                left.append(step)
        at_top = cache(lambda size: self._tensors(axes, size))
        known = {
            self._traits(axes, step, at_top(step.padded)) for step in steps if left and step.size in edges
        }
        for step in left:
            if unlike and (traits := self._traits(axes, step, at_top(step.padded))) not in known:
                known.add(traits)
                unlike -= 1
                yield step

    def _traits(self, axes: Axes, step: Step, padded: Tensors | None) -> frozenset[str]:
        """The tensors that follow from sizes alone and that padding changes, and the outputs cut wrongly."""
        own = self._tensors(axes, step.size)
        if own is None or padded is None:
            return frozenset()
        cut = Padded(0, {}, (step,))
        outputs = (t.name for t in self._trials.signature.outputs if t.name in own and t.name in padded)
        return frozenset(
            [name for name, tensor in own.items() if not _is_start_of(tensor, padded.get(name))]
            + [name for name in outputs if own[name].shape != cut.kept(name, padded[name].shape)]
        )

    def _requests(
        self, padding: Mapping[str, PaddedDimension], dimensions: Mapping[str, Axes], boxes: Sequence[Box]
    ) -> Iterator[tuple[Point, Padded]]:
        """Some under each exact profile, and the commonest, while they are cheap."""
        router, spare = Router(list(map(self._space.profile, boxes)), padding), _SPARE_OPERATIONS
        free = [axis for axes in dimensions.values() for axis in axes]
        exact = (box.max for box in boxes if box.min == box.max)
        under = [tuple(max(n - 1, 1) if a in free else n for a, n in enumerate(point)) for point in exact]
        if len(dimensions) > 1:  # and each of those with one dimension at its least, as in a batch of 1
            under += [
                moved(point, axes, span(boxes, axes)[0]) for axes in dimensions.values() for point in under
            ]
        traffic = self._demand.traffic
        is_joint = len(padding) == 1
        for point in dict.fromkeys([*under, *sorted(traffic, key=lambda p: -traffic[p])[:_MOST_REQUESTS]]):
            padded = router.route(*self._space.inputs(point))
            if padded and padded.steps and self._space.runs(point):
                cost = self._operations(boxes[padded.profile].max)
                if cost < spare or (len(padded.steps) > 1 and not is_joint):
                    spare, is_joint = spare - cost, is_joint or len(padded.steps) > 1
                    yield point, padded

    def _require(self, name: str, point: Point, steps: Sequence[Step], *, is_thorough: bool = False) -> None:
        if not self._space.runs(point):
            return
        if change := self._trials.change(self._space.inputs(point), steps, is_thorough=is_thorough):
            raise _changed(name, change, steps)

    def _tensors(self, axes: Axes, size: int) -> Tensors | None:
        with suppress(CannotRunError):
            return self._propagation.tensors(*self._space.inputs(moved(self._base, axes, size)))
        return None

    def _operations(self, point: Point) -> float:
        """Of a trial, which runs twice. Even a model without weights has its elements to move."""
        return 2 * self._trials.generator.operations(*self._space.inputs(point)) + 1e3 * self._space.volume(
            point
        )


def _last_grown(padding: Mapping[str, PaddedDimension], padded: Padded) -> str:
    return [name for name in padding if any(step.dimension is padding[name] for step in padded.steps)][-1]


def _changed(name: str, change: str, steps: Sequence[Step]) -> UnsafeError:
    start, end = ("x".join(str(step[side]) for step in steps) for side in (1, 2))
    return UnsafeError(name, f"{change} when it is padded from {start} to {end}", is_a_change=True)


def _is_start_of(own: Tensor, padded: Tensor | None) -> bool:
    if own.value is None or own is padded:
        return True
    if padded is None or padded.value is None or len(own.shape) != len(padded.shape):
        return False
    return bool(np.array_equal(own.value, padded.value[corner(own.shape)]))
