"""Export and run a transformers or timm model. None of its repository's code is run, and no pickle is loaded."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from farm.errors import InputError, listed
from farm.frontends.pytorch import graphs, media
from farm.frontends.pytorch.arrays import read_tensors, write_answers, write_arrays
from farm.frontends.pytorch.decoders import CrossDecoder, Decoder, Encoder, Stepping
from farm.frontends.pytorch.embeddings import Embedder
from farm.frontends.pytorch.failures import cause_of, exporting
from farm.frontends.pytorch.graphs import Axes
from farm.frontends.pytorch.parts import Part, Plain, Tensors

_AUTO_CLASSES = {
    "feature-extraction": "AutoModel",
    "sentence-embedding": "AutoModel",
    "fill-mask": "AutoModelForMaskedLM",
    "text-classification": "AutoModelForSequenceClassification",
    "token-classification": "AutoModelForTokenClassification",
    "question-answering": "AutoModelForQuestionAnswering",
    "text-generation": "AutoModelForCausalLM",
    "text2text-generation": "AutoModelForSeq2SeqLM",
    "image-feature-extraction": "AutoModel",
    "image-classification": "AutoModelForImageClassification",
    "object-detection": "AutoModelForObjectDetection",
    "semantic-segmentation": "AutoModelForSemanticSegmentation",
    "depth-estimation": "AutoModelForDepthEstimation",
    "image-to-text": "AutoModelForImageTextToText",
    "audio-classification": "AutoModelForAudioClassification",
    "automatic-speech-recognition": "AutoModelForCTC",
}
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
    model, untrained = _load(folder, task, architecture, is_in_parts=part is not None)
    method = "forward"
    if all(hasattr(model, name) for name in _TOWERS.values()):
        if task not in _TOWERS:
            raise InputError(f"{type(model).__name__} has two towers", f"add --task {' or '.join(_TOWERS)}")
        method = _TOWERS[task]
    elif part is None and model.config.is_encoder_decoder and _AUTO_CLASSES.get(task) == "AutoModel":
        model = model.get_encoder()
    with exporting(type(model).__name__, "try another --task"), torch.no_grad():
        if task == "text-generation":
            return Decoder(model).eval()
        example, axes = _example(model, method, preprocessor)
        if part:
            return (Encoder if part == "encoder" else CrossDecoder)(model, example, axes).eval()
        if task == "sentence-embedding":
            return Embedder(model, example, axes, Path(folder)).eval()
        left_out = ["encoder_last_hidden_state", *["pooler_output"] * bool(untrained)]
        if task not in _TOWERS:
            left_out.append("last_hidden_state")
        return Plain(model, example, axes, method, left_out).eval()


@lru_cache(maxsize=1)
def _load(folder: str, task: str, architecture: str | None, *, is_in_parts: bool) -> tuple[Any, list[str]]:
    """The model, and the weights of its pooler if the repository has none."""
    name = _AUTO_CLASSES.get(task, "AutoModel")
    if is_in_parts and task == "automatic-speech-recognition":
        name = "AutoModelForSpeechSeq2Seq"
    own = getattr(transformers, architecture, None) if architecture else None
    is_model = isinstance(own, type) and issubclass(own, transformers.PreTrainedModel)
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        # timm writes it in two places, and transformers would pass both on.
        (getattr(config, "model_args", None) or {}).pop("num_classes", None)
        model, found = (own if own and is_model else getattr(transformers, name)).from_pretrained(
            folder,
            config=config,
            use_safetensors=True,
            use_kernels=False,  # they are code from the hub
            trust_remote_code=False,
            local_files_only=True,
            dtype=torch.float32,
            attn_implementation="eager",  # plain products and a softmax, which TensorRT fuses itself
            output_loading_info=True,
        )
    except (ValueError, OSError, RuntimeError, SafetensorError) as error:
        raise InputError(
            f"transformers {transformers.__version__} cannot load the model for {task}: {cause_of(error)}",
            "check its files, or try another --task",
            code="frontend",
        ) from error
    missing = sorted(found["missing_keys"])
    # These two are in the class whether or not the task uses them.
    if needed := [key for key in missing if "pooler." not in key and "masked_spec_embed" not in key]:
        is_unused = name == "AutoModel" and all(key.startswith("decoder.") for key in needed)
        if not is_unused:
            raise InputError(
                f"the model has no weights for {task}, so these would be random: {listed(needed, 4)}",
                "use a model that was trained for this task, or --task feature-extraction",
            )
    return model.eval(), [key for key in missing if "pooler." in key]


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
