"""Pad the dimensions for which that is shown to change no result, or say what padding would gain."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from farm.errors import FarmError, ModelError
from farm.records.shape_request import AUTO, ENOUGH_TRAFFIC
from farm.shapes.costs import Costs
from farm.shapes.padding import find_dimensions, plan_padded, seconds_a_call
from farm.shapes.planner import Demand, read_demand
from farm.shapes.space import Box
from farm.workers.cases.making import Generator
from farm.workers.graph.propagation import Propagation
from farm.workers.pad.proof import Proof
from farm.workers.pad.trials import Trials, UnsafeError
from farm.workers.pipeline.stage import Stage
from farm.workers.pipeline.task import BuildTask, Conversion, Planned

_WORTH_SAYING = 1.3  # times as fast
_IS_A_BUNDLE = "the model becomes a bundle, and only a whole engine is padded"
_VALUE_ASSUMPTIONS = ("fp16", "bf16", "faster-attention")  # repairs whose assumptions are not about sizes


class _Padder:
    def __init__(self, task: BuildTask, conversion: Conversion) -> None:
        inputs, self.request = conversion.signature.inputs, task.spec.shapes
        propagation = Propagation(conversion.reference_path(task), inputs)
        demand = read_demand(inputs, self.request, frozenset(conversion.shape_tensors), propagation)
        assert demand is not None
        self.demand: Demand = demand
        self.dimensions = find_dimensions(demand)
        generator = Generator(task, conversion)
        largest = max(demand.points, key=demand.space.volume)
        operations = generator.operations(*demand.space.inputs(largest))
        self.costs = Costs(generator.facts.layers, operations / max(demand.space.volume(largest), 1))
        self.has_cache = bool(generator.cache.axes)  # whose lengths are tied, and grow with each call
        self.proof = Proof(Trials(task, conversion, generator), demand, propagation)
        # The converter saw only the sizes that were asked for.
        self._from_one = all(r.name in _VALUE_ASSUMPTIONS for r in conversion.repairs if r.assumption)

    @property
    def varying(self) -> list[str]:
        points = self.demand.points
        return [name for name, axes in self.dimensions.items() if len({p[axes[0]] for p in points}) > 1]

    def boxes(self, names: list[str]) -> list[Box]:
        axes = [self.dimensions[name] for name in names]
        return plan_padded(self.demand, self.request, axes, self.costs, from_one=self._from_one)

    def seconds(self, names: list[str], boxes: list[Box]) -> float:
        return seconds_a_call(self.demand, boxes, [self.dimensions[name] for name in names], self.costs)


def pad(task: BuildTask, conversion: Conversion, planned: Planned) -> Planned:
    padder = _Padder(task, conversion)
    space, asked, warnings = padder.demand.space, task.spec.shapes.pad, list(planned.warnings)
    named = [name for name, axes in padder.dimensions.items() if set(asked) & set(map(space.label, axes))]
    labels = {space.label(axis) for axes in padder.dimensions.values() for axis in axes}
    if fixed := [name for name in asked if name != AUTO and name not in labels]:
        raise _refusal(fixed[0], "it is not a dynamic dimension of the engine")

    def give_up(error: UnsafeError) -> None:
        if error.dimension in named:
            raise _refusal(error.dimension, error.reason, is_a_change=error.is_a_change) from None
        warnings.append(f"{error.dimension} is not padded: {error.reason}")
        names.remove(error.dimension)

    names = [n for n in padder.dimensions if n in named or (AUTO in asked and n in padder.varying)]
    if padder.has_cache and not named:
        return replace(planned, warnings=(*warnings, "nothing is padded, since the model has a KV cache"))
    if not names:
        warnings.append("nothing is padded, since no dimension varies")
    while names:
        boxes = padder.boxes(names)
        try:
            padding = padder.proof.prove({name: padder.dimensions[name] for name in names}, boxes)
        except UnsafeError as error:
            give_up(error)
        else:
            return Planned(tuple(map(space.profile, boxes)), tuple(warnings), padding)
    return replace(planned, warnings=tuple(warnings))


def advise(task: BuildTask, conversion: Conversion, planned: Planned) -> Planned:
    """The model is run only if there is much to gain, and then only on a few small shapes."""
    with suppress(FarmError):  # advice fails no job
        padder = _Padder(task, conversion)
        today = padder.seconds([], list(map(padder.demand.space.box, planned.profiles)))
        names = [] if padder.has_cache else padder.varying
        while (
            names and (gain := today / padder.seconds(names, boxes := padder.boxes(names))) >= _WORTH_SAYING
        ):
            try:
                for name in names:
                    padder.proof.find(name, padder.dimensions[name], boxes)
            except UnsafeError as error:
                names.remove(error.dimension)
                continue
            advice = (
                f"this traffic would run an estimated {gain:.1f} times as fast with --pad auto, "
                f"which pads {' and '.join(names)} to a few exact profiles"
            )
            return replace(planned, warnings=(*planned.warnings, advice))
    return planned


@dataclass(frozen=True)
class Unpadded:
    def findings(self) -> dict[str, Any]:
        return {"warnings": (f"nothing is padded: {_IS_A_BUNDLE}",)}


def without_padding(task: BuildTask) -> Unpadded | None:
    """For a model that is about to be cut into a bundle."""
    if named := [name for name in task.spec.shapes.pad if name != AUTO]:
        raise ModelError(
            f"{named[0]} cannot be padded: {_IS_A_BUNDLE}", "leave --pad out", code="unsafe-padding"
        )
    return Unpadded() if task.spec.shapes.pad else None


def _refusal(dimension: str, reason: str, *, is_a_change: bool = False) -> ModelError:
    mask = "give the model a mask for the added positions, or " * is_a_change
    return ModelError(
        f"{dimension} cannot be padded: {reason}",
        f"{mask}use --pad auto, which pads only what is safe",
        code="unsafe-padding",
    )


def is_asked_for(task: BuildTask, planned: Planned) -> bool:
    return bool(task.spec.shapes.pad and planned.profiles)


def may_gain(task: BuildTask, planned: Planned) -> bool:
    request = task.spec.shapes
    is_busy = sum(seen.count for seen in request.observations) >= ENOUGH_TRAFFIC
    is_open = not request.pad and request.strategy == "auto" and not task.spec.graph.fallback
    return bool(planned.profiles) and is_busy and is_open and len(request.observations) > 1


PAD = Stage("plan", pad, when=is_asked_for)
ADVISE = Stage("plan", advise, when=may_gain)
