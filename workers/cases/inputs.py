"""Generated inputs that a model accepts, learnt from its samples, its graph and its inputs' names."""

import math
import re
from collections.abc import Mapping, Sequence

import ml_dtypes  # noqa: F401  (teaches NumPy the name bfloat16)
import numpy as np

from farm.records.signature import TensorSpec
from farm.workers.graph.facts import GraphFacts, Shape
from farm.workers.graph.nodes import Array

_SETTING_SIZE = 8  # an input this small, of a fixed shape, is a setting such as a scale or a threshold
_MAX_COLUMNS = 16  # up to here, each place on a fixed last axis has a meaning and a range of its own
_POOL_SIZE = 65536
MASK = re.compile(r"mask", re.IGNORECASE)
_TRUE_MEANS_PADDING = re.compile(r"padding_?mask", re.IGNORECASE)
POSITIONS = re.compile(r"position|pos_?ids", re.IGNORECASE)
_LENGTHS = re.compile(r"len(gth)?s?($|[^a-z])", re.IGNORECASE)


class InputMaker:
    def __init__(
        self, inputs: Sequence[TensorSpec], samples: Sequence[Mapping[str, Array]], graph: GraphFacts
    ) -> None:
        self._inputs = inputs
        self._samples = samples
        self._graph = graph

    def make(self, shapes: Mapping[str, Shape], values: Mapping[str, Shape], seed: int) -> dict[str, Array]:
        """A feed of these shapes. `values` has those of the shape tensors."""
        random = np.random.default_rng(seed)
        feed = {}
        for tensor in self._inputs:
            shape = shapes[tensor.name]
            if tensor.name in values:
                array = np.reshape(values[tensor.name], shape)
            elif 0 in shape:
                array = np.empty(shape)
            else:
                array = self._fill(tensor, shapes, random)
            feed[tensor.name] = np.asarray(array, tensor.dtype, order="C")
        return feed

    def _fill(self, tensor: TensorSpec, shapes: Mapping[str, Shape], random: np.random.Generator) -> Array:
        shape, kind = shapes[tensor.name], np.dtype(tensor.dtype).kind
        seen = [sample[tensor.name] for sample in self._samples if np.size(sample.get(tensor.name, ()))]
        if kind in "iu" and (positions := self._indices(tensor, shapes, seen, random)) is not None:
            return positions
        if kind in "iu" and (limit := self._length_limit(tensor, shapes)) is not None:
            return _lengths(math.prod(shape), limit, random).reshape(shape)
        if shape and MASK.search(tensor.name) and (mask := _mask(tensor, shape, seen, random)) is not None:
            return mask
        if seen and not tensor.is_dynamic and math.prod(shape) <= _SETTING_SIZE:
            return seen[random.integers(len(seen))]
        if kind in "iu" and shape and _counts_up(tensor, seen):
            return np.broadcast_to(np.arange(shape[-1]), shape)
        if len(shape) > 1 and self._graph.is_inverted(tensor.name):  # so that none is singular
            return np.asarray(random.uniform(-1, 1, shape) + np.eye(shape[-2], shape[-1]) * (shape[-1] + 1))
        if seen:
            return _like(tensor, shape, seen, random)
        positive = self._graph.needs_positive(tensor.name)
        if kind == "b":
            return np.asarray(random.random(shape) < 0.5)
        if kind in "iu" and np.dtype(tensor.dtype).itemsize <= 2 and not positive:  # pixels or sound
            limits = np.iinfo(tensor.dtype)
            return random.integers(limits.min, limits.max, shape, endpoint=True)
        if kind in "iu":  # 0 and 1 are in nearly every table
            return random.integers(int(positive), int(positive) + 2, shape)
        if positive:
            return random.uniform(0.5, 1.5, shape)
        return random.standard_normal(shape, np.float32)

    def _indices(
        self, tensor: TensorSpec, shapes: Mapping[str, Shape], seen: list[Array], random: np.random.Generator
    ) -> Array | None:
        """Positions inside every table that the input looks into."""
        shape, uses = shapes[tensor.name], self._graph.index_uses(tensor.name)
        limits = []
        for use in uses:
            table = self._graph.shape_of(use.table, shapes) or ()
            if use.axis is None and shape and len(table) >= shape[-1] and all(table[: shape[-1]]):
                extent = [size or 1 for size in table[: shape[-1]]]
                flat = _draw(math.prod(extent), math.prod(shape[:-1]), use.distinct, random)
                return np.stack(np.unravel_index(flat, extent), axis=-1).reshape(shape)
            if use.axis is not None and -len(table) <= use.axis < len(table) and (size := table[use.axis]):
                limits.append(size)
                if use.distinct and len(shape) == len(table) and shape[use.axis] <= size:
                    order = random.random((*np.delete(shape, use.axis), size)).argsort()
                    return np.moveaxis(order[..., : shape[use.axis]], -1, use.axis)
        if not limits:
            return None
        limit = min(*limits, np.iinfo(tensor.dtype).max + 1)
        if shape and _counts_up(tensor, seen):
            return np.broadcast_to(np.arange(shape[-1]) % limit, shape)
        if seen:  # real ids keep the model among the activations that it was trained for
            return _like(tensor, shape, seen, random).astype(np.int64) % limit
        return random.integers(0, limit, shape)

    def _length_limit(self, tensor: TensorSpec, shapes: Mapping[str, Shape]) -> int | None:
        """For an input that holds the lengths of sequences: the size of their axis."""
        if not _LENGTHS.search(tensor.name) or len(shapes[tensor.name]) > 1:
            return None
        axes = [
            (other.name, axis)
            for other in self._inputs
            for axis, size in enumerate(other.shape or ())
            if len(other.shape or ()) > 1 and not isinstance(size, int) and size not in (tensor.shape or ())
        ]
        samples = [sample for sample in self._samples if np.size(sample.get(tensor.name, ()))]
        holding = [
            shapes[name][axis]
            for name, axis in sorted(axes, key=lambda place: place[1] == 0)  # the batch comes last
            if all(name in s and s[tensor.name].max() <= s[name].shape[axis] for s in samples)
        ]
        return holding[0] if holding else None


