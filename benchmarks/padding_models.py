"""The padding benchmark's models and traffic. The weights are seeded and random; making them needs torch."""

from typing import Any

import numpy as np

from benchmarks.architectures import Export, woken
from benchmarks.serving_models import VOCABULARY, resnet

Shape = tuple[int, ...]

_ENCODERS = {"minilm": {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}, "bert": {}}
NAMES = (*_ENCODERS, "resnet50")
_IMAGE = (3, 224, 224)


def describe(name: str) -> Export:
    import torch

    torch.manual_seed(0)
    example = {key: torch.from_numpy(array) for key, array in feed(name, shape_of(name, 2, 7)).items()}
    if name not in _ENCODERS:
        images = resnet(example["image"]).eval()
        return Export(images, images, {"image": {0: "batch"}}, ["output"], [example])
    import transformers

    encoder = transformers.BertModel(
        transformers.BertConfig(**_ENCODERS[name]), add_pooling_layer=False
    ).eval()
    with torch.no_grad():
        woken(encoder)
    example["attention_mask"][1, 5:] = 0  # so that the trace takes no shortcut for a mask of ones

    def call(ids: Any, mask: Any) -> Any:
        return encoder(input_ids=ids, attention_mask=mask)[0]

    return Export(encoder, call, {key: {0: "batch", 1: "sequence"} for key in example}, ["output"], [example])


def shape_of(name: str, batch: int, length: int) -> Shape:
    return (batch, length) if name in _ENCODERS else (batch, *_IMAGE)


def feed(name: str, shape: Shape) -> dict[str, np.ndarray]:
    random = np.random.default_rng(shape)
    if name in _ENCODERS:
        return {
            "input_ids": random.integers(0, VOCABULARY, shape),
            "attention_mask": np.ones(shape, np.int64),
        }
    return {"image": random.standard_normal(shape, np.float32)}


def traffic(name: str, count: int, seed: int) -> list[Shape]:
    """Single texts of log-normal length, or batches of images whose sizes are all equally common."""
    random = np.random.default_rng(seed)
    if name in _ENCODERS:
        return [(1, int(n)) for n in random.lognormal(np.log(30), 0.7, count).round().clip(4, 256)]
    return [(int(batch), *_IMAGE) for batch in random.integers(1, 32, count, endpoint=True)]


def every_shape(name: str) -> list[Shape]:
    if name in _ENCODERS:
        return [(1, length) for length in range(1, 257)]
    return [(batch, *_IMAGE) for batch in range(1, 33)]


def steps_by_hand(name: str) -> list[Shape]:
    if name in _ENCODERS:
        return [(1, length) for length in (16, 24, 32, 48, 64, 96, 128, 256)]
    return [(batch, *_IMAGE) for batch in range(4, 33, 4)]


def fixed_shapes(name: str) -> list[Shape]:
    """Where `Engine` is set against other runtimes."""
    return [shape_of(name, 1, 32), shape_of(name, 32, 128)]
