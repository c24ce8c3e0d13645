"""Profiles that the user gives outright, by `--dim` and by `--min-shapes` and its kin."""

from collections.abc import Mapping, Sequence

from farm.errors import InputError, did_you_mean, listed
from farm.records.profile import CORNERS, Bounds, Profile, format_sizes
from farm.records.shape_request import Observation
from farm.records.signature import TensorSpec
from farm.shapes.dimensions import (
    MAX_SIZE,
    name_of,
    needs_shape,
    rank_error,
    size_of,
    static_shape,
    terms_of,
    value_count,
)
from farm.shapes.inputs import ModelInputs
from farm.shapes.strategies import MAX_PROFILES
from farm.shapes.suggestions import missing_shapes_error
from farm.shapes.syntax import Range, parse_dim_flag, parse_range, parse_shapes

Dims = Mapping[str, int | str | Sequence[int]] | Sequence[str] | str


class ShapeFlags:
    """The flags, read and checked against the model's inputs."""

    def __init__(self, model: ModelInputs, dims: Dims | None, texts: Mapping[str, Sequence[str]]) -> None:
        """`texts` has the values of each of --min-shapes, --opt-shapes, --max-shapes and --shapes."""
        self._model = model
        self._named: dict[str, Range] = {}
        self._axes: dict[tuple[str, int], Range] = {}
        self._values: dict[str, Bounds] = {}
        self._used: set[object] = set()
        for name, sizes in read_dims(dims).items():
            self._add_dim(name, sizes)
        self._given = [self._bounds(group) for group in _by_profile(texts)]

    def __bool__(self) -> bool:
        return bool(self._named or self._axes or self._values or any(self._given))

    def profiles(self, observations: Sequence[Observation]) -> tuple[Profile, ...]:
        """What the flags leave out is taken from axes of the same name, and then from the samples."""
        profiles = [self._complete(given, observations) for given in self._given or [{}]]
        for key in [*self._named, *self._axes]:
            if key not in self._used:
                label = key if isinstance(key, str) else f"{key[0]}.{key[1]}"
                raise InputError(
                    f"--dim {label} would have no effect: other flags give every axis that it names",
                    "give each dimension once",
                )
        return tuple(
            profile for index, profile in enumerate(profiles) if profile and profile not in profiles[:index]
        )

    def _add_dim(self, name: str, sizes: Range) -> None:
        model = self._model
        input_name, _, position = name.rpartition(".")
        if name in model.dimensions:
            self._named[name] = _valid_sizes(f"--dim {name}", sizes)
        elif name in model.by_name and value_count(model.by_name[name]) == 1:
            model.feed(name)
            self._values[name] = Bounds(kind="values", min=sizes[:1], opt=sizes[1:2], max=sizes[2:])
        elif input_name in model.by_name and position.removeprefix("-").isdecimal() and len(position) < 9:
            self._add_axis(model.feed(input_name), int(position), _valid_sizes(f"--dim {name}", sizes))
        elif model.ignore_unknown:
            model.unused[name] = None
        else:
            raise self._unknown_dim(name)

    def _add_axis(self, tensor: TensorSpec, axis: int, sizes: Range) -> None:
        flag = f"--dim {tensor.name}.{axis}"
        if tensor.shape is None:
            raise InputError(
                f"{flag}: the model does not give the rank of {tensor.name}",
                "give its whole shape with --min-shapes, --opt-shapes and --max-shapes, or pass --samples",
            )
        if not -len(tensor.shape) <= axis < len(tensor.shape):
            raise InputError(
                f"{flag}: {tensor.name} has rank {len(tensor.shape)}, {tensor.describe_shape()}",
                "axes are counted from 0",
            )
        if not isinstance(tensor.shape[axis], int):
            self._axes[tensor.name, axis % len(tensor.shape)] = sizes
        elif set(sizes) != {tensor.shape[axis]}:
            raise _static_error(flag, tensor, axis)

    def _unknown_dim(self, name: str) -> InputError:
        axes = {
            f"{tensor.name}.{axis}": name_of(size)
            for tensor in self._model.tensors
            for axis, size in enumerate(tensor.shape or ())
            if not isinstance(size, int)
        }
        labels = dict.fromkeys(named or position for position, named in axes.items())
        longer = [label for label in labels if label.lower().startswith(name.lower())]
        guess = f"did you mean {longer[0]}? " if longer else did_you_mean(name, [*labels, *axes])
        return InputError(
            f"--dim {name}: the model has no dynamic dimension of that name",
            f"{guess}its dynamic dimensions are {listed(labels)}"
            if labels
            else "it has none, so leave --dim out",
        )

    def _bounds(self, texts: Mapping[str, str]) -> dict[str, Bounds]:
        """One profile's flags, with each missing corner filled in as trtexec does."""
        parsed = {flag: self._by_input(parse_shapes(text, flag), flag) for flag, text in texts.items()}
        bounds = {}
        for name in dict.fromkeys(name for shapes in parsed.values() for name in shapes):
            given = {flag: shapes[name] for flag, shapes in parsed.items() if name in shapes}
            if (
                "--shapes" in given
                and given.setdefault("--opt-shapes", given["--shapes"]) != given["--shapes"]
            ):
                raise InputError(f"--shapes and --opt-shapes give {name} different shapes", "leave one out")
            if found := _checked(self._model.feed(name), given):
                bounds[name] = found
        return bounds

    def _by_input(self, shapes: Mapping[str, tuple[int, ...]], flag: str) -> dict[str, tuple[int, ...]]:
        found = {name: sizes for name, sizes in shapes.items() if name in self._model.by_name}
        for pattern, sizes in shapes.items():
            if pattern in self._model.by_name:
                continue
            head, star, tail = pattern.partition("*")
            names = [
                tensor.name
                for tensor in self._model.tensors
                if star and tensor.name.startswith(head) and tensor.name[len(head) :].endswith(tail)
            ]
            if not names:
                self._model.skip_or_refuse(pattern, flag)
            found = dict.fromkeys(names, sizes) | found
        return found

    def _complete(self, given: Mapping[str, Bounds], observations: Sequence[Observation]) -> Profile:
        tensors = self._model.tensors
        stated = self._stated_axes(given)
        named = self._sizes_by_name(stated)
        profile: dict[str, Bounds] = {}
        lacking: dict[str, list[int]] = {}
        for tensor in tensors:
            if bounds := given.get(tensor.name) or self._values.get(tensor.name):
                profile[tensor.name] = bounds
            elif needs_shape(tensor):
                ranges = self._ranges(tensor, stated, named, observations)
                if ranges is None or None in ranges:
                    lacking[tensor.name] = [axis for axis, found in enumerate(ranges or ()) if found is None]
                else:
                    low, opt, high = (tuple(found[i] for found in ranges if found) for i in range(3))
                    profile[tensor.name] = Bounds(kind="shape", min=low, opt=opt, max=high)
        if lacking:
            raise missing_shapes_error(lacking, tensors, self._model.signature.outputs)
        return profile

    def _stated_axes(self, given: Mapping[str, Bounds]) -> dict[tuple[str, int], Range]:
        stated = {key: sizes for key, sizes in self._axes.items() if key[0] not in given}
        self._used.update(stated)
        for name, bounds in given.items():
            if bounds.kind == "shape":
                corners = zip(bounds.min, bounds.opt, bounds.max, strict=True)
                stated |= {(name, axis): sizes for axis, sizes in enumerate(corners)}
        return stated

    def _sizes_by_name(self, stated: Mapping[tuple[str, int], Range]) -> list[dict[str, int]]:
        """For min, opt and max in turn, the size of each named dimension that some flag gives."""
        named = dict(self._named)
        for (input_name, axis), sizes in stated.items():
            shape = self._model.by_name[input_name].shape
            if shape and (name := name_of(shape[axis])):
                named.setdefault(name, sizes)
        return [{name: sizes[corner] for name, sizes in named.items()} for corner in range(3)]

    def _ranges(
        self,
        tensor: TensorSpec,
        stated: Mapping[tuple[str, int], Range],
        named: Sequence[Mapping[str, int]],
        observations: Sequence[Observation],
    ) -> list[Range | None] | None:
        seen = _seen_ranges(tensor.name, observations)
        if tensor.shape is None:
            return None if seen is None else [*seen]
        ranges: list[Range | None] = []
        for axis, dimension in enumerate(tensor.shape):
            low, opt, high = (size_of(dimension, sizes) for sizes in named)
            if (tensor.name, axis) in stated:
                ranges.append(stated[tensor.name, axis])
            elif low is None or opt is None or high is None:
                ranges.append(seen[axis] if seen else None)
            else:
                ranges.append((low, opt, high))
                self._used.update([dimension, *(term for _, term in terms_of(str(dimension)))])
        return ranges


