"""Edit the reference so that it makes the rounding errors that a candidate may make, in any strength.

Each tensor that the candidate would round gets `x + gain * (rounded(x) - x)`. The rounding keeps float32's
range, so an overflow never counts as noise, and it leaves alone the values that need no rounding. Other signs
of the gains, and rounding at other bits, give other draws of the same size. Where a kernel may truncate,
every other draw does so.
"""

import math
from collections.abc import Iterator
from functools import partial
from itertools import cycle

import numpy as np
import onnx_ir as ir

from farm.workers.graph.editing import EditedModel
from farm.workers.graph.nodes import (
    Array,
    attribute,
    made_by,
    size_of,
    static_shape,
)
from farm.workers.verify.arithmetic import Arithmetic, Step
from farm.workers.verify.formats import FINITE, FP16, INT8, Format
from farm.workers.verify.sites import Sites

_TYPE = ir.DataType
_GAINS = 16  # tensors share this many for each format
_FEWER_BITS = (0, 2, 4, 6, 1, 3, 5, 7)
_SCORES_AT = {"ArgMax": 0, "ArgMin": 0, "TopK": 0, "NonMaxSuppression": 1}
_HALF_SUMS = ("Conv", "ConvTranspose", "Gemm", "MatMul")  # in fp16, TensorRT's kernels also add up in fp16
_LOGS_OF_SUMS = ("LogSoftmax", "SoftmaxCrossEntropyLoss")
_NEAR_ONE = 4 / 3  # which no format holds exactly
_MOST_ROUNDINGS = 64  # a sum that loses more than this is better done in fp32
# A calibration on other inputs may give a step this many times what a tensor's peak needs, or a range that
# holds only this share of the peak. A scale beyond these is wrong, and its error is no noise.
_COARSEST, _LEAST_KEPT = 4.0, 0.5
# A value that shrinks by under half a rounding error stays where the format holds it exactly. Others then
# round towards zero, by a mean that this gain raises to that of truncation.
_SHRINKING, _TRUNCATING_GAIN = 0.49, 1.42
_BIASES = (1.5, 0.6, 1.0, 0.3)


def _truncating(random: np.random.Generator, turn: int, strength: float) -> Array:
    """A bias has no luck to allow for. So amplified draws only vary how much of it each layer has."""
    if abs(strength) <= 1:
        return np.full(_GAINS, _TRUNCATING_GAIN)
    return _TRUNCATING_GAIN * _BIASES[turn % len(_BIASES)] * random.uniform(0, 2, _GAINS) / abs(strength)


