"""The serving benchmark's models and traffic. The weights are random; exporting them needs torch."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

VOCABULARY = 30522


@dataclass(frozen=True)
class Workload:
    name: str
    hot: tuple[tuple[int, ...], ...]  # these carry 40%, 20% and 10% of the requests
    tail: tuple[tuple[int, ...], ...]

    def traffic(self, count: int, seed: int, *, flat: bool = False) -> list[tuple[int, ...]]:
        shapes = self.hot + self.tail
        shares = None if flat else [0.4, 0.2, 0.1] + [0.3 / len(self.tail)] * len(self.tail)
        return [shapes[index] for index in np.random.default_rng(seed).choice(len(shapes), count, p=shares)]

    def describe(self) -> str:
        first, second, third, low, high = (
            "x".join(map(str, s)) for s in (*self.hot, self.tail[0], self.tail[-1])
        )
        return (
            f"{self.name}. Skewed traffic: {first} 40%, {second} 20%, {third} 10%, and 30% spread evenly "
            f"over {len(self.tail)} other shapes from {low} to {high}. Flat traffic: all of those alike."
        )

    def feed(self, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
        random = np.random.default_rng(shape)
        if self.name == "resnet50":
            return {"image": random.standard_normal(shape, np.float32)}
        lengths = random.integers((shape[1] + 1) // 2, shape[1], (shape[0], 1), endpoint=True)
        mask = (np.arange(shape[1]) < lengths).astype(np.int64)
        return {"input_ids": random.integers(0, VOCABULARY, shape), "attention_mask": mask}


def _workload(name: str, hot: list[tuple[int, ...]], shapes: list[tuple[int, ...]]) -> Workload:
    return Workload(name, tuple(hot), tuple(shape for shape in shapes if shape not in hot))


WORKLOADS = {
    "resnet50": _workload(
        "resnet50",
        [(1, 3, 224, 224), (4, 3, 224, 224), (8, 3, 224, 224)],
        [(batch, 3, 224, 224) for batch in range(1, 33)],
    ),
    "encoder": _workload(
        "encoder",
        [(1, 32), (1, 128), (8, 128)],
        [(batch, length) for batch in (1, 2, 4, 8, 16) for length in range(16, 257, 16)],
    ),
}


def export(name: str, path: Path) -> None:
    """Write the model in float32."""
    import torch

    torch.manual_seed(0)
    workload = WORKLOADS[name]
    feed = {
        key: torch.from_numpy(array)
        for key, array in workload.feed(workload.hot[1 if name == "resnet50" else 2]).items()
    }
    if name == "resnet50":
        model, output = resnet(feed["image"]), "logits"
        axes = {"image": {0: "batch"}, output: {0: "batch"}}
    else:
        model, output = _encoder(), "hidden"
        axes = {key: {0: "batch", 1: "sequence"} for key in (*feed, output)}
    torch.onnx.export(
        model.eval(),
        tuple(feed.values()),
        str(path),
        input_names=list(feed),
        output_names=[output],
        dynamic_axes=axes,
        opset_version=17,
        dynamo=False,
    )


def resnet(images):
    import torch
    import torchvision

    # Untrained batch norms let activations grow past float16. These are given real statistics, and each
    # block's last starts small, as training leaves it.
    model = torchvision.models.resnet50()
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            torch.nn.init.constant_(layer.weight, 0.2 if name.endswith("bn3") else 1.0)
    with torch.no_grad():
        model.train()(images)
    return model


def _encoder():
    """BERT-base: 12 layers, 768 wide, 12 heads."""
    import torch
    from torch import nn

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.query, self.key, self.value, self.merge = (nn.Linear(768, 768) for _ in range(4))
            self.feed_forward = nn.Sequential(nn.Linear(768, 3072), nn.GELU(), nn.Linear(3072, 768))
            self.norms = nn.ModuleList(nn.LayerNorm(768) for _ in range(2))

        def forward(self, x, bias):
            batch, length, _ = x.shape
            q, k, v = (
                project(x).view(batch, length, 12, 64).transpose(1, 2)
                for project in (self.query, self.key, self.value)
            )
            attended = (q @ k.transpose(2, 3) / 8 + bias).softmax(-1) @ v
            x = self.norms[0](x + self.merge(attended.transpose(1, 2).reshape(batch, length, 768)))
            return self.norms[1](x + self.feed_forward(x))

    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.positions = nn.Embedding(VOCABULARY, 768), nn.Embedding(512, 768)
            self.norm = nn.LayerNorm(768)
            self.layers = nn.ModuleList(Layer() for _ in range(12))

        def forward(self, input_ids, attention_mask):
            x = self.norm(self.words(input_ids) + self.positions(torch.arange(input_ids.shape[1])))
            bias = (1.0 - attention_mask[:, None, None, :].float()) * -10000.0
            for layer in self.layers:
                x = layer(x, bias)
            return x

    return Encoder()
