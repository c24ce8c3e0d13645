"""A part of a transformers model as ONNX holds it: a function from named tensors to named tensors."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from farm.frontends.pytorch.graphs import Axes

Tensors = dict[str, Any]


class Part(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.training = False
        self.config = model.config
        self.example: Tensors = {}  # with no dynamic size under 2, which the exporter would take as fixed
        self.axes: dict[str, Axes] = {}  # of the inputs, and of any outputs whose names must be certain

    def run(self, inputs: Tensors) -> Tensors:
        raise NotImplementedError

    def check(self) -> None:
        """Raise a FarmError if `run` does not give what the model gives."""

    def forward(self, tensors: Sequence[Any]) -> tuple[Any, ...]:
        inputs = dict(zip(self.example, tensors, strict=True))
        self._tie(inputs)
        return tuple(self.run(inputs).values())

    def _tie(self, inputs: Tensors) -> None:
        """Tell the exporter which sizes are one."""
        sizes: dict[str, Any] = {}
        for name, tensor in inputs.items():
            for axis, label in self.axes[name].items():
                torch._check(sizes.setdefault(label, tensor.shape[axis]) == tensor.shape[axis])


class Plain(Part):
    """A model that is called once for a request."""

    def __init__(
        self, model: Any, example: Tensors, axes: Mapping[str, Axes], method: str, left_out: Sequence[str]
    ) -> None:
        super().__init__(model)
        self._method, self._left_out = method, left_out
        self.example = taken_by(getattr(model, method), example)
        self.axes = {name: axes[name] for name in self.example}

    def run(self, inputs: Tensors) -> Tensors:
        function = getattr(self.model, self._method)
        found = function(**inputs, **taken_by(function, {"use_cache": False}))
        return {
            name: value
            for name, value in found.items()
            if isinstance(value, torch.Tensor) and name not in self._left_out
        }


def taken_by(function: Any, arguments: Mapping[str, Any]) -> Tensors:
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in arguments.items() if name in parameters}
