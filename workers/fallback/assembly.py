"""From a model that cannot be built whole to a bundle in the task's folder."""

import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

import onnx_ir as ir

from farm.errors import ModelError
from farm.records.manifest import ENGINE_FILE, RUNTIME_CACHE_FILE
from farm.records.partition import PART_FILE, Outside, Part, Partition, Share
from farm.records.profile import counted_by_value
from farm.records.results import BuildResult, Repair
from farm.records.signature import TensorSpec
from farm.workers.convert import BlockedError
from farm.workers.convert.context import Context
from farm.workers.convert.opening import opened
from farm.workers.fallback.building import BuiltSegment, SegmentBuilder
from farm.workers.fallback.narrowing import Division, Narrowing
from farm.workers.fallback.survey import Survey
from farm.workers.graph.nodes import operator_of
from farm.workers.graph.source import Piece, Source
from farm.workers.graph.specs import spec_of
from farm.workers.graph.stand_ins import lower_versions
from farm.workers.graph.weightless import weightless_proto
from farm.workers.pipeline.driver import Pipeline
from farm.workers.pipeline.stage import Host
from farm.workers.pipeline.task import BuildTask, Built, Conversion, Planned
from farm.workers.verify import VERIFY

_SCRATCH = "cutting"
_NODES_NAMED = 5


def build_bundle(pipeline: Pipeline, refusal: BlockedError) -> BuildResult:
    """Take up a pipeline that was refused. Each part is left in a subfolder of its task's."""
    task, host = pipeline[BuildTask], pipeline[Host]
    scratch = task.folder / _SCRATCH
    pipeline.skip_to(VERIFY)
    try:
        host.begin("survey")
        source, whole = _open(task, scratch)
        survey = Survey(task, whole, source, scratch)
        host.begin("segments")
        builder = SegmentBuilder(pipeline, source, survey, scratch)
        narrowing = Narrowing(source, survey, builder, task.spec.graph.min_segment)
        narrowing.start_from(refusal)
        division = narrowing.run()
        if not any(built for _, built in division.pieces):
            raise _nothing_worth_an_engine(task, source, division)
        partition, built = _write_parts(task, source, survey, division)
        conversions = {name: segment.conversion for name, segment in built.items()}
        warnings = (f"{name}: {text}" for name, found in conversions.items() for text in found.warnings)
        repairs = _added_up(r for found in (whole, *conversions.values()) for r in found.repairs)
        pipeline.put(
            whole.model_copy(update={"repairs": repairs}),
            Planned(survey.profiles, (*survey.warnings, *warnings)),
            Built(partition, {name: (segment.task, segment.conversion) for name, segment in built.items()}),
        )
        pipeline.run()
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    caches = (f"{name}/{RUNTIME_CACHE_FILE}" for name in built)
    files = partition.files | {name: "runtime-cache" for name in caches if (task.folder / name).exists()}
    pipeline.put(Built(partition.model_copy(update={"files": files})))
    return pipeline.result


def _open(task: BuildTask, scratch: Path) -> tuple[Source, Conversion]:
    """The model after `--outputs` and `--freeze`, unrepaired: onnxruntime gets the user's own nodes."""
    with opened(task) as context:
        for tensor in context.signature.inputs:
            if tensor.dtype in ("sequence", "map", "optional"):
                raise ModelError(
                    f"input {tensor.name} is of the kind {tensor.dtype!r}, and a bundle takes only tensors",
                    "export the model with a tensor for each input",
                    code="unsupported-model",
                )
        is_edited = _lower_versions(context) or bool(context.repairs)
        if is_edited:
            context.save(scratch / "reference.onnx")
        context.infer()
        context.forget_size_names()
        whole = Conversion(
            signature=context.signature,
            reference_file=f"{scratch.name}/reference.onnx" if is_edited else None,
            repairs=tuple(context.repairs.values()),
        )
        return Source(context.model), whole


def _lower_versions(context: Context) -> bool:
    """The bundle may be run by an older onnxruntime than the model's exporter."""
    proto = weightless_proto(context.model)
    if not lower_versions(proto):
        return False
    context.model.ir_version = proto.ir_version
    context.model.opset_imports.update({entry.domain: entry.version for entry in proto.opset_import})
    return True


