"""What to write in place of a flag of trtexec or Polygraphy that the farm does not take."""

import re
from typing import Any

from typer.core import TyperCommand

from farm.errors import InputError

_INSTEAD = {
    ("--onnx",): "name the model without a flag",
    ("--saveEngine",): "use -o DIR, which writes DIR/model.plan",
    ("--fp16",): "use --precision fp16",
    ("--bf16",): "use --precision bf16",
    ("--inputIOFormats", "--outputIOFormats", "--tensor-dtypes"): "use --io-precision, for fp16 or bf16",
    ("--int8", "--fp8", "--calib", "--calibration-cache"): "quantize the model with Q/DQ nodes, and drop it",
    ("--stronglyTyped", "--strongly-typed"): "drop it: every network is strongly typed",
    ("--noTF32",): "use --no-tf32",
    ("--input-shapes",): "use --shapes",
    ("--loadInputs", "--load-inputs"): "use --samples",
    ("--memPoolSize", "--pool-limit"): "use --workspace, as in --workspace 1G",
    ("--builderOptimizationLevel", "--builder-optimization-level"): "use --optimization-level",
    ("--versionCompatible",): "use --version-compatible",
    ("--hardwareCompatibilityLevel", "--hardware-compatibility-level"): "use --hardware-compatibility",
    ("--device", "--compute-capabilities"): "use --target; a worker chooses the card",
    ("--timingCacheFile", "--load-timing-cache", "--save-timing-cache"): "drop it: workers share one",
    ("--dynamicPlugins", "--plugins"): "set FARM_PLUGINS on the worker",
    ("--onnx-outputs",): "use --outputs",
}


class BuildCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given = {argument.partition("=")[0] for argument in args}
        if found := {flag: text for flags, text in _INSTEAD.items() for flag in flags if flag in given}:
            raise InputError(
                f"farm {self.name} has no {', '.join(found)}",
                "; ".join(f"for {flag}, {self._advice(text)}" for flag, text in found.items()),
            )
        return super().parse_args(ctx, args)

    def _advice(self, text: str) -> str:
        own = {spelling for option in self.params for spelling in (*option.opts, *option.secondary_opts)}
        named = re.match(r"use (-[\w-]+)", text)
        return f"drop it here (with farm submit, {text})" if named and named[1] not in own else text
