"""Small models that each go wrong in half precision in one way, unless some nodes stay in fp32."""

import numpy as np

from tests.support.rewrites import floats, written

F = np.float32
X = {"x": floats(2, 6, 16)}
W = floats(16, 16, scale=0.25)


def around(body, feed=X, inputs="", **weights):
    """`body` leads from h to r, between two matmuls."""
    text = f"""(float[n, s, 16] x{inputs}) => (float[n, s, 16] y) {{
        [first] h = MatMul(x, w)
        {body}
        [last] y = MatMul(r, w)
    }}"""
    return written(text, feed, w=W, **weights)


_LEFT_PADDED = np.array([[1] * 6, [0, 0, 1, 1, 1, 1]])
_ATTEND = """
    t = Transpose<perm = [0, 2, 1]>(h)
    scores = MatMul(h, t)
    [subject] masked = Add(scores, penalty)
    p = Softmax(masked)
    r = MatMul(p, h)
"""

# The node named "subject" is the one that must stay in fp32, and no samples are needed to know it.
SENSITIVE = {
    "layer-norm": around(
        "big = Mul(h, k) [subject] r = LayerNormalization(big, gain)", k=F(300), gain=np.ones(16, F)
    ),
    "spelt-out-norm": around(
        """big = Mul(h, k)
        [subject] square = Mul(big, big)
        mean = ReduceMean(square, last_axis)
        safe = Add(mean, epsilon)
        root = Sqrt(safe)
        inverse = Reciprocal(root)
        r = Mul(big, inverse)""",
        k=F(300),
        epsilon=F(1e-3),
        last_axis=[-1],
    ),
    "mask": around(
        f"""kept = Cast<to = 1>(mask)
        hidden = Sub(one, kept)
        low = Mul(hidden, lowest)
        penalty = Unsqueeze(low, one_axis)
        {_ATTEND}""",
        X | {"mask": _LEFT_PADDED * [[1], [0]]},
        ", int64[n, s] mask",
        one=F(1),
        lowest=np.finfo(F).min,
        one_axis=[1],
    ),
    "mask-as-input": around(
        _ATTEND, X | {"penalty": np.full((2, 1, 6), -1e30, F)}, ", float[n, 1, s] penalty"
    ),
    "positions": around(
        """places = Cast<to = 1>(position)
        [subject] angles = MatMul(places, frequencies)
        waves = Sin(angles)
        r = Add(h, waves)""",
        X | {"position": np.arange(4001, 4013).reshape(2, 6, 1)},
        ", int64[n, s, 1] position",
        frequencies=np.linspace(0.1, 1, 16, dtype=F)[None],
    ),
    "rounding": around(
        "[subject] far = Add(x, k) whole = Floor(far) rest = Sub(far, whole) r = Add(h, rest)", k=F(3000)
    ),
    "exponential": around(
        "big = Add(h, k) [subject] e = Exp(big) sum = ReduceSum(e, last_axis) r = Div(e, sum)",
        k=F(10),
        last_axis=[-1],
    ),
}

# Their peaks fit fp16, and most of their squares do not.
_QUIET = """quiet = Mul(h, k) other = Mul(x, k)
    [subject] a = Pow(quiet, two) b = Mul(other, other) power = Add(a, b)"""
_LOUDNESS = {"k": np.logspace(0, -3.5, 6, dtype=F)[:, None], "two": F(2)}
SQUARES = {
    "magnitude": around(f"{_QUIET} size = Sqrt(power) r = Div(size, k)", **_LOUDNESS),
    "log-mel": around(
        f"{_QUIET} bands = MatMul(power, filters) r = Log(bands)", filters=np.abs(W), **_LOUDNESS
    ),
}

SCAN = written(
    """(float[2, 6, 16] x) => (float[2, 16] last, float[6, 2, 16] y) {
        last, y = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            body = step (float[2, 16] state, float[2, 16] row) => (float[2, 16] next, float[2, 16] out) {
                sum = Add(state, row)
                mixed = MatMul(sum, w)
                next = Tanh(mixed)
                out = Identity(next)
            }>
    }""",
    X,
    w=W,
    start=np.zeros((2, 16), F),
)

# Only the samples show that these overflow.
_GROW = "big = Mul(h, k) [subject] bigger = Mul(big, k) less = Div(bigger, k) {0} = Div(less, k)"
OVERFLOWING = {
    "main-graph": around(_GROW.format("r"), k=F(512)),
    "branch": around(
        f"""r = If(flag) <
            then_branch = yes () => (float[n, s, 16] a) {{ {_GROW.format("same")} a = MatMul(same, w) }},
            else_branch = no () => (float[n, s, 16] b) {{ b = MatMul(h, w) }}
        >""",
        X | {"flag": np.array(True)},
        ", bool flag",
        k=F(512),
    ),
    "loop": around(
        f"""r = Loop(turns, always, x) <body = turn (int64 i, bool go, float[n, s, 16] state)
            => (bool again, float[n, s, 16] next) {{
                again = Identity(go)
                {_GROW.format("same")}
                mixed = Add(state, same)
                next = MatMul(mixed, w)
            }}>""",
        k=F(512),
        turns=np.int64(2),
        always=np.array(True),
    ),
}
