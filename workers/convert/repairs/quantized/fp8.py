"""fp8 came with sm89, and an engine that has it does not run on earlier cards."""

import onnx_ir as ir

from farm.errors import ModelError
from farm.records.budget import FIRST_WITH_FP8
from farm.records.targets import RTX_CAPABILITIES, Target
from farm.workers.convert.context import Context
from farm.workers.convert.repairs.quantized.pairs import code_type

_FP8 = ir.DataType.FLOAT8E4M3FN


def require_fp8(target: Target) -> None:
    if target.capability and target.capability < FIRST_WITH_FP8:
        raise ModelError(
            f"{target} has no fp8 arithmetic, which came with sm{FIRST_WITH_FP8}",
            "use --precision int8 or fp16 for this target, on a model that is not quantized",
            code="unsupported-precision",
        )


def warn_of_cards_without_fp8(context: Context) -> None:
    if not (context.nodes("DequantizeLinear") and context.may_have(_FP8)):
        return
    if all(code_type(node) != _FP8 for node in context.nodes("DequantizeLinear")):
        return
    require_fp8(context.task.target)
    if context.task.target.capability is None:
        lacking = ", ".join(f"sm{own}" for own in RTX_CAPABILITIES if own < FIRST_WITH_FP8)
        context.warn(
            f"the engine uses fp8, which the cards before sm{FIRST_WITH_FP8} lack ({lacking}: RTX 20 and 30, "
            "T4, A10, A100); for those, build it in int8 or fp16"
        )
