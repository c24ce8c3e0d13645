"""farm.yaml: defaults, models, and a matrix of targets and precisions."""

import glob
import re
from collections.abc import Collection, Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any

from farm.errors import InputError, did_you_mean, one_error
from farm.models.source import default_name
from farm.records.request import Entry, Request
from farm.submit.yaml_text import Value, read_yaml

MOST_JOBS = 10_000
_SECTIONS = ("defaults", "matrix", "models")
_AXES = ("target", "precision")
_SPELLINGS = {"targets": "target", "precisions": "precision", "dim": "dims", "path": "model"}
_SHAPE_KEYS = {"dims", "min_shapes", "opt_shapes", "max_shapes", "shapes"}
_EXAMPLE = "write:\n  models:\n    - model: resnet.onnx\n      dims: {batch: 1:4:16}"

Options = dict[str, Value]


def read_batch_file(path: Path, flags: Mapping[str, Any] | None = None) -> list[Entry]:
    """The file's requests. Flags from the command line win over it."""
    return _BatchFile(path, flags or {}).entries()


class _BatchFile:
    def __init__(self, path: Path, flags: Mapping[str, Any]) -> None:
        self._path = path
        self._flags = flags
        self._problems: list[tuple[str, InputError]] = []

    def entries(self) -> list[Entry]:
        root = read_yaml(self._path)
        sections = self._keys(root, _SECTIONS)
        shared = self._keys(sections.get("defaults"), Request.model_fields.keys() - {"model", "name"})
        shared |= self._keys(sections.get("matrix"), _AXES)
        models = sections.get("models", root)
        if not self._problems and not (isinstance(models.content, list) and models.content):
            raise InputError(f"{models.place}: there is no list of models", _EXAMPLE)
        entries: list[Entry] = []
        for item in models.content if isinstance(models.content, list) else ():
            if item.content is None:
                continue
            own = {"model": item} if isinstance(item.content, str) else self._keys(item, Request.model_fields)
            for entry in self._expand(item.place, shared, own):
                entries.append(entry)
                if len(entries) > MOST_JOBS:
                    raise InputError(
                        f"{self._path} asks for over {MOST_JOBS:,} jobs", "split it into several"
                    )
        if self._problems:
            raise one_error(self._problems)
        return entries

    def _keys(self, mapping: Value | None, allowed: Collection[str]) -> Options:
        """A mapping's values by their proper keys: `Max-Profiles` and `maxProfiles` are `max_profiles`."""
        if mapping is None or mapping.content is None:
            return {}
        if not isinstance(mapping.content, dict):
            self._problems.append((mapping.place, InputError("KEY: VALUE lines are expected here", _EXAMPLE)))
            return {}
        found: Options = {}
        for written, value in mapping.content.items():
            key = re.sub(r"(?<=[a-z])(?=[A-Z])|[ -]", "_", written.strip()).lower()
            key = _SPELLINGS.get(key, key)
            if key in found:
                self._problems.append((value.place, InputError(f"{key} is given twice", "drop one")))
            elif key in allowed:
                found[key] = value
            elif not key.startswith("x_"):  # as in compose files, a place to put anchors
                hint = f"{did_you_mean(key, allowed)}the keys here are {', '.join(sorted(allowed))}"
                self._problems.append((value.place, InputError(f"unknown key {written}", hint)))
        return found

    def _expand(self, place: str, shared: Options, own: Options) -> Iterator[Entry]:
        written = shared | own
        options: dict[str, Any] = {key: value.plain() for key, value in written.items()}
        if options.get("samples"):
            options["samples"] = [self._beside(sample) for sample in _as_list(options["samples"])]
        if isinstance(source := options.get("preprocessor"), str) and "://" not in source:
            options["preprocessor"] = self._beside(source)
        if isinstance(frozen := options.get("freeze"), dict):
            options["freeze"] = [f"{name}={value}".replace("'", "") for name, value in frozen.items()]
        options |= self._flags
        origins = {key: value.place for key, value in written.items() if key not in self._flags}
        models = self._models(place, options.get("model"))
        shares_flags = len(models) > 1 or not (own.keys() & _SHAPE_KEYS)
        targets, precisions = (_as_list(options.get(axis)) or [None] for axis in _AXES)
        for model, precision, target in product(models, precisions, targets):
            chosen = options | {"model": model, "target": target, "precision": precision}
            if len(precisions) > 1 and isinstance(model, str):
                chosen["name"] = f"{options.get('name') or default_name(model)}-{precision}"
            yield Entry(chosen, place, origins, shares_flags)

    def _models(self, place: str, written: Any) -> list[Any]:
        if not isinstance(written, str) or "://" in written:
            return [written]
        if not glob.has_magic(written) or Path(self._beside(written)).exists():
            return [self._beside(written)]
        matches = sorted(glob.glob(written, root_dir=self._path.parent))  # noqa: PTH207 (it may be absolute)
        if not matches:
            hint = "paths are relative to the batch file"
            self._problems.append((place, InputError(f"no file matches {written}", hint)))
        return [self._beside(match) for match in matches]

    def _beside(self, path: Any) -> str:
        return str(self._path.parent / Path(str(path)).expanduser())


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
