"""One of the two engines: its files, and the ways to run it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import mkdtemp
from typing import TYPE_CHECKING, Any, Literal

from farm.client import Job
from farm.errors import InputError, on_os_error
from farm.host.digests import hash_file
from farm.records.manifest import CONVERTED_FILE, Manifest, parsed_files
from farm.records.padding import Router
from farm.records.profile import counted_by_value, first_fit, nearest
from farm.records.signature import Signature
from farm.records.spec import BuildSpec
from farm.runtime.fetched import locate, open_runner
from farm.shapes.dimensions import has_static_sizes
from farm.workers.graph.nodes import Array
from farm.workers.pipeline.task import BuildTask, Built, Conversion
from farm.workers.verify.candidates import ConvertedGraphs

if TYPE_CHECKING:
    from farm.runtime.bundle import Bundle
    from farm.runtime.runner import Runner

Device = int | Literal["cpu"]
Feed = dict[str, Array]
Sizes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Side:
    name: str
    source: Job | Path
    scratch: Path
    plugins: Sequence[Path] = ()

    @cached_property
    def manifest(self) -> Manifest:
        if isinstance(self.source, Job):
            return self.source.manifest
        with on_os_error(f"cannot read {self.name}", "name a job, or a folder that `farm fetch` wrote"):
            return locate(self.source)[1]

    @property
    def signature(self) -> Signature:
        return Signature(inputs=self.manifest.inputs, outputs=self.manifest.outputs)

    @cached_property
    def graph(self) -> Path | None:
        """The ONNX model that the engine was built from. A bundle has none, nor has every folder."""
        if self.manifest.partition:
            return None
        if isinstance(self.source, Job):
            return self.source.fetch(self._folder, onnx=True) / CONVERTED_FILE
        path = (locate(self.source)[0].parent / CONVERTED_FILE).absolute()
        if not path.is_file():
            return None
        # One that an earlier fetch left behind is another engine's.
        own = parsed_files(self.manifest.model, self.manifest.artifacts)[CONVERTED_FILE]
        return path if hash_file(path).sha256 == own.sha256 else None

    def profile_for(self, shapes: Sizes, values: Sizes) -> int | None:
        """As `Engine` would choose. None means that it refuses them."""
        manifest = self.manifest
        if not all(t.name in shapes and has_static_sizes(t, shapes[t.name]) for t in manifest.inputs):
            return None
        if manifest.partition:  # it leaves to onnxruntime what fits no profile
            return nearest(manifest.profiles, shapes, values)
        padded = Router(manifest.profiles, manifest.padding).route(shapes, values)
        return padded.profile if padded else first_fit(manifest.profiles, shapes, values)

    def in_own_types(self, feed: Mapping[str, Array]) -> Feed:
        """`--io-precision` gives one model's engines different types."""
        numeric = {t.name: t.dtype for t in self.manifest.inputs if t.dtype != "string"}
        return {n: a.astype(numeric[n], copy=False) if n in numeric else a for n, a in feed.items()}

    def open(self, device: Device) -> "Runner | Bundle":
        """A range gets at once the kernels that it would settle on in service."""
        path = self.source.fetch(self._folder) if isinstance(self.source, Job) else self.source
        return open_runner(*locate(path), device, self.plugins, "EAGER")

    def open_graph(self) -> Callable[[Feed], dict[str, Any]]:
        """Runs in onnxruntime what the engine was built from."""
        if self.graph is None:
            lack, other = "lacks its converted graph", "fetch the folder with --onnx"
            if self.manifest.partition:
                lack, other = "is a bundle", "run two bundles in onnxruntime with --cpu"
            hint = f"use a machine with a GPU, or {other}"
            raise InputError(f"there is no GPU here, and {self.name} {lack}", hint, code="no-gpu")
        graphs = ConvertedGraphs(self.task(), self.conversion(), Built(), self.manifest)
        graphs.open()
        return graphs.serve

    def task(self, samples: Sequence[Path] = ()) -> BuildTask:
        """For the tools of the pipeline, with the graph as its model."""
        assert self.graph is not None
        own = self.manifest
        spec = BuildSpec(model=own.model, signature=self.signature, target=own.target, graph=own.graph)
        return BuildTask(spec, self.graph, tuple(samples), Path(mkdtemp(dir=self.scratch)))

    def conversion(self) -> Conversion:
        return Conversion(signature=self.signature, bindings=self.manifest.bindings)

    @cached_property
    def _folder(self) -> Path:
        return Path(mkdtemp(dir=self.scratch))


def sizes_of(sides: Sequence[Side], feed: Mapping[str, Array]) -> tuple[Sizes, Sizes]:
    """A feed's shapes, and the values of the inputs that decide shapes."""
    counted = counted_by_value(profile for side in sides for profile in side.manifest.profiles)
    values = {name: tuple(array.ravel().tolist()) for name, array in sorted(feed.items()) if name in counted}
    return {name: feed[name].shape for name in sorted(feed)}, values
