"""Each quantized operator, in the forms that onnxruntime's quantizers write."""

import ml_dtypes
import numpy as np

from tests.support.rewrites import Fed, floats, integers, one_node, written

F, U8, I8, I32 = np.float32, np.uint8, np.int8, np.int32
X = Fed(floats(2, 5, 16), (0, 1))
# Seven bits: with eight, onnxruntime's own sums saturate on a CPU without VNNI.
W = integers(I8, 16, 8, low=-64, high=63)
KERNELS = integers(I8, 4, 3, 3, 3, low=-64, high=63)
STEPS = np.linspace(0.011, 0.023, 8, dtype=F)
ROWS = Fed(integers(U8, 2, 5, 16), (0, 1)), F(0.0213), U8(120)
IMAGE = Fed(integers(U8, 2, 3, 8, 8), (0,)), F(0.0213), U8(120)
RESULT = F(0.0517), U8(100)


def qlinear(op_type, *inputs, **attributes):
    return one_node(op_type, *inputs, outputs=(U8,), **attributes)


def pair(zero, scale=0.0213, middle="Identity(q)"):
    text = f"""(float[n, 3, 8, 8] x) => (float[n, ?, ?, ?] y) {{
        q = QuantizeLinear(x, scale, zero)
        moved = {middle}
        y = DequantizeLinear(moved, scale, zero)
    }}"""
    return written(text, {"x": floats(2, 3, 8, 8)}, 21, scale=F(scale), zero=zero)


def convolution(x_zero, kernels, w_zero):
    text = """(float[n, 3, 8, 8] x) => (float[n, 4, 6, 6] y) {
        q = QuantizeLinear(x, scale, zero)
        image = DequantizeLinear(q, scale, zero)
        w = DequantizeLinear<axis = 0>(kernels, steps, w_zero)
        b = DequantizeLinear<axis = 0>(bias, bias_steps)
        y = Conv(image, w, b)
    }"""
    weights = {"kernels": kernels, "steps": STEPS[:4], "w_zero": np.full(4, w_zero)}
    weights |= {"bias": integers(I32, 4, low=-999, high=999), "bias_steps": STEPS[:4] * F(0.0213)}
    return written(text, {"x": floats(2, 3, 8, 8)}, scale=F(0.0213), zero=x_zero, **weights)


def scalar(code, zero):
    """As `quantize_static` leaves the constants of attention and Gelu."""
    text = (
        "(float[n, 4] x) => (float[n, 4] y) { factor = DequantizeLinear(c, scale, zero) y = Mul(x, factor) }"
    )
    return written(text, {"x": floats(2, 4)}, 19, c=code, scale=F(0.1), zero=zero)