def _counts_up(tensor: TensorSpec, seen: list[Array]) -> bool:
    rows = [array for array in seen if array.ndim and array.shape[-1] > 2]
    if not rows:
        return bool(POSITIONS.search(tensor.name))
    return all((np.diff(array) == 1).all() for array in rows)


def _lengths(count: int, limit: int, random: np.random.Generator) -> Array:
    """The first is full, as in a batch padded to its longest member; none is empty."""
    lengths = random.integers((limit + 1) // 2, limit, count, endpoint=True)
    lengths[0] = limit
    return lengths


def _mask(tensor: TensorSpec, shape: Shape, seen: list[Array], random: np.random.Generator) -> Array | None:
    """Each row keeps its start and pads its end. None if the samples show that this is no such mask."""
    keep, pad = (0, 1) if _TRUE_MEANS_PADDING.search(tensor.name) else (1, 0)
    if seen:
        levels = np.unique(_pool(seen, 1))
        if len(levels) > 2:
            return None
        # Whichever side is padded, the longest row is kept whole; an additive mask keeps with 0.
        if levels.min() < 0 or not levels.any():
            keep, pad = levels.max(), levels.min()
        elif len(levels) == 1:
            keep, pad = levels[0], 0
        else:
            low, high = levels
            keep, pad = (high, low) if keep else (low, high)
    lengths = _lengths(shape[0] if len(shape) > 1 else 1, shape[-1], random)
    kept = np.arange(shape[-1]) < lengths.reshape(-1, *[1] * (len(shape) - 1))
    return np.broadcast_to(np.where(kept, keep, pad), shape)


def _like(tensor: TensorSpec, shape: Shape, seen: list[Array], random: np.random.Generator) -> Array:
    """Values spread as the samples' are."""
    last = tensor.shape[-1] if tensor.shape and len(tensor.shape) > 1 else None
    columns = last if isinstance(last, int) and last <= _MAX_COLUMNS else 1
    rows = math.prod(shape) // columns
    drawn = []
    for pool in _pool(seen, columns).T:
        finite = np.sort(pool[np.isfinite(pool)]) if pool.dtype.kind == "f" else pool[:0]
        if (finite != np.round(finite)).any():  # between the samples' values, so that no two tie
            drawn.append(np.interp(random.random(rows) * (len(finite) - 1), np.arange(len(finite)), finite))
        else:
            drawn.append(random.choice(pool, rows))
    return np.stack(drawn, axis=-1).reshape(shape)


def _pool(seen: list[Array], columns: int) -> Array:
    tables = [array.reshape(-1, columns) for array in seen]
    pool = np.concatenate([table[:: len(table) // _POOL_SIZE | 1] for table in tables])
    return pool if pool.dtype.kind in "iub" else pool.astype(np.float64)


def _draw(limit: int, count: int, distinct: bool, random: np.random.Generator) -> Array:
    return random.choice(limit, count, replace=not distinct or count > limit)
