"""`farm check`."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from farm.cli import options
from farm.cli.job_views import budget_rows, plan_rows, show_rows, tensor_rows
from farm.cli.output import print_error, print_json, say
from farm.cli.submit import by_precision, request_options, tell
from farm.errors import InputError
from farm.models.source import LocalModel
from farm.records.request import Request
from farm.records.results import Failure
from farm.records.shape_request import Observation
from farm.records.spec import BuildSpec, StoredModel
from farm.records.targets import Target
from farm.settings import Settings
from farm.submit.preparation import Preparer

if TYPE_CHECKING:
    from farm.workers.preview import Preview


def check(
    context: typer.Context,
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help=options.MODEL_HELP)],
    dims: options.Dims = None,
    min_shapes: options.MinShapes = None,
    opt_shapes: options.OptShapes = None,
    max_shapes: options.MaxShapes = None,
    shapes: options.Shapes = None,
    samples: options.Samples = None,
    shape_set: options.ShapeSet = None,
    strategy: options.Strategy = None,
    max_profiles: options.MaxProfiles = None,
    headroom: options.Headroom = None,
    targets: options.Targets = None,
    signature: options.SignatureName = None,
    task: options.Task = None,
    part: options.Part = None,
    preprocessor: options.Preprocessor = None,
    column: options.Column = None,
    precision: options.Precision = None,
    budget: options.Budget = None,
    outputs: options.Outputs = None,
    freeze: options.Freeze = None,
    fallback: options.Fallback = False,
    min_segment: options.MinSegment = None,
    as_json: options.Json = False,
    pad: options.Pad = None,
    io_precision: options.IoPrecision = None,
) -> None:
    """Say what a submit would do, and all that stands in its way. Nothing is queued."""
    settings, flags = Settings.load(), request_options(context)
    requests = [
        Request.of({"model": model, "target": target or None, **own})
        for model in dict.fromkeys(models)
        for own in by_precision(model, flags)
        for target in dict.fromkeys(targets or [""])
    ]
    previews = []
    for request in requests:
        with (
            tempfile.TemporaryDirectory(prefix="farm-") as folder,
            Preparer(settings, Path(folder), read_shape_set, tell) as preparer,
        ):
            parts = preparer.split(request)
            for one in parts:
                shares_flags = len(set(models)) > 1 or len(parts) > 1
                previews.append(_preview(settings, preparer, one, Path(folder), shares_flags=shares_flags))
                if not as_json:
                    _show(previews[-1], is_first=len(previews) == 1)
    if as_json:
        print_json(previews)
    if not all(found.ok for found in previews):
        raise typer.Exit(1)


def _preview(
    settings: Settings, preparer: Preparer, request: Request, folder: Path, *, shares_flags: bool
) -> "Preview":
    from farm.workers.preview import Preview, local_task, preview

    errors: list[Failure] = []
    warnings: list[str] = []
    samples: tuple[Path, ...] = ()
    try:
        prepared = preparer.prepare(request, ignore_unknown_names=shares_flags)
        spec, path, samples = prepared.spec, prepared.model.path, prepared.samples
        warnings += prepared.warnings
    except InputError as error:
        if error.code != "no-shapes":
            raise
        errors.append(Failure.of(error))
        model = preparer.read_model(request)
        path = model.path
        spec = _without_shapes(request, model, Target.parse(request.target or settings.target or "rtx"))
    asked = spec.target
    if spec.parsed_target.flavour == "trt" and not _has_tensorrt(settings):
        spec = spec.model_copy(update={"target": "rtx"})
        warnings.append(f"{asked} cannot be built here, so the model was checked for rtx, which lacks more")
    if request.precision == "auto":
        warnings.append("--precision auto is decided by a job on a GPU, so the model was checked in fp32")
    model_name = f"{request.model} ({request.part})" if request.part else request.model
    model_name += f" in {request.precision}" if request.name else ""  # one of several precisions
    start = Preview(model=model_name, target=asked, warnings=tuple(warnings), errors=tuple(errors))
    return preview(local_task(spec, path, samples, folder, settings), start, has_shapes=not errors)


def _without_shapes(request: Request, model: LocalModel, target: Target) -> BuildSpec:
    return BuildSpec(
        model=StoredModel(entry=model.path.name, files={}, frontend=model.frontend, signature=model.chosen),
        signature=model.signature,
        target=str(target),
        graph=request.graph_options(),
    )


def _has_tensorrt(settings: Settings) -> bool:
    from farm.host.machine import local_capabilities

    return any(target.flavour == "trt" for target in local_capabilities(settings).targets())


def read_shape_set(name: str) -> Sequence[Observation]:
    from farm.client import Farm

    return Farm().shape_sets.read(name)


def _show(found: "Preview", *, is_first: bool) -> None:
    verdict = "nothing stands in the way" if found.ok else "cannot be built as asked"
    heading = f"{found.model} for {found.target}: {verdict}"
    say(heading if is_first else f"\n{heading}", style="green" if found.ok else "red")
    show_rows(_rows(found))
    for warning in found.warnings:
        say(f"warning: {warning}", style="yellow")
    for error in found.errors:
        print_error(error, stderr=False)


def _rows(found: "Preview") -> Iterator[tuple[str, str]]:
    bindings = {(binding.role, binding.name): binding for binding in found.bindings}
    for role, tensors in (("input", found.inputs), ("output", found.outputs)):
        texts = {}
        for tensor in tensors:
            bound = bindings.get((role, tensor.name))
            change = f" (in the engine: {bound.engine_name} {bound.engine_dtype})" if bound else ""
            texts[tensor.name] = f"{tensor.dtype} {tensor.describe_shape()}{change}"
        yield from tensor_rows(role, texts)
    yield from plan_rows(found.profiles, found.repairs, padding=found.padding, inputs=found.inputs)
    yield from budget_rows(found.quantization)
    if found.ok:
        yield (
            "tried",
            "TensorRT's parser and builder" if found.built else "TensorRT's parser; a submit builds",
        )
