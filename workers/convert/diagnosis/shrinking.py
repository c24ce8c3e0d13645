"""Where the builder fails and names no node, build ever shorter starts of the graph to find one."""

from collections.abc import Callable, Iterator

import onnx
import onnx_ir as ir

from farm.errors import ModelError
from farm.models.onnx_file import open_model
from farm.workers.convert.context import Context
from farm.workers.convert.network import Network, RejectedError
from farm.workers.convert.parser import INPUT_TYPES, native_errors_hidden
from farm.workers.graph.bisection import bisect
from farm.workers.graph.nodes import with_bodies

Build = Callable[[Network], object]  # raises `RejectedError`, as the build of the whole did

_MOST_BUILDS = 20


def first_to_fail(context: Context, build: Build) -> list[ir.Node]:
    """The node of the main graph before which all builds, or the few that were not told apart."""
    path = context.scratch / "shrunk.onnx"
    context.save(path)
    whole, nodes = open_model(path), list(context.model.graph)
    ends = [at for at, node in enumerate(nodes) if node.op_type != "Constant"]

    def fails(place: int) -> bool | None:
        start = _start_of(whole, nodes, ends[place] + 1)
        try:
            with native_errors_hidden():
                build(Network(context.task, path, start.SerializeToString()))
        except RejectedError as rejection:
            return True if rejection.stage == "build" else None
        except ModelError:
            return None
        return False

    print("the builder names no node, so parts of the graph are built to find it")
    tensorrt = context.parser.tensorrt
    echo, tensorrt.echo = tensorrt.echo, False
    try:
        right, wrong = bisect(len(ends) - 1, fails, builds=_MOST_BUILDS)
    finally:
        tensorrt.echo = echo
    return [nodes[at] for at in ends[right + 1 : wrong + 1]]


def _start_of(whole: onnx.ModelProto, nodes: list[ir.Node], length: int) -> onnx.ModelProto:
    """The first nodes, with all that the rest reads of them as outputs."""
    start = onnx.ModelProto()
    start.CopyFrom(whole)
    del start.graph.node[length:], start.graph.output[:]
    for value in _handed_on(nodes[:length], nodes[length:]):
        start.graph.output.append(
            onnx.helper.make_tensor_value_info(value.name or "", value.dtype or 0, None)
        )
    return start


def _handed_on(first: list[ir.Node], rest: list[ir.Node]) -> Iterator[ir.Value]:
    read = {value for node in rest for inner in with_bodies(node) for value in inner.inputs}
    for node in first:
        for value in node.outputs if node.op_type != "Constant" else ():
            if (value in read or value.is_graph_output()) and value.dtype in INPUT_TYPES:
                yield value
