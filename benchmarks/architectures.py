"""Export public architectures with seeded random weights, each with samples at batch 1 and batch 4.

    python benchmarks/architectures.py FOLDER [NAME...] [--processes N] [--seconds S]

It needs `torch`, `torchvision`, `timm`, `transformers` and `onnxscript`, and downloads nothing. It writes
FOLDER/NAME/model.onnx and FOLDER/NAME/samples/*.npz, and keeps a model that is already there. The folder
is named NAME.partial until it is complete, and NAME.failed if the export fails; export.log in it says why.
"""

import argparse
import gc
import importlib
import multiprocessing
import os
import shutil
import signal
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any
from unittest.mock import patch

Feed = dict[str, Any]  # tensors by input name
_BATCH = {0: "batch_size"}
_TOKENS = {0: "batch_size", 1: "sequence_length"}


@dataclass(frozen=True)
class Export:
    module: Any
    call: Callable[..., Any]  # from the inputs, in order, to the outputs
    axes: dict[str, dict[int, str]]  # the dynamic axes of each input
    outputs: list[str]
    samples: list[Feed]  # the last is traced, so none of its dynamic sizes may be 0 or 1
    output_axes: dict[str, dict[int, str]] | None = None  # if given, TorchScript's quicker exporter is used


def _floats(module: Any, call: Callable[..., Any], outputs: list[str], **shapes: tuple[int, ...]) -> Export:
    import torch

    def draw(batch: int) -> Feed:
        return {name: torch.randn(batch, *shape) for name, shape in shapes.items()}

    # Without statistics that fit the weights, activations grow or vanish with depth.
    module.eval()
    if norms := [
        part for part in module.modules() if isinstance(part, torch.nn.modules.batchnorm._BatchNorm)
    ]:
        for norm in norms:
            norm.train().momentum = 1.0
        call(*draw(4).values())
        module.eval()
    return Export(module, call, dict.fromkeys(shapes, _BATCH), outputs, [draw(1), draw(4)])


def woken(module: Any) -> Any:
    """Many biases, heads and residual branches start at or near zero, and would hide a fault behind them."""
    for name, weight in module.named_parameters():
        if weight.abs().max() < 1e-3:
            is_scale = weight.squeeze().ndim == 1 and name.endswith(("weight", "gamma", "gamma_1", "gamma_2"))
            weight.normal_(0.2 if is_scale else 0, 0.02)
    return module


def _timm(name: str, awake: bool = True, **sizes: Any) -> Export:
    import timm

    model = timm.create_model(name, **sizes)
    shape = tuple(model.pretrained_cfg["input_size"])
    return _floats(woken(model) if awake else model, model, ["logits"], image=shape)


def _torchvision(name: str, awake: bool = True, shape: tuple[int, ...] = (3, 224, 224)) -> Export:
    import torchvision

    model = torchvision.models.get_model(name)
    return _floats(woken(model) if awake else model, model, ["logits"], image=shape)


def _segmenter(name: str) -> Export:
    import torchvision

    model = torchvision.models.get_model(name, weights_backbone=None)
    return _floats(model, lambda image: model(image)["out"], ["logits"], image=(3, 224, 224))


def _raft() -> Export:
    import torchvision

    model, frame = torchvision.models.get_model("raft_small"), (3, 128, 128)

    def call(first: Any, second: Any) -> Any:
        # RAFT halves a batch of both frames. onnxscript 0.7 fails on `chunk` along a dynamic axis.
        batch = first.shape[0]
        with patch("torch.chunk", lambda both, chunks, dim: (both[:batch], both[batch:])):
            return model(first, second, num_flow_updates=3)[-1]

    return _floats(model, call, ["flow"], first=frame, second=frame)


def _transformer(kind: str, **sizes: Any) -> Any:
    import transformers

    model_class = getattr(transformers, kind)
    return model_class(model_class.config_class(attn_implementation="eager", **sizes)).eval()


def _perceiver(
    kind: str,
    outputs: tuple[str, ...] = ("last_hidden_state",),
    shape: tuple[int, ...] = (3, 224, 224),
    awake: bool = True,
    **sizes: Any,
) -> Export:
    """A model of `transformers` that takes an image or a sound."""
    model = _transformer(kind, **sizes)
    if awake:
        woken(model)

    def call(values: Any) -> tuple[Any, ...]:
        result = model(values)
        return tuple(result[name] for name in outputs)

    return _floats(model, call, list(outputs), **{model.main_input_name: shape})


