"""How far rounding alone moves a model's outputs: draws from the reference with a candidate's roundings."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx_ir as ir

from farm.runtime.onnx_session import OnnxRuntimeError
from farm.workers.graph.editing import EditedModel
from farm.workers.graph.facts import Ranking
from farm.workers.graph.nodes import Array
from farm.workers.pipeline.task import BuildTask, Conversion
from farm.workers.verify.arithmetic import Arithmetic
from farm.workers.verify.formats import BF16, CODES, FP8, FP16, INT8, TF32, Format
from farm.workers.verify.rounding import Rounding
from farm.workers.verify.sites import Sites
from farm.workers.verify.values import as_numbers

Arrays = dict[str, Array]

_SECONDS = 60  # after which a case gets no further draws than the first two, unless they are amplified
_MOST_DRAWS = ((1 << 17, 16), (1 << 24, 8))  # by the number of elements, since all draws are kept
_LEAST_DRAWS = 3
_FAINT = 1 / 64
_OTHER_MEANING = 0.01  # of a tensor's peak, between two runs that round nothing


class NoiseModel:
    def __init__(
        self,
        task: BuildTask,
        conversion: Conversion,
        arithmetic: Arithmetic,
        expose: Callable[[EditedModel], None],
    ) -> None:
        """`expose` may change the graph's outputs. Raises `OnnxRuntimeError` if the result does not load."""
        edited = EditedModel(conversion.reference_path(task), [t.name for t in conversion.signature.inputs])
        sites = Sites(edited, arithmetic, conversion.shape_tensors)
        self.stepped, self._reached, self._fine = sites.stepped, sites.reached, sites.fine
        self._rounding = Rounding(edited, arithmetic, sites)
        expose(edited)
        self._reference = edited.open()
        self.is_upgraded = edited.is_upgraded

    @property
    def precision(self) -> str:
        return max(self._reached, default=self._fine).name

    @property
    def may_truncate(self) -> bool:
        return any(format_.may_truncate for format_ in self._reached)

    def coarsest(self, tensor: str, among: Sequence[Format] | None = None) -> Format:
        """Of the formats whose errors reach a tensor."""
        reaching = (f for f, names in self._reached.items() if tensor in names and f in (among or [f]))
        return max(reaching, default=self._fine)

    def held_in(self, tensor: str) -> Format:
        """The format that the tensor's own values may have been rounded to."""
        return self.coarsest(tensor, (FP16, BF16))

    def is_quantized(self, tensor: str) -> bool:
        return any(tensor in self._reached.get(format_, ()) for format_ in (CODES, INT8, FP8))

    def faint(self, tensor: str) -> float:
        """A strength at which hardly anything flips. Float32's own noise and that of codes cannot be less."""
        return _FAINT if self.coarsest(tensor).unit >= TF32.unit and not self.is_quantized(tensor) else 1.0

    def loose_reach(self, tensor: str) -> float:
        """The share of its peak within which the rows of a faint draw are looked for."""
        return self.coarsest(tensor).unit * self.faint(tensor) / _FAINT

    def run(self, feed: Mapping[str, Any], draw: int, strength: float) -> Arrays:
        controls = self._rounding.controls(draw, strength, breaks_ties=abs(strength) > 1)
        return {name: as_numbers(value) for name, value in self._reference.run({**feed, **controls}).items()}


class Draws:
    """Those of one case. They are made as they are asked for, and all its outputs share them."""

    def __init__(self, model: NoiseModel, feed: Mapping[str, Any], exact: Arrays | None = None) -> None:
        """`exact` has the reference's outputs, where they are known already."""
        self.model = model
        self._feed = feed
        self._exact = dict(exact or {})
        self._made: dict[tuple[int, float], Arrays | None] = {}
        self._seconds = 0.0

    def exact(self, name: str) -> Array | None:
        found = self._exact if name in self._exact else self.draw(0, 0.0)
        return found.get(name) if found else None

    def draw(self, number: int, strength: float = 1.0) -> Arrays | None:
        """None where the rounded model does not run, as when a rounding has changed a size."""
        if (number, strength) not in self._made:
            started, self._made[number, strength] = time.monotonic(), None
            with suppress(OnnxRuntimeError):
                self._made[number, strength] = self.model.run(self._feed, number, strength)
            self._seconds += time.monotonic() - started
        return self._made[number, strength]

    def of(self, name: str, strengths: Sequence[float] = (1.0,)) -> Iterator[list[Array]]:
        """One tensor in draw after draw, at each of these strengths."""
        for number in self.numbers(strengths):
            if found := [arrays[name] for strength in strengths if (arrays := self.draw(number, strength))]:
                yield found

    def numbers(self, strengths: Sequence[float]) -> Iterator[int]:
        """Of the draws that there is memory and time for. A flip that no draw shows fails the candidate, so
        amplified ones are made however slow the machine is.
        """
        elements = sum(np.size(array) for array in self._exact.values())
        most = next((count for size, count in _MOST_DRAWS if elements <= size), _LEAST_DRAWS)
        is_amplified = strengths[0] > 1
        kinds = 1 + (is_amplified and self.model.may_truncate)  # each shows flips that the other does not
        for number in range(kinds * max(_LEAST_DRAWS, most // len(strengths))):
            is_late = number >= 2 and self._seconds > _SECONDS and not is_amplified
            if is_late and (number, strengths[0]) not in self._made:
                return
            yield number

    def has_another_meaning(self) -> bool:
        """What ONNX's version converter changes in an old model is no noise, and must excuse nothing."""
        unrounded = (self.model.is_upgraded and self._exact and self.draw(0, 0.0)) or {}
        return any(
            _differs(array, unrounded[name]) for name, array in self._exact.items() if name in unrounded
        )


def _differs(exact: Array, unrounded: Array) -> bool:
    if not isinstance(exact, np.ndarray) or exact.dtype.kind != "f" or exact.shape != unrounded.shape:
        return False
    limit = _OTHER_MEANING * float(np.abs(exact[np.isfinite(exact)]).max(initial=0))
    return not np.allclose(exact, unrounded, 0, limit, equal_nan=True)


def scores_name(ranking: Ranking) -> str:
    return f"farm-scores:{ranking.positions}"


def give_scores(rankings: Iterable[Ranking], edited: EditedModel) -> None:
    """Add as outputs the scores that these rankings go by, as they have been rounded for them."""
    values = ir.convenience.create_value_mapping(edited.graph, include_subgraphs=False)
    for ranking in rankings:
        if ranking.positions in values and (node := values[ranking.positions].producer()):
            added: list[ir.Node] = []
            edited.graph.outputs.append(edited.node(added, "Identity", node.inputs[0]))
            edited.graph.outputs[-1].name = scores_name(ranking)
            edited.graph.extend(added)
