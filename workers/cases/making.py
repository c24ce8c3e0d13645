"""What a check runs: the kept samples, then each profile at its corners and at shapes inside it."""

import heapq
import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from farm.records.padding import Padding
from farm.records.profile import CORNERS, Profile, counted_by_value, first_fit, is_exact
from farm.records.shape_request import Observation
from farm.records.signature import TensorSpec
from farm.shapes.dimensions import dynamic_axes
from farm.shapes.space import Point
from farm.workers.cases.caches import FROM_ENCODER, find_cache
from farm.workers.cases.feeds import FeedMaker
from farm.workers.cases.flow import Flow
from farm.workers.cases.growing import Feed, Growth
from farm.workers.cases.inner_shapes import inner_shapes
from farm.workers.cases.inputs import MASK, InputMaker
from farm.workers.cases.padded import most_padded
from farm.workers.cases.padding import find_padding_masks
from farm.workers.cases.ties import Ties
from farm.workers.cases.visibility import Visibility
from farm.workers.graph.facts import GraphFacts, Shape
from farm.workers.graph.nodes import Array
from farm.workers.graph.propagation import Propagation
from farm.workers.graph.reference import Reference
from farm.workers.pipeline.task import BuildTask, Conversion

# What the reference is asked to do for one generated case: about ten seconds of one core.
_MAX_OPERATIONS = 5e11
_MAX_ELEMENTS = 2**25
_MAX_TRAFFIC_SHAPES = 256
_PIXELS_FOR_EACH_USE = 256  # image networks use a weight about once for each 16x16 patch


@dataclass(frozen=True)
class Case:
    label: str
    make_feed: Callable[[], dict[str, Array]]
    generated: bool = False
    too_costly: bool = False  # for the reference
    profile: int | None = None  # the one that a generated case is meant for
    answers: Path | None = None  # a sample's outputs in the framework that the model came from
    make_notes: Callable[[], tuple[str, ...]] = tuple
    visibility: Visibility | None = None

    @cached_property
    def feed(self) -> dict[str, Array]:
        """By the model's input names. Made on first use, so a case that is skipped costs nothing."""
        return self.make_feed()

    @property
    def notes(self) -> tuple[str, ...]:
        """Sentences for the record. A cache that is to be grown is grown now, since that may fail."""
        return self.make_notes()

    def visible(self, output: str, shape: Shape) -> Array | None:
        """Broadcasts to the output, and is False where a padding mask hides it. None hides nothing."""
        return self.visibility.visible(self.feed, output, shape) if self.visibility else None

    def read_answers(self) -> dict[str, Array]:
        if self.answers is None:
            return {}
        with np.load(self.answers, allow_pickle=False) as file:
            return dict(file)


def verification_cases(
    task: BuildTask,
    conversion: Conversion,
    profiles: Sequence[Profile],
    reference: Reference | None,
    padding: Padding | None = None,
) -> Iterator[Case]:
    """The samples, each profile's corners, shapes inside each range, then requests that are padded.

    `reference` grows the caches.
    """
    if any(tensor.dtype == "string" for tensor in conversion.signature.inputs):
        return make_cases(task, conversion, profiles)
    return iter(_VerificationCases(task, conversion, profiles, reference, padding or {}))


def make_cases(task: BuildTask, conversion: Conversion, profiles: Sequence[Profile]) -> Iterator[Case]:
    """The samples, then each profile's corners just as they are, with each input drawn on its own."""
    inputs = conversion.signature.inputs
    samples = [read_sample(path, inputs) for path in task.samples]
    for number, sample in enumerate(samples):
        yield Case(f"sample {number}", sample.copy, answers=task.answers[number] if task.answers else None)
    if any(tensor.dtype == "string" for tensor in inputs):  # text cannot be generated
        return
    graph = GraphFacts(conversion.reference_path(task))
    maker = InputMaker(inputs, samples, graph)
    for index, profile in enumerate(profiles or [{}]):
        corners: list[dict[str, Shape]] = []
        for corner in ("min", "opt", "max"):
            sizes = {name: getattr(bounds, corner) for name, bounds in profile.items()}
            if sizes in corners:
                continue
            corners.append(sizes)
            values = {name: sizes[name] for name, bounds in profile.items() if bounds.kind == "values"}
            shapes = _shapes(inputs, sizes, values, samples)
            place = "" if is_exact(profile) else f" at {corner}"
            yield Case(
                f"profile {index}{place}" if profile else "generated inputs",
                partial(maker.make, shapes, values, seed=3 * index + len(corners)),
                generated=True,
                # A model that has no samples is compared somewhere, whatever that costs.
                too_costly=bool(samples or index or corner != "min") and _is_costly(inputs, shapes, graph),
                profile=index,
            )


