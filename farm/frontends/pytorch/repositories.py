"""Export and run a transformers or timm model."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from farm.errors import InputError
from farm.frontends.pytorch import graphs, media
from farm.frontends.pytorch.arrays import read_tensors, write_answers, write_arrays, write_like
from farm.frontends.pytorch.decoders import CrossDecoder, Decoder, Encoder, Stepping
from farm.frontends.pytorch.embeddings import Embedder
from farm.frontends.pytorch.failures import exporting
from farm.frontends.pytorch.graphs import Axes
from farm.frontends.pytorch.loading import AUTO_CLASSES, load
from farm.frontends.pytorch.parts import Part, Plain, Tensors

_TOWERS = {"feature-extraction": "get_text_features", "image-feature-extraction": "get_image_features"}
_LATER_STEP = 3  # of generation, to take a sample from


def export(model: Mapping[str, Any], folder: str) -> None:
    from transformers.exporters import OnnxConfig, OnnxExporter

    part = _part(**model)
    with exporting(type(part.model).__name__, "try another --task"), torch.no_grad():
        part.check()
        outputs = list(part.run(part.example))
        dynamic = [dict.fromkeys(part.axes[name], torch.export.Dim.DYNAMIC) for name in part.example]
        config = OnnxConfig(dynamic_shapes={"tensors": dynamic}, opset_version=graphs.OPSET)
        tensors = [tensor.clone(memory_format=torch.contiguous_format) for tensor in part.example.values()]
        exported = OnnxExporter().export(part, {"tensors": tensors}, config)
    graph = exported.model if isinstance(exported, torch.onnx.ONNXProgram) else exported.program
    graphs.name_tensors(graph, list(part.example), outputs)
    graphs.name_axes(graph, part.axes)
    graphs.save(graph, Path(folder))


def answer(model: Mapping[str, Any], sample: str, frozen: Mapping[str, str], folder: str) -> str | None:
    return write_answers(_part(**model).run, sample, frozen, folder)


def make_up(model: Mapping[str, Any], shapes: Mapping[str, Sequence[int]], folder: str) -> None:
    part = _part(**model)
    example = dict(part.example)
    if "input_ids" in shapes:  # a worker draws its own tokens from these, so they span the vocabulary
        words = part.config.get_text_config().vocab_size
        random = torch.Generator().manual_seed(0)
        example["input_ids"] = torch.randint(words, tuple(shapes["input_ids"]), generator=random)
    write_like(example, shapes, folder)


def steps(model: Mapping[str, Any], requests: Sequence[str], most_tokens: int | None, folder: str) -> None:
    """A decoder's inputs as it generates for each request: those of its first call, and of a later one."""
    part = _part(**model)
    assert isinstance(part, Stepping)
    with torch.no_grad():
        for number, request in enumerate(requests):
            inputs = part.first(read_tensors(request))
            write_arrays(inputs, Path(folder) / f"{number}-first.npz")
            room = most_tokens - inputs["input_ids"].shape[1] if most_tokens else _LATER_STEP
            for _ in range(min(room, _LATER_STEP)):
                outputs = part.run(inputs)
                inputs = part.after(inputs, outputs, outputs["logits"][:, -1:].argmax(-1))
            write_arrays(inputs, Path(folder) / f"{number}-later.npz")


@lru_cache(maxsize=1)
def _part(folder: str, task: str, architecture: str | None, part: str | None, preprocessor: str) -> Part:
    model, untrained = load(folder, task, architecture, is_in_parts=part is not None)
    method = "forward"
    if all(hasattr(model, name) for name in _TOWERS.values()):
        if task not in _TOWERS:
            raise InputError(f"{type(model).__name__} has two towers", f"add --task {' or '.join(_TOWERS)}")
        method = _TOWERS[task]
    elif part is None and model.config.is_encoder_decoder and AUTO_CLASSES.get(task) == "AutoModel":
        model = model.get_encoder()
    with exporting(type(model).__name__, "try another --task"), torch.no_grad():
        if task == "text-generation":
            return Decoder(model)
        example, axes = _example(model, method, preprocessor)
        if part:
            return (Encoder if part == "encoder" else CrossDecoder)(model, example, axes)
        if task == "sentence-embedding":
            return Embedder(model, example, axes, Path(folder))
        left_out = ["encoder_last_hidden_state", *["pooler_output"] * bool(untrained)]
        if task not in _TOWERS:
            left_out.append("last_hidden_state")
        return Plain(model, example, axes, method, left_out)


def _example(model: Any, method: str, preprocessor: str) -> tuple[Tensors, dict[str, Axes]]:
    main = {"get_text_features": "input_ids", "get_image_features": "pixel_values"}.get(method)
    main = main or model.main_input_name
    if main != "input_ids":
        arrays, axes = media.probe(preprocessor, "images" if main == "pixel_values" else "audio")
        return {name: torch.from_numpy(array) for name, array in arrays.items()}, axes
    tokens = torch.arange(4, 18).reshape(2, 7)
    if isinstance(end := getattr(model.config, "eos_token_id", None), int):
        tokens[:, -1] = end  # some heads read the state there
    example = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    if getattr(model.config, "type_vocab_size", 0) > 1:
        example["token_type_ids"] = torch.zeros_like(tokens)
    return example, {name: {0: "batch", 1: "sequence"} for name in example}
