"""Say in a few lines why PyTorch failed: the operator, or the line of the model."""

import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from farm.errors import FarmError, InputError, ModelError

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_NO_TRANSLATION = re.compile(r"No ONNX function found for <?(?:OpOverload\(op=')?([\w.:]+)")
_NOT_THE_MODEL = re.compile(
    r"-packages/(torch|onnxscript|onnx_ir|sympy|transformers/(exporters|utils))/"
    r"|/farm/frontends/|^<|/contextlib\.py$"
)
_REASON_LENGTH = 300
_OWN_ONNX = "or export it yourself, and submit the ONNX file"


@contextmanager
def exporting(what: str, way_out: str) -> Iterator[None]:
    try:
        yield
    except (FarmError, ImportError):
        raise
    except Exception as error:  # tracing runs the model's own code, which may raise anything
        raise _export_error(what, way_out, error) from error


def cause_of(error: BaseException) -> str:
    text = _COLOUR.sub("", str(_chain(error)[-1])).strip()
    words = " ".join(text.partition("\n\n")[0].split()) or type(error).__name__
    return words if len(words) <= _REASON_LENGTH else words[: _REASON_LENGTH - 3] + "..."


def lacking_package(error: ImportError) -> InputError:
    return InputError(
        f"{sys.executable} lacks a package that this needs: {cause_of(error)}",
        "install it there, or name another interpreter in FARM_TORCH_PYTHON",
        code="frontend",
    )


def _export_error(what: str, way_out: str, error: BaseException) -> ModelError:
    said = "\n".join(map(str, _chain(error)))
    if operator := _NO_TRANSLATION.search(said):
        reason, way_out = f"ONNX has nothing for the operator {operator[1]}", "write that step another way"
    elif "data-dependent" in said:
        reason = "its control flow or a size depends on the values in a tensor"
        way_out = f"{way_out}; a branch on data needs torch.where or torch.cond"
    else:
        reason = cause_of(error)
    message = f"PyTorch cannot export {what}: {reason}{_place(error)}"
    return ModelError(message, f"{way_out}, {_OWN_ONNX}", code="frontend")


def _place(error: BaseException) -> str:
    """The innermost line of the model's own code."""
    for link in reversed(_chain(error)):
        for frame in reversed(traceback.extract_tb(link.__traceback__)):
            if not _NOT_THE_MODEL.search(frame.filename):
                return f"\n  at {Path(frame.filename).name}, line {frame.lineno}: {frame.line}"
    return ""


def _chain(error: BaseException) -> list[BaseException]:
    chain = [error]
    while (cause := chain[-1].__cause__) and cause not in chain:
        chain.append(cause)
    return chain
