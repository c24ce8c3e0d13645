"""The model that Triton's Python backend runs. Every exported model.py imports it under this name.

Triton makes one for each instance, in a process of its own.
"""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import triton_python_backend_utils as triton  # type: ignore[import-not-found]

from farm.errors import FarmError, InputError
from farm.export.joining import Joiner, run_alone
from farm.export.triton_tensors import read_input, takes_strings, write_output
from farm.records.manifest import MANIFEST_FILE
from farm.runtime import Engine
from farm.runtime.cuda import open_gpu
from farm.runtime.errors import CannotLoadError


class TritonPythonModel:
    def initialize(self, args: Mapping[str, str]) -> None:
        self._gpu = None if args["model_instance_kind"] == "CPU" else int(args["model_instance_device_id"])
        try:
            self._engine = _load(Path(args["model_repository"], args["model_version"]), self._gpu)
        except FarmError as error:
            raise triton.TritonModelException(str(error)) from None
        is_batched = json.loads(args["model_config"])["max_batch_size"] > 1 and self._engine.profiles
        self._joiner = Joiner(self._engine.profiles, self._engine.padding) if is_batched else None

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        joiner = self._joiner if len(requests) > 1 else None
        feeds: dict[int, dict[str, Any]] = {}
        results: dict[int, Mapping[str, Any] | FarmError] = {}
        for index, request in enumerate(requests):
            try:  # requests are joined on the host
                feeds[index] = self._feed(request, None if joiner else self._gpu)
            except InputError as error:
                results[index] = error
        if joiner:
            results |= zip(feeds, joiner.run(self._engine.run, list(feeds.values())), strict=True)
        else:
            results |= {index: run_alone(self._engine.run, feed) for index, feed in feeds.items()}
        return [_response(request, results[index]) for index, request in enumerate(requests)]

    def finalize(self) -> None:
        self._engine.close()

    def _feed(self, request: Any, gpu: int | None) -> dict[str, Any]:
        given = {tensor.name(): tensor for tensor in request.inputs()}
        return {t.name: read_input(given[t.name], t, gpu) for t in self._engine.inputs if t.name in given}


def _load(version: Path, gpu: int | None) -> Engine:
    plugins = filter(None, os.environ.get("FARM_PLUGINS", "").split(os.pathsep))
    engine = Engine.load(_folder_for(version, gpu), device="cpu" if gpu is None else gpu, plugins=plugins)
    if any(t.dtype == "string" for t in (*engine.inputs, *engine.outputs)) and not takes_strings():
        raise CannotLoadError(
            "the model takes or gives strings, and this Triton garbles them under NumPy 2",
            "serve it with a later Triton, whose Python backend supports NumPy 2",
        )
    return engine


def _folder_for(version: Path, gpu: int | None) -> Path:
    """The engine for this GPU's compute capability, or else the one for all others."""
    others = sorted(manifest.parent for manifest in version.glob(f"sm*/{MANIFEST_FILE}"))
    if not others:
        return version
    own = others[0] if gpu is None else version / f"sm{open_gpu(gpu).capability}"
    if own in others:
        return own
    if not (version / MANIFEST_FILE).exists():
        raise CannotLoadError(
            f"{version} has engines for {', '.join(o.name for o in others)}, and GPU {gpu} is {own.name}",
            "export a job for that GPU with the others, or list `gpus` in the config's instance_group",
        )
    return version


def _response(request: Any, result: Mapping[str, Any] | FarmError) -> Any:
    if isinstance(result, FarmError):
        code = (
            triton.TritonError.INVALID_ARG if isinstance(result, InputError) else triton.TritonError.INTERNAL
        )
        return triton.InferenceResponse(error=triton.TritonError(str(result), code))
    wanted = request.requested_output_names()
    return triton.InferenceResponse([write_output(n, value) for n, value in result.items() if n in wanted])
