"""Export and run a `torch.nn.Module`, an `ExportedProgram` or a .pt2 file."""

import copy
import inspect
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from farm.errors import InputError, did_you_mean, listed
from farm.frontends.pytorch import graphs
from farm.frontends.pytorch.arrays import write_answers, write_like
from farm.frontends.pytorch.failures import cause_of, exporting
from farm.frontends.pytorch.graphs import Axes

Tensors = dict[str, Any]
_WAY_OUT = "change that part of the model"


class Program:
    """A callable with flat, named tensors at both ends."""

    def __init__(self, program: Any) -> None:
        from torch.export.passes import move_to_device_pass

        if any(_is_elsewhere(tensor) for tensor in (*program.state_dict.values(), *_traced_inputs(program))):
            program = move_to_device_pass(copy.deepcopy(program), "cpu")
        self._program, self._module = program, program.module()
        self._leaves = dict(_placeholders(program))
        self._inputs = {name: leaf for name, leaf in self._leaves.items() if isinstance(leaf, torch.Tensor)}
        self.names = list(self._inputs)
        saved = zip(self._leaves, pytree.tree_leaves(program.example_inputs or ()), strict=False)
        self.example = {name: leaf for name, leaf in saved if name in self._inputs}

    def run(self, feed: Tensors) -> Tensors:
        leaves = [feed[n].to(leaf.dtype) if n in self._inputs else leaf for n, leaf in self._leaves.items()]
        args, kwargs = pytree.tree_unflatten(leaves, self._program.call_spec.in_spec)
        return _named_outputs(self._module(*args, **kwargs), self.names)

    def export(self, folder: Path) -> None:
        if symbolic := [name for name, leaf in self._leaves.items() if isinstance(leaf, torch.SymInt)]:
            raise InputError(f"the input {symbolic[0]} is a number that varies", "pass it as a tensor")
        last = next(node for node in self._program.graph.nodes if node.op == "output")
        results = [n.meta.get("val") if hasattr(n, "meta") else n for n in last.args[0]]
        spec = self._program.call_spec.out_spec
        outputs = _named_outputs(pytree.tree_unflatten(results[-spec.num_leaves :], spec), self.names)
        with exporting("the program", _WAY_OUT):
            model = torch.onnx.export(
                self._program, dynamo=True, opset_version=graphs.OPSET, verbose=False
            ).model
        if len(model.graph.outputs) != len(outputs):
            raise InputError(
                "the program changes its inputs or buffers, or returns more than tensors", _WAY_OUT
            )
        _write(model, self._inputs, list(outputs), folder)


class Module:
    """The samples give its inputs, and show which of their axes vary."""

    def __init__(self, module: Any) -> None:
        tensors = (*module.parameters(), *module.buffers())
        if any(part.training for part in module.modules()) or any(map(_is_elsewhere, tensors)):
            module = copy.deepcopy(module).cpu().eval()  # the caller's own is left as it is
        self._module = module
        parameters = inspect.signature(module.forward).parameters.values()
        self.names = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._takes_any = any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)
        self._types: dict[str, Any] = {}
        self.example: Tensors = {}

    def run(self, feed: Tensors) -> Tensors:
        inputs = {name: feed[name].to(dtype) for name, dtype in self._types.items()}
        positions = [
            inputs.pop(name) for name in list(inputs) if name not in self.names and _is_position(name)
        ]
        return _named_outputs(self._module(*positions, **inputs), list(self._types))

    def export(self, samples: Sequence[Tensors], dims: Collection[str], folder: Path) -> None:
        first = samples[0]
        for name in () if self._takes_any else first.keys() - self.names:
            hint = f"{did_you_mean(name, self.names)}it takes {listed(self.names)}"
            raise InputError(f"the module's forward has no parameter {name}", hint)
        weight = next((p.dtype for p in self._module.parameters() if p.is_floating_point()), torch.float32)
        order = [name for name in self.names if name in first] + [n for n in first if n not in self.names]
        # NumPy makes float64 unless it is told otherwise.
        self._types = {n: weight if first[n].dtype == torch.float64 else first[n].dtype for n in order}
        dynamic = {name: _dynamic_axes(name, samples, dims) for name in order}
        largest = max(samples, key=lambda sample: sum(tensor.numel() for tensor in sample.values()))
        example = {name: largest[name].to("cpu", dtype) for name, dtype in self._types.items()}
        what = type(self._module).__name__
        with torch.no_grad():
            try:
                outputs = list(self.run(example))
            except Exception as error:  # the model's own code may raise anything
                message = f"{what} does not run on a sample: {cause_of(error)}"
                raise InputError(message, "pass inputs that it takes, with their batch axis") from error
            self.example = example = self._widened(example, dynamic)
            shapes = [dict.fromkeys(dynamic[name], torch.export.Dim.AUTO) for name in order]
            with exporting(what, _WAY_OUT):
                flat = _Flat(self, self._module, order).eval()
                program = torch.export.export(flat, (list(example.values()),), dynamic_shapes=(shapes,))
                model = torch.onnx.export(
                    program, dynamo=True, opset_version=graphs.OPSET, verbose=False
                ).model
        _write(model, example, outputs, folder)

    def _widened(self, example: Tensors, dynamic: Mapping[str, Sequence[int]]) -> Tensors:
        """The exporter takes a size of 1 as fixed, so such an axis is doubled if the module allows that."""
        wider = {
            name: tensor.repeat(
                [2 if a in dynamic[name] and n == 1 else 1 for a, n in enumerate(tensor.shape)]
            )
            for name, tensor in example.items()
        }
        try:
            self.run(wider)
        except Exception:  # the model's own code may raise anything
            return example
        return wider