def read_dims(dims: Dims | None) -> dict[str, Range]:
    if isinstance(dims, Mapping):
        return {name: parse_range(name, sizes) for name, sizes in dims.items()}
    ranges: dict[str, Range] = {}
    for name, sizes in map(parse_dim_flag, [dims] if isinstance(dims, str) else dims or ()):
        if ranges.setdefault(name, sizes) != sizes:
            raise InputError(
                f"--dim {name} is given twice",
                "for several profiles, repeat --min-shapes, --opt-shapes and --max-shapes",
            )
    return ranges


def _by_profile(texts: Mapping[str, Sequence[str]]) -> list[dict[str, str]]:
    """The Nth use of each flag belongs to the Nth profile."""
    used = {flag: values for flag, values in texts.items() if values}
    counts = {len(values) for values in used.values()}
    if len(counts) > 1:
        raise InputError(
            "the shape flags are repeated unevenly: "
            + ", ".join(f"{len(values)} of {flag}" for flag, values in used.items()),
            "give each flag once for every profile, with all of a profile's inputs in it: a:1x3,b:1x4",
        )
    if max(counts, default=0) > MAX_PROFILES:
        raise InputError(f"{max(counts)} profiles are given, and the limit is {MAX_PROFILES}", "give fewer")
    return [dict(zip(used, values, strict=True)) for values in zip(*used.values(), strict=True)]


