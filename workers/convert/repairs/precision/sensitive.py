"""The nodes that are known to go wrong in half precision, found from the graph alone."""

from collections.abc import Callable, Container, Iterable
from enum import Enum

import numpy as np
import onnx_ir as ir

from farm.workers.convert.repairs.precision.flow import MOVES, Flow, float_inputs, float_outputs, is_matmul
from farm.workers.convert.repairs.precision.slots import FLOATS
from farm.workers.graph.nodes import Array, input_at, made_by, reachable, stored_tensor
from farm.workers.graph.weightless import in_memory


class Reason(Enum):
    NORMS = "normalizations"
    SUMS = "sums and exponentials"
    SQUARES = "squares under a root or a logarithm"
    MASKS = "masks and large constants"
    EPSILONS = "nodes with very small constants"
    INDICES = "nodes that compute shapes, positions or roundings"
    QUANTIZED = "the nodes around Q/DQ pairs"
    KERNELS = "operators that TensorRT lacks in bf16"
    RANGE = "nodes whose values leave fp16's range on the samples"


_NORMS = frozenset(
    {"GroupNormalization", "InstanceNormalization", "LRN", "LayerNormalization", "LpNormalization"}
    | {"MeanVarianceNormalization", "RMSNormalization"}
)
_UNBOUNDED = frozenset(
    {"Cosh", "CumProd", "CumSum", "DFT", "Det", "Exp", "GlobalLpPool", "LpPool", "ReduceL1", "ReduceL2"}
    | {"ReduceLogSum", "ReduceLogSumExp", "ReduceProd", "ReduceSum", "ReduceSumSquare", "STFT", "Sinh"}
)
_WITHOUT_BF16 = frozenset({"ConvTranspose", "GRU", "LSTM", "RNN"})
_MEANS = frozenset({"ReduceMean", "ReduceSum", "GlobalAveragePool"})
_KEEP_SQUARES = (
    MOVES | _MEANS | {"Add", "Clip", "Conv", "Div", "Einsum", "Gemm", "MatMul", "Max", "Mul", "Sum"}
)
# However large their input, their result is small.
_BOUNDING = _NORMS | {"Clip", "Cos", "Erf", "HardSigmoid", "Log", "Sigmoid", "Sign", "Sin", "Softmax", "Tanh"}
# Inputs where a rounding error in the third digit gives another index, size or angle.
_EXACT_INPUTS = {
    **dict.fromkeys(("Ceil", "Cos", "Floor", "Round", "Sin", "QuantizeLinear"), (0,)),
    **dict.fromkeys(("GridSample", "RoiAlign", "MaxRoiPool", "Upsample"), (1,)),
    **dict.fromkeys(("Mod", "NonMaxSuppression", "OneHot"), (0, 1)),
    "Range": (0, 1, 2),
    "Resize": (1, 2),
}
_WHOLE_RESULTS = frozenset({"Ceil", "Floor", "Range", "Round"})
_WIDE_INTEGERS = frozenset({ir.DataType.INT32, ir.DataType.INT64, ir.DataType.UINT32, ir.DataType.UINT64})
_LARGE = 1e4  # the usual stand-in for infinity in a mask; added to a score, it leaves no digit of it
_SMALLEST_NORMAL = float(np.finfo(np.float16).smallest_normal)


def sensitive_nodes(flow: Flow, half: ir.DataType) -> dict[ir.Node, Reason]:
    """The nodes to keep in single precision, each with the reason."""
    large, small = _extreme_constants(flow)
    kinds = {
        Reason.QUANTIZED: _quantized(flow),
        Reason.NORMS: [node for node in flow.nodes if node.op_type in _NORMS] + spelt_out_norms(flow),
        Reason.MASKS: _masks(flow, large),
        Reason.INDICES: _index_arithmetic(flow) + _integer_matmuls(flow),
        Reason.SUMS: _until_mixed(flow, [node for node in flow.nodes if node.op_type in _UNBOUNDED]),
    }
    if half == ir.DataType.FLOAT16:
        kinds[Reason.EPSILONS] = _until_mixed(flow, _readers(small))
        kinds[Reason.SQUARES] = _squares_taken_back(flow)
    else:
        kinds[Reason.KERNELS] = [node for node in flow.nodes if node.op_type in _WITHOUT_BF16]
    reasons: dict[ir.Node, Reason] = {}
    for reason, nodes in kinds.items():
        for node in nodes:
            reasons.setdefault(node, reason)
    return reasons


