"""Recurrent layers that TensorRT misreads (batch first), refuses (coupled) or stalls on (very narrow)."""

import onnx_ir as ir

from farm.workers.convert.rewriting import Builder, CannotRepairError, Context, rewrite
from farm.workers.convert.sizes import reshape, size_along
from farm.workers.graph.nodes import attribute, input_at, size_of

_W, _R, _B, _INITIAL_H, _INITIAL_C, _P = 1, 2, 3, 5, 6, 7
_NARROWEST = 8


@rewrite(
    "RNN",
    "GRU",
    "LSTM",
    name="batch-first-recurrence",
    description="a recurrent layer with layout=1 was put between transposes, since the parser ignores layout",
    when=lambda _, node: bool(attribute(node, "layout")),
)
def batch_first_recurrence(node: ir.Node, b: Builder) -> list[ir.Value]:
    inputs = [
        b.Transpose(value, perm=[1, 0, 2]) if value and index in (0, _INITIAL_H, _INITIAL_C) else value
        for index, value in enumerate(node.inputs)
    ]
    steps, *states = b.again(node, *inputs, layout=None)
    return [b.Transpose(steps, perm=[2, 0, 1, 3]), *(b.Transpose(state, perm=[1, 0, 2]) for state in states)]


def _stalls_the_builder(context: Context, node: ir.Node) -> bool:
    """With a batch of 1 and under 8 units, TensorRT-RTX's build time explodes with the number of steps."""
    return (
        context.flavour == "rtx"
        and attribute(node, "hidden_size", _NARROWEST) < _NARROWEST
        and not attribute(node, "layout")
        and not attribute(node, "linear_before_reset")
        and size_of(node.inputs[0], 1) in (1, None)  # a profile may fix a dynamic batch at 1
    )


@rewrite(
    "GRU",
    "LSTM",
    name="narrow-recurrence",
    description=f"a recurrent layer was widened to {_NARROWEST} units, since the builder stalls on fewer",
    when=_stalls_the_builder,
)
def narrow_recurrence(node: ir.Node, b: Builder) -> list[ir.Value]:
    """The new units have zero weights, so the old ones never see them."""
    units, gates = attribute(node, "hidden_size"), 3 if node.op_type == "GRU" else 4
    directions = 2 if attribute(node, "direction") == "bidirectional" else 1

    def widen(value: ir.Value, axis: int) -> ir.Value:
        return b.Pad(value, [0, _NARROWEST - units], None, [axis])

    inputs = list(node.inputs)
    for index, blocks in ((_W, gates), (_R, gates), (_B, 2 * gates), (_P, 3)):
        if weights := input_at(node, index):
            columns = [size_along(b, weights, 2)] if index in (_W, _R) else []
            by_gate = widen(reshape(b, weights, directions, blocks, units, *columns), 2)
            inputs[index] = reshape(b, by_gate, directions, blocks * _NARROWEST, *columns)
    for index in (_R, _INITIAL_H, _INITIAL_C):
        if index < len(inputs) and (value := inputs[index]):
            inputs[index] = widen(value, 2)
    results = b.again(node, *inputs, hidden_size=_NARROWEST)
    return [b.Slice(result, [0], [units], [-1]) for result in results]


@rewrite(
    "LSTM",
    name="coupled-gates",
    description="an LSTM's forget gate, which was coupled to its input gate, got that gate's weights negated",
    when=lambda _, node: bool(attribute(node, "input_forget")),
)
def coupled_gates(node: ir.Node, b: Builder) -> list[ir.Value]:
    """1 - sigmoid(x) is sigmoid(-x). The gates lie in the order input, output, forget, cell."""
    for name in attribute(node, "activations", ())[::3]:
        is_centred = set(attribute(node, "activation_beta", ())) <= {0.5}
        if name.lower() != "sigmoid" and not (name.lower() == "hardsigmoid" and is_centred):
            raise CannotRepairError(f"TensorRT cannot couple gates, and the farm cannot under {name}")
    inputs, units = list(node.inputs), attribute(node, "hidden_size") or size_of(node.inputs[_R], 2) or 0
    for index, gates in ((_W, 4), (_R, 4), (_B, 8), (_P, 3)):
        if weights := input_at(node, index):
            parts = [b.Slice(weights, [at * units], [(at + 1) * units], [1]) for at in range(gates)]
            parts[2::4] = map(b.Neg, parts[::4])
            inputs[index] = b.folded(b.Concat(*parts, axis=1))
    return list(b.again(node, *inputs, input_forget=None))


def warn_of_clipped_cells(context: Context) -> None:
    """ONNX clips "the input of activations", and runtimes differ on whether the cell's state is one."""
    for node in context.nodes("LSTM"):
        if "clip" in node.attributes:
            context.warn(
                f"LSTM node {context.origin_of(node)[0]} has `clip`: TensorRT applies it to the cell's state "
                "too and onnxruntime does not, so their results differ once that state passes it"
            )