def _checked(tensor: TensorSpec, given: Mapping[str, tuple[int, ...]]) -> Bounds | None:
    """None for a static input that is only given its own shape."""
    low, opt, high = (given.get(f"--{corner}-shapes") for corner in CORNERS)
    opt = next(sizes for sizes in (opt, high, low) if sizes is not None)
    low, high = opt if low is None else low, opt if high is None else high
    are_values = all(len(sizes) == value_count(tensor) for sizes in given.values())
    for flag, sizes in given.items() if not are_values else ():
        _check_shape(tensor, sizes, flag)
    if not len(low) == len(opt) == len(high):
        ranks = ", ".join(f"{flag} {format_sizes(sizes)}" for flag, sizes in given.items())
        raise InputError(
            f"{tensor.name} is given different ranks: {ranks}", "give it the same number of axes"
        )
    for (lower, below), (upper, above) in (
        (("min", low), ("max", high)),
        (("min", low), ("opt", opt)),
        (("opt", opt), ("max", high)),
    ):
        for axis in (axis for axis in range(len(opt)) if below[axis] > above[axis]):
            raise InputError(
                f"{tensor.name}: {lower} {format_sizes(below)} is above {upper} {format_sizes(above)} "
                f"on axis {axis}",
                "every axis needs min <= opt <= max",
            )
    if are_values or needs_shape(tensor):
        return Bounds(kind="values" if are_values else "shape", min=low, opt=opt, max=high)
    return None


def _check_shape(tensor: TensorSpec, sizes: tuple[int, ...], flag: str) -> None:
    _valid_sizes(f"{flag} {tensor.name}", (min(sizes, default=0), 0, max(sizes, default=0)))
    if tensor.shape is None or (static_shape(tensor), sizes) == ((), (1,)):
        return
    if len(sizes) != len(tensor.shape):
        raise rank_error(tensor, sizes, flag)
    for axis, (size, fixed) in enumerate(zip(sizes, tensor.shape, strict=True)):
        if isinstance(fixed, int) and size != fixed:
            raise _static_error(f"{flag} {tensor.name}:{format_sizes(sizes)}", tensor, axis)


def _valid_sizes(where: str, sizes: Range) -> Range:
    if min(sizes) < 0 or max(sizes) > MAX_SIZE:
        bad = min(sizes) if min(sizes) < 0 else max(sizes)
        raise InputError(
            f"{where}: {bad} is not a size", "give the smallest and largest sizes that you will run"
        )
    return sizes


def _static_error(where: str, tensor: TensorSpec, axis: int) -> InputError:
    return InputError(
        f"{where}: the model fixes axis {axis} of {tensor.name} at {(tensor.shape or ())[axis]}, "
        f"in {tensor.describe_shape()}",
        "keep that size, or export the model again with that axis dynamic",
    )


def _seen_ranges(name: str, observations: Sequence[Observation]) -> list[Range] | None:
    """Each axis's least and greatest size in the samples, with the commonest sample's as opt."""
    if not observations:
        return None
    commonest = max(observations, key=lambda seen: seen.count).shapes[name]
    columns = zip(*(seen.shapes[name] for seen in observations), strict=True)
    return [(min(column), opt, max(column)) for column, opt in zip(columns, commonest, strict=True)]
