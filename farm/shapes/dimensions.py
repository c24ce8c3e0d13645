"""What a model's signature says about its inputs' dimensions."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence

from farm.errors import InputError
from farm.records.profile import format_sizes
from farm.records.signature import Dimension, TensorSpec

MAX_SIZE = 2**63 - 1
MAX_COLLECTED_VALUES = 8  # without a model to ask, any integer input this small may be a shape tensor
MAX_SHAPE_TENSOR = 64  # TensorRT's limit, in elements

# Exporters write these for "dynamic". They do not say that two axes are equal.
_PLACEHOLDERS = {"?", "*", "-1", "none", "null", "unk", "unknown"}
_TERM = re.compile(r"(-?)(?:([0-9]{1,18})(?:\*|$))?(.*)", re.DOTALL)


def name_of(dimension: Dimension) -> str | None:
    return dimension if isinstance(dimension, str) and dimension.lower() not in _PLACEHOLDERS else None


def dimension_names(inputs: Iterable[TensorSpec]) -> list[str]:
    names = (name_of(dimension) for tensor in inputs for dimension in tensor.shape or ())
    return list(dict.fromkeys(name for name in names if name))


def terms_of(name: str) -> list[tuple[int, str]]:
    """A name such as `2*half + 1` or `past + seq` as factors and names. A number has the name ""."""
    terms = []
    for term in map(str.strip, name.replace(" - ", " + -").split("+")):
        sign, factor, rest = _TERM.fullmatch(term).groups()  # type: ignore[union-attr]
        terms.append((int(sign + (factor or "1")), rest))
    return terms


def size_of(dimension: Dimension, known: Mapping[str, int]) -> int | None:
    """A dimension's size, given those of named ones. A name may be a sum, as `past_length + 1` is."""
    if isinstance(dimension, int):
        return dimension
    name = name_of(dimension)
    if name is None or name in known:
        return None if name is None else known[name]
    sizes, terms = {**known, "": 1}, terms_of(name)
    if name.strip() and all(term in sizes for _, term in terms):
        size = sum(factor * sizes[term] for factor, term in terms)
        return size if size >= 0 else None
    return None


def needs_shape(tensor: TensorSpec) -> bool:
    return tensor.is_dynamic and tensor.dtype not in ("sequence", "map", "optional", "sparse_tensor")


def static_shape(tensor: TensorSpec) -> tuple[int, ...] | None:
    return None if tensor.is_dynamic else tuple(size for size in tensor.shape or () if isinstance(size, int))


def has_static_sizes(tensor: TensorSpec, shape: Sequence[int] | None) -> bool:
    """Whether a shape agrees with the model's rank and static sizes. One that was not given does."""
    if shape is None or tensor.shape is None:
        return True
    return len(shape) == len(tensor.shape) and all(
        size == fixed for size, fixed in zip(shape, tensor.shape, strict=True) if isinstance(fixed, int)
    )


def with_static_sizes(
    inputs: Iterable[TensorSpec], shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, tuple[int, ...]]:
    """The model's static sizes always win over a sample's."""
    return dict(shapes) | {
        tensor.name: tuple(
            fixed if isinstance(fixed, int) else size
            for size, fixed in zip(shapes[tensor.name], tensor.shape, strict=True)
        )
        for tensor in inputs
        if tensor.shape and tensor.name in shapes
    }


def dynamic_axes(tensor: TensorSpec) -> list[int]:
    return [axis for axis, size in enumerate(tensor.shape or ()) if not isinstance(size, int)]


def value_count(tensor: TensorSpec) -> int | None:
    """How many values the input has, if it is static and might be a shape tensor."""
    shape = static_shape(tensor)
    if shape is None or not tensor.dtype.startswith(("int", "uint")):
        return None
    return math.prod(shape) if 0 < math.prod(shape) <= MAX_SHAPE_TENSOR else None


def may_be_shape_tensor(tensor: TensorSpec) -> bool:
    """Only the parsed network knows for sure. A dynamic vector counts, as its length may get fixed."""
    if tensor.is_dynamic:
        return tensor.dtype.startswith(("int", "uint")) and len(tensor.shape or ()) <= 1
    return value_count(tensor) is not None


def rank_error(tensor: TensorSpec, sizes: Sequence[int], where: str) -> InputError:
    rank = len(tensor.shape or ())
    return InputError(
        f"{where}: {tensor.name} has rank {rank}, {tensor.describe_shape()}, "
        f"and {format_sizes(sizes)} has rank {len(sizes)}",
        "give one size for each axis, the batch axis included" if rank else f"write {tensor.name}:scalar",
    )
