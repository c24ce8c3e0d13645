"""Which tensors of the reference a candidate would round, and to what format."""

from collections.abc import Collection, Iterable, Iterator

import onnx_ir as ir

from farm.workers.convert.repairs.precision.flow import Flow, is_matmul
from farm.workers.convert.repairs.precision.retype import retype
from farm.workers.convert.repairs.precision.sensitive import Reason, deciding_nodes, sensitive_nodes
from farm.workers.convert.repairs.precision.slots import HALVES, float_slots, working_type
from farm.workers.graph.editing import EditedModel
from farm.workers.graph.facts import HIDDEN_MATMULS, STEPS, Downstream, is_quantized
from farm.workers.graph.nodes import (
    REARRANGING,
    all_values,
    attribute,
    input_at,
    made_by,
    rank_of,
    reachable,
    stored_tensor,
)
from farm.workers.verify.arithmetic import Arithmetic, Step
from farm.workers.verify.formats import (
    BF16,
    CODES,
    CPU_FP32,
    FP8,
    FP16,
    GPU_FP32,
    INT8,
    TF32,
    TRUNCATED_TF32,
    Format,
)

_TYPE = ir.DataType
_FLOATS = (_TYPE.FLOAT, _TYPE.DOUBLE)  # half types have been widened by the time that this is asked
_EXACT = (Reason.MASKS, Reason.INDICES)
_SAMPLING = ("GridSample", "MaxRoiPool", "RoiAlign")  # only their positions are exact
_UNTYPED = {"Constant", "ConstantOfShape", "If", "Loop", "Scan"}  # rounded where they are read
# Their results are some of their inputs' values, as they were.
_COPYING = (
    REARRANGING
    | {"Abs", "Compress", "Concat", "DepthToSpace", "Dropout", "Expand", "Gather", "GatherElements"}
    | {"GatherND", "MaxPool", "Neg", "Pad", "Relu", "Shape", "Size", "Slice", "SpaceToDepth", "Split"}
    | {"Tile", "Trilu", "Where", *_UNTYPED}
)
# From this input on, their floats are settings that decide sizes or codes.
_SETTINGS = {"Range": 0, "Resize": 1, "Upsample": 1, "OneHot": 0, "QuantizeLinear": 1, "DequantizeLinear": 1}
_SETTINGS |= {"NonMaxSuppression": 3, "Pow": 1}
# What the converter writes out as matmuls, or onnxruntime has fused with one.
_ALSO_MULTIPLY = ("MatMul", "Gemm", "Conv", "Attention", "DFT", "Linear")
_HALF = {"fp16": (FP16, _TYPE.FLOAT16), "bf16": (BF16, _TYPE.BFLOAT16)}

# A tensor, its format, and the one reader that gets it so. None stands for all.
Site = tuple[ir.Value, Format, tuple[ir.Node, int] | None]


