"""What a build would do with a model: the first stages of the pipeline, run on this machine."""

from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from farm.errors import InputError, ModelError
from farm.frontends.catalog import FRONTENDS
from farm.frontends.environments import Environment
from farm.records.base import Record
from farm.records.budget import Quantization
from farm.records.padding import PaddedDimension
from farm.records.profile import Bounds, Profile
from farm.records.results import Failure, Repair
from farm.records.signature import Binding, TensorSpec
from farm.records.spec import BuildSpec, GraphOptions, VerifyOptions
from farm.settings import Settings
from farm.shapes.dimensions import may_be_shape_tensor
from farm.workers.build import BUILD
from farm.workers.convert import CONVERT
from farm.workers.convert.context import Context
from farm.workers.convert.diagnosis.causes import DATA_SIZE_FAULT, is_custom
from farm.workers.convert.diagnosis.report import BlockedError, Blocker
from farm.workers.convert.network import Network
from farm.workers.convert.parser import native_errors_hidden
from farm.workers.convert.repairs.tensors.data_sizes import data_sized_nodes
from farm.workers.fallback import build_bundle
from farm.workers.pad import PAD, pad, without_padding
from farm.workers.pipeline.driver import Pipeline
from farm.workers.pipeline.stage import Host
from farm.workers.pipeline.task import BuildTask, Conversion, Planned
from farm.workers.plan import PLAN, plan_profiles
from farm.workers.stages import STAGES
from farm.workers.verify import VERIFY

_TRIAL_SIZES = (8, 16, 32)


class Preview(Record):
    model: str
    target: str
    ok: bool = True
    built: bool = False  # whether the builder was tried too, and not only the parser
    inputs: tuple[TensorSpec, ...] = ()
    outputs: tuple[TensorSpec, ...] = ()
    bindings: tuple[Binding, ...] = ()
    profiles: tuple[Profile, ...] = ()
    padding: dict[str, PaddedDimension] = {}
    repairs: tuple[Repair, ...] = ()
    quantization: Quantization | None = None
    warnings: tuple[str, ...] = ()
    blockers: tuple[Blocker, ...] = ()
    errors: tuple[Failure, ...] = ()  # the blockers in words, and whatever else a submit would fail with


def local_task(
    spec: BuildSpec, model: Path, samples: tuple[Path, ...], scratch: Path, settings: Settings
) -> BuildTask:
    frontend = spec.model.frontend
    python = Environment(settings.frontends_folder, FRONTENDS[frontend]).require() if frontend else None
    unverified = spec.model_copy(update={"verify": VerifyOptions(mode="off")})
    if spec.graph.precision == "auto":  # only a job can time the others
        unverified = unverified.with_graph(precision="fp32")
    return BuildTask(unverified, model, samples, Path(mkdtemp(dir=scratch)), tuple(settings.plugins), python)


def preview(task: BuildTask, start: Preview, *, has_shapes: bool) -> Preview:
    """Fill in `start`. Without shapes no profile is planned, and the rest is still done."""
    pipeline = Pipeline(STAGES, task, Host())
    found: dict[str, Any] = {}
    errors = list(start.errors)

    def plan_if_possible(task: BuildTask, conversion: Conversion, network: Network) -> Planned:
        try:
            if has_shapes:
                return plan_profiles(task, conversion)
        except (InputError, ModelError) as error:
            errors.append(Failure.of(error))
        found["profiles"] = ()
        return Planned(_made_up(network))

    def pad_if_planned(task: BuildTask, conversion: Conversion, planned: Planned) -> Planned:
        return planned if "profiles" in found else pad(task, conversion, planned)

    pipeline.instead(PLAN, plan_if_possible)
    pipeline.instead(PAD, pad_if_planned)
    with redirect_stdout(None):  # a build prints its log
        try:
            try:
                pipeline.run(before=BUILD)
                found["built"] = _try_building(pipeline, is_planned="profiles" not in found)
            except BlockedError as error:
                found |= {"blockers": error.blockers, "repairs": error.repairs}
                if not task.spec.graph.fallback or any(is_custom(b.operator) for b in error.blockers):
                    raise
                found["warnings"] = tuple(f"left to onnxruntime: {b.describe()}" for b in error.blockers)
                if has_shapes:  # only building the segments tells which of them are worth an engine
                    without_padding(task)
                    with native_errors_hidden():
                        bundle = build_bundle(pipeline, error)
                    found |= {"built": True, "profiles": bundle.profiles, "repairs": bundle.repairs}
        except (InputError, ModelError) as error:
            if isinstance(error, InputError) and "blockers" not in found:
                raise
            errors.insert(0, Failure.of(error))
    found = {name: value for name, value in pipeline.result if name in Preview.model_fields} | found
    found |= {"warnings": start.warnings + found["warnings"], "errors": tuple(errors), "ok": not errors}
    return start.model_copy(update=found)


def preview_plan(task: BuildTask) -> Planned:
    """The converter and TensorRT's parser run only where they could change the answer."""
    spec, inputs = task.spec, task.spec.signature.inputs
    goes_beyond_samples = spec.shapes.headroom or spec.shapes.pad or spec.shapes.strategy == "implicit-batch"
    pipeline = Pipeline(STAGES, task, Host())
    with redirect_stdout(None):
        pipeline.run(before=CONVERT)
    warnings: tuple[str, ...] = ()
    if spec.graph != GraphOptions() or goes_beyond_samples or any(map(may_be_shape_tensor, inputs)):
        try:
            pipeline.run(before=PLAN)
        except (ModelError, InputError) as error:
            if isinstance(error, InputError) and error.code != "no-tensorrt":
                raise
            warnings = (
                "the model cannot be parsed here, so shape tensors are not known: `farm check` says why",
            )
        else:
            pipeline.run(before=BUILD)
            return pipeline[Planned]
    pipeline.put(Conversion(signature=spec.signature))
    pipeline.skip_to(PLAN)
    pipeline.run(before=BUILD)
    return replace(pipeline[Planned], warnings=warnings + pipeline[Planned].warnings)


def _may_fail_late(task: BuildTask, conversion: Conversion) -> bool:
    """The parser takes control flow and sizes from data on trust. Only the builder tells if they work."""
    context = Context(task, conversion.model_path(task))
    return bool(context.nodes("If", "Loop", "Scan", "LSTM", "GRU", "RNN") or data_sized_nodes(context))


def _try_building(pipeline: Pipeline, *, is_planned: bool) -> bool:
    conversion = pipeline[Conversion]
    if not _may_fail_late(pipeline[BuildTask], conversion) or (conversion.shape_tensors and not is_planned):
        return False
    pipeline.put(replace(pipeline[BuildTask], builds_apart=True))  # this is the user's own process
    try:
        with native_errors_hidden():
            pipeline.run(before=VERIFY)
    except BlockedError as error:
        # Other faults may come from the made-up shapes.
        if is_planned or DATA_SIZE_FAULT.search(str(error.rejection)):
            raise
        return False
    return True


def _made_up(network: Network) -> tuple[Profile, ...]:
    profile = {}
    for tensor in network.signature().inputs:
        if tensor.is_dynamic:
            low, usual, high = (
                tuple(
                    s if isinstance(s, int) else trial if axis else 1
                    for axis, s in enumerate(tensor.shape or ())
                )
                for trial in _TRIAL_SIZES
            )
            profile[tensor.name] = Bounds(kind="shape", min=low, opt=usual, max=high)
    return (profile,) if profile else ()
