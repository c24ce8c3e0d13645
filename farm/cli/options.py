"""A build's flags, and shared ones. A parameter has the name of the `Request` field that it sets."""

from pathlib import Path
from typing import Annotated, Any

import typer

from farm.records.targets import RTX_CAPABILITIES

_COMPLETIONS = {
    "--hardware-compatibility": ["ampere-plus", "same-capability"],
    "--io-precision": ["fp16", "bf16"],
    "--pad": ["auto"],
    "--precision": ["fp16", "bf16", "fp32", "int8", "fp8", "auto"],
    "--strategy": ["auto", "range", "optimal", "range-optimal", "implicit-batch"],
    "--target": ["rtx", *(f"rtx:sm{capability}" for capability in RTX_CAPABILITIES)],
    "--verify": ["auto", "require", "off"],
}


def _option(panel: str, metavar: str | None, text: str, *names: str) -> Any:
    words = _COMPLETIONS.get(names[0])
    complete = (lambda: words) if words else None
    return typer.Option(
        *names, metavar=metavar, help=text, rich_help_panel=panel, show_default=False, autocompletion=complete
    )


def _texts(panel: str, metavar: str, text: str, *names: str) -> Any:
    return _option(panel, metavar, f"{text} May be repeated.", *names)


def _bound(bound: str) -> Any:
    names = (f"--{bound}-shapes", f"--{bound}Shapes", f"--trt-{bound}-shapes")
    return _texts("Shapes", "SHAPES", f"A profile's {bound}: x:1x3x8x8,y:1x4 or x:[1,3,8,8].", *names)


Json = Annotated[bool, typer.Option("--json", help="Write only JSON to standard output.")]
JobRef = Annotated[str, typer.Argument(metavar="JOB", help="An id, a unique prefix of one, or a name.")]
JobRefs = Annotated[
    list[str], typer.Argument(metavar="JOB...", help="Jobs or batches: ids, prefixes or names.")
]
Output = Annotated[Path | None, typer.Option("-o", "--output", metavar="DIR", help="Write the files here.")]

MODEL_HELP = "An .onnx or .pt2 file, hf://OWNER/REPO[/PATH], or a transformers, SavedModel or Paddle folder."
SignatureName = Annotated[
    str | None, _option("Engine", "NAME", "Of a SavedModel; serving_default by default.", "--signature")
]

Task = Annotated[str | None, _option("Repository", "TASK", "The head to build; the config's own.", "--task")]
Part = Annotated[str | None, _option("Repository", "PART", "encoder or decoder; both by default.", "--part")]
Preprocessor = Annotated[
    str | None, _option("Repository", "REPO", "Whose tokenizer or preprocessor to use.", "--preprocessor")
]
Column = Annotated[str | None, _option("Repository", "NAME[,NAME]", "The samples' text or pair.", "--column")]

Texts = list[str] | None
Dims = Annotated[Texts, _texts("Shapes", "NAME=MIN:OPT:MAX", "A dimension, by name or as input.0.", "--dim")]
MinShapes = Annotated[Texts, _bound("min")]
OptShapes = Annotated[Texts, _bound("opt")]
MaxShapes = Annotated[Texts, _bound("max")]
Shapes = Annotated[Texts, _texts("Shapes", "SHAPES", "An exact profile.", "--shapes")]
Samples = Annotated[
    list[Path] | None,
    _texts("Shapes", "PATH", "Real inputs, texts, images, WAV files or a shape log.", "--samples"),
]
ShapeSet = Annotated[
    Texts, _texts("Shapes", "NAME", "Plan from a stored shape set; sets add up.", "--shape-set")
]
Strategy = Annotated[
    str | None,
    _option(
        "Shapes", "NAME", "auto (default), range, optimal, range-optimal or implicit-batch.", "--strategy"
    ),
]
MaxProfiles = Annotated[
    int | None, _option("Shapes", "K", "For auto; 4 by default, or 9 with --pad.", "--max-profiles")
]
Pad = Annotated[
    Texts, _texts("Shapes", "DIM", "Pad it to a few sizes; auto finds those that can be.", "--pad")
]
Headroom = Annotated[
    float | None, _option("Shapes", "SHARE", "Widen ranges for shapes not yet seen: 0.25.", "--headroom")
]

Targets = Annotated[Texts, _texts("Engine", "T", "rtx, rtx:sm89, trt:sm90 or trt:sm90@10.16.", "--target")]
Precision = Annotated[
    str | None,
    _option(
        "Engine", "P[,P]", "fp16, bf16, fp32, int8, fp8 or auto; the model's own by default.", "--precision"
    ),
]
Budget = Annotated[
    Texts,
    _texts("Engine", "[OUTPUT:]M=X", "What may be lost: cosine=0.99, top1=0.99, error=0.02.", "--budget"),
]
IoPrecision = Annotated[
    str | None, _option("Engine", "P", "fp16 or bf16, for the float32 inputs and outputs.", "--io-precision")
]
Outputs = Annotated[Texts, _texts("Engine", "NAME,...", "Cut the graph at these tensors.", "--outputs")]
Freeze = Annotated[Texts, _texts("Engine", "NAME=VALUE", "Fix an input: scales=[1,1,2,2].", "--freeze")]
Fallback = Annotated[bool, _option("Engine", None, "Run in onnxruntime what TensorRT cannot.", "--fallback")]
MinSegment = Annotated[
    int | None, _option("Engine", "N", "With --fallback, the fewest nodes for an engine; 3.", "--min-segment")
]
Workspace = Annotated[str | None, _option("Engine", "SIZE", "Limit scratch memory: 2G.", "--workspace")]
OptimizationLevel = Annotated[
    int | None, _option("Engine", "0-5", "The builder's effort.", "--optimization-level")
]
Tf32 = Annotated[bool | None, _option("Engine", None, "Allow TF32, as by default.", "--tf32/--no-tf32")]
VersionCompatible = Annotated[
    bool, _option("Engine", None, "Load in later TensorRT versions too (trt).", "--version-compatible")
]
HardwareCompatibility = Annotated[
    str | None,
    _option("Engine", "LEVEL", "ampere-plus or same-capability (trt).", "--hardware-compatibility"),
]

Verify = Annotated[str | None, _option("Verification", "MODE", "auto (default), require or off.", "--verify")]
Rtol = Annotated[float | None, _option("Verification", "X", "Relative tolerance.", "--rtol")]
Atol = Annotated[float | None, _option("Verification", "X", "Absolute tolerance.", "--atol")]
Heal = Annotated[
    bool | None,
    _option("Verification", None, "Cure a mismatch with more builds, as by default.", "--heal/--no-heal"),
]
Arithmetic = Annotated[
    str | None,
    typer.Option(
        "--precision",
        metavar="P",
        help="The rounding to allow for: fp32, tf32, fp16, bf16, int8 or fp8; the candidate's by default.",
        rich_help_panel="Verification",
        show_default=False,
    ),
]

Name = Annotated[str | None, _option("Job", "N", "The job's name.", "--name")]
Priority = Annotated[int | None, _option("Job", "0-9", "0 goes first; 5 by default.", "--priority")]
Timeout = Annotated[float | None, _option("Job", "S", "Limit an attempt; 6 hours by default.", "--timeout")]
Repeat = Annotated[
    str | None, _option("Job", "JOB", "Take a job's stored model, shapes and options.", "--repeat")
]
Force = Annotated[bool, _option("Job", None, "Build even if cached.", "--force")]
Detach = Annotated[bool, _option("Job", None, "Queue, and return.", "--detach")]
DryRun = Annotated[bool, _option("Job", None, "Say what would be built, and why.", "--dry-run")]
