"""TensorRT-RTX's builder crashes on a Where between two copies of one computation, at static sizes.

An If gives that form wherever both of its branches compute a result in the same way.
"""

import onnx_ir as ir

from farm.workers.convert.rewriting import Builder, Context, Replacement, rewrite
from farm.workers.graph.nodes import (
    attribute,
    have_one_shape,
    made_by,
    rank_of,
    required_inputs,
    source_of,
    stored_tensor,
    subgraphs_of,
)

_DRAWING = ("Random", "Bernoulli", "Multinomial", "Dropout")


@rewrite("Where", name="twin-results", description="a Where between equal results reads only one of them")
def _read_one(node: ir.Node, b: Builder) -> Replacement:
    condition, first, _ = required_inputs(node, 3)
    return b.Where(condition, first, first)


def merge_twins(context: Context) -> None:
    if context.flavour != "rtx" or not _may_have_twins(context) or not _between_twins(context):
        return
    context.prepare()
    for node in _between_twins(context):
        _read_one.apply(context, node)


def _may_have_twins(context: Context) -> bool:
    """A first look at the model as it was read, which spares most models the time to load their graph."""
    if context.edits or context.proto.functions or len(context.graphs_as_read) > 1:
        return True
    nodes = context.proto.graph.node
    wheres = [node for node in nodes if node.op_type == "Where"]
    makers = {name: node.op_type for node in nodes for name in node.output} if wheres else {}
    pairs = ({makers.get(name, "Constant") for name in node.input[1:]} for node in wheres)
    return any("Identity" in pair or (len(pair) == 1 and "Constant" not in pair) for pair in pairs)


def _between_twins(context: Context) -> list[ir.Node]:
    pairs = ((node, required_inputs(node, 3)[1:]) for node in context.nodes("Where"))
    return [
        node
        for node, (one, other) in pairs
        if one is not other and stored_tensor(source_of(one)) is None and _are_equal(one, other)
    ]


def _are_equal(first: ir.Value, second: ir.Value) -> bool:
    waiting, seen = [(first, second)], set()
    while waiting:
        one, other = map(_behind_idle_nodes, waiting.pop())
        if one is other or (one, other) in seen:
            continue
        seen.add((one, other))
        held, other_held = stored_tensor(one), stored_tensor(other)
        if held is not None and other_held is not None:
            is_alike = (held.dtype, held.shape) == (other_held.dtype, other_held.shape)
            if not (is_alike and held.tobytes() == other_held.tobytes()):
                return False
            continue
        maker, other_maker = one.producer(), other.producer()
        if not (maker and other_maker and one.index() == other.index() and _are_alike(maker, other_maker)):
            return False
        waiting += [(a, b) for a, b in zip(maker.inputs, other_maker.inputs, strict=True) if a and b]
    return True


def _behind_idle_nodes(value: ir.Value) -> ir.Value:
    """The builder drops those too."""
    while node := made_by(value, "Identity", "Transpose", "Cast", "Reshape", "Expand", "Flatten"):
        (source,), order = (
            required_inputs(node, 1),
            attribute(node, "perm") or range(rank_of(value) or 2)[::-1],
        )
        is_same = value.dtype == source.dtype and have_one_shape(value, source)
        if node.op_type != "Identity" and not (
            is_same and (node.op_type != "Transpose" or list(order) == sorted(order))
        ):
            break
        value = source
    return value


def _are_alike(one: ir.Node, other: ir.Node) -> bool:
    def form(node: ir.Node) -> object:
        attributes = {name: ir.to_proto(own).SerializeToString() for name, own in node.attributes.items()}
        return node.op_identifier(), [value is None for value in node.inputs], len(node.outputs), attributes

    is_plain = not (one.domain or one.op_type.startswith(_DRAWING) or any(True for _ in subgraphs_of(one)))
    return is_plain and one.op_type == other.op_type and form(one) == form(other)
