"""What ONNX's version converter refuses, or converts to another meaning than onnxruntime gives it."""

from collections.abc import Iterable

import onnx
import onnx_ir as ir

from farm.workers.graph.nodes import attribute, stored_tensor

_LAST_WITH_A_FLOAT_MASK = 9
RESIZE_WITHOUT_MODES = 10
# Its coordinates are those of half_pixel, plus a half.
_FOR_NEAREST, _ROUNDED_ALIKE = (
    b"tf_half_pixel_for_nn",
    {b"floor": b"round_prefer_ceil", b"round_prefer_floor": b"ceil"},
)


def before_upgrade(graphs: Iterable[onnx.GraphProto], opset: int) -> None:
    graphs = list(graphs)
    read = {name for graph in graphs for node in graph.node for name in node.input}
    read |= {value.name for graph in graphs for value in graph.output}
    for node in (node for graph in graphs for node in graph.node if not node.domain):
        if (
            node.op_type == "Dropout"
            and opset <= _LAST_WITH_A_FLOAT_MASK
            and read.isdisjoint(node.output[1:])
        ):
            del node.output[1:]
        elif node.op_type == "Resize":
            _centre_pixels(node)


def _centre_pixels(node: onnx.NodeProto) -> None:
    given = {own.name: own for own in node.attribute}
    defaults = {
        "coordinate_transformation_mode": b"",
        "mode": b"nearest",
        "nearest_mode": b"round_prefer_floor",
    }
    mapping, mode, rounding = (given[name].s if name in given else own for name, own in defaults.items())
    if (mapping, mode) == (_FOR_NEAREST, b"nearest") and rounding in _ROUNDED_ALIKE:
        given["coordinate_transformation_mode"].s = b"half_pixel"
        own = given.get("nearest_mode") or node.attribute.add(
            name="nearest_mode", type=onnx.AttributeProto.STRING
        )
        own.s = _ROUNDED_ALIKE[rounding]


def may_shrink_unevenly(node: ir.Node, scales: ir.Value | None) -> bool:
    """Of a Resize at opset 10, where onnxruntime rounds a pixel's place up along the axes that shrink."""
    known = stored_tensor(scales)
    is_uneven = known is None or any(
        0 < scale < 1 and not float(1 / scale).is_integer() for scale in known.numpy()
    )
    return attribute(node, "mode", "nearest") == "nearest" and is_uneven


def after_upgrade(model: ir.Model, opset: int) -> None:
    """A Resize from opset 10 first shrinks, rounding up, and then grows, rounding down."""
    for node in list(model.graph.all_nodes()) if opset == RESIZE_WITHOUT_MODES else ():
        if node.op_type != "Resize" or node.domain or not may_shrink_unevenly(node, node.inputs[2]):
            continue
        (x, region, scales), tape = node.inputs[:3], ir.tape.Tape()
        one = tape.op("Constant", [], {"value": ir.tensor([1], ir.DataType.FLOAT)})
        rounding_up = {**node.attributes, "nearest_mode": ir.AttrString("nearest_mode", "ceil")}
        node.replace_input_with(0, tape.op("Resize", [x, region, tape.op("Min", [scales, one])], rounding_up))
        node.replace_input_with(2, tape.op("Max", [scales, one]))
        for index, made in enumerate(tape.nodes):
            made.name = made.outputs[0].name = f"{node.outputs[0].name}/shrinking_{index}"
        assert node.graph is not None
        node.graph.insert_before(node, tape.nodes)
