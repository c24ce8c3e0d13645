"""Einsum with capitals, which ONNX allows and the parser does not."""

from string import ascii_lowercase

import onnx_ir as ir

from farm.workers.convert.rewriting import Builder, CannotRepairError, rewrite
from farm.workers.graph.nodes import attribute


@rewrite(
    "Einsum",
    name="einsum-letters",
    description="the capitals in an Einsum's equation became small letters",
    when=lambda _, node: any(map(str.isupper, attribute(node, "equation"))),
)
def einsum_letters(node: ir.Node, b: Builder) -> ir.Value:
    equation = attribute(node, "equation").replace(" ", "")
    letters = sorted(set(filter(str.isalpha, equation)))
    if len(letters) > len(ascii_lowercase):
        raise CannotRepairError(f"its equation has {len(letters)} letters, and TensorRT knows only 26")
    # The letters keep their order, which is that of the result's axes where the equation leaves them out.
    renamed = equation.translate(str.maketrans(dict(zip(letters, ascii_lowercase, strict=False))))
    return b.again(node, *node.inputs, equation=renamed)[0]
