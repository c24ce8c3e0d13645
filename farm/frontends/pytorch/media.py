"""Images and audio, through a repository's own preprocessor."""

from functools import cache
from typing import Any

import numpy as np

from farm.errors import InputError
from farm.frontends.pytorch.arrays import as_array
from farm.frontends.pytorch.failures import cause_of

Arrays = dict[str, Any]


def read(folder: str, kind: str, path: str) -> Arrays:
    """One file as a batch of one."""
    processor = _processor(folder, kind)
    try:
        content = _image(path) if kind == "images" else _sound(path, processor.sampling_rate)
        return _process(processor, kind, content)
    except ImportError:
        raise
    except Exception as error:  # the decoders' errors have no common root
        what = "an image" if kind == "images" else "a WAV file"
        raise InputError(
            f"{path} cannot be read as {what}: {cause_of(error)}", "mend or remove it"
        ) from error


def probe(folder: str, kind: str) -> tuple[Arrays, dict[str, Any]]:
    """A batch of two, and the names of the axes whose size follows that of the file."""
    from PIL import Image

    processor, random = _processor(folder, kind), np.random.default_rng(0)
    if kind == "images":
        sizes = ((480, 640, 3), (600, 400, 3))
        contents = [Image.fromarray(random.integers(256, size=size, dtype=np.uint8)) for size in sizes]
    else:
        contents = [random.normal(0, 0.1, n * processor.sampling_rate).astype(np.float32) for n in (1, 2)]
    first, second = (_process(processor, kind, content) for content in contents)
    axes = {}
    for name, array in first.items():
        varying = [axis for axis, size in enumerate(array.shape) if size != second[name].shape[axis]]
        sides = {array.ndim - 2: "height", array.ndim - 1: "width"} if kind == "images" else {}
        axes[name] = {0: "batch"} | {axis: sides.get(axis, "time") for axis in varying}
    return {name: np.concatenate([array, array]) for name, array in first.items()}, axes


@cache
def _processor(folder: str, kind: str) -> Any:
    import transformers

    auto = transformers.AutoImageProcessor if kind == "images" else transformers.AutoFeatureExtractor
    try:
        processor = auto.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except (OSError, ValueError):
        processor = None
    if processor is None or (kind == "audio" and not hasattr(processor, "sampling_rate")):
        raise InputError(
            f"there is no preprocessor for {kind} among the model's files",
            "pass samples of the kind that the model takes, or name another repository with --preprocessor",
        )
    return processor


def _process(processor: Any, kind: str, content: Any) -> Arrays:
    rate = {"sampling_rate": processor.sampling_rate} if kind == "audio" else {}
    made = processor(content, return_tensors="pt", **rate)
    return {name: as_array(value) for name, value in made.items() if hasattr(value, "shape")}


def _image(path: str) -> Any:
    from PIL import Image, ImageOps

    with Image.open(path) as image:
        return ImageOps.exif_transpose(image).convert("RGB")


def _sound(path: str, rate: int) -> Any:
    """One channel between -1 and 1, at the model's rate."""
    from scipy.io import wavfile
    from scipy.signal import resample_poly

    own_rate, stored = wavfile.read(path)
    if not stored.size:
        raise ValueError("it holds no sound")
    sound = stored.astype(np.float32)
    if stored.dtype.kind in "iu":
        half = 2.0 ** (8 * stored.dtype.itemsize - 1)
        sound = sound / half - (stored.dtype.kind == "u")
    sound = sound.mean(axis=1) if sound.ndim > 1 else sound
    return (sound if own_rate == rate else resample_poly(sound, rate, own_rate)).astype(np.float32)
