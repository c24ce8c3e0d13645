"""Find and open the parts of a bundle that `farm fetch` wrote."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, TypeVar

from farm.errors import InputError
from farm.records.manifest import ENGINE_FILE, Manifest
from farm.records.partition import Part
from farm.records.results import BuildResult
from farm.runtime.errors import CannotLoadError

if TYPE_CHECKING:
    from farm.runtime.bundle import Bundle
    from farm.runtime.runner import Runner

Result = TypeVar("Result", bound=BuildResult)


def open_bundle(
    folder: Path, manifest: Manifest, open_plan: "Callable[[Path, Manifest], Runner] | None"
) -> "Bundle":
    """`open_plan` opens one engine, and knows what to say when it cannot. Without it, all runs on the CPU."""
    assert manifest.partition is not None
    _require_whole(folder, manifest)
    if find_spec("onnxruntime") is None:  # else it would be missed only by the first call outside a profile
        raise CannotLoadError(f"{folder} is a bundle, which needs onnxruntime", "pip install onnxruntime")
    runners = {
        part.name: open_plan(folder / part.name / ENGINE_FILE, _manifest_of(part, manifest))
        for part in manifest.partition.parts
        if part.is_engine and open_plan
    }
    from farm.runtime.bundle import Bundle  # it needs CUDA, whose absence `open_plan` has explained by now

    return Bundle(folder, manifest, runners)


def result_of(part: Part, whole: Result) -> Result:
    """What the result would be, had the part been built as a model of its own."""
    own = {name: getattr(part, name) for name in ("inputs", "outputs", "bindings", "profiles")}
    return whole.model_copy(update={**own, "partition": None})


def _manifest_of(part: Part, whole: Manifest) -> Manifest:
    artifacts = tuple(item for item in whole.artifacts if item.name.startswith(f"{part.name}/"))
    return result_of(part, whole).model_copy(update={"artifacts": artifacts})


def _require_whole(folder: Path, manifest: Manifest) -> None:
    """An engine's ONNX is first read when a call misses its profiles, which is too late to find it gone."""
    assert manifest.partition is not None
    hint = "get the bundle again with `farm fetch JOB -o DIR`"
    sizes = {item.name: item.bytes for item in manifest.artifacts}
    for name in (*manifest.partition.files, *(part.name for part in manifest.partition.parts)):
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise InputError(f"the manifest lists a file outside its folder: {name!r}", hint)
    for name, kind in manifest.partition.files.items():
        file = folder / name
        if kind == "runtime-cache":
            continue
        if not file.is_file():
            raise InputError(f"{file} does not exist", hint)
        if (size := file.stat().st_size) != sizes.get(name, size):
            raise InputError(
                f"{file} is not the file that the manifest describes: it has {size:,} bytes",
                hint,
                code="damaged-engine",
            )
