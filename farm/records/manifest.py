"""`manifest.json`: all that made an engine. It lies beside the engine's file."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import ValidationError, model_validator

from farm.errors import InputError
from farm.records.results import Artifact, BuildResult, Toolchain
from farm.records.spec import Blob, BuilderOptions, GraphOptions, Origin, StoredModel

FORMAT_VERSION = 1
# A reader of format 1 would ignore `specialize`, and run the kernels that were found to be wrong.
_UNSPECIALIZED_FORMAT = 2
MANIFEST_FILE = "manifest.json"
ENGINE_FILE = "model.plan"
RUNTIME_CACHE_FILE = "runtime.cache"
CONVERTED_FILE = "converted.onnx"
HEALED_FOLDER = "healed"  # has the converted model of an engine that was built again with a cure
REPRODUCER_FOLDER = "reproducer"
IMPORTED_FOLDER = "imported"  # what a front end made of a TensorFlow or Paddle model
IMPORTED_FILE = f"{IMPORTED_FOLDER}/model.onnx"


def parsed_files(model: StoredModel, artifacts: Iterable[Artifact]) -> dict[str, Blob]:
    """The graph that an engine was built from, as converted.onnx, and then the files of its weights."""
    made = {Path(artifact.name): artifact for artifact in artifacts if artifact.kind == "onnx"}
    entry, files = model.entry, model.files
    for path in (f"{HEALED_FOLDER}/{CONVERTED_FILE}", CONVERTED_FILE, IMPORTED_FILE):
        if (graph := Path(path)) in made:
            beside = {file.name: blob for file, blob in made.items() if file.parent == graph.parent}
            entry = graph.name
            files = {n: b for n, b in beside.items() if path == IMPORTED_FILE or n.startswith(entry)}
            break
    return {CONVERTED_FILE: files[entry]} | {name: blob for name, blob in files.items() if name != entry}


class Manifest(BuildResult):
    format_version: int = FORMAT_VERSION
    toolchain: Toolchain
    target: str
    source: str  # the model as the user named it
    model_sha256: str  # of the file or, with external data, of the list of files and their digests
    model: StoredModel
    origin: Origin | None = None
    graph: GraphOptions = GraphOptions()
    builder: BuilderOptions = BuilderOptions()
    artifacts: tuple[Artifact, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _with_format(cls, fields: Any) -> Any:
        is_unspecialized = isinstance(fields, dict) and fields.get("specialize") is False
        return fields | {"format_version": _UNSPECIALIZED_FORMAT} if is_unspecialized else fields

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        hint = "get it again with `farm fetch JOB -o DIR`"
        try:
            fields = json.loads(path.read_bytes())
            if (version := fields["format_version"]) > _UNSPECIALIZED_FORMAT:
                raise InputError(
                    f"{path} has format {version}, and this release reads up to {_UNSPECIALIZED_FORMAT}",
                    "upgrade trt-farm",
                )
            return cls.model_validate(fields)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}", hint) from error
        except (ValueError, ValidationError, KeyError, TypeError) as error:
            raise InputError(f"{path} is not the manifest of an engine", hint) from error

    def write(self, path: Path) -> None:
        path.write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")
