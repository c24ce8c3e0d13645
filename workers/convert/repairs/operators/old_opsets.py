"""Forms from early opsets that onnxruntime does not run, or runs in another way than TensorRT."""

import numpy as np
import onnx_ir as ir

from farm.workers.convert.rewriting import Context
from farm.workers.graph.loading import make_names_unique
from farm.workers.graph.nodes import attribute, rank_of, required_inputs, size_of, stored_tensor
from farm.workers.graph.old_forms import RESIZE_WITHOUT_MODES, may_shrink_unevenly
from farm.workers.graph.opsets import upgraded

_FIRST_MODERN = 7
_LAST_WITH_SPATIAL = 8
_GONE = ("broadcast", "consumed_inputs", "is_test")
_PAIRWISE = ("Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "Pow", "Sub", "Xor")


def leave_old_opset(context: Context) -> None:
    """Broadcasting went by an attribute. ONNX's own converter mends that only where every size is static."""
    if (first := context.opset_as_read) >= _FIRST_MODERN:
        return
    if first < _FIRST_MODERN - 1:
        try:
            context.model = upgraded(context.model, _FIRST_MODERN - 1)
        except RuntimeError:
            return  # the parser may still take it as it is
        make_names_unique(context.model)
    context.infer()
    trailing = {node: _axes_after(node) for node in context.nodes(*_PAIRWISE, "PRelu")}
    for node, count in trailing.items():
        if count is None:
            context.block(node, "it broadcasts from an axis, and the ranks of its inputs are not known")
            return
    context.model.opset_imports[""] = _FIRST_MODERN
    for node, count in trailing.items():
        node.attributes.pop("axis", None)
        if count:
            b, operand = context.builder(node), required_inputs(node, 2)[1]
            node.replace_input_with(1, b.Unsqueeze(operand, axes=np.arange(count) + (rank_of(operand) or 0)))
            b.insert_before(node)
    for node in context.nodes():
        for name in () if node.domain else _GONE:
            node.attributes.pop(name, None)
        if node.op_type in ("RNN", "GRU", "LSTM"):
            node.attributes.pop("output_sequence", None)
        elif node.op_type == "Upsample" and "height_scale" in node.attributes:
            scales = [1.0, 1.0, *(node.attributes.pop(f"{side}_scale").value for side in ("height", "width"))]
            node.attributes["scales"] = ir.AttrFloat32s("scales", scales)
            if attribute(node, "mode") == "bilinear":
                node.attributes["mode"] = ir.AttrString("mode", "linear")
    context.upgraded_from = first
    description = f"a model of opset {first} is raised to opset 7, with its broadcasting written out"
    context.record("old-broadcasting", description, [node for node, count in trailing.items() if count])


def drop_spatial(context: Context) -> None:
    """With `spatial=0` each pixel has statistics of its own. MXNet wrote it for those of whole channels."""
    for node in context.nodes("BatchNormalization") if context.opset_as_read <= _LAST_WITH_SPATIAL else ():
        if attribute(node, "spatial", 1):
            continue
        context.infer()
        del node.attributes["spatial"]
        b, (x, scale, shift, mean, variance) = context.builder(node), required_inputs(node, 5)
        if rank_of(scale) != 1:
            deviation = b.Sqrt(b.Add(variance, attribute(node, "epsilon", 1e-5)))
            b.replace(node, [b.Add(b.Mul(b.Sub(x, mean), b.Div(scale, deviation)), shift)])
        context.record("batch-norm-spatial", "a BatchNormalization goes by the shape of its weights", [node])


def round_as_onnxruntime(context: Context) -> None:
    """Raising the opset sees to it. Scales that only a run knows are left alone, since most enlarge."""
    nodes = context.nodes("Resize") if context.opset_as_read == RESIZE_WITHOUT_MODES == context.opset else []
    if nodes := [n for n in nodes if stored_tensor(n.inputs[1]) and may_shrink_unevenly(n, n.inputs[1])]:
        context.record(
            "resize-rounding", "a Resize of opset 10 picks the pixels that onnxruntime picks", nodes
        )
        context.prepare()


def _axes_after(node: ir.Node) -> int | None:
    """How many axes of size 1 the second operand needs behind it."""
    x, operand = required_inputs(node, 2)
    if node.op_type == "PRelu":  # it had one slope for each channel
        axis = 1 if rank_of(operand) == 1 and size_of(operand, 0) != 1 else None
    else:
        axis = attribute(node, "axis") if attribute(node, "broadcast") else None
    if axis is None:
        return 0
    whole, part = rank_of(x), rank_of(operand)
    return None if whole is None or part is None else max(whole - axis % whole - part, 0)
