"""TensorRT's errors in plain words."""

import re
from dataclasses import dataclass

from farm.records.targets import Flavour


@dataclass(frozen=True)
class Cause:
    text: str
    way_out: str = ""


_ONLY_IN_TRT = ("NonZero", "NonMaxSuppression", "RoiAlign", "ScatterElements")
_OTHER_TARGET = "build for a trt target (--target trt:smNN), which has it"
# The second is an assertion that the first fault can trip, and then the only thing reported.
FLOAT_DECIDES_SHAPE = re.compile(r"is a shape tensor and must have type|!isInFlight")
DATA_SIZE_FAULT = re.compile(r"data[- ]dependent|dims should be non-negative|bound >= 0|resize_lowering")
_KNOWN = {
    r"Network input (\S+) is a shape tensor and must have type": Cause(
        "the input {0} decides a shape, and TensorRT takes only int32 or int64 inputs for that"
    ),
    FLOAT_DECIDES_SHAPE.pattern: Cause(
        "an input decides its shape, and TensorRT takes only int32 or int64 inputs for that"
    ),
    r"must (?:be|resolve to) (?:an? )?(?:initializer|build-time constant|constant)|is_weights\(\)": Cause(
        "one of its inputs is computed at run time, and TensorRT needs it to be a constant"
    ),
    r"MAX_DIMS|more than 8 dimensions": Cause(
        "it has a tensor of more than 8 dimensions, which is TensorRT's limit",
        "export the model with neighbouring dimensions merged",
    ),
    r"should have been set by symbolic execution": Cause(
        "its shape is computed from the data in a way that TensorRT cannot follow"
    ),
    r"^the builder crashed: (.*)": Cause("it crashes ({0})"),
    r"has no runners|Could not find any implementation": Cause(
        "the parser takes it, but the builder has no kernel for it with these types and shapes"
    ),
    r"data[- ]dependent": Cause(
        "a size that it needs depends on the data, and TensorRT cannot follow that here",
        "split the model where that size is computed, and pass it to the second part as an input",
    ),
    r"IIfConditionalOutputLayer inputs must have the same shape": Cause(
        "its branches give different shapes, which TensorRT's If does not allow"
    ),
    r"IRecurrenceLayer inputs must have the same": Cause(
        "its state changes shape between iterations, which TensorRT's loops do not allow"
    ),
    r"[Oo]ut of memory|insufficient workspace|OutOfMemory": Cause(
        "the builder ran short of memory", "lower the largest shapes, or raise --workspace"
    ),
    r"profile|kMIN|kOPT|kMAX": Cause(
        "the model cannot run at the requested shapes: {words}",
        "check them with `farm shapes plan`, or pass real inputs with --samples",
    ),
}
_NOISE = re.compile(
    "|".join(
        (
            r"^Invalid Node - .*\n",
            r"\[checkMacros[^\n]*",  # without a GPU, a CUDA error follows every other
            r"[^.(]*CUDA driver version is insufficient[^.)]*",
            r"(?:\w+::\w+: )?Error Code \d+: (?:API Usage Error|Internal Error|\w+) ?",
            r"\s*In \w+ at \S+:\d+",
            r"\[\w+\.(?:cpp|h):[^\]]*\] ?",
            r"In node -?\d+ with name: .*?\): [A-Z_]+: ",
            r"Parameter check failed, condition: ",
        )
    )
)
# The parser writes `Assertion failed: CONDITION: Sentence.`, or `CONDITION && "Sentence."`.
_ASSERTION = re.compile(r'^.*&& "(?P<quoted>.*)"$|^Assertion failed: .*?(?<!:): (?P<after>.*)$', re.DOTALL)
_LONGEST = 300


def cause_of(text: str, operator: str, flavour: Flavour) -> Cause:
    library = "TensorRT-RTX" if flavour == "rtx" else "TensorRT"
    if lacks_operator(text):
        return _missing(operator, library, flavour)
    words = plain_words(text)
    way_out = _OTHER_TARGET if flavour == "rtx" and operator in _ONLY_IN_TRT else ""
    for pattern, cause in _KNOWN.items():
        if found := re.search(pattern, text):
            return Cause(cause.text.format(*found.groups(), words=words), cause.way_out or way_out)
    return Cause(f"{library} refuses it" + (f": {words}" if words else ", and gives no reason"), way_out)


def lacks_operator(text: str) -> bool:
    """Whether a complaint means that the parser has no such operator, whatever its inputs."""
    return bool(re.search(r"^false$|plugin.*not found|Op type \S+ is not supported", text, re.IGNORECASE))


def is_custom(operator: str) -> bool:
    return "::" in operator and not operator.startswith(("ai.onnx", "com.microsoft"))


def plain_words(text: str) -> str:
    words = _NOISE.sub("", text).strip()
    if found := _ASSERTION.match(words):
        words = found["quoted"] or found["after"]
    words = " ".join(words.split()).removeprefix("question: ")
    if words.startswith("(") and words.endswith(")"):
        words = words[1:-1].removeprefix("question: ")
    words = words.rstrip(" .!")
    return words if len(words) <= _LONGEST else words[: _LONGEST - 3] + "..."


def _missing(operator: str, library: str, flavour: Flavour) -> Cause:
    if "Sequence" in operator:
        return Cause(
            f"{library} has no sequences, and this one's tensors are not known until the model runs",
            "export the model with a stacked tensor in place of the list",
        )
    text = f"{library} has no such operator, and the farm has no rewrite for this use of it"
    if is_custom(operator):
        return Cause(
            f"it is a custom operator, and {library} has no plugin for it",
            "export it in standard operators, or use a trt target on a worker that has it in FARM_PLUGINS",
        )
    return Cause(text, _OTHER_TARGET if flavour == "rtx" and operator in _ONLY_IN_TRT else "")
