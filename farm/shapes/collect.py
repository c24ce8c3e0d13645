"""Gather all that the user said of a model's shapes into one checked request."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from farm.errors import FarmError, InputError, did_you_mean, listed
from farm.records.profile import Profile, first_fit
from farm.records.shape_request import AUTO, Observation, ShapeRequest
from farm.records.signature import Signature, TensorSpec
from farm.shapes.dimensions import (
    dynamic_axes,
    has_static_sizes,
    name_of,
    needs_shape,
)
from farm.shapes.flags import Dims, ShapeFlags
from farm.shapes.inputs import ModelInputs
from farm.shapes.matching import DataSample, Matcher, Tally, require_sizes
from farm.shapes.planner import plan
from farm.shapes.readers import Sample, read_sample
from farm.shapes.strategies import MAX_PROFILES, check_profile_count, strategy_named
from farm.shapes.suggestions import missing_shapes_error

MAX_HEADROOM = 10


@dataclass(frozen=True)
class Collected:
    signature: Signature
    request: ShapeRequest
    kept: tuple[DataSample, ...] = ()
    unused: tuple[str, ...] = ()  # names that this model lacks, with `ignore_unknown`
    warnings: tuple[str, ...] = ()  # about the files; the planner gives its own about the shapes
    left_out: tuple[Observation, ...] = ()  # a shape set's requests that are not this model's
    spare: int = 0  # so many at the end of `kept` are not for verification, but for a budget

    def write_kept(self, folder: Path) -> list[Path]:
        """Write the samples kept for verification as .npz files by input name, in the model's types."""
        if not self.kept:
            return []
        from farm.shapes.kept import write_sample

        folder.mkdir(parents=True, exist_ok=True)
        paths = [folder / f"{index}.npz" for index in range(len(self.kept))]
        for sample, path in zip(self.kept, paths, strict=True):
            write_sample(sample, self.signature.inputs, path)
        return paths


def collect_shapes(
    signature: Signature,
    *,
    dims: Dims | None = None,
    min_shapes: str | Sequence[str] | None = (),
    opt_shapes: str | Sequence[str] | None = (),
    max_shapes: str | Sequence[str] | None = (),
    shapes: str | Sequence[str] | None = (),
    samples: Sample | Iterable[Sample] | None = (),
    observations: Iterable[Observation] = (),
    strategy: str | None = None,
    max_profiles: int | None = None,
    headroom: float | None = None,
    frozen: Iterable[str] = (),
    ignore_unknown: bool = False,
    pad: Sequence[str] = (),
    has_budget: bool = False,
) -> Collected:
    """Raises InputError for every fault that can be known without TensorRT."""
    options = _plan_options(strategy, max_profiles, headroom)
    model = ModelInputs(signature, frozen, ignore_unknown)
    texts = {
        "--min-shapes": min_shapes,
        "--opt-shapes": opt_shapes,
        "--max-shapes": max_shapes,
        "--shapes": shapes,
    }
    flags = ShapeFlags(
        model, dims, {flag: [text] if isinstance(text, str) else text or () for flag, text in texts.items()}
    )
    matcher = _match(model, samples, observations)
    warnings = matcher.warnings + matcher.leave_out_unmatched()
    seen = matcher.tally.observations()
    _require_same_inputs(model.tensors, seen)
    profiles = flags.profiles(seen) if flags else ()
    if not profiles and not seen:
        _require_static(model.signature)
    if pad := _padded(model, pad, options.get("strategy")):
        options["pad"] = pad
        if max_profiles:
            options["max_padded_profiles"] = max_profiles
    is_auto = strategy is not None and strategy_named(strategy) == "auto"
    if profiles and (pad or (seen and is_auto)) and not options.keys() & {"strategy", "headroom"}:
        options["are_bounds"] = True
    elif options and (profiles or not seen):
        raise _no_effect(next(iter(options)), profiles_given=bool(profiles))
    request = ShapeRequest.model_validate({"profiles": profiles, "observations": seen, **options})
    dynamic = [tensor.name for tensor in model.tensors if needs_shape(tensor)]
    check_profile_count(request.strategy, len({tuple(row.shapes[name] for name in dynamic) for row in seen}))
    kept = _kept(matcher.data, model.tensors, request)
    spare = _spare(matcher.data, model.tensors, request, kept) if has_budget else ()
    return Collected(
        model.signature,
        request,
        kept + spare,
        tuple(model.unused),
        tuple(warnings),
        tuple(matcher.unmatched),
        len(spare),
    )


def read_traffic(
    signature: Signature | None,
    samples: Sequence[Sample] = (),
    observations: Iterable[Observation] = (),
    frozen: Iterable[str] = (),
) -> tuple[tuple[Observation, ...], list[str]]:
    """Distinct requests and warnings, with nothing planned.

    With a signature they go by its inputs, but for a shape set's unmatched ones, which come last as they are.
    """
    if signature is not None:
        matcher = _match(ModelInputs(signature, frozen), samples, observations)
        return (*matcher.tally.observations(), *matcher.unmatched), matcher.warnings
    tally = Tally()
    for sample in samples:
        for entry in read_sample(sample, None):
            # A table's cell may hold a shape tensor's values, and those can be negative.
            for name in entry.shapes if entry.others != "warn" else ():
                require_sizes(entry, name, entry.shapes[name])
            tally.add(entry.shapes, entry.values, entry.count, entry.where)
    return tally.observations(), []


