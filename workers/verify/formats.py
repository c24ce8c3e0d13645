"""The number formats whose roundings are allowed for."""

from dataclasses import dataclass

FINITE = 1e30  # a value this large counts as infinite
NEGLIGIBLE = 1e-30


@dataclass(frozen=True, order=True)
class Format:
    unit: float  # the largest error of one rounding, relative to the value
    name: str
    dropped_bits: int = 13
    may_truncate: bool = False


# float32 is taken for coarser than it is: sums in another order, and a GPU's approximate functions, differ by
# more than one rounding.
CPU_FP32, GPU_FP32 = Format(2**-20, "fp32"), Format(2**-18, "fp32")
TF32, FP16, BF16 = Format(2**-11, "tf32"), Format(2**-11, "fp16"), Format(2**-8, "bf16", 16)
# Some of TensorRT's convolutions cut their operands' low bits off. Those errors all point to zero, so they
# add up from layer to layer.
TRUNCATED_TF32 = Format(2**-11, "tf32", may_truncate=True)
# Before a quantizer of the model's own. It moves a few codes in a hundred, as any other arithmetic would.
CODES = Format(2**-9, "quantized")
INT8, FP8 = Format(2**-7, "int8"), Format(2**-4, "fp8", 20)