def _write_parts(
    task: BuildTask, source: Source, survey: Survey, division: Division
) -> tuple[Partition, dict[str, BuiltSegment]]:
    files: dict[str, str] = {}
    parts: list[Part] = []
    engines: dict[str, BuiltSegment] = {}
    for number, (piece, built) in enumerate(division.pieces, 1):
        name = f"part-{number}"
        written = source.write(piece, task.folder / name / PART_FILE, {})
        files |= {f"{name}/{file}": "part" for file in written}
        parts.append(_part(name, piece, built))
        if built:
            engines[name] = built
            (task.folder / name / ENGINE_FILE).hardlink_to(built.task.folder / ENGINE_FILE)
            files[f"{name}/{ENGINE_FILE}"] = "engine"
    weights = [(source.weights_of(piece), built) for piece, built in division.pieces]
    every = {value: size for held, _ in weights for value, size in held.items()}
    outside = {value: size for held, built in weights if not built for value, size in held.items()}
    ends = [t.name for part in parts if part.is_engine for t in (*part.inputs, *part.outputs)]
    shape_tensors = counted_by_value(profile for part in parts for profile in part.profiles)
    partition = Partition(
        files=files,
        parts=tuple(parts),
        nodes=Share(
            in_tensorrt=sum(part.nodes for part in parts if part.is_engine),
            total=sum(part.nodes for part in parts),
        ),
        weight_bytes=Share(
            in_tensorrt=sum(every.values()) - sum(outside.values()), total=sum(every.values())
        ),
        outside=_outside(task, source, division),
        shapes=tuple(run.stored(ends, shape_tensors) for run in survey.runs),
    )
    return partition, engines


def _part(name: str, piece: Piece, built: BuiltSegment | None) -> Part:
    if built is None:
        inputs, outputs = _specs(piece.inputs), _specs(piece.outputs)
        return Part(name=name, runs_in="onnxruntime", nodes=len(piece.own), inputs=inputs, outputs=outputs)
    return Part(
        name=name,
        runs_in="tensorrt",
        nodes=len(piece.own),
        inputs=built.conversion.signature.inputs,
        outputs=built.conversion.signature.outputs,
        bindings=built.conversion.bindings,
        profiles=built.profiles,
    )


def _specs(values: Sequence[ir.Value]) -> tuple[TensorSpec, ...]:
    return tuple(map(spec_of, values))


def _outside(task: BuildTask, source: Source, division: Division) -> tuple[Outside, ...]:
    least = task.spec.graph.min_segment
    small = {
        number: f"its segment has {size} {'node' if size == 1 else 'nodes'}, and --min-segment is {least}"
        for number, size in sorted(division.too_few.items())
    }
    names: dict[tuple[str, str], list[str]] = {}
    for number, reason in (*sorted(division.blocked.items()), *small.items()):
        node = source.nodes[number]
        names.setdefault((operator_of(node), reason), []).append(node.name or "")
    return tuple(Outside(operator=op, nodes=tuple(nodes), reason=why) for (op, why), nodes in names.items())


def _nothing_worth_an_engine(task: BuildTask, source: Source, division: Division) -> ModelError:
    lines = [f"- {group.describe()}" for group in _outside(task, source, division)]
    hint = "run the model in onnxruntime as it is"
    if largest := max(division.too_few.values(), default=0):
        hint += f", or try its largest segment with --min-segment {largest}"
    return ModelError("\n".join(["no segment is worth an engine:", *lines]), hint, code="no-segment")


def _added_up(repairs: Iterable[Repair]) -> tuple[Repair, ...]:
    sums: dict[tuple[str, str | None], Repair] = {}
    for repair in repairs:
        if before := sums.get((repair.name, repair.assumption)):
            nodes = tuple(dict.fromkeys((*before.nodes, *repair.nodes)))[:_NODES_NAMED]
            repair = before.model_copy(update={"count": before.count + repair.count, "nodes": nodes})
        sums[repair.name, repair.assumption] = repair
    return tuple(sums.values())