def traffic_cases(task: BuildTask, conversion: Conversion, profiles: Sequence[Profile]) -> Iterator[Case]:
    """Generated inputs in the shapes that were seen in traffic and fall in a range, the commonest first."""
    inputs, maker = conversion.signature.inputs, None
    for seen in _commonest(task):
        index = first_fit(profiles, seen.shapes, seen.values) if profiles else None
        if index is None or is_exact(profiles[index]):
            continue
        if maker is None:
            samples = [read_sample(path, inputs) for path in task.samples]
            maker = InputMaker(inputs, samples, GraphFacts(conversion.reference_path(task)))
        values = {
            name: seen.values[name] for name, bounds in profiles[index].items() if bounds.kind == "values"
        }
        shapes = _shapes(inputs, seen.shapes, values, ())
        yield Case("traffic", partial(maker.make, shapes, values, seed=0), generated=True, profile=index)


class Generator:
    """Makes inputs in any shapes, and knows what it learnt of the model for that."""

    def __init__(self, task: BuildTask, conversion: Conversion) -> None:
        self._inputs, path = conversion.signature.inputs, conversion.reference_path(task)
        self.samples = [read_sample(file, self._inputs) for file in task.samples]
        self.facts, self.flow = GraphFacts(path), Flow(path)
        self.cache = find_cache(conversion.signature, self.flow)
        self.masks = find_padding_masks(self._inputs, self.flow)
        maker = InputMaker(self._inputs, self.samples, self.facts)
        self.feeds = FeedMaker(self._inputs, self.samples, maker, self.cache, self.masks)

    def feed(self, sizes: Mapping[str, Shape], values: Mapping[str, Shape], seed: int) -> Feed:
        """A KV cache is drawn like any other input."""
        return self.feeds.make(_shapes(self._inputs, sizes, values, self.samples), values, seed, None, None)[
            0
        ]

    def operations(self, sizes: Mapping[str, Shape], values: Mapping[str, Shape]) -> float:
        uses = _uses(self._inputs, _shapes(self._inputs, sizes, values, self.samples))
        return 2 * self.facts.multiplied_weights * uses


class _VerificationCases:
    def __init__(
        self,
        task: BuildTask,
        conversion: Conversion,
        profiles: Sequence[Profile],
        reference: Reference | None,
        padding: Padding,
    ) -> None:
        signature, path = conversion.signature, conversion.reference_path(task)
        self._task, self._inputs, self._reference = task, signature.inputs, reference
        self._profiles = profiles or [{}]
        self._padding = padding
        generator, propagation = Generator(task, conversion), Propagation(path, self._inputs)
        self._samples, self._graph, self._feeds = generator.samples, generator.facts, generator.feeds
        self._cache, masks = generator.cache, generator.masks
        self._sampled = [_observed(sample, self._profiles) for sample in self._samples]
        self._traffic = _commonest(task)
        requests = [*self._sampled, *self._traffic]
        self._ties = [Ties(self._inputs, own, requests, self._cache, propagation) for own in self._profiles]
        self._visibility = (
            Visibility(signature, masks, self._cache, self._ties[0], propagation) if masks else None
        )

    def __iter__(self) -> Iterator[Case]:
        for number, sample in enumerate(self._samples):
            answers = self._task.answers[number] if self._task.answers else None
            yield Case(f"sample {number}", sample.copy, answers=answers, visibility=self._visibility)
        # A static model costs no compilation for another case, and its one sample may be all zeros.
        tried = [
            self._points(index, self._sampled) if own else [] for index, own in enumerate(self._profiles)
        ]
        for index, ties in enumerate(self._ties):
            for corner, given in zip(CORNERS, ties.box, strict=True):
                point = ties.settled(given)
                if point is None or (point != given and not ties.space.runs(point)):
                    point = given
                if point not in tried[index]:
                    tried[index].append(point)
                    place = f"{'at' if point == given else 'near'} {corner}"
                    yield self._case(index, point, None if ties.box.min == ties.box.max else place)
        for index, ties in enumerate(self._ties):
            traffic = self._points(index, self._traffic)
            for point in inner_shapes(ties, tried[index], traffic, partial(self._is_costly, index)):
                yield self._case(index, point, None)
        for shapes, values in most_padded(self._profiles, self._padding):
            index = first_fit(self._profiles, shapes, values) or 0
            if (inner := self._ties[index].point_of(Observation(shapes=shapes, values=values))) is not None:
                label = f"a padded request ({self._ties[index].describe(inner)})"
                yield replace(self._case(index, inner, None), label=label, profile=None)

    def _points(self, index: int, requests: Sequence[Observation]) -> list[Point]:
        """Of the requests that this profile would serve."""
        own = (seen for seen in requests if first_fit(self._profiles, seen.shapes, seen.values) == index)
        return [point for point in map(self._ties[index].point_of, own) if point is not None]

    def _case(self, index: int, point: Point, corner: str | None) -> Case:
        ties, (shapes, values) = self._ties[index], self._sizes(index, point)
        place = f"{corner} ({ties.describe(point)})" if corner else f"at {ties.describe(point)}"
        label = f"profile {index} {place}" if self._profiles[index] else "generated inputs"
        # A model that has no samples is compared somewhere, whatever that costs.
        is_first = not (self._samples or index) and point in (ties.box.min, ties.settled(ties.box.min))
        too_costly = not is_first and self._is_costly(index, point)
        growth = self._growth(shapes)
        reference = self._reference if growth and not too_costly else None
        seed = zlib.crc32(label.encode())
        made = _Made(label, partial(self._feeds.make, shapes, values, seed, growth), reference)
        return Case(
            label,
            made.feed,
            generated=True,
            too_costly=too_costly,
            profile=index,
            make_notes=made.notes,
            visibility=self._visibility,
        )

    def _sizes(self, index: int, point: Point) -> tuple[dict[str, Shape], dict[str, Shape]]:
        sizes, values = self._ties[index].space.inputs(point)
        return _shapes(self._inputs, sizes, values, self._samples), values

    def _growth(self, shapes: Mapping[str, Shape]) -> Growth | None:
        cache = self._cache
        if not cache.outputs:
            return None
        length = sum(
            next((shapes[n][axis] for n, axis in own.items()), 0) for own in (cache.axes, cache.steps)
        )
        masks = [
            name
            for name, shape in shapes.items()
            if cache.steps and MASK.search(name) and not FROM_ENCODER.search(name) and shape[-1:] == (length,)
        ]
        at_once = all(cache.steps[t.name] in dynamic_axes(t) for t in self._inputs if t.name in cache.steps)
        return Growth(cache, shapes, masks, at_once)

    def _is_costly(self, index: int, point: Point) -> bool:
        shapes, _ = self._sizes(index, point)
        if (growth := self._growth(shapes)) is None:
            return _is_costly(self._inputs, shapes, self._graph)
        computed = [t for t in self._inputs if t.name not in (*self._cache.outputs, *growth.masks)]
        tokens = growth.tokens if self._cache.axes else _uses(computed, shapes)
        return _is_costly(computed, shapes, self._graph, tokens)