def spelt_out_norms(flow: Flow) -> list[ir.Node]:
    """Normalizations written as a mean of squares. In fp16, any value past 255 overflows them."""
    squares = [node for node in flow.nodes if _is_square(node) and _feeds(node.outputs[0], _MEANS)]
    squares += [node for node in flow.nodes if node.op_type == "ReduceSumSquare"]
    centring = [
        node
        for square in squares
        if (difference := made_by(square.inputs[0], "Sub"))
        and (mean := made_by(difference.inputs[1], *_MEANS))
        for node in (mean, difference)
    ]
    return centring + _until_mixed(flow, squares)


def _squares_taken_back(flow: Flow) -> list[ir.Node]:
    """As in a magnitude or a log-mel. A square loses what is under 0.008, and the root brings that out."""

    def passes_on(node: ir.Node, reached: set[ir.Value]) -> bool:
        pure = all(value in reached or value in flow.constants for value in float_inputs(node))
        return pure and node.op_type in _KEEP_SQUARES

    squared = _spread(flow, (node.outputs[0] for node in flow.nodes if _is_square(node)), passes_on)
    takers = [node for node in flow.nodes if node.op_type in ("Log", "Sqrt") and node.inputs[0] in squared]

    def sources(value: ir.Value) -> list[ir.Value]:
        maker = value.producer()
        return [own for own in maker.inputs if own in squared] if maker else []

    between = reachable((value for node in takers for value in float_inputs(node)), sources)
    return takers + [maker for value in between if (maker := value.producer())]


def _is_square(node: ir.Node) -> bool:
    return node.op_type == "Pow" or (node.op_type == "Mul" and node.inputs[0] is node.inputs[1])


def _feeds(value: ir.Value, op_types: Iterable[str]) -> bool:
    return any(
        reader.op_type in op_types or (reader.op_type in MOVES and _feeds(reader.outputs[0], op_types))
        for reader in value.consumers()
        if reader.op_type != "Concat"
    )


def _readers(values: Iterable[ir.Value]) -> list[ir.Node]:
    return [node for value in values for node in value.consumers() if not is_matmul(node)]


def _extreme_constants(flow: Flow) -> tuple[list[ir.Value], list[ir.Value]]:
    """The constants that hold a very large number, and those that hold only very small ones."""
    tensors = {value: stored_tensor(value) for value in flow.weights}
    fills = (node for node in flow.nodes if node.op_type == "ConstantOfShape")
    tensors |= {node.outputs[0]: node.attributes.get_tensor("value") for node in fills}
    large, small = [], []
    for value, tensor in tensors.items():
        if tensor is not None and tensor.dtype in FLOATS and tensor.size:
            peak = _finite_peak(in_memory(tensor).numpy())
            if peak >= _LARGE:
                large.append(value)
            elif 0 < peak < _SMALLEST_NORMAL:
                small.append(value)
    return large, small


def _finite_peak(array: Array) -> float:
    with np.errstate(invalid="ignore"):
        peak = max(abs(float(array.min())), abs(float(array.max())))
    return peak if np.isfinite(peak) else float(np.abs(array[np.isfinite(array)]).max(initial=0))


def _spread(
    flow: Flow, values: Iterable[ir.Value], passes_on: Callable[[ir.Node, set[ir.Value]], bool]
) -> set[ir.Value]:
    """The values, and the outputs of each node downstream that passes their property on."""
    reached = set(values)
    waiting = list(reached)
    while waiting:
        value = waiting.pop()
        passed = [
            output for node in value.consumers() if passes_on(node, reached) for output in float_outputs(node)
        ]
        for output in (*passed, *flow.aliases.get(value, ())):
            if output not in reached:
                reached.add(output)
                waiting.append(output)
    return reached


def _unmixed(flow: Flow, values: Iterable[ir.Value]) -> set[ir.Value]:
    """The values, and all that is computed from them and constants alone."""

    def passes_on(node: ir.Node, reached: set[ir.Value]) -> bool:
        pure = all(value in reached or value in flow.constants for value in float_inputs(node))
        return pure and not is_matmul(node)

    return _spread(flow, values, passes_on)


def _until_mixed(flow: Flow, nodes: list[ir.Node]) -> list[ir.Node]:
    """The nodes, and those after them up to the one that applies their result to an activation."""
    return nodes + _readers(_unmixed(flow, (value for node in nodes for value in float_outputs(node))))


