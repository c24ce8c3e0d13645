"""Plan a build's profiles, and check them against the model."""

from collections.abc import Sequence
from pathlib import Path

from farm.errors import ModelError
from farm.models.onnx_file import open_model, signature_of
from farm.records.profile import Profile, format_sizes
from farm.records.shape_request import ShapeRequest
from farm.records.signature import TensorSpec
from farm.shapes.dimensions import has_static_sizes, name_of
from farm.shapes.planner import plan
from farm.workers.graph.propagation import Propagation
from farm.workers.pipeline.stage import Stage
from farm.workers.pipeline.task import BuildTask, Conversion, Planned


def plan_profiles(task: BuildTask, conversion: Conversion) -> Planned:
    """Names are the user's. Raises a FarmError for a profile that the model cannot run."""
    inputs, shape_tensors = conversion.signature.inputs, frozenset(conversion.shape_tensors)
    require_a_fitting_sample(inputs, task.spec.shapes)
    planned = plan(
        inputs, task.spec.shapes, shape_tensors, Propagation(conversion.reference_path(task), inputs)
    )
    if any(_disagreement(inputs, profile) for profile in planned.profiles):
        _require_separate_names(conversion.model_path(task), conversion, planned.profiles)
    return Planned(planned.profiles, planned.warnings)


PLAN = Stage("plan", plan_profiles)


def require_a_fitting_sample(inputs: Sequence[TensorSpec], request: ShapeRequest) -> None:
    """The model's static sizes win over a sample's. If they do so in every sample, the engine fits none."""
    misfits = [
        next(
            ((t, seen.shapes[t.name]) for t in inputs if not has_static_sizes(t, seen.shapes.get(t.name))),
            None,
        )
        for seen in request.observations
    ]
    if not request.profiles and misfits and all(misfits):
        tensor, shape = next(filter(None, misfits))
        raise ModelError(
            f"the engine would fit none of the samples: the first has {tensor.name} {format_sizes(shape)}, "
            f"and the model fixes it as {tensor.describe_shape()}",
            "export the model with that dimension dynamic, or give samples of the model's sizes",
            code="bad-profile",
        )


def _require_separate_names(model: Path, conversion: Conversion, profiles: Sequence[Profile]) -> None:
    """TensorRT takes axes of one name to be equal. The converter renames those that it saw differ."""
    names = {theirs: ours for ours, theirs in conversion.engine_names("input").items()}
    parsed = [
        tensor.model_copy(update={"name": names.get(tensor.name, tensor.name)})
        for tensor in signature_of(open_model(model)).inputs
    ]
    for profile in profiles:
        if disagreement := _disagreement(parsed, profile):
            raise ModelError(disagreement, "give them one range, as --dim does", code="bad-profile")


def _disagreement(inputs: Sequence[TensorSpec], profile: Profile) -> str | None:
    first: dict[str, tuple[str, str]] = {}
    for tensor in inputs:
        bounds = profile.get(tensor.name)
        for axis, dimension in enumerate(tensor.shape or ()):
            if bounds and bounds.kind == "shape" and (name := name_of(dimension)):
                sizes = f"{bounds.min[axis]}:{bounds.opt[axis]}:{bounds.max[axis]}"
                other, expected = first.setdefault(name, (tensor.name, sizes))
                if sizes != expected:
                    return f"the dimension {name} is {expected} in {other} and {sizes} in {tensor.name}"
    return None
