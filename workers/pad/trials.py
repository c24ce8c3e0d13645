"""Run the reference on one request, as it is and padded, and say whether the results are the same."""

from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache

import numpy as np
import onnx

from farm.models.onnx_file import open_model
from farm.records.padding import Padded, Shape, Step, grow
from farm.runtime.onnx_session import OnnxRuntimeError
from farm.runtime.padding import cut_outputs, pad_feed
from farm.workers.cases.inputs import MASK
from farm.workers.cases.making import Generator
from farm.workers.graph.nodes import Array
from farm.workers.graph.reference import Reference
from farm.workers.pad.differences import difference
from farm.workers.pad.variants import Feed, Variant, variants
from farm.workers.pad.witnesses import Witnesses
from farm.workers.pipeline.task import BuildTask, Conversion

Sizes = tuple[Mapping[str, Shape], Mapping[str, Shape]]  # a request's shapes, and its shape tensors' values

# Other shapes sum in another order. These are shares of each element, and of the output's median size.
_TOLERANCE, _HALF_TOLERANCE = 2e-4, {onnx.TensorProto.FLOAT16: 1e-2, onnx.TensorProto.BFLOAT16: 4e-2}
_SECONDS_A_RUN = 240


class UnsafeError(Exception):
    def __init__(self, dimension: str, reason: str, *, is_a_change: bool = False) -> None:
        super().__init__(dimension, reason)
        self.dimension, self.reason, self.is_a_change = dimension, reason, is_a_change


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
        first = self._change(Variant(drawn), padded, must_answer=True)
        others = variants(drawn, padded, self.generator) if is_thorough and not first else ()
        return first or next(filter(None, (self._change(variant, padded) for variant in others)), None)

    def change_in_sample(self, sample: Feed, padded: Padded) -> str | None:
        return self._change(Variant(sample, may_start_hidden=True), padded)

    def _change(self, variant: Variant, padded: Padded, *, must_answer: bool = False) -> str | None:
        feed, tolerance = variant.feed, self._tolerance * variant.slack
        if not variant.may_start_hidden:
            feed = self._starting_with_a_real_position(feed, padded)
        try:
            expected = self._run(feed)
        except OnnxRuntimeError:  # the model does not take it, so there is no result to change
            return None
        try:
            whole = self._run(grown := pad_feed(feed, padded))
        except OnnxRuntimeError as error:
            return f"the model fails ({error})"
        actual = cut_outputs(whole, padded)
        for name in (tensor.name for tensor in self.signature.outputs):
            wanted, got = np.asarray(expected[name]), np.asarray(actual[name])
            if variant.may_start_hidden and got.shape == wanted.shape:
                got = np.where(_hidden(name, wanted.shape, feed, padded), wanted, got)
            if found := difference(wanted, got, tolerance, must_answer=must_answer):
                return f"output {name} {found}"
        if variant.may_start_hidden:
            return None
        found = self._witnesses.change(expected, whole, tolerance)
        if variant.slack == 1:
            return found or self._witnesses.rival(feed | expected, grown | whole, tolerance)
        return found

    @cached_property
    def reference(self) -> Reference:
        return Reference(self._path, also=self._witnesses.names)

    def _run(self, feed: Feed) -> Feed:
        return self.reference.run(feed, timeout=_SECONDS_A_RUN)

    def _draw(self, shapes: Sequence[tuple[str, Shape]], values: Sequence[tuple[str, Shape]]) -> Feed:
        return self.generator.feed(dict(shapes), dict(values), seed=sum(sum(shape) for _, shape in shapes))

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

    @cached_property
    def _tolerance(self) -> float:
        graph = open_model(self._path).graph
        types = {weight.data_type for weight in graph.initializer}
        types |= {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
        types |= {a.i for node in graph.node if node.op_type == "Cast" for a in node.attribute}
        return max((share for dtype, share in _HALF_TOLERANCE.items() if dtype in types), default=_TOLERANCE)

    @cached_property
    def _witnesses(self) -> Witnesses:
        return Witnesses(self.generator.flow)


def _hidden(output: str, shape: Shape, feed: Feed, padded: Padded) -> Array:
    """Broadcasts to an output, and is true at the positions that the request's own mask hides."""
    hidden = np.zeros([1] * len(shape), bool)
    for step in padded.steps:
        for name, fill in step.dimension.inputs.items():
            if not (
                MASK.search(name) and (feed[name].ndim, fill.axes) == (2, (1,)) and fill.value is not None
            ):
                continue
            for cut in step.dimension.outputs.get(output, ()):
                if cut.axis and (shape[0], shape[cut.axis]) == feed[name].shape:
                    rest = [axis for axis in range(1, len(shape)) if axis != cut.axis]
                    hidden = hidden | np.expand_dims(feed[name] == fill.value, rest)
    return hidden