class Sites:
    """Finding them widens the model's own half-precision nodes."""

    def __init__(self, edited: EditedModel, arithmetic: Arithmetic, exact_inputs: Collection[str]) -> None:
        self._edited = edited
        self._arithmetic = arithmetic
        self.fine = GPU_FP32 if arithmetic.on_gpu else CPU_FP32
        self._formats = self._working_formats()
        nodes, downstream = list(edited.graph.all_nodes()), Downstream(edited.graph)
        sources = [v for v in edited.graph.inputs if v.name not in exact_inputs]
        sources += [v for v in all_values(edited.model) if (t := stored_tensor(v)) is not None and t.size > 8]
        inexact = downstream.of(sources)
        steps = set(filter(_is_step, nodes))
        deciding = [v for node in nodes for v in (node.inputs if node in steps else _settings(node)) if v]
        self._exact = set(reachable(deciding, _made_from)) - inexact  # arithmetic on sizes
        rounded = {value for value in inexact if value.dtype in _FLOATS}
        self.steps = [node for node in nodes if node in steps and not rounded.isdisjoint(node.inputs)]
        self.stepped = downstream.names(v for node in self.steps for v in node.outputs)  # these may flip
        self.reached: dict[Format, set[str]] = {}  # the tensors that each format's errors get to
        self.found = list(self._sites(nodes, downstream))
        for format_ in {format_ for _, format_, _ in self.found}:
            made = (
                v
                for value, own, reader in self.found
                if own == format_
                for v in (reader[0].outputs if reader else [value])
            )
            self.reached[format_] = downstream.names(made)

    def _working_formats(self) -> dict[ir.Node, Format]:
        """The nodes that work in half precision. The model's own such nodes are widened."""
        model = self._edited.model
        opset, flow = model.opset_imports[""], Flow(model)
        types = {node: working_type(node, float_slots(node, opset)) for node in flow.nodes}
        own = {
            node: FP16 if dtype == _TYPE.FLOAT16 else BF16 for node, dtype in types.items() if dtype in HALVES
        }
        asked = {}
        if half := _HALF.get(self._arithmetic.precision):
            kept = sensitive_nodes(flow, half[1])
            # Others' tools are not as careful as the converter. Only masks and positions must be exact.
            asked = {n: half[0] for n in flow.nodes if kept.get(n) not in _EXACT or n.op_type in _SAMPLING}
            if self._arithmetic.is_foreign:
                asked |= {n: half[0] for n in deciding_nodes(flow) if kept.get(n) == Reason.INDICES}
        if own:
            retype(model, dict.fromkeys(own, _TYPE.FLOAT), convert_weights=False)
        return own | {node: max(format_, own.get(node, format_)) for node, format_ in asked.items()}

    def _sites(self, nodes: list[ir.Node], downstream: Downstream) -> Iterator[Site]:
        working = {node: self._formats.get(node, self.fine) for node in nodes}
        operands = {node: self._operand_format(node, working[node]) for node in nodes}
        # Beside coarser errors, those of float32 would only cost time.
        noisy = downstream.of(v for node in nodes if operands[node] > self.fine for v in node.outputs)
        held: dict[ir.Value, Format] = {}
        for node in nodes:
            if node.op_type in _COPYING:
                formats = [held.get(value) for value in self._floats(node.inputs)]
                if formats and all(formats):
                    held |= dict.fromkeys(node.outputs, min(filter(None, formats)))
                is_cast = working[node] > self.fine and node.op_type not in _UNTYPED
                for value in self._floats(node.outputs):
                    if self._gets_new_codes(value) or (
                        is_cast and held.get(value, self.fine) < working[node]
                    ):
                        held[value] = INT8 if self._gets_new_codes(value) else working[node]
                        yield value, held[value], None
                continue
            settings = _settings(node)
            for index, operand in enumerate(node.inputs):
                if not self._floats([operand]) or operand is None or operand in settings:
                    continue
                wanted = self._own_format(operand, index, operands[node], working[node])
                wanted = self.fine if index and node.op_type in _SAMPLING else wanted
                is_idle = wanted == self.fine and (operand in noisy or stored_tensor(operand) is not None)
                if not is_idle and (operand not in held or held[operand].unit < wanted.unit):
                    yield operand, wanted, (node, index)
            for value in self._floats(node.outputs):
                format_ = INT8 if self._gets_new_codes(value) else working[node]
                if format_ > self.fine or value not in noisy:
                    held[value] = format_
                    yield value, format_, None

    def _gets_new_codes(self, value: ir.Value) -> bool:
        """Whether the candidate quantizes it for all its readers. Moved values keep their codes."""
        steps = self._arithmetic.steps
        if not ((step := steps.get(value.name or "")) and step.is_shared):
            return False
        moving = made_by(value, *_COPYING)
        before = steps.get(source.name or "") if moving and (source := input_at(moving, 0)) else None
        return not (before and before.is_shared and before.size == step.size)

    def _own_format(self, value: ir.Value, index: int, operands: Format, working: Format) -> Format:
        """An int8 matmul adds its bias in 32 bits, and a candidate may leave any operand as a float."""
        step = self._arithmetic.steps.get(value.name or "", Step())
        if operands in (INT8, FP8):
            return working if step is None or (index == 2 and rank_of(value) == 1) else operands
        return INT8 if step and step.size is not None and stored_tensor(value) is not None else operands

    def _operand_format(self, node: ir.Node, working: Format) -> Format:
        arithmetic = self._arithmetic
        if is_quantized(node):
            return max(working, CODES)
        is_hidden = node.op_type in HIDDEN_MATMULS
        has_matmuls = node.op_type != "MatMul" and any(part in node.op_type for part in _ALSO_MULTIPLY)
        if not (is_matmul(node) or is_hidden or has_matmuls):
            return working
        if arithmetic.precision in ("int8", "fp8"):
            return INT8 if arithmetic.precision == "int8" else FP8
        has_tf32 = arithmetic.precision == "tf32" or (arithmetic.on_gpu and arithmetic.precision != "fp32")
        if working != self.fine or not (has_tf32 or (is_hidden and arithmetic.hidden_tf32)):
            return working
        return TRUNCATED_TF32 if "Conv" in node.op_type else TF32

    def _floats(self, values: Iterable[ir.Value | None]) -> list[ir.Value]:
        tensors = (v for v in values if v and v.name and isinstance(v.type, ir.TensorType))
        return [value for value in tensors if value.dtype in _FLOATS and value not in self._exact]


def _is_step(node: ir.Node) -> bool:
    to = attribute(node, "to") if node.op_type == "Cast" else None
    return node.op_type in STEPS or (to is not None and not _TYPE(to).is_floating_point())


def _settings(node: ir.Node) -> list[ir.Value | None]:
    return list(node.inputs[_SETTINGS.get(node.op_type, len(node.inputs)) :])


def _made_from(value: ir.Value) -> list[ir.Value]:
    node = value.producer()
    return [v for v in node.inputs if v] if node and node.op_type not in ("Shape", "Size") else []