class Rounding:
    """Making one edits the model."""

    def __init__(self, edited: EditedModel, arithmetic: Arithmetic, sites: Sites) -> None:
        self._edited = edited
        self._arithmetic = arithmetic
        self._controls: dict[Format, tuple[ir.Value, list[ir.Value], Iterator[ir.Value]]] = {}
        self._copies: dict[tuple[ir.Value, Format], ir.Value] = {}
        self._shrinker: ir.Value | None = None
        self._tie_breaker: ir.Value | None = None
        self._fine = sites.fine
        for value, format_, reader in sorted(sites.found, key=lambda site: site[2] is None):
            if reader:
                reader[0].replace_input_with(reader[1], self._copy(value, format_))
            else:
                self._round_result(value, format_)
        for node in sites.steps:
            if node.op_type in _SCORES_AT:
                self._break_ties(node, _SCORES_AT[node.op_type])

    def controls(self, draw: int, strength: float, *, breaks_ties: bool = False) -> dict[str, Array]:
        """The feed for the inputs that were added."""
        random, feed = np.random.default_rng(draw), {}
        fewer = _FEWER_BITS[draw % len(_FEWER_BITS)]
        for format_, (splitter, gains, _) in sorted(self._controls.items()):
            bits = format_.dropped_bits - fewer
            size = 1.0 if format_ == INT8 else format_.unit * 2.0 ** (24 - bits)
            feed[splitter] = 1 + fewer / 50 if format_ == INT8 else 2.0**bits + 1
            signs = random.choice([-1, 1], _GAINS) if draw else np.ones(_GAINS)
            if format_.may_truncate and self._shrinker:
                feed[self._shrinker] = 1 - draw % 2 * _SHRINKING * 2.0 ** (bits - 24)
                signs = _truncating(random, draw // 2, strength) if draw % 2 else signs
            feed |= dict(zip(gains, signs * size * strength, strict=True))
        if self._tie_breaker:
            feed[self._tie_breaker] = 4 * self._fine.unit * breaks_ties
        return {value.name or "": np.array(number, np.float32) for value, number in feed.items()}

    def _round_result(self, value: ir.Value, format_: Format) -> None:
        readers, graph = list(value.uses()), value.graph
        rounded = self._copy(value, format_)
        rounded.name, value.name = value.name, rounded.name
        for reader, index in readers:
            reader.replace_input_with(index, rounded)
        for index, output in enumerate(graph.outputs if graph else ()):
            if output is value and graph:
                graph.outputs[index] = rounded

    def _copy(self, value: ir.Value, format_: Format) -> ir.Value:
        if (value, format_) in self._copies:
            return self._copies[value, format_]
        if format_ not in self._controls:
            gains = [self._edited.new_input() for _ in range(_GAINS)]
            self._controls[format_] = (self._edited.new_input(), gains, cycle(gains))
        splitter, _, gain = self._controls[format_]
        added: list[ir.Node] = []
        add, is_double = self._edited.node, value.dtype == _TYPE.DOUBLE
        x = add(
            added,
            "Clip",
            add(added, "Cast", value, to=_TYPE.FLOAT) if is_double else value,
            -FINITE,
            FINITE,
        )
        roundings = self._roundings(value.producer()) if format_ == FP16 else 1
        strength = next(gain) if roundings == 1 else add(added, "Mul", next(gain), math.sqrt(roundings))
        if format_ == INT8:
            error = self._int8_error(
                added, x, self._arithmetic.steps.get(value.name or ""), splitter, strength
            )
        else:  # Veltkamp's splitting: float32's own rounding of the product drops the low bits
            if made_by(value, *_LOGS_OF_SUMS):  # the sum is rounded near 1, however small its logarithm is
                x = add(added, "Add", add(added, "Abs", x), _NEAR_ONE)
            shrunk = x
            if format_.may_truncate:
                self._shrinker = self._shrinker or self._edited.new_input()
                shrunk = add(added, "Mul", x, self._shrinker)
            product = add(added, "Mul", shrunk, splitter)
            rounded = add(added, "Sub", product, add(added, "Sub", product, shrunk))
            error = add(added, "Mul", add(added, "Sub", rounded, x), strength)
        result = add(added, "Add", value, add(added, "Cast", error, to=_TYPE.DOUBLE) if is_double else error)
        result.type, result.shape = value.type, value.shape
        self._edited.place_after(value, added)
        self._copies[value, format_] = result
        return result

    def _int8_error(
        self, added: list[ir.Node], x: ir.Value, step: Step | None, stretch: ir.Value, gain: ir.Value
    ) -> ir.Value:
        """By the candidate's own step, as far as a fair calibration could give it. Or else by the peak."""
        add = partial(self._edited.node, added)
        low = add("Min", add("ReduceMin", x, keepdims=0), 0.0)
        high = add("Max", add("ReduceMax", x, keepdims=0), 0.0)
        if step and step.size is None:
            size = add("Div", add("Sub", high, low), 255.0)
        else:
            size = add("Div", add("Max", high, add("Neg", low)), step.codes if step else 127.0)
            size = add("Min", step.size, add("Mul", size, _COARSEST)) if step else size
        size, kept = add("Mul", add("Max", size, 1 / FINITE), stretch), x
        if step and step.ends:
            least = add("Min", step.ends[0], add("Mul", low, _LEAST_KEPT))
            kept = add("Clip", x, least, add("Max", step.ends[1], add("Mul", high, _LEAST_KEPT)))
        rounded = add("Mul", add("Round", add("Div", kept, size)), size)
        error = add("Mul", add("Sub", rounded, kept), gain)
        # With the other sign, what is cut off would be added, and grow from one quantizer to the next.
        return error if kept is x else add("Add", error, add("Mul", add("Sub", kept, x), add("Abs", gain)))

    def _roundings(self, node: ir.Node | None) -> float:
        """How many roundings of its result a node's own add up to. A partial sum counts for half."""
        if node is None or node.op_type not in _HALF_SUMS or not self._arithmetic.on_gpu:
            return 1
        if node.op_type.startswith("Conv"):
            _, channels, *window = static_shape(node.inputs[1]) or (1, 1)
            # It rounds once for each 16 channels at each place in the window.
            steps = math.prod(window) * math.ceil(channels / 16)
        else:
            first, second = (
                (-2 if attribute(node, "transA") else -1),
                (-1 if attribute(node, "transB") else -2),
            )
            steps = math.ceil((size_of(node.inputs[0], first) or size_of(node.inputs[1], second) or 1) / 16)
        return min(max(1, steps / 2), _MOST_ROUNDINGS)

    def _break_ties(self, node: ir.Node, index: int) -> None:
        """Equal scores have equal errors, yet a candidate may rank them in either order."""
        scores = node.inputs[index]
        if scores is None or scores.dtype != _TYPE.FLOAT:
            return
        self._tie_breaker = self._tie_breaker or self._edited.new_input()
        added: list[ir.Node] = []
        add = self._edited.node
        size = add(
            added, "Mul", add(added, "Clip", add(added, "Abs", scores), 1e-20, FINITE), self._tie_breaker
        )
        jitter = add(added, "Mul", add(added, "RandomUniformLike", scores, seed=0.0), size)
        node.replace_input_with(index, add(added, "Add", scores, jitter))
        node.prepend(added)
