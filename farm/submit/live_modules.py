"""A `torch.nn.Module` or an `ExportedProgram` in the caller's own process."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

from farm.errors import InputError
from farm.records.profile import Sizes
from farm.shapes.flags import read_dims
from farm.shapes.readers import read_sample

_MOST_EXAMPLES = 64  # from one folder


def is_live(model: object) -> bool:
    torch = sys.modules.get("torch")  # whoever has a module has imported it
    return torch is not None and isinstance(model, torch.nn.Module | torch.export.ExportedProgram)


class LiveModel:
    def __init__(self, model: Any, options: Mapping[str, Any]) -> None:
        if not find_spec("onnxscript"):
            raise InputError("PyTorch needs onnxscript to export a module", "run `pip install onnxscript`")
        from farm.frontends.pytorch import programs

        torch = sys.modules["torch"]
        self.name = type(model).__name__
        self.version = f"torch {torch.__version__}"
        is_module = isinstance(model, torch.nn.Module)
        self._model = programs.Module(model) if is_module else programs.Program(model)
        self.samples = [
            sample if isinstance(sample, str | os.PathLike) else programs.as_feed(sample, self._model.names)
            for sample in _several(options.get("samples"))
        ]
        self._dims = list(read_dims(options.get("dims")))

    def export(self, folder: Path) -> None:
        from farm.frontends.pytorch import programs

        if isinstance(self._model, programs.Program):
            self._model.export(folder)
        elif examples := [programs.as_feed(sample, ()) for sample in self._with_data()]:
            self._model.export(examples, self._dims, folder)
        else:
            raise InputError(
                f"{self.name} cannot be exported without an example of its inputs",
                'pass tensors, as in samples=[{"x": torch.randn(4, 3)}]',
            )

    def _with_data(self) -> Iterator[Mapping[str, Any]]:
        for sample in self.samples:
            if isinstance(sample, dict):
                yield sample
                continue
            with suppress(InputError):  # its reader says what is wrong, once the inputs are known
                for entry in islice(read_sample(sample, None), _MOST_EXAMPLES):
                    if entry.arrays:
                        yield {name: array.load() for name, array in entry.arrays.items()}

    def make_up(self, shapes: Sizes, folder: str) -> None:
        from farm.frontends.pytorch.arrays import write_like

        write_like(self._model.example, shapes, folder)

    def answer(self, sample: str, frozen: Mapping[str, str], folder: str) -> str | None:
        from farm.frontends.pytorch.arrays import write_answers

        return write_answers(self._model.run, sample, frozen, folder)


def _several(samples: Any) -> Sequence[Any]:
    """As in PyTorch's exporters, a tuple of tensors is the arguments of one call."""
    if samples is None:
        return []
    is_one_call = isinstance(samples, tuple) and all(hasattr(item, "shape") for item in samples) and samples
    is_one = is_one_call or hasattr(samples, "shape") or isinstance(samples, str | os.PathLike | Mapping)
    return [samples] if is_one else list(samples)
