"""Products, in the node named "subject", whose sign matters to what follows."""

import numpy as np

from tests.support.rewrites import floats, written

_WEIGHTS = {
    "w": floats(32, 32, 1, 1, scale=0.2),
    "wide": floats(32, 32, 3, 3, scale=0.06),
    "gains": floats(32, 1, 1),
    "zero": np.float32(0),
    "half": np.float32(0.5),
}
_POOLED = "p = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(x)"
_CONVOLVED = "a = Conv(x, w) b = Conv<pads = [1, 1, 1, 1]>(u, wide)"


def _product(body):
    text = f"(float[n, 32, 56, 56] x, float[n, 32, 56, 56] u) => (float[n, 32, 56, 56] y) {{ {body} }}"
    x = floats(1, 32, 56, 56)
    used = {name: array for name, array in _WEIGHTS.items() if f" {name})" in text}
    return written(text, {"x": x, "u": x[:, ::-1].copy()}, **used)


AT_RISK = {
    f"two-convolutions-{step.lower()}": _product(f"{_CONVOLVED} [subject] m = Mul(a, b) y = {step}(m)")
    for step in ("Relu", "Abs", "Tanh", "Erf", "Sign", "Softsign")
} | {
    "into-a-convolution": _product(
        "[subject] m = Mul(x, u) r = Relu(m) y = Conv<pads = [1, 1, 1, 1]>(r, wide)"
    ),
    "by-a-gate": _product("a = Conv(x, w) g = GlobalAveragePool(u) [subject] m = Mul(a, g) y = Relu(m)"),
    "by-weights": _product(f"{_POOLED} [subject] m = Mul(p, gains) y = Relu(m)"),
    "over-weights": _product(f"{_POOLED} [subject] m = Div(p, gains) y = Relu(m)"),
    "plus-zero": _product(f"{_POOLED} [subject] m = Mul(p, gains) s = Add(m, zero) y = Relu(s)"),
    "transposed": _product("t = Transpose<perm = [0, 1, 3, 2]>(x) [subject] m = Mul(t, u) y = Abs(m)"),
}
NOT_AT_RISK = {
    "one-layout": _product("m = Mul(x, u) y = Relu(m)"),
    "by-a-number": _product(f"{_POOLED} m = Mul(p, half) y = Relu(m)"),
    "a-square": _product(f"{_POOLED} m = Mul(p, p) y = Tanh(m)"),
    "shifted": _product(f"{_POOLED} m = Mul(p, u) s = Add(m, gains) y = Relu(s)"),
    **{
        f"{step.lower()}-follows": _product(f"{_POOLED} m = Mul(p, u) y = {step}(m)")
        for step in ("Sigmoid", "LeakyRelu", "HardSwish", "Softplus", "Mish", "Sin", "Exp")
    },
}