def _detr() -> Export:
    import transformers

    resnet18 = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], out_features=["stage4"]
    )
    sizes = {"backbone_config": resnet18, "encoder_layers": 2, "decoder_layers": 2}
    # With the usual small weights, the boxes hardly depend on the image.
    return _perceiver("DetrForObjectDetection", ("logits", "pred_boxes"), init_std=0.06, **sizes)


def _whisper() -> Export:
    model = woken(_transformer("WhisperModel").encoder)
    return _floats(model, lambda audio: model(audio)[0], ["last_hidden_state"], input_features=(80, 3000))


def _text(kind: str, **sizes: Any) -> Export:
    import torch

    model = woken(_transformer(kind, **sizes))
    is_decoder = model.can_generate()
    options = {"use_cache": False} if is_decoder else {}

    def draw(*lengths: int) -> Feed:
        mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
        if is_decoder:
            mask = mask.flip(1)  # generation pads on the left
        tokens = torch.randint(1000, 8000, mask.shape)
        padding = getattr(model.config, "pad_token_id", None) or 0
        return {"input_ids": tokens.masked_fill(mask == 0, padding), "attention_mask": mask}

    return Export(
        model,
        lambda ids, mask: model(input_ids=ids, attention_mask=mask, **options)[0],
        {"input_ids": _TOKENS, "attention_mask": _TOKENS},
        ["logits" if is_decoder else "last_hidden_state"],
        [draw(8), draw(48, 31, 17, 5)],
    )


def _sizes(width: int, layers: int, heads: int) -> dict[str, int]:
    return {
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "intermediate_size": 4 * width,
    }


_MINI = _sizes(256, 4, 4)  # as BERT-Mini
_DECODER = _MINI | {"vocab_size": 8192}

# The slowest to export come first. With awake=False, the weights stay those that showed a fault on a GPU.
# Where sizes are given, repeated blocks are left out, since an export's time goes by its count of nodes.
ARCHITECTURES: dict[str, Callable[[], Export]] = {
    "maxvit_pico_rw_256": partial(_timm, "maxvit_pico_rw_256", awake=False),
    "fastvit_t8": partial(_timm, "fastvit_t8", awake=False),
    "segformer_b0": partial(
        _perceiver, "SegformerForSemanticSegmentation", ("logits",), (3, 512, 512), False, num_labels=150
    ),
    "levit_128s": partial(_timm, "levit_128s"),
    "detr": _detr,
    "raft_small": _raft,
    "mobilevit_xxs": partial(_timm, "mobilevit_xxs"),
    "deberta_v2": partial(
        _text,
        "DebertaV2Model",
        relative_attention=True,
        pos_att_type=["p2c", "c2p"],
        position_buckets=256,
        **_DECODER,
    ),
    "swin_tiny": partial(_timm, "swin_tiny_patch4_window7_224", depths=(2, 2, 2, 1)),
    "ghostnet_050": partial(_timm, "ghostnet_050"),
    "efficientvit_b0": partial(_timm, "efficientvit_b0", awake=False),
    "qwen3": partial(_text, "Qwen3ForCausalLM", num_key_value_heads=2, head_dim=64, **_DECODER),
    "mobilenet_v3_large": partial(_torchvision, "mobilenet_v3_large", awake=False),
    "deeplabv3_mobilenet_v3_large": partial(_segmenter, "deeplabv3_mobilenet_v3_large"),
    "efficientnet_b0": partial(_timm, "efficientnet_b0"),
    "gpt_neox": partial(_text, "GPTNeoXForCausalLM", **_DECODER),
    "shufflenet_v2_x0_5": partial(_torchvision, "shufflenet_v2_x0_5"),
    "bert_mini": partial(_text, "BertModel", **_MINI),
    "regnety_002": partial(_timm, "regnety_002"),
    "gpt2": partial(_text, "GPT2LMHeadModel", n_embd=256, n_layer=4, n_head=4, vocab_size=8192),
    "edgenext_xx_small": partial(_timm, "edgenext_xx_small", depths=(2, 2, 2, 2)),
    "pvt_v2_b0": partial(_timm, "pvt_v2_b0", depths=(1, 1, 1, 1)),
    "t5_encoder": partial(_text, "T5EncoderModel", d_model=256, d_ff=1024, num_layers=4, num_heads=4),
    "convnextv2_atto": partial(_timm, "convnextv2_atto"),
    "roberta": partial(_text, "RobertaModel", **_MINI),
    "yolos_tiny": partial(
        _perceiver,
        "YolosForObjectDetection",
        ("logits", "pred_boxes"),
        initializer_range=0.06,
        **_sizes(192, 4, 3),
    ),
    "mpnet": partial(_text, "MPNetModel", **_MINI),
    "clip_vision": partial(_perceiver, "CLIPVisionModel", ("last_hidden_state", "pooler_output"), **_MINI),
    "resmlp_12": partial(_timm, "resmlp_12_224"),
    "poolformer_s12": partial(_timm, "poolformer_s12"),
    "whisper_tiny_encoder": _whisper,
    "wav2vec2": partial(_perceiver, "Wav2Vec2ForCTC", ("logits",), (16000,), **_MINI),
    "resnet18": partial(_torchvision, "resnet18"),
    "mixer_s32": partial(_timm, "mixer_s32_224"),
    "squeezenet1_1": partial(_torchvision, "squeezenet1_1"),
    "vit_tiny": partial(_timm, "vit_tiny_patch16_224", depth=6),
}


