"""Load a transformers or timm model. None of its repository's code is run, and no pickle is loaded."""

from functools import lru_cache
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from farm.errors import InputError, listed
from farm.frontends.pytorch.failures import cause_of

AUTO_CLASSES = {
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


def is_built_in(model_type: str | None, architecture: str | None) -> bool:
    """Some repositories give a known `model_type` to a class of their own, so both must match."""
    found = _class_named(architecture)
    return found is not None and getattr(found.config_class, "model_type", "") == model_type


@lru_cache(maxsize=1)
def load(folder: str, task: str, architecture: str | None, *, is_in_parts: bool) -> tuple[Any, list[str]]:
    """The model, and the weights of its pooler if the repository has none."""
    name = AUTO_CLASSES.get(task, "AutoModel")
    if is_in_parts and task == "automatic-speech-recognition":
        name = "AutoModelForSpeechSeq2Seq"
    torch.load = _refuse_pickle  # a config can name any file as its weights
    try:
        config = transformers.AutoConfig.from_pretrained(
            folder, trust_remote_code=False, local_files_only=True
        )
        # timm writes it in two places, and transformers would pass both on.
        (getattr(config, "model_args", None) or {}).pop("num_classes", None)
        model, found = (_class_named(architecture) or getattr(transformers, name)).from_pretrained(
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
    finally:
        torch.load = torch.serialization.load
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


def _class_named(architecture: str | None) -> Any:
    found = getattr(transformers, architecture, None) if architecture else None
    return found if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel) else None


def _refuse_pickle(*_: Any, **__: Any) -> None:
    raise InputError(
        "the model's config names weights that are pickled, which can run code when they are loaded",
        "if you trust it, load it in Python, call save_pretrained(FOLDER), and submit that folder",
    )
