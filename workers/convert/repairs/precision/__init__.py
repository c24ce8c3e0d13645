"""Rewrite a graph to the precision that a job asks for."""

import onnx_ir as ir

from farm.errors import ModelError
from farm.records.budget import FIRST_WITH_BF16
from farm.workers.convert.context import Context
from farm.workers.convert.repairs.precision.emulation import emulate_half_precision
from farm.workers.convert.repairs.precision.narrowing import narrow
from farm.workers.convert.repairs.precision.widening import widen, widen_norms
from farm.workers.convert.repairs.quantized.fp8 import warn_of_cards_without_fp8

__all__ = ["apply_precision", "emulate_half_precision"]


def apply_precision(context: Context) -> None:
    warn_of_cards_without_fp8(context)
    match context.task.spec.graph.precision:
        case "model":
            widen_norms(context)
        case "fp32":
            widen(context)
        case "fp16":
            narrow(context, ir.DataType.FLOAT16)
        case "bf16":
            target = context.task.target
            if target.capability and target.capability < FIRST_WITH_BF16:
                raise ModelError(
                    f"{target} has no bf16 arithmetic, which came with sm{FIRST_WITH_BF16}",
                    "use --precision fp16 for this target",
                    code="unsupported-precision",
                )
            narrow(context, ir.DataType.BFLOAT16)
