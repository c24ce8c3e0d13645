"""Find the first tensor whose error its inputs do not explain."""

import math
import shutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from farm.errors import FarmError
from farm.records.profile import Profile
from farm.runtime.errors import ExecutionError
from farm.workers.cases.making import Case
from farm.workers.graph.bisection import MOST_BUILDS, bisect
from farm.workers.graph.editing import EditedModel
from farm.workers.graph.facts import Downstream
from farm.workers.graph.nodes import reachable
from farm.workers.locate.cuts import candidate_of, cut
from farm.workers.locate.sketches import sketch_of
from farm.workers.locate.tracing import Trace, counterparts, is_float, reads_of
from farm.workers.verify.candidates import profile_of
from farm.workers.verify.trial import Subject

SUSPECT = 1.5  # an error of this many times a tensor's noise may be a fault's
WRONG = 2.5
_GREAT_LEAP = 10  # whatever leaps come later
_GROSS = 0.25  # a tensor that is off by this share of its norm may hide a fault in its noise
_MOST_MARKED = 48
_NEAR_ENOUGH = 3  # tensors between the last right cut and the first wrong one


@dataclass(frozen=True)
class Found:
    tensor: str
    right: Collection[str]  # the tensors that were seen to be right, or less wrong
    excess: float
    is_confirmed: bool = True


def search_graph(trace: Trace) -> Found | None:
    """A graph shows all its tensors in one run. Follow the error back from the output, to where it leaps."""
    excess = trace.excess_of_graph()
    known = {trace.tensors[name]: found for name, found in excess.items()}

    def nearest(value: ir.Value) -> list[ir.Value]:
        return [
            v for v in reachable(reads_of(value), lambda v: [] if v in known else reads_of(v)) if v in known
        ]

    def leap(value: ir.Value) -> float:
        return known[value] / max(1.0, *map(known.__getitem__, nearest(value)), 0.0)

    def may_carry_it(value: ir.Value) -> bool:
        return known[value] > SUSPECT or known[value] * trace.relative_noise(value.name or "") > _GROSS

    trail = set(reachable(trace.ends, lambda value: filter(may_carry_it, nearest(value))))
    wrong = [value for value in trace.tensors.values() if value in trail and known.get(value, 0) > SUSPECT]
    if not wrong:
        return None
    # What is wrong already may leap again where little noise is added, so the first great leap counts.
    greatest = max(map(leap, wrong))
    great = min(greatest, max(WRONG, min(math.sqrt(greatest), _GREAT_LEAP)))
    first = next(value for value in wrong if leap(value) >= great)
    # Under coarse noise an error may stand out only some nodes later, as in a variance. So none is cleared
    # that follows a suspect.
    doubted = Downstream(trace.graph).names(wrong)
    return Found(first.name or "", excess.keys() - doubted, known[first], known[first] > WRONG)


class Bisection:
    """An engine shows a tensor only as an output, and marking one changes the fusions around it. So one build
    with many outputs only suggests where to look, and builds that end at a cut decide.
    """

    def __init__(self, trace: Trace, excess: float) -> None:
        subject = trace.subject
        self._trace = trace
        converted = EditedModel(subject.conversion.model_path(subject.task), trace.inputs, opset=1).graph
        shared = counterparts(trace.tensors, converted)
        self.names = [
            name
            for name, value in trace.tensors.items()
            if name in shared and (is_float(value) or value in trace.ends)
        ]
        self.limit = max(WRONG, min(math.sqrt(excess), 10))
        index = profile_of(subject.profiles, trace.case)
        self.profile = subject.profiles[index] if subject.profiles and index is not None else {}
        self._builds = 0
        values = [trace.tensors[name] for name in self.names]
        known = set(values)
        self._last_use = {value.name: len(values) for value in trace.ends}
        for place, value in enumerate(values):
            for read in reachable(reads_of(value), lambda v: [] if v in known else reads_of(v)):
                self._last_use[read.name] = max(place, self._last_use.get(read.name, 0))

    def search(self) -> Found | None:
        names, worst_at = self.names, dict[int, tuple[str, float]]()

        def is_wrong(place: int) -> bool | None:
            excess = self._try([name for name in names[: place + 1] if self._last_use.get(name, 0) > place])
            if bad := [name for name in excess if excess[name] > self.limit]:
                worst_at[place] = (bad[0], excess[bad[0]])
            print(
                f"cut after {names[place]}: {'wrong' if bad else 'right' if excess else 'it does not build'}"
            )
            return bool(bad) if excess else None

        hints = self._hints()
        right, wrong = bisect(
            len(names), is_wrong, hints=hints, near=_NEAR_ENOUGH, builds=MOST_BUILDS - self._builds
        )
        if (worst := worst_at.get(wrong)) is None:
            return None
        # A tensor from before the last right cut goes wrong only in the company of a later reader.
        tensor = worst[0] if names.index(worst[0]) > right else names[wrong]
        return Found(tensor, names[: right + 1], worst[1], wrong - right <= 4 * _NEAR_ENOUGH)

    def _hints(self) -> list[int]:
        places = sorted({*range(len(self.names) - 1, -1, -max(1, len(self.names) // _MOST_MARKED))})
        excess = self._try([self.names[place] for place in places]) if len(places) > 8 else {}
        first = next(
            (n for n, place in enumerate(places) if excess.get(self.names[place], 0) > self.limit), None
        )
        return [] if first is None else places[max(0, first - 1) : first + 1][::-1]

    def _try(self, outputs: Sequence[str]) -> dict[str, float]:
        self._builds += 1
        part = cut(self._trace, outputs, with_reference=False)
        try:
            return excess_of(self._trace, part, self.profile, self._trace.case)
        finally:
            shutil.rmtree(part.task.folder)


def excess_of(trace: Trace, part: Subject, profile: Profile, case: Case) -> dict[str, float]:
    """Each output's worst error, as a multiple of its noise. Empty if the part does not build."""
    types: Mapping[str, str] = {tensor.name: tensor.dtype for tensor in part.conversion.signature.inputs}
    feed = {name: case.feed[name].astype(dtype) for name, dtype in types.items()}
    try:
        candidate = candidate_of(part, [profile] if profile else [], specializes=trace.specializes)
        candidate.open()
        runs = candidate.runs(replace(case, make_feed=feed.copy, profile=0)).values()
    except ExecutionError:  # CUDA may refuse everything from here on
        raise
    except FarmError:
        return {}
    return {
        t.name: max(trace.excess(t.name, sketch_of(run[t.name])) for run in runs if t.name in run)
        for t in part.conversion.signature.outputs
    }
