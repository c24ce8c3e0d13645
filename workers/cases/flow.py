"""Where an input's values go in a graph."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path

import onnx.inliner
import onnx_ir as ir

from farm.models.onnx_file import open_model
from farm.workers.graph.loading import read_graph
from farm.workers.graph.nodes import reachable, subgraphs_of


class Flow:
    """The file is read on first use, without its weights."""

    def __init__(self, path: Path) -> None:
        self._path = path

    @cached_property
    def inputs(self) -> dict[str, ir.Value]:
        return {value.name or "": value for value in self._graph.inputs}

    @cached_property
    def outputs(self) -> dict[str, ir.Value]:
        return {value.name or "": value for value in self._graph.outputs}

    @property
    def nodes(self) -> list[ir.Node]:
        """Of the main graph."""
        return list(self._graph)

    def outputs_after(
        self, starts: Iterable[ir.Value], stops: Callable[[ir.Node], bool] = lambda _: False
    ) -> set[str]:
        """The outputs that are computed from these values, other than through a node that `stops`."""

        def results(value: ir.Value) -> Iterator[ir.Value]:
            yield from self._handed_on.get(value, ())
            for node, _ in value.uses():
                if node.op_type not in ("Shape", "Size") and not stops(node):
                    yield from node.outputs

        reached = set(reachable(starts, results))
        return {name for name, value in self.outputs.items() if value in reached}

    @cached_property
    def _graph(self) -> ir.Graph:
        proto = open_model(self._path)
        return read_graph(onnx.inliner.inline_local_functions(proto) if proto.functions else proto).graph

    @cached_property
    def _handed_on(self) -> dict[ir.Value, list[ir.Value]]:
        """Each output of a body, to the results that it becomes."""
        return {
            value: list(node.outputs[index : index + 1] if node.op_type == "If" else node.outputs)
            for node in self._graph.all_nodes()
            for body in subgraphs_of(node)
            for index, value in enumerate(body.outputs)
        }
