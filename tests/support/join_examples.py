"""Convolutions whose results meet in the node named "subject"."""

from tests.support.rewrites import floats, written


def _joining(body):
    """`body` leads from the wide r, or the narrow h, to the wide j. The sizes are ResNet-50's first ones."""
    text = f"""(float[n, 64, 56, 56] x) => (float[n, 64, 56, 56] y) {{
        c = Conv<pads = [1, 1, 1, 1]>(x, square)
        h = Relu(c)
        r = Conv(h, up)
        {body}
        y = Conv(j, down)
    }}"""
    weights = {
        "square": floats(64, 64, 3, 3, scale=1 / 24),
        "up": floats(256, 64, 1, 1, scale=1 / 8),
        "aside": floats(256, 64, 1, 1, scale=1 / 8)[::-1],
        "across": floats(256, 256, 1, 1, scale=1 / 16),
        "down": floats(64, 256, 1, 1, scale=1 / 16),
    }
    used = {name: array for name, array in weights.items() if f"{name})" in text}
    return written(text, {"x": floats(1, 64, 56, 56)}, **used)


RACING = {
    "shortcut": _joining("s = Conv(x, aside) [subject] j = Add(r, s)"),
    "gate": _joining("s = Conv(x, aside) g = Tanh(r) [subject] j = Mul(g, s)"),
    "own-input": _joining("s = Conv(r, across) [subject] j = Sub(r, s)"),
    "three": _joining("s = Conv(x, aside) t = Conv(x, up) [subject] j = Sum(r, s, t)"),
    "after-a-safe-one": _joining(
        """s = Conv(r, down) t = Conv(s, aside) u = Add(r, t)
        v = Conv(u, across) [subject] j = Add(u, v)"""
    ),
}
SAFE = {
    "residual": _joining("s = Conv(r, down) t = Conv(s, aside) j = Add(r, t)"),
    "silu": _joining("g = Sigmoid(r) j = Mul(r, g)"),
    "with-the-input": _joining("s = Add(h, x) j = Conv(s, aside)"),
}