class _Made:
    """A feed and its notes, made once. The reference is then let go, so that its weights can be freed."""

    def __init__(
        self,
        label: str,
        make: Callable[[Reference | None], tuple[Feed, tuple[str, ...]]],
        reference: Reference | None,
    ) -> None:
        self._label, self._make, self._reference = label, make, reference
        self._feed: Feed | None = None
        self._notes: tuple[str, ...] = ()

    def feed(self) -> Feed:
        if self._feed is None:
            self._feed, self._notes = self._make(self._reference)
            self._reference = None
        return self._feed

    def notes(self) -> tuple[str, ...]:
        if self._reference:
            self.feed()
        return tuple(f"{self._label} {note}" for note in self._notes)


def _commonest(task: BuildTask) -> list[Observation]:
    return heapq.nlargest(_MAX_TRAFFIC_SHAPES, task.spec.shapes.observations, key=lambda row: row.count)


def _observed(sample: Feed, profiles: Sequence[Profile]) -> Observation:
    held = counted_by_value(profiles)
    return Observation(
        shapes={name: array.shape for name, array in sample.items()},
        values={name: tuple(map(int, sample[name].flat)) for name in held if name in sample},
    )


def read_sample(path: Path, inputs: Sequence[TensorSpec]) -> dict[str, Array]:
    with np.load(path, allow_pickle=False) as file:
        arrays = {tensor: file[tensor.name] for tensor in inputs if tensor.name in file}
    return {tensor.name: _as_declared(array, tensor.dtype) for tensor, array in arrays.items()}


def _as_declared(array: Array, dtype: str) -> Array:
    if array.dtype.kind == "V":  # NumPy saves bfloat16 as bare bytes
        return array.view(dtype)
    return np.asarray(array, "str" if dtype == "string" else dtype)


def _shapes(
    inputs: Sequence[TensorSpec],
    sizes: Mapping[str, Shape],
    values: Mapping[str, Shape],
    samples: Sequence[Mapping[str, Array]],
) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {}
    for tensor in inputs:
        name = tensor.name
        if name in values:
            shapes[name] = () if tensor.shape == () else (len(values[name]),)
        elif name in sizes:
            shapes[name] = sizes[name]
        elif samples and name in samples[0]:
            shapes[name] = samples[0][name].shape
        else:
            shapes[name] = tuple(size if isinstance(size, int) else 1 for size in tensor.shape or ())
    return shapes


def _is_costly(
    inputs: Sequence[TensorSpec], shapes: Mapping[str, Shape], graph: GraphFacts, more_uses: float = 0
) -> bool:
    operations = 2 * graph.multiplied_weights * (_uses(inputs, shapes) + more_uses)
    return operations > _MAX_OPERATIONS or sum(map(math.prod, shapes.values())) > _MAX_ELEMENTS


def _uses(inputs: Sequence[TensorSpec], shapes: Mapping[str, Shape]) -> float:
    """A rough count: every weight is used once for each token, row or patch."""
    uses = 1.0
    for tensor in inputs:
        shape = shapes[tensor.name]
        if len(shape) >= 4:
            uses = max(uses, shape[0] * math.prod(shape[2:]) / _PIXELS_FOR_EACH_USE)
        elif np.dtype(tensor.dtype).kind in "iub":
            uses = max(uses, math.prod(shape))
        else:
            uses = max(uses, math.prod(shape[:-1]), math.prod(shape) / _PIXELS_FOR_EACH_USE / 4)
    return uses