def nbits(bits, *rest, rows=80, block=32):
    blocks = -(-rows // block)
    packed, scales = integers(U8, 8, blocks, block * bits // 8), floats(8 * blocks, scale=0.02)
    x = Fed(floats(2, 5, rows), (0, 1))
    return one_node("MatMulNBits", x, packed, scales, *rest, K=rows, N=8, bits=bits, block_size=block)


def bnb4(kind):
    sizes = {"K": 16, "N": 8, "block_size": 32}
    return one_node("MatMulBnb4", X, integers(U8, 64), np.abs(floats(4)), quant_type=kind, **sizes)


def gather_blocks(table, *rest, **attributes):
    ids = Fed(integers(np.int64, 2, 5, low=0, high=9), (0, 1))
    return one_node(
        "GatherBlockQuantized", table, ids, floats(10, 2), *rest, block_size=16, opset=21, **attributes
    )


_NIBBLES = integers(I8, 10, 32, low=-8, high=7).astype(ml_dtypes.int4)


def _around_ties(scale):
    """Each half step, and the floats on either side of it."""
    ties = ((np.arange(-128, 127) + 0.5) * scale).astype(F)
    return np.concatenate([np.nextafter(ties, F(-9)), ties, np.nextafter(ties, F(9))])


_DYNAMIC = {"domain": "", "outputs": (U8, F, U8)}
# Codes that a quotient with an error in its last bit would get wrong.
TIES = {
    "fixed": one_node(
        "QuantizeLinear", Fed(_around_ties(F(0.0213))), F(0.0213), U8(130), domain="", outputs=(U8,)
    ),
    "dynamic": one_node("DynamicQuantizeLinear", Fed(_around_ties(F(5 / 255)).clip(-2, 2)), **_DYNAMIC),
    "dynamic-half-steps": one_node("DynamicQuantizeLinear", Fed(F(np.arange(-30, 21) / 10)), **_DYNAMIC),
}

SCALARS = {
    "scalar-int8": scalar(I8(5), I8(0)),
    "scalar-centred": scalar(U8(140), U8(128)),
    "scalar-fp8": scalar(*np.array([5, 0], ml_dtypes.float8_e4m3fn)),
}

# Their results are floats, or sums that are exact.
EXACT = {
    "dynamic-quantize": one_node("DynamicQuantizeLinear", X, domain="", outputs=(U8, F, U8)),
    "dynamic-quantize-zeros": one_node(
        "DynamicQuantizeLinear", Fed(np.zeros(4, F)), domain="", outputs=(U8, F, U8)
    ),
    "matmul-integer": one_node(
        "MatMulInteger", ROWS[0], W, U8(9), integers(I8, 8, low=-5, high=5), domain="", outputs=(I32,)
    ),
    "conv-integer": one_node(
        "ConvInteger", IMAGE[0], KERNELS.view(U8), U8(9), U8(130), domain="", outputs=(I32,), pads=[1] * 4
    ),
    "matmul-to-float": one_node("MatMulIntegerToFloat", ROWS[0], W, F(0.02), STEPS, U8(7), None, floats(8)),
    "dynamic-matmul": one_node("DynamicQuantizeMatMul", X, W, STEPS, np.ones(8, I8), floats(8)),
    "gemm-to-float": one_node(
        "QGemm",
        Fed(integers(U8, 3, 16)),
        *ROWS[1:],
        W.T.copy(),
        STEPS,
        np.ones(8, I8),
        I32(range(8)),
        transB=1,
        alpha=0.5,
    ),
    "attention": one_node(
        "QAttention",
        ROWS[0],
        integers(I8, 16, 48, low=-64, high=63),
        floats(48),
        F(0.01),
        F(0.01),
        Fed(I32([5, 3]), (0,)),
        U8(128),
        I8(0),
        num_heads=2,
    ),
    "embed": one_node(
        "QEmbedLayerNormalization",
        *[Fed(integers(I32, 2, 5, low=0, high=1), (0, 1))] * 2,
        *integers(U8, 3, 6, 16),
        *integers(U8, 2, 16),
        Fed(np.ones((2, 5), I32), (0, 1)),
        *STEPS[:5],
        *U8([120, 130, 140, 0, 100]),
        outputs=(F, I32),
    ),
    "pair-asymmetric": pair(I8(-20)),
    "pair-unsigned": pair(U8(0)),
    "pair-16-bit": pair(np.uint16(30000), 1.1e-4),
    "pair-4-bit": pair(np.array(5, ml_dtypes.uint4), 0.31, "Transpose<perm = [0, 1, 3, 2]>(q)"),
    "pair-by-channel": pair(U8([0, 99, 200]), [0.011, 0.021, 0.031]),
    "pair-around-pool": pair(U8(99), middle="MaxPool<kernel_shape = [2, 2]>(q)"),
    "pair-symmetric-around-transpose": pair(I8(0), middle="Transpose<perm = [0, 1, 3, 2]>(q)"),
    "conv-symmetric": convolution(I8(0), KERNELS, I8(0)),
    "conv-centred": convolution(U8(128), KERNELS.view(U8), U8(128)),
    "conv-asymmetric": convolution(U8(77), KERNELS, I8(0)),
    "dequantize-blocks": one_node(
        "DequantizeLinear",
        Fed(integers(U8, 3, 7)),
        floats(3, 2),
        integers(U8, 3, 2),
        domain="",
        opset=21,
        block_size=4,
    ),
    "quantize-scale-is-input": one_node(
        "QuantizeLinear", X, Fed(F(0.02)), Fed(U8(3)), domain="", outputs=(U8,)
    ),
    "4-bit": nbits(4),
    "4-bit-zero-points-and-bias": nbits(4, integers(U8, 8 * 2), None, floats(8)),
    "4-bit-float-zero-points": nbits(4, floats(8 * 3) + 8),
    "int4": nbits(4, rows=128),
    "int4-zero-points": nbits(4, integers(U8, 8 * 2), None, floats(8), rows=128),
    "int4-pair": written(
        """(float[n, 32] x) => (float[n, 10] y) {
            rows = DequantizeLinear<axis = 0, block_size = 16>(w, scales)
            y = MatMul(x, rows)
        }""",
        {"x": floats(2, 32)},
        21,
        w=_NIBBLES.T.copy(),
        scales=floats(2, 10),
    ),
    "fp4": bnb4(0),
    "nf4": bnb4(1),
    "8-bit": nbits(8, integers(U8, 8 * 3)),
    "gather-int4": gather_blocks(_NIBBLES, _NIBBLES[:, :2].copy()),
    "gather-packed": gather_blocks(integers(U8, 10, 16), bits=4),
    **SCALARS,
}

# Their results are codes, of which one near a tie may round the other way.
ROUNDED = {
    "matmul": qlinear("QLinearMatMul", *ROWS, W, STEPS, np.zeros(8, I8), *RESULT, domain=""),
    "conv": qlinear(
        "QLinearConv",
        *IMAGE,
        KERNELS,
        STEPS[:4],
        np.zeros(4, I8),
        *RESULT,
        I32([900, -900, 0, 5]),
        domain="",
        pads=[1] * 4,
    ),
    "conv-channels-last": qlinear(
        "QLinearConv",
        Fed(integers(U8, 2, 8, 8, 3)),
        *IMAGE[1:],
        KERNELS,
        STEPS[:4],
        np.zeros(4, I8),
        *RESULT,
        channels_last=1,
    ),
    "gemm": qlinear("QGemm", Fed(integers(U8, 3, 16)), *ROWS[1:], W, F(0.01), I8(0), None, *RESULT),
    "add": qlinear("QLinearAdd", *ROWS, integers(U8, 16), F(0.031), U8(7), *RESULT),
    "mul": qlinear("QLinearMul", *ROWS, integers(U8, 16), F(0.011), U8(0), *RESULT),
    "sigmoid": qlinear("QLinearSigmoid", *ROWS, F(1 / 256), U8(0)),
    "leaky-relu": qlinear("QLinearLeakyRelu", *ROWS, *RESULT, alpha=0.2),
    "softmax": qlinear("QLinearSoftmax", *ROWS, F(1 / 256), U8(0), axis=1),
    "average-pool": qlinear("QLinearAveragePool", *IMAGE, *RESULT, kernel_shape=[3, 3], pads=[1] * 4),
    "global-pool": qlinear("QLinearGlobalAveragePool", *IMAGE, F(0.005), U8(100), channels_last=1),
    "max-pool": qlinear("NhwcMaxPool", IMAGE[0], kernel_shape=[2, 2]),
    "concat": qlinear("QLinearConcat", *RESULT, *ROWS, ROWS[0], F(0.04), U8(3), axis=2),
    "where": qlinear("QLinearWhere", Fed(floats(2, 5, 16) > 0), *ROWS, ROWS[0], F(0.04), U8(3), *RESULT),
}
ROUNDED["softmax"].model.graph.node[0].attribute.add(name="opset", i=13, type="INT")