class _Flat(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, owner: Module, module: Any, names: Sequence[str]) -> None:
        super().__init__()
        self.model = module
        self._owner, self._names = owner, names

    def forward(self, tensors: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(self._owner.run(dict(zip(self._names, tensors, strict=True))).values())


def as_feed(sample: Any, names: Sequence[str]) -> Tensors:
    """A sample by name. It may also be one tensor, or a tuple of them in the order of the parameters."""
    if not isinstance(sample, Mapping):
        is_several = isinstance(sample, tuple | list) and all(hasattr(value, "shape") for value in sample)
        values = sample if is_several or isinstance(sample, tuple) else (sample,)
        sample = {names[i] if i < len(names) else f"input_{i}": value for i, value in enumerate(values)}
    try:
        return {name: torch.as_tensor(value).detach() for name, value in sample.items()}
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"a sample is not made of tensors: {cause_of(error)}", "pass tensors") from error


def export(model: Mapping[str, Any], folder: str) -> None:
    _load(**model).export(Path(folder))


def answer(model: Mapping[str, Any], sample: str, frozen: Mapping[str, str], folder: str) -> str | None:
    return write_answers(_load(**model).run, sample, frozen, folder)


def make_up(model: Mapping[str, Any], shapes: Mapping[str, Sequence[int]], folder: str) -> None:
    write_like(_load(**model).example, shapes, folder)


@lru_cache(maxsize=1)
def _load(path: str) -> Program:
    try:
        program = torch.export.load(path)
    except Exception as error:  # it unpickles, which may raise anything
        raise InputError(
            f"PyTorch {torch.__version__} cannot load {path}: {cause_of(error)}",
            "write it with torch.export.save; to read it with the PyTorch that wrote it, name that "
            "interpreter in FARM_TORCH_PYTHON",
            code="frontend",
        ) from error
    return Program(program)


def _placeholders(program: Any) -> Iterator[tuple[str, Any]]:
    """The user's inputs, each as a fake tensor or as the constant that was traced."""
    nodes = [node for node in program.graph.nodes if node.op == "placeholder"]
    for node, spec in zip(nodes, program.graph_signature.input_specs, strict=True):
        if spec.kind == torch.export.graph_signature.InputKind.USER_INPUT:
            yield node.name, getattr(spec.arg, "value", node.meta.get("val"))


def _traced_inputs(program: Any) -> list[Any]:
    return [leaf for _, leaf in _placeholders(program) if isinstance(leaf, torch.Tensor)]


def _is_elsewhere(tensor: Any) -> bool:
    return bool(tensor.device.type != "cpu")


def _is_position(name: str) -> bool:
    return re.fullmatch(r"input_\d+", name) is not None


def _dynamic_axes(name: str, samples: Sequence[Tensors], dims: Collection[str]) -> list[int]:
    """The first axis, those that differ between the samples, and those that `dims` names."""
    if any(name not in sample or sample[name].ndim != samples[0][name].ndim for sample in samples):
        raise InputError(f"the samples do not all have {name} with one rank", "give each the same inputs")
    tensor = samples[0][name]
    return [
        axis
        for axis, size in enumerate(tensor.shape)
        if axis == 0
        or any(sample[name].shape[axis] != size for sample in samples)
        or not {f"{name}.{axis}", _usual_name(tensor, axis)}.isdisjoint(dims)
    ]


def _usual_name(tensor: Any, axis: int) -> str | None:
    if axis == 0:
        return "batch"
    if tensor.ndim == 4:
        return {2: "height", 3: "width"}.get(axis)
    return "sequence" if axis == 1 and tensor.ndim <= 3 else None


def _write(model: Any, inputs: Tensors, outputs: Sequence[str], folder: Path) -> None:
    graphs.name_tensors(model, list(inputs), outputs)
    names: dict[str, str] = {}  # by the exporter's symbol
    axes: dict[str, Axes] = {}
    for value, (name, tensor) in zip(model.graph.inputs, inputs.items(), strict=True):
        own = {axis: str(size) for axis, size in enumerate(value.shape) if str(size).isidentifier()}
        for axis, symbol in own.items():
            usual = _usual_name(tensor, axis)
            names.setdefault(symbol, usual if usual and usual not in names.values() else f"{name}_{axis}")
        axes[name] = {axis: names[symbol] for axis, symbol in own.items()}
    graphs.name_axes(model, axes)
    graphs.save(model, folder)


def _named_outputs(found: Any, inputs: Sequence[str]) -> Tensors:
    """By the keys of a dict or the fields of a named tuple, and otherwise `output` or `output.N`."""
    named = {}
    for path, tensor in _tensors_in(found, ()):
        name = ".".join(map(str, path if path and isinstance(path[0], str) else ("output", *path)))
        named[f"{name}_output" if name in inputs else name] = tensor
    return named


def _tensors_in(found: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    found = found._asdict() if hasattr(found, "_asdict") else found
    if isinstance(found, torch.Tensor):
        yield path, found
    elif isinstance(found, Mapping | list | tuple):
        for key, inner in found.items() if isinstance(found, Mapping) else enumerate(found):
            yield from _tensors_in(inner, (*path, key))
