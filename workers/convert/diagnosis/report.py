"""Say what stands in the way of a build: all of it, grouped by operator, each with a way out."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import onnx_ir as ir

from farm.errors import ModelError, listed
from farm.records.base import Record
from farm.records.results import Repair
from farm.workers.convert.context import Context
from farm.workers.convert.diagnosis.blockers import BlockedNode, blocked_node, find_blocked_nodes, outermost
from farm.workers.convert.diagnosis.causes import DATA_SIZE_FAULT, Cause, cause_of, plain_words
from farm.workers.convert.diagnosis.shrinking import Build, first_to_fail
from farm.workers.convert.diagnosis.ways_out import inputs_to_freeze, places_to_cut, would_make_a_bundle
from farm.workers.convert.network import RejectedError
from farm.workers.convert.repairs.control_flow.branches import shapes_may_differ
from farm.workers.convert.repairs.tensors.data_sizes import data_sized_nodes, data_sized_resizes
from farm.workers.graph.nodes import operator_of
from farm.workers.pipeline.task import BuildTask, Conversion

_NODES_NAMED = 5


class Blocker(Record):
    """The nodes of one operator that cannot be built for one cause."""

    operator: str
    nodes: tuple[str, ...]
    cause: str
    way_out: str = ""

    def describe(self) -> str:
        count = len(self.nodes)
        names = listed(self.nodes, _NODES_NAMED)
        if self.operator == "graph":
            subject = "the graph"
        elif self.operator in ("input", "output"):
            subject = f"{self.operator} {names}"
        else:
            subject = (
                f"{self.operator}, {count} nodes ({names})" if count > 1 else f"{self.operator} node {names}"
            )
        return f"{subject}: {self.cause}"


class BlockedError(ModelError):
    code = "unsupported-model"
    rejection: RejectedError | None = None  # TensorRT's, where the converter had let the model through

    def __init__(
        self, target: str, blocked: Sequence[BlockedNode], ways_out: Sequence[str], repairs: Sequence[Repair]
    ) -> None:
        self.blocked = tuple(blocked)
        self.blockers = group(blocked)
        self.ways_out = tuple(ways_out)  # those that get round all the blockers at once
        self.repairs = tuple(repairs)
        lines = [f"the model cannot be built for {target}:", *(f"- {b.describe()}" for b in self.blockers)]
        own = {blocker.way_out: blocker.operator for blocker in reversed(self.blockers) if blocker.way_out}
        hints = [
            text if len(self.blockers) == 1 else f"{operator}: {text}"
            for text, operator in reversed(own.items())
        ]
        super().__init__("\n".join(lines), "\n".join([*hints, *ways_out]))


def group(blocked: Sequence[BlockedNode]) -> tuple[Blocker, ...]:
    names: dict[tuple[str, str, str], dict[str, None]] = {}
    for node in blocked:
        names.setdefault((node.operator, node.cause, node.way_out), {})[node.name] = None
    order = list(dict.fromkeys(operator for operator, _, _ in names))
    return tuple(
        Blocker(operator=operator, nodes=tuple(filter(None, nodes)), cause=cause, way_out=way_out)
        for (operator, cause, way_out), nodes in sorted(
            names.items(), key=lambda item: order.index(item[0][0])
        )
    )


def diagnose(context: Context, blocked: Sequence[BlockedNode]) -> BlockedError:
    nodes = outermost(context, [found.node for found in blocked])
    ways_out = [*inputs_to_freeze(context, nodes), *places_to_cut(context, nodes, blocked)]
    if not ways_out and not any(found.way_out for found in blocked):
        ways_out.append("try another target or TensorRT version, or export the model without these nodes")
    if not context.task.spec.graph.fallback and would_make_a_bundle(context.task, blocked):
        ways_out.append(
            "or add --fallback, to build engines for the rest and leave these nodes to onnxruntime"
        )
    return BlockedError(context.task.target.flavour, blocked, ways_out, list(context.repairs.values()))


@contextmanager
def explained(task: BuildTask, conversion: Conversion, build: Build | None = None) -> Iterator[None]:
    """Say why, if TensorRT rejects a model that the converter had let through.

    With `build`, a fault that names no node is looked for by building parts of the graph.
    """
    try:
        yield
    except RejectedError as rejection:
        with Context(task, conversion.model_path(task)) as context:
            context.signature = conversion.signature
            context.repairs = {(repair.name, repair.assumption): repair for repair in conversion.repairs}
            blocked = find_blocked_nodes(context) if rejection.stage == "parse" else []
            context.infer()
            context.recall_origins()
            blocked = blocked or _behind_assertions(context, rejection) or _named_in(context, rejection)
            # A bundle has a search of its own.
            if build and not blocked[0].node and not task.spec.graph.fallback:
                cause = Cause(
                    f"the builder takes the nodes before it, and fails with it: {blocked[0].cause}",
                    blocked[0].way_out,
                )
                blocked = [
                    blocked_node(context, node, cause) for node in first_to_fail(context, build)
                ] or blocked
            error = diagnose(context, blocked)
        error.rejection = rejection.with_traceback(None)  # its frames hold the network, and so the weights
        raise error from rejection


def _behind_assertions(context: Context, rejection: RejectedError) -> list[BlockedNode]:
    """The builder breaks down on some graphs with an assertion that names no node. Find the usual causes."""
    text = "\n".join(complaint.text for complaint in rejection.complaints)
    if DATA_SIZE_FAULT.search(text):
        lost = Cause("it gets a tensor whose size depends on the data, which a Resize layer cannot follow")
        resizes = [blocked_node(context, node, lost) for node in data_sized_resizes(context)]
        sources = data_sized_nodes(context)
        # The farm's own such sizes have an upper bound, and are at fault only if the model has none.
        nodes = [node for node in sources if not context.is_made_name(node.name)] or sources
        cause = Cause(
            "the size of its result depends on the data, and has no upper bound to plan the later layers by",
            "split the model here and pass the size to the second part as an input, or try a trt target",
        )
        return [blocked_node(context, node, cause) for node in nodes] + resizes
    if "op->input_size()" in text:
        nodes = [node for node in context.nodes("If") if shapes_may_differ(node)]
        cause = Cause(
            "its branches give results of different sizes, which the builder cannot follow",
            "export the branches as two models, or pad their results to one size",
        )
    elif "makeScopeNodesContiguous" in text:
        nodes = context.nodes("Loop", "Scan")
        cause = Cause(
            "a shape in its body changes between iterations, which TensorRT's loops do not allow",
            "export the loop's body as the model, and loop in the caller",
        )
    else:
        return []
    return [blocked_node(context, node, cause) for node in nodes]


def _named_in(context: Context, rejection: RejectedError) -> list[BlockedNode]:
    """The builder has no list of nodes, but its errors mention layers and tensors, which have their names."""
    texts = [found.text for found in rejection.complaints if plain_words(found.text)] or [""]
    for text in texts:
        if "ForeignNode" in text:  # it names the ends of a large fused region, not a culprit
            continue
        nodes = [node for node in context.nodes() if node.op_type != "Constant" and _mentions(text, node)]
        if nodes:
            node = max(nodes, key=lambda node: len(node.name or ""))
            return [blocked_node(context, node, cause_of(text, operator_of(node), context.flavour))]
    cause = cause_of(texts[0], "", context.flavour)
    return [BlockedNode(node="", name="", operator="graph", cause=cause.text, way_out=cause.way_out)]


def _mentions(text: str, node: ir.Node) -> bool:
    names = (node.name or "", f"node_of_{node.outputs[0].name}")  # the second is the parser's for no name
    return any(n in text and re.search(rf"(?<![\w/]){re.escape(n)}(?![^\W_]|_\d)", text) for n in names)