def _match(
    model: ModelInputs, samples: Sample | Iterable[Sample] | None, observations: Iterable[Observation]
) -> Matcher:
    matcher = Matcher(model)
    several = [samples] if isinstance(samples, str | os.PathLike | Mapping) else samples
    for position, sample in enumerate(() if several is None else several):
        matcher.add(read_sample(sample, model, position))
    matcher.add_shape_set(observations)
    return matcher


def _plan_options(
    strategy: str | None, max_profiles: int | None, headroom: float | None
) -> dict[str, object]:
    """The options that were given, checked."""
    strategy = None if strategy is None else strategy_named(strategy)
    if max_profiles is not None and not (isinstance(max_profiles, int) and 1 <= max_profiles <= MAX_PROFILES):
        raise InputError(f"--max-profiles {max_profiles} is out of range", f"give 1 to {MAX_PROFILES}")
    if headroom is not None and not (isinstance(headroom, int | float) and 0 <= headroom <= MAX_HEADROOM):
        raise InputError(
            f"--headroom {headroom} is out of range",
            f"give a fraction from 0 to {MAX_HEADROOM}: 0.25 allows sizes a quarter larger than any seen",
        )
    tuning = {"max_profiles": max_profiles, "headroom": headroom or None}
    given: dict[str, object] = {name: value for name, value in tuning.items() if value is not None}
    if given and strategy not in (None, "auto"):
        raise InputError(
            f"{_flag(next(iter(given)))} has no effect with --strategy {strategy}",
            "leave it out, or use --strategy auto",
        )
    return given if strategy in (None, "auto") else {"strategy": strategy}


def _padded(model: ModelInputs, names: Sequence[str], strategy: object) -> tuple[str, ...]:
    """Each as `--dim` names it. An axis that has a name stands for all axes of that name."""
    if names and strategy:
        raise InputError(f"--pad has no effect with --strategy {strategy}", "leave --strategy out")
    axes = {
        f"{tensor.name}.{axis}": name_of((tensor.shape or ())[axis])
        for tensor in model.tensors
        for axis in dynamic_axes(tensor)
    }
    known = {label: label for label in axes.values() if label} | {p: name or p for p, name in axes.items()}
    labels, found = list(dict.fromkeys(known.values())), set()
    for name in names:
        if name.lower() == AUTO and name not in known:
            found.add(AUTO)
        elif name in known:
            found.add(known[name])
        elif model.ignore_unknown:
            model.unused[name] = None
        else:
            raise InputError(
                f"--pad {name}: the model has no dynamic dimension of that name",
                f"{did_you_mean(name, known)}give auto, or one of {listed(labels)}"
                if labels
                else "it has none, so leave --pad out",
            )
    if found and not any(map(needs_shape, model.tensors)):
        if model.ignore_unknown:
            return ()
        raise InputError("--pad has no effect, since the model has no dynamic dimension", "leave it out")
    return tuple(sorted(found))


def _flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def _no_effect(option: str, profiles_given: bool) -> InputError:
    if profiles_given:
        return InputError(
            f"{_flag(option)} has no effect when the profiles are given outright",
            "add --strategy auto, and traffic with --samples or --shape-set; or leave it out"
            if option == "max_profiles"
            else "leave it out, or let the samples decide: leave out --dim and the flags that give shapes",
        )
    return InputError(
        f"{_flag(option)} has no effect without samples", "add --samples or --shape-set, or leave it out"
    )


def _require_static(signature: Signature) -> None:
    if lacking := {tensor.name: dynamic_axes(tensor) for tensor in signature.inputs if needs_shape(tensor)}:
        raise missing_shapes_error(lacking, signature.inputs, signature.outputs)


def _require_same_inputs(tensors: Sequence[TensorSpec], seen: Sequence[Observation]) -> None:
    """A weight that one sample overrides becomes an input, whose shape the other samples then lack."""
    for tensor in filter(needs_shape, tensors):
        if not all(tensor.name in row.shapes for row in seen):
            raise InputError(
                f"only some samples have {tensor.name}, which is a weight unless it is fed",
                "give it in every sample, or in none",
            )


def _kept(
    samples: Sequence[DataSample], tensors: Sequence[TensorSpec], request: ShapeRequest
) -> tuple[DataSample, ...]:
    if not samples:
        return ()
    from farm.shapes.kept import choose_kept

    profiles: Sequence[Profile] = request.profiles
    usable = [sample for sample in samples if _can_run(sample, tensors, profiles)]
    if not profiles and len(usable) > 1:
        try:
            profiles = plan(tensors, request).profiles
        except FarmError:  # the worker, which knows the shape tensors, has the last word
            profiles = ()
    return tuple(choose_kept(usable, profiles))


def _spare(
    samples: Sequence[DataSample],
    tensors: Sequence[TensorSpec],
    request: ShapeRequest,
    kept: Sequence[DataSample],
) -> tuple[DataSample, ...]:
    from farm.shapes.kept import choose_spare

    return tuple(choose_spare([own for own in samples if _can_run(own, tensors, request.profiles)], kept))


def _can_run(sample: DataSample, tensors: Sequence[TensorSpec], profiles: Sequence[Profile]) -> bool:
    if not all(t.name in sample.arrays and has_static_sizes(t, sample.shapes[t.name]) for t in tensors):
        return False
    # Numbers that equal a static input's own shape were most likely not meant as its values.
    meant = [
        {
            name: bounds
            for name, bounds in profile.items()
            if not bounds.min == bounds.max == sample.shapes[name]
        }
        for profile in profiles
    ]
    return first_fit(meant, sample.shapes, sample.values) is not None
