"""Samples and answers, between .npz files and tensors."""

import json
import math
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from farm.frontends.pytorch.failures import cause_of

ANSWERS_FILE = "answers.npz"
_MOST_ELEMENTS = 1 << 25


def write_arrays(arrays: Mapping[str, Any], path: Path) -> None:
    """An .npz whose bytes depend on the data alone."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as file:
                np.lib.format.write_array(file, as_array(array), allow_pickle=False)


def as_array(value: Any) -> Any:
    if hasattr(value, "detach"):  # NumPy has no bfloat16, which float32 holds exactly
        value = (value.float() if str(value.dtype) == "torch.bfloat16" else value).detach().cpu().numpy()
    return np.asarray(value, order="C")


def read_tensors(path: str | Path) -> dict[str, Any]:
    import torch

    with np.load(path, allow_pickle=False) as file:
        return {name: torch.from_numpy(array) for name, array in file.items()}


def write_like(example: Mapping[str, Any], shapes: Mapping[str, Sequence[int]], folder: str) -> None:
    """A sample in these shapes, which repeats the example along each axis. Writes none if that cannot be."""
    arrays = {name: as_array(example[name]) for name in shapes if name in example}
    is_alike = all(array.size and array.ndim == len(shapes[name]) for name, array in arrays.items())
    if is_alike and len(arrays) == len(shapes) and sum(map(math.prod, shapes.values())) <= _MOST_ELEMENTS:
        for name, shape in shapes.items():
            for axis, size in enumerate(shape):
                arrays[name] = arrays[name].take(np.arange(size), axis, mode="wrap")
        write_arrays(arrays, Path(folder) / "sample.npz")


def write_answers(
    run: Callable[[dict[str, Any]], Mapping[str, Any]], sample: str, frozen: Mapping[str, str], folder: str
) -> str | None:
    """The model's outputs for a sample. Returns the reason if it does not run it, and then writes none."""
    import torch

    feed = read_tensors(sample) | {name: torch.tensor(json.loads(text)) for name, text in frozen.items()}
    outputs: Mapping[str, Any] = {}
    reason = None
    try:
        with torch.no_grad():
            outputs = run(feed)
    except Exception as error:  # the model's own code may raise anything
        reason = cause_of(error)
    write_arrays(outputs, Path(folder) / ANSWERS_FILE)
    return reason
