"""Give an exported graph its real names, and write it so that equal models give equal bytes."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

OPSET = 18  # the one that PyTorch's translations are written in
MODEL_FILE = "model.onnx"
_MOST_BYTES_INSIDE = 1 << 30
_SYMBOL = re.compile(r"\b[su]\d+\b")

Axes = Mapping[int, str]  # the names of a tensor's dynamic axes


def name_tensors(model: ir.Model, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    graph = model.graph
    for place, value in enumerate(graph.outputs):
        if value.producer() is None or value in graph.outputs[:place]:
            copy = ir.node("Identity", [value])
            graph.append(copy)
            copy.outputs[0].type, copy.outputs[0].shape = value.type, value.shape
            graph.outputs[place] = copy.outputs[0]
    wanted = {*inputs, *outputs}
    values = _values(model)
    taken = wanted | {value.name for value in values}
    for value in values:
        if (name := value.name) in wanted:
            while name in taken:
                name = f"{name}_"
            taken.add(name)
            value.name = name
    for value, name in zip((*graph.inputs, *graph.outputs), (*inputs, *outputs), strict=True):
        value.name = name


def name_axes(model: ir.Model, axes: Mapping[str, Axes]) -> None:
    """The exporter calls them `s86`. Axes that are given one name are tied, whatever it made of them."""
    ends = [value for value in (*model.graph.inputs, *model.graph.outputs) if value.shape is not None]
    names: dict[str, str] = {}
    for value in ends:
        for axis, name in axes.get(value.name or "", {}).items():
            if isinstance(size := (value.shape or ())[axis], ir.SymbolicDim) and size.value:
                names.setdefault(size.value, name)

    def renamed(size: int | ir.SymbolicDim) -> int | str | None:
        if isinstance(size, int) or size.value is None:
            return size if isinstance(size, int) else None
        return names.get(size.value) or _SYMBOL.sub(lambda found: _term(names, found[0]), size.value)

    for value in _values(model):
        if value.shape is not None:
            own = axes.get(value.name or "", {}) if value in ends else {}
            sizes = map(renamed, value.shape)
            value.shape = ir.Shape([s if isinstance(s, int) else own.get(i, s) for i, s in enumerate(sizes)])


def save(model: ir.Model, folder: Path) -> None:
    # The exporter notes stack traces, which hold this machine's paths.
    graphs = [model.graph, *model.graph.subgraphs()]
    items: list[Any] = [model, *graphs, *model.graph.all_nodes(), *_values(model)]
    for item in items:
        item.metadata_props.clear()
    weights = [value.const_value for value in model.graph.initializers.values() if value.const_value]
    is_large = sum(tensor.nbytes for tensor in weights) > _MOST_BYTES_INSIDE
    ir.save(model, folder / MODEL_FILE, external_data=f"{MODEL_FILE}.data" if is_large else None)


def _term(names: Mapping[str, str], symbol: str) -> str:
    name = names.get(symbol, symbol)
    return f"({name})" if " " in name else name


def _values(model: ir.Model) -> list[ir.Value]:
    found = (
        value
        for graph in (model.graph, *model.graph.subgraphs())
        for value in (
            *graph.inputs,
            *graph.initializers.values(),
            *(o for node in graph for o in node.outputs),
        )
    )
    return list(dict.fromkeys(found))
