"""Take one segment through the pipeline, as a model of its own, up to its engine."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from farm.errors import InputError, ModelError
from farm.records.base import digest_of
from farm.records.partition import PART_FILE
from farm.records.profile import Profile, is_exact
from farm.records.shape_request import ShapeRequest
from farm.records.signature import Signature
from farm.shapes.planner import plan
from farm.workers.build import BUILD
from farm.workers.convert import BlockedError
from farm.workers.convert.diagnosis.blockers import BlockedNode
from farm.workers.fallback.survey import Survey
from farm.workers.graph.propagation import Propagation
from farm.workers.graph.source import Piece, Source, names_of
from farm.workers.graph.specs import spec_of
from farm.workers.pipeline.driver import Pipeline
from farm.workers.pipeline.stage import Host, SilentHost, Stage
from farm.workers.pipeline.task import BuildTask, Conversion, Planned
from farm.workers.plan import PLAN
from farm.workers.verify import VERIFY

# A few samples say little about a size that depends on the data: from half the least to twice the greatest.
_HEADROOM_FOR_DATA = 1.0
_RANGES_FOR_A_PROFILE = (1, 4)  # more than one only where one would have a corner that cannot run


@dataclass(frozen=True)
class BuiltSegment:
    task: BuildTask  # its folder has the engine
    conversion: Conversion
    profiles: tuple[Profile, ...]


@dataclass(frozen=True)
class Refused:
    cause: str
    nodes: tuple[BlockedNode, ...] = ()
    is_certain: bool = False  # the converter knows its nodes; the builder's errors only hint at them


class _SegmentHost(SilentHost):
    """A job has one engine in the cache, but as many conversions as it has segments."""

    def cached(self, stage: Stage, task: BuildTask, key: str, make: Callable[[], Any]) -> Any:
        return make() if stage is BUILD else self.outer.cached(stage, task, key, make)


class SegmentBuilder:
    def __init__(self, whole: Pipeline, source: Source, survey: Survey, scratch: Path) -> None:
        self._whole = whole
        self._source = source
        self._survey = survey
        self._scratch = scratch

    def build(self, piece: Piece) -> BuiltSegment | Refused:
        return self._attempt(piece, is_trial=False)

    def refusal(self, piece: Piece) -> Refused | None:
        """Try some nodes out. Results that no engine could give are left out, since no cut will be here."""
        outputs = tuple(value for value in piece.outputs if not self._survey.obstacle(value))
        if not outputs:
            return None
        outcome = self._attempt(replace(piece, outputs=outputs), is_trial=True)
        return outcome if isinstance(outcome, Refused) else None

    def _attempt(self, piece: Piece, *, is_trial: bool) -> BuiltSegment | Refused:
        def plan_segment(task: BuildTask, conversion: Conversion) -> Planned:
            return Planned(self._plan(piece, task, conversion))

        task = self._task_for(piece, is_trial)
        pipeline = Pipeline(
            self._whole.stages, task, (SilentHost if is_trial else _SegmentHost)(self._whole[Host])
        )
        pipeline.instead(PLAN, plan_segment)
        try:
            profiles = pipeline.run(before=VERIFY).profiles
            outcome: BuiltSegment | Refused = BuiltSegment(task, pipeline[Conversion], profiles)
        except (ModelError, InputError) as error:
            outcome = _refused(error)
        if is_trial or isinstance(outcome, Refused):
            shutil.rmtree(task.folder)
        return outcome

    def _task_for(self, piece: Piece, is_trial: bool) -> BuildTask:
        survey, whole = self._survey, self._whole[BuildTask]
        spec = whole.spec
        # The same in each build of this model, whatever its target, so that they can share the conversion.
        name = f"segment-{digest_of(spec.graph, piece.own, sorted(piece.constants), is_trial)[:16]}"
        folder = self._scratch / name
        shapes = {value: survey.shape_of(value) for value in piece.inputs}
        self._source.write(piece, folder / PART_FILE, shapes)
        signature = Signature(
            inputs=tuple(spec_of(v).model_copy(update={"shape": shapes[v]}) for v in piece.inputs),
            outputs=tuple(spec_of(v).model_copy(update={"shape": None}) for v in piece.outputs),
        )
        names = names_of(piece.inputs)
        changes = {
            "signature": signature,
            "shapes": ShapeRequest(observations=tuple(run.observation(names) for run in survey.runs)),
            "model": spec.model.model_copy(update={"entry": name}),
            # These were applied to the whole model, before it was cut.
            "graph": spec.graph.model_copy(update={"outputs": (), "freeze": {}, "io_precision": None}),
        }
        samples = () if is_trial else survey.record(piece.inputs, folder)
        own = spec.model_copy(update=changes)
        return replace(whole, spec=own, model=folder / PART_FILE, samples=samples, folder=folder, answers=())

    def _plan(self, piece: Piece, task: BuildTask, conversion: Conversion) -> tuple[Profile, ...]:
        """A profile for each of the whole model's, so that `--dim` and `--strategy` hold for every engine."""
        survey, inputs = self._survey, conversion.signature.inputs
        shape_tensors, check = frozenset(conversion.shape_tensors), Propagation(task.model, inputs)
        dynamic = {tensor.name for tensor in inputs if tensor.is_dynamic}
        is_open = any(
            survey.follows_data(value) if value.name in dynamic else survey.holds_data(value)
            for value in piece.inputs
            if value.name in dynamic or value.name in shape_tensors
        )
        profiles: list[Profile] = []
        for group in survey.groups():
            request = ShapeRequest(
                observations=tuple(run.observation(names_of(piece.inputs)) for run in group),
                headroom=_HEADROOM_FOR_DATA if is_open else 0,
            )
            for most in _RANGES_FOR_A_PROFILE:
                try:
                    planned = plan(
                        inputs, request.model_copy(update={"max_profiles": most}), shape_tensors, check
                    )
                    break
                except ModelError:
                    if most == _RANGES_FOR_A_PROFILE[-1]:
                        raise
            profiles += planned.profiles
        return _distinct(profiles)


def _distinct(profiles: Sequence[Profile]) -> tuple[Profile, ...]:
    """The first that fits is used, so exact ones go first, and one inside an earlier one is dropped."""
    kept: list[Profile] = []
    for profile in sorted(profiles, key=lambda profile: not is_exact(profile)):
        if not any(
            all(
                earlier[name].contains(b.min) and earlier[name].contains(b.max) for name, b in profile.items()
            )
            for earlier in kept
        ):
            kept.append(profile)
    return tuple(kept)


def _refused(error: ModelError | InputError) -> Refused:
    if not isinstance(error, BlockedError):
        return Refused(error.message)
    is_certain = error.rejection is None or error.rejection.stage == "parse"
    return Refused(error.blocked[0].cause, error.blocked, is_certain)
