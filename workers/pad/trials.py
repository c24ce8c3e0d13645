"""Run the reference on one request, as it is and padded, and say whether the results are the same."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, lru_cache

import numpy as np
import onnx
import onnx_ir as ir

from farm.models.onnx_file import open_model
from farm.records.padding import Padded, Shape, Step, grow
from farm.runtime.onnx_session import OnnxRuntimeError
from farm.runtime.padding import corner, cut_outputs, pad_feed
from farm.workers.cases.inputs import MASK
from farm.workers.cases.making import Generator
from farm.workers.graph.nodes import Array
from farm.workers.graph.reference import Reference
from farm.workers.pipeline.task import BuildTask, Conversion

Sizes = tuple[Mapping[str, Shape], Mapping[str, Shape]]  # a request's shapes, and its shape tensors' values
Feed = dict[str, Array]

# Other shapes sum in another order. These are shares of each element, and of the output's median size.
_TOLERANCE, _HALF_TOLERANCE = 2e-4, {onnx.TensorProto.FLOAT16: 1e-2, onnx.TensorProto.BFLOAT16: 4e-2}
_SECONDS_A_RUN = 240
_FINITE = 1e30
# A change can stop at these by luck, so their inputs are compared too.
_HIDING = frozenset(
    {"ArgMax", "ArgMin", "TopK", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Sign", "Round", "Floor"}
    | {"Ceil", "Sigmoid", "Softmax", "Tanh", "Relu", "Clip", "Cast", "Identity", "Squeeze", "Unsqueeze"}
)


class UnsafeError(Exception):
    def __init__(self, dimension: str, reason: str) -> None:
        super().__init__(dimension, reason)
        self.dimension, self.reason = dimension, reason


class Trials:
    def __init__(self, task: BuildTask, conversion: Conversion, generator: Generator) -> None:
        self.generator = generator
        self.signature = conversion.signature
        self._path = conversion.reference_path(task)
        self._drawn = lru_cache(4)(self._draw)

    def output_shapes(self, sizes: Sizes) -> dict[str, Shape] | None:
        """None if the model does not run this request."""
        try:
            results = self._run(self.generator.feed(*sizes, seed=0))
        except OnnxRuntimeError:
            return None
        return {tensor.name: np.shape(results[tensor.name]) for tensor in self.signature.outputs}

    def change(self, sizes: Sizes, steps: Sequence[Step], *, is_thorough: bool = False) -> str | None:
        """What padding changes, if anything. A thorough trial also tries inputs that are out of the usual."""
        drawn = self._drawn(*(tuple(part.items()) for part in sizes))
        padded = grow({name: array.shape for name, array in drawn.items()}, steps)
        for number, variant in enumerate(self._variants(drawn, sizes) if is_thorough else [drawn]):
            feed = self._starting_with_a_real_position(variant, padded)
            try:
                expected = self._run(feed)
            except OnnxRuntimeError:  # the model does not take it, so there is no result to change
                continue
            try:
                actual = cut_outputs(self._run(pad_feed(feed, padded)), padded)
            except OnnxRuntimeError as error:
                return f"the model fails ({error})"
            if found := self._first_change(expected, actual, must_answer=not number):
                return found
        return None

    @cached_property
    def reference(self) -> Reference:
        return Reference(self._path, also=list(self._witnesses))

    def _run(self, feed: Feed) -> Feed:
        return self.reference.run(feed, timeout=_SECONDS_A_RUN)

    def _draw(self, shapes: Sequence[tuple[str, Shape]], values: Sequence[tuple[str, Shape]]) -> Feed:
        return self.generator.feed(dict(shapes), dict(values), seed=sum(sum(shape) for _, shape in shapes))

    def _variants(self, feed: Feed, sizes: Sizes) -> Iterator[Feed]:
        """A zero wins a maximum only among negative values, and a real mask may hide any position."""
        yield feed
        masks = {name: array for name, array in feed.items() if MASK.search(name)}
        floats = [n for n, a in feed.items() if a.dtype.kind in "fV" and n not in masks and n in sizes[0]]
        for sign in (-1, 1) if floats else ():
            yield feed | {name: np.asarray(sign * np.abs(feed[name]), feed[name].dtype) for name in floats}
        random = np.random.default_rng(0)
        holed = {}
        for name, mask in masks.items():
            if mask.ndim and len(levels := np.unique(mask)) <= 2 and np.isin(levels, (0, 1)).all():
                holes = random.random(mask.shape) < 0.4
                holes[..., 0] = False
                holed[name] = np.asarray(holes ^ (mask != 0), mask.dtype)
        if holed:
            yield feed | holed

    def _starting_with_a_real_position(self, feed: Feed, padded: Padded) -> Feed:
        """Chance may draw a row that is all padding. No request has one, and its attention is arbitrary."""
        mended = dict(feed)
        for name, array in feed.items():
            for axis, _, value in padded.fills(name) if array.dtype.kind in "iub" and array.size else ():
                is_flag = value in (0, 1) and not self.generator.facts.index_uses(name)
                other = next(iter(array[array != value]), not value if is_flag else value)
                if value is not None and axis == array.ndim - 1:
                    mended[name] = array.copy()
                    mended[name][..., :1][array[..., :1] == value] = other
        return mended

    def _first_change(self, expected: Feed, actual: Feed, *, must_answer: bool) -> str | None:
        for name, wanted in expected.items():
            output, got = self._witnesses.get(name), actual[name]
            what = f"output {name}" if output is None else f"what output {output} is chosen by"
            if output is not None and got.ndim == wanted.ndim:
                got = got[corner(wanted.shape)]
            if difference := _difference(np.asarray(wanted), np.asarray(got), self._tolerance, must_answer):
                return f"{what} {difference}"
        return None

    @cached_property
    def _tolerance(self) -> float:
        graph = open_model(self._path).graph
        types = {weight.data_type for weight in graph.initializer}
        types |= {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
        types |= {a.i for node in graph.node if node.op_type == "Cast" for a in node.attribute}
        return max((share for dtype, share in _HALF_TOLERANCE.items() if dtype in types), default=_TOLERANCE)

    @cached_property
    def _witnesses(self) -> dict[str, str]:
        """The tensors from which outputs are picked or squashed, each with its output."""
        flow, found = self.generator.flow, {}
        for name, output in flow.outputs.items():
            value: ir.Value | None = output
            while value and (node := value.producer()) and node.op_type in _HIDING:
                value = node.inputs[0]
            if value and value.producer() and value.name and value.name not in flow.outputs:
                found[value.name] = name
        return found


def _difference(wanted: Array, got: Array, tolerance: float, must_answer: bool) -> str | None:
    if got.shape != wanted.shape:
        return f"has the shape {list(got.shape)} in place of {list(wanted.shape)}"
    if np.array_equal(wanted, got):
        return None
    if wanted.dtype.kind not in "fV":
        return "changes"
    wanted, got = (np.clip(array.astype(np.float32), -_FINITE, _FINITE) for array in (wanted, got))
    if must_answer and np.isnan(wanted).all():
        return "has nothing but NaN to compare"
    sizes = np.abs(wanted[np.abs(wanted) > 0])
    scale = float(np.median(sizes)) if sizes.size else 0.0  # masked scores would drown a mean
    if np.allclose(got, wanted, tolerance, tolerance * scale, equal_nan=True):
        return None
    error = np.abs(got - wanted)[~np.isnan(wanted)].max(initial=0)
    return f"changes by up to {error:.2g}, where values are about {scale:.2g},"