def _masks(flow: Flow, large: list[ir.Value]) -> list[ir.Node]:
    moved = _spread(flow, flow.inputs, lambda node, _: node.op_type in MOVES)
    given = [
        value
        for value in moved
        if any(node.op_type == "Add" and _feeds(node.outputs[0], {"Softmax"}) for node in value.consumers())
    ]
    given += [
        value
        for node in flow.nodes
        if node.op_type == "Attention"
        for value in node.inputs[3:4]
        if value in moved
    ]
    huge = _spread(flow, large + given, lambda node, _: node.op_type not in _BOUNDING and not is_matmul(node))
    fills = [node for value in large if (node := value.producer())]
    return fills + [node for value in huge for node in value.consumers()]


def _index_arithmetic(flow: Flow) -> list[ir.Node]:
    exact: list[ir.Value] = []  # what comes before these must be exact
    sources: list[ir.Value] = []  # and what is computed from these alone
    takers = []
    for node in flow.nodes:
        if node.op_type in ("Cast", "CastLike") and (source := node.inputs[0]) is not None:
            if source.dtype in _WIDE_INTEGERS:
                sources += float_outputs(node)
            elif (dtype := node.outputs[0].dtype) is not None and dtype.is_integer():
                exact += float_inputs(node)
                takers.append(node)
        given = [value for index in _EXACT_INPUTS.get(node.op_type, ()) if (value := input_at(node, index))]
        exact += given
        if given and node.op_type not in ("Resize", "Upsample"):
            takers.append(node)
        if node.op_type in _WHOLE_RESULTS:
            sources += [value for value in (*given, *node.outputs) if value.dtype in FLOATS]
    before = _upstream(exact)
    # The range that a quantizer takes of its input comes back in when the result is scaled.
    sources += [node.outputs[0] for node in before if node.op_type in ("ReduceMax", "ReduceMin")]
    after = _unmixed(flow, sources)
    comparisons = [
        node
        for node in _readers(after)
        if not float_outputs(node) and all(v in after or v in flow.constants for v in float_inputs(node))
    ]
    return takers + before + comparisons + [made for value in after if (made := value.producer())]


def deciding_nodes(flow: Flow) -> list[ir.Node]:
    """Roundings and box suppressions, with what computes their inputs."""
    takers = [node for node in flow.nodes if node.op_type in ("Ceil", "Floor", "NonMaxSuppression", "Round")]
    return takers + _upstream(value for node in takers for value in node.inputs[:2])


def _integer_matmuls(flow: Flow) -> list[ir.Node]:
    """Matmuls of integers that pass through floats, and whose result becomes an integer again."""
    casts = [node for node in flow.nodes if node.op_type == "Cast"]
    makers = [node for node in casts if not float_inputs(node)]
    makers += [node for node in flow.nodes if node.op_type == "Round"]
    whole = _unmixed(flow, (value for node in makers for value in float_outputs(node)))
    values = [value for node in casts if not float_outputs(node) for value in float_inputs(node)]
    # Past a rounding, the result is a quantizer's code, which half precision moves by one step at most.
    values += [v for node in _upstream(values, {"Round"}) for v in float_inputs(node)]
    matmuls = [
        node
        for value in values
        if (node := value.producer()) and is_matmul(node) and not whole.isdisjoint(float_inputs(node))
    ]
    return matmuls + _upstream(value for node in matmuls for value in node.inputs)


def _upstream(values: Iterable[ir.Value | None], stops: Container[str] = ()) -> list[ir.Node]:
    """The nodes that compute the values, as far back as the last matmul or convolution."""
    found: dict[ir.Node, None] = {}
    waiting = list(values)
    while waiting:
        value = waiting.pop()
        node = value.producer() if value is not None and value.dtype in FLOATS else None
        if node and node not in found and not is_matmul(node) and node.op_type not in stops:
            found[node] = None
            waiting += node.inputs
    return list(found)


def _quantized(flow: Flow) -> list[ir.Node]:
    """A cast between a Q/DQ pair and its layer would stop TensorRT from running that layer in int8."""
    quantizers = [node for node in flow.nodes if node.op_type == "QuantizeLinear"]
    restorers = [node for node in flow.nodes if node.op_type == "DequantizeLinear"]
    activations = [node for node in restorers if made_by(node.inputs[0], *MOVES, "QuantizeLinear")]
    restored = _spread(flow, (node.outputs[0] for node in activations), lambda node, _: node.op_type in MOVES)
    layers = [node for value in restored for node in value.consumers()]
    weights = _upstream(value for node in layers for value in node.inputs)
    return quantizers + activations + layers + weights + _upstream(node.inputs[0] for node in quantizers)
