"""Run files of inputs through an engine, and write each one's outputs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name bfloat16)
import numpy as np
from numpy.typing import NDArray

from farm.errors import InputError
from farm.records.signature import Signature, TensorSpec
from farm.shapes.inputs import ModelInputs
from farm.shapes.kept import write_arrays
from farm.shapes.matching import DataSample, Matcher
from farm.shapes.readers import read_sample


def find_samples(signature: Signature, paths: Sequence[Path]) -> list[DataSample]:
    """Every request in the files, in order. Their data is not loaded yet."""
    model = ModelInputs(signature)
    matcher = Matcher(model)
    for path in paths:
        found = len(matcher.data)
        matcher.add(read_sample(path, model))
        if len(matcher.data) == found:
            raise InputError(
                f"{path} has shapes and no data, so it cannot be run",
                "pass .npz or .npy files, ONNX test data or Polygraphy's JSON; `farm bench` needs no data",
            )
    return matcher.data


def load_feed(sample: DataSample, inputs: Sequence[TensorSpec]) -> dict[str, NDArray[Any]]:
    feed = {}
    for tensor in inputs:
        array = sample.arrays[tensor.name].load()
        dtype = np.dtype("str" if tensor.dtype == "string" else tensor.dtype)
        if array.dtype.type is np.void and dtype.kind == "V" and array.itemsize == dtype.itemsize:
            array = array.view(dtype)  # NumPy saves bfloat16 as bare bytes
        feed[tensor.name] = array.reshape(sample.shapes[tensor.name])
    return feed


def output_names(samples: Sequence[DataSample]) -> list[str]:
    """Each sample's own file name if that tells them apart, and otherwise its number."""
    paths = [Path(sample.where) for sample in samples]
    stems = [path.stem if path.is_file() else path.name for path in paths]
    if all(path.exists() for path in paths) and all(stems) and len(set(map(str.lower, stems))) == len(stems):
        return [f"{stem}.npz" for stem in stems]
    return [f"{number}.npz" for number in range(len(samples))]


def write_outputs(outputs: Mapping[str, NDArray[Any]], path: Path) -> None:
    """An .npz by output name. It cannot name bfloat16 or float8, so those are widened to float32."""
    write_arrays(((name, _storable(array)) for name, array in outputs.items()), path)


def _storable(array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype.kind in "OU":
        return array.astype(str)
    return array if array.dtype.isbuiltin == 1 else array.astype(np.float32)
