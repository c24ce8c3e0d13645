"""`Engine`: what a serving process holds."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from farm.errors import InputError
from farm.records.manifest import Manifest
from farm.records.padding import PaddedDimension
from farm.records.profile import Profile
from farm.records.signature import TensorSpec
from farm.runtime.fetched import locate, open_runner

if TYPE_CHECKING:
    from farm.recorder import ShapeRecorder
    from farm.runtime.bundle import Bundle
    from farm.runtime.runner import Runner


class Engine:
    """A fetched engine on a GPU. Any number of threads may call `run`; they take turns."""

    def __init__(
        self, manifest: Manifest, runner: "Runner | Bundle", recorder: "ShapeRecorder | None"
    ) -> None:
        """Use `Engine.load`."""
        self.recorder = recorder
        self._manifest = manifest
        self._runner: Runner | Bundle | None = runner
        self._fallbacks: Mapping[str, int] = getattr(runner, "fallbacks", {})

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        device: int | Literal["cpu"] = 0,
        recorder: "ShapeRecorder | None" = None,
        plugins: Iterable[str | os.PathLike[str]] = (),
        warm: bool = True,
    ) -> Self:
        """Load the folder that `fetch` wrote, or the model.plan in it, on the GPU numbered `device`.

        With "cpu", onnxruntime runs all the parts of a bundle.
        A `recorder` counts the shapes of every call, those that fit no profile included. Without `warm`,
        an exact profile is got ready by its first calls, and not now.
        """
        plan, manifest = locate(Path(path))
        libraries = [plugins] if isinstance(plugins, str | os.PathLike) else plugins
        runner = open_runner(plan, manifest, device, list(map(Path, libraries)))
        if warm:
            from farm.runtime.warming import warm_up

            warm_up(runner)
        return cls(manifest, runner, recorder)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._manifest.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._manifest.outputs

    @property
    def profiles(self) -> tuple[Profile, ...]:
        return self._manifest.profiles

    @property
    def padding(self) -> dict[str, PaddedDimension]:
        return dict(self._manifest.padding)

    @property
    def fallbacks(self) -> dict[str, int]:
        """For each engine of a bundle, the calls that fitted none of its profiles and ran in onnxruntime."""
        return dict(self._fallbacks)

    def run(self, inputs: Mapping[str, Any], *, on_device: bool | None = None) -> dict[str, Any]:
        """Run the first profile that fits, once padded, and wait. The outputs are the caller's to keep.

        NumPy arrays give NumPy arrays, and Torch or CuPy tensors on the GPU give their own kind.
        `on_device` chooses where the outputs go, wherever the inputs are.
        """
        runner, recorder = self._runner, self.recorder
        if runner is None:
            raise InputError("the engine is closed", "load it again with Engine.load")
        if type(inputs) is not dict and not isinstance(inputs, Mapping):
            example = ", ".join(f"{tensor.name!r}: ..." for tensor in self.inputs)
            raise InputError("inputs are passed by name", f"write engine.run({{{example}}})")
        observe = None if recorder is None else recorder.record_shapes
        return runner.run(inputs, on_device=on_device, observe=observe)

    def close(self) -> None:
        """Free the engine's memory, once the calls under way are done. Their results stay valid."""
        self._runner = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
