"""Get the models that planted_faults.py alters, with their published weights and with natural inputs.

    python benchmarks/planted_models.py FOLDER

It needs `timm`, `tokenizers<1` and `scikit-image`, and not the farm. Each model gets FOLDER/NAME/model.onnx
and samples/SEED.npz. A sample is two padded sentences, or a crop of one of scikit-image's photos.
"""

import argparse
import shutil
import warnings
from pathlib import Path

import numpy as np

_SEEDS = 16
_SIDE = 128  # pixels; small, since each fault runs its model some dozens of times
_MINILM = "Xenova/all-MiniLM-L6-v2"
_TIMM = {"resnet18": "resnet18.a1_in1k", "mobilenetv3": "mobilenetv3_small_100.lamb_in1k"}
_PHOTOS = ("astronaut", "chelsea", "coffee", "rocket", "immunohistochemistry")
_LONG = (
    "The train to Lisbon was late again, so we walked.",
    "She planted tomatoes and basil along the southern wall.",
    "Prices rose faster than wages for the third year running.",
    "Could you send me the report before the meeting tomorrow?",
    "The telescope found water vapour around a distant planet.",
    "He scored twice in the last ten minutes of the match.",
    "Boil the pasta, and keep a cup of the water.",
    "The court ruled that the contract had never been valid.",
)
_SHORT = (
    "It is raining.",
    "Where is the station?",
    "Dogs love long walks.",
    "Thanks a lot!",
    "My phone broke.",
)


def minilm(folder: Path) -> None:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(_MINILM, "tokenizer.json"))
    tokenizer.enable_padding()
    for seed in range(_SEEDS):
        rows = tokenizer.encode_batch([_LONG[seed % len(_LONG)], _SHORT[seed % len(_SHORT)]])
        np.savez(
            folder / "samples" / f"{seed}.npz",
            input_ids=[row.ids for row in rows],
            attention_mask=[row.attention_mask for row in rows],
            token_type_ids=[row.type_ids for row in rows],
        )
    shutil.copyfile(hf_hub_download(_MINILM, "onnx/model.onnx"), folder / "model.onnx")


def classifier(name: str, folder: Path) -> None:
    import timm
    import torch
    from skimage import data, transform

    model = timm.create_model(name, pretrained=True).eval()
    for seed in range(_SEEDS):
        random, photo = np.random.default_rng(seed), getattr(data, _PHOTOS[seed % len(_PHOTOS)])()
        side = int(min(photo.shape[:2]) * random.uniform(0.6, 1))
        top, left = (random.integers(size - side + 1) for size in photo.shape[:2])
        crop = transform.resize(photo[top : top + side, left : left + side], (_SIDE, _SIDE))
        image = (crop - model.pretrained_cfg["mean"]) / model.pretrained_cfg["std"]
        np.savez(folder / "samples" / f"{seed}.npz", image=image.transpose(2, 0, 1)[None].astype(np.float32))
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            (torch.zeros(1, 3, _SIDE, _SIDE),),
            str(folder / "model.onnx"),
            input_names=["image"],
            output_names=["logits"],
            opset_version=17,
            dynamo=False,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    root = parser.parse_args().folder
    for name in ("minilm", *_TIMM):
        if not (root / name / "model.onnx").exists():
            (root / name / "samples").mkdir(parents=True, exist_ok=True)
            classifier(_TIMM[name], root / name) if name in _TIMM else minilm(root / name)
        print(root / name, flush=True)


if __name__ == "__main__":
    main()