def to_onnx(export: Export, path: Path | None = None) -> None:
    import torch

    class Wrapper(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = export.module

        def forward(self, *inputs: Any) -> Any:
            return export.call(*inputs)

    options: dict[str, Any] = {"dynamo": True, "dynamic_shapes": (tuple(export.axes.values()),)}
    if export.output_axes:
        options = {"dynamo": False, "dynamic_axes": export.axes | export.output_axes, "opset_version": 18}
    torch.onnx.export(
        Wrapper().eval(),
        tuple(export.samples[-1][name] for name in export.axes),
        path and str(path),
        input_names=list(export.axes),
        output_names=export.outputs,
        external_data=False,
        verbose=False,
        **options,
    )


def _write(describe: Callable[[], Export], folder: Path, seconds: int) -> None:
    import numpy as np
    import torch

    signal.alarm(seconds)  # with no handler, it ends even a process that hangs in native code
    with (folder / "export.log").open("w") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    torch.manual_seed(0)
    with torch.no_grad():
        export = describe()
        to_onnx(export, folder / "model.onnx")
    (folder / "samples").mkdir()
    for index, feed in enumerate(export.samples):
        np.savez(folder / "samples" / f"{index}.npz", **{name: feed[name].numpy() for name in export.axes})


def _warm_up(libraries: tuple[str, ...]) -> None:
    """Pay once, before forking, for the imports and the exporter's tables."""
    os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
    gc.disable()  # tracing makes millions of objects, and each process is short-lived
    import torch

    for library in libraries:
        importlib.import_module(library)
    layer = torch.nn.Linear(4, 4)
    to_onnx(_floats(layer, layer, ["y"], x=(4,)))


def export_all(
    models: Mapping[str, Callable[[], Export]], arguments: argparse.Namespace, libraries: tuple[str, ...]
) -> bool:
    """Export each model in a process of its own, so that a crash or a hang costs only that one."""
    folder = arguments.folder
    waiting = [name for name in dict.fromkeys(arguments.names or models) if not (folder / name).exists()]
    for name in waiting:
        for state in ("partial", "failed"):
            shutil.rmtree(folder / f"{name}.{state}", ignore_errors=True)
        (folder / f"{name}.partial").mkdir(parents=True)
    if waiting:
        _warm_up(libraries)
    running: dict[Any, tuple[str, Any, float]] = {}
    all_done = True
    while waiting or running:
        while waiting and len(running) < arguments.processes:
            name = waiting.pop(0)
            work = (models[name], folder / f"{name}.partial", arguments.seconds)
            process = multiprocessing.get_context("fork").Process(target=_write, args=work)
            process.start()
            running[process.sentinel] = name, process, time.monotonic()
        for sentinel in wait(running):
            name, process, started = running.pop(sentinel)
            process.join()
            status = process.exitcode
            made = (folder / f"{name}.partial").rename(folder / (f"{name}.failed" if status else name))
            cause = "out of time" if status == -signal.SIGALRM else f"exit status {status}"
            problem = f", {cause}: see export.log there" if status else ""
            print(f"{made}: {time.monotonic() - started:.0f} s{problem}", flush=True)
            all_done &= not status
    return all_done


def parse_arguments(parser: argparse.ArgumentParser, names: list[str]) -> argparse.Namespace:
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(names))
    parser.add_argument("--processes", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--seconds", type=int, default=240, help="the most that one export may take")
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.names) - set(names):
        parser.error(f"no model is named {', '.join(sorted(unknown))}; choose from {', '.join(names)}")
    if arguments.processes < 1 or arguments.seconds < 1:
        parser.error("--processes and --seconds must be at least 1")
    return arguments


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    arguments = parse_arguments(parser, list(ARCHITECTURES))
    sys.exit(not export_all(ARCHITECTURES, arguments, ("timm", "transformers.modeling_utils")))


if __name__ == "__main__":
    main()
