"""The samples that are kept for verification: which, and in what form."""

import math
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from farm.errors import InputError
from farm.records.budget import MOST_SAMPLES
from farm.records.profile import Profile, first_fit
from farm.records.signature import TensorSpec
from farm.shapes.matching import DataSample

MAX_KEPT = 16  # or one for each profile, if there are more profiles
MAX_KEPT_BYTES = 256 << 20  # past this, only a profile that has no sample yet gets one
MAX_SPARE_BYTES = 1 << 30


def choose_kept(samples: Sequence[DataSample], profiles: Sequence[Profile]) -> list[DataSample]:
    """One sample for each profile, then those least like the ones chosen.

    A worker, which knows the model, may plan other profiles than these. The spread is there to cover those.
    """
    if not samples:
        return []
    chosen = list(
        {first_fit(profiles, s.shapes, s.values): i for i, s in reversed(list(enumerate(samples)))}.values()
    )
    places = _places(samples)
    distances = np.min([np.abs(places - places[index]).sum(axis=1) for index in chosen], axis=0)
    distances[chosen] = -1
    size = sum(_bytes(samples[index]) for index in chosen)
    while len(chosen) < min(MAX_KEPT, len(samples)):
        index = int(distances.argmax())
        size += _bytes(samples[index])
        if size > MAX_KEPT_BYTES:
            break
        chosen.append(index)
        distances = np.minimum(distances, np.abs(places - places[index]).sum(axis=1))
        distances[index] = -1
    return [samples[index] for index in sorted(chosen)]


def choose_spare(samples: Sequence[DataSample], kept: Sequence[DataSample]) -> list[DataSample]:
    """More samples to calibrate on and to measure a budget with, at even steps through the rest."""
    taken = set(map(id, kept))
    rest = [sample for sample in samples if id(sample) not in taken]
    fitting = MAX_SPARE_BYTES * len(rest) // max(sum(map(_bytes, rest)), 1)
    count = max(min(len(rest), MOST_SAMPLES - len(kept), fitting), 0)
    return [rest[number * len(rest) // count] for number in range(count)]


def write_sample(sample: DataSample, inputs: Sequence[TensorSpec], path: Path) -> None:
    def read(tensor: TensorSpec) -> tuple[str, Any]:
        array = _as_model_type(sample.arrays[tensor.name].load(), tensor, sample.where)
        return tensor.name, array.reshape(sample.shapes[tensor.name])

    write_arrays(map(read, inputs), path)


def write_arrays(arrays: Iterable[tuple[str, Any]], path: Path) -> None:
    """An .npz whose bytes depend on the data alone. `numpy.savez` cannot take an array named `file`."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays:
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as file:
                np.lib.format.write_array(file, np.asarray(array, order="C"), allow_pickle=False)


def _places(samples: Sequence[DataSample]) -> Any:
    """Each sample's sizes and values, scaled so that every axis spans 0 to 1."""
    rows = [
        {
            (kind, name, axis): size
            for kind, sizes in enumerate((sample.shapes, sample.values))
            for name, numbers in sizes.items()
            for axis, size in enumerate(numbers)
        }
        for sample in samples
    ]
    axes = sorted({axis for row in rows for axis in row})
    places = np.array([[row.get(axis, 0) for axis in axes] for row in rows], dtype=np.float64)
    return places / np.maximum(np.ptp(places, axis=0), 1)


def _bytes(sample: DataSample) -> int:
    return sum(math.prod(array.shape) * int(array.dtype.itemsize) for array in sample.arrays.values())


def _as_model_type(array: Any, tensor: TensorSpec, where: str) -> Any:
    """Types that .npy cannot name, such as bfloat16, are stored as the float32 that holds them exactly."""
    mismatch = InputError(
        f"{where}: {tensor.name} holds {array.dtype} data that the model's {tensor.dtype} cannot hold",
        f"save it as {tensor.dtype}",
    )
    if (tensor.dtype == "string") != (array.dtype.kind in "US") or array.dtype.hasobject or array.dtype.names:
        raise mismatch
    if tensor.dtype in ("string", "sequence", "map", "optional", "undefined"):
        return array
    import ml_dtypes

    is_numpy_type = not hasattr(ml_dtypes, tensor.dtype)
    dtype = np.dtype(tensor.dtype if is_numpy_type else getattr(ml_dtypes, tensor.dtype))
    if array.dtype.type is np.void:  # how numpy.save writes bfloat16
        if is_numpy_type or array.dtype.itemsize != dtype.itemsize:
            raise mismatch
        array = array.view(dtype)
    if array.dtype.kind == "c" and dtype.kind != "c":
        raise mismatch
    with np.errstate(all="ignore"):
        converted = array.astype(dtype, copy=False)
        if converted is not array:
            exact = dtype.kind in "iub"
            same = converted == array if exact else np.isfinite(converted) == np.isfinite(array)
            if not np.all(same):
                raise mismatch
    return converted if is_numpy_type else converted.astype(np.float32)
