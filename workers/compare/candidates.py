"""Put a candidate where the pipeline would have left it, and settle which roundings it is allowed."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import mkdtemp
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from farm.errors import FarmError, InputError, ModelError, listed
from farm.host.digests import hash_file
from farm.records.budget import QUANTIZED
from farm.records.manifest import ENGINE_FILE, Manifest, parsed_files
from farm.records.profile import Profile, counted_by_value
from farm.records.results import BuildResult
from farm.records.signature import Signature
from farm.records.spec import GraphOptions
from farm.runtime.bare_plans import read_plan
from farm.runtime.driver import require_driver
from farm.runtime.errors import CannotLoadError, NoGpuError
from farm.workers.compare.given import Given
from farm.workers.compare.references import Original
from farm.workers.convert.context import Context
from farm.workers.pipeline.task import BuildTask
from farm.workers.preview import preview_plan
from farm.workers.verify.arithmetic import Arithmetic, Precision, quantizer_steps
from farm.workers.verify.trial import Subject

if TYPE_CHECKING:
    from farm.runtime.cuda import Gpu

_HALVES: dict[Precision, ir.DataType] = {"bf16": ir.DataType.BFLOAT16, "fp16": ir.DataType.FLOAT16}
_QUANTIZERS = ("uantize", "QLinear", "Integer", "QAttention", "QGemm", "NBits")
_NO_GRAPH = "the folder lacks its converted graph, which `farm fetch --onnx` adds"


class NotRunError(FarmError):
    """The candidate may be right or wrong: this machine cannot tell."""


@dataclass(frozen=True)
class Opened:
    subject: Subject
    notes: tuple[str, ...]
    engine: BuildResult | None = None  # None for a graph. Its files are in the task's folder.
    samples_only: bool = False


def open_candidate(given: Given, model: Original, precision: Precision | None) -> Opened:
    if given.graph:
        notes = _differences(model, given.graph.signature)
        found, why = _own_precision(model, given.path)
        arithmetic, note = _allowed(precision, Arithmetic(found, is_foreign=True), why)
        profiles = _planned(model.task)
        return Opened(_graph_subject(model, given.path, profiles, arithmetic), (note, *notes))
    if given.manifest:
        return _open_fetched(given.path, given.manifest, model, precision)
    return _open_plan(given.path, model, precision)


def _graph_subject(
    model: Original, graph: Path, profiles: tuple[Profile, ...], arithmetic: Arithmetic, **fields: Any
) -> Subject:
    """The graph's half precision is emulated, whichever precision it is held to."""
    task, halves = model.task, _kinds(model.task, graph) & _HALVES.keys()
    own = task.spec.graph.model_copy(update={"precision": min(halves, default="model")})
    shape_tensors = counted_by_value(profiles)
    if arithmetic.precision == "int8":
        arithmetic = replace(arithmetic, steps=quantizer_steps(model.conversion.reference_path(task), graph))
    changes = {"model_file": str(graph), "shape_tensors": tuple(shape_tensors), **fields}
    return Subject(
        _with_spec(task, graph=own), model.conversion.model_copy(update=changes), profiles, arithmetic
    )


def _open_fetched(folder: Path, manifest: Manifest, model: Original, precision: Precision | None) -> Opened:
    ends = Signature(inputs=manifest.inputs, outputs=manifest.outputs)
    notes, graph = _differences(model, ends), _converted_graph(folder, manifest, model)
    options = manifest.graph
    if options.precision in QUANTIZED and "int8" in _kinds(
        model.task, model.conversion.reference_path(model.task)
    ):
        options = options.model_copy(update={"precision": "model"})  # the reference has the quantizers too
    task = _with_spec(model.task, target=manifest.target, graph=options, builder=manifest.builder)
    try:
        _open_gpu()
    except NoGpuError as error:
        if graph is None:
            lack = "a bundle has no single converted graph" if manifest.partition else _NO_GRAPH
            raise NotRunError(f"{error.message}, and {lack}") from error
        if not manifest.repairs and hash_file(graph) == hash_file(task.model):
            raise NotRunError(f"{error.message}, and the engine's graph is the reference itself") from error
        arithmetic, note = _allowed(precision, Arithmetic.of(task.spec, on_gpu=False), "as it was built")
        subject = _graph_subject(model, graph, manifest.profiles, arithmetic, bindings=manifest.bindings)
        return Opened(subject, (note, *notes, f"the engine was not run: {error.message}"))
    for item in (item for item in manifest.artifacts if item.kind in ("engine", "part")):
        # Kernels are written beside each engine, and onnxruntime follows no link to a part's weights.
        (task.folder / item.name).parent.mkdir(parents=True, exist_ok=True)
        if item.kind == "engine":
            (task.folder / item.name).symlink_to(folder / item.name)
        else:
            shutil.copyfile(folder / item.name, task.folder / item.name)
    arithmetic, note = _allowed(precision, Arithmetic.of(task.spec, on_gpu=True), "as it was built")
    return _engine(task, model, manifest, graph, arithmetic, (note, *notes))


def _open_plan(plan: Path, model: Original, precision: Precision | None) -> Opened:
    try:
        target, found = read_plan(plan, _open_gpu(), model.task.plugins)
    except CannotLoadError as error:
        raise NotRunError(error.message) from error
    notes = _differences(model, Signature(inputs=found.inputs, outputs=found.outputs))
    signature = model.conversion.signature
    varying = {tensor.name for tensor in (*signature.inputs, *found.inputs) if tensor.is_dynamic}
    profiles = [{n: b for n, b in p.items() if n in varying or b.kind == "values"} for p in found.profiles]
    # The runtime casts between the model's types and the engine's.
    declared = {t.name: t for t in signature.outputs if t.dtype != "undefined"}
    result = BuildResult(
        outputs=tuple(declared.get(tensor.name, tensor) for tensor in found.outputs),
        profiles=() if profiles == [{}] else tuple(profiles),
    )
    usual = Arithmetic("tf32", on_gpu=True, is_foreign=True)
    arithmetic, note = _allowed(precision, usual, "which is TensorRT's default")
    graph = GraphOptions.model_validate({"precision": precision if precision in _HALVES else "model"})
    builder = model.task.spec.builder.model_copy(update={"tf32": precision != "fp32"})
    task = _with_spec(model.task, target=str(target), graph=graph, builder=builder)
    (task.folder / ENGINE_FILE).symlink_to(plan)
    return _engine(task, model, result, None, arithmetic, (note, *notes))


def _engine(
    task: BuildTask,
    model: Original,
    result: BuildResult,
    graph: Path | None,
    arithmetic: Arithmetic,
    notes: tuple[str, ...],
) -> Opened:
    """It is fed all of the reference's inputs, and ignores those that it lacks."""
    own = {tensor.name: tensor for tensor in result.inputs}
    inputs = tuple(own.get(tensor.name, tensor) for tensor in model.conversion.signature.inputs)
    changes = {"model_file": graph and str(graph), "bindings": result.bindings}
    task = replace(task, plugins=task.plugins if task.target.flavour == "trt" else ())
    subject = Subject(task, model.conversion.model_copy(update=changes), result.profiles, arithmetic)
    return Opened(subject, notes, result.model_copy(update={"inputs": inputs}))


def _converted_graph(folder: Path, manifest: Manifest, model: Original) -> Path | None:
    """A file that an earlier job left in the folder will not do."""
    if manifest.partition:
        return None
    files = parsed_files(manifest.model, manifest.artifacts)
    for entry in (folder / next(iter(files)), model.task.model.absolute()):
        paths = [entry, *(entry.parent / name for name in list(files)[1:])]
        pairs = zip(paths, files.values(), strict=True)
        if all(path.is_file() and hash_file(path).sha256 == blob.sha256 for path, blob in pairs):
            return entry
    return None


def _differences(model: Original, candidate: Signature) -> tuple[str, ...]:
    """Notes on the inputs and outputs that only one has. The judge finds a missing output by itself."""
    reference = model.conversion.signature
    fed, taken = [t.name for t in reference.inputs], [t.name for t in candidate.inputs]
    if unknown := [name for name in taken if name not in fed]:
        raise InputError(
            f"the candidate needs the input(s) {listed(unknown)}, "
            f"and the reference has {listed(fed) or 'none'}",
            "inputs are matched by name: rename the candidate's, or check that the two are one model",
            code="different-inputs",
        )
    taken += [tensor.name for tensor in candidate.overridable]
    known = {tensor.name for tensor in reference.outputs}
    notes = [f"the candidate does not take the input {name}" for name in fed if name not in taken]
    if more := [tensor.name for tensor in candidate.outputs if tensor.name not in known]:
        notes.append(f"the reference lacks the candidate's output(s) {listed(more)}")
    return tuple(notes)


def _own_precision(model: Original, graph: Path) -> tuple[Precision, str]:
    """The reference's own half types and quantizers are allowed for anyway, and only where they are."""
    added = _kinds(model.task, graph) - _kinds(model.task, model.conversion.reference_path(model.task))
    if "int8" in added:
        return (
            "fp8" if "fp8" in added else "int8",
            "since the candidate is quantized and the reference is not",
        )
    for half in (half for half in _HALVES if half in added):
        return half, "since the candidate has that type and the reference has not"
    return "fp32", "since the candidate has no coarser type than the reference"


def _kinds(task: BuildTask, graph: Path) -> set[Precision]:
    with Context(task, graph) as context:
        found = {half for half, dtype in _HALVES.items() if context.may_have(dtype)}
        operators = {node.op_type for body in context.graphs_as_read for node in body.node}
        found |= {"fp8"} if context.may_have(ir.DataType.FLOAT8E4M3FN) else set()
    if any(part in operator for operator in operators for part in _QUANTIZERS):
        found.add("int8")
    return found


def _allowed(asked: Precision | None, found: Arithmetic, why: str) -> tuple[Arithmetic, str]:
    if asked:
        found = replace(found, precision=asked, hidden_tf32=found.on_gpu and asked == "fp32")
    return found, f"{found.precision} rounding is allowed for, {'as --precision asks' if asked else why}"


def _planned(task: BuildTask) -> tuple[Profile, ...]:
    try:
        return preview_plan(replace(task, folder=Path(mkdtemp(dir=task.folder)))).profiles
    except ModelError:
        if task.spec.shapes.profiles or not task.samples:
            raise
        return ()  # samples can be compared though no profile would hold them


def _with_spec(task: BuildTask, **changes: Any) -> BuildTask:
    return replace(task, spec=task.spec.model_copy(update=changes))


def _open_gpu() -> "Gpu":
    require_driver()
    from farm.runtime.cuda import open_gpu

    return open_gpu(0)
